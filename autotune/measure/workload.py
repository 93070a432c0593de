"""The traffic that every trial of a study serves."""

import math
import re
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

from autotune.errors import InputError
from autotune.files import suggestion
from autotune.measure.request_file import MOST_ROWS, read_requests
from autotune.measure.rows import Row, rate_of, sample_rows
from autotune.record import Record

DEFAULT_CONCURRENCY = 64
MOST_CONCURRENCY = 8192
MOST_REQUESTS = 1_000_000
_SECONDS_AT_A_RATE = 15


class Span(NamedTuple):
    """Lengths in tokens, drawn evenly from this range."""

    low: int
    high: int

    @classmethod
    def parse(cls, value: object) -> "Span":
        match = re.fullmatch(r"(\d+)(?:\s*-\s*(\d+))?", str(value).strip())
        if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
            raise ValueError(f"{value!r} is not a length; give a number such as 512, or a range such as 256-1024")
        return cls(int(match[1]), int(match[2] or match[1]))

    @property
    def mean(self) -> float:
        return (self.low + self.high) / 2

    def scaled(self, factor: float, least: int) -> "Span":
        return Span(*(max(round(end * factor), min(least, end)) for end in self))

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else f"{self.low}-{self.high}"


class Workload(Record):
    prompt_tokens: Span
    output_tokens: Span
    concurrency: int
    requests: int
    rate: float | None = None
    """Requests a second, arriving whatever the server does. Without it the loop is closed."""
    replays: bool = False
    """Whether the requests arrive at the rows' own times, and not at random."""
    ramp: int = 0
    """The number of untimed requests that go first. Such a load stays on until the last timed one is answered."""
    shared_prefix: float = 0
    """The part of the shortest prompt that all requests have in common."""
    natural: bool = False
    """Whether it is real text, with answers that the model ends. If not, it is random tokens in exact counts."""
    sampled: bool = False
    """Whether requests use top-p sampling, which takes more memory than greedy decoding."""
    rows: tuple[Row, ...] = ()
    vocabulary: int = 30_000
    adjustable: tuple[Literal["prompt", "output", "requests"], ...] = ()
    """What the user gave no number for, until the workload has been sized."""
    named: bool = False
    """Whether the user chose the lengths, by a preset or a number. Otherwise they may be chosen to suit the machine."""
    file_rows: int = 0
    """The requests in the user's file, of which `rows` may be a sample."""

    @property
    def longest(self) -> int:
        return self.prompt_tokens.high + self.output_tokens.high

    @property
    def longest_output(self) -> int:
        return max([self.output_tokens.high, *(row.max_tokens or 0 for row in self.rows)])

    @property
    def in_flight(self) -> int:
        """The most requests that the server can have at once."""
        return self.requests if self.rate else min(self.concurrency, self.requests)

    @property
    def mean_prompt(self) -> float:
        return fmean(row.length for row in self.rows) if self.rows else self.prompt_tokens.mean

    @property
    def mean_output(self) -> float:
        exact = [row.max_tokens for row in self.rows if row.max_tokens and not row.capped]
        return fmean(exact) if exact else self.output_tokens.mean

    @property
    def has_known_work(self) -> bool:
        """A measurement's time shows the speed. At a rate it does not, nor where the model sets the lengths."""
        return not self.rate and not any(row.capped for row in self.rows)

    @property
    def may_reuse(self) -> bool:
        """Whether its prompts may begin alike, and so hit the prefix cache."""
        return bool(self.shared_prefix) or any(row.body or row.blocks for row in self.rows)

    @property
    def lengths(self) -> str:
        if not self.rows:
            return f"{self.prompt_tokens} prompt and {self.output_tokens} output tokens"
        prompts, outputs = [row.length for row in self.rows], [row.max_tokens or 0 for row in self.rows]
        about = "about " * any(row.prompt_tokens is None for row in self.rows)
        if any(row.capped for row in self.rows):
            output = f"up to {max(outputs)} output tokens" if all(outputs) else "answers that the model ends"
        else:
            output = f"{Span(min(outputs), max(outputs)) if all(outputs) else self.output_tokens} output tokens"
        return f"{about}{Span(min(prompts), max(prompts))} prompt tokens and {output}"

    def closed_loop(self) -> "Workload":
        """The same requests, each sent as soon as another has been answered."""
        requests = self.concurrency if "requests" in self.adjustable else self.requests
        return self.but(rate=None, replays=False, requests=requests)

    def largest_step(self, seqs: int) -> int:
        """The most tokens that a step can hold with this many requests. All larger budgets are alike."""
        return 1 << (seqs * self.prompt_tokens.high - 1).bit_length()

    def single_stream(self, requests: int = 1) -> "Workload":
        """One short request at a time, long enough to time decoding."""
        tokens = min(max(self.output_tokens.high, 16), 64)
        return self.but(
            prompt_tokens=self.prompt_tokens if self.rows else Span(32, 32),
            output_tokens=Span(tokens, tokens),
            rows=tuple(row.shortened(tokens) for row in self.rows[:1]),
            concurrency=1,
            requests=requests,
            rate=None,
            replays=False,
        )

    def burst(self, requests: int, prompt: int, output: int) -> "Workload":
        """A workload that sends this many requests of random tokens, all at once."""
        return Workload(
            prompt_tokens=Span(prompt, prompt),
            output_tokens=Span(output, output),
            concurrency=requests,
            requests=requests,
            vocabulary=self.vocabulary,
        )

    def full_context(self, requests: int, context: int) -> "Workload":
        """Requests that each fill the context, nearly all of it with the prompt."""
        output = min(8, context // 2)
        return self.burst(requests, context - output, output)

    def crowd(self, requests: int, context: int) -> "Workload":
        """Short prompts, with answers long enough for all of them to be decoded in one step."""
        return self.burst(requests, min(8, context // 2), min(max(self.output_tokens.high, 8), 128, context // 2))

    def at_concurrency(self, concurrency: int) -> "Workload":
        """One short wave of the same kind of requests."""
        prompt, output = min(self.prompt_tokens.high, 128), min(self.output_tokens.high, 64)
        return self.but(
            prompt_tokens=Span(prompt, prompt),
            output_tokens=Span(output, output),
            rows=tuple(row.shortened(output) for row in self.rows),
            concurrency=concurrency,
            requests=concurrency,
            rate=None,
            replays=False,
        )

    def times(self, factor: float) -> "Workload":
        """The load for so many times the GPUs."""
        if factor == 1:
            return self
        concurrency, requests = (max(round(count * factor), 1) for count in (self.concurrency, self.requests))
        return self.but(
            concurrency=concurrency, requests=requests, rate=self.rate and self.rate * factor, replays=False
        )

    def wave(self, requests: int, share: float) -> "Workload":
        """A workload of this many requests at once, with this share of the mean lengths and the same kind of text."""
        prompt, output = (Span(*[max(round(mean), 2)] * 2) for mean in (self.mean_prompt, self.mean_output))
        lengths = {"prompt_tokens": prompt.scaled(share, 16), "output_tokens": output.scaled(share, 8)}
        return self.burst(requests, 1, 1).but(**lengths, shared_prefix=self.shared_prefix, natural=self.natural)

    def warm_up(self, share: float = 1) -> "Workload":
        """One wave with short answers: it reaches the same kernels, which compile on first use.

        On a slow server it has only this `share` of the prompts' tokens.
        """
        output = min(self.output_tokens.high, 24)
        rows = tuple(row.shortened(output) for row in self.rows)
        requests = min(self.in_flight, 8) if self.rate else self.in_flight
        requests = math.ceil(requests * share) if rows else requests
        return self.but(
            prompt_tokens=self.prompt_tokens.scaled(share, 16),
            output_tokens=Span(output, output),
            rows=rows,
            concurrency=requests,
            requests=requests,
            rate=None,
            replays=False,
        )

    def __str__(self) -> str:
        turns = any(row.later_turns for row in self.rows)
        kind = "own " if self.rows else "natural " if self.natural else ""
        unsized = self.rows and "requests" in self.adjustable
        count = (self.file_rows or len(self.rows)) if unsized else self.requests
        source = f"{count:,} {kind}{'conversation' if turns else 'request'}{'s' * (count != 1)}"
        prefix = f", {self.shared_prefix:.0%} shared prefix" if self.shared_prefix else ""
        pace = f"{self.rate:.3g} a second" if self.rate else f"concurrency {self.concurrency}"
        pace += " at the file's own times" * self.replays
        return f"{source}{'' if unsized else self._part_of_file()} of {self.lengths}{prefix}, {pace}"

    def _part_of_file(self) -> str:
        if self.file_rows <= len(self.rows):
            return ""
        first, last = self.rows[0].number, self.rows[-1].number
        part = "a sample" if first is None or last is None else f"numbers {first + 1:,} to {last + 1:,}"
        return f" ({part} of the file's {self.file_rows:,})"


PRESETS: dict[str, dict[str, Any]] = {
    "default": {"prompt_tokens": Span(512, 512), "output_tokens": Span(128, 128)},
    "interactive": {"prompt_tokens": Span(128, 768), "output_tokens": Span(128, 384), "concurrency": 1},
    "chat": {"prompt_tokens": Span(128, 1536), "output_tokens": Span(64, 384), "concurrency": 32},
    "documents": {"prompt_tokens": Span(4096, 12288), "output_tokens": Span(128, 256), "concurrency": 4},
    "agents": {
        "prompt_tokens": Span(4096, 6144),
        "output_tokens": Span(64, 256),
        "concurrency": 8,
        "shared_prefix": 0.9,
    },
    "batch": {"prompt_tokens": Span(256, 1024), "output_tokens": Span(64, 256), "concurrency": 256},
}


class WorkloadOptions(NamedTuple):
    """The options that describe a workload. None is what the user left open."""

    name: str | None = None
    prompt_tokens: Span | None = None
    output_tokens: Span | None = None
    concurrency: int | None = None
    requests: int | None = None
    rate: float | None = None


def build_workload(
    asked: WorkloadOptions,
    notices: list[str],
    usual_concurrency: int = DEFAULT_CONCURRENCY,
    whole_file: bool = False,
    earlier: Workload | None = None,
) -> Workload:
    """Build a workload from a preset, a file of requests or a study's. Only what the user left open may be sized."""
    given = {"prompt": asked.prompt_tokens, "output": asked.output_tokens, "requests": asked.requests}
    named, name = bool(asked.name or asked.prompt_tokens or asked.output_tokens), asked.name or "default"
    if asked.rate and asked.concurrency:
        raise InputError(
            f"--rate {asked.rate:g} and --concurrency {asked.concurrency} are two ways to pace a load. Give one."
        )
    if earlier and not asked.name:
        return _changed(earlier, asked)
    if name.lower() in PRESETS:
        preset = PRESETS[name.lower()]
    elif Path(name).exists():
        preset, given = _of_file(Path(name), asked, notices, whole_file), {"requests": asked.requests}
    else:
        raise InputError(f"--workload {name} is neither a preset nor a file.{suggestion(name, PRESETS)}")
    concurrency = asked.concurrency or preset.get("concurrency", usual_concurrency)
    rate = asked.rate or preset.get("rate")
    requests = _requests_at(rate) if rate else concurrency
    chosen = {
        "prompt_tokens": asked.prompt_tokens or preset["prompt_tokens"],
        "output_tokens": asked.output_tokens or preset["output_tokens"],
        "concurrency": concurrency,
        "requests": asked.requests or requests,
        "rate": rate,
    }
    adjustable = [part for part, value in given.items() if value is None]
    return Workload(**preset | chosen, adjustable=adjustable, named=named)


def _changed(workload: Workload, asked: WorkloadOptions) -> Workload:
    if workload.rows and asked.prompt_tokens:
        raise InputError(f"--prompt-tokens {asked.prompt_tokens} cannot change a study's own prompts. Add --workload.")
    adjustable = set(workload.adjustable)
    if asked.rate or asked.concurrency:
        requests = asked.concurrency or _requests_at(asked.rate or 0)
        concurrency = asked.concurrency or workload.concurrency
        workload = workload.but(rate=asked.rate, replays=False, concurrency=concurrency, requests=requests)
        adjustable.add("requests")
    given = {"prompt": asked.prompt_tokens, "output": asked.output_tokens, "requests": asked.requests}
    return workload.but(
        prompt_tokens=asked.prompt_tokens or workload.prompt_tokens,
        output_tokens=asked.output_tokens or workload.output_tokens,
        requests=asked.requests or workload.requests,
        rows=tuple(map(_without_output_lengths, workload.rows)) if asked.output_tokens else workload.rows,
        adjustable=tuple(part for part, value in given.items() if part in adjustable and value is None),
        named=workload.named or bool(asked.prompt_tokens or asked.output_tokens),
    )


def _requests_at(rate: float) -> int:
    return max(8, round(rate * _SECONDS_AT_A_RATE))


def _of_file(path: Path, asked: WorkloadOptions, notices: list[str], whole: bool) -> dict[str, Any]:
    if asked.prompt_tokens:
        raise InputError(f"--prompt-tokens {asked.prompt_tokens} cannot change the prompts in {path}. Leave it out.")
    read = read_requests(path, from_the_start=whole)
    notices += read.notices
    rate = None if asked.rate or asked.concurrency else rate_of(read.rows)
    rows = read.rows[: asked.requests] if whole else list(sample_rows(read.rows, MOST_ROWS, keep_rate=bool(rate)))
    if asked.output_tokens:
        rows = [_without_output_lengths(row) for row in rows]
    preset = PRESETS["default"] | {"rows": rows, "file_rows": read.total, "rate": rate, "replays": bool(rate)}
    return preset | ({"concurrency": min(read.concurrency, MOST_CONCURRENCY)} if read.concurrency else {})


def _without_output_lengths(row: Row) -> Row:
    turns = tuple(turn.but(max_tokens=None) for turn in row.later_turns)
    return row.but(max_tokens=None, capped=False, later_turns=turns)
