"""The two sides of a comparison. Each is kept as a study with one trial, and no knobs."""

from dataclasses import dataclass, field
from pathlib import Path

from autotune.engine.causes import Failure
from autotune.engine.deployment import Deployment
from autotune.engine.knobs import Settings
from autotune.report.result import Result
from autotune.search.history import Boot, Trial
from autotune.study.decisions.findings import Contender
from autotune.study.state import State


@dataclass
class Side:
    name: str
    source: str
    """The launch file or the study, as the user named it."""
    state: State
    settings: Settings = field(default_factory=dict)
    """The number of replicas, which a launch cannot hold."""
    folder: Path | None = None
    stored: bool = False
    """Whether this is a study's winner as that study measured it, which is never booted."""
    refusal: Failure | None = None
    """A failure that is known without a boot."""

    @property
    def deployment(self) -> Deployment:
        return self.state.problem.deployment

    @property
    def trial(self) -> Trial | None:
        return self.state.best if self.stored else self.state.history.reference

    @property
    def contender(self) -> Contender:
        assert self.trial
        counted = Result(self.state).proofs(self.trial) if self.stored else []
        return Contender(self.state, self.trial.number, since=counted[0].number if counted else 0)

    @property
    def boots(self) -> list[Boot]:
        """The plain boots that measured it."""
        return self.contender.boots if self.trial else []

    @property
    def failed_boot(self) -> Boot | None:
        """Its last boot that came to an end, if that failed."""
        ended = (boot for boot in reversed(self.state.history.boots.values()) if not boot.retry)
        return last if not self.stored and (last := next(ended, None)) and last.failure else None

    @property
    def failure(self) -> Failure | None:
        return self.refusal or (self.failed_boot.failure if self.failed_boot else None)


@dataclass
class Pair:
    a: Side
    b: Side
    tolerance: float
    notices: list[str] = field(default_factory=list)

    @property
    def to_boot(self) -> list[Side]:
        return [side for side in (self.a, self.b) if not side.stored]

    @property
    def same_weights(self) -> bool:
        return self.a.deployment.has_weights_of(self.b.deployment)

    @property
    def b_is_garbled(self) -> bool:
        """Whether B cannot predict plain English where A can. That counts against any checkpoint."""
        ours, theirs = self.b.state.calibration, self.a.state.calibration
        return bool(theirs.checks_output and ours.answers and not ours.answers.error and not ours.checks_output)
