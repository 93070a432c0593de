"""The traffic that every trial of a study serves."""

import math
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

from autotune.errors import InputError
from autotune.files import suggestion
from autotune.measure.request_file import MOST_ROWS, Row, read_requests, sample_rows
from autotune.record import Record

PROSE = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8")
NATURAL_PROMPT_LIMIT = 768
"""Tokens. Past this the prose would repeat, and repeats flatter speculation."""
DEFAULT_CONCURRENCY = 64
MOST_CONCURRENCY = 8192
MOST_REQUESTS = 1_000_000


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
    """Requests a second, arriving at random whatever the server does. Without it the loop is closed."""
    shared_prefix: float = 0
    """The part of the shortest prompt that all requests have in common."""
    natural: bool = False
    """Prose, with answers that end when the model ends them. Otherwise random tokens, in exact counts."""
    sampled: bool = False
    """Requests use top-p sampling, which takes more memory than greedy decoding."""
    rows: tuple[Row, ...] = ()
    vocabulary: int = 30_000
    adjustable: tuple[Literal["prompt", "output", "requests"], ...] = ()
    """What the user gave no number for, until the workload has been sized."""
    named: bool = False
    """The user chose the lengths, by a preset or a number. Otherwise they may be chosen to suit the machine."""
    file_rows: int = 0
    """The requests in the user's file, of which `rows` may be a sample."""

    @property
    def longest(self) -> int:
        return self.prompt_tokens.high + self.output_tokens.high

    @property
    def in_flight(self) -> int:
        """The most requests that the server can have at once."""
        return self.requests if self.rate else min(self.concurrency, self.requests)

    @property
    def lengths(self) -> str:
        return f"{self.prompt_tokens} prompt and {self.output_tokens} output tokens"

    def largest_step(self, seqs: int) -> int:
        """No step can hold more tokens than this, so all larger budgets are alike."""
        return 1 << (min(seqs, self.in_flight) * self.prompt_tokens.high - 1).bit_length()

    def single_stream(self, requests: int = 1) -> "Workload":
        """One short request at a time, long enough to time decoding."""
        tokens = min(max(self.output_tokens.high, 16), 64)
        return self.but(
            prompt_tokens=self.prompt_tokens if self.rows else Span(32, 32),
            output_tokens=Span(tokens, tokens),
            rows=tuple(row.but(max_tokens=min(row.max_tokens or tokens, tokens)) for row in self.rows[:1]),
            concurrency=1,
            requests=requests,
            rate=None,
        )

    def burst(self, requests: int, prompt: int, output: int) -> "Workload":
        """This workload sends so many requests of random tokens, all at once."""
        return Workload(
            prompt_tokens=Span(prompt, prompt),
            output_tokens=Span(output, output),
            concurrency=requests,
            requests=requests,
            vocabulary=self.vocabulary,
        )

    def crowd(self, requests: int, context: int) -> "Workload":
        """Short prompts, with answers long enough for all of them to be decoded in one step."""
        return self.burst(requests, min(8, context // 2), min(max(self.output_tokens.high, 8), 128, context // 2))

    def warm_up(self, share: float = 1) -> "Workload":
        """One wave with short answers: it reaches the same kernels, which compile on first use.

        On a slow server it has only this `share` of the prompts' tokens.
        """
        output = min(self.output_tokens.high, 24)
        rows = tuple(row.but(max_tokens=min(row.max_tokens or output, output)) for row in self.rows)
        requests = min(self.in_flight, 8) if self.rate else self.in_flight
        requests = math.ceil(requests * share) if rows else requests
        return self.but(
            prompt_tokens=self.prompt_tokens.scaled(share, 16),
            output_tokens=Span(output, output),
            rows=rows,
            concurrency=requests,
            requests=requests,
            rate=None,
        )

    def __str__(self) -> str:
        source = "own requests" if self.rows else "natural requests" if self.natural else "requests"
        pace = f"{self.rate:g} a second" if self.rate else f"concurrency {self.concurrency}"
        if self.rows and "requests" in self.adjustable:
            return f"{self.file_rows or len(self.rows):,} {source}, {pace}"
        prefix = f", {self.shared_prefix:.0%} shared prefix" if self.shared_prefix else ""
        source = source.removesuffix("s") if self.requests == 1 else source
        sample = f" (a sample of the file's {self.file_rows:,})" if self.file_rows > len(self.rows) else ""
        return f"{self.requests} {source}{sample} of {self.lengths}{prefix}, {pace}"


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


def build_workload(
    name: str | None,
    prompt_tokens: Span | None,
    output_tokens: Span | None,
    concurrency: int | None,
    requests: int | None,
    rate: float | None,
    usual_concurrency: int = DEFAULT_CONCURRENCY,
) -> Workload:
    """Build a workload from a preset or a file of requests. Only what the user left open may be sized."""
    given = {"prompt": prompt_tokens, "output": output_tokens, "requests": requests}
    named, name = bool(name or prompt_tokens or output_tokens), name or "default"
    if name.lower() in PRESETS:
        preset = PRESETS[name.lower()]
    elif Path(name).exists():
        if prompt_tokens:
            raise InputError(f"--prompt-tokens {prompt_tokens} cannot change the prompts in {name}. Leave it out.")
        rows = read_requests(Path(name))
        rows = [row.but(max_tokens=None) for row in rows] if output_tokens else rows
        preset = PRESETS["default"] | {"rows": sample_rows(rows, MOST_ROWS), "file_rows": len(rows)}
        given = {"requests": requests}
    else:
        raise InputError(f"--workload {name} is neither a preset nor a file.{suggestion(name, PRESETS)}")
    if rate and concurrency:
        raise InputError(f"--rate {rate:g} and --concurrency {concurrency} are two ways to pace a load. Give one.")
    concurrency = concurrency or preset.get("concurrency", usual_concurrency)
    chosen = {
        "prompt_tokens": prompt_tokens or preset["prompt_tokens"],
        "output_tokens": output_tokens or preset["output_tokens"],
        "concurrency": concurrency,
        "requests": requests or (max(8, round(rate * 15)) if rate else concurrency),
    }
    adjustable = [part for part, value in given.items() if value is None]
    return Workload(**preset | chosen, rate=rate, adjustable=adjustable, named=named)
