"""Timing one request at several depths of the context. The baseline's times also price the prompt of full length."""

from autotune.measure.measurement import Measurement
from autotune.search.history import Step
from autotune.study.decisions.next_trial import is_worth_timing
from autotune.study.stages.server import RunningServer
from autotune.study.view import StudyView

_SHALLOWEST, _FACTOR = 256, 4


def time_baseline_depths(server: RunningServer, view: StudyView, proof: Measurement | None) -> None:
    """Go deeper and deeper, up to the context, for as long as that is cheap."""
    depth, context = _SHALLOWEST, server.usable_context
    while True:
        # A step that would end just short of the context goes all the way.
        depth = context if 2 * depth > context else depth
        with view.now() as now:
            if not (is_worth_timing(now, depth, context) or (proof and depth == context)):
                return
        _time(server, depth, proof)
        if depth == context:
            return
        depth *= _FACTOR


def time_finalist_depths(server: RunningServer, view: StudyView, proof: Measurement) -> None:
    """Take the depths that the baseline has, and the finalist's own context."""
    reference, context = view.state.history.reference, server.usable_context
    theirs = view.state.history.by_depth(reference) if reference else {}
    for depth in sorted({*(depth for depth in theirs if depth < context), context}):
        with view.now() as now:
            spare = now.budget.left - now.search.costs.after_measuring(0).high
            affordable = now.search.costs.long_prompt(depth).high <= spare
        if affordable or (depth == context and not server.workload.natural):
            _time(server, depth, proof)


def _time(server: RunningServer, depth: int, proof: Measurement | None) -> None:
    """A drafter's speed depends on the text, so with one the random tokens of the proof cannot stand in."""
    natural = server.workload.natural
    if not (proof and depth == server.usable_context and proof.completed_requests == 1) or natural:
        with server.under("a long prompt"):
            proof = server.run(Step.LONG_PROMPT, server.long_prompts(1, depth).but(natural=natural))
    server.record(by_depth=server.boot.by_depth | {depth: proof})
