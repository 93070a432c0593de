"""From the options of `compare` to two sides with one objective, one workload and the same GPUs."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.comparison.sides import Pair, Side
from autotune.engine import knobs
from autotune.engine.causes import Cause, Failure
from autotune.engine.deployment import Deployment
from autotune.engine.install import Install
from autotune.engine.knobs import Settings
from autotune.engine.removed import advice_on_flag
from autotune.engine.spelling import full_flag_name
from autotune.errors import InputError
from autotune.launch.launch import Launch
from autotune.measure.sizing import fit_context
from autotune.measure.workload import Workload
from autotune.report.result import Result
from autotune.report.source_export import SourceFile
from autotune.study.setup.definition import Allowance, Definition, define
from autotune.study.setup.gpu_locks import GpuLocks
from autotune.study.setup.machine import Machine, find_machine
from autotune.study.setup.plan import make_problem
from autotune.study.setup.spec import build_spec
from autotune.study.setup.stored_secrets import check_has_secrets, recover_secrets, with_environment
from autotune.study.state import Calibration, Progress, State
from autotune.study.storage.database import DATABASE
from autotune.study.storage.store import Store

DEFAULT_TOLERANCE = "3%"
_FOR_EACH_SIDE = ("vllm", "image", "service")
_OF_THE_MEASUREMENT = (
    *("objective", "slo", "capacity", "workload"),
    *("prompt_tokens", "output_tokens", "turns", "turn_tokens", "shared_prefix", "concurrency", "requests", "rate"),
)
OPTIONS = (
    *_FOR_EACH_SIDE,
    *_OF_THE_MEASUREMENT,
    "var",
    "args",
    "gpu",
    "seed",
    "budget",
    "patience",
    "out",
    "tolerance",
    "max_kl",
    "soak",
)


@dataclass
class _Named:
    """A launch that the user named, before the machine has been looked at."""

    source: str
    definition: Definition
    secrets: dict[str, str]
    notices: list[str]
    settings: Settings
    study: State | None = None


def set_up(sources: Sequence[str], options: dict[str, Any], locks: GpuLocks) -> tuple[Pair, list[Machine]]:
    """The pair, and a machine for each side that is to boot. One source is a study, which stands for both sides."""
    tolerance = _tolerance(options.get("tolerance", DEFAULT_TOLERANCE))
    each = _options_by_side(options, len(sources))
    named = [_read(source, own) for source, own in zip(sources, each, strict=True)]
    if len(named) == 1:
        _check_alone(named[0], options)
    allowance = Allowance.of(build_spec(each[0]))
    machines = _machines(named, allowance, locks)
    # A study knows its user's traffic. Of two files, the higher batch limit sets the usual concurrency.
    leading = max(named, key=lambda one: (one.study is not None, one.definition.workload.concurrency * (not one.study)))
    workload = _common_workload(leading.definition, named, [machine.deployment for machine in machines])
    common = {"objective": leading.definition.objective, "workload": workload}
    parts = zip("AB"[-len(named) :], named, machines, strict=True)
    sides = [_side(name, one, one.definition.but(**common), machine, allowance) for name, one, machine in parts]
    notices = _notices(sides, named)
    if len(sides) == 1:
        sides.insert(0, _stored_side(named[0], sides[0]))
    return Pair(sides[0], sides[1], tolerance, notices), machines


def _tolerance(typed: object) -> float:
    """The tolerance as a share. It needs its percent sign, since a bare number could be either."""
    text = str(typed).strip()
    try:
        share = float(text.removesuffix("%")) / 100
    except ValueError:
        share = math.nan
    if not (0 <= share < 1 and (text.endswith("%") or share == 0)):
        raise InputError(f"--tolerance {text}: give a percentage below 100, with its sign, as in 3%.")
    return share


def _options_by_side(options: dict[str, Any], sides: int) -> list[dict[str, Any]]:
    shared = {name: value for name, value in options.items() if name not in (*_FOR_EACH_SIDE, "tolerance")}
    each = [dict(shared) for _ in range(sides)]
    for name in (name for name in _FOR_EACH_SIDE if name in options):
        values = list(options[name]) if isinstance(options[name], list | tuple) else [options[name]]
        if len(values) not in (1, sides):
            fix = "Give it once for both launches, or twice, for A and for B" if sides == 2 else "Give today's alone"
            raise InputError(f"--{name} is given {len(values)} times. {fix}.")
        for own, value in zip(each, values * (sides // len(values)), strict=True):
            own[name] = value
    return each


def _read(source: str, options: dict[str, Any]) -> _Named:
    if re.match(r"https?://", source, re.IGNORECASE):
        raise InputError(
            f"{source} is a running server, and compare boots both launches itself. Write its launch to a file with "
            f"`autotune import --running -o FILE`, or measure it as it is: autotune bench --url {source}"
        )
    path = Path(source).expanduser()
    if path.name != DATABASE and not path.is_dir() and (path.exists() or not ("studies" / path).is_dir()):
        definition, secrets, notices = with_environment(define(build_spec(options | {"from_file": str(path)})))
        check_has_secrets(definition.launch, secrets)
        return _Named(source, definition, secrets, notices, {})
    state = Store.open(path).load()
    result = Result(state)
    if result.verdict is None or result.best is None:
        raise InputError(f"The study in {source} has no winner. `autotune show {source}` says why.")
    objective, workload = state.problem.objective, state.definition.workload.but(natural=state.workload.natural)
    if objective.compares_layouts and not objective.chooses_load:
        # Both sides get the same requests here, which are those that the winner's GPUs were given.
        objective, workload = objective.at_equal_load(), workload.times(_load_share(state))
    launch, edits = _on_todays_vllm(result, result.launch(result.best))
    base = state.definition.but(launch=launch, objective=objective, workload=workload, knobs={})
    of_files = {"var": (), "service": None}
    definition, secrets, notices = with_environment(define(build_spec(options | of_files), base))
    secrets = recover_secrets(state.definition) | secrets
    check_has_secrets(definition.launch, secrets, state.progress.secrets)
    definition = definition.but(accepted_flags=tuple(base.launch.args))
    replicas = {name: value for name, value in result.best.settings.items() if name == knobs.REPLICAS}
    return _Named(source, definition, secrets, [*notices, *edits], replicas, state)


def _on_todays_vllm(result: Result, winner: Launch) -> tuple[Launch, list[str]]:
    """The winner on the vLLM that the study's launch file names today, and a notice of the file's other edits."""
    definition = result.state.definition
    if not definition.source or (then := definition.source_launch) is None:
        return winner, []
    try:
        today, edits = definition.located(definition.read_source()), SourceFile(result).edits()
    except InputError as error:
        return winner, [f"The study's launch file does not count, since it cannot be read today. {error}"]
    then = definition.located(then)
    if (today.command, today.activate, today.image) != (then.command, then.activate, then.image):
        same_kind = winner.container and today.container and winner.container.but(image=today.container.image)
        winner = winner.but(command=today.command, activate=today.activate, container=same_kind or today.container)
    edits += ["the model"] * (today.model != then.model)
    said = f"Since the study, {definition.source} has changed in {', '.join(edits)}. The winner is booted without that."
    return winner, [f"{said} To count it, name the file as B."] * bool(edits)


def _load_share(study: State) -> float:
    assert study.best
    return study.problem.load_share(study.problem.deployment.shape(study.best.settings))


def _check_alone(one: _Named, options: dict[str, Any]) -> None:
    if one.study is None:
        raise InputError(f"{one.source} has no stored figures to be compared with. Name a second launch, or a study.")
    if not one.study.best or not one.study.history.proofs(one.study.best):
        raise InputError(
            f"The winner of {one.source} has had no plain boot, so it has no figures. Resume the study first."
        )
    for name in (name.replace("_", "-") for name in _OF_THE_MEASUREMENT if name in options):
        raise InputError(
            f"--{name} cannot change what the study's figures were measured with. Leave it out, or name the study "
            "twice, with --vllm or --image twice, to boot both sides today."
        )


def _machines(named: Sequence[_Named], allowance: Allowance, locks: GpuLocks) -> list[Machine]:
    """The machine of each side. B gets the GPUs that A got, whichever its own launch names."""
    gpu = next(filter(None, (one.definition.gpu for one in named)), None)
    machines: list[Machine] = []
    for one in named:
        definition = one.definition.but(gpu=gpu)
        if machines:
            first = machines[0].deployment
            known = (flag for flag in definition.launch.args if full_flag_name(flag, first.install))
            gpu = ",".join(card.uuid for card in first.gpus) or "none"
            definition = definition.but(gpu=gpu, accepted_flags=(*definition.accepted_flags, *known))
        machines.append(find_machine(definition, allowance, one.secrets, one.notices, locks))
    return machines


def _common_workload(leading: Definition, named: Sequence[_Named], deployments: Sequence[Deployment]) -> Workload:
    """The workload for both sides. It has real text if either speculates, and fits the shorter context if it may."""
    workload = leading.workload.but(natural=any(one.definition.workload.natural for one in named))
    contexts = list(filter(None, (deployment.shape({}).length for deployment in deployments)))
    if contexts and leading.objective.scores_workload:
        workload = fit_context(workload, min(contexts), keep_lengths=bool(leading.objective.slos))
    vocabularies = filter(None, (deployment.checkpoint.vocabulary for deployment in deployments))
    return workload.but(vocabulary=min(vocabularies, default=workload.vocabulary))


def _side(name: str, one: _Named, definition: Definition, machine: Machine, allowance: Allowance) -> Side:
    definition = definition.but(knobs={}, drafts=(), pins=())
    deployment = machine.asked(definition, [])
    if not deployment.has_room_for(one.settings):
        needed = deployment.shape(one.settings).all_gpus
        raise InputError(f"{one.source} needs {needed} GPUs, and {deployment.widest} are given. Name more with --gpu.")
    problem = make_problem(definition, deployment, []).but(workload=definition.workload)
    state = State(definition, problem, Progress(allowance=allowance))
    return Side(name, one.source, state, one.settings, refusal=_unknown_flags(definition, deployment.install))


def _unknown_flags(definition: Definition, install: Install) -> Failure | None:
    """The failure of a launch with flags that this vLLM lacks.

    A study would drop them, but this launch must start as it is.
    """
    unknown = [flag for flag in definition.launch.args if not full_flag_name(flag, install)]
    evidence = " ".join(f"vLLM {install.version} has no --{flag}: {advice_on_flag(flag)}." for flag in unknown)
    return Failure(cause=Cause.UNKNOWN_FLAG, evidence=evidence) if unknown else None


def _stored_side(one: _Named, today: Side) -> Side:
    """Side A, from a study's stored figures. Today's side is given the very requests that the study sent."""
    study = one.study
    assert study
    share = 1 if study.problem.objective.chooses_load else _load_share(study)
    today.state.calibration = Calibration(workload=study.workload.times(share), seconds=study.calibration.seconds)
    return Side("A", one.source, study, stored=True)


def _notices(sides: Sequence[Side], named: Sequence[_Named]) -> list[str]:
    """The notices of both sides. One that holds for a single side begins with that side's name."""
    told = [[text for text in one.notices if not text.startswith("Dropped --")] for one in named]
    each = ((side, text) for side, texts in zip(sides, told, strict=True) for text in texts)
    return list(dict.fromkeys(text if all(text in t for t in told) else f"{side.name}: {text}" for side, text in each))
