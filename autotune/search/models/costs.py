"""How long the steps of a study take: first guesses, which each observation replaces."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import numpy as np

from autotune import priors
from autotune.engine import knobs
from autotune.engine.deployment import Deployment
from autotune.engine.flashinfer_build import builds_fp8_ahead
from autotune.engine.kernels import BUILT_IN_A_MINUTE, KERNEL_KNOBS, is_quantized_kv
from autotune.engine.knobs import Settings
from autotune.measure.measurement import Measurement
from autotune.measure.soak import default_seconds
from autotune.search.history import Boot, History, Step, Trial
from autotune.search.methods import method_for
from autotune.search.models.surrogate import Array
from autotune.search.problem import Problem
from autotune.units import GIB

_MOST_REPEATS = 4
STRESS_SECONDS = 20
"""The most time for the full batch. It forms in its first steps, so a slow server need not finish it."""

_MOST_RESCALING = 1.5
"""A first boot that is slower than that is slow for its weights or its cold caches."""
_RECENT = 100
_AT_ONCE = 1.5
"""The seconds within which a cached compilation is loaded whole, without tracing the model."""
_ONE_STEP = 256
"""The first token of a prompt up to this length tells the least that a step which reads a prompt takes."""


class _Parts(NamedTuple):
    """The parts of a boot's time: how much of each a boot has, or the seconds of each."""

    start: float
    imports: float
    new_kernels: float
    flashinfer_builds: float
    short_builds: float
    """A boot has as much of this as the first guess of its builds, in seconds."""
    first_boot: float


_START, _IMPORTS, _, _BUILDS, _SHORT_BUILDS, _FIRST = range(len(_Parts._fields))


@dataclass(frozen=True)
class Seconds:
    """An estimate. Work is begun on its low end, and a gain that has been found is protected with its high end."""

    low: float = 0
    likely: float = 0
    high: float = 0

    @classmethod
    def about(cls, likely: float, factor: float) -> "Seconds":
        return cls(likely / factor, likely, likely * factor)

    def __add__(self, other: "Seconds") -> "Seconds":
        return Seconds(self.low + other.low, self.likely + other.likely, self.high + other.high)

    def __mul__(self, times: float) -> "Seconds":
        return Seconds(self.low * times, self.likely * times, self.high * times)


@dataclass(frozen=True)
class Pace:
    """How long a study's measurements last."""

    load: float = 5
    """The seconds of one measurement on the baseline, as sizing expects them."""
    slowdown: float = 1
    """How many times longer one of the confirmation takes, where the search has shortened the lengths."""
    repeat_seconds: float = 12
    """The time up to which a measurement is repeated."""
    check_seconds: float = 60
    """About the most time for long prompts in one round of the soak, or in the measure of quality."""

    def repeats(self, measurements: Sequence[Measurement]) -> bool:
        """Whether to measure once more."""
        return len(measurements) < _MOST_REPEATS and sum(m.seconds for m in measurements) < self.repeat_seconds


class BootTimes:
    """A Bayesian linear regression of a boot's time on its parts. The log tells compiling, graphs and builds."""

    def __init__(self, deployment: Deployment, history: History) -> None:
        self._deployment = deployment
        self.compiled: set[str] = set()
        self._built = set(self._short_builds({}))
        """The kernels that are built. The launch's own belong to the first boot, even if that fails."""
        if deployment.flashinfer_built:
            self._built |= {_attention_build(quantized) for quantized in (False, builds_fp8_ahead(deployment.sm))}
        self._imported: dict[str, Settings] = {}
        self._cached: set[int] = set()
        """The boots that found their compilation cached. Not every model's log says so."""
        served: list[Boot] = []
        rows, seconds = list[Array](), []
        for boot in history.boots.values():
            settings, ahead = boot.proposal.booted, boot.proposal.import_ahead
            imports: float = not ahead or self._imported.get(boot.where) != _variables(settings)
            if ahead and not boot.number:
                # Its import began with the study. It is over in half the time of a plain boot's, which imports twice.
                imports = max(1 - 2 * boot.started / priors.BOOT_IMPORTS, 0)
            self._imported |= {boot.where: _variables(settings)} if ahead else {}
            if boot.facts.compile_cache_hit or (
                boot.facts.compiled_in_first_run and deployment.compile_key(settings) in self.compiled
            ):
                self._cached.add(boot.number)
            timed = [settings | each.changes for each in boot.slices if each.gpu_seconds]
            self._built.update(*map(self._short_builds, timed))
            if builds := set().union(*map(self._flashinfer, timed)) - self._built:
                self._built |= builds
                if rows and boot.seconds:
                    # Beside a build, the slices' own boots hardly count.
                    rows.append(np.array(_Parts(0, 0, 0, len(builds), 0, 0), dtype=float))
                    seconds.append(boot.seconds)
            if boot.served:
                rows.append(self._parts(settings, imports, self._compiled_anew(boot), first=not served))
                seconds.append(self._unlogged(boot, first=not served))
                served.append(boot)
                self._built |= self._flashinfer(settings) | self._short_builds(settings).keys()
                if "flashinfer" in boot.facts.kernels.get("attention", "").lower():
                    self._built.add(_attention_build(is_quantized_kv(deployment.shape(settings).kv_dtype)))
                self.compiled.add(deployment.compile_key(settings))
        self._fit(np.array(rows), np.array(seconds))
        self._compile, self._load_compiled = self._compile_times(list(history.boots.values()))
        self._first_run, self._capture = self._first_run_time(served), self._capture_time(served)

    def of(self, settings: Settings, plain: bool, after_trial: bool = False) -> Seconds:
        """The time to boot these settings. `after_trial` takes it that a search boot has just compiled them."""
        key = self._deployment.compile_key(settings)
        fresh = bool(key) and key not in self.compiled and not after_trial
        parts = self._parts(settings, plain or _variables(settings) not in self._imported.values(), fresh)
        parts[[_BUILDS, _SHORT_BUILDS]] *= not after_trial
        likely = max(float(parts @ self._mean), 0.01)
        spread = math.hypot(math.sqrt(max(parts @ self._covariance @ parts, 0)), priors.BOOT_SCATTER * likely)
        booting = Seconds(max(likely - 1.5 * spread, likely / 4), likely, likely + spread)
        booting += self._capture * self._graphs(settings, forked=not plain)
        return booting + (self._compile + self._first_run if fresh else self._load_compiled) * bool(key)

    def of_slice(self, plain: bool) -> float:
        return self._scale * priors.SLICE_BOOT + plain * float(self._mean[_IMPORTS])

    def has_short_build(self, settings: Settings) -> bool:
        """Whether these settings wait for kernels such as Humming's, which the study has not yet built."""
        return bool(self._short_builds(settings).keys() - self._built)

    def builds_flashinfer(self, settings: Settings) -> bool:
        return bool(self._flashinfer(settings) - self._built)

    def _parts(self, settings: Settings, imports: float, fresh: bool, first: bool = False) -> Array:
        slow = len(self._flashinfer(settings) - self._built)
        short = sum(seconds for kernel, seconds in self._short_builds(settings).items() if kernel not in self._built)
        return np.array(_Parts(1, imports, fresh, *((0, 0) if first else (slow, short)), first), dtype=float)

    def _unlogged(self, boot: Boot, first: bool) -> float:
        """The seconds of a boot that are left to the regression."""
        facts = boot.facts
        rest = (
            boot.boot_seconds - (facts.compile_seconds or 0) - (facts.capture_seconds or 0) - self._first_run_of(boot)
        )
        if first and self._deployment.install.python:
            # A long first warm-up has built kernels, which later boots copy. The fit takes FIRST_BOOT_ONLY off a
            # first boot, so this keeps what it leaves for later boots within the time that was not warm-up.
            rest = min(rest, (rest - facts.warm_up_seconds) / (1 - priors.FIRST_BOOT_ONLY))
        return max(rest, 0.01)

    def _graphs(self, settings: Settings, forked: bool) -> float:
        """The work of capturing CUDA graphs, where 1 is that of prefill and decode graphs up to 512 tokens.

        A third of it is fixed, and the rest grows with the root of the largest graph.
        """
        shape = self._deployment.shape(settings)
        decoding = min(shape.decode_graphs, shape.seqs * (1 + shape.draft_depth))
        work = (bool(decoding) + math.sqrt(shape.prefill_graphs / 512) + math.sqrt(decoding / 512)) / 3
        return work * (priors.FORKED_GRAPHS if forked and self._deployment.install.is_from(36) else 1)

    def _fit(self, rows: Array, seconds: Array) -> None:
        start = priors.BOOT_START + priors.BOOT_WEIGHTS * self._deployment.checkpoint.weight_bytes / GIB
        guessed = _Parts(start, priors.BOOT_IMPORTS, priors.BOOT_NEW_KERNELS, priors.BOOT_FLASHINFER_BUILD, 1, 0)
        mean = np.array(guessed, dtype=float)
        self._scale = 1.0
        if len(rows):
            lasting = seconds[0] * (1 - priors.FIRST_BOOT_ONLY)
            self._scale = min(lasting / (rows[0] @ mean), _MOST_RESCALING)
            mean *= self._scale
            if rows[0][_IMPORTS] < 1:  # A forked boot is slow for the kernels that it builds, and not for imports.
                mean[_IMPORTS] = min(mean[_IMPORTS], priors.BOOT_IMPORTS)
            mean[_START] += lasting - rows[0] @ mean
            mean[_FIRST] = seconds[0] * priors.FIRST_BOOT_ONLY
        spread = mean * priors.BOOT_PART_SPREAD
        spread[_FIRST] = mean[_FIRST] * priors.FIRST_BOOT_SPREAD
        self._mean, self._covariance = mean, np.diag(spread**2)
        for row, observed in zip(rows[-_RECENT:], seconds[-_RECENT:], strict=True):
            # A first build costs nothing where an earlier one is cached, whatever was expected of it.
            self._covariance[_BUILDS, _BUILDS] += row[_BUILDS] * mean[_BUILDS] ** 2
            lean = self._covariance @ row
            weights = lean / (row @ lean + (priors.BOOT_SCATTER * observed) ** 2)
            self._mean = self._mean + weights * (observed - row @ self._mean)
            self._covariance = self._covariance - np.outer(weights, lean)
        self._mean = np.maximum(self._mean, 0)

    def _compile_times(self, boots: list[Boot]) -> tuple[Seconds, Seconds]:
        """The time of a new compilation, and of loading one from the cache. A boot that failed later counts too."""
        timed = [boot for boot in boots if boot.served or boot.facts.compile_seconds]
        compiling = [boot for boot in timed[-_RECENT:] if self._deployment.compile_key(boot.proposal.booted)]

        def observed(cached: bool) -> Seconds | None:
            alike = (boot for boot in compiling if (boot.number in self._cached) == cached)
            return _as_logged({boot.number: boot.facts.compile_seconds or 0 for boot in alike}, timed)

        fresh, cached = observed(cached=False), observed(cached=True)
        retraces = any(boot.facts.compiled_in_first_run for boot in compiling)
        today = self._deployment.install.is_from(36)
        guess = Seconds.about(priors.BOOT_COMPILE_TODAY if today else priors.BOOT_COMPILE * self._scale, 1.7)
        if not retraces and (cached.likely < _AT_ONCE if cached else today):
            # Such a vLLM loads a compilation at once, so its time tells nothing of a new one.
            return fresh or guess, cached or Seconds()
        share = priors.RETRACED_COMPILE if retraces else priors.CACHED_COMPILE
        fresh = fresh or (cached * (1 / share) if cached else guess)
        return fresh, cached or fresh * share

    def _capture_time(self, served: list[Boot]) -> Seconds:
        """The time to capture graphs of both kinds up to 512 tokens."""
        # What a first boot saves by being forked, it spends on building kernels.
        forked = {boot.number for boot in served[1:] if boot.proposal.import_ahead}
        graphs = ((boot, self._graphs(boot.proposal.booted, boot.number in forked)) for boot in served[-_RECENT:])
        seen = {boot.number: (boot.facts.capture_seconds or 0) / amount for boot, amount in graphs if amount}
        return _as_logged(seen, served) or Seconds.about(priors.BOOT_GRAPHS * self._scale, 1.7)

    def _first_run_time(self, served: list[Boot]) -> Seconds:
        """What the run after a new compilation takes. Most boots copy the kernels that earlier ones have built."""
        deployment = self._deployment
        if later := [self._first_run_of(boot) for boot in served[1:][-_RECENT:] if self._compiled_anew(boot)]:
            return Seconds.about(median(later), 1.15)
        first, copies = self._first_run_of(served[0]) if served else 0, bool(deployment.install.python)
        if not copies and deployment.gpus and deployment.checkpoint.gated_delta_net:
            return Seconds.about(max(first, priors.BOOT_GATED_DELTA_NET), 1.3)
        # What other models build may be kept for the whole machine, or for that compilation alone.
        return Seconds(0, 0.5 * (not copies), 1) * first

    def _compiled_anew(self, boot: Boot) -> bool:
        return bool(boot.facts.compile_seconds) and boot.number not in self._cached

    def _first_run_of(self, boot: Boot) -> float:
        return (boot.facts.first_run_seconds or 0) * self._compiled_anew(boot)

    def _short_builds(self, settings: Settings) -> dict[tuple[str, str], float]:
        """The other kernels that are built on first use, each with a first guess of its seconds."""
        deployment, shape = self._deployment, self._deployment.shape(settings)
        values = {name: deployment.value(settings, name) for name in (*KERNEL_KNOBS, knobs.GDN_PREFILL)} | settings
        named = (kernel for kernel in values.items() if kernel[1] in BUILT_IN_A_MINUTE)
        builds: dict[tuple[str, str], float] = dict.fromkeys(named, priors.BOOT_SHORT_BUILD)
        # Where Triton's kernels cannot be copied, they count as part of every new compilation.
        once = deployment.install.python or not shape.compiled
        if once and deployment.sm >= 90 and values[knobs.GDN_PREFILL] in ("triton", "cutedsl"):
            builds[knobs.GDN_PREFILL, values[knobs.GDN_PREFILL]] = priors.BOOT_GATED_DELTA_NET
        # On Hopper, vLLM 0.36 reads a quantized cache with FlashAttention 4 or Triton, and neither comes built.
        if deployment.sm == 90 and deployment.install.is_from(36) and is_quantized_kv(shape.kv_dtype):
            kernel = str((deployment.kernels(knobs.ATTENTION, settings) or [values[knobs.ATTENTION]])[0]).lower()
            builds |= {} if "flashinfer" in kernel else {(kernel, shape.kv_dtype): priors.BOOT_ATTENTION_BUILD}
        return builds

    def _flashinfer(self, settings: Settings) -> set[tuple[str, str]]:
        """The kernels that FlashInfer builds on first use. vLLM also turns to it for a cache that others refuse."""
        deployment = self._deployment
        values = {name: str(deployment.value(settings, name)).lower() for name in KERNEL_KNOBS}
        if chosen := deployment.kernels(knobs.ATTENTION, settings):
            values[knobs.ATTENTION] = chosen[0].lower()
        if deployment.checkpoint.gated_delta_net and deployment.sm >= 90:
            values[knobs.GDN_PREFILL] = deployment.value(settings, knobs.GDN_PREFILL) or "flashinfer"
        values |= {name: str(value) for name, value in settings.items() if name.startswith(knobs.LINEAR_PER_FORMAT)}
        if values[knobs.ATTENTION] == "flashinfer":
            values.update([_attention_build(is_quantized_kv(deployment.shape(settings).kv_dtype))])
        return {(name, value) for name, value in values.items() if "flashinfer" in value}


class Costs:
    """The time of a whole trial, and of a whole confirming boot."""

    def __init__(self, problem: Problem, history: History, pace: Pace) -> None:
        self._problem, self._history, self._pace = problem, history, pace
        self.boots = BootTimes(problem.deployment, history)
        firsts = [m for trial in history.trials[-_RECENT:] for m in trial.measurements[:1]]
        loads, confirming = (
            list(filter(None, (self._load(m, confirms) for m in firsts))) for confirms in (False, True)
        )
        self.load = median(loads or [pace.load])
        self._quickest_load = min(loads or [pace.load / 2])
        self._quickest_confirming = min(confirming or [pace.load / 2]) * pace.slowdown
        boots = list(history.boots.values())[-_RECENT:]
        around = [
            sum(boot.steps.get(step, 0) for step in (Step.CHECKING, Step.WARMING_UP, Step.STOPPING))
            for boot in boots
            if boot.served and Step.STOPPING in boot.steps
        ]
        # The first boot's hold the first use of every kernel.
        later = around[1:]
        self._around = Seconds.about(median(later or around or [min(self.load, 5)]), 1.2 if later else 2)
        stresses = [boot.steps[Step.STRESSING] for boot in boots if Step.STRESSING in boot.steps]
        guess = Seconds(min(self._quickest_load / 2, 5), min(2 * self.load, STRESS_SECONDS), min(6 * self.load, 30))
        self._stress = Seconds.about(stresses[-1], 1.3) if stresses else guess
        unseen = Seconds.about(min(pace.check_seconds, 2 * self.load), 2)
        exams = [boot.steps[Step.EXAMINING] for boot in boots if Step.EXAMINING in boot.steps]
        self.examining = Seconds(0.4, 0.8, 1.2) * exams[-1] if exams else Seconds()
        """The time of the measure of quality. The baseline's first one also asks some questions twice."""
        passes = [boot.soak.first_pass_seconds for boot in boots if boot.soak and not boot.soak.failure]
        self.first_pass = Seconds(0.5, 0.9, 1.3) * passes[-1] if passes else unseen * 2
        """The time in which the soak sends each kind of traffic once."""
        asked, spent = problem.objective.soak, max((boot.started + (boot.seconds or 0) for boot in boots), default=0)
        lasting = max(self.first_pass.likely, default_seconds(spent))
        soaking = Seconds(self.first_pass.low, lasting, max(self.first_pass.high, lasting))
        self._stress += self.examining + (soaking if asked is None else Seconds(1, 1, 1.1) * asked)
        prompts = [m for of in (*history.trials[-_RECENT:], *boots) for m in [of.proof] if m]
        self._prompts = prompts + [m for boot in boots for m in boot.by_depth.values() if m.prompt_tokens]
        # The quickest counts, since the shortest may have met a hitch.
        has_short = any(prompt.prompt_tokens <= _ONE_STEP for prompt in self._prompts)
        self._least_step = min(prompt.ttft_ms.p50 for prompt in self._prompts) / 1000 if has_short else 0

    def trial(self, settings: Settings, context: int = 0) -> Seconds:
        """A boot of the search. `context` is the prompt that the trial has to serve, if any."""
        boot = self.boots.of(settings, plain=not self._problem.can_import_ahead)
        return boot + self._around + self._unmeasured(self._quickest_load) + self._long_prompt_with(settings, context)

    def plain_boot(self, of: Trial | Settings, stress_context: int = 0, after_trial: bool = False) -> Seconds:
        """A confirming boot. With `stress_context` it is stressed too, and serves a prompt of that length."""
        trial, settings = (of, self.plain_settings(of)) if isinstance(of, Trial) else (None, of)
        earlier = self._history.proofs(trial) if trial else []
        slowdown = 1 if earlier else self._pace.slowdown
        if load := trial and self._load([trial, *earlier][-1].measurements[0], confirms=True):
            measuring = Seconds.about(self._repeated(load * slowdown), 1.1 if slowdown == 1 else 1.5)
        else:
            measuring = self._unmeasured(self._quickest_confirming)
        plain = bool(stress_context) or not earlier or not self._problem.can_import_ahead
        seconds = self.boots.of(settings, plain, after_trial) + self._around + measuring
        if not stress_context:
            return seconds
        own = trial and trial.proof
        prompt = Seconds.about(own.seconds, 1.1) if own else self._long_prompt_with(settings, stress_context)
        return seconds + self._stress + prompt

    def plain_settings(self, trial: Trial) -> Settings:
        """The settings of a trial's plain boot. A screened one keeps its boot's limits, if that saves compiling."""
        boot = self._history.boots.get(trial.boot) if trial.boot is not None else None
        if not (boot and boot.screened and trial.settings) or self._history.proofs(trial):
            return trial.settings
        return self.without_compiling(trial.settings, boot.proposal.booted)

    def without_compiling(self, settings: Settings, booted: Settings) -> Settings:
        key, screened = self._problem.deployment.compile_key, self._problem.as_screened(settings, booted)
        saves = screened and key(settings) not in self.boots.compiled and key(screened) in self.boots.compiled
        return screened if screened and saves else settings

    def after_measuring(self, context: int) -> Seconds:
        """What is left of a first plain boot once it has measured."""
        return self._stress + self.long_prompt(context) + self._around

    def long_prompt(self, context: int) -> Seconds:
        """The time of a prompt of this length, from the nearest that was timed. The further that is, the wider."""
        tokens, reference = context * self._problem.objective.streams, self._history.reference
        if not tokens or reference is None:
            return Seconds()
        if not self._prompts:
            load = reference.measurements[0]
            return self._extrapolated(load, load.prompt_tokens / max(load.completed_requests, 1), context, 3)
        nearest = min(self._prompts, key=lambda prompt: abs(math.log(max(prompt.prompt_tokens, 1) / tokens)))
        doublings = abs(math.log2(tokens / max(nearest.prompt_tokens, 1)))
        length = nearest.prompt_tokens / self._problem.objective.streams
        return self._extrapolated(nearest, length, context, min(1.25 + 0.1 * doublings, 3))

    def _long_prompt_with(self, settings: Settings, context: int) -> Seconds:
        """The same for a launch whose steps may be so small that the host, and not the GPU, sets the pace."""
        steps = context * self._problem.objective.streams / self._problem.deployment.shape(settings).scheduled
        return max(self.long_prompt(context), Seconds.about(steps * self._least_step, 1.6), key=lambda s: s.likely)

    def _extrapolated(self, seen: Measurement, length: float, context: int, factor: float) -> Seconds:
        """Attention grows with the square of the length, and matches the other layers' work at `crossover` tokens."""
        model = self._problem.deployment.checkpoint
        attention = model.heads * model.head_size * model.full_layers
        rest = model.layers * model.hidden_size * (3 * model.hidden_size + 3 * model.feed_forward_size)
        crossover = rest / attention if rest and attention else 32_768
        reading = min(seen.seconds, seen.ttft_ms.p50 / 1000 * seen.completed_requests or math.inf)
        per_token = reading / max(seen.prompt_tokens, 1) / (1 + length / crossover)
        # The answer to a timed prompt does not grow with it.
        answering = (seen.seconds - reading) * bool(self._prompts)
        tokens = context * self._problem.objective.streams
        return Seconds.about(per_token * tokens * (1 + context / crossover) + answering, factor)

    def _load(self, like: Measurement, confirms: bool) -> float | None:
        return method_for(self._problem).seconds_to_measure(like, confirms)

    def _repeated(self, seconds: float) -> float:
        return seconds * min(math.ceil(self._pace.repeat_seconds / seconds), _MOST_REPEATS)

    def _unmeasured(self, quickest: float) -> Seconds:
        """A setting is worth a second boot only if it is as quick as the leader, and perhaps much quicker."""
        return Seconds(quickest / 2, self._repeated(quickest), 1.5 * self._repeated(quickest))


def _as_logged(seconds: dict[int, float], boots: list[Boot]) -> Seconds | None:
    """A time, from what some of these boots logged, by their numbers. The first boot's caches may have been cold."""
    if later := [own for number, own in seconds.items() if number != boots[0].number]:
        return Seconds.about(median(later), 1.15)
    return Seconds(0.3, 0.8, 1.1) * seconds[boots[0].number] if seconds else None


def _attention_build(quantized: bool) -> tuple[str, str]:
    """A quantized cache has kernels of its own."""
    return knobs.ATTENTION, "flashinfer" + " for a quantized cache" * quantized


def _variables(settings: Settings) -> Settings:
    """vLLM is imported again whenever these change."""
    return {name: value for name, value in settings.items() if name.startswith("env.")}
