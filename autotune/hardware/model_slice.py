"""A slice of a model: its first few layers, in the pattern of the whole."""

from collections import Counter
from typing import Any

from autotune.record import Record

Config = dict[str, Any]
_FEWEST_LAYERS, _MOST_LAYERS = 4, 16
_CLOSE_ENOUGH = 0.1
"""The tolerated total difference between a slice's shares of each kind of layer and the whole model's."""
_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "num_layers")
_PERIODS = (
    *("full_attention_interval", "sliding_window_pattern", "global_attn_every_n_layers", "decoder_sparse_step"),
    *("interleave_moe_layer_step", "moe_layer_freq", "attn_layer_period", "expert_layer_period"),
)
_LAYER_NUMBERS = ("attn_layer_indices", "full_attn_idxs", "mlp_only_layers", "moe_layers")
_LEADING_DENSE_LAYERS = ("first_k_dense_replace", "num_dense_layers")


class ModelSlice(Record):
    layers: int
    overrides: Config
    """The keys of `--hf-overrides` that cut the model down to this slice."""


def slice_of(config: Config) -> ModelSlice | None:
    """The slice for a model's config. None if it has too few layers, or if its layers share a KV cache."""
    nested = next((key for key in ("text_config", "llm_config") if isinstance(config.get(key), dict)), None)
    text = config[nested] if nested else config
    depth_key = next((key for key in _DEPTH_KEYS if type(text.get(key)) is int), None)
    if depth_key is None or not 2 * _FEWEST_LAYERS <= text[depth_key] <= 4096 or text.get("num_kv_shared_layers"):
        return None
    layers = text[depth_key]
    listed = _implied_layer_types(text, layers) | _values_by_layer(text, layers)
    numbered = {key: text[key] for key in _LAYER_NUMBERS if isinstance(text.get(key), list) and text[key]}
    periods = [period for key in _PERIODS if type(period := text.get(key)) is int and period > 1]
    kinds = [
        repr(
            [
                *(values[layer] for values in listed.values()),
                *(layer in numbers for numbers in numbered.values()),
                *(layer % period for period in periods),
            ]
        )
        for layer in range(layers)
    ]
    depths = range(_FEWEST_LAYERS, min(_MOST_LAYERS, layers // 2) + 1)
    depth = min(depths, key=lambda depth: max(_mismatch(kinds[:depth], kinds), _CLOSE_ENOUGH))
    overrides = {depth_key: depth} | {key: values[:depth] for key, values in listed.items()}
    overrides |= {key: [n for n in numbers if n in range(depth)] for key, numbers in numbered.items()}
    overrides |= {key: 0 for key in _LEADING_DENSE_LAYERS if text.get(key)}
    return ModelSlice(layers=depth, overrides={nested: overrides} if nested else overrides)


def _values_by_layer(text: Config, layers: int) -> Config:
    def has_one_for_each(key: str, value: Any) -> bool:
        return (isinstance(value, list) or ("pattern" in key and isinstance(value, str))) and len(value) == layers

    named = ("layer", "pattern", "block", "window", "type")
    return {k: v for k, v in text.items() if any(word in k for word in named) and has_one_for_each(k, v)}


def _implied_layer_types(text: Config, layers: int) -> Config:
    """The implied `layer_types`. Transformers derives it for the whole model, then demands one entry per layer."""
    period, other = text.get("full_attention_interval"), "linear_attention"
    if not period and text.get("sliding_window") and text.get("use_sliding_window", True):
        period = text.get("sliding_window_pattern") or 2 * (text.get("model_type") == "gemma2")
        other = "sliding_attention"
    elif not period and not any("mamba" in key or "hybrid" in key or key in _LAYER_NUMBERS[:2] for key in text):
        period = 1
    if type(period) is not int or period < 1:
        return {}
    return {"layer_types": [other if (layer + 1) % period else "full_attention" for layer in range(layers)]}


def _mismatch(part: list[str], whole: list[str]) -> float:
    ours, theirs = Counter(part), Counter(whole)
    return sum(abs(ours[kind] / len(part) - count / len(whole)) for kind, count in theirs.items())
