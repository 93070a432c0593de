"""How the budget is shared between searching and confirming.

Time is held back only for a gain that has been found. Until then, work is begun on the low end of its estimate,
and a deadline ends what turns out longer.
"""

import math
from dataclasses import dataclass

from autotune.engine.knobs import Settings
from autotune.measure.statistics import SMALLEST_GAIN, boots_to_settle
from autotune.search.changes import lossless_rival
from autotune.search.history import Trial
from autotune.search.models.costs import Seconds
from autotune.search.search import Candidate, Search

_GRACE = 0.06
"""The share by which a boot that is under way may outlast the budget. Stopping it takes some of the rest of 10%."""
_CONFIRMING_SHARE = 0.35
_MOST_PAIRS_HELD = 3
LARGE_GAIN = 0.05
"""The expected gain from which a candidate may use the time that was held for making a smaller gain sure."""
_PRICE_OF_THE_BUDGET = 0.05
"""The gain that would be worth the whole budget. A candidate must promise its share of that."""
_CHEAP_SHARE = 0.04
"""The share of the budget below which a measurement is taken anyway, on a server that already runs."""


@dataclass(frozen=True)
class Budget:
    total: float
    left: float
    trials_left: float = math.inf

    @property
    def deadline(self) -> float:
        """The seconds until everything is cut off, which is a little after the budget's end."""
        return self.left + _GRACE * self.total

    def price(self, seconds: Seconds) -> float:
        """The gain that is worth this time, as a logarithm."""
        return _PRICE_OF_THE_BUDGET * seconds.likely / self.total


@dataclass(frozen=True)
class Reserve:
    """The time that the search leaves for its leader."""

    safe: Seconds = Seconds()  # noqa: RUF009
    """The time for the leader's first plain boot, without which it cannot be exported."""
    sure: float = 0
    """The seconds for the boots after that, which tell how sure its gain is and make its lossless rival safe."""
    has_gain: bool = False
    out_of_reach: bool = False
    """Whether the leader's plain boot cannot end in time. Nothing is then held, since another's may be quicker."""
    baseline: float = 0
    """The part of `sure` for the baseline's first plain boot, without which no gain is proved."""
    lead: float = 0
    """The leader's gain, as a logarithm."""

    def for_proof(self, candidate: Candidate) -> float:
        """The seconds that even a large hope may not use. Only a greater gain is worth leaving this one unproved."""
        return self.baseline if candidate.gain < self.lead else 0


def reserve(search: Search, budget: Budget) -> Reserve:
    history, reference = search.history, search.history.reference
    leader = next(search.posterior.finalists(), None) if reference else None
    if reference is None or leader is None:
        return Reserve()
    safe = Seconds() if leader.number in history.confirmed() else first_plain_boot(search, leader)
    # A repair of a launch that does not boot is a gain too.
    if not leader.settings or safe.low > budget.deadline:
        return Reserve(out_of_reach=safe.low > budget.deadline)
    lossless = lossless_rival(search, leader)
    beside = first_plain_boot(search, lossless).likely if lossless and lossless.number not in history.confirmed() else 0
    if leader is reference or not needs_comparing(search, leader):
        return Reserve(safe, beside, has_gain=True)
    ours, theirs = (search.costs.plain_boot(trial) for trial in (leader, reference))
    # The baseline's boots count only if they can have alternated with the leader's.
    lead, booted = search.posterior.lead(leader, reference), len(history.proofs(reference, since=leader.boot or 0))
    wanted = boots_to_settle(math.exp(lead), search.posterior.boot_noise)
    pairs = max(min(wanted, _MOST_PAIRS_HELD, int(_CONFIRMING_SHARE * budget.total / (ours + theirs).likely)), 1)
    first = theirs.high * (not booted)
    more = ours * max(pairs - max(len(history.proofs(leader)), 1), 0) + theirs * max(pairs - booted, 0)
    return Reserve(safe, max(more.likely + beside, first), has_gain=True, baseline=first, lead=lead)


def first_plain_boot(search: Search, trial: Trial) -> Seconds:
    return search.costs.plain_boot(trial, stress_context=trial.context or 1)


def baseline_boot(search: Search) -> Seconds:
    """The time for one plain boot of the baseline, without which no gain in speed is proved."""
    assert search.history.reference
    return search.costs.plain_boot(search.history.reference) * search.problem.objective.scores_workload


def needs_comparing(search: Search, finalist: Trial) -> bool:
    """Whether a finalist's gain has noise, and so needs pairs of boots. A longer context does not."""
    reference = search.history.reference
    assert reference
    return not search.problem.objective.exact_ratio(finalist, reference) and reference.violations.get("context", 0) <= 0


def time_needed(search: Search, candidate: Candidate) -> Seconds:
    """The time for a candidate's trial, and for the plain boot without which it would be of no use."""
    deployment = search.problem.deployment
    # vLLM compiles anew for the length that `auto` came to, unless that is the model's maximum.
    fitted = not deployment.shape(candidate.settings).length and candidate.context < deployment.checkpoint.max_length
    return candidate.cost + search.costs.plain_boot(candidate.settings, candidate.context, after_trial=not fitted)


def may_boot(search: Search, budget: Budget, held: Reserve, candidate: Candidate) -> bool:
    needed = time_needed(search, candidate)
    if not held.has_gain:
        # A first build that is cut off leaves nothing behind, so it is not begun on hope.
        hoped = needed.likely if search.costs.boots.builds_flashinfer(candidate.settings) else needed.low
        return (candidate.cost.high if held.out_of_reach else hoped) <= budget.left
    kept = held.sure if candidate.gain < LARGE_GAIN else held.for_proof(candidate)
    return max(needed.likely, candidate.cost.likely + held.safe.high) + kept <= budget.left


def may_screen(
    search: Search, budget: Budget, held: Reserve, candidate: Candidate, booted: Settings, screened: int
) -> bool:
    """Whether there is time to measure a candidate on a running server that has measured `screened` settings."""
    # If it wins, its plain boot may compile where the leader's would not.
    plain = search.costs.plain_boot(search.costs.without_compiling(candidate.settings, booted), candidate.context or 1)
    cheap = candidate.cost.likely <= _CHEAP_SHARE * budget.total and screened <= 4
    if cheap or not held.has_gain or candidate.gain >= LARGE_GAIN:
        after = min(plain.low, held.safe.low if held.has_gain else math.inf) + held.for_proof(candidate)
        return candidate.cost.likely + after <= budget.deadline
    return 2 * candidate.cost.likely + max(plain.likely, held.safe.high) + held.sure <= budget.left


def may_soak_baseline(search: Search, budget: Budget) -> bool:
    """Whether the baseline's first boot has time for plain text in its soak, beside the least study that is of use."""
    return (search.costs.first_pass + least_study(search)).likely <= budget.left


def search_deadline(search: Search, budget: Budget, booting: bool) -> float:
    """The seconds after which a step of the search is cut off, to leave time for the leader's plain boot."""
    safe = reserve(search, budget).safe
    return budget.deadline - (safe.high if booting else safe.low)


def spare_in_search(search: Search, budget: Budget, settings: Settings, context: int) -> float:
    """The seconds for measuring a trial that still leave time for its plain boot. The baseline is never cut short."""
    if not search.history.reference:
        return math.inf
    return budget.deadline - search.costs.plain_boot(settings, context).high


def spare_in_plain_boot(search: Search, budget: Budget, context: int) -> float:
    """The seconds for measuring that still leave time for the checks after it.

    Once there is a launch to export, a measurement that is cut short would only distort the comparison.
    """
    if search.history.confirmed():
        return math.inf
    return budget.deadline - search.costs.after_measuring(context).high


def worth_trying(budget: Budget, candidate: Candidate) -> bool:
    """Whether a candidate's gain is worth its time. A longer budget accepts smaller gains, and --trials any."""
    if budget.trials_left < math.inf:
        return True
    return candidate.gain >= min(max(budget.price(candidate.cost), 1e-4), 0.005)


def worth_a_boot(search: Search, budget: Budget, held: Reserve, candidate: Candidate) -> bool:
    """Whether a candidate is worth a boot. Once a gain has been found, it must also pay for its own plain boot."""
    if not (worth_trying(budget, candidate) and held.has_gain) or budget.trials_left < math.inf:
        return worth_trying(budget, candidate)
    return candidate.gain >= min(budget.price(time_needed(search, candidate)), SMALLEST_GAIN)


def least_study(search: Search, candidate: Candidate | None = None) -> Seconds:
    """What a useful study takes after its baseline: a trial, its plain boot, and one more of the baseline."""
    reference, costs = search.history.reference, search.costs
    own = reference.settings if reference else {}
    context = (reference and reference.context) or 1
    trying = time_needed(search, candidate) if candidate else costs.trial(own) + costs.plain_boot(own, context)
    return trying + costs.plain_boot(reference or own)


def rounded_up(seconds: float) -> float:
    """The seconds rounded up to a budget that is easy to type."""
    step = 10 if seconds <= 120 else 60 if seconds <= 3600 else 300
    return math.ceil(seconds / step) * step
