"""The environment variables that vLLM and its libraries read."""

import re

DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")
_SETTINGS = re.compile(
    r"(VLLM|NCCL|CUDA|CUBLAS\w*|CUDNN|CUTE|CUTLASS|NVSHMEM|NVIDIA|PYTORCH|TORCH\w*|TRITON|TILELANG|FLASHINFER|FLASH|FLA"
    r"|DG|HUMMING|XFORMERS|XGRAMMAR|OUTLINES|HF|HUGGING\w*|MODELSCOPE|TRANSFORMERS|TOKENIZERS|SAFETENSORS|TIKTOKEN|RUNAI"
    r"|LMCACHE|NIXL|OMP|GOMP|MKL|KMP|OPENBLAS|ONEDNN|DNNL|NUMBA|RAYON|MALLOC|GLOO|UCX|OTEL)_\w+"
    r"|MAX_JOBS|NVCC_THREADS|XDG_CACHE_HOME|DO_NOT_TRACK|PYTHONHASHSEED|(?i:(https?|all|no)_proxy)"
)
_OF_THE_INSTALL = re.compile(
    r"LD_\w+|PYTHONPATH|CUDA_(HOME|PATH|ROOT)|CC|CXX|CPATH|C(PLUS)?_INCLUDE_PATH|LIBRARY_PATH|TRITON_\w+_PATH"
)
_OF_DOWNLOADS = re.compile(
    r"HF_(HUB_(?!CACHE)|XET_|ENDPOINT|DATASETS_OFFLINE)\w*|TRANSFORMERS_OFFLINE|(?i:(https?|all|no)_proxy)"
)
# NVIDIA's images describe themselves in these, which nothing reads once a container runs.
_LABELS = re.compile(r"NVIDIA_(?!TF32|VISIBLE)\w+|(CUDA|CUBLAS\w*|CUDNN|NCCL|NVSHMEM|PYTORCH)(_BUILD|_DRIVER)?_VERSION")


def bears_on_vllm(name: str) -> bool:
    return bool(_SETTINGS.fullmatch(name) or locates_install(name)) and not _LABELS.fullmatch(name)


def locates_install(name: str) -> bool:
    """Whether the variable says where the host's libraries and compilers are, and so means nothing in a container."""
    return bool(_OF_THE_INSTALL.fullmatch(name))


def is_setting(name: str) -> bool:
    """Whether the variable may change how a server performs, and not only where it finds its libraries or its model."""
    return bears_on_vllm(name) and not (locates_install(name) or _OF_DOWNLOADS.fullmatch(name))
