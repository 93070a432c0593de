"""`--after`: what an earlier study's winner, results and failures come to on the present launch and machine."""

import re
from typing import Any, NamedTuple

from autotune import priors
from autotune.engine import knobs
from autotune.engine.causes import MISSING_KERNELS, OUT_OF_MEMORY, Cause
from autotune.engine.deployment import Deployment
from autotune.engine.knobs import Settings
from autotune.engine.removed import REMOVED_FLAGS
from autotune.engine.spelling import can_spell
from autotune.measure.workload import Span, Workload
from autotune.search.cut import is_lossy
from autotune.search.earlier import Earlier
from autotune.search.history import Boot, Proposal, Trial
from autotune.search.methods import method_for
from autotune.search.models.drafts import pooled_acceptance
from autotune.search.problem import Problem
from autotune.search.space import describe_settings, value_text
from autotune.study.state import State

_MOST_RESULTS, _MOST_FAILURES = 60, 40
_OF_SETTINGS = (
    *(Cause.WEIGHTS_OOM, Cause.KV_CACHE_TOO_SMALL, Cause.GRAPH_CAPTURE_OOM, Cause.WARMUP_OOM),
    *(Cause.INVALID_CONFIG, Cause.UNSUPPORTED_BACKEND, Cause.WRONG_OUTPUT),
)
"""The failures that come back whatever the workload is. Others may have come of the load, or of the host that day."""


class _Changes(NamedTuple):
    """What differs from the earlier study. Each field is the change in words, or empty."""

    vllm: str
    driver: str
    device: str
    weights: str
    flags: str
    workload: str

    @property
    def correlation(self) -> float:
        # A new driver or a fine-tune changes little of what a setting brings.
        changes = sum(map(bool, (self.vllm, self.device, self.flags, self.workload)))
        return float(priors.AFTER_NOTHING * priors.AFTER_A_CHANGE**changes)


def with_earlier(problem: Problem, state: State, notices: list[str]) -> Problem:
    """The problem with what the earlier study, whose state this is, has to offer."""
    before, history = state.problem, state.history
    winner, lost = _carried(problem, before, state.best.settings) if state.best else ({}, {})
    notices += [
        f"The earlier winner is tried without {describe_settings({name: value})}: {_why_lost(problem, name, value)}."
        for name, value in lost.items()
    ]
    if not problem.deployment.checkpoint.has_shape_of(before.deployment.checkpoint):
        notices.append(f"{before.deployment.launch.model} has another shape, so only its study's winner is tried.")
        return problem.but(earlier=Earlier(changes=("another model",), winner=winner))
    changes = _changes(problem, state)
    failures_hold = not any(changes._replace(workload=""))
    results = _results(problem, state) if problem.objective.option == before.objective.option else []
    causes = list(_OF_SETTINGS if failures_hold else () if changes.device else OUT_OF_MEMORY)
    if problem.objective.max_kl != before.objective.max_kl:
        causes = [cause for cause in causes if cause is not Cause.WRONG_OUTPUT]
    failed = [t for t in history.judged() if t.failure and t.failure.cause in causes and t.boot is not None]
    # Installing a package cures a failure, and shows as no change.
    failed = [t for t in failed if t.failure and not re.search(MISSING_KERNELS, t.failure.evidence)]
    trials = _moved(problem, before, [*results, *failed[-_MOST_FAILURES:]])
    same_text = not (changes.workload or changes.weights)
    earlier = Earlier(
        changes=tuple(filter(None, changes)),
        winner=winner,
        repair=_carried(problem, before, history.reference.settings)[0] if history.reference else {},
        workload=_shape_of(method_for(before).planned_workload(state.search_workload, history.trials)),
        trials=trials,
        boots=[
            Boot(number=number, proposal=Proposal(settings={}, booted={}), facts=history.boots[number].facts)
            for number in sorted({trial.boot for trial in trials if trial.boot is not None})
        ],
        correlation=changes.correlation,
        failures_hold=failures_hold,
        accepted_drafts=_accepted_drafts(state) if same_text else {},
        new_values=_new_values(problem, before) if changes.vllm or changes.device else (),
    )
    return problem.but(earlier=earlier)


def _changes(problem: Problem, state: State) -> _Changes:
    old, new = state.problem.deployment, problem.deployment

    def told(what: str, before: object, now: object) -> str:
        return f"{what} {now}, was {before}" * (before != now)

    def own_flags(deployment: Deployment) -> tuple[dict[str, Any], dict[str, str]]:
        args = {name: value for name, value in deployment.launch.args.items() if name not in problem.space.knobs}
        return {name: value for name, value in args.items() if name in new.install.flags}, deployment.launch.env

    other_build = (old.install.image_id, old.launch.command) != (new.install.image_id, new.launch.command)
    asked = [(_shape_of(p.workload), p.workload.rows, p.objective.slos) for p in (state.problem, problem)]
    return _Changes(
        vllm=told("vLLM", old.install.version, new.install.version) or "another install of vLLM" * other_build,
        driver=told("driver", old.gpus[0].driver, new.gpus[0].driver) if old.gpus and new.gpus else "",
        device=told("device", old.device, new.device),
        weights="other weights" * (not old.has_weights_of(new)),
        flags="other flags" * (own_flags(old) != own_flags(new)),
        workload="another workload" * (asked[0] != asked[1]),
    )


def _carried(problem: Problem, before: Problem, settings: Settings) -> tuple[Settings, Settings]:
    """The same launch as changes to the present one, and those of its settings that this study cannot have."""
    held = {name: before.holds(name, settings) for name in problem.space.knobs if name in before.space.knobs}
    wanted = {name: v for name, v in (held | settings).items() if v != problem.holds(name, {})}
    lost = {name: value for name, value in wanted.items() if _why_lost(problem, name, value)}
    kept = problem.tidy({name: value for name, value in wanted.items() if name not in lost})
    return kept, {name: value for name, value in lost.items() if name in settings}


def _why_lost(problem: Problem, name: str, value: Any) -> str:
    space, deployment = problem.space, problem.deployment
    if not space.may_change(name):
        return "it is pinned"
    if reason := can_spell(name, value, deployment):
        return reason + (f" ({REMOVED_FLAGS[name]})" if name in REMOVED_FLAGS else "")
    if name == knobs.REPLICAS and not problem.objective.compares_layouts:
        return "this study compares no layouts"
    if space.lossless and is_lossy({name: value}, space.knobs, deployment):
        return "it is lossy, and --lossless is set"
    knob = space.knobs.get(name)
    if name in knobs.SET_BY_THE_SEARCH or (knob and (value in knob.values or knobs.spec_of(name).is_size)):
        return ""
    cuts = (cut.reason for cut in space.left_out if cut.knob == name and (not cut.values or value in cut.values))
    return next(cuts, "it is not in this study's space")


def _results(problem: Problem, state: State) -> list[Trial]:
    """The first measured trial and the best others, each with the measurements of its plain boots too."""
    history, objective = state.history, problem.objective

    def whole(trial: Trial) -> Trial:
        plain = [] if state.calibration.shortened else [b for b in history.proofs(trial) if b.number != trial.boot]
        return trial.but(measurements=(*trial.measurements, *(m for boot in plain for m in boot.measurements[:1])))

    measured = [whole(trial) for trial in history.trials if trial.measurements and not trial.failure]
    others = sorted(measured[1:], key=lambda trial: -objective.mean_speed(trial.measurements))
    return [*measured[:1], *others[: _MOST_RESULTS - 1]]


def _moved(problem: Problem, before: Problem, trials: list[Trial]) -> list[Trial]:
    """The earlier trials that this study can have too, with their settings as changes to the present launch."""
    carried = ((trial, *_carried(problem, before, trial.settings)) for trial in trials)
    kept = [trial.but(settings=settings, proof=None) for trial, settings, lost in carried if not lost]
    return [trial.but(number=number) for number, trial in enumerate(kept)]


def _shape_of(workload: Workload) -> Workload:
    """The workload's lengths and load, without the user's prompts."""
    if not workload.rows:
        return workload
    prompt, output = (Span(*[max(round(mean), 1)] * 2) for mean in (workload.mean_prompt, workload.mean_output))
    reuse = 1 - workload.mean_read / workload.mean_prompt if workload.at_depth else workload.shared_prefix
    return workload.but(rows=(), prompt_tokens=prompt, output_tokens=output, at_depth=False, shared_prefix=reuse)


def _accepted_drafts(state: State) -> dict[str, tuple[float, ...]]:
    loads: dict[str, list[tuple[float, ...]]] = {}
    for trial in state.history.trials:
        if accepted := [load.accepted_drafts for load in trial.measurements if load.accepted_drafts]:
            loads.setdefault(state.problem.deployment.shape(trial.settings).drafter, []).extend(accepted)
    return {drafter: pooled_acceptance(accepted) for drafter, accepted in loads.items()}


def _new_values(problem: Problem, before: Problem) -> list[tuple[str, str]]:
    choices = (knob for knob in problem.space.knobs.values() if not knobs.spec_of(knob.name).is_size)
    return [
        (knob.name, value_text(value))
        for knob in choices
        for value in knob.values
        if value not in before.choices(knob.name, {}) and before.space.may_change(knob.name)
    ]
