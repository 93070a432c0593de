"""What a search boot measures next, and for how long."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.engine.knobs import Settings
from autotune.engine.live_limits import Limits
from autotune.engine.speculation import depth_of
from autotune.measure.measurement import Measurement
from autotune.measure.sizing import target_seconds
from autotune.search.candidates import earlier_winner
from autotune.search.cut import is_lossy
from autotune.search.history import Boot, Trial
from autotune.search.limits import other_limits
from autotune.search.models.costs import Pace
from autotune.search.models.host_limit import profiles
from autotune.search.problem import Problem
from autotune.search.samplers.base import Sampler
from autotune.search.search import Candidate, Search
from autotune.study.decisions.budget import least_study, may_boot, may_screen, reserve, worth_trying
from autotune.study.decisions.situation import Situation

_MOST_REPEATS = 3
_LOSING = 1.5
"""The multiple of the leader's time after which a measurement is abandoned."""
_FEWEST_SCREENED = 3
"""The number of trials in the study up to which a batch limit may be screened however small its expected gain."""
_CANNOT_WAIT = 0.1
"""The expected gain of another boot from which it does not wait for those."""
_FEW_TRIALS, _SCREENING_SHARE = 20, 0.3
"""With fewer trials left, a screened one must promise this share of the gain of another boot."""
_SPARE_MEASUREMENTS = 8
_NEW_PACE = 0.1
"""The gain from which the GPU may wait for the host where it did not, or the reverse."""
_MATTERS_SHARE, _PROBE_SHARE = 0.05, 0.015
"""Shares of the budget: from which a full-length prompt's time matters, and for timing a shorter one."""


@dataclass(frozen=True)
class Pruning:
    """What the leader demands of a trial's measurements."""

    give_up_after: float | None = None
    """The seconds after which a measurement has clearly lost."""
    least_speed: float = -math.inf
    """The logarithm of the lowest speed at which a trial may still lead."""
    leader: Measurement | None = None


def pruning(now: Situation) -> Pruning:
    if not now.history.reference:
        return Pruning()
    posterior, objective = now.search.posterior, now.problem.objective
    leader = posterior.ranked[0]
    workload, load = now.search.workload, leader.measurements[0]
    comparable = leader.status == "complete" and objective.scores_workload and workload.has_known_work
    comparable = comparable and not objective.chooses_load
    # On natural text the leader's answers may have ended early, where another's go on.
    longest = max(workload.requests * workload.mean_output / max(load.output_tokens, 1), 1) if workload.natural else 1
    limit = _LOSING * load.seconds * longest + 1
    return Pruning(limit if comparable else None, posterior.speed(leader) - 0.01, load)


def repeats(measurements: Sequence[Measurement], speed: float, pace: Pace, bar: Pruning) -> bool:
    """Whether to measure once more. Only a setting that may lead is worth that."""
    may_lead = not measurements[-1].abandoned and math.log(speed) > bar.least_speed
    return may_lead and len(measurements) < _MOST_REPEATS and pace.repeats(measurements)


def has_new_loss(now: Situation, settings: Settings) -> bool:
    """Whether the settings have a lossy value that no boot has passed the measure of quality with."""
    problem = now.problem
    passed = [boot.proposal.settings for boot in now.history.boots.values() if boot.quality and not boot.failure]
    new = {name: value for name, value in settings.items() if all(other.get(name) != value for other in passed)}
    return is_lossy(new, problem.space.knobs, problem.deployment)


def next_limits(now: Situation, sampler: Sampler, boot: Boot, limits: Limits, screened: int) -> Candidate | None:
    """The most promising batch limits that the budget allows, on a boot that has measured `screened` settings."""
    search, budget = now.search, now.budget
    if budget.trials_left <= 0 or not now.history.reference:
        return None
    held, owed = reserve(search, budget), len(now.history.trials) <= _FEWEST_SCREENED
    owed = owed and not (sampler.follows_model and any(c.gain >= _CANNOT_WAIT for c in sampler.candidates()[:3]))
    options = other_limits(search, boot, limits, sampler.screening_credit)
    if search.problem.earlier.correlation and (winner := earlier_winner(search)):
        same = next((option for option in options if option.identity == winner.identity), None)
        if same or may_boot(search, budget, held, winner):
            return same
    # Where trials are the scarce thing, a screened one must bring about as much as the next boot's would.
    boots = (
        c
        for c in (sampler.candidates() if budget.trials_left < _FEW_TRIALS else ())
        if may_boot(search, budget, held, c)
    )
    least = _SCREENING_SHARE * next((c.priority for c in boots), 0)
    worthy = (option for option in options if (owed or worth_trying(budget, option)) and option.gain >= least)
    return next(
        (option for option in worthy if may_screen(search, budget, held, option, boot.proposal.booted, screened)), None
    )


def limits_to_set(problem: Problem, settings: Settings, boot: Boot, started_with: Limits) -> Limits:
    """The limits to give the scheduler. One that the settings leave as booted keeps the scheduler's own value."""
    each = zip(problem.limits(settings), problem.limits(boot.proposal.booted), started_with, strict=True)
    limits = Limits(*(real if wanted == booted else min(wanted, real) for wanted, booted, real in each))
    drafting = problem.deployment.drafting(settings)
    return limits._replace(depth=depth_of(drafting) * (drafting != problem.deployment.drafting(boot.proposal.booted)))


def trial_to_profile(now: Situation, boot: Boot) -> Trial | None:
    """The leader, if this boot measured it and a profile takes little of what time is left."""
    leader = now.search.posterior.ranked[0] if now.history.reference and boot.proposal.profile else None
    if leader is None or leader.boot != boot.number:
        return None
    if any(_stands_in(now.search, now.history.trials[profile.trial], leader) for profile in profiles(now.history)):
        return None
    # Until there is a gain, the time for a trial and its plain boot comes first.
    held = reserve(now.search, now.budget)
    spare = now.budget.left - (held.safe.high if held.has_gain else least_study(now.search).low)
    if held.has_gain and profiles(now.history):  # Another profile only guides a further boot of the search.
        spare -= held.sure + now.search.costs.trial(leader.settings).low
    return leader if spare > _SPARE_MEASUREMENTS * target_seconds(now.budget.total) else None


def _stands_in(search: Search, profiled: Trial, leader: Trial) -> bool:
    """Whether one trial's profile does for another, whose GPU does the same work at about the same pace."""
    if not search.problem.objective.scores_workload:
        return True  # A context study needs one only for its survey.
    posterior = search.posterior
    changed = posterior.differences(posterior.features_of(leader), posterior.features_of(profiled))
    return changed.keys() <= search.problem.only_for_host and posterior.lead(leader, profiled) < _NEW_PACE


def is_worth_timing(now: Situation, depth: int, context: int) -> bool:
    """Whether to time the baseline on a prompt of this length: it is cheap, or it prices a dear one of full length.

    A short prompt's time is mostly overhead, which overprices longer ones. So the latter goes by the low estimate.
    """
    costs, total = now.search.costs, now.budget.total
    matters = depth < context and costs.long_prompt(context).high >= _MATTERS_SHARE * total
    own = costs.long_prompt(depth)
    return own.likely <= _PROBE_SHARE * total or (matters and own.low <= _MATTERS_SHARE * total)


def concurrencies_to_time(now: Situation, boot: Boot) -> list[int]:
    """Higher concurrencies to time once for each launch if a finalist adds speculation, to show where it pays."""
    history, shape = now.history, now.problem.deployment.shape
    plain = [other for other in history.boots.values() if other.confirms is not None]
    drafters = {shape(other.proposal.settings).drafter for other in plain}
    unasked = history.reference and not shape(history.reference.settings).drafter
    timed = any(other.speed_at for other in plain if other.confirms == boot.confirms)
    if (
        now.problem.objective.compares_layouts
        or not (unasked and any(drafters))
        or timed
        or now.budget.left < _SPARE_MEASUREMENTS * target_seconds(now.budget.total)
    ):
        return []
    higher = (now.search.workload.in_flight * 4**step for step in (1, 2, 3))
    return [concurrency for concurrency in higher if concurrency <= shape(boot.proposal.settings).admitted]
