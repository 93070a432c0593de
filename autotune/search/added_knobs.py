"""The knobs that an objective or an install adds to a built-in space."""

from autotune.engine import knobs
from autotune.engine.deployment import Deployment
from autotune.search.objective import Objective
from autotune.search.space import Knob

SMALLER_CACHES = ("turboquant_k8v4", "nvfp4", "turboquant_4bit_nc")
"""KV cache types for a longer context. Those of 3 bits lose too much to be worth a boot unless a user asks."""


def added_knobs(objective: Objective, listed: dict[str, Knob], deployment: Deployment) -> dict[str, Knob]:
    share = listed.get(knobs.SHARE)
    # An extensible cache takes all that is safe unless a share is given, so dropping an old one is the highest share.
    may_drop = share and not share.asked and deployment.extensible_cache and deployment.given(knobs.SHARE)
    added = {knobs.SHARE: share.but(values=(*share.values, None))} if share and may_drop else {}
    if not objective.scores_workload:
        return added | _for_context(listed, deployment)
    return added | (_for_layouts(listed, deployment) if objective.compares_layouts else {})


def _for_layouts(listed: dict[str, Knob], deployment: Deployment) -> dict[str, Knob]:
    """Knobs for vLLM's own data parallelism."""
    tensor, experts = listed.get(knobs.TENSOR_PARALLEL), listed.get(knobs.EXPERT_PARALLEL)
    if not (deployment.widest > 1 and tensor and not tensor.asked):
        return {}
    ranks = [count for count in range(1, deployment.widest + 1) if deployment.widest % count == 0]
    added = {knobs.DATA_PARALLEL: listed.get(knobs.DATA_PARALLEL) or Knob(name=knobs.DATA_PARALLEL, values=ranks)}
    return added | ({experts.name: experts.but(when={})} if experts and not experts.asked else {})


def _for_context(listed: dict[str, Knob], deployment: Deployment) -> dict[str, Knob]:
    """Knobs that make room at the cost of speed or precision: smaller caches, and no compiling."""
    added, graphs, cache = {}, listed.get(knobs.GRAPH_MODE), listed.get(knobs.KV_DTYPE)
    if deployment.gpus and graphs and not graphs.asked and knobs.COMPILE_MODE not in listed:
        when = {name: (value,) for name, value in knobs.UNCOMPILED.items() if name != knobs.COMPILE_MODE}
        added[knobs.COMPILE_MODE] = Knob(name=knobs.COMPILE_MODE, values=(None, 0), when=when)
    if deployment.gpus and cache and not cache.asked:
        added[knobs.KV_DTYPE] = cache.but(values=(*cache.values, *SMALLER_CACHES))
    return added
