"""Reading the user's own traffic: requests, conversations or a trace. docs/workloads.md has the forms."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from autotune.errors import InputError
from autotune.files import check_characters
from autotune.measure.entry_fields import TIME_UNITS, EntryReader, is_column
from autotune.measure.file_entries import ARRAY_LIMIT, Lines, Wanted, read_entries
from autotune.measure.rows import Row
from autotune.measure.transcripts import Transcripts, is_event
from autotune.units import counted, format_seconds

MOST_READ = 200_000
MOST_ROWS = 2000
"""The most rows that a study keeps, since a measurement lasts only seconds."""
_BLOCK_SIZES = (512, 256, 128, 64, 32, 16, 1024, 2048, 8, 4, 2, 1)
_LONGEST_USUAL_GAP = 120
"""The mean seconds between requests above which a smaller unit is as likely."""
_SUFFIXES, _MOST_FILES = (".json", ".jsonl", ".csv"), 200


class RequestFile(NamedTuple):
    rows: list[Row]
    total: int
    """The number of requests in the file, of which `rows` may be a part."""
    concurrency: int | None
    notices: list[str]


def read_requests(path: Path, from_the_start: bool = False) -> RequestFile:
    """Read a workload file, or a folder of them.

    A very large file gives runs of rows from all over, or with `from_the_start` its first.
    """
    if not path.is_dir():
        return _read_file(path, from_the_start)
    files = sorted(file for file in path.rglob("*") if file.suffix.lower() in _SUFFIXES and file.is_file())
    files = [file for file in files if not any(part.startswith(".") for part in file.relative_to(path).parts)]
    chosen = files[:: max(len(files) // _MOST_FILES, 1)]
    read = [each for file in chosen if (each := _read_file(file, from_the_start, may_be_empty=True)).rows]
    if not read:
        raise InputError(f"The folder {path} holds no requests in files that end in {' or '.join(_SUFFIXES)}.")
    # Each file is a session with a clock and blocks of its own.
    rows = [_of_session(row, number) for number, each in enumerate(read) for row in each.rows]
    if all(row.at is not None for row in rows):
        rows.sort(key=lambda row: row.at or 0)
    else:
        rows = [row.but(at=None) for row in rows]
    if any(row.number is not None for row in rows):
        rows = [row.but(number=number) for number, row in enumerate(rows)]
    notices = [f"{len(chosen):,} of the {len(files):,} files in {path} are read."] * (chosen != files)
    return RequestFile(rows, sum(each.total for each in read), read[0].concurrency, notices + read[0].notices)


def _of_session(row: Row, session: int) -> Row:
    return row.but(blocks=tuple(block + (session << 64) for block in row.blocks)) if session else row


def _requests_in(entry: Any, session: int, inherited: dict[str, Any] | None = None) -> Iterator[Any]:
    """The entry, or the requests of the session that it is. Its ids of blocks hold within that session alone."""
    if isinstance(entry, dict) and isinstance(entry.get("requests"), list):
        shared = (inherited or {}) | {name: entry[name] for name in ("block_size",) if name in entry}
        for request in entry["requests"]:
            yield from _requests_in(request, session, shared)
    elif inherited is not None and isinstance(entry, dict) and isinstance(ids := entry.get("hash_ids"), list):
        yield inherited | entry | {"hash_ids": [id + (session << 32) if type(id) is int else id for id in ids]}
    else:
        yield entry


def _read_file(path: Path, from_the_start: bool, may_be_empty: bool = False) -> RequestFile:
    file, reader, transcripts, rows = Lines(path), EntryReader(), Transcripts(), list[Row]()
    lines = sum(1 for _ in file)
    share = min(MOST_READ / max(lines, 1), ARRAY_LIMIT / max(file.size, 1), 1)
    place = skipped = 0
    for line, place, value in read_entries(file, is_column, _wanted(share, lines, from_the_start)):
        skipped += 1
        for entry in () if transcripts.take(value) else _requests_in(value, place):
            try:
                row = reader.row(entry)
            except ValueError as error:
                if is_event(entry):
                    continue
                raise InputError(f"{path}, line {line}: {error}.") from None
            if row is None:
                continue
            if rows and (row.at is None) != (rows[0].at is None):
                raise InputError(f"{path}, line {line}: only some rows have a time. Give all of them one, or none.")
            if row.body:
                check_characters([row.body, row.later_turns], f"{path}, line {line}: this row")
            skipped -= 1
            rows.append(row.but(number=place - skipped))
    whole = len(rows) + skipped > place and (share == 1 or not from_the_start)
    if conversations := transcripts.rows():
        check_characters([(row.body, row.later_turns) for row in conversations], path)
        return RequestFile(conversations, len(conversations), reader.concurrency, [])
    if not rows:
        if may_be_empty:
            return RequestFile([], 0, None, [])
        raise InputError(f'{path} holds no requests. Each line should look like {{"prompt": "..."}}.')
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
    times = [row.at or 0 for row in rows]
    # Only one unit makes a date of this century of a time since 1970.
    unit = next((name for name, seconds in TIME_UNITS.items() if 0.9e9 < min(times) * seconds < 4.2e9), None)
    if unit is None:
        whole = all(float(time).is_integer() for time in times)
        unit = "milliseconds" if reader.like_mooncake and whole else "seconds"
        gap = (max(times) - min(times)) / max(len(times) - 1, 1) * TIME_UNITS[unit]
        if whole and gap > _LONGEST_USUAL_GAP:
            raise InputError(
                f"The times in {path} have no unit, and as {unit} its requests would be {format_seconds(gap)} apart. "
                "Name their column timestamp_s, timestamp_ms, timestamp_us or timestamp_ns."
            )
    other = "timestamp_ms" if unit == "seconds" else "timestamp_s"
    notices.append(f"The times in {path} are read as {unit}. If that is wrong, name their column {other}.")
    return TIME_UNITS[unit]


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
