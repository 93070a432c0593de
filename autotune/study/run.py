"""Running a study: from a specification, or on from where it stopped."""

import contextlib
import os
import time
from pathlib import Path

from autotune.engine.environment import NOT_FOR_TRIALS
from autotune.errors import InputError
from autotune.launch.secrets import withhold_secrets
from autotune.study.optimize import optimize
from autotune.study.setup.definition import Allowance, Defined, Definition, define
from autotune.study.setup.machine import Machine, check_same_machine, find_machine
from autotune.study.setup.plan import make_problem, narrowest_trial
from autotune.study.setup.spec import StudySpec
from autotune.study.state import Progress, State
from autotune.study.storage.folder import only_driver
from autotune.study.storage.identity import default_folder, fingerprint, is_same_study
from autotune.study.storage.store import Store
from autotune.study.watcher import Watcher


def plan_study(spec: StudySpec) -> State:
    definition, secrets, notices = _defined(spec)
    allowance = Allowance.of(spec)
    machine = find_machine(definition, allowance, secrets, notices, to_run=False)
    problem = make_problem(definition, machine.deployment, notices)
    return State(definition, problem, Progress(allowance=allowance, notes=notices))


def run_study(spec: StudySpec, watcher: Watcher) -> Store:
    began = time.monotonic()
    definition, secrets, notices = _defined(spec)
    allowance, folder = Allowance.of(spec), Path(spec.out).expanduser() if spec.out else default_folder(definition)
    if store := Store.find(folder):
        if not is_same_study(store, definition):
            raise InputError(
                f"--out {folder} holds another study, with a different launch, space or workload. "
                f"Choose another folder, or go on with that one: autotune resume {folder}"
            )
        return resume_study(store, allowance, watcher, secrets)
    if (folder / "best.yaml").exists() or (folder / "best.sh").exists():
        raise InputError(f"--out {folder} holds a best.yaml or best.sh that the study would overwrite. Choose another.")
    for notice in notices:
        watcher.say(notice)
    told = len(notices)
    machine = find_machine(definition, allowance, secrets, notices)
    problem = make_problem(definition, machine.deployment, notices)
    for notice in notices[told:]:
        watcher.say(notice)
    known = tuple(name for name in definition.launch.withheld if name in secrets)
    state = State(definition, problem, Progress(allowance=allowance, secrets=known))
    with only_driver(folder):
        store = Store.create(folder, state, fingerprint(definition))
        _optimize_on(machine, state, store, watcher, began)
    return store


def resume_study(
    store: Store, allowance: Allowance, watcher: Watcher, secrets: dict[str, str] | None = None, gpu: str | None = None
) -> Store:
    assert store.folder
    began = time.monotonic()
    with only_driver(store.folder):
        state = store.load()
        before = state.progress
        after = before.allowance.updated(allowance)
        secrets = _recover_secrets(state.definition) if secrets is None else secrets
        if not goes_on(state, after):
            _check_still_holds(state, gpu, secrets, watcher)
            watcher.say("This study has finished. Give it a larger --budget or more --trials to search on.")
            return store
        _check_secrets(state, secrets)
        machine = find_machine(_as_first_run(state, gpu), after, secrets, [])
        changes = check_same_machine(state.problem.deployment, machine.deployment)
        for change in changes:
            watcher.say(change)
        state.progress = reopened(before, after).but(notes=tuple(dict.fromkeys([*before.notes, *changes])))
        store = Store.find(store.folder, to_write=True) or store
        _optimize_on(machine, state, store, watcher, began)
    return store


def goes_on(state: State, allowance: Allowance) -> bool:
    """Whether a resume with this allowance has anything to do."""
    progress, verdict = state.progress, state.progress.verdict
    if verdict is None or progress.reopened or (state.history.reference is None and not verdict.settling_budget):
        return True
    # Such a verdict comes from a release that exported no unsure gain.
    undecided = verdict.unsure and verdict.finalist is not None and verdict.settling_budget is None
    return undecided or (allowance.seconds, allowance.trials) != (progress.allowance.seconds, progress.allowance.trials)


def reopened(progress: Progress, allowance: Allowance) -> Progress:
    wants_trials = allowance.trials != progress.allowance.trials
    return progress.but(allowance=allowance, reopened=progress.verdict is not None, wants_trials=wants_trials)


def _optimize_on(machine: Machine, state: State, store: Store, watcher: Watcher, began: float) -> None:
    """The budget has run since `began`: asking vLLM for its flags and starting Ray count too."""
    with contextlib.closing(
        machine.open_pool(state.problem.deployment.install, narrowest_trial(state.problem))
    ) as pool:
        state.progress = state.progress.but(spent=state.progress.spent + time.monotonic() - began)
        optimize(state, store, pool, watcher)


def _as_first_run(state: State, gpu: str | None) -> Definition:
    """The definition with the image that the study began on, wherever its tag points now."""
    definition, launch, deployment = state.definition, state.definition.launch, state.problem.deployment
    if container := deployment.launch.container:
        launch = launch.but(container=container.but(image=deployment.install.image_id))
    return definition.but(launch=launch, gpu=gpu or definition.gpu)


def _check_still_holds(state: State, gpu: str | None, secrets: dict[str, str], watcher: Watcher) -> None:
    """A finished result is shown again only for the vLLM, model and GPU that it was measured on."""
    definition = state.definition.but(gpu=gpu or state.definition.gpu)
    try:
        machine = find_machine(definition, state.progress.allowance, secrets, [], to_run=False)
    except InputError as error:
        return watcher.say(f"Whether this result still holds here could not be checked. {error}")
    for change in check_same_machine(state.problem.deployment, machine.deployment):
        watcher.say(change)
    return None


def _defined(spec: StudySpec) -> Defined:
    """The definition, with the secrets that the launch leaves to the environment."""
    definition, secrets, notices = define(spec)
    return Defined(definition, _from_environment(definition) | secrets, notices)


def _check_secrets(state: State, secrets: dict[str, str]) -> None:
    stored = state.progress.secrets
    needed = set(state.definition.launch.withheld if stored is None else stored).difference(NOT_FOR_TRIALS)
    if missing := sorted(needed - secrets.keys()):
        raise InputError(
            f"This study's launch needs {', '.join(missing)}, which is secret and so was not stored. "
            "Set it in the environment, or go on with the `autotune run` command that began the study."
        )


def _from_environment(definition: Definition) -> dict[str, str]:
    return {name: os.environ[name] for name in definition.launch.withheld if name in os.environ}


def _recover_secrets(definition: Definition) -> dict[str, str]:
    """They are not stored: take them from the launch file again, or else from the environment."""
    secrets = _from_environment(definition)
    if definition.launch.withheld and definition.source:
        with contextlib.suppress(InputError):
            secrets |= withhold_secrets(definition.read_source())[1]
    return secrets
