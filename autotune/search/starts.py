"""Promising settings that are several changes away from the leader, which a search by single changes would miss."""

from autotune.engine import knobs
from autotune.engine.knobs import Settings
from autotune.engine.live_limits import Limits
from autotune.search.problem import Problem

USEFUL_SEQS, USEFUL_STEP = 16, 1024
"""The batch limits that are kept when memory is freed for the cache, unless lower ones bring much more."""


def starting_points(problem: Problem, leader: Settings) -> list[Settings]:
    if not problem.objective.scores_workload:
        return _with_most_cache(problem, leader)
    shape = problem.deployment.shape(leader)
    # The same cards, split the other way.
    swapped = {knobs.TENSOR_PARALLEL: shape.model_shards // shape.tensor_parallel}
    swapped[knobs.PIPELINE_PARALLEL] = shape.tensor_parallel
    offered = all(degree in problem.choices(name, leader) for name, degree in swapped.items())
    return [problem.moved_to(leader, Limits(shape.seqs, 2048)), *[problem.tidy(leader | swapped)] * offered]


def _with_most_cache(problem: Problem, leader: Settings) -> list[Settings]:
    """The leader with every change that frees memory for the cache, with and without torch.compile."""
    wanted = max(min(USEFUL_SEQS, problem.limits(leader).seqs), problem.objective.streams)
    seqs = [count for count in problem.choices(knobs.SEQS, {}) if count and count >= wanted]
    lean: Settings = ({knobs.SEQS: min(seqs)} if seqs else {}) | {knobs.TOKENS: USEFUL_STEP}
    lean |= {knobs.TEXT_ONLY: True} if knobs.TEXT_ONLY in problem.space.knobs else {}
    return [problem.tidy(leader | lean | graphs) for graphs in ({}, knobs.UNCOMPILED)]
