"""The state of a shell at one point of a script.

Where the file does not decide a condition, both branches are followed, each on a copy of the state. The copies are then
merged, and whatever differs between them is unknown from there on.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from autotune.launch.reading import Reading
from autotune.launch.shell.tree import Node

FAILURE = -1
"""The status of a command that has failed with a code that is not known."""


class Uncounted(str):
    """An unknown word that may stand for several words, or for none."""


class Variable(NamedTuple):
    values: tuple[str, ...] | None
    """One value, or the elements of an array. None if it is declared and not set."""
    exported: bool | str = False
    """Whether it is exported, or an unknown value if that depends on a condition."""
    array: bool = False
    readonly: bool = False
    opaque: bool = False
    """Whether it has an attribute outside the subset, such as `declare -u`, which makes all its values unknown."""


class Defined(NamedTuple):
    """A shell function's definition."""

    body: Node
    file: str


@dataclass
class State:
    scopes: list[dict[str, Variable]]
    """The global variables, and then those of each call in progress."""
    parameters: tuple[str, ...]
    folders: tuple[str, ...]
    """The stack of `pushd`, with the working directory last. That is empty until the script changes it."""
    activate: str = ""
    conda_root: str = ""
    functions: dict[str, Defined | None] = field(default_factory=dict)
    """The functions by name. None stands for one whose definition depends on a condition."""
    options: frozenset[str] = frozenset()
    traps: frozenset[tuple[str, str]] = frozenset()
    """Each signal with an action that may be set for it."""
    status: int | None = 0
    """The exit status of the last command, or None if only running it would tell."""
    output: str | None = None
    """What has been printed so far, inside a command substitution."""

    def copy(self, status: int | None) -> "State":
        return replace(self, scopes=[dict(scope) for scope in self.scopes], status=status)

    @property
    def size(self) -> int:
        return sum(map(len, self.scopes)) + len(self.functions)

    def scope_of(self, name: str) -> dict[str, Variable]:
        return next((scope for scope in reversed(self.scopes) if name in scope), self.scopes[0])

    def variable(self, name: str) -> Variable:
        return self.scope_of(name).get(name, Variable(None))

    def environment(self) -> dict[str, str]:
        """The variables that a command inherits."""
        return {
            name: variable.exported if isinstance(variable.exported, str) else variable.values[0]
            for scope in self.scopes
            for name, variable in scope.items()
            if variable.exported and variable.values and not (variable.array and variable.exported is True)
        }

    def merge(self, other: "State", line: int, reading: Reading) -> None:
        """Keep what holds in both states. The condition on `line` decides which of them is the true one."""
        reading.spend(line, 1 + self.size / 30)

        def unknown(what: str) -> Uncounted:
            return Uncounted(reading.unknown(line, f"{what} depends on a condition that only running can decide"))

        if self.options != other.options:
            reading.refuse(line, "an option of `set` depends on a condition that only running can decide. Move it out.")
        self._merge_variables(other, unknown)
        if self.parameters != other.parameters:
            self.parameters = (unknown("the list of arguments"),)
        if self.folders != other.folders:
            self.folders = (unknown("the working directory"),)
        if self.activate != other.activate:
            # A script that is not there cannot have been sourced.
            possible = [name for name in (self.activate, other.activate) if name[:1] != "/" or os.path.isfile(name)]
            chosen = list(filter(None, possible))
            self.activate = unknown("the virtual environment") if chosen[1:] else "".join(chosen)
        if self.output != other.output:
            self.output = unknown("a command's output")
        self.conda_root, self.traps = self.conda_root or other.conda_root, self.traps | other.traps
        if self.functions is not other.functions:
            pairs = ((name, self.functions.get(name)) for name in self.functions | other.functions)
            self.functions = {name: own if own == other.functions.get(name) else None for name, own in pairs}
        if self.status != other.status:
            self.status = FAILURE if self.status and other.status else None

    def _merge_variables(self, other: "State", unknown: Callable[[str], Uncounted]) -> None:
        for depth, (own, theirs) in enumerate(zip(self.scopes, other.scopes, strict=False)):
            for name in [name for name in own | theirs if own.get(name) != theirs.get(name)]:
                # If it is local in one state alone, a later assignment may reach any of the outer variables.
                reached = [own] if name in own and name in theirs else self.scopes[: depth + 1]
                seen = [scope.get(name, Variable(None)) for scope in (theirs, *reached)]
                array, exported = (any(v.array for v in seen), any(v.exported for v in seen))
                sure = not exported or len({(variable.exported, variable.array) for variable in seen}) == 1
                merged = Variable(
                    (unknown(name),),
                    exported=seen[0].exported if sure else unknown(name),
                    array=array,
                    readonly=any(variable.readonly for variable in seen),
                    opaque=any(variable.opaque for variable in seen),
                )
                for scope in reached:
                    scope[name] = merged
