"""What the summary says about speculation."""

from autotune.engine.speculation import is_synthetic
from autotune.report.result import Result
from autotune.search.history import Trial

SYNTHETIC = "It was measured with synthetic acceptance, which is left out here. The real gain is unknown."


def speculation_remarks(result: Result, best: Trial, reference: Trial) -> list[str]:
    shape = result.deployment.shape
    tried = [trial for trial in result.history.trials if shape(trial.settings).drafter and trial.measurements]
    if not tried:
        return []
    if shape(best.settings).drafter:
        said = [_acceptance(result, best, "Speculation"), _crossover(result, best, reference)]
    else:
        deepest = max(tried, key=lambda trial: sum(trial.measurements[0].accepted_drafts))
        said = [_acceptance(result, deepest, f"Speculation did not pay. At best, in trial {deepest.number}, it")]
    own_text = any(row.body for row in result.state.workload.rows)
    if not (own_text or is_synthetic(result.deployment.drafting(best.settings))):
        said.append(
            "That is on built-in prose and code. It depends on the text, so your own (--workload FILE) is better."
        )
    return [" ".join(filter(None, said))]


def _acceptance(result: Result, trial: Trial, subject: str) -> str:
    if not (accepted := result.measurements(trial)[0].accepted_drafts):
        return f"{subject} reported no acceptance."
    by_position = ", ".join(f"{share:.0%}" for share in accepted)
    return (
        f"{subject} gave {1 + sum(accepted):.2f} tokens a step (drafts accepted by position: {by_position} of steps)."
    )


def _crossover(result: Result, best: Trial, reference: Trial) -> str:
    ours, theirs = (next((b.speed_at for b in result.history.proofs(t) if b.speed_at), {}) for t in (best, reference))
    if best is reference or not (ratios := {at: ours[at] / theirs[at] for at in ours if at in theirs}):
        return ""
    shown = ", ".join(f"{ratio:.2f}x at {at}" for at, ratio in ratios.items())
    gone = next((at for at, ratio in ratios.items() if ratio <= 1), None)
    ending = f"its gain is gone by {gone}" if gone else f"it still gains at {max(ratios)}"
    return f"With more requests at once {ending} (one short load each, against the baseline: {shown})."
