"""Reasons to doubt a result, each with what to do about it."""

from collections.abc import Iterable

from autotune.engine import knobs
from autotune.measure.load import BUSY_CLIENT
from autotune.measure.measurement import Measurement
from autotune.measure.slo import requests_for_percentile
from autotune.measure.workload import Workload
from autotune.report.result import Result
from autotune.study.state import State
from autotune.units import counted

_DRIFT = 0.1
_UNASKED_PREFIX_HITS = 0.1
_TIGHT_CACHE = 1.1
_CUT_SHORT: dict[str | None, str] = {
    "time": "The time ran out before the capacity was found. Give a larger --budget.",
    "client": "The load client was the limit at the first load that missed, so the server may take more.",
    "load": "Even the highest load that autotune sends keeps the limits, so the capacity is at least that.",
}


def measurement_doubts(measurements: list[Measurement], workload: Workload) -> list[str]:
    doubts = []
    if throttled := [m for m in measurements if m.throttled]:
        clock = min(m.clock_mhz or 0 for m in throttled)
        doubts.append(f"The GPU throttled for heat or power, down to {clock} MHz. Check its cooling and power limit.")
    if (share := max(m.client_cpu for m in measurements)) >= BUSY_CLIENT:
        doubts.append(
            f"The load client used {share:.0%} of a core, so it may have set the pace. Use a host with more cores."
        )
    seen = max(m.peak_running + m.peak_waiting for m in measurements)
    offered = not (workload.rate or any(m.capacity or m.servers > 1 for m in measurements))
    if offered and 0 < seen < workload.in_flight / 2 and min(m.seconds for m in measurements) > 3:
        doubts.append(
            f"The server never held more than {seen} of the {workload.in_flight} requests offered. Its API "
            "process may be the limit."
        )
    doubts += filter(None, map(_CUT_SHORT.get, {m.capacity.limited_by for m in measurements if m.capacity}))
    hits = max(m.prefix_hit_rate for m in measurements)
    if hits > _UNASKED_PREFIX_HITS and not workload.may_reuse:
        doubts.append(f"{hits:.0%} of prompt tokens hit the prefix cache, though the workload shares no prefix.")
    return doubts


def percentile_doubts(statistics: Iterable[str], workload: Workload) -> list[str]:
    return [
        f"A measurement has {counted(workload.requests, 'request')}, so its {statistic} is little more than its "
        f"slowest. That percentile needs --requests {least} or more."
        for statistic in sorted(set(statistics) - {"mean", "p50"})
        if workload.requests < (least := requests_for_percentile(statistic))
    ]


def workload_doubts(state: State) -> list[str]:
    """Warnings that the study did not send quite what the user asked for."""
    asked, sent, shortened = state.problem.workload, state.calibration.workload, state.calibration.shortened
    if sent is None or not state.problem.objective.scores_workload:
        return []
    objective = state.problem.objective
    doubts = [] if objective.chooses_load else percentile_doubts((slo.statistic for slo in objective.slos), sent)
    if not asked.rows and sent.longest < asked.longest:
        doubts.append(_why_shorter(asked, sent, in_sweep=bool(state.calibration.text_tokens)))
    drafting = state.problem.deployment.drafting({})
    if sent.rows and drafting.get("method") == "suffix" and 0 not in drafting.values():
        doubts.append(
            "Your launch's suffix drafter remembers earlier answers, and each load sends your requests again, so its "
            "speed is overstated. Set suffix_decoding_max_cached_requests to 0 for a fair figure."
        )
    if shortened:
        doubts.append(
            f"The budget had no room for the workload's lengths in every trial, so the search sent "
            f"{shortened.lengths}. The confirming boots sent the real ones. A larger budget avoids this."
        )
    return doubts


def _why_shorter(asked: Workload, sent: Workload, in_sweep: bool) -> str:
    if in_sweep:
        return (
            f"This study sent {sent.lengths}, and not the workload's {asked.lengths}. A sweep sizes its workload on "
            "the first server that runs, and sends the others as much text, which may be fewer of their tokens."
        )
    if asked.named:
        return (
            f"The workload's {asked.lengths} do not fit the context, so {sent.lengths} were sent. "
            "Raise --max-model-len to measure the real ones."
        )
    return (
        f"The usual {asked.lengths} were too long for this server, so {sent.lengths} were sent. "
        "To tune for your own lengths, give --prompt-tokens and --output-tokens."
    )


def result_doubts(result: Result) -> list[str]:
    best, reference = result.best, result.reference
    if best is None or reference is None or not (proofs := result.proofs(best)):
        return []
    boots = [*proofs, *result.proofs(reference)]
    doubts = measurement_doubts([m for boot in boots for m in boot.measurements], result.state.workload)
    counts = {m.gpu_processes for boot in proofs for m in boot.measurements}
    if any(boot.neighbours for boot in boots) or len(counts) > 1:
        doubts.append("Another process was using the GPU. Its work shows in these figures; stop it and run again.")
    drift = result.objective.speed_ratio(result.measurements(reference), reference.measurements) - 1
    if abs(drift) > _DRIFT and not result.state.calibration.shortened:
        doubts.append(
            f"The baseline's speed drifted by {drift:+.0%} between the start of the study and its end. "
            "The verdict rests on boots that ran in turn, but the search may have been misled."
        )
    if preemptions := max(m.preemptions for m in result.measurements(best)):
        doubts.append(
            f"Under this load the winner filled its KV cache, and preempted requests ({preemptions} in one run)."
        )
    tight = (proofs[0].facts.capacity or 0) < _TIGHT_CACHE * (proofs[0].context or 0)
    fixed = result.deployment.given(knobs.KV_BYTES) or not result.deployment.shape(best.settings).length
    # Tuning Gated DeltaNet's Triton kernels takes memory too, even where nothing is compiled.
    tuned = result.deployment.gpus and result.deployment.checkpoint.gated_delta_net
    warm = all(boot.facts.compile_cache_hit or (tuned and not boot.facts.compile_seconds) for boot in proofs)
    if tight and not fixed and warm:
        doubts.append(
            "The context barely fits, and was confirmed with warm caches. A cold compile can leave less "
            "room, so in a fresh container keep ~/.cache/vllm and ~/.triton mounted."
        )
    return doubts
