"""What speculation brings at each depth, from the acceptance that one deep run has shown."""

import math
from collections.abc import Sequence
from statistics import mean
from typing import NamedTuple

from autotune import priors
from autotune.engine.speculation import copies_text


class DraftTerms(NamedTuple):
    """The logarithm of the speed that drafts bring, in parts that are each uncertain on their own."""

    measured_tokens: float = 0
    """A step gives so many tokens, at the positions whose acceptance has been seen."""
    guessed_tokens: float = 0
    """The tokens a step that are guessed for the positions that no trial has measured."""
    longer_step: float = 0


def pooled_acceptance(loads: Sequence[Sequence[float]]) -> tuple[float, ...]:
    """The mean acceptance at each position, over a drafter's loads at all depths. One short load is rough."""
    positions = range(max(map(len, loads), default=0))
    return tuple(mean(load[position] for load in loads if position < len(load)) for position in positions)


def draft_terms(
    drafter: str, depth: int, accepted: Sequence[float], batch: float, half_batch: float, host_factor: float
) -> DraftTerms:
    """A drafter's terms in the prior mean. `accepted` is by position, and empty before its first run.

    `host_factor` is how many times longer a step was seen to take because the GPU waited for the drafter's host work.
    """
    copies, measured = copies_text(drafter), 1 + sum(accepted[:depth])
    accepted = accepted or [priors.COPIED_DRAFT_ACCEPTED if copies else priors.DRAFT_ACCEPTED]
    declines = len(accepted) > 1 and 0 < accepted[0] >= accepted[-1]
    decay = (accepted[-1] / accepted[0]) ** (1 / (len(accepted) - 1)) if declines else priors.DRAFT_ACCEPTED
    further = (accepted[-1] * decay**step for step in range(1, depth - len(accepted) + 1))
    tokens = 1 + sum(accepted[:depth]) + sum(further)
    # A drafter that copies proposes in some steps only.
    proposing = min(accepted[0] / priors.DRAFT_ACCEPTED * 2, 1) if copies else 1
    each = batch * proposing / (half_batch + batch) + (0 if copies else priors.DRAFT_STEP_COST)
    fixed = 0 if copies else priors.DRAFTER_COST
    step = max(1 + fixed + each * depth, (1 + each * depth) * host_factor)
    return DraftTerms(math.log(measured), math.log(tokens / measured), -math.log(step))
