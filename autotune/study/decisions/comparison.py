"""A finalist against the baseline: the gain, how sure it is, and which of the two is exported."""

import math
from dataclasses import dataclass
from statistics import fmean

from autotune.measure.statistics import Gain, Noise, Speeds, estimate_gain
from autotune.search.cut import is_lossy
from autotune.search.history import Boot, Outcome, Trial
from autotune.search.models.surrogate import chance_above_zero
from autotune.search.search import Search
from autotune.study.state import Status

_LIKELY, _PROBABLE = 0.9, 0.7
"""Chances that the finalist is the better launch: for the verdict `likely`, and for being exported."""
_LEAST_BET = 1.02
"""An inconclusive gain below this is not worth changing a launch for."""


@dataclass(frozen=True)
class Comparison:
    finalist: Trial
    reference: Trial
    ours: list[Boot]
    theirs: list[Boot]
    """The plain boots of the finalist, and those of the reference."""
    gain: Gain
    noise: Noise
    posterior_chance: float
    """That the finalist is the faster, by all the boots of the study, those of similar trials included."""
    lossy: bool
    surely_misses: bool
    """The reference misses a limit by more than noise explains."""

    @property
    def status(self) -> Status:
        if self.gain.proven or self.surely_misses:
            return "proved"
        if self.reference.miss:
            return "likely"
        if self.gain.negligible:
            return "no_gain"
        return "likely" if self.gain.chance >= _LIKELY else "inconclusive"

    @property
    def finalist_wins(self) -> bool:
        """Precision is given up only for a gain that is likely."""
        chance = max(self.gain.chance, self.posterior_chance)
        probable = self.gain.ratio > _LEAST_BET and chance >= (_LIKELY if self.lossy else _PROBABLE)
        return probable if self.status == "inconclusive" else self.status != "no_gain"

    @property
    def settled(self) -> bool:
        """Every look at the data is a chance to be fooled, so stopping early asks for more than the last look."""
        gain = self.gain
        if gain.low == gain.high or self.surely_misses:
            return True
        if gain.boots < 2:
            return gain.boots == 1 and gain.high < 1 and not self.reference.miss
        clear = gain.proven and (gain.boots >= 5 or math.log(gain.low) > 0.25 * math.log(gain.ratio))
        return clear or self.status == "no_gain"


def compare(search: Search, finalist: Trial, since: int, same_workload: bool) -> Comparison:
    """Compare the two by their plain boots numbered `since` and up. The finalist must have one.

    `same_workload` says that the search measured what plain boots measure, so that its boots can stand in.
    """
    problem, history, objective = search.problem, search.history, search.problem.objective
    reference = history.reference
    assert reference
    ours, theirs = history.proofs(finalist, since), history.proofs(reference, since)

    def speeds(trial: Trial, outcomes: list[Boot] | list[Trial]) -> Speeds:
        return [[objective.mean_speed([m], problem.gpus(trial.settings)) for m in of.measurements] for of in outcomes]

    sides = speeds(finalist, ours), speeds(reference, theirs)
    enough = min(len(ours), len(theirs)) > 1
    # The first boot of a study runs on a cold host, so it tells of the noise only until plain boots can.
    noise = Noise.of(sides) if enough or not same_workload else search.posterior.boot_noise
    if exact := objective.exact_ratio(finalist, reference):
        gain = Gain(ratio=exact, low=exact, high=exact, boots=1)
    elif ours and theirs:
        gain = estimate_gain(*sides, noise)
    else:
        searched = (
            [] if same_workload and finalist.boot in [boot.number for boot in ours] else speeds(finalist, [finalist])
        )
        own = [*searched, *(sides[0] if same_workload else [])]
        gain = estimate_gain(own, speeds(reference, [reference]), noise).but(boots=0)
    seen: list[Outcome] = [*theirs] or [reference]
    misses = [max(objective.violations(outcome, None).values(), default=0) for outcome in seen]
    surely = reference.violations.get("context", 0) > 0 or fmean(misses) > noise.margin(len(misses), 10**6)
    lossy = is_lossy(finalist.settings, problem.space.knobs, problem.deployment)
    ahead, doubt = search.posterior.ahead([search.posterior.features_of(finalist)], of=reference)
    believed = float(chance_above_zero(ahead - math.log(_LEAST_BET), doubt)[0]) if same_workload and not exact else 0
    return Comparison(finalist, reference, ours, theirs, gain, noise, believed, lossy, bool(reference.miss) and surely)
