"""Reads a model that vLLM has built: the kernels of its layers, and what each layer keeps in the cache."""

from __future__ import annotations

import enum
import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

_FAR, _STEP = 2**22, 4096
"""A length beyond any window, and a step, at which a layer is asked how much cache a request takes."""


def kernels_of(model: Any) -> dict[str, list[str]]:
    """The kernels of each family, the commonest first. `?` stands for one that cannot be seen from outside."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for module in model.modules():
        for family, kernel in _kernels(module):
            counts[family][kernel] += 1
    return {family: [name for name, _ in names.most_common()] for family, names in counts.items()}


def quantized_parts(model: Any) -> list[str]:
    layers = ((_family(module), _method(module)) for module in model.modules())
    return sorted({family for family, method in layers if family and "Unquantized" not in type(method).__name__})


def decoder_layers(model: Any, config: Any) -> list[dict[str, Any]]:
    """For each layer, whether it has experts, and its caches."""
    modules, layers = dict(model.named_modules()), defaultdict[str, list[Any]](list)
    for name, module in modules.items():
        if (layer := re.match(r"(.*?)\.\d+\b", name)) and (cache := _cache(module, config)):
            layers[layer[1]].append((layer[0], cache))
    root = max(layers, key=lambda name: len(layers[name]))
    return [
        {
            "experts": any(_family(module) == "moe" for module in layer.modules()),
            "caches": [cache for name, cache in layers[root] if name == f"{root}.{index}"],
        }
        for index, layer in modules[root].named_children()
    ]


def _is_a(module: Any, *names: str) -> bool:
    return any(base.__name__ in names for base in type(module).__mro__)


def _method(module: Any) -> Any:
    return vars(module).get("scheme") or getattr(module, "quant_method", None)


def _family(module: Any) -> str:
    if _is_a(getattr(module, "quant_method", None), "FusedMoEMethodBase"):
        return "moe"
    return "linear" * _is_a(module, "LinearBase")


def _kernels(module: Any) -> Iterator[tuple[str, str]]:
    if _is_a(module, "AttentionLayerBase") and not _is_a(module, "MambaBase"):
        yield "attention", module.get_attn_backend().get_name()
    elif family := _family(module):
        # A method keeps its choice as a kernel, a class of experts, a function or a named backend.
        held = vars(_method(module)).values()
        names = [type(value).__name__ for value in held if re.search(r"\.kernels\.", type(value).__module__)]
        names += (value.__name__ for value in held if inspect.isclass(value) or inspect.isfunction(value))
        names += (value.name for value in held if isinstance(value, enum.Enum))
        # The same kernel may serve experts with and without quantization.
        names += ["plain"] * bool(names and family == "moe" and "Unquantized" in type(_method(module)).__name__)
        yield family, " ".join(names) or "?"


def _cache(module: Any, config: Any) -> dict[str, float] | None:
    """The bytes that a layer keeps: for every token, for those in its window, or for a request."""
    ask = getattr(module, "get_kv_cache_config", None) or getattr(module, "get_kv_cache_spec", None)
    if ask is None or getattr(module, "kv_sharing_target_layer_name", None) or not (cache := ask(config)):
        return None
    spec = getattr(cache, "spec", cache)
    if _is_a(spec, "MambaSpec"):
        return {"state_bytes": spec.page_size_bytes}

    def request_bytes(length: int, step: int) -> int:
        config.model_config.max_model_len, config.scheduler_config.max_num_batched_tokens = length, step
        return int(cache.max_memory_usage_bytes(config))

    each, bounded = spec.page_size_bytes / spec.block_size, request_bytes(_FAR, _STEP)
    if not each or request_bytes(2 * _FAR, _STEP) > bounded:
        return {"token_bytes": each}
    steps = (request_bytes(_FAR, 2 * _STEP) - bounded) / each / _STEP
    return {"window_bytes": each, "window": bounded / each - steps * _STEP, "window_steps": steps}
