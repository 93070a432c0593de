"""What speculation brings at each depth, from the acceptance that one deep run has shown."""

import math
from collections.abc import Sequence

from autotune import priors
from autotune.engine.speculation import copies_text


def draft_guesses(
    drafter: str, depth: int, accepted: Sequence[float] | None, batch: float, half_batch: float
) -> tuple[float, float]:
    """The logarithms of the tokens that a step gives, and of its speed. `accepted` is by position, for each step."""
    copies = copies_text(drafter)
    if not accepted:
        first = priors.COPIED_DRAFT_ACCEPTED if copies else priors.MODEL_DRAFT_ACCEPTED
        accepted = [first]
    further = (accepted[-1] * priors.NEXT_DRAFT_ACCEPTED**step for step in range(1, depth - len(accepted) + 1))
    tokens = 1 + sum(accepted[:depth]) + sum(further)
    # A drafter that copies proposes in some steps only.
    proposed = depth * (min(accepted[0] / priors.NEXT_DRAFT_ACCEPTED * 2, 1) if copies else 1)
    verifying = batch * proposed / (half_batch + batch)
    drafting = 0 if copies else priors.DRAFT_STEP_COST * depth
    return math.log(tokens), -math.log1p(verifying + drafting)
