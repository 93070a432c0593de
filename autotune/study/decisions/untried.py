"""What a study leaves untried, each with its own reason."""

import math
from collections import defaultdict
from typing import Any

from autotune.engine import knobs
from autotune.engine.kernels import KERNEL_KNOBS, is_kernel
from autotune.engine.knobs import Settings
from autotune.search.samplers.choice import SAMPLERS
from autotune.search.search import Candidate, Search
from autotune.search.space import Knob, LeftOut, value_text
from autotune.study.decisions.budget import Budget, may_boot, reserve, time_needed, worth_a_boot
from autotune.units import format_seconds

_MOST_WEIGHED = 256
_SLOWER = -0.06
_AUTOMATIC = "is what vLLM chooses by itself"


def untried_values(search: Search, budget: Budget) -> list[LeftOut]:
    """The values that no trial had, with the reasons. Each is judged as one change to the leader."""
    problem, leader = search.problem, search.posterior.ranked[0]
    groups: dict[tuple[str, str], list[Any]] = defaultdict(list)
    for name, knob in problem.space.knobs.items():
        held = {value_text(problem.holds(name, trial.settings)) for trial in search.history.judged()}
        held |= {value_text(problem.deployment.value(trial.settings, name)) for trial in search.history.judged()}
        missing = [value for value in knob.values if value_text(value) not in held]
        if name in KERNEL_KNOBS:
            used = {search.history.facts(t).kernels.get(KERNEL_KNOBS[name], "") for t in search.history.judged()}
            for value in [value for value in missing if any(is_kernel(str(value), kernel) for kernel in used)]:
                missing.remove(value)
                groups[name, _AUTOMATIC].append(value)
        if name == knobs.SPECULATION and not knob.asked:
            # Each drafter that never ran is named once, by its deepest value.
            ran = {problem.deployment.shape(trial.settings).drafter for trial in search.history.judged()}
            deepest = {problem.deployment.shape({name: value}).drafter: value for value in missing}
            missing = [value for drafter, value in deepest.items() if drafter not in ran]
        for index, value in enumerate(missing):
            if index >= _MOST_WEIGHED // len(problem.space.knobs):
                groups[name, "not reached"].append(value)
            elif reason := _reason(search, budget, knob, search.one_change(leader.settings, name, value), value):
                groups[name, reason].append(value)
    return [LeftOut(knob=name, values=values, reason=reason) for (name, reason), values in groups.items()]


def _reason(search: Search, budget: Budget, knob: Knob, settings: Settings, value: Any) -> str:
    """Why a value was not tried. Empty for an unpromising size that the user did not list, as those are too many."""
    candidate = next(iter(search.weigh([settings])), None)
    promising = candidate and worth_a_boot(
        search, Budget(budget.total, budget.left), reserve(search, budget), candidate
    )
    point, leader = search.posterior.features(settings), search.posterior.ranked[0]
    ahead = float(search.posterior.ahead([point], of=leader).mean[0])
    # The search would also look at a likely loser, in case its guess is wrong. That is no gain to hold out to the user.
    loses = ahead < _SLOWER and search.problem.objective.scores_workload and not leader.miss
    fits = candidate and budget.trials_left > 0 and may_boot(search, budget, reserve(search, budget), candidate)
    if candidate and promising and not fits and (search.bonus(settings) or not loses):
        return _why_unaffordable(search, budget, candidate)
    if knobs.spec_of(knob.name).is_size and not knob.asked:
        return ""
    if search.problem.deployment.value(settings, knob.name) != value and value is not None:
        return f"does not apply beside the leader's {' and '.join(knob.when)}"
    if candidate is None:
        same = _AUTOMATIC if knob.name in KERNEL_KNOBS else "acts as a value that was tried"
        return search.rules.why_not(settings, point.shape) or same
    if not SAMPLERS[search.problem.sampler].follows_model:
        return f"--sampler {search.problem.sampler} did not reach it"
    if ahead >= _SLOWER:
        return "was not reached" if promising else "promises too little"
    ratio = math.exp(ahead)
    return "expected to be slower, " + (f"about {ratio:.1f}x" if ratio >= 0.1 else "under 0.1x")


def _why_unaffordable(search: Search, budget: Budget, candidate: Candidate) -> str:
    if budget.trials_left <= 0:
        return "--trials was reached"
    needed = format_seconds(time_needed(search, candidate).likely)
    building = ", with FlashInfer's first build" * search.costs.boots.builds_flashinfer(candidate.settings)
    return f"no time was left for it: trying and checking it takes about {needed}{building}"
