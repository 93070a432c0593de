"""The launch of a slice: the user's model cut to a few layers, with random weights and without compiling."""

from autotune.engine import knobs
from autotune.engine.deployment import Deployment
from autotune.engine.knobs import Settings
from autotune.engine.spelling import launch_with
from autotune.hardware.model_files import overridden
from autotune.launch.launch import Launch

# These change no kernel of a layer, and would cost a slice time or memory.
_LEFT_OUT = (
    *("spec-", "speculative-", "lora-", "enable-lora", "max-lora", "kv-offloading", "kv-transfer", "cpu-offload"),
    *("offload-", "data-parallel", "pipeline-parallel", "api-server-count", "model-loader-extra-config"),
    *("num-gpu-blocks-override", "optimization-level"),
)
_LEAST_LENGTH = 8192
_NOMINAL_SHARE = 0.02
"""A slice's GPU memory utilization. Its cache has a fixed size, so vLLM only checks that this much is free."""


def slice_launch(deployment: Deployment, settings: Settings, batch: int, longest: int, cache_bytes: int) -> Launch:
    """The launch of a slice that runs `batch` requests of up to `longest` tokens at once."""
    shape, model_slice = deployment.shape(settings), deployment.checkpoint.slice
    assert model_slice
    context = shape.length or deployment.checkpoint.max_length or _LEAST_LENGTH
    small = knobs.UNCOMPILED | {
        knobs.SEQS: batch,
        knobs.TOKENS: shape.tokens,
        knobs.GRAPH_SIZE: min(max(-(-batch // 8) * 8, 8), shape.tokens) if batch > 4 else 4,
        knobs.LENGTH: min(context, max(longest, _LEAST_LENGTH)),
        knobs.KV_BYTES: cache_bytes,
        knobs.SHARE: _NOMINAL_SHARE,
        "load-format": "dummy",
    }
    if deployment.checkpoint.multimodal and model_slice.text_only and knobs.TEXT_ONLY in deployment.install.flags:
        small[knobs.TEXT_ONLY] = True
    launch = launch_with(deployment, settings | small)
    own = launch.args.get("hf-overrides")
    args = {name: value for name, value in launch.args.items() if not name.startswith(_LEFT_OUT)}
    return launch.but(
        args=args | {"hf-overrides": overridden(own if isinstance(own, dict) else {}, model_slice.overrides)}
    )
