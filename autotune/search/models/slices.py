"""The load that a slice serves, and the memory that it takes."""

from typing import NamedTuple

from autotune import priors
from autotune.measure.workload import Workload
from autotune.search.history import Proposal
from autotune.search.search import Search
from autotune.units import GIB

_LONGEST_ANSWER = 1024
"""A longer one would only repeat its steps. The rest of it goes to the prompt, so that attention keeps its work."""
_LEAST_CACHED_TOKENS = 8192
_CACHE_MARGIN = 1.3


class SliceBytes(NamedTuple):
    """The memory that a slice takes on each GPU: its cache, and all of it."""

    cache: int
    whole: float


def slice_workload(workload: Workload, batch: int) -> Workload:
    """One wave of the user's mean lengths, so that every slice does the same work."""
    if workload.converses:
        return workload.wave(batch, 1).but(natural=False)
    prompt, output = max(round(workload.mean_prompt), 1), max(round(workload.mean_output), 2)
    moved = max(output - _LONGEST_ANSWER, 0)
    return workload.burst(batch, prompt + moved // 2, output - moved).but(shared_prefix=workload.shared_prefix)


def slice_bytes(search: Search, proposal: Proposal) -> SliceBytes:
    deployment, reference = search.problem.deployment, search.history.reference
    model, shape = deployment.checkpoint, deployment.shape(proposal.settings)
    assert model.slice and reference
    share, load = model.slice.layers / model.layers, slice_workload(search.workload, proposal.slice_batch)
    tokens = max(load.requests * load.longest, _LEAST_CACHED_TOKENS)
    # As if every layer kept all tokens in 16 bits, which is the most that any slice needs.
    full, others = model.cache.token_bytes, model.cache.window_bytes
    each = max(full / max(model.full_layers, 1), others / max(model.layers - model.full_layers, 1))
    each = each or 4 * model.kv_heads * model.head_size
    each *= search.memory.cache_share(shape._replace(kv_dtype="auto", drafter_cache=0))
    states = priors.RECURRENT_STATE * load.requests * (model.attention == "hybrid")
    cache = _CACHE_MARGIN * model.slice.layers * (each * tokens + states)
    loaded = (
        (search.history.facts(reference).weights_gib or 0) * GIB * deployment.shape(reference.settings).model_shards
    )
    embeddings = 4 * model.vocabulary * model.hidden_size
    weights = embeddings + share * max((loaded or model.weight_bytes) - embeddings / 2, 0)
    return SliceBytes(int(cache), weights / shape.tensor_parallel + cache + priors.SLICE_OVERHEAD)
