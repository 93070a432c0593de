"""The names of kernels and cache types. Which of them run where is for vLLM to say, in a dry run or a boot."""

import re

from autotune.hardware.checkpoint import Checkpoint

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
BUILT_IN_A_MINUTE = ("humming",)
"""The kernels that are built for each shape of layer on first use, in about a minute."""
NVFP4_BY_VARIABLE = ("cutlass", "marlin", "flashinfer_cutlass", "flashinfer_trtllm", "flashinfer_cudnn")
"""The NVFP4 kernels that releases without --linear-backend select by an environment variable."""
KERNEL_KNOBS = {"linear-backend": "linear", "moe-backend": "moe", "attention-backend": "attention"}
"""The flags that select a kernel, each with the name of its kind of layer in the log's facts."""


def why_not_attention(backend: str, checkpoint: Checkpoint) -> str:
    """Why a backend is for another kind of attention than the model has, as its name shows. Empty if it may fit."""
    if not checkpoint.layers or backend.upper() in ("AUTO", "CUSTOM"):
        return ""
    for word, kind, has in (("MLA", "MLA", checkpoint.mla), ("MLA_SPARSE", "sparse MLA", checkpoint.sparse)):
        if (word in backend.upper()) != has:
            return f"is not for {kind}, which the model has" if has else f"is for {kind}, which the model does not have"
    return ""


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
