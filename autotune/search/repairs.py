"""For each cause of failure, the nearest launch that may work."""

import math
import re
from collections.abc import Container, Iterator

from autotune.engine import knobs
from autotune.engine.causes import OUT_OF_MEMORY, Cause, Failure
from autotune.engine.facts import Facts
from autotune.engine.kernels import KERNEL_KNOBS, is_kernel
from autotune.engine.knobs import Settings
from autotune.engine.spelling import can_spell
from autotune.search.headroom import highest_share
from autotune.search.history import settings_key
from autotune.search.problem import Problem
from autotune.search.space_file import read_space
from autotune.search.starts import USEFUL_SEQS

_SAFE_SHARE = 0.95


def repair(
    problem: Problem, settings: Settings, failure: Failure, facts: Facts, floor: int, tried: Container[str] = ()
) -> Settings | None:
    """The first remedy that changes something and touches no pin. A kernel is not replaced by one that was `tried`.

    `floor` is the context that must be kept.
    """
    for remedy in _Remedies(problem, settings, facts, floor).for_failure(failure):
        allowed = {
            name: value
            for name, value in remedy.items()
            if problem.space.may_change(name) and not can_spell(name, value, problem.deployment)
        }
        if (repaired := problem.tidy(settings | allowed)) != settings and not (
            failure.kernel_flag and settings_key(repaired) in tried
        ):
            return repaired
    return None


def pins_in_the_way(problem: Problem, failure: Failure, facts: Facts) -> list[str]:
    """The pinned knobs that a remedy for the failure of the user's launch would change."""
    remedies = _Remedies(problem, {}, facts, problem.objective.min_context or 0).for_failure(failure)
    return sorted({name for remedy in remedies for name in problem.tidy(remedy) if not problem.space.may_change(name)})


class _Remedies:
    def __init__(self, problem: Problem, settings: Settings, facts: Facts, floor: int) -> None:
        self._problem, self._settings, self._facts, self._floor = problem, settings, facts, floor
        self._shape = problem.deployment.shape(settings)

    def for_failure(self, failure: Failure) -> Iterator[Settings]:
        shape, facts = self._shape, self._facts
        if failure.traffic and failure.cause not in (*OUT_OF_MEMORY, Cause.HOST_OOM, Cause.TOOLCHAIN):
            yield from self._survive()
        if flag := failure.kernel_flag:
            yield from self._other_kernels(flag)
        match failure.cause:
            case Cause.KV_CACHE_TOO_SMALL:
                yield from self._make_room()
            case Cause.WEIGHTS_OOM:
                if "device not ready" in failure.evidence:
                    yield {"env.PYTORCH_CUDA_ALLOC_CONF": None}
                yield self._more_gpus()
                yield self._text_only()
            case Cause.WARMUP_OOM if facts.weights_fill_the_share:
                yield self._more_gpus()
            case Cause.MULTI_GPU_COMM if "custom_all_reduce" in failure.evidence:
                yield {"disable-custom-all-reduce": True}
            case Cause.UNSUPPORTED_BACKEND if "UVA is not" in failure.evidence:
                yield {"env.VLLM_WSL2_ENABLE_PIN_MEMORY": "1"}
                if not self._problem.deployment.install.is_from(35):
                    yield {"env.VLLM_USE_V2_MODEL_RUNNER": "0"}
            case Cause.TOOLCHAIN if "Assertion error" in failure.evidence:
                yield {"env.VLLM_USE_DEEP_GEMM": "0"}
            case Cause.HOST_OOM if "unified memory" in failure.evidence:
                spare = shape.share - math.floor(100 * highest_share(self._problem)) / 100
                yield self._less_cache(max(spare, 0.1)) | {"env.MAX_JOBS": "2"}
            case Cause.GPU_BUSY if facts.max_gpu_memory_utilization:
                yield {knobs.SHARE: max(round(facts.max_gpu_memory_utilization - 0.01, 2), 0.01)}
            case Cause.GRAPH_CAPTURE_OOM:
                yield self._less_cache(0.02) | {knobs.GRAPH_SIZE: min(shape.decode_graphs, 128) or None}
                yield {knobs.EAGER: True}
            case Cause.WARMUP_OOM | Cause.RUNTIME_OOM:
                yield self._less_cache(0.03) | self._lean(min(shape.tokens // 2, 2048))
            case Cause.INVALID_CONFIG:
                yield from self._make_valid(failure)
            case Cause.MULTI_GPU_COMM if not re.search("/dev/shm|SemLock", failure.evidence):
                yield {"env.NCCL_P2P_DISABLE": "1"}
                yield {"disable-custom-all-reduce": True}
            case Cause.HOST_OOM:
                yield {"env.MAX_JOBS": "4"}
            case Cause.TOOLCHAIN:
                yield {"env.VLLM_USE_FLASHINFER_SAMPLER": "0"} | self._automatic_kernels()
                yield {knobs.ATTENTION: "TRITON_ATTN"}
                yield {knobs.EAGER: True}
            case Cause.UNSUPPORTED_BACKEND | Cause.CUDA_FAULT | Cause.WRONG_OUTPUT | Cause.TIMEOUT | Cause.UNKNOWN:
                yield from ({name: knobs.AUTO} for name in failure.suspects)
                yield {knobs.SPECULATION: None} | self._automatic_kernels()
                yield {knobs.KV_DTYPE: knobs.AUTO}

    def _survive(self) -> Iterator[Settings]:
        """Remedies for a server that died, hung or garbled an answer under some kind of traffic, the cheapest first."""
        if self._problem.deployment.gpus and self._problem.deployment.value(self._settings, knobs.ASYNC) is not False:
            yield {knobs.ASYNC: False}
        yield {knobs.SPECULATION: None} | self._automatic_kernels() if knobs.ATTENTION not in self._settings else {}
        yield {knobs.TOKENS: min(self._shape.tokens, max(1024, self._shape.seqs, self._facts.block_size or 0))}
        yield {knobs.ATTENTION: "TRITON_ATTN"} if self._problem.deployment.gpus else {}
        yield {knobs.SPECULATION: None, knobs.EAGER: True}

    def _other_kernels(self, flag: str) -> Iterator[Settings]:
        """vLLM's own choice, and then the others of the family. Those that run nearly anywhere come first."""
        failed, spec = self._facts.kernels.get(KERNEL_KNOBS[flag], ""), knobs.spec_of(flag)
        listed = (kernel for kernel in read_space("default")[flag].values if not is_kernel(kernel, failed))
        usable = (kernel for kernel in listed if not spec.why_not_value(kernel, self._problem.deployment))
        for kernel in sorted(usable, key=lambda kernel: not re.match("(?i)auto|marlin|triton", kernel)):
            yield {flag: kernel}

    def _make_room(self) -> Iterator[Settings]:
        problem, shape, estimate = self._problem, self._shape, self._facts.estimated_max_model_len
        # `auto` takes up to the model's maximum, and a repair may not raise a context that the launch has set lower.
        may_fit = not shape.length or shape.length >= problem.deployment.checkpoint.max_length > 0
        fitted: Settings = {knobs.LENGTH: knobs.AUTO} if may_fit and self._floor < (shape.length or math.inf) else {}
        if (
            estimate
            and estimate >= max(self._floor, 256)
            and not (fitted and knobs.LENGTH in problem.objective.own_knobs)
        ):
            yield {knobs.LENGTH: max(problem.objective.usable_length(estimate, estimate), self._floor)}
        if (self._facts.kv_available_gib or 1) > 0 and (estimate or math.inf) >= max(self._floor, 256):
            yield fitted
        share = math.floor(min(highest_share(problem), _SAFE_SHARE) * 100) / 100
        more = {knobs.SHARE: share} if problem.deployment.gpus and share > shape.share and not shape.kv_bytes else {}
        yield more | self._lean(min(shape.tokens, 2048)) | self._text_only() | fitted
        yield self._more_gpus()
        yield self._lean(512, seqs=1) | ({} if problem.space.lossless else {knobs.KV_DTYPE: "fp8"})
        yield {knobs.EAGER: True}
        yield ({knobs.LENGTH: shape.length // 4} if shape.length // 4 >= max(self._floor, 256) else {})

    def _make_valid(self, failure: Failure) -> Iterator[Settings]:
        facts, deployment = self._facts, self._problem.deployment
        if least := facts.min_max_num_batched_tokens:
            yield {knobs.TOKENS: 2 ** math.ceil(math.log2(least))}
        if knobs.TEXT_ONLY in failure.suspects:
            yield {knobs.TEXT_ONLY: True}
        if knobs.SEQS in failure.suspects:
            yield {knobs.SEQS: 2 ** int(math.log2(max(facts.max_num_seqs_limit or self._shape.seqs // 4, 1)))}
        if knobs.LENGTH in failure.suspects:
            yield {knobs.LENGTH: self._floor if self._shape.length < self._floor else knobs.AUTO}
        if knobs.TENSOR_PARALLEL in failure.suspects:
            fewer = range(min(self._shape.tensor_parallel - 1, deployment.widest), 0, -1)
            yield {knobs.TENSOR_PARALLEL: next((n for n in fewer if deployment.checkpoint.heads % n == 0), 1)}
        yield {
            name: "float16" if name == "dtype" else None
            for name in failure.suspects
            if name in ("dtype", "quantization")
        }

    def _lean(self, tokens: int, seqs: int = USEFUL_SEQS) -> Settings:
        """Batch limits that take little memory: these tokens, and these sequences or as many as the workload sends."""
        wanted = max(self._problem.workload.in_flight, self._problem.objective.streams, seqs)
        seqs = min(self._shape.seqs, 2 ** math.ceil(math.log2(wanted)))
        tokens = max(tokens, seqs, 256, self._facts.block_size or 0)
        return {knobs.SEQS: seqs, knobs.TOKENS: min(tokens, self._shape.tokens)}

    def _less_cache(self, points: float) -> Settings:
        if self._shape.kv_bytes:
            return {knobs.KV_BYTES: int(self._shape.kv_bytes * 0.75)}
        return {knobs.SHARE: round(min(self._shape.share, 0.98) - points, 3)} if self._shape.share > 0.5 else {}

    def _more_gpus(self) -> Settings:
        deployment, listed = self._problem.deployment, self._problem.space.knobs.get(knobs.TENSOR_PARALLEL)
        room = deployment.widest * self._shape.tensor_parallel // self._shape.gpus
        possible = (degree for degree in range(2, room + 1) if deployment.checkpoint.heads % degree == 0)
        degrees = filter(None, listed.values) if listed else possible
        wider = [degree for degree in degrees if degree > self._shape.tensor_parallel]
        return {knobs.TENSOR_PARALLEL: min(wider)} if wider else {}

    def _text_only(self) -> Settings:
        return {knobs.TEXT_ONLY: True} if knobs.TEXT_ONLY in self._problem.space.knobs else {}

    def _automatic_kernels(self) -> Settings:
        return dict.fromkeys(KERNEL_KNOBS, knobs.AUTO)
