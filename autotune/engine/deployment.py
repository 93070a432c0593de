"""A launch on a machine, and what any settings on top of it would mean there."""

import functools
import json
from typing import Any

from pydantic import Field

from autotune.engine import knobs, speculation
from autotune.engine.inherited import Inherited
from autotune.engine.install import Install
from autotune.engine.kernels import attention_accepts
from autotune.engine.knobs import Settings
from autotune.engine.shape import Shape
from autotune.hardware.checkpoint import Checkpoint
from autotune.hardware.gpus import Gpu
from autotune.launch.flags import get_nested
from autotune.launch.launch import Launch
from autotune.record import Record
from autotune.units import GIB, parse_count

_MOST_SHAPES = 8192
_EXTENSIBLE_MARGIN = GIB
_NEVER_COMPILED = ("Qwen3_5", "DeepseekV32", "DeepseekV4", "Glm5Next", "GlmMoeDsa", "KimiK3", "KimiLinear", "MiniMaxM3")
"""vLLM 0.35 captures these architectures' CUDA graphs without torch.compile."""


class Deployment(Record):
    launch: Launch
    install: Install
    gpus: tuple[Gpu, ...]
    """The GPUs, which are all of one model. Empty on the CPU."""
    widest: int
    """The most GPUs that one trial can have."""
    checkpoint: Checkpoint
    drafts: dict[str, Checkpoint] = Field(default_factory=dict)
    """The models of `--draft`, by name."""
    inherited: Inherited | None = None
    """What `launch` took from the shell. None where that has not been recorded."""
    other_cards: bool = False
    """The host has GPUs that the study does not use."""
    default_seqs: int | None = None
    default_tokens: int | None = None
    """The default batch limits that the first server reported, where they differ from those expected of this card."""
    flashinfer_built: bool = False
    """The background build of FlashInfer's attention has ended well."""

    @property
    def sm(self) -> int:
        """The GPUs' compute capability, as in 90; zero on the CPU."""
        return self.gpus[0].sm if self.gpus else 0

    @property
    def device(self) -> str:
        return self.gpus[0].name if self.gpus else "the CPU"

    def has_weights_of(self, other: "Deployment") -> bool:
        """Whether both serve the same checkpoint: by samples of the weights, or else by where they come from."""

        def origin(launch: Launch) -> tuple[str, Any]:
            on_host = launch.container and launch.model.startswith("/") and launch.container.host_path(launch.model)
            return on_host or launch.model, launch.args.get("revision")

        sampled = self.checkpoint.weights and other.checkpoint.weights
        return bool(sampled or origin(self.launch) == origin(other.launch)) and self.checkpoint.is_same_as(
            other.checkpoint
        )

    @property
    def random_weights(self) -> bool:
        return bool(self.given("load-format") == "dummy")

    def given(self, knob: str) -> Any:
        """The launch's own value, or None."""
        if knob.startswith("env."):
            return self.launch.env.get(knob[4:])
        if (value := get_nested(self.launch.args, knob)) is not None:
            return value
        others = (get_nested(self.launch.args, name) for name in knobs.spec_of(knob).other_spellings)
        value = next(filter(None, others), None)
        return max(value) if isinstance(value, list) else value

    def value(self, settings: Settings, knob: str) -> Any:
        """The value in force: the setting, else the launch's, else the default where it is a constant."""
        if knob not in settings and knob not in self._given:
            self._given[knob] = self.given(knob)
        value = settings[knob] if knob in settings else self._given[knob]
        return knobs.spec_of(knob).default if value is None else value

    def shape(self, settings: Settings) -> Shape:
        """The sizes that the settings come to. They are cached, since a proposal asks for the same ones many times."""
        if (shape := self._shapes.get(key := repr(settings))) is None:
            if len(self._shapes) > _MOST_SHAPES:
                self._shapes.clear()
            shape = self._shapes[key] = self._shape(settings)
        return shape

    def _shape(self, settings: Settings) -> Shape:
        value = functools.partial(self.value, settings)
        length = value(knobs.LENGTH) or self.checkpoint.max_length
        seqs, tokens = self._batch_limits(value(knobs.SEQS), value(knobs.TOKENS))
        optimized = not value(knobs.EAGER) and value("optimization-level") != 0
        compiled = optimized and value(knobs.COMPILE_MODE) not in (0, "NONE", "none")
        graphs = min(_count(value(knobs.GRAPH_SIZE)) or self.default_graph_size(settings, seqs), tokens)
        mode = str(value(knobs.GRAPH_MODE)).upper()
        if not (optimized and self.gpus) or ("PIECEWISE" in mode and not compiled):
            mode = "NONE"
        shards = value(knobs.TENSOR_PARALLEL) * value(knobs.PIPELINE_PARALLEL)
        drafting = self.drafting(settings)
        drafter = speculation.drafter_of(drafting)
        # A drafter has the same weights and kernels at every depth.
        texts = {name: drafter if name == knobs.SPECULATION else str(chosen) for name, chosen in settings.items()}
        return Shape(
            seqs=seqs,
            tokens=tokens,
            length=0 if length in (knobs.AUTO, -1) else _count(length),
            compiled=compiled and not self._graphs_without_compiling,
            decode_graphs=0 if mode == "NONE" else graphs,
            prefill_graphs=0 if mode in ("NONE", "FULL_DECODE_ONLY") else graphs,
            share=min(value(knobs.SHARE) or self._default_share, self._most_share),
            kv_bytes=_count(value(knobs.KV_BYTES)),
            kv_dtype="fp8"
            if value(knobs.KV_DTYPE) == knobs.AUTO and self.checkpoint.quantized_kv
            else value(knobs.KV_DTYPE),
            tensor_parallel=value(knobs.TENSOR_PARALLEL),
            model_shards=shards,
            gpus=shards * value(knobs.DATA_PARALLEL),
            replicas=value(knobs.REPLICAS),
            drafter=drafter,
            draft_depth=speculation.depth_of(drafting),
            drafter_bytes=speculation.drafter_bytes(drafting, self.checkpoint, self.drafts),
            drafter_cache=speculation.drafter_cache(drafting, self.checkpoint, self.drafts),
            others=frozenset((name, text) for name, text in texts.items() if not knobs.spec_of(name).in_shape),
        )

    def has_room_for(self, settings: Settings) -> bool:
        """Whether a trial can have the GPUs that these settings need. On the CPU, vLLM's ranks are mere processes."""
        return not self.gpus or self.shape(settings).all_gpus <= self.widest

    def attention_accepts_cache(self, settings: Settings) -> bool:
        backend = str(self.value(settings, knobs.ATTENTION)).lower()
        return attention_accepts(backend, self.shape(settings).kv_dtype, self.sm)

    def corrected(self, booted: Settings, seqs: int | None, tokens: int | None) -> "Deployment":
        """The deployment with the batch limits that a server chose for itself under these settings."""
        shape, reported = self.shape(booted), {}
        # vLLM cuts each default to what the other limits allow, and such a figure is no default.
        if tokens not in (None, shape.tokens, (seqs or shape.seqs) * shape.length) and not self.value(
            booted, knobs.TOKENS
        ):
            reported["default_tokens"] = tokens
        if seqs not in (None, shape.seqs, tokens) and not self.value(booted, knobs.SEQS):
            reported["default_seqs"] = seqs
        return self.but(**reported) if reported else self

    def default_graph_size(self, settings: Settings, seqs: int) -> int:
        return min(2 * seqs * (1 + speculation.depth_of(self.drafting(settings))), 512)

    def drafting(self, settings: Settings) -> speculation.Config:
        return speculation.as_config(self.value(settings, knobs.SPECULATION), self.launch)

    def compile_key(self, settings: Settings) -> str:
        """The key is equal for boots that share vLLM's compile cache, and empty for one that compiles nothing."""
        shape = self.shape(settings)
        if not shape.compiled:
            return ""
        seqs = shape.seqs if self.install.is_from(35) else 0
        # The sizes count as vLLM resolves them.
        rest = {name: v for name, v in settings.items() if (spec := knobs.spec_of(name)).compiles and not spec.is_size}
        length = shape.length or self.checkpoint.max_length
        return json.dumps([rest, seqs, shape.tokens, length, shape.decode_graphs], sort_keys=True)

    @functools.cached_property
    def _shapes(self) -> dict[str, Shape]:
        return {}

    @functools.cached_property
    def _given(self) -> Settings:
        return {}

    @functools.cached_property
    def _default_share(self) -> float:
        return 1.0 if self.extensible_cache else 0.92 if knobs.LINEAR in self.install.flags else 0.9

    @functools.cached_property
    def _most_share(self) -> float:
        """The highest share that makes a difference. An extensible cache stops short of the free memory."""
        gpus = self.gpus if self.extensible_cache else ()
        return min((round((gpu.free_bytes - _EXTENSIBLE_MARGIN) / gpu.total_bytes, 3) for gpu in gpus), default=1)

    @functools.cached_property
    def extensible_cache(self) -> bool:
        flag = "enable-extensible-kv-cache"
        return flag in self.install.flags and self.given(flag) is not False

    @functools.cached_property
    def _graphs_without_compiling(self) -> bool:
        return bool(self.gpus and self.install.is_from(35)) and self.checkpoint.architecture.startswith(_NEVER_COMPILED)

    @functools.cached_property
    def _default_limits(self) -> tuple[int, int]:
        seqs, tokens = 128, 2048
        if self.gpus:
            gpu = self.gpus[0]
            slow = "a100" in gpu.name.lower() or (gpu.sm == 121 and self.install.is_from(30))
            large = gpu.total_bytes >= 70 * GIB and not slow
            seqs, tokens = (1024, 8192) if large else (256, 2048)
            if gpu.total_bytes >= 160 * GIB and self.install.is_from(35):
                tokens = 16384
        factor = 2 if self.given("performance-mode") == "throughput" else 1
        return self.default_seqs or seqs * factor, self.default_tokens or tokens * factor

    def _batch_limits(self, seqs: Any, tokens: Any) -> tuple[int, int]:
        default_seqs, default_tokens = self._default_limits
        budget = _count(tokens) or default_tokens
        return _count(seqs) or min(default_seqs, budget), budget


def _count(value: Any) -> int:
    return value if isinstance(value, int) else parse_count(value) if value else 0
