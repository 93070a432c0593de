"""Which kernels can run where, as read from the sources of vLLM 0.19 to 0.35.

A name that is not listed here is unknown rather than invalid: it gets a boot.
"""

import re
from collections.abc import Container

from autotune.hardware.checkpoint import Checkpoint

_Gates = dict[str, Container[int]]

_ANY, _FROM_75, _FROM_80, _FROM_89 = range(200), range(75, 200), range(80, 200), range(89, 200)
_HOPPER, _BLACKWELL, _SM10X, _SM12X = range(90, 91), range(100, 200), range(100, 110), range(120, 130)
_FROM_90, _HOPPER_AND_10X = range(90, 200), range(90, 110)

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
_FP8_LINEAR: _Gates = {"flashinfer_cutlass": _BLACKWELL, "cutlass": _FROM_89, "marlin": _FROM_75, "humming": _FROM_75}
_LINEAR: dict[str, _Gates] = {
    "nvfp4": _NVFP4_LINEAR,
    "fp8": _FP8_LINEAR | {"torch": _FROM_89},
    "fp8_block": _FP8_LINEAR | {"cutlass": _FROM_90, "deep_gemm": _FROM_90, "triton": _FROM_89},
    "int_weights": {"machete": _HOPPER, "marlin": _FROM_75, "exllama": _ANY, "triton": _ANY, "humming": _FROM_75},
    "int8": {"cutlass": _FROM_75, "triton": _ANY, "humming": _FROM_75},
    "mxfp4": {},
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
    "fp8": _FP8_MOE,
    "fp8_block": _FP8_MOE | {"deep_gemm": _FROM_90},
    "mxfp4": _QUANTIZED_MOE | {"triton": _HOPPER_AND_10X, "deep_gemm": _SM10X, "b12x": _SM12X},
    "int_weights": {"marlin": _FROM_75, "humming": _FROM_75, "flashinfer_trtllm": _SM10X, "triton": _ANY},
    "none": _FLASHINFER_MOE | {"triton": _ANY},
}
_ATTENTION: _Gates = {"flash_attn": _FROM_80, "flashinfer": _FROM_80, "triton_attn": _ANY}
_MLA_ATTENTION: _Gates = {
    "flash_attn_mla": _HOPPER,
    "flashmla": _HOPPER_AND_10X,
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
    "mxfp4": "MXFP4",
    "fp8": "FP8",
    "fp8_block": "block-wise FP8",
    "int_weights": "AWQ, GPTQ or other integer",
    "int8": "INT8",
    "none": "unquantized",
}
WEIGHT_ONLY = ("marlin", "humming")
"""These kernels read quantized weights and compute in 16 bits."""
NVFP4_BY_VARIABLE = ("cutlass", "marlin", "flashinfer_cutlass", "flashinfer_trtllm", "flashinfer_cudnn")
"""Releases without --linear-backend take these from a variable."""
KERNEL_KNOBS = {"linear-backend": "linear", "moe-backend": "moe", "attention-backend": "attention"}
"""Each with the layer that the log names."""


def why_not(knob: str, value: str, checkpoint: Checkpoint, sm: int) -> str:
    """Why the kernel cannot serve this checkpoint on this GPU; empty if it may."""
    if knob == "attention-backend":
        mla = checkpoint.attention == "mla"
        gates, subject = (_MLA_ATTENTION, "MLA") if mla else (_ATTENTION, "attention other than MLA")
    elif checkpoint.format in (table := _LINEAR if knob == "linear-backend" else _MOE):
        gates, subject = table[checkpoint.format], f"{_FORMAT_NAMES[checkpoint.format]} weights"
    else:
        return ""
    if value not in _KNOWN[knob]:
        return ""
    if value not in gates:
        return f"has no kernel for {subject}"
    return "" if sm in gates[value] else f"does not run {subject} on SM {sm}"


def auto_computes_natively(checkpoint: Checkpoint, sm: int) -> bool:
    """Whether vLLM's own choice is made for arithmetic: in the checkpoint's format, or Hopper's Machete."""
    needed = {"fp8": 89, "fp8_block": 89, "nvfp4": 100, "mxfp4": 100}.get(checkpoint.format)
    return sm == 90 if checkpoint.format == "int_weights" else bool(needed and sm >= needed)


def attention_accepts(backend: str, kv_dtype: str, sm: int) -> bool:
    if not is_quantized_kv(kv_dtype):
        return True
    if backend == "flash_attn":
        return kv_dtype in ("fp8", "fp8_e4m3") and sm in _HOPPER_AND_10X
    if backend == "triton_attn":
        return not kv_dtype.startswith("fp8") or sm >= 89
    return backend != "flashinfer" or "per_token_head" not in kv_dtype


def is_quantized_kv(dtype: str) -> bool:
    return dtype not in ("auto", "float16", "bfloat16", "float32")


def kv_dtype_bytes(dtype: str) -> float:
    """Per cached number, for the quantized types."""
    return 0.56 if re.search("[a-z][34]", dtype.replace("e4m3", "")) else 1.0


def is_kernel(value: str, logged: str) -> bool:
    """Whether a flag's value names the kernel in a log, as `marlin` does `MarlinNvFp4LinearKernel`."""
    name = logged.lower().replace("vllm_", "")
    parts = value.lower().split("_")
    return all(part in name for part in parts) and ("flashinfer" in name) == ("flashinfer" in parts)
