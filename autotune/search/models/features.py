"""The features of a setting: what it comes to under this workload, and the prior guesses at its speed.

Settings with the same features are one candidate. The guesses only order the first boots: the surrogate treats the
size of each as unknown, and measurements overrule them.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from autotune import priors
from autotune.engine import knobs
from autotune.engine.kernels import KERNEL_KNOBS, is_kernel
from autotune.engine.knobs import Settings
from autotune.engine.shape import Shape
from autotune.engine.speculation import SCHEDULE
from autotune.measure.workload import Workload
from autotune.search.history import Boot, History, Trial
from autotune.search.models.drafts import DraftTerms, draft_terms, pooled_acceptance
from autotune.search.models.host_limit import profiles, prompt_share, reading_share, waiting_share
from autotune.search.models.kernel_times import KernelTimes
from autotune.search.models.memory import block_size, recurrent_groups
from autotune.search.problem import Problem
from autotune.search.space import value_text
from autotune.search.survey import findings, kernels_in


class Sizes(NamedTuple):
    """The sizes that the workload reaches under a setting."""

    running: float
    """The number of requests that fit the cache at once."""
    admitted: int
    """The number of requests that the batch limits let in."""
    step: int
    """The tokens of the largest step."""
    prefill_graphs: int
    decode_graphs: int
    draft_depth: int


class _Waiting(NamedTuple):
    """The share of the time that the GPU was seen to wait, with steps of this size outside CUDA graphs."""

    step: int
    prefill_graphs: int
    share: float


class Key(NamedTuple):
    """Settings with equal keys would measure alike."""

    choices: tuple[str, ...]
    outside_the_space: tuple[tuple[str, str], ...]
    sizes: Sizes


@dataclass(frozen=True, slots=True)
class Features:
    shape: Shape
    sizes: Sizes
    choices: tuple[str, ...]
    """The value in effect of each knob in `Encoder.choice_knobs`."""
    guesses: tuple[float, ...]
    """The terms of the prior mean of the logarithm of the speed. The first two are a drafter's."""
    key: Key
    surveyed: float = 0
    """The survey predicts this logarithm of the speed for its kernels."""
    doubts: tuple[float, ...] = ()
    """For each choice, the share of its knob's spread that the survey and the host's limit have left."""
    known_gain: float = 0
    """The part of the log speed that is mere arithmetic: more engines, or more tokens a step."""
    correlation: float = 1
    """How much the point says about this study. It is below 1 for a trial of an earlier one."""
    room: float = 1
    """The share of all conversations that the cache still holds when they are longer than usual. Otherwise it is 1."""
    timed: frozenset[str] = frozenset()
    """The knobs whose values a survey has timed."""

    @property
    def cache_bound(self) -> bool:
        return self.sizes.running < self.sizes.admitted or self.room < 1


class Encoder:
    """The maker of features from settings. It learns from boots what `auto` and the cache really come to."""

    def __init__(self, problem: Problem, workload: Workload, reference: Trial) -> None:
        self._problem, self._deployment = problem, problem.deployment
        self.choice_knobs = [name for name in problem.space.knobs if not knobs.spec_of(name).is_size]
        prompt, output = workload.mean_prompt, workload.mean_output
        shared = workload.shared_tokens
        self._workload = workload
        self._request_tokens = prompt - shared + output * priors.OUTPUT_IN_CACHE
        # Conversations together are often deeper than their mean, by about this standard deviation.
        deeper = (workload.longest - prompt) / math.sqrt(3 * workload.in_flight) * workload.converses
        self._margin = 1 + deeper / self._request_tokens
        self._prompt_share = prompt_share(workload)
        self._automatic: dict[tuple[str, str], str] = {}
        self._blocks: dict[str, int] = {}
        self.accepted = dict(problem.earlier.accepted_drafts)
        self._draft_loads = {drafter: [accepted] for drafter, accepted in self.accepted.items()}
        self._kernels = KernelTimes(self.choice_knobs)
        self._waiting: _Waiting | None = None
        self.working: dict[str, float] = {}
        """For each drafter, the share of the time that the GPU did not wait for the host, under CUDA graphs."""
        self._crowding = 1.0
        """How much more of the cache a request was seen to take than `_cache_per_request` reckons."""
        load = reference.measurements[0]
        pace = ((workload.mean_read if workload.converses else prompt) + output) * (
            load.requests_per_second or workload.requests / load.seconds
        )
        self._quickness = min(max(pace / priors.H100_PACE, 0.1), 1.5)

    def learn(self, boot: Boot) -> bool:
        """Note which kernels `auto` stands for, and a hybrid model's block. True if that was news."""
        before, settings = len(self._automatic) + len(self._blocks), boot.proposal.booted
        if boot.facts.block_size:
            self._blocks.setdefault(self._deployment.shape(settings).kv_dtype, boot.facts.block_size)
        for name, layer in KERNEL_KNOBS.items():
            if self._deployment.value(settings, name) == knobs.AUTO and layer in boot.facts.kernels:
                kv_dtype = self._deployment.shape(settings).kv_dtype if name == knobs.ATTENTION else ""
                self._automatic.setdefault((name, kv_dtype), boot.facts.kernels[layer])
        return len(self._automatic) + len(self._blocks) > before

    def learn_crowding(self, trial: Trial, capacity: int | None) -> bool:
        """Learn from a full cache how many requests really fit it. Returns whether that changes the picture.

        Conversations hardly change during a load, so a cache that holds them all tells as much. There a small error
        matters.
        """
        everyone, step = (self._workload.in_flight, 1.03) if self._workload.converses else (math.inf, 1.25)
        seen = (load for load in trial.measurements if load.peak_running and load.peak_cache_use > 0.5)
        loads = (load for load in seen if load.peak_cache_use > 0.9 or load.peak_running >= everyone)
        if not (fitting := max((load.peak_running / load.peak_cache_use for load in loads), default=0)) or not capacity:
            return False
        crowding = capacity / fitting / self._cache_per_request(self._deployment.shape(trial.settings))
        if news := not 1 / step <= crowding / self._crowding <= step:
            self._crowding = crowding
        return news

    def learn_acceptance(self, trial: Trial) -> bool:
        """Take in the drafts that the trial's loads accepted. True if that changes the picture."""
        drafter = self._deployment.shape(trial.settings).drafter
        loads = self._draft_loads.setdefault(drafter, [])
        loads += (load.accepted_drafts for load in trial.measurements)
        pooled = pooled_acceptance(loads)
        news, self.accepted[drafter] = pooled != self.accepted.get(drafter, ()), pooled
        return news

    def learn_kernels(self, history: History) -> bool:
        """Take in the surveys and the profiles. True if that changes the picture."""
        kernels, deployment = KernelTimes(self.choice_knobs), self._deployment
        working: dict[str, float] = {}
        for profile in profiles(history):
            point = self.of(history.trials[profile.trial].settings, None)
            sizes = point.sizes
            if sizes.decode_graphs >= sizes.running:
                working.setdefault(point.shape.drafter, min(1 - waiting_share(profile) + profile.ungraphed_share, 1))
            kernels.profiles[bool(sizes.decode_graphs)] = profile
            if sizes.decode_graphs and sizes.prefill_graphs < sizes.step:
                self._waiting = _Waiting(sizes.step, sizes.prefill_graphs, waiting_share(profile))
        for found in findings(history, deployment.checkpoint).values():
            if found.gpu_time:
                around = history.boots[found.boot].proposal.settings
                (family,) = kernels_in(found.kernel)
                kernels.add(family, self.chosen(around), 1)
                kernels.add(family, self.chosen(around | found.kernel), found.gpu_time)
                kernels.batch = history.boots[found.boot].proposal.slice_batch
        news = (kernels, working) != (self._kernels, self.working)
        self._kernels, self.working = kernels, working
        return news

    def chosen(self, settings: Settings) -> dict[str, str]:
        """The value in effect of each choice."""
        shape = self._deployment.shape(settings)
        return {name: self._in_effect(name, settings, shape) for name in self.choice_knobs}

    def of(self, settings: Settings, capacity: float | None) -> Features:
        shape = self._deployment.shape(settings)
        offered = self._problem.offered(self._workload, shape)
        admitted = min(shape.admitted, offered, shape.scheduled)
        fitting = (capacity or math.inf) / self._cache_per_request(shape) / self._crowding
        batch = max(min(admitted, fitting), 1)
        step = min(shape.scheduled, self._workload.largest_step(admitted))
        graphs = min(shape.prefill_graphs, step), min(shape.decode_batch, admitted)
        sizes = Sizes(batch, admitted, step, *graphs, shape.draft_depth)
        chosen = self.chosen(settings)
        outside = (name for name in settings if name not in chosen and not knobs.spec_of(name).is_size)
        useful = sizes.prefill_graphs >= min(priors.LEAST_USEFUL_GRAPH, step)
        key = Key(
            choices=tuple(chosen.values()),
            outside_the_space=tuple((name, value_text(settings[name])) for name in outside),
            sizes=sizes._replace(running=round(math.log(batch, 1.06)), prefill_graphs=sizes.prefill_graphs * useful),
        )
        known = self._kernels.of(chosen, batch, graphed=bool(shape.decode_graphs))
        guessed = {name: value for name, value in chosen.items() if name not in known.knobs}
        guesses = self.guesses(shape, sizes, guessed, known.host_bound, min(fitting / offered, 1))
        objective = self._problem.objective
        # A capacity is the whole machine's. Other scores are those of one replica.
        engines = shape.engines if objective.chooses_load else shape.engines // shape.replicas
        arithmetic = math.log(engines) * objective.compares_layouts + self._draft_terms(shape, sizes).measured_tokens
        room = min(fitting / offered / self._margin, 1) if self._workload.converses else 1
        return Features(
            shape, sizes, key.choices, guesses, key, known.gain, known.doubts, arithmetic, room=room, timed=known.knobs
        )

    def guesses(
        self, shape: Shape, sizes: Sizes, chosen: dict[str, str], host_bound: bool, kept: float
    ) -> tuple[float, ...]:
        """`kept` is the share of all users' text that the cache holds, whether or not their requests are admitted."""
        charged = self._problem.objective.gpus_charged(shape.gpus)
        conditions = knobs.Conditions(self._deployment, sizes.running, shape.tensor_parallel, charged)
        of_knobs: dict[knobs.SpeedGuess, float] = {}
        for name, spec in knobs.KNOBS.items():
            for guess in spec.speed:
                value = chosen[name] if name in chosen else value_text(spec.default)
                most = 0 if host_bound and spec.family else math.inf
                of_knobs[guess] = of_knobs.get(guess, 0) + min(guess(value, conditions), most)
        _, *of_drafts = self._draft_terms(shape, sizes)
        return *of_drafts, *self._guesses_of_sizes(shape, sizes), *of_knobs.values(), self._rereading(kept, chosen)

    def _rereading(self, kept: float, chosen: dict[str, str]) -> float:
        """What it costs that conversations must be read again, where the cache does not keep them between turns."""
        workload = self._workload
        if not workload.converses:
            return 0
        caches = chosen.get(knobs.PREFIX_CACHING, self._deployment.given(knobs.PREFIX_CACHING)) not in (False, "false")
        offloads = chosen.get(knobs.OFFLOADING, self._deployment.given(knobs.OFFLOADING)) not in (
            None,
            value_text(None),
        )
        # The cache drops the conversation that has waited longest, which is due next. So a small lack costs much.
        lost = 1 if not caches else 0 if offloads else math.sqrt(1 - kept)
        again = lost * (workload.mean_prompt / workload.mean_read - 1)
        return -math.log1p(again * reading_share(workload, workload.in_flight))

    def _draft_terms(self, shape: Shape, sizes: Sizes) -> DraftTerms:
        if not shape.drafter:
            return DraftTerms()
        accepted = self.accepted.get(shape.drafter, ())
        host_factor = self.working.get("", 1) / self.working.get(shape.drafter, 1)
        terms = draft_terms(shape.drafter, shape.draft_depth, accepted, sizes.running, priors.HALF_BATCH, host_factor)
        # Drafts do nothing for reading a prompt.
        decoding = 1 - reading_share(self._workload, sizes.running)
        return DraftTerms(*(term * decoding for term in terms))

    def _cache_per_request(self, shape: Shape) -> float:
        """The cache's tokens that a request takes. A hybrid's recurrent layers take blocks too, more with drafts."""
        checkpoint = self._deployment.checkpoint
        if not self._blocks or not checkpoint.full_layers:
            return self._request_tokens
        blocks = recurrent_groups(checkpoint) * (1 + shape.draft_depth) + 0.5
        return self._request_tokens + block_size(self._blocks, shape) * blocks

    def _in_effect(self, name: str, settings: Settings, shape: Shape) -> str:
        if name == knobs.SPECULATION:
            return shape.drafter + str(self._deployment.drafting(settings).get(SCHEDULE, ""))
        value = value_text(self._deployment.value(settings, name))
        if name == knobs.PREFIX_CACHING and value == value_text(None):
            return value_text(self._deployment.dry_run.caches_prefixes)
        if name == knobs.GRAPH_MODE and not (shape.compiled or shape.decode_graphs):
            return "FULL_AND_PIECEWISE"
        return knobs.AUTO if name in KERNEL_KNOBS and self._is_automatic(name, value, settings, shape) else value

    def _is_automatic(self, name: str, value: str, settings: Settings, shape: Shape) -> bool:
        """Whether vLLM would choose this kernel by itself, as a boot or else the dry run has shown."""
        if value == knobs.AUTO or is_kernel(
            value, self._automatic.get((name, shape.kv_dtype * (name == knobs.ATTENTION)), "")
        ):
            return True
        chosen = self._deployment.kernels(name, settings)
        return bool(chosen) and chosen == self._deployment.kernels(name, settings | {name: knobs.AUTO})

    def _guesses_of_sizes(self, shape: Shape, sizes: Sizes) -> tuple[float, ...]:
        on_gpu, batch, step = bool(self._deployment.gpus), sizes.running, sizes.step
        half_batch = priors.HALF_BATCH
        half_step = priors.HALF_STEP * self._quickness**0.5
        eager_decode = priors.EAGER_DECODE_COST / (1 + batch / half_batch)
        eager_prefill = min(priors.EAGER_PREFILL_STEP * self._quickness / step, 1)
        eager_prefill = eager_prefill**priors.EAGER_PREFILL_POWER * self._prompt_share
        doublings = _graph_doublings(shape.prefill_graphs, step)
        if (seen := self._waiting) and step >= seen.step and shape.decode_graphs:
            eager_prefill = min(eager_prefill, seen.share)
            doublings = min(doublings, _graph_doublings(seen.prefill_graphs, step) + seen.share)
        return (
            -math.log1p(half_batch / batch),
            -math.log1p(half_step * self._prompt_share / step),
            -math.log1p(eager_decode) * (on_gpu and shape.decode_batch < batch),
            -math.log1p(eager_prefill) * (on_gpu and shape.prefill_graphs < step),
            priors.PREEMPTION * (batch < sizes.admitted),
            doublings,
            priors.UNCOMPILED * bool(shape.decode_graphs and not shape.compiled),
        )


def _graph_doublings(prefill_graphs: int, step: int) -> float:
    return priors.GRAPH_DOUBLING * math.log2(min(max(prefill_graphs, 32), step, 2048) / min(step, 2048))
