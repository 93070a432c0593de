"""Bash's `[ ... ]` and `[[ ... ]]`, decided where the file alone decides them."""

import fnmatch
import operator

from tree_sitter import Node

from autotune.launch.shell_words import Words

_NUMERIC = {
    "-eq": operator.eq,
    "-ne": operator.ne,
    "-lt": operator.lt,
    "-le": operator.le,
    "-gt": operator.gt,
    "-ge": operator.ge,
}
_GROUPING = ("test_command", "binary_expression", "unary_expression", "parenthesized_expression")


def decide_test(node: Node, words: Words) -> bool | None:
    """It gives the test's outcome, or None where that depends on the machine."""
    terms = [words.reading.in_empty_environment(term) for term in _terms(node, words)]
    return None if None in terms else decide([term or "" for term in terms[1:-1]])


def decide(terms: list[str]) -> bool | None:
    for joins, settles in ((("||", "-o"), True), (("&&", "-a"), False)):
        if at := next((index for index, term in enumerate(terms) if term in joins and index), None):
            sides = [decide(terms[:at]), decide(terms[at + 1 :])]
            return settles if settles in sides else None if None in sides else not settles
    match terms:
        case ["!", *rest] if rest:
            return None if (inner := decide(rest)) is None else not inner
        case [value] | ["-n", value]:
            return bool(value)
        case ["-z", value]:
            return not value
        case [left, "=" | "==" | "!=" as sign, right]:
            return fnmatch.fnmatchcase(left, right) != (sign == "!=")
        case [left, sign, right] if sign in _NUMERIC and all(
            n.removeprefix("-").isdecimal() for n in (left or "0", right)
        ):
            return bool(_NUMERIC[sign](int(left or 0), int(right)))
    return None


def _terms(node: Node, words: Words) -> list[str]:
    if node.type == "parenthesized_expression":
        return [words.reading.unknown(words.line(node), "a test in brackets")]
    if node.type in _GROUPING:
        return [term for child in node.children for term in _terms(child, words)]
    return [words.join(node)]
