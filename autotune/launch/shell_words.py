"""Bash's word expansion over a syntax tree: quotes, variables, arrays and arithmetic. Nothing is run."""

import ast
import fnmatch
import operator
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from autotune.launch.reading import Reading

LONGEST_VALUE = 2**16
_BASH = Language(tree_sitter_bash.language())
_EXPANSIONS = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")
_QUOTED = ("string", "translated_string", "heredoc_body")
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda left, right: int(left / right),
    ast.Mod: operator.mod,
    ast.Pow: lambda left, right: int(left ** min(max(right, 0), 64)),
    ast.LShift: lambda left, right: left << min(right, 64),
}


class _Piece(NamedTuple):
    text: str
    quoted: bool = True
    """Otherwise white space in it ends a word."""


_WORD_BREAK = _Piece(" ", quoted=False)


def parse(script: str) -> Node:
    return Parser(_BASH).parse(script.encode() + b"\n").root_node


def braced(script: str) -> str:
    """The script with `$A:$B` as `$A:${B}`. The grammar ends an unquoted value at that second `$`."""
    tree = parse(script)
    source, cuts, nodes = script.encode(), [], [tree]
    while nodes:
        nodes += (node := nodes.pop()).children
        if node.type == "$" and node.parent and node.parent.type not in _EXPANSIONS + _QUOTED:
            cuts.append(node.end_byte)
    for cut in sorted(cuts, reverse=True):
        source = source[:cut] + re.sub(rb"\A[A-Za-z_]\w*", rb"{\g<0>}", source[cut:])
    return source.decode()


def text_of(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


class Words:
    def __init__(
        self,
        reading: Reading,
        variables: dict[str, list[str]],
        in_container: bool,
        substitute: Callable[[Node, "Words"], str],
    ) -> None:
        self.reading, self.variables, self.in_container = reading, variables, in_container
        self._substitute = substitute
        self.script = str(reading.path.absolute())
        """This is `$0`."""
        self.parameters: list[str] = []
        self.directory = str(reading.path.absolute().parent)
        self.fixed_line = 0
        """For text that is not the file itself, the line that brought it in."""

    def line(self, node: Node) -> int:
        return self.fixed_line or node.start_point[0] + 1

    def split(self, nodes: Sequence[Node]) -> list[str]:
        """The arguments that these nodes become."""
        words: list[str] = []
        for node in nodes:
            open_word = False
            for piece in self._pieces(node):
                for index, part in enumerate([piece.text] if piece.quoted else re.split(r"[ \t\n]+", piece.text)):
                    open_word = open_word and index == 0
                    if open_word:
                        words[-1] += part
                    elif part or piece.quoted:
                        words.append(part)
                        open_word = True
        return words

    def join(self, *nodes: Node) -> str:
        """As in an assignment, where nothing is split."""
        text = "".join(piece.text for node in nodes for piece in self._pieces(node))
        return text if len(text) < LONGEST_VALUE else self.reading.unknown(self.line(nodes[0]), "a value is too long")

    def calculate(self, expression: str) -> int | None:
        def evaluate(tree: ast.expr) -> int:
            match tree:
                case ast.Constant(int(number)):
                    return number
                case ast.Name(name):
                    return int(self.variables[name][0])
                case ast.UnaryOp(ast.USub(), operand):
                    return -evaluate(operand)
                case ast.BinOp(left, sign, right) if abs(first := evaluate(left)) < 2**63:
                    return _ARITHMETIC[type(sign)](first, evaluate(right))
            raise ValueError(expression)

        try:
            return evaluate(ast.parse(re.sub(r"\$\{(\w+)\}|\$(?=\D)", r"\1", expression).strip(), mode="eval").body)
        except (SyntaxError, ValueError, LookupError, ArithmeticError):
            return None

    def _pieces(self, node: Node, quoted: bool = False) -> Iterator[_Piece]:
        text = text_of(node)
        match node.type:
            case "concatenation" | "command_name" | "translated_string":
                for child in node.children:
                    yield from self._pieces(child, quoted)
            case "raw_string":
                yield _Piece(text if quoted else text[1:-1])
            case "string":
                yield from self._string(node)
            case "simple_expansion" | "expansion":
                yield from self._parameter(node, quoted)
            case "arithmetic_expansion" if (number := self.calculate(text[3:-2])) is not None:
                yield _Piece(str(number))
            case "command_substitution":
                yield _Piece(self._substitute(node, self), quoted)
            case "arithmetic_expansion" | "process_substitution" | "brace_expression" | "ansi_c_string":
                yield _Piece(self.reading.unknown(self.line(node), f"{text[:60]} cannot be worked out"))
            case "comment":
                pass
            case _:
                at_start = not (node.parent and node.parent.type == "concatenation" and node.prev_sibling)
                if at_start and not quoted and re.match(r"~($|[/:])", text):
                    text = self._lookup("HOME", node)[0] + text[1:]
                yield _Piece(re.sub(r"\\(.)", lambda match: match[1].strip("\n"), text, flags=re.DOTALL))

    def _string(self, node: Node) -> Iterator[_Piece]:
        source, position = node.text or b"", 1

        def literal(end: int) -> str:
            return re.sub(
                r'\\([$`"\\\n])', lambda match: match[1].strip("\n"), source[position:end].decode(errors="replace")
            )

        expansions = [child for child in node.children if child.type in _EXPANSIONS]
        for child in expansions:
            # The grammar counts white space before an expansion as part of it.
            start = child.end_byte - node.start_byte - len((child.text or b"").lstrip())
            if before := literal(start):
                yield _Piece(before)
            yield from self._pieces(child, quoted=True)
            position = child.end_byte - node.start_byte
        if (after := literal(-1)) or not expansions:
            yield _Piece(after)

    def _parameter(self, node: Node, quoted: bool) -> Iterator[_Piece]:
        text = text_of(node).strip()
        form = re.fullmatch(
            r"\$\{?(\w+|[@*])(?:\[([@*]|\d+)\])?(?:(:?[-=+?]|##?|%%?)(.*))?\}|\$(\w+|[@*])", text, re.DOTALL
        )
        if form is None:
            count = str(len(self.parameters)) if text == "$#" else None
            yield _Piece(count or self.reading.unknown(self.line(node), f"{text[:60]} cannot be worked out"))
            return
        name, index, sign = form[1] or form[5], form[2], form[3] or ""
        values = self._lookup(name, node)
        whole = name in ("@", "*") or index in ("@", "*")
        values = values if whole else values[int(index or 0) :][:1] or [""]
        if sign:
            operand = [
                child
                for child in node.named_children
                if child.type not in ("variable_name", "special_variable_name", "subscript")
            ]
            operand = node.named_children[1:] if len(operand) == len(node.named_children) else operand
            replaced = self._apply(name, sign, form[4], values, node)
            if replaced is None:
                pieces = [piece for child in operand for piece in self._operand(child, quoted)]
                if "=" in sign:
                    self.variables[name] = ["".join(piece.text for piece in pieces)]
                yield from pieces or [_Piece("", quoted)]
                return
            values = replaced
        for position, value in enumerate(values):
            if position:
                yield _Piece(" ") if quoted and "*" in (name, index) else _WORD_BREAK
            yield _Piece(value, quoted)

    def _operand(self, node: Node, quoted: bool) -> Iterator[_Piece]:
        if node.type == "concatenation":
            for child in node.children:
                yield from self._operand(child, quoted)
        else:
            yield from (
                _Piece(p.text, p.quoted and (quoted or node.type != "word")) for p in self._pieces(node, quoted)
            )

    def _apply(self, name: str, sign: str, pattern: str, values: list[str], node: Node) -> list[str] | None:
        """The values after an operator such as `:-`; None where its operand takes their place."""
        now = self.reading.in_empty_environment("".join(values))
        if now is None or "?" in sign:
            return values
        if sign[0] in "#%":
            if "$" in pattern or now != "".join(values):
                return [self.reading.unknown(self.line(node), f"{text_of(node)[:60]} cannot be worked out")]
            lengths = range(len(now), -1, -1) if len(sign) == 2 else range(len(now) + 1)
            cuts = (
                (now[:n], now[n:]) if sign[0] == "#" else (now[len(now) - n :], now[: len(now) - n]) for n in lengths
            )
            return [next((rest for cut, rest in cuts if fnmatch.fnmatchcase(cut, pattern)), now)]
        is_set = bool(now) or (":" not in sign and name in self.variables)
        if "+" in sign:
            return None if is_set else []
        return values if is_set else None

    def _lookup(self, name: str, node: Node) -> list[str]:
        if name in self.variables:
            return self.variables[name]
        if name in ("@", "*"):
            return self.parameters
        if name in ("0", "BASH_SOURCE"):
            return [self.script]
        if re.fullmatch("0*[1-9][0-9]{0,5}", name) and int(name) <= len(self.parameters):
            return [self.parameters[int(name) - 1]]
        if self.in_container:
            return ["/root" if name == "HOME" else self.reading.unset(self.line(node), name)]
        # Every login has these, and scripts build on them.
        if name in ("HOME", "USER", "PATH", "LD_LIBRARY_PATH", "PYTHONPATH"):
            return [os.environ.get(name, "")]
        return [self.directory if name == "PWD" else self.reading.unset(self.line(node), name)]
