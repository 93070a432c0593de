"""Parsing bash's words: quotes, variables and substitutions."""

import bisect
import re
from abc import ABC, abstractmethod
from typing import NoReturn, Self

from autotune.launch.shell.tree import (
    Arithmetic,
    DoubleQuoted,
    Parameter,
    Part,
    Sequence,
    Substitution,
    Text,
    Unsupported,
    Word,
)

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
WORD_ENDS = " \t\n|&;()<>"
_MOST_PARTS = 30_000
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\", "'": "'", '"': '"'}
_PLAIN = re.compile(r"""[^ \t\n|&;()<>\\'"`${}\[\]/:~?]+|.""", re.DOTALL)


class ShellSyntaxError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


class Scanner(ABC):
    """A position in a script, from which words are read. The subclass reads commands."""

    def __init__(self, text: str, line: int = 0) -> None:
        """Scan `text`. With `line`, the text is from outside the launch file, and all of it counts as that line."""
        self.text, self.at, self._fixed_line = text, 0, line
        self._line_ends = [] if line else [match.start() for match in re.finditer("\n", text)]
        self._parts_left = [_MOST_PARTS]

    @abstractmethod
    def block(self, end: str) -> Sequence:
        """Parse the commands up to and including `end`. An empty `end` means the end of the text."""

    @property
    def line(self) -> int:
        return self._fixed_line or bisect.bisect_left(self._line_ends, self.at) + 1

    def fail(self, problem: str, line: int = 0) -> NoReturn:
        raise ShellSyntaxError(line or self.line, problem)

    def peek(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern, re.DOTALL).match(self.text, self.at)

    def take(self, pattern: str) -> re.Match[str] | None:
        if match := self.peek(pattern):
            self.at = match.end()
        return match

    def inner(self, text: str) -> Self:
        """A scanner for text that stands at this position, such as a here-document."""
        scanner = type(self)(text, self.line)
        scanner._parts_left = self._parts_left
        return scanner

    def count_part(self) -> None:
        self._parts_left[0] -= 1
        if self._parts_left[0] < 0:
            self.fail("the script is too long to follow. Keep just the launch")

    def word(self, ends: str = WORD_ENDS, quoted: bool = False, tildes: str = "") -> Word:
        """The word up to one of `ends`. A `~` stands for the home folder at its start, and after one of `tildes`."""
        start, line, parts = self.at, self.line, list[Part]()
        while self.at < len(self.text):
            letter, before = self.text[self.at], parts[-1] if parts else None
            if letter in "<>" and ends == WORD_ENDS and self.take(r"[<>]\("):
                self.block(")")
                parts.append(Unsupported(self.text[start : self.at]))
            elif letter in ends:
                break
            elif letter == "~" and not quoted and (not before or before in [Text(sign, False) for sign in tildes]):
                parts.append(self._tilde(ends))
            elif not (letter == "\\" and self.take(r"\\\n")):
                parts.append(self._part(quoted, ends))
        return Word(tuple(parts), self.text[start : self.at], line)

    def arithmetic(self) -> Arithmetic | None:
        """The expression after `((`, if the parentheses close as `))`. Otherwise they open subshells."""
        depth = 0
        for bracket in re.compile("[()]").finditer(self.text, self.at):
            self.count_part()
            if (depth := depth + (1 if bracket[0] == "(" else -1)) < 0:
                if self.text[bracket.end() : bracket.end() + 1] != ")":
                    break
                expression = self.inner(self.text[self.at : bracket.start()]).word("", quoted=True)
                self.at = bracket.end() + 1
                return Arithmetic(expression)
        return None

    def _tilde(self, ends: str) -> Part:
        tilde = self.take(r"~[\w+.-]*")
        assert tilde
        if self.text[self.at : self.at + 1] not in ("", "/", ":", *ends):
            return Text(tilde[0], False)
        return DoubleQuoted((Parameter("HOME", "~"),)) if tilde[0] == "~" else Unsupported(tilde[0])

    def _part(self, quoted: bool, ends: str) -> Part:
        self.count_part()
        line, letter = self.line, self.text[self.at]
        if letter == "\\":
            self.at += 1
            escaped = self.take(f"[$`\\\\{re.escape(ends)}{chr(34) * bool(ends)}]" if quoted else ".")
            # Bash drops a backslash that ends the file.
            return Text(escaped[0], True) if escaped else Text("\\" * quoted, quoted)
        if letter == "'" and not quoted:
            return Text((self.take("'([^']*)'") or self.fail("a single quote is not closed"))[1], True)
        if letter == '"' and ends:
            self.at += 1
            parts = self.word('"', quoted=True).parts
            return DoubleQuoted(parts) if self.take('"') else self.fail("a double quote is not closed", line)
        if letter == "`":
            whole = self.take(r"`((?:[^`\\]|\\.)*+)`") or self.fail("a backtick is not closed")
            body = re.sub(r'\\([$`\\"])' if quoted else r"\\([$`\\])", r"\1", whole[1])
            return Substitution(self.inner(body).block(""), whole[0])
        if letter == "$":
            return self._dollar(quoted)
        plain = _PLAIN.match(self.text, self.at)
        assert plain
        self.at = plain.end()
        return Text(plain[0], quoted)

    def _dollar(self, quoted: bool) -> Part:
        start = self.at
        if self.take(r"\$\(\(") and (expression := self.arithmetic()):
            return expression
        self.at = start
        if self.take(r"\$\("):
            return Substitution(self.block(")"), self.text[start : self.at])
        if self.take(r"\$\{"):
            return self._braced(start, quoted)
        if plain := self.take(rf"\$({NAME}|[0-9@*#?$!-])"):
            # Bash joins the lines before it reads the name.
            return Unsupported(plain[0]) if self.peek(r"\\\n\w") else Parameter(plain[1], plain[0])
        if not quoted and (ansi := self.take(r"\$'((?:[^'\\]|\\.)*+)'")):
            if set(re.findall(r"\\(.)", ansi[1], re.DOTALL)) <= _ESCAPES.keys():
                return Text(re.sub(r"\\(.)", lambda escape: _ESCAPES[escape[1]], ansi[1]), True)
            return Unsupported(ansi[0])
        if self.peek(r"\$\["):
            self.fail("`$[...]` is not followed. Write $((...))")
        self.at += 1
        return Text("" if not quoted and self.peek('"') else "$", quoted)

    def _braced(self, start: int, quoted: bool) -> Part:
        line, index, operands = self.line, None, []
        head = self.take(rf"(#?)({NAME}|[0-9]+|[@*#?$!-](?![\w@*]))")
        if head and self.take(r"\["):
            index = self.word("]}", quoted=True)
            self.take(r"\]")
        sign = self.take(r":?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|:") if head else None
        operator = sign[0] if sign else ""
        if operator.startswith(("/", ":")) and operator[-1] not in "-=+?":
            operands.append(self.word("}" + operator[0], quoted=operator == ":"))
            operands += [self.word("}", quoted=operator == ":")] if self.take(operator[0]) else []
        elif operator:
            # Patterns keep their own quoting, whatever quotes stand around the expansion.
            operands.append(self.word("}", quoted=quoted and operator[0] not in "#%"))
        rest = self.word("}", quoted)
        if not self.take(r"\}"):
            self.fail("a `${` is not closed", line)
        source = self.text[start : self.at]
        # Inside double quotes, bash looks for the closing brace as if single quotes counted, and then keeps them.
        if quoted and operator and operator[-1] in "-=+?" and re.sub('"[^"]*"', "", operands[0].source).count("'") % 2:
            self.fail(f"a single quote inside {source[:60]} is not closed. Put that value in a variable", line)
        if not head or rest.source or (head[1] and operator):
            if re.search(r"=|\+\+|--", source):
                self.fail(f"{source[:60]} may set a variable in a way that is not followed. Write the value out", line)
            return Unsupported(source)
        return Parameter(head[2], source, index, "length" if head[1] else operator, tuple(operands))
