"""Sizing a workload once, on the baseline, so that a measurement lasts seconds on any hardware."""

import math
from collections.abc import Callable, Sequence

from autotune.errors import InputError
from autotune.measure.workload import Span, Workload

TARGET_SECONDS = 5.0
_SMALLEST_SCALE = 1 / 32
_LEAST_PROMPT, _LEAST_OUTPUT = 16, 8
_MOST_WAVES = 64


def size_workload(workload: Workload, context: int, least_requests: int, run: Callable[[Workload], float]) -> Workload:
    """`run` serves a workload and returns its seconds. Lengths grow from small, so a slow server is never swamped."""
    workload = fit_context(workload, context)
    if not workload.adjustable or workload.rate:
        return workload.but(adjustable=())
    wave = workload.but(requests=workload.in_flight)
    scale = _SMALLEST_SCALE if {"prompt", "output"} & set(workload.adjustable) else 1.0
    seconds = run(_scaled(wave, scale))
    while scale < 1 and seconds * 2 <= TARGET_SECONDS * 1.5:
        scale = min(1.0, scale * 2 ** math.floor(math.log2(TARGET_SECONDS * 1.5 / seconds)))
        seconds = run(_scaled(wave, scale))
    sized = _scaled(workload, scale)
    if "requests" in workload.adjustable:
        waves = min(max(round(TARGET_SECONDS / seconds), 1), _MOST_WAVES)
        sized = sized.but(requests=max(workload.concurrency * waves, least_requests))
    return sized.but(adjustable=(), rows=sized.rows[: sized.requests])


def fit_context(workload: Workload, context: int) -> Workload:
    """Shorten the lengths that the user left open until a request fits."""
    scale = 1.0
    while not workload.rows and _scaled(workload, scale).longest > context:
        if scale < 1e-4:
            raise InputError(
                f"A request of {_scaled(workload, scale).longest} tokens does not fit the context of {context}. "
                "Lower --prompt-tokens or --output-tokens, or raise --max-model-len."
            )
        scale *= 0.8
    return _scaled(workload, scale)


def keep_rows_that_fit(workload: Workload, prompt_lengths: Sequence[int], context: int) -> Workload:
    """Also notes the range of the lengths that are left, for the search to reason with."""
    sized = [
        (row, length, row.max_tokens or workload.output_tokens.high)
        for row, length in zip(workload.rows, prompt_lengths, strict=True)
    ]
    fitting = [(row, prompt, output) for row, prompt, output in sized if prompt + output <= context]
    if not fitting:
        raise InputError(f"No request in the workload file fits the context of {context}. Raise --max-model-len.")
    prompts, outputs = [prompt for _, prompt, _ in fitting], [output for _, _, output in fitting]
    own_lengths = any(row.max_tokens for row in workload.rows)
    return workload.but(
        rows=tuple(row.but(max_tokens=output) if own_lengths else row for row, _, output in fitting),
        prompt_tokens=Span(min(prompts), max(prompts)),
        output_tokens=Span(min(outputs), max(outputs)) if own_lengths else workload.output_tokens,
    )


def _scaled(workload: Workload, scale: float) -> Workload:
    if "prompt" in workload.adjustable:
        workload = workload.but(prompt_tokens=workload.prompt_tokens.scaled(scale, _LEAST_PROMPT))
    if "output" in workload.adjustable:
        workload = workload.but(output_tokens=workload.output_tokens.scaled(scale, _LEAST_OUTPUT))
    return workload
