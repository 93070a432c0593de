"""The entries of a workload file, one at a time: JSON Lines, a JSON array, or the rows of a CSV file."""

import csv
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from autotune.errors import InputError
from autotune.files import read_lines, read_text

FILE_LIMIT, ARRAY_LIMIT = 4 * 2**30, 256 * 2**20
"""The size limits in bytes: for lines, which are streamed, and for a JSON array, which is read whole."""
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_MOST_TITLE_LINES = 20

Wanted = Callable[[int], bool]
"""A predicate on an entry's index in the file, which says whether to parse it."""


class Entry(NamedTuple):
    line: int
    place: int
    value: Any


class Lines:
    """A file's lines, which can be gone through more than once. A pipe's are kept in memory for that."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._piped = None if path.is_file() else read_text(path, ARRAY_LIMIT)
        self.size = path.stat().st_size if self._piped is None else len(self._piped)

    def __iter__(self) -> Iterator[str]:
        return read_lines(self.path, FILE_LIMIT, ARRAY_LIMIT) if self._piped is None else io.StringIO(self._piped)

    def whole(self) -> str:
        return read_text(self.path, ARRAY_LIMIT) if self._piped is None else self._piped


def read_entries(file: Lines, is_column: Callable[[str], bool], wanted: Wanted) -> Iterator[Entry]:
    """The file's entries. A table's header is the first line with a name that `is_column` knows."""
    lines, path = iter(file), file.path
    head = list(itertools.islice(lines, _MOST_TITLE_LINES))
    first = next((line.strip() for line in head if line.strip()), "{}")
    if not first.startswith(("{", "[")):
        for skipped, line in enumerate(head):
            if (delimiter := _delimiter(line, is_column)) is not None:
                return _table_rows(itertools.chain(head[skipped:], lines), skipped, delimiter, path, wanted)
    if not first.startswith(("{", "[", '"')):
        raise InputError(
            f"{path} is neither JSON nor a table with a header that autotune knows. Give it a column named prompt, or "
            'columns named input_length and output_length, or lines such as {"prompt": "..."}.'
        )
    one_array_a_line = first.startswith("[") and first.endswith("]") and sum(map(bool, map(str.strip, head))) > 1
    if not one_array_a_line and (first.startswith("[") or not first.endswith(("}", "},", '"'))):
        values = enumerate(_json_values(file.whole(), 1, path, unwraps=True))
        return (Entry(line, place, value) for place, (line, value) in values)
    filled = enumerate((number, line) for number, line in enumerate(itertools.chain(head, lines), 1) if line.strip())
    kept = ((place, number, line) for place, (number, line) in filled if wanted(place))
    return (Entry(at, place, value) for place, number, line in kept for at, value in _json_values(line, number, path))


def _delimiter(line: str, is_column: Callable[[str], bool]) -> str | None:
    delimiter = max(",;\t|", key=line.count)
    return delimiter if any(is_column(name) for name in line.split(delimiter)) else None


def _table_rows(lines: Iterable[str], skipped: int, delimiter: str, path: Path, wanted: Wanted) -> Iterator[Entry]:
    csv.field_size_limit(ARRAY_LIMIT)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=True)
    try:
        names = [name.strip() for name in next(reader)]
        if twice := {name for name, count in Counter(names).items() if name and count > 1}:
            raise InputError(f"{path} has the column {min(twice)} twice. Keep one.")
        for place, cells in enumerate(cells for cells in reader if any(map(str.strip, cells))):
            if not wanted(place):
                continue
            if any(map(str.strip, cells[len(names) :])):
                raise csv.Error(f"it has more cells than the header; put a value that holds {delimiter!r} in quotes")
            filled = {name: cell for name, cell in zip(names, cells, strict=False) if cell.strip()}
            yield Entry(skipped + reader.line_num, place, filled)
    except csv.Error as error:
        raise InputError(f"{path}, line {skipped + reader.line_num}: {error}.") from None


def _json_values(text: str, line: int, path: Path, unwraps: bool = False) -> Iterator[tuple[int, Any]]:
    """Each JSON value with the line it starts on, whether the values stand in an array or one after another."""
    text = text.rstrip()
    in_array = unwraps and text.lstrip().startswith("[") and text.endswith("]")
    position, end = (text.index("[") + 1, len(text) - 1) if in_array else (0, len(text))
    decoder, counted = json.JSONDecoder(), 0
    while (gap := _BETWEEN_VALUES.match(text, position)) and (position := gap.end()) < end:
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", "it is nested too deeply")
            raise InputError(f"{path}, line {line}: this row is not valid JSON ({problem}).") from None
        yield line, value
