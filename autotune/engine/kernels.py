"""Which kernels can run where, as read from the sources of vLLM 0.19 to 0.35.

A name that is not listed here is unknown rather than invalid: it gets a boot.
"""

import re
from collections.abc import Container

from autotune.hardware.checkpoint import Checkpoint

_Gates = dict[str, Container[int]]

_ANY, _FROM_75, _FROM_80, _FROM_89 = range(200), range(75, 200), range(80, 200), range(89, 200)
_HOPPER, _BLACKWELL, _SM10X, _SM12X = range(90, 91), range(100, 200), range(100, 110), range(120, 130)
_FROM_90, _HOPPER_AND_10X, _HOPPER_TO_12X = range(90, 200), range(90, 110), range(90, 130)

_NVFP4_LINEAR: _Gates = {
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
_WEIGHT_ONLY: _Gates = {"marlin": _FROM_75, "humming": _FROM_75, "b12x": _SM12X}
_FP8_LINEAR: _Gates = _WEIGHT_ONLY | {"flashinfer_cutlass": _BLACKWELL, "cutlass": _FROM_89}
_LINEAR: dict[str, _Gates] = {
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
_FLASHINFER_MOE: _Gates = {"flashinfer_trtllm": _SM10X, "flashinfer_cutlass": _FROM_90}
_QUANTIZED_MOE: _Gates = _FLASHINFER_MOE | {"marlin": _FROM_75, "humming": _FROM_75}
_FP8_MOE: _Gates = _QUANTIZED_MOE | {"triton": _FROM_89, "cutlass": _HOPPER_AND_10X}
_MOE: dict[str, _Gates] = {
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
_ATTENTION: _Gates = {"flash_attn": _FROM_80, "flashinfer": _FROM_80, "triton_attn": _ANY, "b12x": _SM12X}
_MLA_ATTENTION: _Gates = {
    "flash_attn_mla": _HOPPER,
    "flashmla": _HOPPER,
    "flashinfer_mla": _SM10X,
    "cutlass_mla": _SM10X,
    "triton_mla": _ANY,
}
_KNOWN = {
    "linear-backend": {name for gates in _LINEAR.values() for name in gates},
    "moe-backend": {name for gates in _MOE.values() for name in gates},
    "attention-backend": {*_ATTENTION, *_MLA_ATTENTION},
}
_FORMAT_NAMES = {
    "nvfp4": "NVFP4",
    "nvfp4_a16": "weight-only NVFP4",
    "mxfp4": "MXFP4",
    "fp8": "FP8",
    "fp8_block": "block-wise FP8",
    "int_weights": "AWQ, GPTQ or other integer",
    "int8": "INT8",
    "none": "unquantized",
}
SCHEMES = {
    "nvfp4": "nvfp4_w4a4",
    "nvfp4_a16": "nvfp4_w4a16",
    "mxfp4": "mxfp4",
    "fp8": "fp8_w8a8",
    "fp8_block": "fp8_block_w8a8",
    "int_weights": "mixed_precision",
    "int8": "int8_w8a8",
}
"""Each format's key in `linear_backend_per_quant`."""
WEIGHT_ONLY = ("marlin", "humming")
"""The kernels that read quantized weights and compute in 16 bits."""
NVFP4_BY_VARIABLE = ("cutlass", "marlin", "flashinfer_cutlass", "flashinfer_trtllm", "flashinfer_cudnn")
"""The NVFP4 kernels that releases without --linear-backend select by an environment variable."""
KERNEL_KNOBS = {"linear-backend": "linear", "moe-backend": "moe", "attention-backend": "attention"}
"""The flags that select a kernel, each with the name of its kind of layer in the log's facts."""


def why_not(knob: str, value: str, checkpoint: Checkpoint, sm: int) -> str:
    """Why the kernel cannot serve this checkpoint on this GPU; empty if it may."""
    if value not in _KNOWN[knob]:
        return ""
    if knob == "attention-backend":
        mla = checkpoint.attention == "mla"
        return _why_not_for(value, *((_MLA_ATTENTION, "MLA") if mla else (_ATTENTION, "attention other than MLA")), sm)
    if knob == "linear-backend":
        table, formats = _LINEAR, checkpoint.linear_formats or (checkpoint.format,)
    else:
        table, formats = _MOE, (checkpoint.expert_format or checkpoint.format,)
    # Among mixed formats a kernel takes the layers that it can, and vLLM chooses for the others.
    reasons = [_why_not_for(value, table[f], f"{_FORMAT_NAMES[f]} weights", sm) if f in table else "" for f in formats]
    return ", and ".join(reasons) if all(reasons) else ""


def _why_not_for(value: str, gates: _Gates, subject: str, sm: int) -> str:
    if value not in gates:
        return f"has no kernel for {subject}"
    return "" if sm in gates[value] else f"does not run {subject} on SM {sm}"


def auto_computes_natively(checkpoint: Checkpoint, sm: int) -> bool:
    """Whether vLLM's default kernel is compute-optimized: native to the checkpoint's format, or Machete on Hopper."""
    needed = {"fp8": 89, "fp8_block": 89, "nvfp4": 100, "mxfp4": 100}.get(checkpoint.format)
    return sm == 90 if checkpoint.format == "int_weights" else bool(needed and sm >= needed)


def attention_accepts(backend: str, kv_dtype: str, sm: int) -> bool:
    if not is_quantized_kv(kv_dtype) or backend not in _ATTENTION:
        return True
    if "per_token_head" in kv_dtype:
        return backend == "triton_attn" and (not kv_dtype.startswith("fp8") or sm >= 89)
    if backend in ("flash_attn", "b12x"):
        return kv_dtype in ("fp8", "fp8_e4m3") and (backend == "b12x" or sm in _HOPPER_AND_10X)
    if backend == "triton_attn":
        return kv_dtype.startswith("fp8") and sm >= 89
    return kv_dtype.startswith(("fp8", "nvfp4"))


def attention_for(kv_dtype: str, sm: int) -> str:
    """The backend that vLLM turns to for a cache type: the first of its list that accepts it."""
    return next((backend for backend in _ATTENTION if attention_accepts(backend, kv_dtype, sm)), "turboquant")


def why_not_cache(kv_dtype: str, checkpoint: Checkpoint, sm: int, nvfp4_on_any_card: bool) -> str:
    if not re.match("nvfp4$|turboquant|int[48]_per", kv_dtype):
        return ""
    if checkpoint.attention == "mla":
        return "has no kernel for MLA"
    runs = kv_dtype != "nvfp4" or sm in (_FROM_80 if nvfp4_on_any_card else _SM10X)
    return "" if runs else f"does not run on SM {sm} in this vLLM"


def linear_kernels(form: str, sm: int) -> list[str]:
    return [kernel for kernel, cards in _LINEAR[form].items() if sm in cards]


def is_quantized_kv(dtype: str) -> bool:
    return dtype not in ("auto", "float16", "bfloat16", "float32")


def kv_dtype_bytes(dtype: str) -> float:
    """The bytes for each element of a KV cache of this quantized type."""
    bits = [int(digit) for digit in re.findall(r"(?:[kv_]|fp|int)([2348])", re.sub(r"e\dm\d|over\d", "", dtype))] or [8]
    # Formats under a byte keep a scale for each small group of numbers.
    return min(sum(bits) / len(bits) / 8 + 0.06, 1.0)


def is_kernel(value: str, logged: str) -> bool:
    """Whether a flag's value names the kernel in a log, as `marlin` does `MarlinNvFp4LinearKernel`."""
    if re.search("[a-z]Or[A-Z]|^TRITON_FLASH", logged):
        return False  # It switches between two kernels, and so is neither.
    name = re.sub("^trtllm", "flashinfer_trtllm", logged.lower().replace("vllm_", ""))
    name = re.sub("^flashinfer(?=experts|fp8|mxfp4)", "flashinfer_cutlass", name)
    parts = value.lower().split("_")
    return all(part in name for part in parts) and ("flashinfer" in name) == ("flashinfer" in parts)
