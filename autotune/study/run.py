"""Running a study: from a specification, or on from where it stopped."""

import contextlib
import os
import time
from pathlib import Path

from autotune.errors import InputError
from autotune.execution.pool import Pool
from autotune.launch.read import read_launch
from autotune.launch.secrets import withhold_secrets
from autotune.study.confirm import Confirmation
from autotune.study.definition import Allowance, Definition, define
from autotune.study.ledger import Ledger, Watcher
from autotune.study.loop import SearchLoop
from autotune.study.machine import Machine, check_same_machine, find_machine
from autotune.study.plan import make_problem, narrowest_trial
from autotune.study.spec import StudySpec
from autotune.study.state import Progress, State
from autotune.study.store import Store, only_driver


def plan_study(spec: StudySpec) -> State:
    definition, secrets, notices = define(spec)
    allowance = Allowance.of(spec)
    machine = find_machine(definition, allowance, secrets, notices, to_run=False)
    problem = make_problem(definition, machine.deployment, notices)
    return State(definition, problem, Progress(allowance=allowance, notes=notices))


def folder_of(spec: StudySpec, definition: Definition) -> Path:
    return Path(spec.out).expanduser() if spec.out else Path("studies", definition.name)


def run_study(spec: StudySpec, watcher: Watcher) -> Store:
    began = time.monotonic()
    definition, secrets, notices = define(spec)
    allowance, folder = Allowance.of(spec), folder_of(spec, definition)
    if store := Store.find(folder):
        if store.fingerprint != definition.fingerprint:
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
    state = State(definition, problem, Progress(allowance=allowance))
    with only_driver(folder):
        store = Store.create(folder, state)
        _conduct_on(machine, state, store, watcher, began)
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
        if not goes_on(state, after):
            watcher.say("This study has finished. Give it a larger --budget or more --trials to search on.")
            return store
        notices: list[str] = []
        secrets = _recover_secrets(state.definition) if secrets is None else secrets
        machine = find_machine(_as_first_run(state, gpu), after, secrets, notices)
        changes = check_same_machine(state.problem.deployment, machine.deployment)
        for change in changes:
            watcher.say(change)
        state.progress = reopened(before, after).but(notes=tuple(dict.fromkeys([*before.notes, *changes])))
        _conduct_on(machine, state, store, watcher, began)
    return store


def goes_on(state: State, allowance: Allowance) -> bool:
    """Whether a resume with this allowance has anything to do."""
    progress, verdict = state.progress, state.progress.verdict
    if verdict is None or progress.reopened or state.history.beyond_repair:
        return True
    # Such a verdict comes from a release that exported no unsure gain.
    undecided = verdict.unsure and verdict.finalist is not None and verdict.settling_budget is None
    return undecided or (allowance.seconds, allowance.trials) != (progress.allowance.seconds, progress.allowance.trials)


def reopened(progress: Progress, allowance: Allowance) -> Progress:
    verdict = progress.verdict
    if verdict and allowance.trials != progress.allowance.trials:
        verdict = verdict.but(settling_budget=verdict.settling_budget and 1)  # More trials ask for more search.
    return progress.but(allowance=allowance, verdict=verdict, reopened=verdict is not None)


def conduct(ledger: Ledger, pool: Pool) -> None:
    """Search, and confirm the leader. Each plain boot corrects the estimates, so the search may then go on."""
    ledger.watcher.begin(ledger)
    standing = ledger.state.progress.verdict
    if standing and standing.unsure and standing.finalist is not None:
        settling = Confirmation(ledger, pool, settles=ledger.history.trials[standing.finalist])
        while settling.advance():
            pass
        done = ledger.total <= (standing.settling_budget or 0)
        ledger.save(verdict=settling.verdict(standing.ended), reopened=not done)
        if done:
            return
    search, confirmation = SearchLoop(ledger, pool), Confirmation(ledger, pool)
    ending = search.run()
    while confirmation.advance():
        ending = search.run()
    ledger.save(verdict=confirmation.verdict(ending), reopened=False)


def _conduct_on(machine: Machine, state: State, store: Store, watcher: Watcher, began: float) -> None:
    """The budget has run since `began`: asking vLLM for its flags and starting Ray count too."""
    with contextlib.closing(
        machine.open_pool(state.problem.deployment.install, narrowest_trial(state.problem))
    ) as pool:
        state.progress = state.progress.but(spent=state.progress.spent + time.monotonic() - began)
        ledger = Ledger(state, store, watcher, pool.clock)
        ledger.save()
        conduct(ledger, pool)


def _as_first_run(state: State, gpu: str | None) -> Definition:
    """With the image that the study began on, wherever its tag points now."""
    definition, launch, deployment = state.definition, state.definition.launch, state.problem.deployment
    if container := deployment.launch.container:
        launch = launch.but(container=container.but(image=deployment.install.image_id))
    return definition.but(launch=launch, gpu=gpu or definition.gpu)


def _recover_secrets(definition: Definition) -> dict[str, str]:
    """They are not stored: take them from the launch file again, or else from the environment."""
    secrets = {name: os.environ[name] for name in definition.launch.withheld if name in os.environ}
    if definition.launch.withheld and definition.source:
        with contextlib.suppress(InputError):
            secrets |= withhold_secrets(read_launch(Path(definition.source), definition.service)[0])[1]
    return secrets
