"""The two sides of a comparison. Each is kept as a study with one trial, and no knobs."""

from dataclasses import dataclass, field
from pathlib import Path

from autotune.engine import knobs
from autotune.engine.causes import Failure
from autotune.engine.deployment import Deployment
from autotune.engine.knobs import Settings
from autotune.measure.quality import Quality
from autotune.measure.soak import Soak
from autotune.report.result import Result
from autotune.search.cut import is_lossy
from autotune.search.history import Boot, Trial
from autotune.study.decisions.findings import Contender
from autotune.study.state import SideA, State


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
    def soak(self) -> Soak | None:
        return next(reversed(self.state.history.soaks(self.trial)), None) if self.trial else None

    @property
    def quality(self) -> Quality | None:
        """Its answers against A's, also where they were too far from them."""
        boots = () if self.stored else reversed(self.state.history.boots.values())
        return next((boot.quality for boot in boots if boot.quality), None)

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
    def side_a(self) -> SideA:
        """What B is held to. A stored study's reference answers are those of its baseline, and not its winner's."""
        a, b = self.a, self.b
        if a.stored:
            lossy = bool(a.trial and a.state.calibration.has_deep_reference and Result(a.state).lossy(a.trial))
        else:
            own = {name: b.deployment.value({}, name) for name in knobs.KNOBS}
            lossy = bool(a.boots) and is_lossy(own, {}, a.deployment)
        return SideA(same_weights=self.same_weights, more_precise=lossy and self.same_weights, soak=a.soak)
