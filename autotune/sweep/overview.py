"""One answer across a folder of studies: the best launch of each, ranked within its group, and what to run."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from autotune.errors import InputError
from autotune.measure.quality import Quality
from autotune.measure.statistics import Gain
from autotune.report.best_files import run_command
from autotune.report.result import Result
from autotune.report.safety_text import kl_text, quality_json
from autotune.report.summary import Table
from autotune.report.verdict_text import headline, score_text
from autotune.study.decisions.findings import Contender
from autotune.study.state import State
from autotune.study.storage.database import DATABASE
from autotune.study.storage.store import Store
from autotune.sweep.figures import (
    CLOSE,
    gain_between,
    level_of,
    quality_against,
    text_ratio,
    unchecked_finalist,
    why_unfit,
)
from autotune.sweep.record import Entry, SweepRecord

if TYPE_CHECKING:
    import pandas as pd

_SAME_QUALITY = 0.005
"""A KL divergence that a mere change of kernel can cause."""
_ABOUT_QUALITY = (
    "KL is how far a launch's predictions diverge from the first model's, where 0 is not at all. Recall is the share "
    "of facts that it finds far back in a long text. The verdict says how sure a study is of its own tuning."
)


@dataclass
class Row:
    """One study of the folder, or a cell that could not run."""

    entry: Entry
    folder: Path
    result: Result | None = None
    level: float = -math.inf
    """The logarithm of its export's figure, for the same text as the group's first."""
    quality: Quality | None = None
    """Its checkpoint's answers against those of the first model."""
    is_first: bool = False
    unfit: str = ""
    against_best: Gain | None = None

    @property
    def exports(self) -> bool:
        return bool(self.result and self.result.verdict and self.result.best)

    @property
    def score(self) -> float | None:
        return self.result.figures(self.result.best).score if self.result and self.result.best else None

    @property
    def verdict(self) -> str | None:
        return self.result.verdict.status if self.result and self.result.verdict else None

    @property
    def kl(self) -> float | None:
        """The divergence of its export from the first model: its checkpoint's, and that of any lossy setting."""
        if (result := self.result) is None or result.best is None or why_unfit(result.state, result.state):
            return None
        own = result.quality(result.best) if result.lossy(result.best) else None
        of_settings = own.worst.kl if own and own.worst else 0.0
        if self.is_first:
            return of_settings if result.state.calibration.checks_output else None
        return self.quality.worst.kl + of_settings if self.quality and self.quality.worst else None

    @property
    def problem(self) -> str:
        """Why it has nothing to offer. Empty if it has."""
        if self.unfit or self.exports or not self.result:
            return self.unfit or self.entry.error * (not self.exports)
        failed = next((t for t in reversed(self.result.history.trials) if t.failure), None)
        if failed and failed.failure and not self.result.reference:
            return f"It fails ({failed.failure.cause}): {failed.failure.brief} {self.result.advice(failed)}"
        return self.entry.error or headline(self.result)


class Overview:
    def __init__(self, folder: Path) -> None:
        self.folder, self.record = folder, SweepRecord.read(folder)
        entries = {entry.name: entry for entry in self.record.entries}
        self.groups: dict[str, list[Row]] = {}
        """The rows of each group, the best first."""
        for name in entries or sorted(path.parent.name for path in folder.glob(f"*/{DATABASE}")):
            row = _read(folder / name, entries.get(name))
            self.groups.setdefault(row.entry.group, []).append(row)
        self._named_first = {group: rows[0] for group, rows in self.groups.items() if entries}
        for rows in self.groups.values():
            rank(rows, is_sweep=bool(entries))

    @property
    def rows(self) -> list[Row]:
        return [row for rows in self.groups.values() for row in rows]

    @property
    def has_export(self) -> bool:
        return any(row.exports for row in self.rows)

    def answers(self) -> list[tuple[str, str]]:
        """For each group that has an export, what to run in words, and the command."""
        answers = []
        for group, (best, *others) in self.groups.items():
            if not (best.exports and best.result and best.result.best) or best.unfit:
                continue
            first = next(row.entry.name for row in (best, *others) if row.is_first)
            said = f"For {group}, run {best.entry.name}: {score_text(best.result.objective, best.score or 0)}"
            said += f", at a KL divergence of {kl_text(best.kl)} from {first}." if best.kl else "."
            if others and (gain := others[0].against_best):
                interval = f"95% interval {1 / gain.high:.2f}x to {1 / gain.low:.2f}x"
                level = ", so the two may be level" * (gain.high >= 1)
                level += f", and its answers are closer to those of {first}" * (gain.ratio > 1)
                said += f" That is {1 / gain.ratio:.2f}x as good as {others[0].entry.name} ({interval}){level}."
            elif others and others[0].exports and not others[0].unfit and best.result.objective.scores_workload:
                said += f" It has not been confirmed against {others[0].entry.name}."
            if best.kl is None and any(row.kl is not None for row in others):
                said += f" Its answers could not be compared with those of {first}."
            answers.append((said, run_command(best.result, best.result.best, best.folder, "best")))
        return answers

    def tables(self) -> list[Table]:
        heading = ("study", "score", "verdict", "context", "KL", "recall", "against the best")
        return [Table(group, [heading, *map(_cells, rows)], (1, 3, 4, 5)) for group, rows in self.groups.items()]

    def remarks(self) -> list[str]:
        said = [f"{row.entry.name}: {row.problem}" for row in self.rows if row.problem]
        for row in self.rows:
            if row.result and (trial := unchecked_finalist(row.result.state)):
                score = score_text(row.result.objective, trial.score or 0)
                said.append(
                    f"{row.entry.name}: Trial {trial.number} made {score}, but there was no time to check it. A larger "
                    "--budget does that."
                )
        for group, named in self._named_first.items():
            if (first := next((row for row in self.groups[group] if row.is_first), named)) is not named:
                said.append(f"{named.entry.name} has not served, so quality is measured against {first.entry.name}.")
        if self.finished and any(row.result and not (row.result.history.boots or row.entry.error) for row in self.rows):
            said.append("The budget ended before every study could start. A larger --budget runs the others.")
        if any(row.kl is not None for row in self.rows):
            said.append(_ABOUT_QUALITY)
        if not self.finished:
            command = "the same `autotune sweep` command" if self.record.entries else "`autotune resume` on a study"
            said.append(f"It has not finished, so this may change. If it was stopped, {command} goes on.")
        return said

    def as_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.as_json()["studies"]).drop(columns=["quality", "against_best", "changes"])

    def as_json(self) -> dict[str, Any]:
        def described(row: Row) -> dict[str, Any]:
            result, best = row.result, row.result and row.result.best
            return {
                "model": row.entry.model,
                "folder": str(row.folder),
                "group": row.entry.group,
                "score": row.score,
                "unit": result and result.objective.unit,
                "verdict": row.verdict,
                "context": result.figures(best).context if result and best else None,
                "kl": row.kl,
                "quality": quality_json(row.quality),
                "against_best": row.against_best and row.against_best.model_dump(),
                "changes": best.settings if best else None,
                "cause": row.problem or None,
            }

        summary = " ".join(sentence for sentence, _ in self.answers())
        return {"summary": summary, "finished": self.finished, "studies": list(map(described, self.rows))}

    @property
    def finished(self) -> bool:
        if self.record.entries:
            return self.record.finished_with is not None or not any(row.result for row in self.rows)
        return all(row.result.finished for row in self.rows if row.result)


def _cells(row: Row) -> tuple[str, ...]:
    if (result := row.result) is None or result.best is None:
        failed = row.entry.error or row.verdict or (result and result.history.trials and not result.reference)
        return row.entry.name, "-", "failed" if failed else "not run", "-", "-", "-", ""
    gain, figures, recalls = row.against_best, result.figures(result.best), row.quality.recalls if row.quality else ()
    recall = next((each.share for each in reversed(recalls) if each.baseline is not None), None)
    return (
        row.entry.name,
        score_text(result.objective, figures.score) + f" on {figures.gpus} GPUs" * (figures.gpus > 1),
        "unfit" if row.unfit else row.verdict or "unfinished",
        f"{figures.context:,}",
        "-" if row.kl is None else kl_text(row.kl),
        "-" if recall is None else f"{recall:.0%}",
        f"{gain.ratio:.2f}x ({gain.low:.2f} to {gain.high:.2f})" if gain else "",
    )


def _read(folder: Path, entry: Entry | None) -> Row:
    try:
        store = Store.find(folder)
        state = store.load() if store else None
    except InputError as error:
        return Row((entry or Entry(name=folder.name, group="unreadable", model="")).but(error=str(error)), folder)
    if entry is None:
        model = state.problem.deployment.launch.model if state else ""
        entry = Entry(name=folder.name, group=_group_of(state) if state else "unreadable", model=model)
    return Row(entry, folder, Result(state) if state else None)


def _group_of(state: State) -> str:
    """Studies can be ranked together if they had the same objective, traffic and device."""
    problem = state.problem
    traffic = f", {state.workload.but(requests=state.workload.concurrency)}" * problem.objective.scores_workload
    return (
        ", ".join([problem.objective.goal, *map(str, problem.objective.slos)])
        + f"{traffic} on {problem.deployment.device}"
    )


def rank(rows: list[Row], is_sweep: bool) -> None:
    """Sort the rows of one group, the best first, and fill in how they compare."""
    first = next((row.result.state for row in rows if row.result and row.result.reference), None)
    contenders: dict[str, Contender] = {}
    for row in rows:
        if not (row.result and first):
            continue
        state, best = row.result.state, row.result.best
        row.is_first, row.quality = state is first, quality_against(state, first)
        row.unfit = why_unfit(state, first if is_sweep else state)
        row.level = level_of(state, best) - math.log(text_ratio(state, first)) if best else -math.inf
        if best and row.entry.ranked and row.entry.ranked[0] == best.number and not row.unfit:
            contenders[row.entry.name] = Contender(state, *row.entry.ranked)
    contenders = {name: contender for name, contender in contenders.items() if contender.boots}
    if len(contenders) > 1:
        # The boots that ran alone count for more than those beside other cells, so they set the leaders' order.
        anchor = max((row for row in rows if row.entry.name in contenders), key=lambda row: row.level)
        top, theirs = anchor.level, contenders[anchor.entry.name]
        for row in (row for row in rows if row.entry.name in contenders):
            gain = gain_between(contenders[row.entry.name], theirs)
            row.level = top + math.log(gain.ratio if gain else 1)
    rows.sort(key=lambda row: (not row.unfit, row.exports, row.level), reverse=True)
    rows.insert(0, rows.pop(_place_of_the_best(rows, contenders)))
    if best_one := contenders.get(rows[0].entry.name):
        for row in (row for row in rows[1:] if row.entry.name in contenders):
            row.against_best = gain_between(contenders[row.entry.name], best_one)


def _place_of_the_best(rows: list[Row], contenders: dict[str, Contender]) -> int:
    """As in a study, a loss of quality must pay: the fastest gives way to a closer copy that it may not beat."""
    fastest = rows[0]
    for place, row in enumerate(rows):
        if row.exports and not row.unfit and row.kl is not None and (fastest.kl or 0) > row.kl + _SAME_QUALITY:
            ours, theirs = contenders.get(fastest.entry.name), contenders.get(row.entry.name)
            lead = gain_between(ours, theirs) if ours and theirs else None
            unsure = lead.status not in ("proved", "likely") if lead else fastest.level - row.level <= CLOSE
            if unsure:
                return place
    return 0
