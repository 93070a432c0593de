"""Reading the text and YAML files that users write, the same way everywhere."""

import contextlib
import difflib
import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import yaml

from autotune.errors import InputError

TYPED_FILE_LIMIT = 2**20
_MOST_VALUES, _MOST_DEPTH = 30_000, 64


class _Decimal(float):
    """A number such as 1.10, which as text stays as it was typed."""

    typed: str

    def __str__(self) -> str:
        return self.typed


class _LastKeyWins(yaml.CSafeLoader):
    """A YAML loader with only true and false as booleans, as in YAML 1.2. Hashes, versions and dates stay as typed."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def number(self, node: yaml.ScalarNode) -> object:
        text = str(node.value)
        if re.fullmatch(r"-?(0|[1-9]\d*|[1-9]\d{0,2}(_\d{3})+)", text):
            return int(text)
        if not re.fullmatch(r"-?(0|[1-9]\d*)?(\.\d+|\.\d+e[-+]\d\d?|(?<=\d)e-\d\d?)", text):
            return text
        number = _Decimal(text)
        number.typed = text
        return number


for _tag, _pattern in {
    "bool": "true|True|TRUE|false|False|FALSE",
    "null": "~|null|Null|NULL|",
    "merge": "<<",
    "int": r"[-.\d][-+.\de_]*",
}.items():
    _LastKeyWins.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"(?:{_pattern})\Z"), None)
for _tag in ("int", "float", "timestamp"):
    _LastKeyWins.add_constructor(f"tag:yaml.org,2002:{_tag}", _LastKeyWins.number)


class _KeysOnce(_LastKeyWins):
    def construct_document(self, node: yaml.Node) -> Any:
        """Refuse duplicate keys, then build the document. The check comes first, since merges repeat keys by design."""
        nodes = [node]
        while nodes:
            if isinstance(inner := nodes.pop(), yaml.MappingNode):
                seen = set[str]()
                for key, value in inner.value:
                    if key.value != "<<" and str(key.value) in seen:
                        raise yaml.MarkedYAMLError(None, None, f"found duplicate key {key.value}", key.start_mark)
                    seen.add(str(key.value))
                    nodes.append(value)
            elif isinstance(inner, yaml.SequenceNode):
                nodes += inner.value
        return super().construct_document(node)


def read_text(path: Path, limit: int = TYPED_FILE_LIMIT) -> str:
    """The file's text, without a byte-order mark and with Unix line ends."""
    with _reading(path):
        # A device or a pipe has no size, and may have no end.
        with path.open("rb") as file:
            data = file.read(limit + 1) if path.stat().st_size <= limit else None
        if data is None or len(data) > limit:
            raise InputError(
                f"{path} is larger than the limit of {limit // 2**20} MiB. Check that it is the right file, or trim it."
            )
        return _without_nul(io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read())


def read_lines(path: Path, limit: int, longest_line: int) -> Iterator[str]:
    """The text of `read_text` a line at a time, for a file that may be large."""
    with _reading(path):
        if path.stat().st_size > limit:
            raise InputError(f"{path} is larger than the limit of {limit // 2**30} GiB. Give a part of it.")
        with path.open(encoding="utf-8-sig") as file:
            while line := file.readline(longest_line + 1):
                if len(line) > longest_line:
                    raise InputError(
                        f"{path} has a line of more than {longest_line // 2**20} MiB. Check that it is the right file, "
                        "or give each entry a line."
                    )
                yield _without_nul(line)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8.") from None


def _without_nul(text: str) -> str:
    """The text, or UnicodeError if it has a NUL. UTF-16 without a byte-order mark passes for UTF-8 full of NULs."""
    if "\0" in text:
        raise UnicodeError
    return text


def parse_yaml(text: str, name: object, last_key_wins: bool = False) -> list[Any]:
    """Every document in the text that is not empty, as plain data."""
    try:
        _check_size(text, name)
        return [item for item in yaml.load_all(text, _LastKeyWins if last_key_wins else _KeysOnce) if item is not None]
    except yaml.MarkedYAMLError as error:
        raise InputError(_yaml_problem(error, text, name)) from None
    except (yaml.YAMLError, ValueError, TypeError, LookupError, AssertionError, RecursionError) as error:
        raise InputError(f"{name} is not valid YAML: {str(error).splitlines()[0]}.") from None


def _check_size(text: str, name: object) -> None:
    """Count the values before any is built, since a few aliases can stand for billions of them."""
    count, sizes, opened = 0, dict[str | None, int](), list[tuple[str | None, int]]()
    for event in yaml.parse(text, yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            sizes[event.anchor], count = _MOST_VALUES, count + 1  # An alias inside its own anchor has no end.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // 64
            count += sizes[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            count += sizes.get(event.anchor, 0)
        if count > _MOST_VALUES or len(opened) > _MOST_DEPTH:
            limit = f"{_MOST_VALUES:,} values" if count > _MOST_VALUES else f"{_MOST_DEPTH} levels"
            raise InputError(f"{name} holds more than the limit of {limit}. Trim its lists and aliases.")


def read_mapping(path: Path) -> dict[str, Any]:
    documents = parse_yaml(read_text(path), path)
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise InputError(f"{path} must hold one YAML mapping, with lines of the form `key: value`.")
    mapping = {str(key).strip().lower().replace("_", "-"): value for key, value in documents[0].items()}
    if len(mapping) < len(documents[0]):
        raise InputError(f"{path} has one key twice, in two spellings. Keep one.")
    return mapping


def check_characters(value: Any, name: object) -> None:
    """Refuse lone surrogates, which cannot be stored or sent. They come from escapes like \\ud83d, or stray bytes."""
    if re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False, default=str)):
        raise InputError(f"{name} holds a broken character, such as half an emoji. Remove or retype it.")


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to follow a complaint about an unknown name."""
    names = sorted(known)
    if close := difflib.get_close_matches(word, names, n=1, cutoff=0.75):
        return f" Did you mean {close[0]}?"
    return f" Choose from: {', '.join(names)}." if 0 < len(names) <= 12 else ""


def _yaml_problem(error: yaml.MarkedYAMLError, text: str, name: object) -> str:
    number = error.problem_mark.line if error.problem_mark else 0
    line = "".join(text.split("\n")[number : number + 1])
    problem = str(error.problem)
    if "Unicode" in problem and re.search(r"\\u[dD]", line):
        fix = "It is a broken character, such as half an emoji. Remove or retype it."
    elif ("escape" in problem or "hexdecimal" in problem) and "\\" in line:
        fix = "A Windows path in double quotes is read as escapes: use single quotes."
    elif "duplicate key" in problem:
        fix = "Keep one of the two, or restore the indentation if it was lost in copying."
    elif "\xa0" in text:
        fix = "The file holds a no-break space, as text copied from a web page does. Retype it as a plain one."
    elif line.startswith("```"):
        fix = "Remove the Markdown fence."
    elif "\t" in line:
        fix = "Indent with spaces, not tabs."
    else:
        fix = "Check the indentation and the quotes."
    return f"{name}, line {number + 1}: {problem}. {fix}"
