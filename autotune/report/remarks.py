"""The sentences of a summary: what a launch costs, how it was checked, what failed, and what was left untried."""

import math
from pathlib import Path

from autotune.engine.advice import advise
from autotune.engine.causes import Cause
from autotune.engine.facts import Facts
from autotune.engine.kernels import is_quantized_kv
from autotune.engine.speculation import is_synthetic
from autotune.report.export import NEEDS_BALANCER
from autotune.report.kernels import host_limit_remark
from autotune.report.result import Result
from autotune.report.sacrifices import headroom_text, sacrifice_text
from autotune.report.safety_text import quality_text, soak_text
from autotune.report.setup import workload_text
from autotune.report.speculation_text import SYNTHETIC, speculation_remarks
from autotune.report.verdict_text import finalist_lines, missed_text, score_text
from autotune.search.earlier import WINNER_REASON
from autotune.search.history import Trial
from autotune.search.space import describe_settings, shown_values
from autotune.study.storage.folder import log_path
from autotune.units import format_figure

_MOST_VALUES_SHOWN = 8


def cost_remarks(result: Result, best: Trial, reference: Trial) -> list[str]:
    """What must be known before the launch is run."""
    said, first = [sacrifice_text(result, best), _replicas(result, best)], result.history.trials[0]
    if first.failure and reference.settings:
        driver = f"{result.advice(first)} " * (first.failure.cause is Cause.DRIVER)
        said.append(
            f"Your launch failed ({first.failure.cause}). {driver}The baseline here is trial {reference.number}, the "
            "first launch that works."
        )
    refused = (f.trial for f in (result.verdict.findings if result.verdict else ()) if f.chosen and f.safety != "safe")
    said += [f"Trial {number} failed or missed its confirmation, so the export stays as it was." for number in refused]
    said += [*(_ruled_out(result) if best is reference else ()), _earlier_winner(result)]
    said.append(SYNTHETIC * is_synthetic(result.deployment.drafting(best.settings)))
    return [text for text in said if text]


def remarks(result: Result, best: Trial, reference: Trial) -> list[str]:
    said, first = finalist_lines(result), result.history.trials[0]
    if (death := result.own_death()) and not first.failure:
        said.append(f"Your launch under {death.traffic}: {death.evidence} {advise(death, Facts())}")
    if first.failure and reference.settings:
        said.append(f"Your launch ended with this line: {first.failure.evidence}")
    said += _ruled_out(result) if best is not reference else []
    if reference.miss > 0:
        said.append(f"The baseline misses {missed_text(reference)}.")
    said += speculation_remarks(result, best, reference)
    soak = result.soak(best)
    said += [host_limit_remark(result), _precision(result, best), soak_text(soak) if soak else ""]
    said += [headroom_text(result, best), *_lossy_refusals(result)]
    if (other := result.best_lossless()) and other is not reference:
        proved = "confirmed" if other.number in result.confirmed else "not confirmed by a plain boot"
        score = score_text(result.objective, result.figures(other).score)
        said.append(f"Best lossless: trial {other.number}, {score} ({proved}): {describe_settings(other.settings)}.")
    elif result.verdict and result.lossy(best):
        said.append("No lossless setting that was tried beats the baseline. A study with --lossless tries more.")
    if result.objective.scores_workload:
        said.append(_workload(result))
    return [text for text in said if text]


def _ruled_out(result: Result) -> list[str]:
    """A line for each finalist that failed."""
    return [
        f"Trial {trial.number} failed its plain boot ({failure.cause}), and is ruled out. "
        + f"Under {failure.traffic}: " * bool(failure.traffic)
        + failure.evidence
        for trial in result.failed_finalists()
        if trial.number and (failure := trial.failure)
    ]


def _replicas(result: Result, best: Trial) -> str:
    """What several servers would give, where the study has the GPUs for them."""
    if (replicas := result.replicas(best)) > 1:
        return f"It is {replicas} servers, which were confirmed together. {NEEDS_BALANCER}"
    objective, total = result.objective, len(result.deployment.gpus)
    if not objective.scores_workload or objective.compares_layouts or total < 2:
        return ""
    fit = (t for t in result.history.trials if t.status == "complete" and 2 * result.figures(t).gpus <= total)
    sound = [trial for trial in fit if trial is best or not result.lossy(trial) or result.lossy(best)]
    ours = result.figures(best)
    if not sound:
        return ""
    unit = best if best in sound else max(sound, key=lambda t: result.figures(t).throughput / result.figures(t).gpus)
    each = result.figures(unit)
    count, whose = total // each.gpus, "it" if unit is best else f"trial {unit.number}"
    return (
        f"It uses {ours.gpus} of the {total} GPUs. Under {count} times the load, {count} replicas of {whose} should "
        f"give about {format_figure(count * each.throughput)} tok/s; a study with --per-gpu measures that."
    )


def _earlier_winner(result: Result) -> str:
    winner, boots = result.problem.earlier.winner, result.history.boots.values()
    own = {boot.number for boot in boots if boot.proposal.reason == WINNER_REASON}
    trial = next((t for t in result.history.trials if t.boot in own or (winner and t.settings == winner)), None)
    if trial is None:
        return ""
    made = "" if trial.score is None else f"makes {score_text(result.objective, result.figures(trial).score)}"
    outcome = f"fails ({trial.failure.cause})" if trial.failure else made or "is clearly slower"
    return f"The earlier study's winner, here trial {trial.number}, now {outcome}."


def limit_remarks(result: Result, nearest: Trial) -> list[str]:
    """What would help, where no setting keeps the limits."""
    workload, advice = result.state.workload, []
    slos = {str(slo): slo for slo in result.objective.slos}
    for name, excess in ((name, excess) for name, excess in nearest.violations.items() if excess > 0):
        if slo := slos.get(name):
            reached = math.ceil(1.1 * slo.limit_ms * math.exp(excess))
            ways = [f"loosen it to --slo '{slo.metric}_{slo.statistic}<={reached}ms'"]
            if workload.rate:
                ways.append("lower --rate")
            elif workload.concurrency > 1 and not result.objective.chooses_load:
                ways.append(
                    f"serve fewer at once (try --concurrency {max(int(workload.concurrency / math.exp(excess)), 1)})"
                )
            ways.append("use a smaller or more quantized model" if slo.metric == "tpot" else "send shorter requests")
            advice.append(f"To keep {name}: {', '.join(ways)}, or add a GPU.")
        elif name == "context":
            advice.append(
                f"The longest context that was served is {nearest.context:,} tokens. Lower --min-context to it."
            )
        elif name in ("speed", "headroom"):
            advice.append(f"Lower --{'min-speed' if name == 'speed' else name} by {-math.expm1(-excess):.0%} or more.")
    return [*advice, _workload(result), f"`autotune export --trial {nearest.number}` gives the nearest, unconfirmed."]


def failure_remarks(result: Result, folder: Path) -> list[str]:
    """For the latest trial of each cause of failure, what to do about it, and where its log is."""
    latest = {trial.failure.cause: (trial, trial.failure) for trial in result.history.trials if trial.failure}
    return [
        f"Trial {trial.number} failed{f' under {failure.traffic}' * bool(failure.traffic)} ({cause}): "
        f"{failure.brief} {result.advice(trial)}"
        + (f" Its log is {log_path(folder, trial.boot)}" if trial.boot is not None else "")
        for cause, (trial, failure) in latest.items()
    ]


def untried_lines(result: Result) -> list[str]:
    untried, lines = result.verdict.untried if result.verdict else (), []
    for left in untried:
        shown, more = left.values[:_MOST_VALUES_SHOWN], len(left.values) - _MOST_VALUES_SHOWN
        lines.append(
            f"{left.knob}={shown_values(shown, left.knob, ',')}{f' and {more} more' * (more > 0)}: {left.reason}"
        )
    return lines


def _precision(result: Result, best: Trial) -> str:
    kv_dtype = result.deployment.shape(best.settings).kv_dtype
    if result.lossy(best):
        text = "Lossy: it keeps numbers at a lower precision than your launch."
    else:
        kept = f"; the {kv_dtype} KV cache is your launch's own" * is_quantized_kv(kv_dtype)
        text = f"No change lowers the precision{kept}." * bool(best.settings)
    if quality := result.quality(best):
        return f"{text} {quality_text(quality)}".strip()
    shallow = result.verdict and result.state.calibration.checks_output and best is not result.reference
    return text + " Its answers were checked for corruption, but not compared with the baseline's at depth." * bool(
        shallow
    )


def _lossy_refusals(result: Result) -> list[str]:
    """A sentence for each lossy trial that the search dropped for its answers."""
    dropped = (t for t in result.history.trials if t.failure and result.lossy(t) and t not in result.failed_finalists())
    return [
        f"Trial {trial.number} ({describe_settings(trial.settings)}) is ruled out. {trial.failure.evidence}"
        for trial in dropped
        if trial.failure and result.quality(trial) and not trial.measurements
    ]


def _workload(result: Result) -> str:
    said = f"Measured with {workload_text(result.state)}."
    if result.problem.workload.named or not {"prompt", "output"} <= set(result.problem.workload.adjustable):
        return said
    return f"{said} You named no workload, so autotune chose these lengths. Give yours with --workload."
