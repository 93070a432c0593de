"""`autotune compare`. Its progress goes to standard error, so that a script reads the result alone."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autotune.cli.screen import print_json, warn
from autotune.cli.summary_view import print_in_full
from autotune.comparison.run import run_comparison
from autotune.comparison.sides import Side
from autotune.comparison.summary import as_json, summarize_comparison
from autotune.comparison.verdict import Status, judge
from autotune.report.verdict_text import score_text
from autotune.search.history import Boot
from autotune.study.view import StudyView
from autotune.study.watcher import Watcher
from autotune.units import counted, format_seconds

EXIT_CODES: dict[Status, int] = {"better": 0, "no_worse": 0, "worse": 1, "failed": 1, "inconclusive": 3}


def compare_launches(sources: Sequence[str], options: dict[str, Any], wants_json: bool) -> int:
    try:
        pair = run_comparison(sources, options, _Progress)
    except KeyboardInterrupt:
        warn("Stopped. Every finished boot is kept, and the same command goes on from there.")
        raise
    verdict = judge(pair)
    if wants_json:
        print_json(as_json(pair, verdict))
    else:
        print_in_full(summarize_comparison(pair, verdict))
    return EXIT_CODES[verdict.status]


class _Progress(Watcher):
    def __init__(self, side: Side) -> None:
        self._side = side

    def begin(self, view: StudyView, folder: Path | None) -> None:
        self._view, side = view, self._side
        kept = f"; {counted(len(side.boots), 'boot')} kept from an earlier run" * bool(side.boots)
        warn(f"{side.name}: {side.source}, on vLLM {side.deployment.install.version}{kept}")

    def say(self, text: str) -> None:
        warn(text)

    def boot_began(self, boot: Boot) -> None:
        self._event(f"boots on {boot.where}, with {format_seconds(self._view.budget().left)} left")

    def boot_ended(self, boot: Boot) -> None:
        objective = self._side.state.problem.objective
        if boot.failure:
            self._event(f"failed ({boot.failure.cause}): {boot.failure.evidence}")
        elif boot.measurements:
            self._event(f"makes {score_text(objective, objective.score(boot, boot.gpus) or 0)}")
        else:
            self._event("was stopped before it gave a result")

    def _event(self, text: str) -> None:
        warn(f"[{format_seconds(self._view.clock.elapsed()):>6}] {self._side.name} {text}")
