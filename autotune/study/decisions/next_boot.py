"""What the baseline step and the search boot next, and when they stop."""

from collections.abc import Callable
from dataclasses import dataclass

from autotune.engine import knobs
from autotune.engine.causes import Cause, Failure
from autotune.engine.knobs import Settings
from autotune.execution.pool import Availability
from autotune.search.candidates import PUT_BACK_REASON, earlier_winner, repair_of, repaired_winner, with_compiling_back
from autotune.search.earlier import REPAIRED_WINNER_REASON, WINNER_REASON
from autotune.search.history import Proposal, settings_key
from autotune.search.samplers.base import Sampler
from autotune.search.search import Candidate
from autotune.study.decisions.breakdown import alike_failures, control_for, is_hopeless
from autotune.study.decisions.budget import Reserve, least_study, may_boot, reserve, worth_a_boot
from autotune.study.decisions.long_shot import is_last, long_shot
from autotune.study.decisions.next_survey import next_survey, waits_for_survey
from autotune.study.decisions.shortcuts import with_shortcuts
from autotune.study.decisions.situation import Situation
from autotune.study.verdict import Ending

_MOST_REPAIRS = 8


@dataclass(frozen=True)
class Enqueue:
    """The decision to boot this proposal, whatever the sampler would choose."""

    proposal: Proposal


@dataclass(frozen=True)
class Sample:
    """The decision to ask the sampler, which has a candidate that the budget admits."""

    admits: Callable[[Candidate], bool]


@dataclass(frozen=True)
class Fail:
    """The decision to record a failed trial without a further boot."""

    settings: Settings
    failure: Failure
    boot: int | None


@dataclass(frozen=True)
class Stop:
    """The decision to start nothing. The search has ended for this reason, unless a running boot changes it."""

    ending: Ending


Decision = Enqueue | Sample | Fail | Stop


def next_baseline_boot(now: Situation, gpus: Availability) -> Decision:
    """The user's launch, and then one repair after another until something serves."""
    history, stop = now.history, _out_of_allowance(now)
    if history.reference:
        return stop
    if now.budget.left > 0 and (again := _baseline_again(now)):
        return Enqueue(with_shortcuts(now.search, again))
    failures = alike_failures(history, now.first_boot, other_gpus=gpus.parallel)
    if is_hopeless(failures) and not control_for(history, failures):
        last = failures[-1]
        assert last.failure
        return Stop("exhausted") if history.trials else Fail(last.proposal.settings, last.failure, last.number)
    return _owed(now, gpus) or (stop if now.running or now.budget.left <= 0 else _first_launch(now))


def next_search_boot(now: Situation, sampler: Sampler, gpus: Availability) -> Decision:
    """The search's next boot: a control or a retry if one is due, or else the best candidate that the budget admits."""
    return _owed(now, gpus) or (_sample_or_stop(now, sampler, gpus) if now.history.reference else Stop("exhausted"))


def _owed(now: Situation, gpus: Availability) -> Enqueue | Stop | None:
    """A control after several boots have failed alike, or the retry of a boot that gave no result."""
    budget, stop = now.budget, _out_of_allowance(now)
    if any(proposal.checks for proposal in now.running):
        return stop
    failures = alike_failures(now.history, now.first_boot, other_gpus=gpus.parallel)
    if budget.left > 0 and (control := control_for(now.history, failures)):
        return Enqueue(control)
    if budget.trials_left <= 0:
        return stop
    if (retry := _due_retry(now, gpus)) and _has_time_for(now, retry):
        return Enqueue(retry) if budget.left > 0 else stop
    return None


def _out_of_allowance(now: Situation) -> Stop:
    return Stop("trials" if now.budget.trials_left <= 0 else "budget")


def missing_seconds(now: Situation, sampler: Sampler, gpus: Availability) -> float:
    """How much the budget falls short of the least useful study, as far as the first boot tells."""
    only_one = sum(boot.served for boot in now.history.boots.values()) == 1
    if not (only_one and now.history.reference) or now.budget.trials_left <= 0:
        return 0
    held = reserve(now.search, now.budget)
    hopeful = next((candidate for candidate in sampler.candidates() if _is_hopeful(now, gpus, held, candidate)), None)
    if hopeful is None or (held.has_gain and held.safe.likely <= now.budget.left):
        return 0
    return max(least_study(now.search, hopeful).likely - now.budget.left, 0)


def _sample_or_stop(now: Situation, sampler: Sampler, gpus: Availability) -> Enqueue | Sample | Stop:
    search, budget, held = now.search, now.budget, reserve(now.search, now.budget)

    def admits(candidate: Candidate) -> bool:
        return _is_hopeful(now, gpus, held, candidate) and may_boot(search, budget, held, candidate)

    owed = {
        WINNER_REASON: earlier_winner,
        REPAIRED_WINNER_REASON: repaired_winner,
        PUT_BACK_REASON: with_compiling_back,
    }
    for reason, find in owed.items():
        if (first := find(search)) and first.gpus <= gpus.widest and may_boot(search, budget, held, first):
            proposal = Proposal(settings=first.settings, booted=first.settings, reason=reason)
            return Enqueue(with_shortcuts(search, proposal))
    shot = None if now.running else long_shot(search, budget)
    last = shot if shot and is_last(search, budget, held, shot) else None
    next_up = last or (next(filter(admits, sampler.candidates()), None) if sampler.follows_model else None)
    if next_up and (survey := next_survey(now, gpus, next_up)):
        return Enqueue(survey)
    if waits_for_survey(now):
        return Stop("budget")
    if not last and any(map(admits, sampler.candidates())):
        return Sample(admits)
    is_open = any(_is_hopeful(now, gpus, held, candidate) for candidate in sampler.candidates())
    return Stop("budget" if is_open or any(now.history.unanswered()) else "exhausted")


def _is_hopeful(now: Situation, gpus: Availability, held: Reserve, candidate: Candidate) -> bool:
    return candidate.gpus <= gpus.widest and worth_a_boot(now.search, now.budget, held, candidate)


def _has_time_for(now: Situation, retry: Proposal) -> bool:
    held = reserve(now.search, now.budget)
    spare = now.budget.left - held.safe.high - held.baseline
    return not now.history.reference or now.search.costs.trial(retry.booted).low <= spare


def _due_retry(now: Situation, gpus: Availability) -> Proposal | None:
    for boot in now.history.unanswered():
        assert boot.retry
        width = now.problem.gpus(boot.retry.booted)
        # One that ran out of time in this very run would only do so again.
        gave_up = boot.number >= now.first_boot and not boot.failure
        waits_for_sound_gpus = boot.retry.faults and now.running and gpus.free_and_sound < width <= gpus.free
        if not gave_up and not waits_for_sound_gpus and width <= gpus.widest:
            return boot.retry
    return None


def _first_launch(now: Situation) -> Enqueue | Fail | Stop:
    search, history = now.search, now.history
    if not history.trials and (failure := _cannot_fit(now)):
        return Fail({}, failure, boot=None)
    if any(history.unanswered()):
        return Stop("budget")
    if not history.trials:
        return Enqueue(with_shortcuts(search, Proposal(settings={}, booted={}, reason="baseline")))
    failed = [trial for trial in history.trials if trial.failure]
    if not history.beyond_repair and sum((trial.boot or 0) >= now.first_boot for trial in failed) <= _MOST_REPAIRS:
        if (known := now.problem.earlier.repair) and settings_key(known) not in search.tried | search.booted:
            proposal = Proposal(settings=known, booted=known, reason="the earlier study's repair")
            return Enqueue(with_shortcuts(search, proposal))
        for trial in reversed(failed):
            repaired = repair_of(search, trial, now.problem.objective.min_context or 0)
            if repaired is not None and settings_key(repaired) not in search.tried | search.booted:
                proposal = Proposal(settings=repaired, booted=repaired, reason=f"repair of trial {trial.number}")
                return Enqueue(with_shortcuts(search, proposal))
    return Stop("exhausted")


def _cannot_fit(now: Situation) -> Failure | None:
    """The failure of a launch that is known without a boot, if it has one."""
    shape, objective, request = now.problem.deployment.shape({}), now.problem.objective, now.problem.workload.longest
    too_short = objective.scores_workload and 0 < shape.length < min(request, objective.min_context or 0)
    if too_short and now.problem.space.may_change(knobs.LENGTH):
        evidence = f"Not booted: the context is {shape.length:,} tokens, and a request has up to {request:,}."
        return Failure(cause=Cause.INVALID_CONFIG, evidence=evidence, suspects=(knobs.LENGTH,))
    deployment = now.problem.deployment
    takes_all = deployment.extensible_cache and not (deployment.given(knobs.SHARE) or shape.kv_bytes)
    if takes_all and any(gpu.unified for gpu in deployment.gpus) and now.problem.space.may_change(knobs.SHARE):
        evidence = "Not booted: without a memory share, the cache would take all of the host's unified memory."
        return Failure(cause=Cause.HOST_OOM, evidence=evidence)
    most = now.search.memory.upper_bound(shape)
    if not 0 < most < shape.length or not now.problem.space.may_change(knobs.LENGTH):
        return None
    evidence = f"Not booted: the context is {shape.length:,} tokens, and the memory holds {most:,.0f} at most."
    return Failure(cause=Cause.KV_CACHE_TOO_SMALL, evidence=evidence)


def _baseline_again(now: Situation) -> Proposal | None:
    """The launch to try once more where nothing served in the last run, since the user may have mended the machine."""
    history, verdict = now.history, now.progress.verdict
    booted = next((trial for trial in history.trials if trial.boot is not None), None)
    stuck = history.beyond_repair or (booted if verdict and not verdict.settling_budget else None)
    if history.reference or stuck is None or len(history.boots) > now.first_boot:
        return None
    return Proposal(settings=stuck.settings, booted=stuck.settings, reason=f"trial {stuck.number} again")
