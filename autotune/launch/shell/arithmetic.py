"""Bash's integer arithmetic, as in `$((48 * 1024))` and `((i++))`."""

import functools
import operator
import re
from collections.abc import Callable

from autotune.launch.shell.scanner import NAME

_TOKEN = re.compile(rf"{NAME}|[0-9]\w*|\+\+|--|\*\*|<<=?|>>=?|&&|\|\||[-+*/%&|^<>=!]=|\S")
_ASSIGNING = re.compile(r"(?:[-+*/%&|^]|<<|>>)?=")


def _quotient(left: int, right: int) -> int:
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


_BY_PRECEDENCE: list[dict[str, Callable[[int, int], int]]] = [
    {"||": lambda left, right: bool(left or right)},
    {"&&": lambda left, right: bool(left and right)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda left, right: left << (right & 63), ">>": lambda left, right: left >> (right & 63)},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _quotient, "%": lambda left, right: left - right * _quotient(left, right)},
    {"**": lambda left, right: pow(left, right, 2**64) if right >= 0 else 1 // 0},
]
_BINARY = {sign: (rank, apply) for rank, signs in enumerate(_BY_PRECEDENCE) for sign, apply in signs.items()}
_UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "+": int, "!": operator.not_, "~": operator.invert}


class NotFollowedError(Exception):
    """The expression is outside the subset, or needs a value that is not known."""


def evaluate(expression: str, read: Callable[[str], str], write: Callable[[str, str], None]) -> int:
    """The expression's value. Raises ZeroDivisionError where bash would fail."""
    evaluation = _Evaluation(expression, read, write)
    value = evaluation.expressions() if expression.strip() else 0
    evaluation.expect("")
    return value


class _Evaluation:
    def __init__(self, expression: str, read: Callable[[str], str], write: Callable[[str, str], None]) -> None:
        self._tokens, self._read, self._write = ["", "", *reversed(_TOKEN.findall(expression))], read, write
        self._skipping = False
        """Whether the operand being read is one that `&&`, `||` or `?:` does not evaluate."""

    def expect(self, token: str) -> None:
        if self._next() != token:
            raise NotFollowedError

    def expressions(self) -> int:
        value = self._assignment()
        while self._took(","):
            value = self._assignment()
        return value

    def _assignment(self) -> int:
        if not (re.fullmatch(NAME, self._tokens[-1]) and _ASSIGNING.fullmatch(self._tokens[-2])):
            return self._choice()
        name, sign = self._next(), self._next()[:-1]
        before, value = self._variable(name) if sign else 0, self._assignment()
        return self._set(name, self._applied(sign, before, value) if sign else value)

    def _choice(self) -> int:
        condition = self._binary(0)
        if not self._took("?"):
            return condition
        chosen = self._unless(not condition, self.expressions)
        self.expect(":")
        other = self._unless(bool(condition), self._choice)
        return chosen if condition else other

    def _binary(self, least_rank: int) -> int:
        value = self._operand()
        while (sign := self._tokens[-1]) in _BINARY and _BINARY[sign][0] >= least_rank:
            rank = _BINARY[self._next()][0] + (sign != "**")
            decided = sign == ("||" if value else "&&")
            value = self._applied(sign, value, self._unless(decided, functools.partial(self._binary, rank)))
        return value

    def _operand(self) -> int:
        token = self._next()
        if token in _UNARY:
            return _wrapped(_UNARY[token](self._operand()))
        if token == "(":
            value = self.expressions()
            self.expect(")")
            return value
        if token in ("++", "--") and re.fullmatch(NAME, self._tokens[-1]):
            return self._set(name := self._next(), self._variable(name) + int(f"{token[0]}1"))
        if not re.fullmatch(NAME, token):
            return _number(token)
        value = self._variable(token)
        if self._tokens[-1] in ("++", "--"):
            self._set(token, value + int(f"{self._next()[0]}1"))
        return value

    def _unless(self, skipped: bool, read: Callable[[], int]) -> int:
        before, self._skipping = self._skipping, self._skipping or skipped
        value, self._skipping = read(), before
        return value

    def _applied(self, sign: str, left: int, right: int) -> int:
        return 0 if self._skipping else _wrapped(_BINARY[sign][1](left, right))

    def _variable(self, name: str) -> int:
        text = "" if self._skipping else self._read(name).strip(" \t\n")
        return -_number(text[1:]) if text.startswith("-") else _number(text or "0")

    def _set(self, name: str, value: int) -> int:
        if not self._skipping:
            self._write(name, str(_wrapped(value)))
        return _wrapped(value)

    def _took(self, token: str) -> bool:
        return self._tokens[-1] == token and bool(self._next())

    def _next(self) -> str:
        return self._tokens.pop() if len(self._tokens) > 2 else ""


def _number(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,19}|0[0-7]{0,22}|0[xX][0-9a-fA-F]{1,16}", text):
        raise NotFollowedError
    return _wrapped(int(text, 16 if "x" in text.lower() else 8 if text[0] == "0" else 10))


def _wrapped(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63
