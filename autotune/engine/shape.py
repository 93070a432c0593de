"""The sizes that settings come to in vLLM."""

from typing import NamedTuple


class Shape(NamedTuple):
    """The sizes that settings come to, with vLLM's defaults filled in."""

    seqs: int
    tokens: int
    length: int
    """The context length, or zero if it is `auto`."""
    compiled: bool
    decode_graphs: int
    """The largest step of decoding alone that has a CUDA graph, in tokens."""
    prefill_graphs: int
    """The largest step with prefill that has a CUDA graph, in tokens."""
    share: float
    kv_bytes: int
    """The KV cache's fixed size, or zero if it has none."""
    kv_dtype: str
    tensor_parallel: int
    model_shards: int
    gpus: int
    """The number of GPUs that one server takes."""
    replicas: int = 1
    lower_limits: tuple[int, int] = (0, 0)
    """The limits that hold the scheduler below `seqs` and `tokens`, or zeros. They free no memory."""
    drafter: str = ""
    draft_depth: int = 0
    drafter_bytes: float = 0
    drafter_cache: float = 0
    others: frozenset[tuple[str, str]] = frozenset()
    """The settings that no size stands for, such as a kernel or a drafter. Each may take or free memory."""

    @property
    def admitted(self) -> int:
        """The most requests that run at once."""
        return min(self.lower_limits[0] or self.seqs, self.seqs)

    @property
    def scheduled(self) -> int:
        """The most tokens in a step."""
        return min(self.lower_limits[1] or self.tokens, self.tokens)

    @property
    def decode_batch(self) -> int:
        """The most requests that decode under a CUDA graph. Each brings its drafts to the step."""
        return self.decode_graphs // (1 + self.draft_depth)

    @property
    def all_gpus(self) -> int:
        return self.gpus * self.replicas

    @property
    def engines(self) -> int:
        """The number of schedulers that share the load: the data-parallel ranks of all replicas."""
        return self.all_gpus // self.model_shards
