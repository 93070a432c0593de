"""What the simulated and the fake vLLM reply in a dry run. The gates are roughly those of vLLM 0.26.

It imports nothing of the tuner's, since the fake starts it for every study.
"""

import json

_ANY, _FROM_75, _FROM_80, _FROM_89 = range(200), range(75, 200), range(80, 200), range(89, 200)
_HOPPER, _BLACKWELL, _SM10X, _SM12X = range(90, 91), range(100, 200), range(100, 110), range(120, 130)
_FROM_90, _HOPPER_AND_10X, _HOPPER_TO_12X = range(90, 200), range(90, 110), range(90, 130)

_NVFP4_LINEAR = {
    "flashinfer_cutedsl": _SM10X,
    "flashinfer_cutlass": _BLACKWELL,
    "flashinfer_b12x": _SM12X,
    "cutlass": _BLACKWELL,
    "marlin": _FROM_75,
    "flashinfer_trtllm": _SM10X,
    "flashinfer_cudnn": _BLACKWELL,
    "b12x": _SM12X,
    "humming": _FROM_75,
}
_WEIGHT_ONLY = {"marlin": _FROM_75, "humming": _FROM_75, "b12x": _SM12X}
_FP8_LINEAR = _WEIGHT_ONLY | {"flashinfer_cutlass": _BLACKWELL, "cutlass": _FROM_89}
_LINEAR = {
    "nvfp4": _NVFP4_LINEAR,
    "nvfp4_a16": _WEIGHT_ONLY | {"flashinfer_cutedsl": {*_SM10X, *_SM12X}},
    "fp8": _FP8_LINEAR | {"torch": _FROM_89},
    "fp8_block": _FP8_LINEAR
    | {"flashinfer_cutlass": _HOPPER, "cutlass": _FROM_90, "deep_gemm": _FROM_90, "triton": _FROM_89},
    "int_weights": {"machete": _HOPPER, "marlin": _FROM_75, "exllama": _ANY, "triton": _ANY, "humming": _FROM_75},
    "int8": {"cutlass": _FROM_75, "triton": _ANY, "humming": _FROM_75},
    "mxfp4": _WEIGHT_ONLY | {"flashinfer_cutlass": _BLACKWELL},
    "none": {},
}
_FLASHINFER_MOE = {"flashinfer_trtllm": _SM10X, "flashinfer_cutlass": _FROM_90}
_QUANTIZED_MOE = _FLASHINFER_MOE | {"marlin": _FROM_75, "humming": _FROM_75}
_FP8_MOE = _QUANTIZED_MOE | {"triton": _FROM_89, "cutlass": _HOPPER_AND_10X}
_MOE = {
    "nvfp4": _QUANTIZED_MOE
    | {
        "flashinfer_cutlass": _BLACKWELL,
        "flashinfer_cutedsl": _SM10X,
        "cutlass": _BLACKWELL,
        "flashinfer_b12x": _SM12X,
        "b12x": _SM12X,
    },
    "nvfp4_a16": _WEIGHT_ONLY | {"flashinfer_b12x": _SM12X},
    "fp8": _FP8_MOE,
    "fp8_block": _FP8_MOE | {"deep_gemm": _FROM_90, "flashinfer_cutlass": _HOPPER},
    "mxfp4": _QUANTIZED_MOE | {"triton": _HOPPER_TO_12X, "deep_gemm": _SM10X, "b12x": _SM12X},
    "int_weights": {"marlin": _FROM_75, "humming": _FROM_75, "flashinfer_trtllm": _SM10X, "triton": _ANY},
    "none": _FLASHINFER_MOE | {"triton": _ANY},
}
_ATTENTION = {"flash_attn": _FROM_80, "flashinfer": _FROM_80, "triton_attn": _ANY}
_MLA_ATTENTION = {
    "flash_attn_mla": _HOPPER,
    "flashmla": _HOPPER,
    "flashinfer_mla": _SM10X,
    "cutlass_mla": _SM10X,
    "triton_mla": _ANY,
}
_OUTSIDE_THE_COMPILATION = (
    *("max-num-seqs", "kv-cache-memory-bytes", "gpu-memory-utilization", "disable-custom-all-reduce"),
    *("async-scheduling", "enable-prefix-caching", "stream-interval", "api-server-count"),
    *("long-prefill-token-threshold", "max-num-active-seqs", "max-num-scheduled-tokens"),
)


def reply(args, builds, model, sm, gib, minor=26):
    """The reply for a launch's flags. `model` has the `format`, `moe` and `max_length` of a checkpoint."""
    seqs, tokens = (1024, 8192) if gib > 70 else (256 if sm else 128, 2048)
    tokens = args.get("max-num-batched-tokens", tokens)
    seqs = args.get("max-num-seqs", min(seqs, tokens))
    compiled = args.get("compilation-config", {}).get("mode") != 0 and not args.get("enforce-eager")
    outside = set(_OUTSIDE_THE_COMPILATION) - ({"max-num-seqs"} if minor >= 36 else set())
    resolved = {
        "seqs": seqs,
        "tokens": tokens,
        "length": model.max_length,
        "compiled": compiled,
        "graph_mode": "FULL_AND_PIECEWISE" if compiled else "NONE",
        "graph_size": min(2 * seqs, 512),
        "compilation": json.dumps({k: v for k, v in args.items() if k not in outside}, sort_keys=True),
    }
    if not (builds and sm):
        return resolved
    native = "flashinfer_cutlass" if sm >= 100 else "marlin"
    linear = {"fp8": "cutlass", "int_weights": "marlin"}.get(model.format, native)
    try:
        kernels = {
            "linear": _kernel(args.get("linear-backend"), linear, _LINEAR.get(model.format), sm),
            "moe": model.moe and _kernel(args.get("moe-backend"), native, _MOE.get(model.format), sm),
            "attention": _attention(args.get("attention-backend", "").lower(), args.get("kv-cache-dtype", "auto"), sm),
        }
    except ValueError as error:
        return resolved | {"refusal": f"ValueError: {error}"}
    return resolved | {"kernels": {family: [kernel] for family, kernel in kernels.items() if kernel}}


def _kernel(wanted, automatic, gates, sm):
    if wanted in (None, automatic):
        return automatic
    if gates is not None and sm not in gates.get(wanted, ()):
        raise ValueError(f"{wanted} does not run these weights on SM {sm}.")
    return wanted


def _attention(wanted, cache, sm):
    gates = _ATTENTION | {"turboquant": _ANY} | (_MLA_ATTENTION if wanted else {})
    fitting = [
        name for name in ([wanted] if wanted else gates) if sm in gates.get(name, ()) and _reads(name, cache, sm)
    ]
    if not fitting or (cache == "nvfp4" and sm not in _SM10X):
        raise ValueError(f"{wanted or 'No backend'} is not valid for a cache of type {cache} on SM {sm}.")
    return fitting[0].upper()


def _reads(backend, cache, sm):
    if cache in ("auto", "float16", "bfloat16") or backend not in _ATTENTION:
        return True
    if "per_token_head" in cache:
        return backend == "triton_attn"
    if backend == "flash_attn":
        return cache in ("fp8", "fp8_e4m3") and sm in _HOPPER_AND_10X
    return cache.startswith("fp8") and sm >= 89 if backend == "triton_attn" else cache.startswith(("fp8", "nvfp4"))
