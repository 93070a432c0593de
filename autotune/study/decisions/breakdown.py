"""Telling a machine that fails every boot from settings that fail."""

import re

from autotune.engine.causes import OUT_OF_MEMORY, Cause
from autotune.search.history import Boot, History, Proposal

_ALIKE_BEFORE_CONTROL, _ALIKE_BEFORE_STOPPING = 2, 3
_ABOUT_MEMORY = (*OUT_OF_MEMORY, Cause.KV_CACHE_TOO_SMALL, Cause.WEIGHTS_OOM)
_WITHOUT_KNOWN_CURE = (Cause.UNKNOWN, Cause.TIMEOUT, Cause.CUDA_FAULT, Cause.REQUEST_FAILED, Cause.PORT_IN_USE)


def alike_failures(history: History, since: int, other_gpus: bool) -> list[Boot]:
    """The latest boots, from number `since` on, as far back as each failed in the same words and measured nothing.

    With `other_gpus`, a fault that is retried on those does not count.
    """
    measured = {trial.boot for trial in history.trials if trial.measurements and not trial.failure}
    streak: list[Boot] = []
    for boot in (history.boots[number] for number in range(len(history.boots) - 1, since - 1, -1)):
        if boot.seconds is None or boot.proposal.slices or boot.proposal.for_answers:
            continue
        if other_gpus and boot.retry and boot.retry.faults > boot.proposal.faults:
            continue
        if streak and not streak[0].searches and boot.searches and not boot.failure:
            continue  # A search boot takes shortcuts, so it does not show that a plain one can serve.
        if (
            not boot.failure
            or boot.failure.traffic
            or boot.number in measured
            or (streak and _words(boot) != _words(streak[0]))
        ):
            break
        streak.append(boot)
    return streak[::-1]


def control_for(history: History, failures: list[Boot]) -> Proposal | None:
    """A boot of the baseline, after several boots have failed alike. If it fails too, they were not to blame."""
    reference = history.reference or next(iter(history.overruled.values()), None)
    if reference is None or len(failures) < _ALIKE_BEFORE_CONTROL or any(boot.proposal.checks for boot in failures):
        return None
    last = failures[-1]
    if len(failures) == _ALIKE_BEFORE_CONTROL and last.proposal.retry_of == failures[0].number and not last.retry:
        return None  # One setting, which failed with a shortcut and without it.
    reason = "a launch that has served, to see whether anything still boots"
    checks = tuple(boot.number for boot in failures)
    return Proposal(settings=reference.settings, booted=reference.settings, reason=reason, checks=checks)


def is_hopeless(failures: list[Boot]) -> bool:
    """Whether a study in which nothing has served should stop, since its boots fail alike with no known cure."""
    last = failures[-1].failure if failures else None
    return len(failures) >= _ALIKE_BEFORE_STOPPING and last is not None and last.cause in _WITHOUT_KNOWN_CURE


def _words(boot: Boot) -> str:
    """A failure as text that is equal for like failures. Numbers are dropped, unless they are sizes of memory."""
    assert boot.failure
    evidence = boot.failure.evidence
    return (
        f"{boot.failure.cause} {evidence if boot.failure.cause in _ABOUT_MEMORY else re.sub(r'[0-9]+', '', evidence)}"
    )
