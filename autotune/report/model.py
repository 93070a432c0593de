"""What a study takes its model to be."""

from typing import Any

from autotune.engine import knobs
from autotune.engine.deployment import Deployment
from autotune.engine.kernels import KERNEL_KNOBS
from autotune.units import GIB, counted

_ATTENTION = {
    "full": "full attention",
    "sliding": "sliding-window attention",
    "hybrid": "recurrent layers",
    "mla": "latent attention (MLA)",
}
_PARTS = {"linear": "linear layers", "moe": "experts"}


def model_facts(deployment: Deployment) -> dict[str, Any]:
    """The model's kind and sizes under the user's launch, with None for what is not known."""
    model = deployment.checkpoint
    known, number_bytes = bool(model.layers), deployment.cache_number_bytes(deployment.shape({}).kv_dtype)
    kernels = {family: deployment.kernels(name, {}) for name, family in KERNEL_KNOBS.items()}
    return {
        "name": deployment.launch.model,
        "described_by": "vllm" if model.quantized is not None else "files" if known else None,
        "architecture": model.architecture or None,
        "attention": model.attention if known else None,
        "experts": model.moe if known else None,
        "layers": model.layers or None,
        "full_attention_layers": model.full_layers if known else None,
        "max_context": model.max_length or None,
        "format": model.format,
        "quantized": None if model.quantized is None else [_PARTS[part] for part in model.quantized],
        "cache_bytes_per_token": round(model.cache.token_bytes * number_bytes / 2) if known else None,
        "weight_bytes": model.weight_bytes or model.built_bytes or None,
        "gpu_bytes": sum(gpu.total_bytes for gpu in deployment.gpus[: deployment.shape({}).model_shards]) or None,
        "kernels": {family: [name.split()[0] for name in names] for family, names in kernels.items() if names},
    }


def model_rows(deployment: Deployment) -> list[tuple[str, str]]:
    facts = model_facts(deployment)
    if not facts["layers"]:
        return [("Kind", "not known before the first boot")]
    kind = f"{'a mixture of experts' if facts['experts'] else 'a dense model'} with {_ATTENTION[facts['attention']]}"
    layers, full = counted(facts["layers"], "layer"), facts["full_attention_layers"]
    layers += f", of which {full} see the whole context" * (full < facts["layers"])
    quantized = "" if facts["quantized"] is None else f" in the {' and '.join(facts['quantized']) or 'no layers'}"
    weights, room = facts["weight_bytes"], facts["gpu_bytes"]
    rows = {
        "Kind": f"{kind}; {layers}" + f" ({facts['architecture']})" * bool(facts["architecture"]),
        "Quantized": "nothing" if facts["format"] == "none" and not facts["quantized"] else facts["format"] + quantized,
        "Weights": weights
        and f"{weights / GIB:.1f} GiB" + (f", {weights / room:.0%} of the GPU memory" if room else ""),
        "KV cache": f"{facts['cache_bytes_per_token'] / 1024:,.4g} KiB for each token of a long request",
        "Kernels": "; ".join(f"{family} {', '.join(names)}" for family, names in facts["kernels"].items()),
        "Warning": "the weights alone do not fit. " + _what_fits(deployment, weights)
        if room and (weights or 0) > room
        else "",
        "Refused": next(
            filter(None, (deployment.refusal(name, {}) for name in (*KERNEL_KNOBS, knobs.TENSOR_PARALLEL))), ""
        ),
    }
    return [(label, text) for label, text in rows.items() if text]


def _what_fits(deployment: Deployment, weight_bytes: int) -> str:
    if weight_bytes < sum(gpu.total_bytes for gpu in deployment.gpus):
        return "The study will try more GPUs"
    return "Take a smaller checkpoint, name more GPUs with --gpu, or add --cpu-offload-gb"
