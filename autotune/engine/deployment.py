"""A launch on a machine, and what any settings on top of it would mean there."""

import functools
import json
from typing import Any

from pydantic import Field

from autotune import priors
from autotune.engine import knobs, speculation
from autotune.engine.dry_run import DryRun, key_of
from autotune.engine.inherited import Inherited
from autotune.engine.install import Install
from autotune.engine.kernels import WEIGHT_ONLY, is_kernel, is_quantized_kv, kv_dtype_bytes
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
    """vLLM's default batch limits, from the dry run or the first server."""
    dry_run: DryRun = DryRun()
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
        mode = str(value(knobs.GRAPH_MODE)).upper() if optimized and self.gpus else "NONE"
        if "PIECEWISE" in mode and not compiled and "PIECEWISE" not in self.dry_run.uncompiled_graphs:
            mode = self.dry_run.uncompiled_graphs if "FULL" in mode else "NONE"
        graphs = self.graph_size(settings)
        shards = value(knobs.TENSOR_PARALLEL) * value(knobs.PIPELINE_PARALLEL)
        drafting = self.drafting(settings)
        drafter = speculation.drafter_of(drafting)
        # A drafter has the same weights and kernels at every depth.
        texts = {name: drafter if name == knobs.SPECULATION else str(chosen) for name, chosen in settings.items()}
        return Shape(
            seqs=seqs,
            tokens=tokens,
            length=0 if length in (knobs.AUTO, -1) else _count(length),
            compiled=compiled and self.dry_run.compiles,
            decode_graphs=0 if mode == "NONE" else min(self._decode_graphs(settings) or graphs, tokens),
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
            lower_limits=(_count(value(knobs.ACTIVE_SEQS)), _count(value(knobs.SCHEDULED_TOKENS))),
            drafter=drafter,
            draft_depth=speculation.depth_of(drafting),
            drafter_bytes=speculation.drafter_bytes(drafting, self.checkpoint, self.drafts),
            drafter_cache=speculation.drafter_cache(drafting, self.checkpoint, self.drafts),
            others=frozenset((name, text) for name, text in texts.items() if not knobs.spec_of(name).in_shape),
        )

    def has_room_for(self, settings: Settings) -> bool:
        """Whether a trial can have the GPUs that these settings need. On the CPU, vLLM's ranks are mere processes."""
        return not self.gpus or self.shape(settings).all_gpus <= self.widest

    def refusal(self, name: str, settings: Settings) -> str:
        """Why vLLM refuses the value that this knob has under the settings. Empty if it is not known to."""
        return self.dry_run.refusals.get(self._change_key(name, settings), "")

    def kernels(self, name: str, settings: Settings) -> list[str]:
        """The kernels that this knob's layers get under the settings. Empty if that is not known."""
        found = self.dry_run.kernels.get(self._change_key(name, settings), [])
        return [] if "?" in found else found

    def _change_key(self, name: str, settings: Settings) -> str:
        pair = knobs.ATTENTION, knobs.KV_DTYPE
        values = tuple((each, self.value(settings, each)) for each in (pair if name in pair else (name,)))
        if (key := self._change_keys.get(text := repr(values))) is None:
            key = self._change_keys[text] = key_of(dict(values))
        return key

    @functools.cached_property
    def computes_natively(self) -> bool:
        """Whether vLLM's own choice for the quantized layers is faster in large batches than a weight-only kernel."""
        chosen = [k for name in (knobs.LINEAR, knobs.MOE) for k in self.kernels(name, {name: knobs.AUTO})]
        return bool(chosen) and not any(is_kernel(name, kernel) for name in WEIGHT_ONLY for kernel in chosen)

    def cache_number_bytes(self, kv_dtype: str) -> float:
        """The bytes of each number in a KV cache of this type."""
        wide = self.given("dtype") in ("float32", "float")
        return kv_dtype_bytes(kv_dtype) if is_quantized_kv(kv_dtype) else 4 if wide else 2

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

    def graph_size(self, settings: Settings) -> int:
        """The most tokens that get a CUDA graph, if there are any graphs."""
        seqs, tokens = self._batch_limits(self.value(settings, knobs.SEQS), self.value(settings, knobs.TOKENS))
        usual = self.dry_run.graph_size
        if self.dry_run.graphs_follow_seqs:
            usual = min(2 * seqs * (1 + speculation.depth_of(self.drafting(settings))), usual)
        return min(_count(self.value(settings, knobs.GRAPH_SIZE)) or usual, tokens)

    def _decode_graphs(self, settings: Settings) -> int:
        """The tokens under a cap of decoding's own, which counts requests. Zero if there is none."""
        if not self.install.has_key(knobs.DECODE_GRAPHS):
            return 0
        requests = settings[knobs.GRAPH_SIZE] if knobs.GRAPH_SIZE in settings else self.given(knobs.DECODE_GRAPHS)
        return _count(requests) * (1 + speculation.depth_of(self.drafting(settings)))

    def drafting(self, settings: Settings) -> speculation.Config:
        return speculation.as_config(self.value(settings, knobs.SPECULATION), self.launch)

    def compile_key(self, settings: Settings) -> str:
        """The key is equal for boots that share vLLM's compile cache, and empty for one that compiles nothing."""
        shape = self.shape(settings)
        if not shape.compiled:
            return ""
        shared = (*self.dry_run.same_compilation, knobs.EAGER, knobs.REPLICAS)
        seqs = 0 if knobs.SEQS in shared else shape.seqs
        # The sizes count as vLLM resolves them.
        rest = {name: v for name, v in settings.items() if name not in shared and not knobs.spec_of(name).is_size}
        length = shape.length or self.checkpoint.max_length
        return json.dumps([rest, seqs, shape.tokens, length, shape.decode_graphs], sort_keys=True)

    @functools.cached_property
    def _shapes(self) -> dict[str, Shape]:
        return {}

    @functools.cached_property
    def _change_keys(self) -> dict[str, str]:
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
        outside = _EXTENSIBLE_MARGIN + priors.OUTSIDE_THE_SHARE
        return min((round((gpu.free_bytes - outside) / gpu.total_bytes, 3) for gpu in gpus), default=1)

    @functools.cached_property
    def extensible_cache(self) -> bool:
        flag = "enable-extensible-kv-cache"
        return flag in self.install.flags and self.given(flag) is not False

    @functools.cached_property
    def _default_limits(self) -> tuple[int, int]:
        """vLLM's default batch limits. Until it has told them, they are guessed from the size of the card."""
        large = self.gpus and self.gpus[0].total_bytes >= 70 * GIB
        seqs, tokens = (1024, 8192) if large else (256 if self.gpus else 128, 2048)
        return self.default_seqs or seqs, self.default_tokens or tokens

    def _batch_limits(self, seqs: Any, tokens: Any) -> tuple[int, int]:
        default_seqs, default_tokens = self._default_limits
        budget = _count(tokens) or default_tokens
        return _count(seqs) or min(default_seqs, budget), budget


def _count(value: Any) -> int:
    return value if isinstance(value, int) else parse_count(value) if value else 0
