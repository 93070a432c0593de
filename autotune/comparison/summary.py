"""A comparison as it is shown: one sentence, what differs, the figures of both sides, and the same as JSON."""

import math
import shlex
from typing import Any

from autotune.comparison.sides import Pair, Side
from autotune.comparison.verdict import Verdict
from autotune.engine.advice import advise
from autotune.engine.causes import Cause, Failure
from autotune.engine.facts import Facts
from autotune.launch.launch import Launch
from autotune.report.doubts import measurement_doubts, workload_doubts
from autotune.report.result import Result
from autotune.report.safety_text import quality_json, quality_text, soak_json, soak_text
from autotune.report.setup import workload_text
from autotune.report.summary import Row, Summary, Table, figure_rows
from autotune.search.space import shown_value
from autotune.study.decisions.budget import rounded_up
from autotune.study.storage.folder import log_path
from autotune.units import counted, format_budget, format_seconds

_FIGURES = (
    *("score", "output_tokens_per_second", "single_stream_tokens_per_second", "tokens_per_joule"),
    *("ttft_p95_ms", "tpot_p95_ms", "e2e_p95_ms", "context", "kv_cache_tokens", "gpus", "replicas"),
)


def summarize_comparison(pair: Pair, verdict: Verdict) -> Summary:
    a, b = pair.a, pair.b
    heading = ("", *(("stored", "today") if a.stored else ("A", "B")))
    table = [heading, *((name, *map(shown_value, values)) for name, values in differences(pair).items())]
    if len(table) == 1:
        table.append(("Nothing differs in the launches", "", ""))
    summary = Summary(_sentence(pair, verdict), _basis(pair, verdict))
    summary.tables = [Table("", [*table, *_measured_rows(pair)], (1, 2))]
    summary.remarks = [f"A is {a.source}, and B is {b.source}."] * (not a.stored)
    summary.remarks += filter(None, [*map(_why_failed, pair.to_boot), _answers(pair), *map(_soaked, pair.to_boot)])
    if b.boots:
        summary.remarks.append(f"Each measurement is {workload_text(b.state)}.")
    boots = sum(len(side.state.history.boots) for side in pair.to_boot)
    spent = max(side.state.progress.spent for side in pair.to_boot)
    if boots and b.folder:
        kept = f"They are kept in {b.folder.parent}; delete that to measure afresh."
        summary.remarks.append(f"{counted(boots, 'boot')} in {format_seconds(spent)}. {kept}")
    summary.warnings = list(dict.fromkeys([*pair.notices, *_doubts(pair)]))
    if verdict.status == "inconclusive" and not a.failure:
        budget = format_budget(rounded_up(2 * b.state.budget))
        summary.commands.append(("To go on, run the same command with", f"--budget {budget}"))
    elif a.stored and verdict.status in ("worse", "failed"):
        summary.commands.append(("To retune", shlex.join(["autotune", "run", "--after", a.source, *_today(pair)])))
    return summary


def as_json(pair: Pair, verdict: Verdict) -> dict[str, Any]:
    summary, gain = summarize_comparison(pair, verdict), verdict.gain
    return {
        "verdict": verdict.status,
        "ratio": gain.ratio if gain else None,
        "low": gain.low if gain else None,
        "high": gain.high if gain else None,
        "tolerance": pair.tolerance,
        "allowance": verdict.allowance,
        "summary": summary.headline,
        "objective": pair.b.state.problem.objective.name,
        "unit": pair.b.state.problem.objective.unit,
        "workload": str(pair.b.state.workload),
        "differences": {name: {"a": ours, "b": theirs} for name, (ours, theirs) in differences(pair).items()},
        "quality": quality_json(pair.b.quality),
        "a": _describe(pair.a),
        "b": _describe(pair.b),
        "warnings": summary.warnings,
    }


def differences(pair: Pair) -> dict[str, tuple[Any, Any]]:
    ours, theirs = _launched(pair.a), _launched(pair.b)
    both = {name: (ours.get(name), theirs.get(name)) for name in ours | theirs}
    return {name: values for name, values in both.items() if values[0] != values[1]}


def _launch(side: Side) -> Launch:
    return Result(side.state).launch(side.trial) if side.stored and side.trial else side.deployment.launch


def _launched(side: Side) -> dict[str, Any]:
    deployment, launch = side.deployment, _launch(side)
    return {
        "model": launch.model,
        "vLLM": deployment.install.version,
        "command": shlex.join(launch.command) or None,
        "image": launch.image,
        "image id": deployment.install.image_id.removeprefix("sha256:")[:12] or None,
        "device": deployment.device,
        "driver": deployment.gpus[0].driver if deployment.gpus else None,
        "replicas": deployment.shape(side.trial.settings if side.trial else side.settings).replicas,
        **(side.state.definition.launch.args if side.refusal else launch.args),
        **{f"env.{name}": value for name, value in launch.env.items()},
    }


def _sentence(pair: Pair, verdict: Verdict) -> str:
    a, b, gain, objective = pair.a, pair.b, verdict.gain, pair.b.state.problem.objective
    ours, theirs = ("Today the winner", "its stored figure") if a.stored else ("B", "A")
    if b.failure and b.failure.cause is Cause.WRONG_OUTPUT:
        return f"{ours} answers wrongly{_under(b.failure)}."
    if b.failure:
        return f"{ours} fails{_under(b.failure)} ({b.failure.cause}){', and so does A' * bool(a.failure)}."
    if a.failure and verdict.status != "worse":
        serves = " B serves." * bool(b.boots)
        return f"A fails{_under(a.failure)} ({a.failure.cause}), so B cannot be judged against it.{serves}"
    if gain is None:
        return "The budget ended before both sides were measured."
    what = objective.merit_label if gain.is_exact else objective.speed_label
    figure = f"{gain.ratio:.2f}x the {what}" + f" (95%: {gain.low:.2f} to {gain.high:.2f})" * (gain.low < gain.high)
    within = f"{pair.tolerance + verdict.allowance:.1%}".replace(".0%", "%")
    if verdict.missed:
        misses = "misses" if verdict.status == "worse" else "may miss"
        return f"{ours} {misses} {verdict.missed}, which {theirs} keeps, at {figure}."
    return {
        "better": f"{ours} is better than {theirs}: {figure}.",
        "no_worse": f"{ours} is no more than {within} behind {theirs}: {figure}.",
        "worse": f"{ours} is more than {within} behind {theirs}: {figure}.",
        "inconclusive": f"{ours} has {figure}, and the budget could not tell if that is within {within} of {theirs}.",
    }[verdict.status]


def _under(failure: Failure) -> str:
    return f" under {failure.traffic}" * bool(failure.traffic)


def _basis(pair: Pair, verdict: Verdict) -> str:
    a, b = pair.a, pair.b
    if not a.stored:
        return f"From {counted(len(a.boots), 'boot')} of A and {len(b.boots)} of B, in turn." * bool(verdict.gain)
    allowed = f", so {verdict.allowance:.0%} is allowed on top of the tolerance" * bool(verdict.allowance)
    return f"The stored figures count as another day's{allowed}."


def _measured_rows(pair: Pair) -> list[Row]:
    """The table's rows of kernels and figures. A side that has not served has dashes."""
    served = [side for side in (pair.a, pair.b) if side.boots]
    if not served:
        return []
    facts = [side.boots[0].facts for side in served]
    layers = dict.fromkeys(layer for each in facts for layer in each.kernels)
    rows: list[Row] = [
        (f"{layer.capitalize()} kernel", *(f.kernels.get(layer, "-") for f in facts)) for layer in layers
    ]
    rows += figure_rows(Result(served[-1].state), [Result(s.state).figures(s.trial) for s in served if s.trial])
    if all(each.weights_gib for each in facts):
        rows.append(("Weights, GiB", *(f"{each.weights_gib:.1f}" for each in facts)))
    before, after = ["-"] * (not pair.a.boots), ["-"] * (not pair.b.boots)
    return [(label, *before, *cells, *after) for label, *cells in rows]


def _why_failed(side: Side) -> str:
    if (failure := side.failure) is None:
        return ""
    if (boot := side.failed_boot) is None:
        return f"{side.name} was not booted. {failure.evidence}"
    log = f" Log: {log_path(side.folder, boot.number)}" if side.folder else ""
    return f"{side.name}: {failure.evidence} {advise(failure, boot.facts)}{log}"


def _answers(pair: Pair) -> str:
    a, b = pair.a, pair.b
    if (quality := b.quality) is None:
        unmeasured = a.stored and b.boots and a.state.calibration.checks_output
        return "The study has no answers at depth, so today's were checked only for garbage." if unmeasured else ""
    figures = quality_text(quality, "the study's baseline" if a.stored else "A")
    if pair.same_weights:
        return figures
    differ = (
        "The checkpoints differ" if quality.divergences else "The tokenizers differ, so the answers are not compared"
    )
    judged = "" if b.state.problem.objective.max_kl and quality.divergences else ", and only garbage counts against B"
    return f"{differ}{judged}. {figures}"


def _soaked(side: Side) -> str:
    return f"{side.name}: {soak_text(side.soak)}" if side.soak and not side.failure else ""


def _doubts(pair: Pair) -> list[str]:
    a, b = pair.a, pair.b
    doubts = [note for side in pair.to_boot for note in side.state.progress.notes]
    for side in (side for side in pair.to_boot if side.boots):
        measurements = [m for boot in side.boots for m in boot.measurements]
        doubts += [*workload_doubts(side.state), *measurement_doubts(measurements, side.state.workload)]
        if any(boot.neighbours for boot in side.boots):
            doubts.append("Another process was using the GPU. Its work shows in these figures.")
        failed = [boot for boot in side.state.history.boots.values() if boot.failure and not boot.retry]
        if failed and failed[-1].failure and not side.failure:
            doubts.append(f"In an earlier run, {side.name} failed a boot ({failed[-1].failure.cause}).")
    if a.boots and b.boots and (b.boots[0].context or math.inf) < (a.boots[0].context or 0):
        doubts.append(f"The context is shorter: {b.boots[0].context:,} tokens against {a.boots[0].context:,}.")
    if a.stored and a.deployment.device != b.deployment.device:
        doubts.append(f"The stored figures are from {a.deployment.device}, and today's from {b.deployment.device}.")
    return doubts


def _today(pair: Pair) -> list[str]:
    """The options that name today's vLLM, where the study's own launch does not."""
    before, now = _launch(pair.a), _launch(pair.b)
    if now.container:
        return ["--image", now.container.image] * (now.image != before.image)
    return ["--vllm", shlex.join(now.command)] * (now.command != before.command)


def _describe(side: Side) -> dict[str, Any]:
    """A side as JSON, with the figures that `show --json` gives for a trial. They are null if it has not served."""
    boots, failure = side.boots, side.failure
    trial = Result(side.state).describe(side.trial) if side.trial and boots else {}
    facts = boots[0].facts if boots else side.failed_boot.facts if side.failed_boot else Facts()
    return {
        "source": side.source,
        "stored": side.stored,
        "model": side.deployment.launch.model,
        "vllm": side.deployment.install.version,
        "boots": len(boots),
        **{name: trial.get(name) for name in _FIGURES},
        "kernels": facts.kernels,
        "weights_gib": facts.weights_gib,
        "free_bytes": Result(side.state).figures(side.trial).free_bytes if side.trial and boots else None,
        "soak": soak_json(side.soak),
        "cause": failure.cause.value if failure else None,
        "evidence": failure.evidence if failure else None,
    }
