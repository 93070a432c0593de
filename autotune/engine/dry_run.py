"""What the installed vLLM has said, in a dry run, about a launch on a card and about changes to it."""

import json
from typing import Any

from pydantic import Field

from autotune.record import Record


class DryRun(Record):
    """The findings of a dry run. The defaults are what is assumed where vLLM could not be asked."""

    refusals: dict[str, str] = Field(default_factory=dict)
    """Why vLLM refuses a change, by `key_of` it. A change is one value, or an attention backend with a cache type."""
    kernels: dict[str, list[str]] = Field(default_factory=dict)
    """The kernels that the layers get under a change of kernel, likewise. The commonest comes first."""
    same_compilation: tuple[str, ...] = ()
    """The knobs that are known to leave vLLM's compile cache valid."""
    compiles: bool = True
    """Whether vLLM uses torch.compile on this model, unless it is told not to."""
    graph_size: int = 512
    """The most tokens that vLLM captures a CUDA graph for, unless it is given a size."""
    graphs_follow_seqs: bool = True
    """Whether that is also at most twice the tokens of a full step of decoding."""
    uncompiled_graphs: str = "NONE"
    """The graph mode that vLLM falls back on without torch.compile."""
    caches_prefixes: bool | None = None
    """Whether the launch as it is caches prefixes. The default depends on the model and on the release."""


def key_of(change: dict[str, Any]) -> str:
    return json.dumps(change, sort_keys=True)
