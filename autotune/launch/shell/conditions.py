"""Bash's `test` and `[ ... ]`, and the comparisons that `[[ ... ]]` shares with them."""

import operator
import re
from collections.abc import Callable, Sequence

NUMERIC = {
    "-eq": operator.eq,
    "-ne": operator.ne,
    "-lt": operator.lt,
    "-le": operator.le,
    "-gt": operator.gt,
    "-ge": operator.ge,
}
_BINARY = ("=", "==", "!=", "<", ">", "-nt", "-ot", "-ef", *NUMERIC)
_UNARY = re.compile("-[a-hknoprstuvwxzGLNORS]")

Unary = Callable[[str, str], bool | None]
"""A function that evaluates an operator such as `-z` or `-f` on its operand. None if only running would tell."""


class _MalformedError(Exception):
    pass


def status_of(holds: bool | None) -> int | None:
    return None if holds is None else int(not holds)


def test_status(terms: Sequence[str], unary: Unary) -> int | None:
    """The exit status of `test` with these arguments."""
    try:
        return status_of(_by_count(list(terms), unary))
    except _MalformedError:
        return 2


def _by_count(terms: list[str], unary: Unary) -> bool | None:
    """Evaluate the arguments of `test`. Up to four, their number decides which of them are operators."""
    match terms:
        case [] | [_]:
            return any(terms)
        case [left, sign, right] if sign in _BINARY:
            return _binary(left, sign, right)
        case [left, "-a" | "-o" as sign, right]:
            return (all if sign == "-a" else any)([left, right])
        case ["!", *rest] if len(rest) < 4:
            return _negated(_by_count(rest, unary))
        case [sign, operand] if _UNARY.fullmatch(sign):
            return unary(sign, operand)
        case ["(", *inner, ")"] if len(inner) in (1, 2):
            return _by_count(inner, unary)
        case [_, _] | [_, _, _]:
            raise _MalformedError
    holds = _joined(rest := terms[::-1], "-o", unary)
    if rest:
        raise _MalformedError
    return holds


def _joined(rest: list[str], sign: str, unary: Unary) -> bool | None:
    """Evaluate terms joined by `sign`, `-a` or `-o`. `rest` holds the remaining arguments, the next one last."""
    sides: list[bool | None] = []
    while not sides or (rest[-1:] == [sign] and rest.pop()):
        sides.append(_joined(rest, "-a", unary) if sign == "-o" else _term(rest, unary))
    settling = sign == "-o"
    return settling if settling in sides else None if None in sides else not settling


def _term(rest: list[str], unary: Unary) -> bool | None:
    if not rest:
        raise _MalformedError
    if (first := rest.pop()) == "!":
        return _negated(_term(rest, unary))
    if first == "(":
        holds = _joined(rest, "-o", unary)
        if not rest or rest.pop() != ")":
            raise _MalformedError
        return holds
    if len(rest) > 1 and rest[-1] in _BINARY:
        return _binary(first, rest.pop(), rest.pop())
    return unary(first, rest.pop()) if rest and _UNARY.fullmatch(first) else bool(first)


def _binary(left: str, sign: str, right: str) -> bool | None:
    if sign not in NUMERIC:
        return (left == right) != (sign == "!=") if "=" in sign else None
    if not all(re.fullmatch(r"\s*[-+]?[0-9]{1,18}[ \t]*", number) for number in (left, right)):
        raise _MalformedError
    return bool(NUMERIC[sign](int(left), int(right)))


def _negated(holds: bool | None) -> bool | None:
    return None if holds is None else not holds
