"""A model's shape, from its metadata alone."""

import re
from collections.abc import Sequence
from typing import Any, Literal

from autotune.hardware.model_slice import Cache, Config, Layer, ModelSlice, slices_of
from autotune.hardware.quantization import Format, formats_of
from autotune.record import Record

_SHAPE = {"layers", "heads", "kv_heads", "head_size", "hidden_size", "vocabulary", "dtype", "moe"}
_TEXT_KEYS = ("text_config", "llm_config")
_POOLING = re.compile(r".*(Classification|Embedding|Reward|Bert|Roberta)(Model|Modeling)?|.*For(MaskedLM|TextEncoding)")


class Checkpoint(Record):
    """A model's architecture, sizes and formats. Zero stands for a size that the metadata does not give."""

    architecture: str = ""
    pooling: bool = False
    """Whether the model embeds, ranks or classifies, and generates no text."""
    max_length: int = 0
    layers: int = 0
    heads: int = 0
    kv_heads: int = 0
    head_size: int = 0
    hidden_size: int = 0
    feed_forward_size: int = 0
    """The width that one token passes through: for a mixture of experts, that of all its active experts."""
    vocabulary: int = 0
    dtype: str = "bfloat16"
    weight_bytes: int = 0
    built_bytes: int = 0
    """The size of the weights as vLLM has built them, which is known without their files."""
    format: Format = "none"
    linear_formats: tuple[Format, ...] = ()
    expert_format: Format | None = None
    """The experts' format. This and `linear_formats` are set only if the checkpoint mixes formats."""
    quantized: tuple[str, ...] | None = None
    """The families of layers that vLLM builds quantized, `linear` and `moe`. None if it has not been asked."""
    quantized_kv: bool = False
    """Whether the checkpoint asks for an fp8 KV cache, which the type `auto` then means."""
    moe: bool = False
    attention: Literal["full", "sliding", "hybrid", "mla"] = "full"
    full_layers: int = 0
    """The layers whose cache grows with the whole context."""
    cache: Cache = Cache()
    """What all layers together keep for a request, in a cache of 16-bit numbers."""
    mla: bool = False
    sparse: bool = False
    """Whether its MLA attends only to the tokens that an index picks."""
    gated_delta_net: bool = False
    multimodal: bool = False
    mtp: bool = False
    slice: ModelSlice | None = None
    digest: str = ""
    """A hash of its whole configuration."""
    weights: str = ""
    """A hash of samples from its weight files. It is empty until a model from the Hub has been downloaded."""
    commit: str = ""
    """Its commit on the Hub."""

    def is_same_as(self, other: "Checkpoint") -> bool:
        """Whether the two agree in all that is known of both. The weights may have been downloaded in between."""
        known = {name for name in ("weight_bytes", "digest", "weights") if getattr(self, name) and getattr(other, name)}
        # One of them may have been described by vLLM, and the other only read from the same files.
        compared = known if "digest" in known else known | _SHAPE
        return self.model_dump(include=compared) == other.model_dump(include=compared)

    def has_shape_of(self, other: "Checkpoint") -> bool:
        """Whether the two have the same shape and format, as a fine-tune does. It may have added a few tokens."""
        compared = _SHAPE - {"vocabulary"} | {"format", "attention"}
        return self.model_dump(include=compared) == other.model_dump(include=compared)


def describe_checkpoint(config: Config, weight_bytes: int) -> Checkpoint:
    text = {**config, **next(filter(None, map(config.get, _TEXT_KEYS)), {})}

    def size(*keys: str) -> int:
        return next((text[key] for key in keys if isinstance(text.get(key), int) and text[key] > 0), 0)

    heads, hidden = size("num_attention_heads", "n_head", "n_heads"), size("hidden_size", "n_embd", "d_model", "dim")
    layers = size("num_hidden_layers", "n_layer", "num_layers", "n_layers")
    moe = size("num_experts", "num_local_experts", "n_routed_experts") > 1 or bool(text.get("moe"))
    width = size("moe_intermediate_size", "intermediate_size") if moe else size("intermediate_size", "hidden_dim")
    quantization = config.get("quantization_config") or text.get("quantization_config") or {}
    attention, full_layers = _attention_kind(text, layers)
    architecture, formats = str(next(iter(config.get("architectures") or []), "")), formats_of(quantization)
    positions = size("max_position_embeddings", "n_positions", "seq_length")
    # Whether the stated length includes the factor of these two kinds of scaling depends on the model.
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    kv_heads, head_size = (
        size("num_key_value_heads", "n_kv_heads") or heads,
        size("head_dim") or (hidden // heads if heads else 0),
    )
    latent = size("kv_lora_rank") and size("kv_lora_rank") + size("qk_rope_head_dim")
    # The layers that see the whole context may have heads of their own.
    numbers = latent or 2 * (size("num_global_key_value_heads") or kv_heads) * (size("global_head_dim") or head_size)
    # A pattern of layers that the config only implies is known to vLLM alone.
    slices = slices_of(config, [key for key in _TEXT_KEYS if config.get(key)][:1])
    return Checkpoint(
        architecture=architecture,
        pooling=bool(_POOLING.fullmatch(architecture)),
        max_length=positions * ((rope.get("rope_type") or rope.get("type")) not in ("linear", "dynamic")),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        hidden_size=hidden,
        feed_forward_size=width * (size("num_experts_per_tok") or 1),
        vocabulary=size("vocab_size"),
        dtype=str(text.get("dtype") or text.get("torch_dtype") or "bfloat16"),
        weight_bytes=weight_bytes,
        format=formats.main,
        linear_formats=formats.linear,
        expert_format=formats.experts,
        quantized_kv=bool(quantization.get("kv_cache_scheme") or quantization.get("kv_cache_quant_algo")),
        moe=moe,
        attention=attention,
        full_layers=full_layers,
        cache=Cache(token_bytes=2 * numbers * full_layers),
        mla=bool(latent or size("index_topk")),
        sparse=bool(size("index_topk")),
        gated_delta_net=bool(size("linear_key_head_dim")),
        multimodal=any(key in config for key in ("vision_config", "audio_config")),
        mtp=bool(size("num_nextn_predict_layers", "mtp_num_hidden_layers")),
        slice=next(slices, None) if full_layers == layers or text.get("layer_types") else None,
    )


def _attention_kind(text: Config, layers: int) -> tuple[Any, int]:
    kinds = [str(kind) for kind in text.get("layer_types") or text.get("layers_block_type") or []]
    full = sum(kind in ("full_attention", "attention") for kind in kinds)
    if interval := text.get("full_attention_interval"):
        return "hybrid", layers // interval
    if pattern := text.get("hybrid_override_pattern"):
        return "hybrid", pattern.count("*")
    if any(re.search("linear|mamba|conv", kind) for kind in kinds) or any("mamba" in key for key in text):
        return "hybrid", full
    if text.get("kv_lora_rank"):
        return "mla", layers
    if kinds and full < len(kinds):
        return "sliding", full
    if not kinds and text.get("sliding_window") and text.get("use_sliding_window", True):
        return "sliding", 0
    return "full", layers


def with_layers(checkpoint: Checkpoint, layers: Sequence[Layer], number_bytes: float) -> Checkpoint:
    """The checkpoint with the layers that vLLM has built, whose caches have numbers of so many bytes."""
    caches = [cache for layer in layers for cache in layer.caches]
    windows, states = sum(cache.window_bytes for cache in caches), sum(cache.state_bytes for cache in caches)
    whole = Cache(
        token_bytes=sum(cache.token_bytes for cache in caches) * 2 / number_bytes,
        window_bytes=windows * 2 / number_bytes,
        window=sum(cache.window * cache.window_bytes for cache in caches) / (windows or 1),
        window_steps=sum(cache.window_steps * cache.window_bytes for cache in caches) / (windows or 1),
        state_bytes=states,
    )
    return checkpoint.but(
        layers=len(layers),
        full_layers=sum(any(cache.token_bytes for cache in layer.caches) for layer in layers),
        attention="hybrid" if states else "sliding" if windows else "mla" if checkpoint.mla else "full",
        moe=any(layer.experts for layer in layers),
        cache=whole,
    )
