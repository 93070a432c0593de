"""Whether to survey kernels now, and which of them each slice tries."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from autotune import priors
from autotune.engine import knobs
from autotune.engine.causes import OUT_OF_MEMORY, Cause
from autotune.engine.knobs import Settings
from autotune.execution.pool import Availability
from autotune.search.history import Proposal, settings_key
from autotune.search.limits import with_screening_limits
from autotune.search.models.host_limit import is_host_bound, profiles
from autotune.search.models.slices import slice_bytes
from autotune.search.search import Candidate, Search
from autotune.search.survey import MATRIX_FAMILIES, findings, kernels_in, packed, surveys
from autotune.study.decisions.budget import LARGE_GAIN, baseline_boot, reserve, time_needed, worth_trying
from autotune.study.decisions.long_shot import for_plain_boot
from autotune.study.decisions.shortcuts import imports_ahead
from autotune.study.decisions.situation import Situation

_MOST_ATTEMPTS = 2
_ONE_ENGINE = {knobs.PIPELINE_PARALLEL: 1, knobs.DATA_PARALLEL: 1}
_SHARE_OF_SAVINGS = 0.6
"""The most that a survey may cost, as a share of the boots that it saves. The best of them is booted anyway."""
_SHARE_OF_BUDGET = 0.015
"""What a survey may cost even where no kernel promises enough for a boot. Kernels differ more than any guess allows."""
_MOST_SLICES, _FEWEST_FOR_A_GPU = 16, 3
CROWDED = (*OUT_OF_MEMORY, Cause.WEIGHTS_OOM, Cause.GPU_BUSY, Cause.HOST_OOM, Cause.PORT_IN_USE)
"""The failures after which a slice gets a second try, with fewer slices beside it."""


def next_survey(now: Situation, gpus: Availability, next_up: Candidate) -> Proposal | None:
    """A survey to run before `next_up`, if one pays."""
    search = now.search
    if not (now.problem.deployment.checkpoint.slice and profiles(now.history)) or why_broken(search):
        return None
    around = _starting_point(search)
    if _host_is_the_limit(search, around) or now.problem.gpus(around) > gpus.free:
        return None
    # No kernel lengthens the context, so there it gains only as part of the next step.
    for_speed = now.problem.objective.scores_workload
    leader = _with_graphs(search, search.posterior.ranked[0].settings if for_speed else next_up.settings)
    waiting = [
        kernel
        for kernel in _unsurveyed(search, around, now.running)
        if _is_part_of(search, kernel, next_up) or not _holds_up(now, kernel, around, leader)
    ]
    unasked = (kernel for kernel in waiting if not any(now.problem.space.knobs[name].asked for name in kernel))
    rivals = search.weigh(now.problem.tidy(leader | kernel) for kernel in unasked)
    saved = sum(rival.cost.likely for rival in rivals if worth_trying(now.budget, rival))
    worth = max(_SHARE_OF_SAVINGS * saved, _SHARE_OF_BUDGET * now.budget.total * bool(rivals))
    slices = _packed(search, waiting)[:_MOST_SLICES]
    # Free GPUs share the slices, and each has its own to compare them with.
    parts = min(gpus.free // now.problem.gpus(around), len(slices) // _FEWEST_FOR_A_GPU) if gpus.parallel else 1
    proposal = Proposal(
        settings=around,
        booted=around,
        slices=({}, *slices[:: max(parts, 1)]),
        slice_batch=_batch(search, around),
        import_ahead=imports_ahead(search),
        reason="a survey of kernels",
    )
    # What it finds needs one boot at least. That can be the plain one, unless it must first tell the context.
    plain = for_plain_boot(search, next_up)
    after = time_needed(search, next_up) if plain is None else search.costs.plain_boot(plain, next_up.context)
    held = reserve(search, now.budget)
    # A survey seldom finds as much as a large gain, so it leaves the time to prove one.
    proof = baseline_boot(search).likely * (next_up.gain >= LARGE_GAIN)
    spare = now.budget.deadline - max(after.high, held.safe.high) - max(proof, held.for_proof(next_up))
    return proposal if slices and _seconds(search, proposal) < min(worth, spare) else None


def _holds_up(now: Situation, kernel: Settings, around: Settings, leader: Settings) -> bool:
    """Whether all slices would wait for a first build that this kernel's promise does not pay for.

    FlashInfer's takes minutes, and is never begun on mere promise.
    """
    boots = now.search.costs.boots
    rivals = now.search.weigh([now.problem.tidy(leader | kernel)]) if boots.has_short_build(around | kernel) else []
    return boots.builds_flashinfer(around | kernel) or not all(worth_trying(now.budget, rival) for rival in rivals)


def _seconds(search: Search, proposal: Proposal) -> float:
    """The time of a survey, without the first build of a kernel, which a whole boot would have to wait for too."""
    deployment, count = search.problem.deployment, len(proposal.slices)
    at_once = max(min(gpu.free_bytes for gpu in deployment.gpus) // slice_bytes(search, proposal).whole, 1)
    booting = search.costs.boots.of_slice(plain=not proposal.import_ahead) * math.ceil(count / at_once)
    return booting + count * priors.SLICE_LOAD


def waits_for_survey(now: Situation) -> bool:
    """Whether other GPUs should wait for a running survey. They do, unless it waits for a build itself."""
    return any(p.slices and not builds_flashinfer(now.search, p) for p in now.running)


def builds_flashinfer(search: Search, proposal: Proposal) -> bool:
    return any(search.costs.boots.builds_flashinfer(proposal.settings | changes) for changes in proposal.slices)


def why_broken(search: Search) -> str:
    """Why surveys cannot work here: the slice with the launch's own kernels fails. Empty if they can."""
    failures = [f for boot in surveys(search.history) if boot.slices and (f := boot.slices[0].failure)]
    if not failures or (len(failures) < _MOST_ATTEMPTS and failures[0].cause in CROWDED):
        return ""
    return (
        f"A slice of this model does not run ({failures[-1].cause}), so the kernels are not surveyed, and only a "
        f"boot can time one. {failures[-1].evidence}"
    )


def _starting_point(search: Search) -> Settings:
    """The leader as the search would soon have it: with CUDA graphs, and with room for the workload."""
    if earlier := surveys(search.history):
        return earlier[0].proposal.settings
    leader = _with_graphs(search, search.posterior.ranked[0].settings)
    return search.problem.tidy(with_screening_limits(search, leader) | _ONE_ENGINE)


def _with_graphs(search: Search, settings: Settings) -> Settings:
    can = False in search.problem.choices(knobs.EAGER, settings)
    return search.problem.tidy(settings | {knobs.EAGER: False}) if can else settings


def _host_is_the_limit(search: Search, around: Settings) -> bool:
    shape, latest = search.problem.deployment.shape, profiles(search.history)[-1]
    profiled = shape(search.history.trials[latest.trial].settings)
    alike = bool(profiled.decode_graphs) == bool(shape(around).decode_graphs)
    return alike and profiled.seqs >= _batch(search, around) / 2 and is_host_bound(latest)


def _batch(search: Search, around: Settings) -> int:
    fitting, seen = search.posterior.features(around).sizes.running, search.posterior.ranked[0].measurements[0]
    arrived = (seen.peak_running + seen.peak_waiting or 1) if search.workload.rate or seen.capacity else fitting
    return max(round(min(fitting, arrived)), 1)


def _unsurveyed(search: Search, around: Settings, running: Sequence[Proposal]) -> list[Settings]:
    """The kernels that are yet to be surveyed, each as the knobs of its family. Of equal ones, one stays."""
    problem, posterior = search.problem, search.posterior
    done, attempts = findings(search.history, problem.deployment.checkpoint), _attempts(search)
    taken = {key for proposal in running for key in _kernel_keys(proposal)}
    seen, kernels = {posterior.features(around).choices}, []
    families = kernels_in({name: None for name in problem.space.knobs if knobs.spec_of(name).family})
    # The short request of a context study says nothing of attention at the lengths that it is about.
    for names in (n for f, n in families.items() if problem.objective.scores_workload or f in MATRIX_FAMILIES):
        for values in itertools.product(*(problem.choices(name, around) for name in names)):
            key = settings_key(kernel := dict(zip(names, values, strict=True)))
            point = posterior.features(settings := problem.tidy(around | kernel))
            if point.choices in seen or not search.rules.allow(settings, point.shape):
                continue
            seen.add(point.choices)
            crowded = key in done and (failure := done[key].failure) and failure.cause in CROWDED
            if key not in taken and attempts[key] < _MOST_ATTEMPTS and (key not in done or crowded):
                kernels.append(kernel)
    return kernels


def _attempts(search: Search) -> Counter[str]:
    """How often each kernel has been tried on a slice. A survey whose own kernels failed does not count."""
    counted = (boot for boot in surveys(search.history) if not (boot.slices and boot.slices[0].failure))
    return Counter(key for boot in counted for key in _kernel_keys(boot.proposal))


def _kernel_keys(proposal: Proposal) -> list[str]:
    return [settings_key(kernel) for changes in proposal.slices for kernel in kernels_in(changes).values()]


def _packed(search: Search, kernels: Sequence[Settings]) -> list[Settings]:
    """The kernels packed into slices. One that has been on a slice in vain is alone."""
    attempts = _attempts(search)
    again = [kernel for kernel in kernels if attempts[settings_key(kernel)]]
    return packed(kernel for kernel in kernels if kernel not in again) + again


def _is_part_of(search: Search, kernel: Settings, candidate: Candidate) -> bool:
    return all(search.problem.deployment.value(candidate.settings, name) == value for name, value in kernel.items())
