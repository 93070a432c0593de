"""The sizes that settings come to in vLLM."""

from typing import NamedTuple


class Shape(NamedTuple):
    """The sizes that settings come to, with vLLM's defaults filled in."""

    seqs: int
    tokens: int
    length: int
    """The context is zero where it is `auto`."""
    compiled: bool
    decode_graphs: int
    """The largest step of decoding alone that has a CUDA graph, in tokens."""
    prefill_graphs: int
    """The same for steps that read a prompt."""
    share: float
    kv_bytes: int
    """Zero unless the cache has a fixed size."""
    kv_dtype: str
    tensor_parallel: int
    model_shards: int
    gpus: int
    """One server takes so many."""
    replicas: int = 1
    drafter: str = ""
    draft_depth: int = 0
    drafter_bytes: float = 0
    drafter_cache: float = 0
    others: frozenset[tuple[str, str]] = frozenset()
    """The settings that no size stands for, such as a kernel or a drafter. Each may take or free memory."""

    @property
    def decode_batch(self) -> int:
        """The most requests that decode under a CUDA graph. Each brings its drafts to the step."""
        return self.decode_graphs // (1 + self.draft_depth)

    @property
    def all_gpus(self) -> int:
        return self.gpus * self.replicas

    @property
    def engines(self) -> int:
        """So many schedulers share the load: the ranks of data parallelism, in all replicas."""
        return self.all_gpus // self.model_shards
