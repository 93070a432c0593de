"""What to change, for each cause of failure."""

import re

from autotune.engine.causes import NO_DOWNLOAD, ONLY_ENCODER_WEIGHTS, Cause, Failure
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
    Cause.UNSUPPORTED_BACKEND: "This kernel does not run on this GPU with this checkpoint. If you chose it, "
    "leave the choice to vLLM; if vLLM chose it, name another.",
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
    Cause.BROKEN_INSTALL: "This install of vLLM does not match its PyTorch or its CUDA libraries. Reinstall them "
    "together in a new environment, or take another image. No flag helps.",
    Cause.DISK_FULL: "The disk is full. Free space where the model and compile caches are kept.",
    Cause.TIMEOUT: "The server stopped making progress. A first boot that compiles may need a higher "
    "VLLM_ENGINE_READY_TIMEOUT_S; a hang with several GPUs often needs NCCL_P2P_DISABLE=1.",
    Cause.WRONG_OUTPUT: "The server ran, but its answers are garbled or too far from the baseline's. Do not use this "
    "setting.",
    Cause.MEMORY_GROWTH: "The server's memory keeps growing, so it would run out in the end. Remove "
    "--speculative-config if there is one, then try another --attention-backend or another release of vLLM.",
    Cause.REQUEST_FAILED: "The server refused or cut short a request. Check that the workload fits --max-model-len.",
    Cause.WORKER_LOST: "The process that ran the trial was lost. Check that machine's memory and logs.",
    Cause.UNKNOWN: "This error is not one that autotune knows. The line shown is the first that failed.",
}
_BY_EVIDENCE = {
    ONLY_ENCODER_WEIGHTS: "This checkpoint ships no weights for its image or audio encoder. Add --language-model-only.",
    NO_DOWNLOAD: "FlashInfer could not download a kernel. Install flashinfer-cubin, or run `vllm download-kernels` "
    "where there is a network, or name another kernel, such as with --moe-backend triton.",
    "one unified type": "A KV connector turns off the cache manager that this model needs. Remove "
    "--kv-transfer-config or --kv-offloading-size.",
    "Workspace is locked": "TurboQuant and speculation do not work together in this vLLM. Take another "
    "--kv-cache-dtype, or remove --speculative-config.",
    "backend tokenizer": "The model's tokenizer is missing or incomplete. Download its files too, or name it with "
    "--tokenizer.",
    "deserializing header": "A file of the weights is damaged or incomplete. Download the model again.",
    "/dev/shm": "Shared memory is too small; the disk is not full. Use --ipc=host or a larger --shm-size.",
    "custom_all_reduce": "vLLM's own all-reduce failed between these cards. Add --disable-custom-all-reduce, or take "
    "expandable_segments out of PYTORCH_CUDA_ALLOC_CONF.",
    "SemLock": "A worker cannot see its parent's semaphore in /dev/shm. Across hosts, use "
    "--distributed-executor-backend ray; on one host, check that nothing cleans /dev/shm.",
    "UVA is not": "Pinned memory is off, as it is under WSL2. Set VLLM_WSL2_ENABLE_PIN_MEMORY=1, or "
    "VLLM_USE_V2_MODEL_RUNNER=0.",
    "device not ready": "An allocation failed, which WSL2 words like this; the driver's version is not the cause. Take "
    "expandable_segments out of PYTORCH_CUDA_ALLOC_CONF, free the GPU, or take a smaller checkpoint.",
    "chat template": "The file of --chat-template does not exist where vLLM runs. Give its full path, mount it in a "
    "container, or drop the flag.",
    r"Assertion error \(": "DeepGEMM could not build or load its kernel. Set VLLM_USE_DEEP_GEMM=0, or clear its cache "
    "and point CUDA_HOME at a complete CUDA toolkit.",
    "load weight|size mismatch|loaded_weight|not initialized from": "This vLLM cannot load this checkpoint: its "
    "weights have other shapes than the model's code expects. Take another quantization of it, or another vLLM.",
    "unified memory": "The GPU shares the host's memory, and the boot was stopped before it froze the machine. Lower "
    "--gpu-memory-utilization, and set MAX_JOBS=2 if kernels were compiling.",
}
"""Advice that the deciding line calls for, by a pattern in it."""
_MISSING_MODULE = re.compile(r"No module named '([\w.]+)'")


def advise(failure: Failure | None, facts: Facts) -> str:
    if failure is None:
        return _ADVICE[Cause.NONE]
    by_evidence = (advice for pattern, advice in _BY_EVIDENCE.items() if re.search(pattern, failure.evidence))
    return (
        (failure.cause is not Cause.UNKNOWN and next(by_evidence, ""))
        or _specific(failure, facts)
        or _ADVICE[failure.cause]
    )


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
        case Cause.DRIVER if failure.kernel_flag:
            return (
                "The NVIDIA driver is too old for this kernel, and a newer driver would bring it back. Until then, "
                f"name another with --{failure.kernel_flag}."
            )
        case Cause.INVALID_CONFIG | Cause.UNSUPPORTED_BACKEND if failure.suspects:
            return f"{usual} Look at {' and '.join('--' + flag for flag in failure.suspects)}."
        case Cause.UNSUPPORTED_BACKEND | Cause.UNKNOWN if missing := _MISSING_MODULE.search(failure.evidence):
            return (
                f"The Python module {missing[1]} is not installed where vLLM runs. Install it there, or drop the "
                "setting that needs it."
            )
        case Cause.TOOLCHAIN if facts.min_cuda_toolkit:
            return f"The CUDA toolkit is too old for this GPU. Point CUDA_HOME at {facts.min_cuda_toolkit} or later."
        case Cause.BROKEN_INSTALL if "no kernel image" in failure.evidence:
            return "This build of PyTorch has no code for this GPU. Install a build, or an image, made for the card."
        case Cause.WARMUP_OOM | Cause.GRAPH_CAPTURE_OOM if facts.weights_fill_the_share:
            return (
                f"The weights alone ({facts.weights_gib} GiB) exceed the memory share of this card, so lower batch "
                "limits or a lower share cannot help. Take a smaller checkpoint, raise --tensor-parallel-size, or add "
                "--cpu-offload-gb."
            )
        case Cause.UNKNOWN_FLAG if facts.flags:
            return " ".join(
                f"{flag}: {REMOVED_FLAGS.get(flag.lstrip('-'), 'remove it, or check its spelling')}."
                for flag in facts.flags
            )
        case Cause.MODEL_ACCESS if facts.path:
            return f"{facts.path} does not exist where vLLM runs. Fix the path, or the container's mount."
    return ""
