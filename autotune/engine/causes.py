"""Why a trial fails, and the log text that shows each cause."""

import textwrap
from enum import StrEnum
from typing import NamedTuple

from autotune.record import Record


class Cause(StrEnum):
    NONE = "none"
    WEIGHTS_OOM = "weights_oom"
    KV_CACHE_TOO_SMALL = "kv_cache_too_small"
    GPU_BUSY = "gpu_busy"
    GRAPH_CAPTURE_OOM = "graph_capture_oom"
    WARMUP_OOM = "warmup_oom"
    RUNTIME_OOM = "runtime_oom"
    INVALID_CONFIG = "invalid_config"
    UNSUPPORTED_BACKEND = "unsupported_backend"
    TOOLCHAIN = "toolchain"
    MULTI_GPU_COMM = "multi_gpu_comm"
    UNKNOWN_FLAG = "unknown_flag"
    MODEL_ACCESS = "model_access"
    MODEL_UNSUPPORTED = "model_unsupported"
    PORT_IN_USE = "port_in_use"
    CUDA_FAULT = "cuda_fault"
    HOST_OOM = "host_oom"
    DRIVER = "driver"
    BROKEN_INSTALL = "broken_install"
    DISK_FULL = "disk_full"
    TIMEOUT = "timeout"
    WRONG_OUTPUT = "wrong_output"
    MEMORY_GROWTH = "memory_growth"
    REQUEST_FAILED = "request_failed"
    WORKER_LOST = "worker_lost"
    UNKNOWN = "unknown"


OUT_OF_MEMORY = frozenset({Cause.GRAPH_CAPTURE_OOM, Cause.WARMUP_OOM, Cause.RUNTIME_OOM})
_INCURABLE = frozenset(
    {Cause.MODEL_ACCESS, Cause.MODEL_UNSUPPORTED, Cause.DRIVER, Cause.BROKEN_INSTALL, Cause.DISK_FULL}
)


_KERNEL_PACKAGES = "humming|flashinfer|flash_attn|deep_gemm|deep_ep|b12x|conch|cutlass|hpc"
MISSING_KERNELS = rf"No module named '(?:{_KERNEL_PACKAGES})"
"""The error of a missing kernel package. These are optional, so it is the cause only if it ended the boot."""
NO_DOWNLOAD = r"Artifact not found locally|Invalid checksums\.txt"
"""The errors of a FlashInfer kernel whose parts could not be downloaded."""
IN_CAPTURE = "stream is capturing", "error during capture"
"""The signs that an error came while a CUDA graph was being captured."""
ONLY_ENCODER_WEIGHTS = r"checkpoint: \{(?:'(?:\w+\.)?(?:vis|audio|multi_modal)[\w.]*',? ?)+\}"


class Failure(Record):
    cause: Cause
    evidence: str = ""
    """The line that shows it."""
    suspects: tuple[str, ...] = ()
    """The flags that the evidence points at."""
    traffic: str = ""
    """The kind of traffic that a server which had served did not survive."""

    @property
    def brief(self) -> str:
        """The start of the evidence. An error for want of memory goes on with advice, which is often wrong."""
        text = self.evidence.partition(". ")[0] if self.cause.endswith("_oom") else self.evidence
        return textwrap.shorten(text.rstrip(".") + "." * bool(text), 240, placeholder=" …", break_on_hyphens=False)

    @property
    def kernel_flag(self) -> str | None:
        """The flag of the one kind of kernel that failed, if that is known."""
        return self.suspects[0] if len(self.suspects) == 1 and self.suspects[0] in KERNEL_FRAMES else None

    @property
    def is_incurable(self) -> bool:
        """Whether no setting can help. A driver that is too old for one kernel may still run the others."""
        return self.cause in _INCURABLE and not self.kernel_flag


class Sign(NamedTuple):
    pattern: str
    cause: Cause
    suspects: tuple[str, ...] = ()


KERNEL_FRAMES = {
    "moe-backend": r"fused_moe|/experts/",
    "attention-backend": r"attention/backends/|vllm_flash_attn/|flashinfer/(?:prefill|decode|mla)",
    "linear-backend": r"kernels/linear/|scaled_mm|gemm_caller|flashinfer/gemm/|marlin|machete",
}
"""The flag that chooses a kernel, by the signs of that kernel in a traceback. The first that matches counts."""


def _signs(cause: Cause, *patterns: str, suspects: tuple[str, ...] = ()) -> list[Sign]:
    return [Sign(pattern, cause, suspects) for pattern in patterns]


# Patterns start with literal text, for speed. The reader turns RUNTIME_OOM into the cause that fits the phase.
SIGNS = [
    *_signs(Cause.UNKNOWN_FLAG, "error: unrecognized arguments:", "error: ambiguous option:"),
    *_signs(Cause.GPU_BUSY, "on startup is less than desired", "Error in memory profiling", "busy or unavailable"),
    *_signs(Cause.WEIGHTS_OOM, "Failed to load model - not enough GPU memory"),
    *_signs(
        Cause.KV_CACHE_TOO_SMALL,
        "No available memory for the cache blocks",
        "Cannot auto-fit max_model_len",
        "To serve at least one request with the model",
        "is larger than the maximum number of tokens that can be stored",
    ),
    *_signs(
        Cause.RUNTIME_OOM,
        "CUDA (?:driver )?(?:[Ee]rror: )?out of memory",
        "OutOfMemoryError",
        "CUBLAS_STATUS_ALLOC_FAILED",
        r"Cuda failure \d* ?'out of memory'",
        r"\[CUDA\]: out of memory",
        "CUDA driver error: device not ready",  # WSL2 reports a failed allocation so.
    ),
    *_signs(Cause.INVALID_CONFIG, "exceeds available Mamba cache blocks", suspects=("max-num-seqs",)),
    *_signs(Cause.INVALID_CONFIG, "assert num_cache_lines >= batch", suspects=("max-num-seqs",)),
    *_signs(
        Cause.INVALID_CONFIG,
        "must be <= max_num_batched_tokens",
        "must be greater than or equal to max_num_seqs",
        "is smaller than max_model_len",
        "Chunked MM input disabled but max_tokens_per_mm_item",
        suspects=("max-num-batched-tokens",),
    ),
    *_signs(Cause.INVALID_CONFIG, "is greater than the derived max_model_len", suspects=("max-model-len",)),
    *_signs(
        Cause.INVALID_CONFIG,
        "must be divisible by tensor parallel size",
        "is larger than the number of available GPUs",
        "is not divisible by (?:group_size|weight quantization)",
        suspects=("tensor-parallel-size",),
    ),
    *_signs(
        Cause.INVALID_CONFIG,
        # This comes before the same line as a sign of an unsupported model.
        rf"Following weights were not initialized from {ONLY_ENCODER_WEIGHTS}",
        suspects=("language-model-only",),
    ),
    *_signs(
        Cause.INVALID_CONFIG,
        "KV cache specs to one unified type",
        suspects=("kv-transfer-config", "kv-offloading-size"),
    ),
    *_signs(Cause.INVALID_CONFIG, "The supplied chat template", suspects=("chat-template",)),
    *_signs(Cause.INVALID_CONFIG, "Bfloat16 is only supported on GPUs", suspects=("dtype",)),
    *_signs(Cause.INVALID_CONFIG, "Quantization method specified in the model", suspects=("quantization",)),
    *_signs(
        Cause.INVALID_CONFIG,
        "error: argument -",
        "are mutually exclusive",
        "should be consistent with",
        "can only be set with --",
    ),
    *_signs(
        Cause.UNSUPPORTED_BACKEND,
        "is not valid for this configuration",
        "No valid attention backend found",
        suspects=("attention-backend", "kv-cache-dtype"),
    ),
    *_signs(
        Cause.UNSUPPORTED_BACKEND,
        "kv-cache is not supported",
        "KV cache (?:is not supported|on \\w+ requires|requires)",
        "type fp8e4nv not supported",
        "Workspace is locked but allocation from 'turboquant",
        suspects=("kv-cache-dtype", "attention-backend"),
    ),
    *_signs(
        Cause.UNSUPPORTED_BACKEND,
        "does not support the deployment configuration",
        "MoE backend supports the deployment configuration",
        r"moe_backend='\w+' is not supported",
        suspects=("moe-backend",),
    ),
    *_signs(
        Cause.UNSUPPORTED_BACKEND,
        "was requested but no '",
        "Failed to find a kernel that can implement",
        "Forced NVFP4 kernel",
        suspects=("linear-backend",),
    ),
    *_signs(
        Cause.UNSUPPORTED_BACKEND,
        "is not supported for the current GPU",
        "no kernel image is available",
        "out of resource: shared memory",
        r"cutlass_\w*gemm\w*[^\n]{0,200}Error (?:Internal|Not Supported)",
        "CUBLAS_STATUS_NOT_SUPPORTED",
        "UVA is not available",
    ),
    *_signs(
        Cause.TOOLCHAIN,
        "Could not find nvcc",
        "nvcc(?: fatal|: not found)",
        "No supported CUDA architectures found",
        "FlashInfer requires GPUs with sm75",
        "Ninja build failed",
        NO_DOWNLOAD,
        "Failed to find C compiler",
        "InvalidCxxCompiler",
        "CppCompileError",
        r"fatal error: \S+: No such file",
        "No such file or directory: '(?:ninja|nvcc|gcc)'",
        "ptxas fatal",
        r"Assertion error \(\S*(?:jit|deep_?gemm)",
        "NVCC compilation failed",
        r"cannot find -l\w+",
        "unsupported GNU version",
        "CUDA compiler and CUDA toolkit headers are incompatible",
        r"CalledProcessError: Command .{0,80}(?:gcc|g\+\+|/cc'|nvcc|ninja|ptxas)",
    ),
    *_signs(
        Cause.MULTI_GPU_COMM,
        "NCCL (?:error|WARN Error)",
        "Watchdog caught collective operation timeout",
        "DistBackendError",
        "DistNetworkError(?!.*(?i:address already in use))",
        "peer access is not supported",
        r"custom_all_reduce\.cuh?:\d+",
        r"SemLock\._rebuild",
        "Insufficient space in /dev/shm",
    ),
    *_signs(
        Cause.BROKEN_INSTALL,
        "undefined symbol: ",
        r"ImportError: \S+\.so[.\d]*: cannot open shared object",
        r"ImportError: [^\n]*version `(?:GLIBC|CXXABI)",
        r"ModuleNotFoundError: No module named '(?:vllm|torch|transformers|triton)\b",
        # A package that is there and lacks a module is of another release than vLLM needs.
        rf"ModuleNotFoundError: No module named '(?!{_KERNEL_PACKAGES}|transformers_modules)\w+\.\w",
        r"ImportError: cannot import name '\w+' from '(?:vllm|torch|transformers|huggingface_hub)",
        r"operator torchvision::\w+ does not exist",
        r"_OpNamespace' '_\w*C' object has no attribute",
    ),
    *_signs(
        Cause.MODEL_ACCESS,
        "GatedRepoError",
        "RepositoryNotFoundError",
        "RevisionNotFoundError",
        "LocalEntryNotFoundError",
        "HFValidationError",
        "Invalid repository ID or local directory",
        "You are trying to access a gated repo",
        "is not a local folder and is not a valid model",
        "We couldn't connect to",
        "Cannot find any model weights",
        "SafetensorError: Error while deserializing header",
        "Couldn't instantiate the backend tokenizer",
    ),
    *_signs(
        Cause.MODEL_UNSUPPORTED,
        "Transformers does not recognize this architecture",
        "are not supported for now",
        "There is no module or parameter named",
        "Unknown quantization method",
        "Tried to load weights of size",
        r"Attempted to load weight \(",
        "size mismatch for ",
        "Following weights were not initialized from checkpoint",
        r"assert (?:param\w*|self)\.\S*shape == loaded_weight",
        "contains custom code which must be executed",
    ),
    *_signs(Cause.PORT_IN_USE, "ddress already in use", "port is already allocated"),
    *_signs(
        Cause.CUDA_FAULT,
        "an illegal (?:memory access|instruction)",
        "device-side assert triggered",
        "misaligned address",
        "unspecified launch failure",
        "CUBLAS_STATUS_(?:EXECUTION_FAILED|INTERNAL_ERROR)",
    ),
    *_signs(
        Cause.HOST_OOM,
        r"Failed core proc\(s\): \{'\w+': -9",
        r"FAILED: \[code=137\]",
        "exited with code 137",
        "Killed(?: signal terminated program|\n)",
        "Cannot allocate memory",
        "DefaultCPUAllocator: (?:can't|not enough)",
        "std::bad_alloc",
        "OOMKilled",
    ),
    *_signs(
        Cause.DRIVER,
        "PTX was compiled with an unsupported toolchain",
        "CUDA driver version is insufficient",
        "The NVIDIA driver on your system is too old",
        "Found no NVIDIA driver",
        "No CUDA GPUs are available",
        "Failed to infer device type",
        "Driver/library version mismatch",
        "unsupported display driver",
        "forward compatibility was attempted",
        "unsatisfied condition: cuda",
        "could not select device driver",
        "uncorrectable ECC error",
        "GPU is lost",
    ),
    *_signs(Cause.DISK_FULL, r"\[Errno 28\] No space left on device"),
    *_signs(Cause.TIMEOUT, "Timed out waiting for engine core", r"RPC call to \S+ timed out"),
]
