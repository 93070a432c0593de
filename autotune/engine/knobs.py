"""The table of knobs: all that the tuner knows about each flag that it searches or computes with.

Any other flag or variable can be tuned too, and gets the defaults of `KnobSpec`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from autotune import priors
from autotune.engine import gpu_time, kernels
from autotune.engine.dry_run import DryRun
from autotune.engine.install import Install
from autotune.engine.shape import Shape
from autotune.hardware.checkpoint import Checkpoint
from autotune.hardware.gpus import Gpu
from autotune.units import parse_count

Settings = dict[str, Any]
"""Changes to the user's launch, by knob: a long flag name, `flag.key` or `env.NAME`. None removes one."""

SEQS, TOKENS, LENGTH = "max-num-seqs", "max-num-batched-tokens", "max-model-len"
EAGER, GRAPH_SIZE, GRAPH_MODE = ("enforce-eager", "max-cudagraph-capture-size", "compilation-config.cudagraph_mode")
SHARE, KV_BYTES, KV_DTYPE = "gpu-memory-utilization", "kv-cache-memory-bytes", "kv-cache-dtype"
TENSOR_PARALLEL, PIPELINE_PARALLEL = "tensor-parallel-size", "pipeline-parallel-size"
DATA_PARALLEL, SPECULATION = "data-parallel-size", "speculative-config"
LINEAR, MOE, ATTENTION = "linear-backend", "moe-backend", "attention-backend"
COMPILE_MODE, TEXT_ONLY = "compilation-config.mode", "language-model-only"
GDN_PREFILL, SSM_DTYPE, PREFIX_CACHING = "gdn-prefill-backend", "mamba-ssm-cache-dtype", "enable-prefix-caching"
LINEAR_PER_FORMAT = "kernel-config.linear_backend_per_quant"
_PREFILL_GRAPHS = "compilation-config.max_prefill_cudagraph_capture_tokens"
DECODE_GRAPHS = "compilation-config.max_decode_cudagraph_capture_requests"
AUTO = "auto"
REPLICAS, EXPERT_PARALLEL = "replicas", "enable-expert-parallel"
"""The first is no flag of vLLM's: it counts servers, each on GPUs of its own."""
LOWER_LIMITS = ACTIVE_SEQS, SCHEDULED_TOKENS = "max-num-active-seqs", "max-num-scheduled-tokens"
"""The flags by which a launch may hold the scheduler below its two batch limits."""
ASYNC, OFFLOADING = "async-scheduling", "kv-offloading-size"
SET_BY_THE_SEARCH = (LENGTH, GRAPH_SIZE, REPLICAS, ASYNC, *LOWER_LIMITS)
"""The knobs that a trial may set although they are not in its space."""
UNCOMPILED: Settings = {EAGER: False, GRAPH_MODE: "FULL_DECODE_ONLY", COMPILE_MODE: 0}
"""The settings that give CUDA graphs for decoding, without torch.compile."""


class Setup(Protocol):
    """What the table may ask about the user's launch and machine. A `Deployment` answers."""

    @property
    def install(self) -> Install: ...
    @property
    def checkpoint(self) -> Checkpoint: ...
    @property
    def gpus(self) -> tuple[Gpu, ...]: ...
    @property
    def widest(self) -> int: ...
    @property
    def sm(self) -> int: ...
    @property
    def computes_natively(self) -> bool: ...
    @property
    def dry_run(self) -> DryRun: ...
    def given(self, knob: str) -> Any: ...
    def shape(self, settings: Settings) -> Shape: ...
    def has_room_for(self, settings: Settings) -> bool: ...


@dataclass(frozen=True, slots=True)
class Conditions:
    """The conditions under which a value's speed is guessed."""

    deployment: Setup
    batch: float
    """The requests that run at once."""
    tensor_parallel: int
    gpus_charged: int
    """The number by which the objective divides the speed."""


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """What the study's score is measured on. Some knobs matter only for some traffic."""

    in_flight: int = 1
    longest_prompt: int = 0
    """The longest prompt of the workload, or zero where the score does not come from serving one."""
    shows_reuse: bool = False
    """Whether the workload's prompts share as much as the user's real ones do."""
    has_latency_limits: bool = False
    has_drafter: bool = False
    """Whether the user has brought a drafter, in the launch or by `--draft`."""


SpeedGuess = Callable[[str, Conditions], float]
"""A function from a value, as text, to the logarithm of its speed against the default's."""


@dataclass(frozen=True, kw_only=True)
class KnobSpec:
    """One entry of the table. A function that says why not gives an empty text where there is no objection."""

    default: Any = None
    """vLLM's own value, where that is a constant."""
    check: Callable[[Any], Any] = lambda value: value
    """A function that gives a typed value as the tuner computes with it, or raises ValueError with the fix."""
    spell: Callable[[Any, Setup], Settings] | None = None
    """A function from a value to the flags and variables that mean it, where that is not just the flag."""
    omits_default: bool = False
    """Whether the default is spelled by leaving the flag out."""
    other_spellings: tuple[str, ...] = ()
    """Other flags that set it. vLLM refuses two of them together."""

    why_not: Callable[[Setup], str] = lambda _: ""
    why_not_by_default: Callable[[Setup], str] = lambda _: ""
    """The reason to keep the knob out of a built-in space on this machine. A user may still ask for it."""
    why_not_for: Callable[[Traffic], str] = lambda _: ""
    """The reason to keep the knob out of a built-in space for this traffic."""
    why_not_value: Callable[[Any, Setup], str] = lambda *_: ""
    is_lossy: Callable[[Any, Setup], bool] = lambda *_: False
    """Whether a value gives up precision that the launch has."""

    live: bool = False
    """Whether a running server takes a lower value, so that trying it needs no boot."""
    may_fail: bool = True
    """Whether a value that has never served may crash or answer wrongly, for a reason other than memory."""

    is_size: bool = False
    """Whether it chooses an amount, and not which code runs. It then acts on speed and memory through `Shape` alone."""
    in_shape: bool = False
    """Whether `Shape` holds all that it does to memory."""
    memory: Callable[[str], float] = lambda _: 0
    """The bytes that a value, as text, takes on each GPU beyond the default."""
    speed: tuple[SpeedGuess, ...] = ()
    """The guesses at what a value does to speed. Knobs with the same function share what is learned about it."""
    spread: float = priors.KNOB_SPREAD
    """How far a value may move the speed beyond those guesses."""
    helps_host: bool = False
    """Whether it saves only the host's time, and so brings little where the GPU is the limit."""
    only_host: bool = False
    """Whether a built-in space tries it only once a profile has shown the GPU waiting for the host."""
    family: str = ""
    """The family of kernels that it chooses, if any. The survey can then time its values on a slice."""


def spec_of(name: str) -> KnobSpec:
    return KNOBS.get(name) or (_LINEAR_OF_ONE_FORMAT if name.startswith(LINEAR_PER_FORMAT) else _ANY_OTHER)


def _whole(value: Any) -> Any:
    if type(value) is not int or value < 1:
        raise ValueError("give a whole number of at least 1")
    return value


def _count(value: Any) -> Any:
    try:
        return _whole(parse_count(value))
    except ValueError:
        raise ValueError("give a count of at least 1, written as 32768, 32K (32,768) or 32k (32,000)") from None


def _share(value: Any) -> Any:
    if type(value) not in (int, float) or not 0 < value <= 1:
        raise ValueError("give a share above 0 and at most 1, such as 0.9")
    return value


def _on_cpu(reason: str = "there is no GPU") -> Callable[[Setup], str]:
    return lambda deployment: "" if deployment.gpus else reason


def _size(**details: Any) -> KnobSpec:
    return replace(KnobSpec(check=_count, is_size=True, in_shape=True, may_fail=False), **details)


def _of_host(**details: Any) -> KnobSpec:
    shared = KnobSpec(why_not_by_default=_on_cpu(), why_not_for=_why_not_busy_host, helps_host=True, only_host=True)
    return replace(shared, **details)


def _kernel(name: str, **details: Any) -> KnobSpec:
    shared = KnobSpec(
        default=AUTO,
        omits_default=True,
        why_not_by_default=_on_cpu(),
        is_lossy=lambda kernel, deployment: kernel != deployment.given(name) and _rounds_scales(kernel, deployment),
        speed=(_weight_only_speed, _chosen_kernel_speed),
    )
    return replace(shared, **details)


def _rounds_scales(kernel: Any, deployment: Setup) -> bool:
    """Whether a kernel costs this model accuracy. vLLM avoids DeepGEMM for Qwen3.5 on Blackwell for that reason."""
    return kernel == "deep_gemm" and deployment.sm >= 100 and deployment.checkpoint.architecture.startswith("Qwen3_5")


def _weight_only_speed(kernel: str, on: Conditions) -> float:
    loses = priors.WEIGHT_ONLY_FALL * min(on.batch / priors.WEIGHT_ONLY_BATCH, 1)
    differs = kernel in kernels.WEIGHT_ONLY and on.deployment.computes_natively
    return -differs * loses


def _chosen_kernel_speed(kernel: str, _: Conditions) -> float:
    return priors.CHOSEN_KERNEL * (kernel != AUTO)


def _spell_linear(kernel: Any, deployment: Setup) -> Settings:
    flag, form = deployment.install.flags.get(LINEAR), deployment.checkpoint.format
    if flag is None and form.startswith("nvfp4") and kernel in (None, AUTO, *kernels.NVFP4_BY_VARIABLE):
        return {"env.VLLM_NVFP4_GEMM_BACKEND": None if kernel in (None, AUTO) else kernel.replace("_", "-")}
    # Until the release that brought b12x, Marlin refuses FP8 on a GPU that has it natively.
    forced = kernel == "marlin" and form.startswith("fp8") and flag and "b12x" not in flag.choices
    return {LINEAR: kernel} | ({"env.VLLM_TEST_FORCE_FP8_MARLIN": "1"} if forced else {})


def _why_not_linear_by_default(deployment: Setup) -> str:
    unlikely = deployment.checkpoint.format == "none" and not deployment.dry_run.kernels
    return _on_cpu()(deployment) or "the weights are not quantized" * unlikely


def _why_not_moe(deployment: Setup) -> str:
    return "the model has no experts" * bool(deployment.checkpoint.layers and not deployment.checkpoint.moe)


def _why_not_kv_dtype(dtype: Any, deployment: Setup) -> str:
    has_it = dtype == "fp8" and deployment.checkpoint.quantized_kv and not deployment.given(KV_DTYPE)
    return "the checkpoint already asks for it" * has_it


def _packed_cache_speed(dtype: str, _: Conditions) -> float:
    return priors.PACKED_CACHE * (kernels.is_quantized_kv(dtype) and not dtype.startswith("fp8"))


def _coarsens_kv(dtype: Any, deployment: Setup) -> bool:
    before, after = deployment.shape({}).kv_dtype, deployment.shape({KV_DTYPE: dtype}).kv_dtype
    if not kernels.is_quantized_kv(after) or after.removesuffix("_e4m3") == before.removesuffix("_e4m3"):
        return False
    return not kernels.is_quantized_kv(before) or kernels.kv_dtype_bytes(after) <= kernels.kv_dtype_bytes(before)


def _quantizes(method: Any, deployment: Setup) -> bool:
    return method not in (None, deployment.given("quantization")) and deployment.checkpoint.format == "none"


def _spell_graph_size(size: Any, deployment: Setup) -> Settings:
    """Newer releases cap the graphs of prompts and of decoding apart, and deprecate the flag for both."""
    if deployment.install.has_key(DECODE_GRAPHS):
        return {GRAPH_SIZE: None, _PREFILL_GRAPHS: size, DECODE_GRAPHS: size}
    return {GRAPH_SIZE if GRAPH_SIZE in deployment.install.flags else _PREFILL_GRAPHS: size}


def _why_not_length(length: Any, deployment: Setup) -> str:
    longest = deployment.checkpoint.max_length
    return f"above the model's maximum of {longest}" * (isinstance(length, int) and length > longest > 0)


def _why_not_share(share: Any, deployment: Setup) -> str:
    free = min((gpu.free_bytes / gpu.total_bytes for gpu in deployment.gpus), default=1)
    if kept := next(
        (g.kept_for_host for g in deployment.gpus if share * g.total_bytes > g.free_bytes - g.kept_for_host), 0
    ):
        return f"the GPU shares the host's memory, of which {kept / 2**30:.0f} GiB must stay free"
    return f"only {free:.0%} of the GPU's memory is free" if share > free else ""


def _why_not_degree(degree: Any, deployment: Setup) -> str:
    heads, kv_heads = deployment.checkpoint.heads, deployment.checkpoint.kv_heads
    if not deployment.has_room_for({TENSOR_PARALLEL: degree, PIPELINE_PARALLEL: 1}):
        return "needs more GPUs than the study has"
    uneven = heads % degree or (kv_heads % degree and degree % kv_heads)
    return f"does not divide the model's {heads} heads and {kv_heads} KV heads" if uneven else ""


def _tensor_parallel_speed(_: str, on: Conditions) -> float:
    return priors.TENSOR_PARALLEL_SCALING * math.log(on.tensor_parallel) - math.log(on.gpus_charged)


def _why_not_count(setting: Settings, deployment: Setup) -> str:
    fits = deployment.has_room_for({TENSOR_PARALLEL: 1, PIPELINE_PARALLEL: 1} | setting)
    return "" if fits else "needs more GPUs than the study has"


def _on_one_gpu(deployment: Setup) -> str:
    return _on_cpu()(deployment) or "it needs several GPUs" * (deployment.widest < 2)


def _why_not_hybrid(deployment: Setup) -> str:
    return _on_cpu()(deployment) or "the model is no hybrid" * (deployment.checkpoint.attention != "hybrid")


def _why_not_prefix_caching(deployment: Setup) -> str:
    is_off = deployment.given(PREFIX_CACHING) is False
    return "" if is_off or deployment.checkpoint.attention == "hybrid" else "it is on, and costs this model nothing"


def _without_reuse(traffic: Traffic) -> str:
    return "the workload does not show what your prompts share" * (not traffic.shows_reuse)


def _why_not_offloading(deployment: Setup) -> str:
    return _on_cpu()(deployment) or "the GPU shares the host's memory" * any(gpu.unified for gpu in deployment.gpus)


def _why_not_gdn_by_default(deployment: Setup) -> str:
    if not deployment.checkpoint.gated_delta_net:
        return "the model has no Gated DeltaNet layers"
    return "only Triton runs these layers on this device" * (deployment.sm < 90)


def _why_not_busy_host(traffic: Traffic) -> str:
    few = traffic.in_flight < priors.BUSY_HOST_REQUESTS
    return f"the API server is seldom the limit below {priors.BUSY_HOST_REQUESTS:.0f} requests at once" * few


def _why_not_long_prefill(traffic: Traffic) -> str:
    competes = traffic.has_latency_limits and traffic.in_flight > 1 and traffic.longest_prompt > priors.LONG_PROMPT
    return "it helps only to keep a latency limit, where long prompts hold up other requests" * (not competes)


def _why_not_draft(config: Any, deployment: Setup) -> str:
    lacking = isinstance(config, dict) and config.get("method") == "mtp" and not deployment.checkpoint.mtp
    return "the checkpoint has no prediction layers" * lacking


def _why_not_speculation(traffic: Traffic) -> str:
    if traffic.has_drafter:
        return ""
    if not traffic.longest_prompt:
        return "the score does not depend on speed"
    busy = traffic.in_flight > priors.SPECULATION_BATCH
    return f"above {priors.SPECULATION_BATCH:.0f} requests at once the GPU has little time to spare for drafts" * busy


def _why_not_speculation_by_default(deployment: Setup) -> str:
    in_vain = deployment.given("load-format") == "dummy" and not deployment.given(SPECULATION)
    return "random weights accept no drafts" * in_vain


_ANY_OTHER, _LINEAR_OF_ONE_FORMAT = KnobSpec(), KnobSpec(family=gpu_time.LINEAR)
KNOBS: dict[str, KnobSpec] = {
    SEQS: _size(live=True),
    TOKENS: _size(live=True),
    ACTIVE_SEQS: _size(),
    SCHEDULED_TOKENS: _size(),
    LENGTH: _size(check=lambda value: value if value in (AUTO, -1) else _count(value), why_not_value=_why_not_length),
    KV_BYTES: _size(),
    SHARE: _size(
        check=_share,
        why_not=lambda deployment: f"--{KV_BYTES} fixes the size of the cache" * bool(deployment.given(KV_BYTES)),
        why_not_by_default=_on_cpu(),
        why_not_value=_why_not_share,
    ),
    GRAPH_SIZE: _size(
        spell=_spell_graph_size,
        other_spellings=(
            "cudagraph-capture-sizes",
            "compilation-config.cudagraph_capture_sizes",
            "compilation-config.max_cudagraph_capture_size",
            "compilation-config.prefill_cudagraph_capture_token_sizes",
            "compilation-config.decode_cudagraph_capture_request_sizes",
            _PREFILL_GRAPHS,
        ),
        why_not_by_default=_on_cpu(),
    ),
    EAGER: KnobSpec(
        default=False,
        omits_default=True,
        why_not_by_default=_on_cpu("a CPU has no CUDA graphs, and compiling takes minutes; add it with --tune"),
        may_fail=False,
        in_shape=True,
        spread=priors.EAGER_SPREAD,
    ),
    GRAPH_MODE: KnobSpec(
        default="FULL_AND_PIECEWISE",
        why_not_by_default=_on_cpu(),
        in_shape=True,
        speed=(lambda mode, _: priors.PIECEWISE_GRAPHS * (mode == "PIECEWISE"),),
        spread=priors.MINOR_KNOB_SPREAD,
        helps_host=True,
    ),
    COMPILE_MODE: KnobSpec(in_shape=True),
    KV_DTYPE: KnobSpec(
        default=AUTO,
        omits_default=True,
        why_not_by_default=_on_cpu("on a CPU, fp8 needs AVX-512; add it with --tune"),
        why_not_value=_why_not_kv_dtype,
        is_lossy=_coarsens_kv,
        in_shape=True,
        speed=(_packed_cache_speed,),
        spread=priors.MINOR_KNOB_SPREAD,
        family=gpu_time.ATTENTION,
    ),
    LINEAR: _kernel(
        LINEAR,
        spell=_spell_linear,
        other_spellings=("kernel-config.linear_backend",),
        why_not_by_default=_why_not_linear_by_default,
        family=gpu_time.LINEAR,
    ),
    MOE: _kernel(
        MOE,
        other_spellings=("kernel-config.moe_backend",),
        why_not=_why_not_moe,
        family=gpu_time.EXPERTS,
    ),
    ATTENTION: _kernel(
        ATTENTION,
        other_spellings=("attention-config.backend",),
        why_not_value=lambda backend, on: kernels.why_not_attention(str(backend), on.checkpoint) * bool(on.gpus),
        family=gpu_time.ATTENTION,
    ),
    TENSOR_PARALLEL: KnobSpec(
        default=1,
        check=_whole,
        why_not_by_default=_on_cpu(),
        why_not_value=_why_not_degree,
        in_shape=True,
        speed=(_tensor_parallel_speed,),
    ),
    PIPELINE_PARALLEL: KnobSpec(
        default=1,
        check=_whole,
        why_not_by_default=_on_one_gpu,
        why_not_value=lambda stages, on: _why_not_count({PIPELINE_PARALLEL: stages}, on),
        in_shape=True,
    ),
    DATA_PARALLEL: KnobSpec(
        default=1,
        check=_whole,
        omits_default=True,
        why_not_value=lambda ranks, on: _why_not_count({DATA_PARALLEL: ranks}, on),
        in_shape=True,
    ),
    REPLICAS: KnobSpec(
        default=1,
        check=_whole,
        spell=lambda *_: {},
        why_not_value=lambda count, on: _why_not_count({REPLICAS: count}, on),
        may_fail=False,
        in_shape=True,
        spread=priors.MINOR_KNOB_SPREAD,
    ),
    EXPERT_PARALLEL: KnobSpec(
        default=False,
        omits_default=True,
        why_not=lambda deployment: "the model has no experts" * (not deployment.checkpoint.moe),
        why_not_by_default=_on_one_gpu,
    ),
    "disable-custom-all-reduce": KnobSpec(
        default=False,
        omits_default=True,
        why_not_by_default=_on_one_gpu,
        spread=priors.MINOR_KNOB_SPREAD,
    ),
    GDN_PREFILL: KnobSpec(
        why_not_by_default=_why_not_gdn_by_default,
        why_not_for=lambda traffic: "the score does not depend on reading prompts" * (not traffic.longest_prompt),
        why_not_value=lambda kernel, on: "runs only on SM 10 and 11" * (kernel == "cutedsl" and not 100 <= on.sm < 120),
        spread=priors.MINOR_KNOB_SPREAD,
    ),
    SSM_DTYPE: KnobSpec(
        default=AUTO,
        omits_default=True,
        why_not_by_default=_why_not_hybrid,
        is_lossy=lambda dtype, on: dtype not in (None, AUTO, "float32", on.given(SSM_DTYPE)),
        spread=priors.MINOR_KNOB_SPREAD,
    ),
    ASYNC: KnobSpec(may_fail=False, in_shape=True, spread=priors.MINOR_KNOB_SPREAD),
    PREFIX_CACHING: KnobSpec(
        why_not_by_default=_why_not_prefix_caching,
        why_not_for=_without_reuse,
    ),
    OFFLOADING: KnobSpec(why_not_by_default=_why_not_offloading, why_not_for=_without_reuse),
    "stream-interval": _of_host(default=1, check=_whole, omits_default=True, may_fail=False),
    "api-server-count": _of_host(check=_whole),
    "async-scheduling-depth": _of_host(default=2, check=_whole, omits_default=True, why_not_for=lambda _: ""),
    "env.VLLM_USE_RUST_FRONTEND": _of_host(
        why_not=lambda deployment: "" if deployment.install.is_from(36) else "it is offered from vLLM 0.36 on"
    ),
    "long-prefill-token-threshold": KnobSpec(why_not_for=_why_not_long_prefill, may_fail=False),
    "env.VLLM_WSL2_ENABLE_PIN_MEMORY": KnobSpec(
        why_not_by_default=lambda deployment: "this is not WSL2" * (not any(gpu.wsl for gpu in deployment.gpus)),
        why_not=lambda deployment: "" if deployment.install.is_from(26) else "vLLM reads it from 0.26 on",
    ),
    SPECULATION: KnobSpec(
        other_spellings=("spec-method", "spec-model", "spec-tokens"),
        why_not_value=_why_not_draft,
        why_not_by_default=_why_not_speculation_by_default,
        why_not_for=_why_not_speculation,
        spread=priors.SPECULATION_SPREAD,
    ),
    TEXT_ONLY: KnobSpec(memory=lambda value: -priors.ENCODER_BYTES * (value == "True")),
    "quantization": KnobSpec(is_lossy=_quantizes),
}
