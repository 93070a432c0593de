"""A study's result, worked out from what it stored."""

import functools
from dataclasses import dataclass
from statistics import fmean, geometric_mean, median
from typing import Any

from autotune.engine.advice import advise
from autotune.engine.causes import Failure
from autotune.engine.container import with_shared_memory
from autotune.engine.facts import Facts
from autotune.engine.inherited import Inherited
from autotune.engine.knobs import Settings
from autotune.engine.speculation import without_synthetic_acceptance
from autotune.engine.spelling import launch_with
from autotune.launch.launch import Launch
from autotune.launch.secrets import withhold_secrets
from autotune.measure.measurement import Measurement
from autotune.measure.quality import Quality
from autotune.measure.slo import Slo
from autotune.measure.soak import Soak
from autotune.search.cut import is_lossy
from autotune.search.history import Boot, Outcome, Trial
from autotune.study.setup.devices import names_cards, on_cards, with_enough_gpus, with_wsl_devices
from autotune.study.state import State
from autotune.study.verdict import is_beaten


@dataclass(frozen=True)
class Figures:
    """The figures of one launch, from its confirming boots where it has any."""

    score: float
    throughput: float
    gpus: int
    context: int
    ttft_p95_ms: float
    tpot_p95_ms: float
    e2e_p95_ms: float
    stream_speed: float
    """The tokens a second that one request sees under the workload."""
    single_stream: float | None
    cache_tokens: int | None
    free_bytes: int | None
    tokens_per_joule: float | None


class Result:
    def __init__(self, state: State) -> None:
        self.state, self.history, self.problem = state, state.history, state.problem
        self.objective, self.deployment = state.problem.objective, state.problem.deployment
        self.verdict, self.best, self.reference = state.progress.verdict, state.best, state.history.reference
        self.inherited = self.deployment.inherited or Inherited()
        self.confirmed = state.history.confirmed()
        self.finished = state.progress.due == "nothing"
        offered = self.verdict.candidate if self.verdict else None
        self.candidate = None if offered is None else state.history.trials[offered]

    def proofs(self, trial: Trial) -> list[Boot]:
        if trial.number not in self._attempted:
            return []
        finalist = self.verdict.finalist if self.verdict else next(iter(self.state.progress.finalists), None)
        since = finalist.since if finalist else 0
        return self.history.proofs(trial, since) or self.history.proofs(trial)

    def measurements(self, trial: Trial) -> list[Measurement]:
        return [m for boot in self.proofs(trial) for m in boot.measurements] or list(trial.measurements)

    def figures(self, trial: Trial) -> Figures:
        proofs, loads, gpus = self.proofs(trial), self.measurements(trial), self.problem.gpus(trial.settings)
        context, replicas = (proofs[0] if proofs else trial).context or 0, self.replicas(trial)
        alone = (
            next((boot.single_stream for boot in self.history.proofs(trial) if boot.single_stream), None)
            if proofs
            else None
        )
        streams = (
            loads
            if self.state.workload.in_flight == 1 and not self.objective.compares_layouts
            else [alone]
            if alone
            else []
        )
        energy = [m.tokens_per_joule for m in loads if m.tokens_per_joule]
        free = [each.free_bytes for each in (*loads, trial.proof, *self.history.soaks(trial)) if each]
        return Figures(
            score=self.objective.score(Outcome(measurements=loads, context=context), gpus) or 0,
            throughput=geometric_mean(max(m.output_tokens_per_second / m.servers, 1e-6) for m in loads) * replicas,
            gpus=gpus * replicas,
            context=context,
            ttft_p95_ms=median(m.ttft_ms.p95 for m in loads),
            tpot_p95_ms=median(m.tpot_ms.p95 for m in loads),
            e2e_p95_ms=median(m.e2e_ms.p95 for m in loads),
            stream_speed=geometric_mean(max(m.stream_speed, 1e-6) for m in loads),
            single_stream=geometric_mean(m.stream_speed for m in streams) if streams else None,
            cache_tokens=self.facts(trial).capacity,
            free_bytes=min((each for each in free if each is not None), default=None),
            tokens_per_joule=fmean(energy) if energy else None,
        )

    def facts(self, trial: Trial) -> Facts:
        return proofs[0].facts if (proofs := self.proofs(trial)) else self.history.facts(trial)

    def quality(self, trial: Trial) -> Quality | None:
        """The trial's answers against the baseline's, from its latest boot that measured them."""
        own = (b for b in reversed(self.history.boots.values()) if trial.number == b.confirms or b.number == trial.boot)
        return next((boot.quality for boot in own if boot.quality), None)

    def soak(self, trial: Trial) -> Soak | None:
        """The soak that made the trial safe."""
        return next((boot.soak for boot in reversed(self.history.proofs(trial)) if boot.soak), None)

    def own_death(self) -> Failure | None:
        """How the user's launch failed under some kind of traffic, if it did."""
        own = (
            boot
            for boot in self.history.boots.values()
            if not boot.proposal.settings and (boot.searches or not boot.retry)
        )
        failures = (boot.failure or (boot.soak and boot.soak.failure) for boot in own)
        return next((failure for failure in failures if failure and failure.traffic), None)

    def observed_ms(self, trial: Trial, slo: Slo) -> float:
        return slo.observed_ms(self.objective.timed(trial.but(measurements=self.measurements(trial))))

    def launch(self, trial: Trial) -> Launch:
        """The trial's launch, with what it was given beyond its settings: enough GPUs, and shared memory."""
        launch = without_synthetic_acceptance(launch_with(self.deployment, trial.settings))
        used = self.deployment.gpus[: self.problem.gpus(trial.settings)]
        launch = with_wsl_devices(with_enough_gpus(launch, used), used)
        return launch.but(container=launch.container and with_shared_memory(launch.container))

    def exported(self, trial: Trial) -> Launch:
        """The launch for any shell: on the cards that it was measured on, and without what a knob removed."""
        launch, used = (
            withhold_secrets(self.launch(trial))[0],
            self.deployment.gpus[: self.problem.gpus(trial.settings)],
        )
        removed = () if launch.container else tuple(name for name in self.inherited.settings if name not in launch.env)
        chose_others = self.state.definition.gpu is not None or not names_cards(launch)
        if self.deployment.other_cards and chose_others and "device-ids" not in launch.args:
            launch = on_cards(launch, used)
        return launch.but(unset=removed)

    def replicas(self, trial: Trial) -> int:
        return self.deployment.shape(trial.settings).replicas

    def changes(self, trial: Trial) -> Settings:
        """The trial's settings as they are exported, with the variables that they set in turn."""
        own, tuned = self.deployment.launch.env, launch_with(self.deployment, trial.settings).env
        implied = {f"env.{name}": tuned.get(name) for name in own | tuned if own.get(name) != tuned.get(name)}
        return without_synthetic_acceptance(Launch(args=trial.settings)).args | implied

    def lossy(self, trial: Trial) -> bool:
        return is_lossy(trial.settings, self.problem.space.knobs, self.deployment)

    def best_lossless(self) -> Trial | None:
        """Beside a lossy winner, the best lossless launch: a finalist that has not lost, or else the baseline."""
        if not (self.verdict and self.best and self.reference and self.lossy(self.best)):
            return None
        misses = self.reference.miss
        usable = (f for f in self.verdict.findings if f.safety != "failed" and (misses or not is_beaten(f)))
        trials = [*(self.history.trials[finding.trial] for finding in usable), self.reference]
        sound = (
            trial for trial in trials if trial.status == "complete" and not self.history.failed_under_stress(trial)
        )
        return next((trial for trial in sound if not self.lossy(trial)), None)

    def lossless_export(self) -> Trial | None:
        """The best lossless launch, if it is fit for production: it is safe, or it is the user's own."""
        trial = self.best_lossless()
        return trial if trial and (trial.number in self.confirmed or not trial.settings) else None

    def standing(self, trial: Trial) -> str:
        status = "confirmed" if trial.number in self.confirmed else trial.status
        return (trial.failure.cause if trial.failure else status) + ", lossy" * self.lossy(trial)

    def advice(self, trial: Trial) -> str:
        return advise(trial.failure, self.history.facts(trial))

    def failed_finalists(self) -> list[Trial]:
        return [trial for trial in self.history.trials if trial.failure and trial.number in self._attempted]

    def nearest_miss(self) -> Trial | None:
        return min((t for t in self.history.trials if t.status == "infeasible"), key=lambda t: t.miss, default=None)

    def settings(self, trial: Trial) -> Settings:
        """The trial's changes, with the launch's own value of every other knob that it sets."""
        own = {name: self.deployment.given(name) for name in self.problem.space.knobs}
        return {name: value for name, value in own.items() if value is not None} | trial.settings

    def describe(self, trial: Trial) -> dict[str, Any]:
        """A trial as `show --json` gives it."""
        measured = self.figures(trial) if trial.score is not None else None
        capacities = (m.capacity for m in self.measurements(trial) if m.capacity)
        capacity = min(capacities, key=lambda found: found.value, default=None)
        return {
            "number": trial.number,
            "status": trial.status,
            "cause": trial.failure.cause.value if trial.failure else None,
            "settings": self.settings(trial),
            "changes": trial.settings,
            "variables": {name[4:]: value for name, value in self.changes(trial).items() if name.startswith("env.")},
            "score": measured.score if measured else None,
            "confirmed": trial.number in self.confirmed,
            "lossy": self.lossy(trial),
            "boot": trial.boot,
            "gpus": self.problem.gpus(trial.settings),
            "replicas": self.replicas(trial),
            "gpu_minutes": trial.gpu_seconds / 60,
            "context": trial.context,
            "output_tokens_per_second": measured and measured.throughput,
            "per_gpu_tokens_per_second": measured and measured.throughput / measured.gpus,
            "single_stream_tokens_per_second": measured and measured.single_stream,
            "ttft_p95_ms": measured and measured.ttft_p95_ms,
            "tpot_p95_ms": measured and measured.tpot_p95_ms,
            "e2e_p95_ms": measured and measured.e2e_p95_ms,
            "tokens_per_joule": measured and measured.tokens_per_joule,
            "capacity": capacity.model_dump() if capacity else None,
            "kl": (quality := self.quality(trial)) and quality.worst and quality.worst.kl,
            "kv_cache_tokens": self.history.facts(trial).capacity,
            "accepted_drafts": list(self.measurements(trial)[0].accepted_drafts) if trial.measurements else [],
            "kernels": self.history.facts(trial).kernels,
            "missed": [name for name, violation in trial.violations.items() if violation > 0],
            "evidence": trial.failure.evidence if trial.failure else None,
        }

    @functools.cached_property
    def _attempted(self) -> set[int | None]:
        return {boot.confirms for boot in self.history.boots.values()}
