"""A shell process that is being followed: its variables, and the paths that a script takes through it."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from autotune.launch.reading import Reading, Scope
from autotune.launch.secret_signs import is_harmless, is_secret
from autotune.launch.shell import arithmetic
from autotune.launch.shell.scanner import NAME
from autotune.launch.shell.state import FAILURE, State, Uncounted, Variable

LONGEST_VALUE = 2**16
_OF_EVERY_LOGIN = ("HOME", "USER", "PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
_SET_BY_BASH = re.compile(
    r"[$!_-]|BASH\w*|S?RANDOM|SECONDS|EPOCH\w+|LINENO|OLDPWD|PPID|E?UID|GROUPS|HOSTNAME|HOSTTYPE"
    r"|MACHTYPE|OSTYPE|FUNCNAME|PIPESTATUS|DIRSTACK|SHELL|SHELLOPTS|SHLVL|OPTERR|PS4|TERM"
)


class Process:
    def __init__(self, reading: Reading, scope: Scope, parameters: Sequence[str], script: str) -> None:
        self.reading, self.scope, self.line = reading, scope, scope.line
        self.script = self.file = script
        """The values of `$0` and `$BASH_SOURCE`."""
        given = {} if scope.container else {n: text for n, text in reading.variables.items() if not n.isdecimal()}
        variables = {name: Variable((value,), name in scope.env) for name, value in (given | scope.env).items()}
        variables |= {"IFS": Variable((" \t\n",)), "OPTIND": Variable(("1",))}
        self.state = State([variables], tuple(parameters), (scope.directory,), scope.activate, scope.conda_root)
        self.running = True
        """Whether the current path is live. It is not after a jump, such as `exit` or `break`."""
        self.exits: list[State] = []
        self.returns: list[State] | None = None
        self.loops: list[tuple[list[State], list[State]]] = []
        """The paths that have left by `break` and by `continue`, for each loop in progress."""
        self.asked_environment = False
        self.first_words = set[str]()
        """Every value's first word, which is what an unknown variable may turn out to run."""

    def leave(self) -> State | None:
        """Stop following the present path, and return it."""
        path, self.running = self.state if self.running else None, False
        return path

    def jump(self, paths: list[State], status: int | None) -> None:
        self.state.status = status
        paths += filter(None, [self.leave()])

    def follow(self, paths: Iterable[State | None], line: int = 0) -> None:
        """Merge these paths and continue from the result."""
        live = [path for path in paths if path]
        self.state, self.running = live[0] if live else self.state, bool(live)
        for other in live[1:]:
            self.state.merge(other, line or self.line, self.reading)

    def fork(self, status: int | None) -> State:
        self.reading.spend(self.line, 1 + self.state.size / 300)
        return self.state.copy(status)

    def by_status(self) -> tuple[State | None, State | None]:
        """Leave the current path, and return it split in two: where the last command succeeded, and where it failed."""
        if self.running and self.state.status is None:
            failed, self.state.status = self.fork(FAILURE), 0
            return self.leave(), failed
        return (None, self.leave()) if self.state.status else (self.leave(), None)

    def may_exit(self, name: str) -> None:
        """Record that bash exits here unless the variable is set, which is left to whoever runs the script."""
        self.reading.notice(self.line, f"the script needs ${name} from its environment.")
        self.exits.append(replace(self.state, status=FAILURE))

    def unknown(self, why: str) -> Uncounted:
        return Uncounted(self.reading.unknown(self.line, why))

    def print(self, text: str) -> None:
        if (before := self.state.output) is not None:
            self.state.output = before + text if len(before) < LONGEST_VALUE else self.unknown("a value is too long")

    def command_scope(self, env: dict[str, str] | None = None) -> Scope:
        state = self.state
        place = {"directory": state.folders[-1], "activate": state.activate, "conda_root": state.conda_root}
        return replace(self.scope, line=self.line, env=env or {}, **place)  # type: ignore[arg-type]

    def path(self, name: str) -> str:
        return self.command_scope().host_path(self.reading, name)

    def lookup(self, name: str) -> tuple[str, ...] | None:
        """The variable's values; None if it is not set."""
        if name in self.state.scope_of(name):
            return self.state.variable(name).values
        if name in ("0", "BASH_SOURCE"):
            return (self.script if name == "0" else self.file,)
        if name == "?":
            return (str(status) if (status := self.state.status) not in (None, FAILURE) else self.unknown("$? varies"),)
        if self.scope.container and name in ("PWD", *_OF_EVERY_LOGIN[:3]):
            return ("/root" if name == "HOME" else self.unknown(f"${name} is the image's"),)
        if name in _OF_EVERY_LOGIN and not self.scope.container:
            return (os.environ[name],) if name in os.environ else None if name != "USER" else ("",)
        if name == "PWD":
            return (self.path("."),)
        if _SET_BY_BASH.fullmatch(name):
            return (self.unknown(f"${name} is set by bash as it runs"),)
        self.asked_environment = True
        return None

    def is_left_to_environment(self, name: str) -> bool:
        return name not in self.state.scope_of(name) and (name not in _OF_EVERY_LOGIN or bool(self.scope.container))

    def assign(self, name: str, value: str | tuple[str, ...], appends: bool = False) -> None:
        """Set a variable, or with a tuple an array."""
        scope, old = self.state.scope_of(name), self.state.variable(name)
        if old.readonly:
            self.reading.refuse(self.line, f"{name} is read-only, so bash fails here. Remove this assignment.")
        before = self.lookup(name) or () if appends or old.array else ()
        if isinstance(value, tuple):
            values = (*before, *value) if appends else value
        else:
            rest = before if before and old.array and isinstance(before[0], Uncounted) else before[1:]
            values = (self.extended(name, "".join([*before[: int(appends)], value])), *rest)
        if old.opaque or sum(map(len, values)) + len(values) > LONGEST_VALUE:
            values = (self.unknown(f"{name} cannot be worked out"),)
        self.reading.spend(self.line, len(values) / 100)
        self.first_words.update(word for text in values[:1] for word in text.split(None, 1)[:1])
        inherited = name in _OF_EVERY_LOGIN and name not in scope and name in os.environ and not self.scope.container
        exported = "a" in self.state.options or inherited or old.exported
        scope[name] = old._replace(values=values, array=old.array or isinstance(value, tuple), exported=exported)

    def forget(self, name: str, why: str) -> None:
        """Give the variable an unknown value."""
        if re.fullmatch(NAME, name) and not self.state.variable(name).readonly:
            self.assign(name, (self.unknown(why),) if self.state.variable(name).array else self.unknown(why))

    def extended(self, name: str, value: str) -> str:
        """The value with the user's own filled in, if the variable extends itself as a search path does."""
        extends = {unknown.variable for unknown in self.reading.unknowns_in(value)} == {name}
        if not (extends and self.reading.in_empty_environment(value)) or self.scope.container or is_secret(name):
            return value
        own = os.environ.get(name, "")
        shown = f", which is {own or 'empty'}" * is_harmless(name, own)
        self.reading.notice(self.line, f"{name} builds on its value here{shown}.")
        return self.reading.in_empty_environment(value, unset=own) or ""

    def calculate(self, expression: str, in_word: bool = False) -> int | None:
        """The expression's value, or None if it is unknown. An error `in_word` makes bash drop the rest of the line."""
        texts = [expression]

        def read(name: str) -> str:
            unset = self.reading.unset(self.line, name) if self.is_left_to_environment(name) else ""
            texts.append((self.lookup(name) or (unset,))[0])
            return texts[-1]

        self.reading.spend(self.line, len(expression) / 8)
        try:
            return arithmetic.evaluate(expression, read, self.assign)
        except ZeroDivisionError:
            self.reading.refuse(self.line, "this arithmetic fails in bash. Mend it.")
        except arithmetic.NotFollowedError:
            if in_word and "\0" not in texts[0] + texts[-1]:
                self.reading.refuse(self.line, "this arithmetic is not followed, and may fail in bash. Simplify it.")
            changed = rf"({NAME})(?:\[[^\]]*\])?\s*(?:(?:[-+*/%&|^]|<<|>>)?=(?!=)|\+\+|--)|(?:\+\+|--)\s*({NAME})"
            for names in re.findall(rf"\b{changed}", expression[:2000]):
                self.forget("".join(names), f"{''.join(names)} cannot be worked out")
            return None
