"""What happens in a running study, in words."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from autotune.report.setup import setup_rows
from autotune.report.verdict_text import score_text
from autotune.search.history import Boot, Trial
from autotune.search.models.host_limit import busy_share, is_host_bound
from autotune.search.space import describe_settings
from autotune.search.survey import findings_of
from autotune.study.view import StudyView
from autotune.study.watcher import Watcher
from autotune.units import counted, format_seconds

Kind = Literal["note", "setup", "boot", "trial", "confirmation", "survey", "failure"]


@dataclass(frozen=True, kw_only=True)
class Event:
    """One line of a study's progress."""

    kind: Kind
    text: str
    seconds: float | None = None
    """The time that the study, or its sweep, has spent. None for a note."""
    trial: int | None = None
    score: float | None = None
    study: str = ""
    """In a sweep, the name of the study's folder."""

    @classmethod
    def note(cls, text: str, study: str = "") -> "Event":
        return cls(kind="note", text=text, study=study)


class SweepStatus(NamedTuple):
    phase: str
    spent: float
    budget: float


class Audience:
    """Whoever follows a study or a sweep. It is told each event, and can look at the studies that are running."""

    def __init__(self, tell: Callable[[Event], None] | None = None) -> None:
        self.tell = tell or (lambda _: None)
        self.views: dict[str, StudyView] = {}
        """The view of each study that has begun, by its name in the sweep."""
        self.folder: Path | None = None
        self.sweep: Callable[[], SweepStatus] | None = None
        """In a sweep, a function that tells how it stands."""


class Narrator(Watcher):
    """A watcher that tells an audience each event of a study. `name` is the study's in a sweep."""

    def __init__(self, audience: Audience, name: str = "") -> None:
        self._audience, self._tell, self._name = audience, audience.tell, name

    @property
    def view(self) -> StudyView:
        return self._audience.views[self._name]

    def begin(self, view: StudyView, folder: Path | None) -> None:
        self._audience.views[self._name] = view
        if self._name:
            return
        self._audience.folder, state = folder, view.state
        knobs = ", ".join(state.problem.space.knobs) or "nothing"
        for label, text in [*setup_rows(state), ("Searching", knobs), ("Study", str(folder))]:
            self._tell(Event(kind="setup", text=f"{label:<10}{text}"))
        if trials := len(state.history.trials):
            self.say(f"Resuming after {counted(trials, 'trial')}, with {format_seconds(view.budget().left)} left.")

    def say(self, text: str) -> None:
        self._tell(Event.note(text, self._name))

    def boot_began(self, boot: Boot) -> None:
        proposal = boot.proposal
        what = f"timing kernels on {len(proposal.slices)} slices of the model" if proposal.slices else ""
        reason = f" ({proposal.reason})" * bool(proposal.reason and not what)
        self._event(
            "boot", f"boot {boot.number} on {boot.where}{reason}: {what or describe_settings(proposal.settings)}"
        )

    def boot_ended(self, boot: Boot) -> None:
        state = self.view.state
        trials = [trial for trial in state.history.trials[-100:] if trial.boot == boot.number]
        if boot.slices:
            for found in findings_of(boot, state.problem.deployment.checkpoint):
                told = (
                    f"failed ({found.failure.cause})" if found.failure else f"predicts {1 / (found.gpu_time or 1):.2f}x"
                )
                self._event("survey", f"{describe_settings(found.kernel)} {told}")
        elif boot.failure and (boot.confirms is not None or len(trials) != 1):
            self._event("failure", f"boot {boot.number} failed ({boot.failure.cause}): {boot.failure.brief}")
        elif boot.confirms is not None and boot.measurements:
            score = state.problem.objective.score(boot, boot.gpus) or 0
            text = f"trial {boot.confirms} on a confirming boot: {self._score(score)}"
            text += ", misses a limit" * bool(boot.miss)
            self._event("confirmation", text, boot.confirms, score)
        elif not trials and not (boot.served and not boot.proposal.yields_trial):
            self._event("boot", f"boot {boot.number} was stopped before it gave a result")
        if boot.profile and boot.profile.gpu_seconds:
            busy, limit = busy_share(boot.profile), ", so the host is the limit" * is_host_bound(boot.profile)
            self._event("survey", f"in trial {boot.profile.trial} the GPU works {busy:.0%} of the time{limit}")

    def trial_ended(self, trial: Trial) -> None:
        if trial.failure:
            outcome = f"failed ({trial.failure.cause}): {trial.failure.brief}"
        else:
            outcome = "stopped early, as it is clearly slower" if trial.score is None else self._score(trial.score)
            outcome += f"{', misses a limit' * bool(trial.miss)}: {describe_settings(trial.settings)}"
        self._event("trial", f"trial {trial.number} {outcome}", trial.number, trial.score)

    def _event(self, kind: Kind, text: str, trial: int | None = None, score: float | None = None) -> None:
        seconds = self.view.clock.elapsed() if self._audience.sweep is None else self._audience.sweep().spent
        self._tell(Event(kind=kind, text=text, seconds=seconds, trial=trial, score=score, study=self._name))

    def _score(self, score: float) -> str:
        return score_text(self.view.state.problem.objective, score)
