"""How many tokens the KV cache will hold under settings that have not been booted.

A formula from the checkpoint gives the differences between settings, and the nearest boot's log gives the
level, so the formula's errors mostly cancel.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from autotune import priors
from autotune.engine import knobs
from autotune.engine.deployment import Deployment
from autotune.engine.facts import Facts
from autotune.engine.kernels import is_quantized_kv, kv_dtype_bytes
from autotune.engine.shape import Shape
from autotune.hardware.checkpoint import Checkpoint
from autotune.search.history import Boot
from autotune.units import GIB

_MOST_ANCHORS = 16
_BEYOND_THE_FORMULA = (
    "cpu-offload-gb",
    "offload-group-size",
    "quantization",
    "hf-overrides",
    "decode-context-parallel-size",
)
"""Flags that move or shrink the weights or the cache in ways that only a boot shows."""


@dataclass(frozen=True)
class _Anchor:
    shape: Shape
    facts: Facts
    cache_bytes: float
    overhead: float
    """How many times the formula's bytes a token was seen to take."""
    peak_bytes: float


class MemoryModel:
    def __init__(self, deployment: Deployment, boots: Iterable[Boot]) -> None:
        self._deployment, self._checkpoint = deployment, deployment.checkpoint
        self._total = deployment.gpus[0].total_bytes if deployment.gpus else 0
        anchors: dict[Shape, _Anchor] = {}
        # The first boots have the fewest changes, so they hold for the most candidates.
        newest = sorted(boots, key=lambda boot: -boot.number)
        for boot in [*newest[: _MOST_ANCHORS - 2], *newest[::-1]]:
            if len(anchors) < _MOST_ANCHORS and (
                anchor := self._anchor(deployment.shape(boot.proposal.booted), boot.facts)
            ):
                anchors.setdefault(anchor.shape, anchor)
        self._anchors = list(anchors.values())
        self.block_sizes = {
            deployment.shape(boot.proposal.booted).kv_dtype: size for boot in newest if (size := boot.facts.block_size)
        }
        """The tokens of a hybrid model's cache block, for each KV dtype that has been booted."""
        in_first_run = any(boot.facts.compiled_in_first_run for boot in newest)
        self._leaves_compiling_out = deployment.install.is_from(36) and not in_first_run
        self._nearest_to: dict[Shape, _Anchor] = {}
        self._predicted: dict[Shape, float | None] = {}

    @property
    def trusted(self) -> bool:
        """Whether a prediction may stop a boot. Hybrid and sliding-window caches are not linear in tokens."""
        return self._checkpoint.attention in ("full", "mla") and self._checkpoint.layers > 0

    def capacity(self, shape: Shape) -> float | None:
        if shape not in self._predicted:
            self._predicted[shape] = self._predict(shape) if self._anchors else None
        return self._predicted[shape]

    def capacity_at_best(self, shape: Shape) -> float | None:
        """The capacity if compiling takes no memory: it may be cached, and not every release needs any.

        None if nothing is known, as when every boot so far had a setting that this shape lacks.
        """
        if (capacity := self.capacity(shape)) is None:
            return None
        anchor = self._nearest(shape)
        # What a drafter took from the cache may be only a guess.
        if anchor.shape.drafter not in ("", shape.drafter):
            return None
        if shape.kv_bytes or not self._total:
            return capacity
        if not anchor.shape.others <= shape.others:
            return None
        if not shape.compiled or self._compiles_for_free(shape, anchor):
            return capacity
        spared = max(self._compile_bytes(shape) - self._step_bytes(shape, anchor), 0)
        return capacity + spared / self.token_bytes_of(shape)

    def chance_to_hold(self, shape: Shape, tokens: int) -> float:
        """The further a prediction reaches from its anchor, the less it is trusted."""
        if (capacity := self.capacity(shape)) is None or shape.kv_bytes or not self._total:
            return 1.0
        anchor = self._nearest(shape)
        reach = abs(self._spent(shape, anchor) - self._spent(anchor.shape, anchor)) / self.token_bytes_of(shape)
        return NormalDist(capacity, 0.5 * reach + priors.CAPACITY_ERROR * capacity + 1).cdf(2 * capacity - tokens)

    def blocks(self, shape: Shape) -> float:
        """The blocks of a hybrid model's cache. With CUDA graphs, vLLM refuses more sequences than that."""
        if not (self.block_sizes and self._anchors) or self._checkpoint.attention != "hybrid":
            return math.inf
        return self._cache_bytes(shape) / block_size(self.block_sizes, shape) / self.token_bytes_of(shape)

    def upper_bound(self, shape: Shape) -> float:
        """A number of tokens that cannot be exceeded, known before any boot."""
        given = self._deployment.given
        model = self._checkpoint
        # What the full layers of any other model take is sure once vLLM has built them. A boot's own log overrules it.
        is_sure = self.trusted or (model.built_bytes and not self._anchors)
        if not is_sure or any(map(given, _BEYOND_THE_FORMULA)) or not (self._total or shape.kv_bytes):
            return math.inf
        # vLLM may build less than the files hold, and spreads experts over data-parallel ranks too.
        whole = min(filter(None, (model.weight_bytes, model.built_bytes)), default=0)
        weights = priors.LOADED_WEIGHTS * whole / (shape.gpus if model.moe else shape.model_shards)
        room = shape.kv_bytes or shape.share * self._total - weights
        # Some drafters keep no cache of their own.
        return max(room, 0) / self.token_bytes_of(shape._replace(drafter_cache=0))

    def _anchor(self, shape: Shape, facts: Facts) -> _Anchor | None:
        cache_bytes = shape.kv_bytes or (facts.kv_available_gib or 0) * GIB
        length, overhead = facts.max_model_len or self._length(shape), 1.0
        each = self._request_bytes(shape, length) / length
        if facts.capacity:
            cache_bytes = cache_bytes or facts.capacity * each
            overhead = cache_bytes / facts.capacity / each
        elif facts.kv_needed_gib and facts.max_model_len:
            overhead = facts.kv_needed_gib * GIB / length / each
        elif facts.kv_available_gib is None:
            return None
        named = ((facts.weights_gib or 0) + self._graph_gib(facts)) * GIB + cache_bytes + priors.OUTSIDE_TORCH
        # An extensible cache gets what the warm-up leaves, and that takes more than the peak in the log.
        logged = facts.activation_gib and (shape.kv_bytes or not self._deployment.extensible_cache)
        peak = (facts.activation_gib or 0) * GIB if logged else shape.share * self._total - named
        return _Anchor(shape, facts, cache_bytes, overhead, max(peak, 0))

    def _nearest(self, shape: Shape) -> _Anchor:
        if shape not in self._nearest_to:
            self._nearest_to[shape] = min(self._anchors, key=lambda anchor: _distance(anchor.shape, shape))
        return self._nearest_to[shape]

    def _predict(self, shape: Shape) -> float:
        anchor = self._nearest(shape)
        overhead = (
            anchor.overhead * self._with_draft_states(shape, anchor) / self._with_draft_states(anchor.shape, anchor)
        )
        return self._tokens_in(self._cache_bytes(shape) / overhead, shape)

    def _cache_bytes(self, shape: Shape) -> float:
        anchor = self._nearest(shape)
        if shape.kv_bytes or not self._total:
            return shape.kv_bytes or anchor.cache_bytes
        budget = (shape.share - anchor.shape.share) * self._total
        spent = self._spent(shape, anchor) - self._spent(anchor.shape, anchor)
        return max(anchor.cache_bytes + budget - spent, 0)

    def _tokens_in(self, cache_bytes: float, shape: Shape) -> float:
        """The tokens of so many full-length requests as fit, or else those of the longest request that does."""
        length = self._length(shape)
        lengths = 0, min(self._window(shape), length), length
        sizes = [self._request_bytes(shape, each) for each in lengths]
        return (
            length * cache_bytes / sizes[-1]
            if cache_bytes >= sizes[-1]
            else float(np.interp(cache_bytes, sizes, lengths))
        )

    def _request_bytes(self, shape: Shape, length: float) -> float:
        """The cache that one request takes on each GPU. Layers with a sliding window keep only its end."""
        windows = self._checkpoint.cache.window_bytes * min(length, self._window(shape))
        return self.token_bytes_of(shape) * length + self.cache_share(shape) * windows

    def _window(self, shape: Shape) -> float:
        return self._checkpoint.cache.window + self._checkpoint.cache.window_steps * shape.tokens

    def _length(self, shape: Shape) -> int:
        return shape.length or self._checkpoint.max_length or 2**20

    def _with_draft_states(self, shape: Shape, anchor: _Anchor) -> float:
        """A hybrid model keeps a recurrent state for each token drafted. A request takes so many times its cache."""
        checkpoint, block = self._checkpoint, anchor.facts.block_size
        if not (block and shape.draft_depth and checkpoint.attention == "hybrid"):
            return 1
        state = block_size({anchor.shape.kv_dtype: block}, shape) * recurrent_groups(checkpoint)
        return 1 + state * shape.draft_depth / (state + (shape.length or checkpoint.max_length) or 1)

    def token_bytes_of(self, shape: Shape) -> float:
        """What one more token of a long request takes on each GPU."""
        return max(self._checkpoint.cache.token_bytes, 1) * self.cache_share(shape)

    def cache_share(self, shape: Shape) -> float:
        """The bytes on each GPU for each byte of the checkpoint's 16-bit cache. Ranks split it by its heads."""
        split = 1 if self._checkpoint.mla else min(shape.tensor_parallel, max(self._checkpoint.kv_heads, 1))
        stages = shape.model_shards / shape.tensor_parallel
        return self._deployment.cache_number_bytes(shape.kv_dtype) / 2 * (1 + shape.drafter_cache) / split / stages

    def _spent(self, shape: Shape, anchor: _Anchor) -> float:
        """Weights, the activation peak and graphs, each scaled from what the anchor's log reported."""
        facts, seen = anchor.facts, anchor.shape
        weights = (facts.weights_gib or 0) * GIB
        graphs = self._graph_gib(facts) * GIB
        activation = self._step_bytes(shape, anchor)
        if shape.compiled and not self._compiles_for_free(shape, anchor):
            activation = max(activation, self._compile_bytes(shape))
        if graphs and seen.decode_graphs:
            graphs *= _graph_count(shape) / _graph_count(seen)
        elif not seen.decode_graphs and self._reserves_graphs():
            graphs = _graph_count(shape) * self._checkpoint.layers * priors.GRAPH_BYTES
        return weights * seen.model_shards / shape.model_shards + activation + graphs + _knob_bytes(shape)

    def _step_bytes(self, shape: Shape, anchor: _Anchor) -> float:
        """The parts of the peak that vary: the forward pass with tokens, and the sampler with sequences."""
        seen = anchor.shape
        forward = min(self._forward_bytes(seen), anchor.peak_bytes)
        sampler = min(anchor.peak_bytes - forward, priors.SAMPLER_BYTES * seen.seqs * self._checkpoint.vocabulary)
        return forward * self._forward_bytes(shape) / self._forward_bytes(seen) + sampler * shape.seqs / seen.seqs

    def _compile_bytes(self, shape: Shape) -> float:
        """Inductor times its kernels on a stand-in for the embedding table, and vLLM counts that as the peak."""
        return 2 * self._checkpoint.vocabulary * self._checkpoint.hidden_size / shape.tensor_parallel

    def _compiles_for_free(self, shape: Shape, anchor: _Anchor) -> bool:
        """Whether compiling takes nothing from the cache. From 0.36 on, that holds for compiling ahead of time.

        Otherwise the anchor must have got by with less, compiling afresh or with a compilation that this shape shares.
        """
        if self._leaves_compiling_out:
            return True
        seen = anchor.shape
        cheap = seen.compiled and anchor.peak_bytes < 0.95 * self._compile_bytes(seen)
        return cheap and (
            not anchor.facts.compile_cache_hit or shape._replace(seqs=seen.seqs, share=seen.share) == seen
        )

    def _forward_bytes(self, shape: Shape) -> float:
        checkpoint = self._checkpoint
        # Gate, up and their product, and about four copies of the hidden state, at two bytes each.
        width = 3 * checkpoint.feed_forward_size / shape.tensor_parallel + 4 * checkpoint.hidden_size
        return 2 * max(width, 1) * shape.tokens

    def _graph_gib(self, facts: Facts) -> float:
        """What graphs take from the cache. An extensible one is sized after they are captured."""
        return facts.graph_reserved_gib or (self._deployment.extensible_cache and facts.graph_gib) or 0

    def _reserves_graphs(self) -> bool:
        """Whether graphs take memory from the cache. Some model runners capture them outside the memory share."""
        with_graphs = [anchor for anchor in self._anchors if anchor.shape.decode_graphs]
        return any(self._graph_gib(anchor.facts) for anchor in with_graphs) or not with_graphs


def block_size(seen: dict[str, int], shape: Shape) -> int:
    """A hybrid model's block, from those seen for each KV dtype. Its bytes are fixed, so fp8 makes it twice as long."""

    def width(dtype: str) -> float:
        return kv_dtype_bytes(dtype) if is_quantized_kv(dtype) else 2

    dtype, size = next(iter(seen.items()), (knobs.AUTO, 0))
    return seen.get(shape.kv_dtype) or int(size * width(dtype) / width(shape.kv_dtype))


def recurrent_groups(checkpoint: Checkpoint) -> float:
    """A hybrid model's recurrent layers form so many groups, and a state of each takes a block."""
    return max(checkpoint.layers / max(checkpoint.full_layers, 1) - 1, 0)


@functools.lru_cache(maxsize=64)
def _knob_bytes(shape: Shape) -> float:
    of_knobs = sum(knobs.spec_of(name).memory(value) for name, value in shape.others)
    return of_knobs + shape.drafter_bytes / shape.tensor_parallel


def _graph_count(shape: Shape) -> float:
    def sizes(largest: int) -> float:
        # vLLM captures 1, 2, 4, then steps of 8 up to 256, then steps of 16.
        return min(largest, 3) + min(largest, 256) / 8 + max(largest - 256, 0) / 16

    return sizes(shape.prefill_graphs) + sizes(min(shape.decode_graphs, shape.seqs))


def _distance(one: Shape, other: Shape) -> float:
    """How poor an anchor `one` is for `other`. A setting that only the anchor had may be what took its memory."""
    return (
        20 * (not one.others <= other.others)
        + 0.5 * len(other.others - one.others)
        + 4 * (_knob_bytes(one) != _knob_bytes(other))
        + 10 * (one.model_shards != other.model_shards)
        + 5 * (bool(one.kv_bytes) != bool(other.kv_bytes))
        + 3 * (bool(one.decode_graphs) != bool(other.decode_graphs))
        + 0.2 * (one.kv_dtype != other.kv_dtype)
        + 0.1 * abs(one.draft_depth - other.draft_depth)
        + 0.3 * abs(math.log2(one.tokens / other.tokens))
        + 0.2 * abs(math.log2(one.seqs / other.seqs))
        + abs(one.prefill_graphs - other.prefill_graphs) / 1000
    )
