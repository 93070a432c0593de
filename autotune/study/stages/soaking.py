"""The soak of one server: a full batch, a prompt of the full context, and then mixed traffic."""

import math

from autotune.engine import knobs
from autotune.engine.causes import Cause
from autotune.execution.worker import TrialFailedError
from autotune.measure.measurement import Measurement
from autotune.measure.soak import FEATURES, LONGEST_DEFAULT, Kind, Plan, Round, Sent, Soak, default_seconds, run_soak
from autotune.search.history import Step
from autotune.search.models.costs import STRESS_SECONDS
from autotune.study.stages.depths import time_finalist_depths
from autotune.study.stages.server import RunningServer
from autotune.study.view import StudyView

FULL_CONTEXT = "a prompt of the full context"
_SMALLEST_BLOCK = 16
_ROUNDS_OF_TIME_LEFT, _ROUNDS_OF_ASKED = 8, 6
"""A round's long prompts take no more than one part in so many of the time that is left, and of --soak."""


def soak_baseline(server: RunningServer, view: StudyView, plain_text: bool) -> Soak:
    """Send the baseline each kind of traffic once, to learn what it handles and how much memory it leaves free.

    Without `plain_text`, it gets only the features, which are quick.
    """
    plan = _plan(server, view, repeats=False)
    if plain_text:
        return _mixed_traffic(server, view, plan, [_full_batch(server)])
    with view.now() as now:
        speed = server.usable_context / max(now.search.costs.long_prompt(server.usable_context).low, 1e-3)
    features = tuple(kind for kind in plan.kinds if kind in FEATURES)
    return _mixed_traffic(server, view, plan.but(kinds=features, first=plan.first.but(reading_speed=speed)), [])


def soak_for_export(server: RunningServer, view: StudyView, proof: Measurement | None) -> Soak:
    """The whole soak. `proof` is the prompt of full length, if this boot has already served one."""
    batch = _full_batch(server)
    with server.under(FULL_CONTEXT):
        server.record(proof=(proof := proof or server.fill_context(server.usable_context)))
    time_finalist_depths(server, view, proof)
    return _mixed_traffic(server, view, _plan(server, view, repeats=True), [batch, proof])


def _full_batch(server: RunningServer) -> Measurement:
    seqs = server.problem.deployment.shape(server.boot.proposal.settings).admitted
    # Each request that runs takes a block of the cache, and any more would only queue.
    block = int(server.problem.deployment.given("block-size") or _SMALLEST_BLOCK)
    seqs = min(seqs, math.ceil((server.boot.facts.capacity or seqs * block) / block))
    crowd = server.workload.crowd(seqs * server.servers, server.usable_context).but(sampled=not server.random_weights)
    with server.under("a full batch"):
        return server.run(Step.STRESSING, crowd, give_up_after=STRESS_SECONDS)


def _mixed_traffic(server: RunningServer, view: StudyView, plan: Plan, loads: list[Measurement]) -> Soak:
    """Run and record the soak. The launch fails with it, unless it is the baseline and only a feature was at fault."""

    def send(order: Round) -> Sent:
        try:
            return server.send(order)
        except TrialFailedError as error:
            if error.failure.cause is Cause.WORKER_LOST:
                raise
            return Sent(failure=error.failure)

    free = min((load.free_bytes for load in loads if load.free_bytes is not None), default=None)
    server.record(soak=(soak := run_soak(plan.but(free_bytes=free), send, view.clock.elapsed)))
    if soak.failure and not (soak.died_of_feature and server.is_baseline):
        raise TrialFailedError(soak.failure)
    return soak


def _plan(server: RunningServer, view: StudyView, repeats: bool) -> Plan:
    state, deployment, settings = view.state, server.problem.deployment, server.boot.proposal.settings
    asked, left, shape = state.problem.objective.soak, server.time_left(Step.SOAKING), deployment.shape(settings)
    with view.now() as now:
        spare = now.budget.left - now.search.costs.examining.high
    seconds = (min(default_seconds(view.clock.elapsed()), spare) if asked is None else asked) * repeats
    each = max(state.pace.check_seconds, seconds / 3) if asked is None else asked / _ROUNDS_OF_ASKED
    first = Round(
        seed=server.boot.number * 10_000,
        context=server.usable_context,
        capacity=server.boot.facts.capacity,
        seqs=shape.admitted,
        step=shape.scheduled,
        draft_depth=shape.draft_depth,
        seconds=min(each, left / _ROUNDS_OF_TIME_LEFT),
        judges_text=state.calibration.checks_output and not server.random_weights,
    )
    lacks = [Kind.TOOLS] * (not deployment.given("tool-call-parser"))
    lacks += [Kind.IMAGES] * (not deployment.checkpoint.multimodal or bool(deployment.value(settings, knobs.TEXT_ONLY)))
    return Plan(
        first=first,
        kinds=[kind for kind in Kind if kind not in lacks],
        baseline=state.baseline_soak or (None if server.is_baseline else Soak()),
        least_seconds=seconds,
        most_seconds=LONGEST_DEFAULT if asked is None else asked,
    )
