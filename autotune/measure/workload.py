"""The traffic that every trial of a study serves."""

import contextlib
import functools
import math
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

from autotune.errors import InputError
from autotune.files import suggestion
from autotune.measure.request_file import MOST_ROWS, read_requests
from autotune.measure.rows import Row, rate_of, sample_rows
from autotune.record import Record
from autotune.units import counted, parse_count

DEFAULT_CONCURRENCY = 64
MOST_CONCURRENCY = 8192
MOST_REQUESTS = 1_000_000
_SECONDS_AT_A_RATE = 15
_SLACK = 1.04
_MOST_TRANSCRIPTS = 32
_TIMED_ANSWER_SECONDS, _LONGEST_TIMED_ANSWER = 0.5, 128


class Span(NamedTuple):
    """Lengths in tokens, drawn evenly from this range."""

    low: int
    high: int

    @classmethod
    def parse(cls, value: object) -> "Span":
        with contextlib.suppress(ValueError):
            low, *high = map(parse_count, str(value).split("-", 1))
            if 1 <= low <= max(high, default=low):
                return cls(low, max(high, default=low))
        raise ValueError(f"{value!r} is not a length; give a number such as 512 or 12K, or a range such as 256-1K")

    @property
    def mean(self) -> float:
        return (self.low + self.high) / 2

    def scaled(self, factor: float, least: int) -> "Span":
        return Span(*(max(round(end * factor), min(least, end)) for end in self))

    def __str__(self) -> str:
        return str(self.low) if self.low == self.high else f"{self.low}-{self.high}"


_NO_CONVERSATION: dict[str, Any] = {"turns": 1, "at_depth": False}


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
    fills_batch: bool = False
    """Whether it only has to form the server's largest batch, and ends once it has."""
    turns: int = 1
    """The turns of a conversation. With more than one, `requests` counts turns, and the prompt is that of the first."""
    turn_tokens: Span = Span(0, 0)
    """The tokens that each later turn adds after the answer."""
    at_depth: bool = False
    """Whether conversations are joined in the middle, at depths spread as in a long day, and not played whole."""
    pauses: bool = False
    """Whether each agent waits between its turns."""
    answer_cap: int | None = None
    """In a warm-up, the tokens of the single turn that each agent sends."""
    rows: tuple[Row, ...] = ()
    vocabulary: int = 30_000
    adjustable: tuple[Literal["prompt", "output", "requests", "turns", "turn"], ...] = ()
    """What the user gave no number for, until the workload has been sized."""
    named: bool = False
    """Whether the user chose the lengths, by a preset or a number. Otherwise they may be chosen to suit the machine."""
    file_rows: int = 0
    """The requests in the user's file, of which `rows` may be a sample."""

    @property
    def longest(self) -> int:
        """The tokens of the longest request, with its answer."""
        if self.turns > 1:
            return self.deepest_history + self._most_new + self.output_tokens.high
        return self.prompt_tokens.high + self.output_tokens.high

    @property
    def converses(self) -> bool:
        """Whether each lane is an agent that holds a conversation."""
        return self.turns > 1 or self.at_depth

    @property
    def shared_tokens(self) -> int:
        return int(self.shared_prefix * self.prompt_tokens.low + 1e-6)

    @property
    def deepest_history(self) -> int:
        """The most tokens before a last turn. Text that is cut by estimates needs some slack."""
        each = self.turn_tokens.high + self.output_tokens.high
        return (
            math.ceil(_SLACK * (self.prompt_tokens.high + (self.turns - 2) * each)) + 3 * self.output_tokens.high + 64
        )

    @property
    def _most_new(self) -> int:
        return math.ceil(_SLACK * (self.turn_tokens.high + max(self.mean_read - self.turn_tokens.mean, 0))) + 64

    def depth_at(self, turn: int) -> int:
        """The usual prompt tokens of a turn, counted from zero."""
        return round(self.prompt_tokens.mean + turn * (self.turn_tokens.mean + self.output_tokens.mean))

    def place_of(self, lane: int) -> tuple[int, int]:
        """The row and the turn that a lane stands for. The lanes cover the depths evenly, the deepest first."""
        return self._places[int((1 - (lane + 0.5) / self.in_flight) * len(self._places))][1:]

    @functools.cached_property
    def _places(self) -> list[tuple[int, int, int]]:
        """The depth, the row and the turn of every request of the conversations, from the shallowest."""
        depths = [row.depths for row in self.rows] or [list(map(self.depth_at, range(self.turns)))]
        return sorted((depth, row, turn) for row, each in enumerate(depths) for turn, depth in enumerate(each))

    @property
    def longest_output(self) -> int:
        return max([self.output_tokens.high, *(row.max_tokens or 0 for row in self.rows)])

    @property
    def in_flight(self) -> int:
        """The most requests that the server can have at once."""
        return self.requests if self.rate else min(self.concurrency, self.requests)

    @property
    def mean_prompt(self) -> float:
        if self.converses:
            return fmean(depth for depth, _, _ in self._places)
        return fmean(row.length for row in self.rows) if self.rows else self.prompt_tokens.mean

    @property
    def mean_read(self) -> float:
        """The prompt tokens of an average request that no prefix cache can hold yet."""
        if self.at_depth and self.rows:
            return sum(row.depths[-1] for row in self.rows) / len(self._places)
        first = self.prompt_tokens.mean if self.turns > 1 else self.mean_prompt
        return (first - self.shared_tokens + (self.turns - 1) * self.turn_tokens.mean) / self.turns

    @property
    def mean_output(self) -> float:
        exact = [length for row in self.rows if not row.capped for length in row.answer_lengths if length]
        return fmean(exact) if exact else self.output_tokens.mean

    @property
    def has_known_work(self) -> bool:
        """A measurement's time shows the speed. At a rate it does not, nor where the model sets the lengths."""
        return not self.rate and not any(row.capped for row in self.rows)

    @property
    def may_reuse(self) -> bool:
        """Whether its prompts may begin alike, and so hit the prefix cache."""
        return bool(self.shared_prefix) or self.converses or any(row.body or row.blocks for row in self.rows)

    @property
    def lengths(self) -> str:
        if self.turns > 1:
            return (
                f"{self.turns} turns, which grow from {self.prompt_tokens} prompt tokens by {self.turn_tokens} new and "
                f"{self.output_tokens} output tokens each"
            )
        if self.at_depth:
            depths = Span(self._places[0][0], self._places[-1][0])
            return f"{counted(len(self._places), 'turn')} in all, at {depths} prompt tokens"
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
        prompt = max(math.ceil(self.mean_read), self.turn_tokens.high) if self.converses else self.prompt_tokens.high
        return 1 << (seqs * prompt - 1).bit_length()

    def single_stream(self, requests: int = 1) -> "Workload":
        """One short request at a time, long enough to time decoding."""
        tokens = min(max(self.output_tokens.high, 16), 64)
        return self.but(
            **_NO_CONVERSATION,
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

    def full_context(self, requests: int, context: int, token_seconds: float = math.inf) -> "Workload":
        """Requests that each fill the context, nearly all of it with the prompt.

        On a quick server the answer is longer, or one hitch of the host would decide its speed.
        """
        timed = min(int(_TIMED_ANSWER_SECONDS / token_seconds), _LONGEST_TIMED_ANSWER, context // 32)
        output = min(max(timed, 24), context // 2)
        return self.burst(requests, context - output, output)

    def crowd(self, requests: int, context: int) -> "Workload":
        """Short prompts, with answers long enough for all of them to be decoded in one step."""
        output = min(max(self.output_tokens.high, 8), 128, context // 2)
        return self.burst(requests, min(8, context // 2), output).but(fills_batch=True)

    def at_concurrency(self, concurrency: int) -> "Workload":
        """One short wave of the same kind of requests."""
        prompt, output = min(self.prompt_tokens.high, 128), min(self.output_tokens.high, 64)
        return self.but(
            **_NO_CONVERSATION,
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
        if self.converses:
            return self.but(concurrency=requests, requests=requests)
        prompt, output = (Span(*[max(round(mean), 2)] * 2) for mean in (self.mean_prompt, self.mean_output))
        lengths = {"prompt_tokens": prompt.scaled(share, 16), "output_tokens": output.scaled(share, 8)}
        return self.burst(requests, 1, 1).but(**lengths, shared_prefix=self.shared_prefix, natural=self.natural)

    def warm_up(self, share: float = 1) -> "Workload":
        """One wave with short answers: it reaches the same kernels, which compile on first use.

        On a slow server it has only this `share` of the prompts' tokens.
        """
        output = min(self.output_tokens.high, 24)
        if self.converses:
            return self.but(answer_cap=output)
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
        if self.converses:
            what = counted(len(self.rows), "own conversation") if self.rows else "conversations"
            prefix = f", sharing their first {self.shared_tokens:,} tokens" * bool(self.shared_tokens)
            how = f"{counted(self.requests, 'turn')} timed {'at all depths' if self.at_depth else 'from the start'}"
            return f"{counted(self.concurrency, 'agent')} in {what} of {self.lengths}{prefix}; {how}"
        turns = any(row.later_turns for row in self.rows)
        kind = "own " if self.rows else "natural-text " if self.natural else ""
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
    # The medians of 610 Codex traces: 33 turns from 12K to 80K tokens, of which 94% come from the prefix cache.
    "coding": {
        "prompt_tokens": Span(12288, 12288),
        "output_tokens": Span(352, 352),
        "turn_tokens": Span(1888, 1888),
        "turns": 33,
        "concurrency": 4,
        "shared_prefix": 0.5,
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
    turns: int | None = None
    turn_tokens: Span | None = None
    shared_prefix: int | None = None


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
        return _with_turns(_changed(earlier, asked), asked, whole_file)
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
    if preset.get("turns"):
        adjustable += ["turns", "turn"]
    return _with_turns(Workload(**preset | chosen, adjustable=adjustable, named=named), asked, whole_file)


def _with_turns(workload: Workload, asked: WorkloadOptions, from_the_start: bool) -> Workload:
    """The workload with the options that shape conversations."""
    given = {"--turns": asked.turns, "--turn-tokens": asked.turn_tokens, "--shared-prefix": asked.shared_prefix}
    for option in (option for option, value in given.items() if value is not None and workload.rows):
        raise InputError(f"{option} {given[option]} cannot change the requests in a file. Leave it out.")
    turns, prompt = asked.turns or workload.turns, workload.prompt_tokens.low
    if asked.turn_tokens and turns == 1:
        raise InputError(f"--turn-tokens {asked.turn_tokens} needs later turns. Add --turns N, or --workload coding.")
    if (asked.shared_prefix or 0) >= prompt:
        raise InputError(
            f"--shared-prefix {asked.shared_prefix} is a part of the first prompt. Keep it below {prompt}."
        )
    fixed = {"turns"} if asked.turns else set()
    fixed |= {"turn"} if asked.turn_tokens else set()
    fixed |= {"prompt"} if asked.shared_prefix else set()
    usual = workload.turn_tokens if workload.turn_tokens.high else workload.prompt_tokens
    workload = workload.but(
        turns=turns,
        turn_tokens=asked.turn_tokens or usual if turns > 1 else Span(0, 0),
        shared_prefix=workload.shared_prefix if asked.shared_prefix is None else asked.shared_prefix / prompt,
        adjustable=tuple(part for part in workload.adjustable if part not in fixed),
        named=workload.named or any(given.values()),
        at_depth=not from_the_start and (turns > 1 or any(row.is_transcript for row in workload.rows)),
    )
    if workload.converses and workload.rate:
        raise InputError(
            f"--rate {workload.rate:g} does not go with conversations, whose turns wait for their answers. Give the "
            "number of agents as --concurrency."
        )
    if turns > 1 and from_the_start and not asked.requests:
        return workload.but(requests=workload.concurrency * turns)
    return workload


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
    if transcripts := [row for row in rows if row.is_transcript]:
        # A study measures turns at depth, of which a few conversations have plenty.
        rows, rate = rows if whole else list(sample_rows(transcripts, _MOST_TRANSCRIPTS)), None
    if any(row.body for row in rows) and not whole:
        notices.append(f"The study's folder will hold text from {path}. Reports and exports hold none.")
    if asked.output_tokens:
        rows = [_without_output_lengths(row) for row in rows]
    preset = PRESETS["default"] | {"rows": rows, "file_rows": read.total, "rate": rate, "replays": bool(rate)}
    preset |= {"concurrency": PRESETS["coding"]["concurrency"]} if transcripts else {}
    return preset | ({"concurrency": min(read.concurrency, MOST_CONCURRENCY)} if read.concurrency else {})


def _without_output_lengths(row: Row) -> Row:
    turns = tuple(turn.but(max_tokens=None) for turn in row.later_turns)
    return row.but(max_tokens=None, capped=False, later_turns=turns)
