"""Reading the user's own traffic: requests, conversations or a trace. docs/workloads.md has the forms."""

import math
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from autotune.errors import InputError
from autotune.files import check_characters
from autotune.measure.entry_fields import EntryReader, is_column
from autotune.measure.file_entries import ARRAY_LIMIT, Lines, Wanted, read_entries
from autotune.measure.rows import Row
from autotune.units import counted

MOST_READ = 200_000
MOST_ROWS = 2000
"""The most rows that a study keeps, since a measurement lasts only seconds."""
_BLOCK_SIZES = (512, 256, 128, 64, 32, 16, 1024, 2048, 8, 4, 2, 1)
_LATEST_EPOCH_SECONDS = 1e11


class RequestFile(NamedTuple):
    rows: list[Row]
    total: int
    """The number of requests in the file, of which `rows` may be a part."""
    concurrency: int | None
    notices: list[str]


def read_requests(path: Path, from_the_start: bool = False) -> RequestFile:
    """Read a workload file. A very large one gives runs of rows from all over, or with `from_the_start` its first."""
    file, reader, rows = Lines(path), EntryReader(), list[Row]()
    lines = sum(1 for _ in file)
    share = min(MOST_READ / max(lines, 1), ARRAY_LIMIT / max(file.size, 1), 1)
    place = skipped = 0
    for line, place, value in read_entries(file, is_column, _wanted(share, lines, from_the_start)):
        try:
            row = reader.row(value)
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}.") from None
        if row is None:
            skipped += 1
            continue
        if rows and (row.at is None) != (rows[0].at is None):
            raise InputError(f"{path}, line {line}: only some rows have a time. Give all of them one, or none.")
        if row.body:
            check_characters([row.body, row.later_turns], f"{path}, line {line}: this row")
        rows.append(row.but(number=place - skipped))
    if not rows:
        raise InputError(f'{path} holds no requests. Each line should look like {{"prompt": "..."}}.')
    whole = len(rows) + skipped > place and (share == 1 or not from_the_start)
    notices = [] if whole else [_partly_read(path, len(rows), from_the_start)]
    if reader.failed:
        notices.append(
            f"{counted(reader.failed, 'request')} in {path} had no prompt or no answer, and will not be sent."
        )
    if unsent := [name for name, _ in reader.unsent.most_common(8)]:
        notices.append(f"These fields of {path} are no part of a request, and will not be sent: {', '.join(unsent)}.")
    rows = _with_block_size(_in_order(rows, _time_unit(rows, reader, path, notices)), path)
    return RequestFile(rows, len(rows) if whole else lines, reader.concurrency, notices)


def _wanted(share: float, lines: int, from_the_start: bool) -> Wanted:
    run = max(min(MOST_ROWS, int(share * lines / 20)), 1)
    period = math.ceil(run / share)
    return (lambda place: place < share * lines) if from_the_start else (lambda place: place % period < run)


def _partly_read(path: Path, count: int, from_the_start: bool) -> str:
    which = f"Its first {count:,}" if from_the_start else f"{count:,} of them, from all over it,"
    return f"{path} has more requests than are read. {which} are used."


def _time_unit(rows: list[Row], reader: EntryReader, path: Path, notices: list[str]) -> float:
    """The seconds in a unit of the file's times. Mooncake's form counts whole milliseconds, and the others seconds."""
    if reader.time_unit or rows[0].at is None:
        return reader.time_unit or 1
    whole = all(float(row.at or 0).is_integer() for row in rows)
    milliseconds = (reader.like_mooncake and whole) or rows[0].at > _LATEST_EPOCH_SECONDS
    unit, other = ("milliseconds", "timestamp_s") if milliseconds else ("seconds", "timestamp_ms")
    notices.append(f"The times in {path} are read as {unit}. If that is wrong, name their column {other}.")
    return 0.001 if milliseconds else 1


def _in_order(rows: list[Row], unit: float) -> list[Row]:
    """The rows by time, in seconds from the first. They keep their numbers only if they have times or blocks."""
    if rows[0].at is None:
        ordered = any(row.blocks for row in rows)
        return rows if ordered else [row.but(number=None) for row in rows]
    by_time = sorted(rows, key=lambda row: row.at or 0)
    start = by_time[0].at or 0
    return [
        row.but(at=round(((row.at or 0) - start) * unit, 6), number=place.number)
        for row, place in zip(by_time, rows, strict=True)
    ]


def _with_block_size(rows: list[Row], path: Path) -> list[Row]:
    """The rows with the block size of their `hash_ids`. A trace omits it, so it is inferred from the lengths."""
    if not (hashed := [row for row in rows if row.blocks and not row.block_tokens][:MOST_ROWS]):
        return rows
    fits = Counter({size: sum(abs(len(row.blocks) - row.length / size) < 1 for row in hashed) for size in _BLOCK_SIZES})
    size, fitting = fits.most_common(1)[0]
    if fitting < 0.8 * len(hashed):
        raise InputError(f"In {path}, no block size gives each prompt's length its number of hash_ids. Remove them.")
    return [row.but(block_tokens=size) if row.blocks and not row.block_tokens else row for row in rows]
