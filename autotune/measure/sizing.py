"""Sizing a workload once, on the baseline: time is saved on the number of requests, and the lengths are kept."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from autotune.errors import InputError
from autotune.measure.rows import rate_of, sample_rows
from autotune.measure.workload import Workload

_TARGET_SECONDS = 5.0
# Shares of the budget, for one measurement.
_TARGET_SHARE = 1 / 60
_OWN_LENGTHS_SHARE = 1 / 100
"""The budget share of a measurement above which lengths that the user did not choose are shortened."""
_MORE_REQUESTS_SHARE = 1 / 15
"""The budget share of a measurement up to which requests are added for a percentile, or for a sample of a file."""
_LAST_RESORT_SHARE, _SHORTENED_SHARE = 1 / 8, 1 / 40
"""The budget share of a measurement above which the search shortens a preset's lengths, and the share it then takes."""

_SMALLEST_SCALE = 1 / 32
_LEAST_PROMPT, _LEAST_OUTPUT, _LEAST_TURN = 16, 8, 64
_MOST_WAVES = 64
_ROWS_WANTED = 16
_FEWEST_TURNS = 8


@dataclass(frozen=True)
class Sizing:
    workload: Workload
    seconds: float
    """The duration of one measurement on the baseline, estimated from the pilot runs."""
    shortened: Workload | None = None
    """What the search sends instead, where the budget has no room for the user's lengths in every trial."""


def target_seconds(budget: float) -> float:
    """How long a measurement should last."""
    return min(_TARGET_SECONDS, budget * _TARGET_SHARE)


def size_workload(
    workload: Workload,
    run: Callable[[Workload], float],
    budget: float,
    least_requests: int = 1,
    keep_lengths: bool = False,
) -> Sizing:
    """Size a workload, which must fit the context, for the budget. `run` serves a workload and returns its seconds."""
    if workload.rate:
        run(workload.warm_up())
        sized = _with_requests(workload, workload.requests)
        return Sizing(sized, sized.requests / (sized.rate or workload.rate))
    target = target_seconds(budget)
    wave_seconds, scale = _time_one_wave(workload, run, target)
    if not (workload.named or keep_lengths) and wave_seconds > max(budget * _OWN_LENGTHS_SHARE, 1.5 * target):
        chosen = _scaled(workload, scale, workload.adjustable)
        workload, wave_seconds = chosen, wave_seconds * work(chosen) / work(workload)
    requests = workload.requests
    if "requests" in workload.adjustable:
        rows = min(len(workload.rows), _ROWS_WANTED) * (not workload.converses)
        wanted = math.ceil(max(least_requests, rows) / workload.concurrency)
        affordable = int(budget * _MORE_REQUESTS_SHARE / wave_seconds)
        waves = max(min(round(target / wave_seconds), _MOST_WAVES), min(wanted, affordable), 1 + workload.converses)
        requests = workload.concurrency * waves
    sized, seconds = _with_requests(workload, requests), wave_seconds * requests / workload.in_flight
    shortened = _scaled(sized, min(budget * _SHORTENED_SHARE / seconds, 1), workload.adjustable)
    last_resort = seconds > budget * _LAST_RESORT_SHARE and not keep_lengths and shortened != sized
    return Sizing(sized, seconds, shortened if last_resort else None)


def fit_context(workload: Workload, context: int, keep_lengths: bool = False) -> Workload:
    """Shorten the lengths that the user gave no number for, until a request fits."""
    scale, parts = 1.0, () if keep_lengths else workload.adjustable
    # An agent ends its conversation at the context, whatever limits are to be kept.
    while "turns" in workload.adjustable and workload.turns > _FEWEST_TURNS and workload.longest > context:
        whole = workload.requests == workload.concurrency * workload.turns and not workload.at_depth
        workload = workload.but(turns=workload.turns - 1, requests=workload.requests - workload.concurrency * whole)
    while not workload.rows and (longest := _scaled(workload, scale, parts).longest) > context:
        if scale < 1e-4:
            raise InputError(
                f"A request of {longest} tokens does not fit the context of {context}. "
                f"Lower {'--turns, --turn-tokens, ' * workload.converses}--prompt-tokens or --output-tokens, "
                "or raise --max-model-len."
            )
        scale *= 0.8
    return _scaled(workload, scale, parts)


def for_tokenizer(workload: Workload, ratio: float) -> Workload:
    """The workload with as much text, for a tokenizer that needs `ratio` times the tokens. A file stays as it is."""
    return workload if workload.rows or ratio == 1 else _scaled(workload, ratio, ("prompt", "output", "turn"))


def work(workload: Workload) -> float:
    """The work of one request, in prompt tokens. A written token costs more, above all in a small batch."""
    read = workload.mean_read if workload.converses else workload.prompt_tokens.mean
    return read + workload.output_tokens.mean * max(64 / workload.in_flight, 4)


def _time_one_wave(workload: Workload, run: Callable[[Workload], float], target: float) -> tuple[float, float]:
    """The seconds for one request on every connection, and the scale of the longest lengths that were run.

    Lengths grow from small, so that a slow server is never swamped. The rest is extrapolated.
    """
    wave = _with_requests(workload, workload.in_flight)
    scale = 1.0 if workload.rows else _SMALLEST_SCALE
    while True:
        pilot = _scaled(wave, scale, ("prompt", "output", "turn"))
        seconds = run(pilot)
        # A kernel that is built on first use stalls one pilot, which would pass for a machine too slow for the rest.
        # The full lengths follow a pilot that promised them within this time, so they are seldom sent twice.
        if not workload.rows and seconds * (1 + (scale < 1)) > target * 1.5:
            seconds = min(seconds, run(pilot))
        if scale == 1 or seconds * 2 > target * 1.5:
            return seconds * work(wave) / work(pilot), scale
        scale = min(1.0, scale * 2 ** math.floor(math.log2(target * 1.5 / seconds)))


def _with_requests(workload: Workload, requests: int) -> Workload:
    if workload.converses:
        return workload.but(requests=requests, adjustable=())
    rows = sample_rows(workload.rows, requests, keep_rate=workload.replays)
    if workload.replays:
        return workload.but(requests=len(rows), adjustable=(), rows=rows, rate=rate_of(rows) or workload.rate)
    return workload.but(requests=requests, adjustable=(), rows=rows)


def _scaled(workload: Workload, scale: float, parts: Sequence[str]) -> Workload:
    if "prompt" in parts:
        workload = workload.but(prompt_tokens=workload.prompt_tokens.scaled(scale, _LEAST_PROMPT))
    if "turn" in parts and workload.turns > 1:
        workload = workload.but(turn_tokens=workload.turn_tokens.scaled(scale, _LEAST_TURN))
    if "output" in parts:
        workload = workload.but(output_tokens=workload.output_tokens.scaled(scale, _LEAST_OUTPUT))
    return workload
