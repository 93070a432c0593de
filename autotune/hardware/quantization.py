"""The number formats of a checkpoint's weights, from its quantization config."""

import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

Format = Literal["none", "nvfp4", "nvfp4_a16", "mxfp4", "fp8", "fp8_block", "int_weights", "int8", "other"]
Config = dict[str, Any]
_EXPERTS = re.compile(r"(?<!shared_)experts|FusedMoE")


class Formats(NamedTuple):
    main: Format
    linear: tuple[Format, ...] = ()
    experts: Format | None = None
    """The experts' format. This and `linear` are set only if formats are mixed."""


def formats_of(quantization: Config) -> Formats:
    if not quantization:
        return Formats("none")
    targets = list(_targets(quantization))
    if len({form for form, _ in targets}) <= 1:
        return Formats(targets[0][0] if targets else _by_name(quantization))
    linear = tuple(dict.fromkeys(form for form, target in targets if not _EXPERTS.search(target)))
    # Experts that no group names fall under the one that takes every linear layer.
    named = [form for form, target in targets if _EXPERTS.search(target)]
    experts = next(iter(named or [form for form, target in targets if target == "Linear"]), None)
    return Formats(linear[0] if linear else targets[0][0], linear, experts or "other")


def _targets(quantization: Config) -> Iterator[tuple[Format, str]]:
    """Pairs of a format and the layer, or pattern of layers, that has it."""
    if isinstance(layers := quantization.get("quantized_layers"), dict) and layers:
        yield from ((_by_name(details), name) for name, details in layers.items())
        return
    for group in (quantization.get("config_groups") or {}).values():
        if isinstance(group, dict) and group.get("weights"):
            yield from ((_of_group(group), str(target)) for target in group.get("targets") or ["Linear"])


def _of_group(group: Config) -> Format:
    weights, activations = group["weights"], group.get("input_activations")
    if weights.get("type") == "float" and weights.get("num_bits") == 4:
        return "mxfp4" if weights.get("group_size") == 32 else "nvfp4" if activations else "nvfp4_a16"
    if weights.get("type") == "float":
        return "fp8_block" if weights.get("strategy") == "block" else "fp8"
    return "int8" if weights.get("num_bits") == 8 and activations else "int_weights"


def _by_name(quantization: Config) -> Format:
    name = " ".join(str(quantization.get(key) or "") for key in ("quant_method", "quant_algo", "format")).lower()
    if "mxfp4" in name:
        return "mxfp4"
    if "nvfp4" in name:
        return "nvfp4_a16" if "w4a16" in name else "nvfp4"
    if "fp8" in name:
        return "fp8_block" if quantization.get("weight_block_size") else "fp8"
    return "int_weights" if re.search("awq|gptq|auto.round", name) else "other"
