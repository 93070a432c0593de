"""The launches to choose among after a study of the context: those that no other beats on all that matters."""

from autotune.report.result import Result
from autotune.report.safety_text import kl_text
from autotune.search.history import Trial
from autotune.search.space import describe_settings
from autotune.units import format_figure

_MOST_SHOWN = 5
_SAME_SPEED, _SAME_CONTEXT = 0.95, 0.98
"""The shares of another launch's speed and context that count as just as good."""


def menu(result: Result) -> list[Trial]:
    """The trials that are not beaten on context, speed and quality at once, the longest first."""
    if result.objective.scores_workload:
        return []

    def merits(trial: Trial) -> tuple[float, float, float]:
        return trial.context or 0, result.figures(trial).single_stream or 0, -_loss(result, trial)

    usable = [trial for trial in result.history.trials if trial.score and not result.history.failed_under_stress(trial)]
    kept: list[Trial] = []
    for trial in sorted(usable, key=lambda trial: (trial is result.best, merits(trial)), reverse=True):
        context, speed, quality = merits(trial)
        rivals = map(merits, kept)
        if not any(c >= _SAME_CONTEXT * context and s >= _SAME_SPEED * speed and q >= quality for c, s, q in rivals):
            kept.append(trial)
    fastest = max(kept, key=lambda trial: merits(trial)[1], default=None)
    shown = [trial for place, trial in enumerate(kept) if place < _MOST_SHOWN - 1 or trial is fastest]
    return sorted(shown, key=merits, reverse=True)


def menu_table(result: Result) -> list[tuple[str, ...]]:
    """The menu under a heading. Empty where there is nothing to choose."""

    def quality(trial: Trial) -> str:
        measured = result.quality(trial)
        lost = f"KL {kl_text(measured.worst.kl)}" if measured and measured.worst else "lossy"
        return lost if result.lossy(trial) else "lossless"

    rows = [
        (
            str(trial.number),
            f"{trial.context:,}",
            format_figure(result.figures(trial).single_stream or 0),
            quality(trial),
            "exported" if trial is result.best else "confirmed" if trial.number in result.confirmed else "",
            describe_settings(trial.settings),
        )
        for trial in menu(result)
    ]
    return [("trial", "context", "tok/s", "quality", "", "changes"), *rows] if len(rows) > 1 else []


def _loss(result: Result, trial: Trial) -> float:
    """A lossy trial's divergence. One that was not measured counts as worse than any that was."""
    quality = result.quality(trial)
    return 0 if not result.lossy(trial) else quality.worst.kl + 1e-9 if quality and quality.worst else 1e9
