"""What a setting comes to under this workload, and a first guess at its speed.

Settings with one effect are one candidate. The guesses only order the first boots: the model in
`surrogate.py` treats the size of each as unknown, and measurements overrule them.
"""

import math
from dataclasses import dataclass

from autotune.engine import deployment as knobs
from autotune.engine.deployment import Settings, Shape
from autotune.engine.kernels import KERNEL_KNOBS, attention_accepts, is_kernel
from autotune.measure.workload import Workload
from autotune.search.history import Boot, Trial
from autotune.search.memory import block_size
from autotune.search.problem import Problem
from autotune.search.space import value_text

# The batch and the step at which the fixed cost of a step equals the rest, on a GPU and on a CPU.
_HALF_BATCH, _HALF_STEP = (32, 5), (350, 75)
_H100_PACE = 24_000
"""Tokens a second, read and written, where these constants were taken. On a slower card the host is less of a limit."""
_WEIGHT_ONLY = ("marlin", "humming")


@dataclass(frozen=True, slots=True)
class Effect:
    shape: Shape
    choices: tuple[str, ...]
    """The value in effect of each knob in `Effects.choice_knobs`."""
    sizes: tuple[float, float, float, float]
    """Base-2 logarithms of the batch that runs, the batch admitted, the step, and the largest graph used."""
    guesses: tuple[float, ...]
    """Terms of the logarithm of the speed."""
    cache_bound: bool
    key: tuple[object, ...]


class Effects:
    def __init__(self, problem: Problem, workload: Workload, reference: Trial) -> None:
        self._problem, self._deployment = problem, problem.deployment
        self.choice_knobs = [name for name in problem.space.knobs if name not in knobs.SIZES]
        prompt, output = workload.prompt_tokens.mean, workload.output_tokens.mean
        shared = workload.shared_prefix * workload.prompt_tokens.low
        self._workload = workload
        self._request_tokens = prompt - shared + output * 0.75
        self._prompt_share = (prompt - shared) / (prompt - shared + 4 * output)
        self._automatic: dict[tuple[str, str], str] = {}
        self._blocks: dict[str, int] = {}
        self._crowding = 1.0
        """How much more of the cache a request was seen to take than `_cache_per_request` reckons."""
        load = reference.measurements[0]
        pace = (prompt + output) * workload.requests / load.seconds
        self._quickness = min(max(pace / _H100_PACE, 0.1), 1.5)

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
        """From a full cache, how many requests really fit it. True if that changes the picture."""
        full = [load.peak_running for load in trial.measurements if load.peak_cache_use > 0.9 and load.peak_running]
        if not full or not capacity:
            return False
        crowding = capacity / max(full) / self._cache_per_request(self._deployment.shape(trial.settings))
        if news := crowding > self._crowding * 1.2 or crowding < self._crowding / 1.3:
            self._crowding = crowding
        return news

    def of(self, settings: Settings, capacity: float | None) -> Effect:
        shape = self._deployment.shape(settings)
        admitted = min(shape.seqs, self._workload.in_flight, shape.tokens)
        batch = max(min(admitted, (capacity or math.inf) / self._cache_per_request(shape) / self._crowding), 1)
        step = min(shape.tokens, self._workload.largest_step(admitted))
        graphs = min(shape.prefill_graphs, step)
        chosen = {name: self._in_effect(name, settings, shape) for name in self.choice_knobs}
        others = tuple(
            (name, value_text(value))
            for name, value in settings.items()
            if name not in chosen and name not in knobs.SIZES
        )
        choices = tuple(chosen.values())
        decode_graphs = min(shape.decode_graphs, admitted)
        return Effect(
            shape=shape,
            choices=choices,
            sizes=(math.log2(batch), math.log2(admitted), math.log2(step), math.log2(max(graphs, 64))),
            guesses=self._guess(shape, chosen, batch, admitted, step),
            cache_bound=batch < admitted,
            key=(choices, others, admitted, step, graphs, decode_graphs, round(math.log(batch, 1.06))),
        )

    def _cache_per_request(self, shape: Shape) -> float:
        """In a hybrid model each group of recurrent layers takes a block too."""
        checkpoint = self._deployment.checkpoint
        if not self._blocks or not checkpoint.full_layers:
            return self._request_tokens
        return self._request_tokens + block_size(self._blocks, shape) * (
            checkpoint.layers / checkpoint.full_layers - 0.5
        )

    def _in_effect(self, name: str, settings: Settings, shape: Shape) -> str:
        value = value_text(self._deployment.value(settings, name))
        if name == knobs.GRAPH_MODE and not (shape.compiled or shape.decode_graphs):
            return "FULL_AND_PIECEWISE"
        if name in KERNEL_KNOBS and value != knobs.AUTO and is_kernel(value, self._automatic_kernel(name, shape)):
            return knobs.AUTO
        return value

    def _automatic_kernel(self, name: str, shape: Shape) -> str:
        if name != knobs.ATTENTION:
            return self._automatic.get((name, ""), "")
        if known := self._automatic.get((name, shape.kv_dtype)):
            return known
        # vLLM takes the first of its list that accepts the cache type.
        usual = self._automatic.get((name, knobs.AUTO), "")
        sm = self._deployment.gpus[0].sm if self._deployment.gpus else 0
        return usual if attention_accepts(usual.lower(), shape.kv_dtype, sm) else "FLASHINFER"

    def _guess(self, shape: Shape, chosen: dict[str, str], batch: float, admitted: int, step: int) -> tuple[float, ...]:
        on_cpu = not self._deployment.gpus
        kernels = [chosen.get(name, knobs.AUTO) for name in KERNEL_KNOBS]
        # Launching each kernel from Python costs most where a step does least.
        launching = 0.0 if on_cpu or shape.decode_graphs >= batch else 4 / (1 + batch / 32)
        ungraphed = 0.0 if on_cpu or shape.prefill_graphs >= step else min(600 * self._quickness / step, 1.2) ** 1.5
        weight_only = sum(kernel in _WEIGHT_ONLY for kernel in kernels) * self._auto_suits_large_batches()
        speculates = chosen.get(knobs.SPECULATION, "null") != "null"
        return (
            -math.log(1 + _HALF_BATCH[on_cpu] / batch),
            -math.log(1 + _HALF_STEP[on_cpu] * self._quickness**0.5 * self._prompt_share / step),
            -math.log(1 + launching),
            -math.log(1 + ungraphed * self._prompt_share),
            (0.35 - self._problem.objective.per_gpu) * math.log(shape.tensor_parallel),
            -0.02 * (batch < admitted),  # Preemption redoes work.
            weight_only * (0.05 - 0.35 * min(batch / 48, 1)),
            -0.025 * sum(kernel != knobs.AUTO for kernel in kernels),
            -0.08 * (chosen.get(knobs.GRAPH_MODE) == "PIECEWISE"),
            # The last step of a prompt is a short one, and gains from a graph even where full steps have none.
            0.005 * math.log2(min(max(shape.prefill_graphs, 32), step, 2048) / min(step, 2048)),
            -0.15 * bool(shape.decode_graphs and not shape.compiled),  # Small kernels stay unfused.
            speculates * (0.15 if batch <= 8 else -0.05),
        )

    def _auto_suits_large_batches(self) -> bool:
        """Whether vLLM's own choice is made for arithmetic: in the checkpoint's format, or Hopper's Machete."""
        form, sm = self._deployment.checkpoint.format, self._deployment.gpus[0].sm if self._deployment.gpus else 0
        needed = {"fp8": 89, "fp8_block": 89, "nvfp4": 100, "mxfp4": 100}.get(form)
        return sm == 90 if form == "int_weights" else bool(needed and sm >= needed)
