"""A script's variables: what each holds, and which of them a command inherits."""

import contextlib
import os
from collections.abc import Iterator

from tree_sitter import Node

from autotune.launch.reading import Reading, Scope
from autotune.launch.secret_signs import is_secret
from autotune.launch.shell_substitution import substitute
from autotune.launch.shell_words import LONGEST_VALUE, Words, text_of


class Variables:
    def __init__(self, reading: Reading, scope: Scope) -> None:
        self._reading = reading
        given = {} if scope.container else {n: value for n, value in reading.variables.items() if not n.isdecimal()}
        self._values = {name: [value] for name, value in (given | scope.env).items()}
        self._exported = dict.fromkeys(scope.env)
        self.export_all = False
        self.doubt = 0
        """The line of the condition that decides whether the present code runs, if the file does not."""
        self.words = Words(reading, self._values, bool(scope.container), substitute)

    def environment(self, prefixes: list[Node]) -> dict[str, str]:
        """It gives the variables of a command that these assignments come before."""
        env = {name: self._values[name][0] for name in self._exported if self._values.get(name)}
        for prefix in prefixes:
            value = prefix.child_by_field_name("value")
            name = text_of(prefix.named_children[0])
            env[name] = self._extended(name, self.words.join(value), prefix) if value else ""
        return env

    def assign(self, node: Node) -> str:
        target, value = node.named_children[0], node.child_by_field_name("value")
        name = text_of(target).partition("[")[0]
        is_array = value is not None and value.type == "array"
        values = (
            self.words.split(value.named_children) if value and is_array else [self.words.join(value) if value else ""]
        )
        if any(child.type == "+=" for child in node.children):
            earlier = self._values.get(name, [])
            values = [*earlier, *values] if is_array else ["".join(earlier[:1]) + values[0]]
        if target.type == "subscript" or sum(map(len, values)) + len(values) > LONGEST_VALUE:
            values = [self._reading.unknown(self.words.line(node), f"{text_of(target)} cannot be worked out")]
        self._set(name, [self._extended(name, value, node) for value in values])
        return name

    def _extended(self, name: str, value: str, node: Node) -> str:
        """A variable that extends itself, as a search path does, builds on the user's own value."""
        extends = {unknown.variable for unknown in self._reading.unknowns_in(value)} == {name}
        if not (extends and self._reading.in_empty_environment(value)) or self.words.in_container or is_secret(name):
            return value
        own = os.environ.get(name, "")
        self._reading.notice(self.words.line(node), f"{name} builds on its value here, which is {own or 'empty'}.")
        return self._reading.in_empty_environment(value, unset=own) or ""

    def declare(self, node: Node) -> None:
        """`export`, `unset`, `local` and their kin."""
        keyword, words = text_of(node.children[0]), [text_of(child) for child in node.named_children]
        for child in node.named_children:
            if child.type == "variable_assignment":
                name = self.assign(child)
            else:
                name, equals, value = self.words.join(child).partition("=")
                if keyword == "export" and "\0" in name:
                    self._reading.known(name)
                if equals or (keyword == "unset" and self.doubt):
                    self._set(name, [value])
                elif keyword == "unset":
                    self._values.pop(name, None)
            if keyword == "export" or "-x" in words:
                self._exported[name] = None

    def make_unknown(self, name: str, line: int, why: str) -> None:
        self._values[name] = [self._reading.unknown(line, why)]

    @contextlib.contextmanager
    def in_doubt(self, line: int) -> Iterator[None]:
        """While the condition on this line is undecided. Zero adds no doubt."""
        before = self.doubt
        self.doubt = before or line
        try:
            yield
        finally:
            self.doubt = before

    @contextlib.contextmanager
    def subshell(self) -> Iterator[None]:
        values, exported = dict(self._values), dict(self._exported)
        yield
        self._values.clear()
        self._values.update(values)
        self._exported = exported

    def _set(self, name: str, values: list[str]) -> None:
        if self.doubt and values != self._values.get(name):
            self.make_unknown(name, self.doubt, f"{name} depends on a condition that only running can decide")
        else:
            self._values[name] = values
        if self.export_all:
            self._exported[name] = None
