"""The syntax tree of a bash script."""

from dataclasses import dataclass, field
from typing import TypeAlias


@dataclass(frozen=True)
class Text:
    text: str
    quoted: bool


@dataclass(frozen=True)
class Parameter:
    """`$NAME`, or `${NAME[index] operator operands}`."""

    name: str
    source: str
    index: "Word | None" = None
    operator: str = ""
    """The operator, such as `:-`, or `length` for `${#NAME}`."""
    operands: tuple["Word", ...] = ()


@dataclass(frozen=True)
class Substitution:
    """`$(...)`, or the same in backticks."""

    body: "Sequence"
    source: str


@dataclass(frozen=True)
class Arithmetic:
    """`$((...))`, or the command `((...))`."""

    expression: "Word"


@dataclass(frozen=True)
class DoubleQuoted:
    parts: tuple["Part", ...]


@dataclass(frozen=True)
class Unsupported:
    """An expansion outside the subset, whose value is unknown."""

    source: str


Part: TypeAlias = Text | Parameter | Substitution | Arithmetic | DoubleQuoted | Unsupported


@dataclass(frozen=True)
class Word:
    parts: tuple[Part, ...]
    source: str
    line: int


@dataclass(frozen=True)
class Assignment:
    name: str
    value: Word | tuple[Word, ...]
    """The value, or a tuple of elements for an array."""
    line: int
    source: str
    appends: bool = False
    indexed: bool = False


@dataclass
class Redirect:
    descriptor: str
    operator: str
    target: Word
    """The word after the operator. The parser replaces it with a here-document's body on reaching that."""


@dataclass(frozen=True)
class Command:
    assignments: tuple[Assignment, ...]
    words: tuple[Word | Assignment, ...]
    """The command's name and arguments. Only `export` and its kin have assignments among them."""
    redirects: tuple[Redirect, ...]
    line: int
    start: int | None
    """Its offset in the script. None for a command inside a block, a function or a substitution."""


@dataclass(frozen=True)
class Sequence:
    items: tuple["Node", ...] = ()


@dataclass(frozen=True)
class AndOr:
    first: "Node"
    rest: tuple[tuple[str, "Node"], ...]
    """Each command with the `&&` or `||` before it."""


@dataclass(frozen=True)
class Pipeline:
    stages: tuple["Node", ...]


@dataclass(frozen=True)
class Not:
    body: "Node"


@dataclass(frozen=True)
class Subshell:
    body: "Node"
    background: bool = False


@dataclass(frozen=True)
class Redirected:
    body: "Node"
    redirects: tuple[Redirect, ...]


@dataclass(frozen=True)
class If:
    condition: "Node"
    then: "Node"
    otherwise: "Node"
    line: int


@dataclass(frozen=True)
class While:
    condition: "Node"
    body: "Node"
    line: int
    until: bool = False
    first: Arithmetic | None = None
    step: Arithmetic | None = None
    """The third expression of `for ((...))`, as `first` is the first."""


@dataclass(frozen=True)
class For:
    name: str
    words: tuple[Word, ...]
    body: "Node"
    line: int


@dataclass(frozen=True)
class CaseItem:
    patterns: tuple[Word, ...]
    body: Sequence
    ending: str


@dataclass(frozen=True)
class Case:
    subject: Word
    items: tuple[CaseItem, ...]


@dataclass(frozen=True)
class Function:
    name: str
    body: "Node" = field(repr=False)


@dataclass(frozen=True)
class Test:
    """One comparison inside `[[ ... ]]`. Its `&&`, `||` and `!` are parsed as those between commands."""

    operator: str
    operands: tuple[Word, ...]


@dataclass(frozen=True)
class Conditional:
    """`[[ ... ]]`."""

    body: "Node"


Compound: TypeAlias = Subshell | Redirected | If | While | For | Case | Conditional | Arithmetic
Node: TypeAlias = Command | Sequence | AndOr | Pipeline | Not | Function | Test | Compound
