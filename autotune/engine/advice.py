"""What to change, for each cause of failure."""

from autotune.engine.causes import Cause, Failure
from autotune.engine.facts import Facts
from autotune.engine.removed import REMOVED_FLAGS

_ADVICE = {
    Cause.NONE: "Nothing to fix: the log shows no failure.",
    Cause.WEIGHTS_OOM: "The weights do not fit. Free the GPU, raise --tensor-parallel-size, add "
    "--cpu-offload-gb, or take a smaller checkpoint. Lowering --gpu-memory-utilization frees nothing for them.",
    Cause.KV_CACHE_TOO_SMALL: "Make room for the KV cache: lower --max-num-seqs and --max-num-batched-tokens, "
    "use --kv-cache-dtype fp8, or raise --gpu-memory-utilization. --max-model-len auto takes what fits.",
    Cause.GPU_BUSY: "Another process holds GPU memory. Stop it (nvidia-smi lists it), or lower "
    "--gpu-memory-utilization.",
    Cause.GRAPH_CAPTURE_OOM: "CUDA graphs need memory beside the cache. Lower --gpu-memory-utilization by a "
    "point or two, or lower --max-cudagraph-capture-size. There is no need for --enforce-eager.",
    Cause.WARMUP_OOM: "The warm-up step ran out of memory. Lower --max-num-seqs to your real concurrency, "
    "then --max-num-batched-tokens, then --gpu-memory-utilization. For a multimodal model used for text, "
    "add --language-model-only.",
    Cause.RUNTIME_OOM: "A request needed memory that the boot had not reserved. Lower "
    "--gpu-memory-utilization or --max-num-batched-tokens, and test with a prompt of full length.",
    Cause.INVALID_CONFIG: "vLLM refused this combination of flags. Change the one that the line names.",
    Cause.UNSUPPORTED_BACKEND: "This kernel does not run on this GPU with this checkpoint. Leave the choice "
    "to vLLM, or name another.",
    Cause.TOOLCHAIN: "A kernel could not be compiled. Point CUDA_HOME at a CUDA toolkit that knows this GPU, "
    "install a C compiler, or avoid FlashInfer: VLLM_USE_FLASHINFER_SAMPLER=0 and another --attention-backend.",
    Cause.MULTI_GPU_COMM: "The GPUs could not talk to each other. Try NCCL_P2P_DISABLE=1, then "
    "--disable-custom-all-reduce.",
    Cause.UNKNOWN_FLAG: "This vLLM does not have the flag. Remove it, or check its spelling.",
    Cause.MODEL_ACCESS: "The model could not be read. Check its name; for a gated one, accept its terms and "
    "set HF_TOKEN. No flag helps.",
    Cause.MODEL_UNSUPPORTED: "This vLLM cannot load the model. Move to a release that knows its architecture, "
    "or add --trust-remote-code if the line asks for it.",
    Cause.PORT_IN_USE: "The port is taken. Stop the server that holds it, or choose another --port.",
    Cause.CUDA_FAULT: "A kernel crashed; memory was not short. Remove --speculative-config if there is one, "
    "then try a lower --max-num-seqs or another --attention-backend.",
    Cause.HOST_OOM: "The host ran out of RAM (dmesg confirms it). If kernels were compiling, set MAX_JOBS=4; "
    "otherwise add RAM or swap. GPU memory flags do not help.",
    Cause.DRIVER: "The NVIDIA driver is missing or older than this build of vLLM needs. Update it, or install "
    "a build for its CUDA version. A container must be given the GPUs.",
    Cause.DISK_FULL: "The disk is full. Free space where the model and compile caches are kept.",
    Cause.TIMEOUT: "The server stopped making progress. A first boot that compiles may need a higher "
    "VLLM_ENGINE_READY_TIMEOUT_S; a hang with several GPUs often needs NCCL_P2P_DISABLE=1.",
    Cause.WRONG_OUTPUT: "The server ran, but its answers differ from the baseline's. Do not use this setting.",
    Cause.REQUEST_FAILED: "The server refused or cut short a request. Check that the workload fits --max-model-len.",
    Cause.WORKER_LOST: "The process that ran the trial was lost. Check that machine's memory and logs.",
    Cause.UNKNOWN: "This error is not one that autotune knows. The line shown is the first that failed.",
}


def advise(failure: Failure | None, facts: Facts) -> str:
    if failure is None:
        return _ADVICE[Cause.NONE]
    return _specific(failure, facts) or _ADVICE[failure.cause]


def _specific(failure: Failure, facts: Facts) -> str:
    usual = _ADVICE[failure.cause]
    match failure.cause:
        case Cause.KV_CACHE_TOO_SMALL if facts.estimated_max_model_len:
            return f"Set --max-model-len to {facts.estimated_max_model_len} or less. Or: {usual}"
        case Cause.GPU_BUSY if facts.max_gpu_memory_utilization:
            return f"{usual[:-1]} to {facts.max_gpu_memory_utilization} or less."
        case Cause.INVALID_CONFIG if "max-num-seqs" in failure.suspects:
            limit = f" to {facts.max_num_seqs_limit} or less" if facts.max_num_seqs_limit else ""
            return f"Each sequence needs a Mamba cache block, and there are too few. Lower --max-num-seqs{limit}."
        case Cause.INVALID_CONFIG if facts.min_max_num_batched_tokens:
            return f"Raise --max-num-batched-tokens to {facts.min_max_num_batched_tokens} or more."
        case Cause.INVALID_CONFIG | Cause.UNSUPPORTED_BACKEND if failure.suspects:
            return f"{usual} Look at {' and '.join('--' + flag for flag in failure.suspects)}."
        case Cause.TOOLCHAIN if facts.min_cuda_toolkit:
            return f"The CUDA toolkit is too old for this GPU. Point CUDA_HOME at {facts.min_cuda_toolkit} or later."
        case Cause.MULTI_GPU_COMM if "/dev/shm" in failure.evidence:
            return "Shared memory is too small; the disk is not full. Use --ipc=host or a larger --shm-size."
        case Cause.UNKNOWN_FLAG if facts.flags:
            return " ".join(
                f"{flag}: {REMOVED_FLAGS.get(flag.lstrip('-'), 'remove it, or check its spelling')}."
                for flag in facts.flags
            )
        case Cause.MODEL_ACCESS if facts.path:
            return f"{facts.path} does not exist where vLLM runs. Fix the path, or the container's mount."
    return ""
