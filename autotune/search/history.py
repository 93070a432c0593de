"""What a study has tried, and how each try ended."""

import json
from collections.abc import Iterator
from enum import StrEnum
from typing import Literal

from pydantic import Field

from autotune.engine.causes import Cause, Failure
from autotune.engine.facts import Facts
from autotune.engine.gpu_time import GpuSeconds
from autotune.engine.knobs import Settings
from autotune.measure.measurement import Measurement
from autotune.measure.quality import Quality
from autotune.measure.soak import Soak
from autotune.record import Record


def settings_key(settings: Settings) -> str:
    return json.dumps(settings, sort_keys=True)


class Step(StrEnum):
    """What a boot spends its time on."""

    BOOTING = "booting"
    CHECKING = "checking answers"
    EXAMINING = "measuring quality"
    SIZING = "sizing the workload"
    WARMING_UP = "warming up"
    MEASURING = "measuring"
    STRESSING = "stressing"
    SOAKING = "soaking"
    LONG_PROMPT = "serving a long prompt"
    PROFILING = "profiling"
    SURVEYING = "surveying kernels"
    STOPPING = "stopping"


class Proposal(Record):
    settings: Settings
    """The settings of the first trial on this boot."""
    booted: Settings
    """The same, perhaps with higher batch limits or a schedule of draft depths, so that lower ones can be screened."""
    reason: str = ""
    live_limits: bool = False
    profile: bool = False
    import_ahead: bool = False
    slices: tuple[Settings, ...] = ()
    """For a survey, the changes to `settings` that each get a slice. The first changes nothing."""
    slice_batch: int = 0
    stressed: bool = False
    """Whether this is a stressed plain boot that yields a new trial."""
    for_answers: bool = False
    """Whether this boot only gives the reference answers, and yields no trial."""
    checks: tuple[int, ...] = ()
    """For a control, the failed boots that it checks. If it fails too, their settings were not to blame."""
    retry_of: int | None = None
    faults: int = 0
    """How often the machine has failed under this proposal."""

    @property
    def yields_trial(self) -> bool:
        return not (self.checks or self.slices or self.for_answers)


class Outcome(Record):
    """What one launch did on one boot."""

    measurements: tuple[Measurement, ...] = ()
    proof: Measurement | None = None
    """The measurement of prompts that fill the context."""
    context: int | None = None
    failure: Failure | None = None
    violations: dict[str, float] = Field(default_factory=dict)
    """For each limit, the logarithm of the ratio by which it was missed; zero or less where it was met."""

    @property
    def status(self) -> Literal["failed", "abandoned", "infeasible", "complete"]:
        if self.failure:
            return "failed"
        if any(measurement.abandoned for measurement in self.measurements):
            return "abandoned"
        return "infeasible" if self.miss > 0 else "complete"

    @property
    def miss(self) -> float:
        return sum(max(violation, 0) for violation in self.violations.values())


class Trial(Outcome):
    number: int
    settings: Settings
    boot: int | None = None
    """The boot that measured it. None where the rules knew the outcome without one."""
    score: float | None = None
    gpu_seconds: float = 0
    """The whole study had spent so many when this trial ended."""


class Profile(Record):
    """Where the time of one load went, on the whole model."""

    trial: int
    gpu_seconds: GpuSeconds
    """The GPU's time by kind of kernel. Empty where vLLM gave no profile."""
    seconds: float
    """The same load took so long without the profiler."""
    ungraphed_share: float = 0
    """The share of the time that went to reading prompts without CUDA graphs, where decoding had them."""


class Slice(Record):
    """What a few layers of the model did with these changes."""

    changes: Settings
    gpu_seconds: GpuSeconds = Field(default_factory=dict)
    failure: Failure | None = None


class Boot(Outcome):
    """One start of a server. A plain boot holds its own measurements, and a search boot's belong to its trials."""

    number: int
    proposal: Proposal
    confirms: int | None = None
    """The trial that this boot is to prove."""
    where: str = ""
    gpus: int = 1
    facts: Facts = Facts()
    served: bool = False
    screened: bool = False
    """Whether its batch limits could be changed while it ran."""
    stressed: bool = False
    """Whether it has passed the whole soak and the measure of quality, as a launch must before it is exported."""
    soak: Soak | None = None
    quality: Quality | None = None
    neighbours: int = 0
    crowd: float = 0
    """In a sweep, the other GPUs of the host that were at work while it measured."""
    single_stream: Measurement | None = None
    speed_at: dict[int, float] = Field(default_factory=dict)
    """Output tokens a second at higher concurrencies, where the study's finalist speculates."""
    by_depth: dict[int, Measurement] = Field(default_factory=dict)
    """One request that fills so many tokens of the context."""
    profile: Profile | None = None
    slices: tuple[Slice, ...] = ()
    steps: dict[Step, float] = Field(default_factory=dict)
    """The seconds of each step after booting."""
    overrules: bool = True
    """Whether its failure rules out the trial that it confirms. An exported launch is not ruled out."""
    started: float = 0
    boot_seconds: float = 0
    seconds: float | None = None
    """Its length from start to stop. None while it runs, and for good if the tuner was killed."""
    retry: Proposal | None = None
    """What to boot if this one yields no trial."""

    @property
    def searches(self) -> bool:
        return self.confirms is None and self.proposal.yields_trial and not self.proposal.stressed


class History:
    def __init__(self) -> None:
        self.trials: list[Trial] = []
        self.boots: dict[int, Boot] = {}
        self.version = 0
        """A counter that grows with every change."""
        self.excused: set[int | None] = set()
        """The boots that failed at a time when nothing would boot."""
        self.overruled: dict[int, Trial] = {}
        """By the plain boot that ruled it out, each trial as it was before."""
        self._answered: set[int | None] = set()

    def add_trial(self, trial: Trial) -> None:
        self.version += 1
        self.trials.append(trial)
        self._answered.add(trial.boot)

    def put_boot(self, boot: Boot) -> None:
        """Add or replace a boot. A plain boot overrules what screening saw, as do a late death and wrong output."""
        self.version += 1
        self.boots[boot.number] = boot
        failed = {"failure": boot.failure, "score": None, "boot": boot.number}
        for number in boot.proposal.checks if boot.failure else ():
            self.excused.add(number)
            if before := self.overruled.pop(number, None):
                self.trials[before.number] = before
        if boot.confirms is None:
            if boot.failure and (boot.failure.cause is Cause.WRONG_OUTPUT or boot.failure.traffic):
                self.trials[:] = [trial.but(**failed) if trial.boot == boot.number else trial for trial in self.trials]
            return
        trial = self.trials[boot.confirms]
        if boot.stressed and not boot.failure:
            # Its context may have been shortened to fit. Where a proof was served, that is also its score.
            score = boot.context if trial.proof else trial.score
            trial = trial.but(
                settings=boot.proposal.settings, context=boot.context, score=score, violations=boot.violations
            )
        elif boot.measurements and not boot.failure:
            trial = trial.but(settings=boot.proposal.settings)  # It may spell its limits so that nothing is compiled.
        elif boot.failure and boot.overrules and not boot.retry and not self._is_served_reference(trial):
            self.overruled.setdefault(boot.number, trial)
            trial = trial.but(**failed)
        self.trials[trial.number] = trial

    def _is_served_reference(self, trial: Trial) -> bool:
        """A baseline that has served on a plain boot stays the reference, even if a later boot of it fails."""
        return trial is self.reference and bool(self.proofs(trial))

    @property
    def reference(self) -> Trial | None:
        """The baseline, or the first repaired launch if the baseline failed."""
        return next((trial for trial in self.trials if trial.score is not None), None)

    @property
    def beyond_repair(self) -> Trial | None:
        """The last trial, if nothing has served and no setting can cure its failure."""
        last = self.trials[-1] if self.trials and self.reference is None else None
        return last if last and last.failure and last.failure.is_incurable else None

    def judged(self) -> list[Trial]:
        """The trials whose outcome says something about their settings."""
        return [trial for trial in self.trials if trial.boot not in self.excused] if self.excused else self.trials

    def facts(self, trial: Trial) -> Facts:
        return self.boots[trial.boot].facts if trial.boot in self.boots else Facts()

    def find(self, settings: Settings) -> Trial | None:
        """The latest trial with these settings."""
        return next((trial for trial in reversed(self.judged()) if trial.settings == settings), None)

    def proofs(self, trial: Trial, since: int = 0) -> list[Boot]:
        """The plain boots, from number `since` on, that measured this trial afresh."""
        boots = (boot for boot in self.boots.values() if boot.confirms == trial.number and boot.number >= since)
        return [b for b in boots if b.measurements and not b.failure and b.proposal.settings == trial.settings]

    def soaks(self, trial: Trial) -> list[Soak]:
        """The soaks of this trial as it now is, oldest first."""

        def is_own(boot: Boot) -> bool:
            if boot.confirms is None:
                return trial is self.reference and (boot.number == trial.boot or boot.proposal.for_answers)
            return boot.confirms == trial.number and boot.proposal.settings == trial.settings

        return [boot.soak for boot in self.boots.values() if boot.soak and is_own(boot)]

    def by_depth(self, trial: Trial) -> dict[int, Measurement]:
        """The trial's timed requests at each depth: from its stressed boot, or for the baseline from its first."""
        first = [self.boots[trial.boot]] if trial is self.reference and trial.boot in self.boots else []
        return {depth: timed for boot in (*first, *self.proofs(trial)) for depth, timed in boot.by_depth.items()}

    def confirmed(self) -> set[int]:
        """The trials that are safe to export: each has passed a stressed plain boot, and keeps the limits."""
        proved = {boot.confirms for boot in self.boots.values() if boot.stressed and boot.measurements}
        return {number for number in proved if number is not None and self.trials[number].status == "complete"}

    def survivors(self) -> list[Trial]:
        """The baseline, and the trials that have passed a soak."""
        reference, safe = self.reference, self.confirmed()
        return [trial for trial in self.trials if trial is reference or trial.number in safe]

    def failed_late(self, trial: Trial) -> bool:
        """Whether the trial served its workload, and then failed a soak or the measure of quality."""
        boot = self.boots.get(trial.boot) if trial.failure and trial.boot is not None else None
        return bool(boot and boot.failure and (boot.failure.traffic or (boot.quality and not boot.searches)))

    def failed_under_stress(self, trial: Trial) -> bool:
        """Whether a plain boot of a trial that is not safe has failed in its soak."""
        failed = (boot for boot in self.boots.values() if boot.confirms == trial.number and boot.failure)
        crashed = any(Step.STRESSING in boot.steps and not boot.retry for boot in failed)
        return crashed and trial.number not in self.confirmed()

    def unanswered(self) -> Iterator[Boot]:
        """Search boots that were interrupted, or failed through no fault of their settings."""
        settled = {boot.proposal.retry_of for boot in self.boots.values()} | self._answered
        return (b for b in self.boots.values() if b.retry and b.searches and b.number not in settled)
