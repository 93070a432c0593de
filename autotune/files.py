"""The files that users type, read the same way everywhere."""

import contextlib
import difflib
import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import ScalarNode

from autotune.errors import InputError

TYPED_FILE_LIMIT = 2**20
# A few aliases can stand for billions of values.
_MOST_VALUES = 100_000


class _Decimal(float):
    """A number such as 1.10, which as text stays as it was typed."""

    typed: str

    def __str__(self) -> str:
        return self.typed


class _AsTyped(SafeConstructor):
    """Hashes, versions and dates look like numbers to YAML, and must not change for that."""

    def number(self, node: ScalarNode) -> object:
        text = str(node.value)
        if re.fullmatch(r"-?(0|[1-9]\d*|[1-9]\d{0,2}(_\d{3})+)", text):
            return int(text)
        if not re.fullmatch(r"-?(0|[1-9]\d*)?(\.\d+|\.\d+e[-+]\d\d?|e-\d\d?)", text):
            return text
        number = _Decimal(text)
        number.typed = text
        return number


for _tag in ("int", "float", "timestamp"):
    _AsTyped.add_constructor(f"tag:yaml.org,2002:{_tag}", _AsTyped.number)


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


def read_lines(path: Path, limit: int) -> Iterator[str]:
    """The same text a line at a time, for a file that may be large."""
    with _reading(path):
        if path.stat().st_size > limit:
            raise InputError(f"{path} is larger than the limit of {limit // 2**30} GiB. Give a part of it.")
        with path.open(encoding="utf-8-sig") as file:
            yield from map(_without_nul, file)


def write_new(path: Path, text: str) -> None:
    """It writes the file that `-o` names, and never replaces one."""
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"-o {path} cannot be written: {error.strerror}. Choose another name.") from None


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8.") from None


def _without_nul(text: str) -> str:
    """UTF-16 without a byte-order mark passes for UTF-8 that is full of them."""
    if "\0" in text:
        raise UnicodeError
    return text


class _LastKeyWins(_AsTyped):
    def check_mapping_key(self, *_: Any) -> bool:
        return True


def parse_yaml(text: str, name: object, last_key_wins: bool = False) -> list[Any]:
    """Every document in the text that is not empty, as plain data."""
    try:
        yaml = YAML(typ="safe", pure=True)
        yaml.Constructor = _LastKeyWins if last_key_wins else _AsTyped
        documents = [item for item in yaml.load_all(text) if item is not None]
    except MarkedYAMLError as error:
        raise InputError(_yaml_problem(error, text, name)) from None
    except (YAMLError, ValueError, TypeError, AssertionError, RecursionError) as error:
        raise InputError(f"{name} is not valid YAML: {str(error).splitlines()[0]}.") from None
    values, seen = list(documents), 0
    while values:
        value, seen = values.pop(), seen + 1
        if seen > _MOST_VALUES:
            raise InputError(
                f"{name} holds more than the limit of {_MOST_VALUES:,} values. Trim its lists and aliases."
            )
        values.extend(value.values() if isinstance(value, dict) else value if isinstance(value, list) else ())
    return documents


def read_mapping(path: Path) -> dict[str, Any]:
    documents = parse_yaml(read_text(path), path)
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise InputError(f"{path} must hold one YAML mapping, with lines of the form `key: value`.")
    mapping = {str(key).strip().lower().replace("_", "-"): value for key, value in documents[0].items()}
    if len(mapping) < len(documents[0]):
        raise InputError(f"{path} has one key twice, in two spellings. Keep one.")
    return mapping


def check_characters(value: Any, name: object) -> None:
    """An escape such as \\ud83d, or a stray byte in an argument, gives text that cannot be stored or sent."""
    if re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False, default=str)):
        raise InputError(f"{name} holds a broken character, such as half an emoji. Remove or retype it.")


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to follow a complaint about an unknown name."""
    names = sorted(known)
    if close := difflib.get_close_matches(word, names, n=1, cutoff=0.75):
        return f" Did you mean {close[0]}?"
    return f" Choose from: {', '.join(names)}." if 0 < len(names) <= 12 else ""


def _yaml_problem(error: MarkedYAMLError, text: str, name: object) -> str:
    number = error.problem_mark.line if error.problem_mark else 0
    line = "".join(text.split("\n")[number : number + 1])
    problem = str(error.problem)
    if "escape" in problem and "\\" in line:
        fix = "A Windows path in double quotes is read as escapes: use single quotes."
    elif "duplicate key" in problem:
        # The parser's own message quotes both values, which may be secrets.
        problem = problem.split(" with value")[0]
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
