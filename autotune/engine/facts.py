"""What a boot's log says about memory, limits and the kernels that took effect."""

from pydantic import Field

from autotune.record import Record


class Facts(Record):
    """The values parsed from a boot's log, with None for those that it lacks. Memory is per GPU."""

    version: str | None = None
    max_model_len: int | None = None
    estimated_max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_seqs_limit: int | None = None
    max_num_batched_tokens: int | None = None
    min_max_num_batched_tokens: int | None = None
    block_size: int | None = None
    kv_cache_dtype: str | None = None
    tensor_parallel_size: int | None = None
    num_speculative_tokens: int | None = None

    gpu_total_gib: float | None = None
    free_gib: float | None = None
    requested_gib: float | None = None
    gpu_memory_utilization: float | None = None
    max_gpu_memory_utilization: float | None = None
    weights_gib: float | None = None
    activation_gib: float | None = None
    graph_gib: float | None = None
    graph_reserved_gib: float | None = None
    """The part of the memory share that vLLM set aside for graphs before it sized the cache."""
    kv_available_gib: float | None = None
    kv_needed_gib: float | None = None
    kv_cache_tokens: int | None = None
    kv_concurrency: float | None = None
    tried_to_allocate_mib: float | None = None

    kernels: dict[str, str] = Field(default_factory=dict)
    """The kernel chosen for each kind of layer: `attention`, `linear` and `moe`."""
    compile_seconds: float | None = None
    first_run_seconds: float | None = None
    """The duration of the first run after compiling, which builds the kernels that are not cached."""
    compiled_in_first_run: bool | None = None
    """Whether the model compiled during its first run, as those of Transformers do, and not ahead of it."""
    capture_seconds: int | None = None
    engine_seconds: float | None = None
    """The time from the loaded weights to a ready engine, which holds the three times above."""
    compile_cache_hit: bool | None = None

    fell_back: str | None = None
    """The chosen linear kernel, if vLLM replaced it for some layers and said so only in a warning."""

    backend: str | None = None
    flags: list[str] | None = None
    port: int | None = None
    path: str | None = None
    model_type: str | None = None
    http_status: int | None = None
    exit_code: int | None = None
    running_reqs: int | None = None
    min_cuda_toolkit: str | None = None
    shm_segment_bytes: int | None = None

    @property
    def weights_fill_the_share(self) -> bool:
        budget = (self.gpu_total_gib or 0) * (self.gpu_memory_utilization or 0.92)
        return 0 < budget <= (self.weights_gib or 0)

    @property
    def warm_up_seconds(self) -> float:
        """The engine's time outside compiling and graphs. It is a few seconds, unless kernels have to be built."""
        named = self.compile_seconds, self.first_run_seconds, self.capture_seconds
        return max((self.engine_seconds or 0) - sum(filter(None, named)), 0)

    @property
    def capacity(self) -> int | None:
        """The tokens that the cache holds. Version 0.19 understates its own figure for hybrid models."""
        if self.kv_cache_tokens and self.kv_concurrency and self.max_model_len:
            implied = int(self.kv_concurrency * self.max_model_len)
            return implied if implied > self.kv_cache_tokens * 1.05 else self.kv_cache_tokens
        return self.kv_cache_tokens


_N = r"[\d,]*\d"
_X = r"-?\d+(?:\.\d+)?"

_MAX_MODEL_LEN = rf"Using max model len (?P<max_model_len>{_N})"
_COMPILE_SECONDS = rf"torch\.compile (?:and [\w/ ]+ together )?(?:took|takes) (?P<compile_seconds>{_X}) s in total"
_FIRST_RUN = rf"Initial profiling/warmup run took (?P<first_run_seconds>{_X}) s"
FIRST_LINE_WINS = (_MAX_MODEL_LEN, _COMPILE_SECONDS, _FIRST_RUN)
"""Patterns whose first match counts, since a drafter logs the same lines after the model."""

# A group fills the field of its name, and as a rule the last line wins. Each pattern starts with literal text,
# which is what lets a regular expression skip through a gigabyte.
FACT_PATTERNS = [
    *FIRST_LINE_WINS,
    r"Initializing a V1 LLM engine \(v(?P<version>[^)]+)\)",
    rf"'port': (?P<port>{_N})",
    rf"'max_model_len': (?P<max_model_len>{_N})",
    rf"'max_num_seqs': (?P<max_num_seqs>{_N})",
    rf"'max_num_batched_tokens': (?P<max_num_batched_tokens>{_N})",
    rf"'gpu_memory_utilization': (?P<gpu_memory_utilization>{_X})",
    rf"'tensor_parallel_size': (?P<tensor_parallel_size>{_N})",
    rf"'num_speculative_tokens': (?P<num_speculative_tokens>{_N})",
    r"'kv_cache_dtype': '(?P<kv_cache_dtype>\w+)'",
    rf"Chunked prefill is enabled with max_num_batched_tokens=(?P<max_num_batched_tokens>{_N})",
    rf"Setting attention block size to (?P<block_size>{_N})",
    rf"Model loading took (?P<weights_gib>{_X}) ?Gi?B",
    r"warmup (?P<compiled_in_first_run>run together) took",
    r"Directly load (?P<compile_cache_hit>AOT|the compiled)",
    rf"Estimated CUDA graph memory: (?P<graph_reserved_gib>{_X}) GiB",
    rf"GiB \(actual\), (?P<graph_reserved_gib>{_X}) GiB \(estimated\)",
    rf"Graph capturing finished in (?P<capture_seconds>{_N}) secs, took (?P<graph_gib>{_X}) GiB",
    rf"init engine \(profile, create kv cache, warmup model\) took (?P<engine_seconds>{_X}) s",
    rf", (?P<activation_gib>{_X}) GiB for peak activation",
    rf"and (?P<graph_gib>{_X}) GiB for CUDAGraph memory",
    rf"Available KV cache memory: (?P<kv_available_gib>{_X}) GiB",
    rf"KV cache blocks \((?P<kv_available_gib>{_X}) GiB\) fit within",
    rf"PU KV cache size: (?P<kv_cache_tokens>{_N}) tokens",
    rf"Maximum concurrency for (?P<max_model_len>{_N}) tokens per request: (?P<kv_concurrency>{_X})x",
    rf"Auto-fit max_model_len: (?:reduced from {_N} to |using max_model_len=)(?P<max_model_len>{_N})",
    rf"auto reduced max_model_len from {_N} to (?P<max_model_len>{_N})",
    rf"max seq len \((?P<max_model_len>{_N})\), \((?P<kv_needed_gib>{_X}) GiB KV cache is needed",
    rf"available KV cache memory \((?P<kv_available_gib>{_X}) GiB\)",
    rf"estimated maximum model length is (?P<estimated_max_model_len>{_N})",
    rf"Free memory on device (?:\S+ )?\((?P<free_gib>{_X})/(?P<gpu_total_gib>{_X}) GiB\)",
    rf"esired GPU memory utilization (?:is )?\((?P<gpu_memory_utilization>{_X}), (?P<requested_gib>{_X}) GiB",
    rf"Tried to allocate (?P<tried_to_allocate_mib>{_X} [KMG])iB",
    rf"has a total capacity of (?P<gpu_total_gib>{_X}) GiB",
    rf"warming up sampler with (?P<max_num_seqs>{_N}) dummy",
    rf"max_num_seqs \((?P<max_num_seqs>{_N})\) exceeds available Mamba cache blocks "
    rf"\((?P<max_num_seqs_limit>{_N})\)",
    rf"block_size \((?P<min_max_num_batched_tokens>{_N})\) must be <= max_num_batched_tokens "
    rf"\((?P<max_num_batched_tokens>{_N})\)",
    rf"In Mamba cache align mode, block_size \((?P<block_size>{_N})\)",
    rf"greater than or equal to max_num_seqs \((?P<min_max_num_batched_tokens>{_N})\)",
    rf"is smaller than max_model_len \((?P<min_max_num_batched_tokens>{_N})\)",
    rf"is greater than the derived max_model_len \(\w+=(?P<estimated_max_model_len>{_N})",
    r"MoE backend '(?P<backend>\w+)' does not support",
    r"Selected backend (?:\w+\.)?(?P<backend>\w+) is not valid",
    r"-backend=(?P<backend>\w+) was requested but",
    r"moe_backend='(?P<backend>\w+)' is not supported",
    r"unrecognized arguments: (?P<flags>[^\n]+)",
    r"'namespace/repo_name': '(?P<path>[^'\n]+)'",
    r"has model type `(?P<model_type>[^`\n]+)`",
    r"Error: (?P<http_status>4\d\d) Client Error",
    r"Failed core proc\(s\): \{'\w+': (?P<exit_code>-?\d+)",
    r"FAILED: \[code=(?P<exit_code>\d+)\]",
    r"exited with code (?P<exit_code>137)",
    rf"num_running_reqs=(?P<running_reqs>{_N})",
    rf"Running: (?P<running_reqs>{_N}) reqs",
    r"requires CUDA >= (?P<min_cuda_toolkit>\d+\.\d+)",
    rf"shared memory segment \S+ \(size (?P<shm_segment_bytes>{_N})\)",
    r"Using (?P<attention>\w+) attention backend out of",
    r"Using AttentionBackendEnum\.(?P<attention>\w+) backend",
    r"Using (?:\w+\.)?(?P<linear>\w+) for (?:NVFP4 GEMM|\w+LinearMethod|CompressedTensors\w+)",
    r"Selected (?P<linear>\w+Kernel) for",
    r"Using '?(?P<moe>[\w ]+?)'? (?:NvFp4|Fp8|Unquantized|WNA16|Mxfp4) MoE backend",
    r"-backend=\w+ was requested, but no (?P<fell_back>\w+) kernel",
    r"-backend=(?P<fell_back>\w+) has no kernel for this linear layer type",
    rf"but max_tokens_per_mm_item \((?P<min_max_num_batched_tokens>{_N})\)",
]
KERNEL_TABLE_HEAD = r"layer +\| +count +\| +backend"
KERNEL_TABLE_ROW = r"\| +(?P<count>\d+) +\| +(?P<kernel>\w+)[^|\n]*\| +(?P<modules>[^\n]*)"
"""A row of the table that names every kernel, from vLLM 0.35 on. A drafter prints a second table."""
