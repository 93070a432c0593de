"""Bash's expansion of words: variables, arithmetic, command substitution, splitting and patterns."""

import fnmatch
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum
from typing import NamedTuple

from autotune.launch.shell import tree
from autotune.launch.shell.process import LONGEST_VALUE, Process
from autotune.launch.shell.state import Uncounted
from autotune.launch.shell.tree import Parameter, Part, Word

_LONGEST_MATCHED = 1024


class _Kind(Enum):
    TYPED = "unquoted text of the script, which may be a pattern"
    EXPANDED = "the result of an unquoted expansion, which is split and may be a pattern"
    QUOTED = "text that stays as it is"
    BETWEEN = "the gap between two elements of a list"


class _Piece(NamedTuple):
    text: str
    kind: _Kind


class Words:
    def __init__(self, process: Process, capture: Callable[[tree.Substitution], str]) -> None:
        self._process, self._reading, self._capture = process, process.reading, capture

    def split(self, words: Iterable[Word]) -> list[str]:
        """The arguments that these words become."""
        return [argument for word in words for argument in self._arguments(word)]

    def join(self, word: Word) -> str:
        """The word as in an assignment, where nothing is split."""
        text = "".join(piece.text for piece in self._pieces(word))
        return text if len(text) < LONGEST_VALUE else self._process.unknown("a value is too long")

    def matches(self, text: str, word: Word) -> bool | None:
        """Whether the text matches the word as a pattern; None if that is not known."""
        pattern = self._pattern(word)
        return None if pattern is None or len(text) > _LONGEST_MATCHED else fnmatch.fnmatchcase(text, pattern)

    def calculate(self, word: Word, in_word: bool = False) -> int | None:
        return self._process.calculate(self.join(word), in_word)

    def _pattern(self, word: Word) -> str | None:
        """The word as a pattern of `fnmatch`; None if it is unknown, or means something else there."""
        pieces = [(self._reading.in_empty_environment(text), kind is _Kind.QUOTED) for text, kind in self._pieces(word)]
        active = "".join(text or "" for text, quoted in pieces if not quoted)
        mixed = "[" in active and any(quoted and re.search(r"\W", text or "") for text, quoted in pieces)
        if mixed or any(text is None for text, _ in pieces) or re.search(r"\\|\[[:=.^]|[@+*?!]\(", active):
            return None
        pattern = "".join(glob.escape(text or "") if quoted else text or "" for text, quoted in pieces)
        self._reading.spend(word.line, len(pattern) / 4)
        return pattern if len(pattern) < _LONGEST_MATCHED else None

    def _arguments(self, word: Word) -> list[str]:
        fields, separators = [list[_Piece]()], self._separators()
        for piece in self._pieces(word):
            if piece.kind is _Kind.BETWEEN:
                fields.append([])
            elif piece.kind is not _Kind.EXPANDED:
                fields[-1].append(piece)
            elif "\0" in separators or set(separators.strip(" \t\n")) & set(piece.text):
                fields[-1].append(_Piece(self._process.unknown(f"IFS splits {word.source[:60]}"), piece.kind))
            else:
                parts = re.split(f"[{re.escape(separators)}]+", piece.text) if separators else [piece.text]
                first, *others = ([_Piece(part, piece.kind)] if part else [] for part in parts)
                fields[-1] += first
                fields += others
        self._reading.spend(word.line, len(fields) / 4)
        if has_braces(word):
            return [self._process.unknown(f"bash expands the braces in {word.source[:60]}, unless they are quoted")]
        return [self._argument(field) for field in fields if field]

    def _argument(self, field: list[_Piece]) -> str:
        text = "".join(piece.text for piece in field)
        unquoted = [piece.text for piece in field if piece.kind is not _Kind.QUOTED]
        if any(isinstance(piece.text, Uncounted) for piece in field):
            return Uncounted(text)
        if "\0" in "".join(unquoted):
            known = self._reading.in_empty_environment("".join(unquoted))
            return Uncounted(text) if known is None or (not known and len(unquoted) == len(field)) else text
        if re.search(r"[*?\[]", "".join(unquoted)) and "f" not in self._process.state.options:
            pattern = "".join(glob.escape(piece.text) if piece.kind is _Kind.QUOTED else piece.text for piece in field)
            if self._may_name_files(pattern, "".join(unquoted)):
                shown = self._reading.in_empty_environment(text) or "a pattern"
                return self._process.unknown(f"{shown[:60]} stands for the names of files, unless it is quoted")
        return text

    def _may_name_files(self, pattern: str, unquoted: str) -> bool:
        """Whether the glob may match a file. One that matches none stays as it is."""
        folder = self._process.path(".")
        if self._process.scope.container or "\0" in pattern + folder or glob.has_magic(os.path.dirname(pattern)):
            return "*" in unquoted
        self._reading.spend(self._process.line, 20 + len(pattern) / 4)
        return any(glob.iglob(pattern[:_LONGEST_MATCHED], root_dir=folder))

    def _separators(self) -> str:
        return (self._process.lookup("IFS") or (" \t\n",))[0]

    def _pieces(self, word: Word, plain: _Kind = _Kind.TYPED) -> list[_Piece]:
        """Expand a word into pieces. `plain` is the kind of its unquoted text."""
        self._process.line, pieces = word.line, list[_Piece]()
        for part in word.parts:
            pieces += (expanded := list(self._expand(part, plain)))
            self._reading.spend(word.line, (1 + len(expanded)) / 8 + sum(len(piece.text) for piece in expanded) / 400)
        return pieces

    def _expand(self, part: Part, plain: _Kind) -> Iterator[_Piece]:
        kind = _Kind.QUOTED if plain is _Kind.QUOTED else _Kind.EXPANDED
        match part:
            case tree.Text(text, quoted):
                yield _Piece(text, _Kind.QUOTED if quoted else plain)
            case tree.DoubleQuoted(parts):
                pieces = self._pieces(Word(parts, "", self._process.line), _Kind.QUOTED)
                # Quotes make a word even of nothing, unless they hold a list without elements.
                holds_list = any(isinstance(inner, Parameter) and _list_sign(inner) == "@" for inner in parts)
                yield from pieces if any(p.text for p in pieces) or holds_list else [_Piece("", _Kind.QUOTED)]
            case tree.Parameter():
                yield from self._parameter(part, kind)
            case tree.Substitution():
                yield _Piece(self._capture(part), kind)
            case tree.Arithmetic(expression) if (number := self.calculate(expression, in_word=True)) is not None:
                yield _Piece(str(number), kind)
            case tree.Arithmetic(expression):
                yield self._unknown(f"$(({expression.source}))", kind)
            case tree.Unsupported(source):
                yield self._unknown(source, _Kind.EXPANDED)

    def _unknown(self, source: str, kind: _Kind) -> _Piece:
        return _Piece(self._reading.unknown(self._process.line, f"{source[:60]} cannot be worked out"), kind)

    def _parameter(self, parameter: Parameter, kind: _Kind) -> list[_Piece]:
        values, sign, operator = self._values(parameter), _list_sign(parameter), parameter.operator
        if operator[-1:] in ("-", "=", "+", "?"):
            if (replacement := self._replacement(parameter, values, kind)) is not None:
                return replacement
        elif operator:
            values = self._changed(parameter, values)
        elif values is None and "u" in self._process.state.options:
            self._process.may_exit(parameter.name)
        if values is None:
            values = [] if sign else [self._unset(parameter, demanded="?" in operator)]
        if sign == "*" and kind is _Kind.QUOTED:
            separators = self._separators()
            values = [(separators if "\0" in separators else separators[:1]).join(values)]
        between = _Piece(self._separators()[:1] if sign == "*" else " ", _Kind.BETWEEN)
        if sign == "@" and operator and self._separators()[:1] != " ":
            between = self._unknown(parameter.source, _Kind.BETWEEN)  # Bash may then join them by IFS.
        pieces = (_Piece(value if sign == "@" else str(value), kind) for value in values)
        return [each for piece in pieces for each in (between, piece)][1:]

    def _unset(self, parameter: Parameter, demanded: bool) -> str:
        """An unset variable's value: empty, or unknown if it is left to the user, so it cannot reach vLLM unnoticed."""
        process, name = self._process, parameter.name
        left = process.is_left_to_environment(name) and not parameter.index
        return self._reading.unset(process.line, name, demanded) if left else ""

    def _values(self, parameter: Parameter) -> Sequence[str] | None:
        """The elements of a list, or a single value. None if it is not set."""
        name, arguments = parameter.name, self._process.state.parameters
        if name == "#":
            return [self._count(arguments)]
        if name in ("@", "*"):
            return arguments or None
        if name.isdecimal() and name.strip("0"):
            self._process.asked_environment = True
            return self._element(arguments, int(name[:9]) - 1, parameter)
        values = self._process.lookup(name)
        if values is None or _list_sign(parameter):
            return values or None
        if parameter.index is None and not self._process.state.variable(name).array:
            return values
        return self._element(values, self.calculate(parameter.index) if parameter.index else 0, parameter)

    def _element(self, values: Sequence[str], index: int | None, parameter: Parameter) -> list[str] | None:
        before = values if index is None or index < 0 else values[: index + 1]
        if uncounted := next((value for value in before if isinstance(value, Uncounted)), None):
            return [self._reading.opaque(uncounted)]
        if index is None or index < -len(values):
            return [self._unknown(parameter.source, _Kind.QUOTED).text]
        return [values[index]] if index < len(values) else None

    def _count(self, values: Sequence[str]) -> str:
        uncounted = next((value for value in values if isinstance(value, Uncounted)), None)
        return self._reading.opaque(uncounted) if uncounted else str(len(values))

    def _replacement(self, parameter: Parameter, values: Sequence[str] | None, kind: _Kind) -> list[_Piece] | None:
        """What `${NAME:-word}` and its kin give in place of the value; None if they give the value."""
        process, operator, (operand,) = self._process, parameter.operator, parameter.operands
        text = self._reading.in_empty_environment(" ".join(values or ()))
        if text is None or any(isinstance(value, Uncounted) for value in values or ()):
            before = process.fork(process.state.status)
            self._pieces(operand, kind)
            if "=" in operator and not parameter.name.isdecimal():
                process.forget(parameter.name, f"{parameter.source[:60]} cannot be worked out")
            process.state.merge(before, process.line, self._reading)
            process.exits += [before.copy(None)] * ("?" in operator)
            unknown = self._reading.opaque(" ".join(values or ()))
            return None if "?" in operator else [_Piece(Uncounted(unknown) if _is_listed(operand) else unknown, kind)]
        is_set = bool(text) or (values is not None and ":" not in operator)
        if "?" in operator and not is_set:
            if not ("\0" in "".join(values) if values else process.is_left_to_environment(parameter.name)):
                self._reading.refuse(process.line, f"{parameter.name} is empty, so bash stops here. Give it a value.")
            process.may_exit(parameter.name)
        if "?" in operator or (is_set and "+" not in operator):
            return None
        if "+" in operator and not is_set:
            return [] if _list_sign(parameter) == "@" and not values else [_Piece("", kind)]
        if "=" not in operator:
            return self._pieces(operand, kind) or [_Piece("", kind)]
        if parameter.index or not parameter.name.isidentifier():
            self._reading.refuse(process.line, f"{parameter.source[:60]} is not followed. Assign the value apart.")
        process.assign(parameter.name, self.join(operand))
        return [_Piece(str((process.lookup(parameter.name) or ("",))[0]), kind)]

    def _changed(self, parameter: Parameter, values: Sequence[str] | None) -> Sequence[str]:
        """The values after an operator that measures, cuts, replaces or changes the case."""
        sign, operator = _list_sign(parameter), parameter.operator
        if operator == "length" and sign:
            return [self._count(values or ())]
        unknown = [self._process.unknown(f"{parameter.source[:60]} cannot be worked out")]
        if values is None and not sign:
            return [""] if operator != "length" and not self._unset(parameter, False) else unknown
        if operator == ":":
            numbers = [self.calculate(operand, in_word=True) for operand in parameter.operands]
            whole = [self._process.script] * (parameter.name == sign) + list(values or ())
            if None in numbers or ("\0" in whole[0] if not sign else "\0" in self._count(whole)):
                return unknown
            cut = _slice(len(whole if sign else whole[0]), *filter(lambda n: n is not None, numbers))  # type: ignore[arg-type]
            if cut is None or (sign and numbers[1:] and (numbers[1] or 0) < 0):
                return unknown
            return whole[cut] if sign else [whole[0][cut]]
        changed = [
            self._change(parameter, value) if len(value) < _LONGEST_MATCHED and "\0" not in value else None
            for value in values or ()
        ]
        return unknown if None in changed else [text or "" for text in changed]

    def _change(self, parameter: Parameter, value: str) -> str | None:
        operator, operands = parameter.operator, parameter.operands
        if operator == "length":
            return str(len(value)) if value.isascii() else None
        if operator[0] in "^,":
            length, change = len(value) if len(operator) == 2 else 1, str.upper if "^" in operator else str.lower
            return change(value[:length]) + value[length:] if value.isascii() and not operands[0].source else None
        if (pattern := self._pattern(operands[0])) is None:
            return None
        self._reading.spend(operands[0].line, len(value) / 8)
        if operator[0] in "#%":
            lengths = range(len(value), -1, -1) if len(operator) == 2 else range(len(value) + 1)
            at_start = ((value[:n], value[n:]) for n in lengths)
            at_end = ((value[len(value) - n :], value[: len(value) - n]) for n in lengths)
            cuts = at_start if operator[0] == "#" else at_end
            return next((rest for cut, rest in cuts if fnmatch.fnmatchcase(cut, pattern)), value)
        new = self.join(operands[1]) if operands[1:] else ""
        if operator not in ("/", "//") or not pattern or glob.has_magic(pattern) or re.search(r"[&\\\0]", new):
            return None
        return value.replace(pattern, new[:_LONGEST_MATCHED], -1 if operator == "//" else 1) if len(new) < 256 else None


def has_braces(word: Word) -> bool:
    """Whether bash may make several words of this one, as of `{a,b}` or `{1..3}`."""
    typed = "".join(part.text if isinstance(part, tree.Text) and not part.quoted else "_" for part in word.parts)
    inside = typed.partition("{")[2].rpartition("}")[0]
    return "," in inside or ".." in inside


def _list_sign(parameter: Parameter) -> str:
    """`@` or `*` if the parameter stands for all elements of a list, else nothing."""
    sign = parameter.index.source if parameter.index else parameter.name
    return sign if sign in ("@", "*") else ""


def _is_listed(word: Word) -> bool:
    return "@" in word.source


def _slice(length: int, offset: int, count: int | None = None) -> slice | None:
    """The part that `${NAME:offset:count}` takes; None where bash fails."""
    start = offset if offset >= 0 else length + offset
    if not 0 <= start <= length:
        return slice(0)
    stop = length if count is None else start + count if count >= 0 else length + count
    return slice(start, stop) if stop >= start else None
