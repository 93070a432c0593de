"""A model's layers, and a slice of it: its first few layers, in the pattern of the whole."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from autotune.record import Record

Config = dict[str, Any]
_FEWEST_LAYERS, _MOST_LAYERS = 4, 16
_CLOSE_ENOUGH = 0.1
"""The tolerated total difference between a slice's shares of each kind of layer and the whole model's."""
_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "num_layers")
_LAYER_NUMBERS = ("attn_layer_indices", "full_attn_idxs", "mlp_only_layers", "moe_layers")
_LEADING_DENSE_LAYERS = ("first_k_dense_replace", "num_dense_layers")


class Cache(Record):
    """What attention keeps for one request."""

    token_bytes: float = 0
    """The bytes for every token of the request."""
    window_bytes: float = 0
    """The bytes for each of its latest tokens: those of the `window`, and of `window_steps` steps under way."""
    window: float = 0
    window_steps: float = 0
    state_bytes: float = 0
    """The bytes of a recurrent state, which do not depend on the length."""


class Layer(Record):
    """One layer of the model, as vLLM has built it."""

    experts: bool = False
    caches: tuple[Cache, ...] = ()


class ModelSlice(Record):
    layers: int
    overrides: Config
    """The keys of `--hf-overrides` that cut the model down to this slice."""
    text_only: bool = True
    """Whether it may leave out the encoders. In some models, images change the attention kernel."""


def slices_of(config: Config, text_path: Sequence[str], built: Sequence[Layer] = ()) -> Iterator[ModelSlice]:
    """The ways to slice a model, best first. There is none if it has too few layers, or if they share a KV cache.

    `text_path` leads to the part of the config for text. Without `built` layers, the config's lists give the pattern.
    """
    text = config
    for key in text_path:
        text = text[key]
    depth_key = next((key for key in _DEPTH_KEYS if type(text.get(key)) is int), None)
    layers = len(built) or text.get(depth_key or "", 0)
    if not 2 * _FEWEST_LAYERS <= layers <= 4096 or text.get("num_kv_shared_layers"):
        return
    listed = {key: values for key, values in text.items() if _is_by_layer(key, values, layers)}
    numbered = {key: text[key] for key in _LAYER_NUMBERS if isinstance(text.get(key), list) and text[key]}
    dense = {key: text[key] for key in _LEADING_DENSE_LAYERS if text.get(key)}
    # Dense layers at the start would be most of a slice, and are few in the whole.
    for skipped in dict.fromkeys((max(dense.values(), default=0), 0)):
        kinds = [
            repr(built[layer].but(experts=built[layer].experts or layer < skipped))
            if built
            else repr([*(values[layer] for values in listed.values()), *(layer in each for each in numbered.values())])
            for layer in range(layers)
        ]
        depths = range(_FEWEST_LAYERS, min(_MOST_LAYERS, layers // 2) + 1)
        depth = min(depths, key=lambda depth: max(_mismatch(kinds[:depth], kinds), _CLOSE_ENOUGH))
        overrides: Config = {depth_key: depth} if depth_key else {}
        overrides |= {key: values[skipped * ("mlp" in key) :][:depth] for key, values in listed.items()}
        overrides |= {key: [n for n in numbers if n in range(depth)] for key, numbers in numbered.items()}
        overrides |= dict.fromkeys(dense if skipped else (), 0)
        for key in reversed(text_path):
            overrides = {key: overrides}
        yield ModelSlice(layers=depth, overrides=overrides)
        if text_path:
            yield ModelSlice(layers=depth, overrides=overrides, text_only=False)


def _is_by_layer(key: str, value: Any, layers: int) -> bool:
    named = any(word in key for word in ("layer", "pattern", "block", "window", "type", "ratio"))
    return named and (isinstance(value, list) or ("pattern" in key and isinstance(value, str))) and len(value) == layers


def _mismatch(part: list[str], whole: list[str]) -> float:
    ours, theirs = Counter(part), Counter(whole)
    return sum(abs(ours[kind] / len(part) - count / len(whole)) for kind, count in theirs.items())
