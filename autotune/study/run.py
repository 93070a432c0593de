"""Running a study: from a specification, or on from where it stopped."""

import contextlib
import itertools
import os
import shlex
import time
from pathlib import Path

from autotune.engine.deployment import Deployment
from autotune.engine.inherited import Inherited, read_inherited
from autotune.engine.spelling import full_flag_name
from autotune.errors import InputError
from autotune.search.problem import Problem
from autotune.study.decisions.choice import with_choice
from autotune.study.optimize import optimize
from autotune.study.setup.after import with_earlier
from autotune.study.setup.definition import Allowance, Defined, Definition, define
from autotune.study.setup.gpu_locks import GpuLocks
from autotune.study.setup.machine import Machine, check_same_machine, find_machine
from autotune.study.setup.plan import make_problem, narrowest_trial
from autotune.study.setup.spec import StudySpec
from autotune.study.setup.stored_secrets import check_has_secrets, recover_secrets, with_environment
from autotune.study.state import Progress, State
from autotune.study.storage.folder import check_writable, only_driver
from autotune.study.storage.identity import (
    default_folder,
    fingerprint,
    is_on_another_vllm,
    is_same_study,
    similar_folders,
)
from autotune.study.storage.store import Store
from autotune.study.watcher import Watcher


def plan_study(spec: StudySpec) -> State:
    (definition, secrets, notices), earlier = _defined(spec)
    allowance = Allowance.of(spec)
    machine = find_machine(definition, allowance, secrets, notices, locks=None)
    problem = _problem(definition, machine, earlier, notices)
    return State(definition, problem, Progress(allowance=allowance, notes=notices))


def run_study(spec: StudySpec, watcher: Watcher) -> Store:
    began = time.monotonic()
    (definition, secrets, notices), earlier = _defined(spec)
    allowance, folder = Allowance.of(spec), Path(spec.out).expanduser() if spec.out else default_folder(definition)
    if earlier and folder.resolve() == Path(definition.after):
        raise InputError(f"--out {folder} is the study of --after, which is only read. Choose another folder.")
    if store := Store.find(folder):
        if not is_same_study(store, definition):
            if is_on_another_vllm(folder, definition):
                raise InputError(_retune_advice(folder, spec))
            raise InputError(
                f"--out {folder} holds another study, with a different launch, space or workload. "
                f"Choose another folder, or go on with that one: autotune resume {folder}"
            )
        return resume_study(store, allowance, watcher, secrets)
    if (folder / "best.yaml").exists() or (folder / "best.sh").exists():
        raise InputError(f"--out {folder} holds a best.yaml or best.sh that the study would overwrite. Choose another.")
    if not earlier:
        others = (other for other in similar_folders(definition) if is_on_another_vllm(other, definition))
        notices += [_retune_advice(other, spec) for other in itertools.islice(others, 1)]
    check_has_secrets(definition.launch, secrets)
    check_writable(folder)
    for notice in notices:
        watcher.say(notice)
    told = len(notices)
    with contextlib.closing(GpuLocks(f"the study in {folder.absolute()}")) as locks, contextlib.ExitStack() as stack:
        machine = find_machine(definition, allowance, secrets, notices, locks, watcher.say)
        stack.enter_context(machine.importing_ahead())
        problem = _problem(definition, machine, earlier, notices)
        for notice in notices[told:]:
            watcher.say(notice)
        known = tuple(name for name in definition.launch.withheld if name in secrets)
        state = State(definition, problem, Progress(allowance=allowance, secrets=known))
        with only_driver(folder):
            store = Store.create(folder, state, fingerprint(definition))
            _optimize_on(machine, state, store, watcher, began)
    return store


def resume_study(
    store: Store,
    allowance: Allowance,
    watcher: Watcher,
    secrets: dict[str, str] | None = None,
    gpu: str | None = None,
    confirm: int | None = None,
) -> Store:
    """Go on with a study. With `confirm`, that trial is put through the confirmation, and wins if it is safe."""
    assert store.folder
    began = time.monotonic()
    with only_driver(store.folder), contextlib.closing(GpuLocks(f"the study in {store.folder.absolute()}")) as locks:
        state = store.load()
        before = state.progress
        after = before.allowance.updated(allowance)
        if confirm is not None:
            state.progress = before = with_choice(state, confirm, allowance)
            after = before.allowance
        secrets = recover_secrets(state.definition) if secrets is None else secrets
        for notice in _other_shell(state):
            watcher.say(notice)
        if not goes_on(state, after):
            _check_still_holds(state, store.folder, gpu, secrets, watcher)
            watcher.say("This study has finished. Give it a larger --budget or more --trials to search on.")
            return store
        check_has_secrets(state.definition.launch, secrets, before.secrets)
        machine = find_machine(_as_first_run(state, gpu), after, secrets, [], locks, watcher.say)
        changes = check_same_machine(state.problem.deployment, machine.deployment, store.folder)
        for change in changes:
            watcher.say(change)
        state.progress = reopened(before, after).but(notes=tuple(dict.fromkeys([*before.notes, *changes])))
        store = Store.find(store.folder, to_write=True) or store
        state.problem = state.problem.but(deployment=_in_this_shell(state, machine.deployment))
        store.put(problem=state.problem)
        _optimize_on(machine, state, store, watcher, began)
    return store


def goes_on(state: State, allowance: Allowance) -> bool:
    """Whether a resume with this allowance has anything to do."""
    progress, verdict = state.progress, state.progress.verdict
    if progress.due != "nothing" or (state.history.reference is None and not (verdict and verdict.settling_budget)):
        return True
    return (allowance.seconds, allowance.trials) != (progress.allowance.seconds, progress.allowance.trials)


def reopened(progress: Progress, allowance: Allowance) -> Progress:
    """The progress under a new allowance. An unsure verdict is settled first, and any more goes to a search."""
    verdict, before = progress.verdict, progress.allowance
    enough = (verdict and verdict.settling_budget) or before.seconds or 0
    more = allowance.trials != before.trials or (allowance.seconds or 0) > max(enough, before.seconds or 0)
    if progress.due == "nothing":
        progress = progress.but(due="confirm" if verdict and verdict.needs_confirming else "search")
    return progress.but(allowance=allowance, searches_on=progress.searches_on or more)


def _optimize_on(machine: Machine, state: State, store: Store, watcher: Watcher, began: float) -> None:
    """Run the study on this machine. The budget counts from `began`, so asking vLLM and starting Ray are in it."""
    with contextlib.closing(
        machine.open_pool(state.problem.deployment.install, narrowest_trial(state.problem))
    ) as pool:
        state.progress = state.progress.but(spent=state.progress.spent + time.monotonic() - began - machine.waited)
        optimize(state, store, pool, watcher)


def _as_first_run(state: State, gpu: str | None) -> Definition:
    """The definition with the shell's settings and the image that the study began on, wherever its tag points now."""
    definition, launch, deployment = state.definition, state.definition.launch, state.problem.deployment
    launch = launch.but(env=(_fixed_settings(state) or {}) | launch.env)
    if container := deployment.launch.container:
        launch = launch.but(container=container.but(image=deployment.install.image_id))
    return definition.but(launch=launch, gpu=gpu or definition.gpu)


def _fixed_settings(state: State) -> dict[str, str] | None:
    """The shell's settings that the study keeps to. None until it has measured with some: the user may mend them."""
    inherited = state.problem.deployment.inherited
    return inherited.settings if inherited and state.history.reference else None


def _other_shell(state: State) -> list[str]:
    fixed, now = _fixed_settings(state), read_inherited(state.definition.launch).settings
    if fixed is None or fixed == now or state.progress.allowance.ray_address:
        return []
    names = ", ".join(name for name in fixed | now if fixed.get(name) != now.get(name))
    return [f"This shell differs in {names}. The study keeps what it began with; for this shell's, use another --out."]


def _in_this_shell(state: State, now: Deployment) -> Deployment:
    before, inherited = state.problem.deployment, now.inherited or Inherited()
    if (fixed := _fixed_settings(state)) is None:
        return before.but(launch=before.launch.but(env=now.launch.env), inherited=inherited)
    return before.but(inherited=inherited.but(settings=fixed))


def _check_still_holds(state: State, folder: Path, gpu: str | None, secrets: dict[str, str], watcher: Watcher) -> None:
    """Refuse to show a finished result again on another vLLM, model or GPU than it was measured on."""
    launch = state.definition.launch
    launch = launch.but(env=(_fixed_settings(state) or {}) | launch.env)
    definition = state.definition.but(launch=launch, gpu=gpu or state.definition.gpu)
    try:
        machine = find_machine(definition, state.progress.allowance, secrets, [], locks=None)
    except InputError as error:
        return watcher.say(f"Whether this result still holds here could not be checked. {error}")
    for change in check_same_machine(state.problem.deployment, machine.deployment, folder):
        watcher.say(change)
    return None


def _defined(spec: StudySpec) -> tuple[Defined, State | None]:
    """The definition, and the study of `--after`."""
    if not spec.after:
        return with_environment(define(spec)), None
    store = Store.open(Path(spec.after).expanduser())
    assert store.folder
    earlier = store.load()
    definition, secrets, notices = with_environment(define(spec, earlier.definition))
    if not spec.model and definition.source == earlier.definition.source:
        launch, settings = definition.launch, _fixed_settings(earlier) or {}
        kept = {name: value for name, value in settings.items() if name not in os.environ}
        definition = definition.but(launch=launch.but(env=kept | launch.env))
        recovered = recover_secrets(earlier.definition)
        secrets = {name: value for name, value in recovered.items() if name in launch.withheld} | secrets
    accepted = [flag for flag in definition.launch.args if full_flag_name(flag, earlier.problem.deployment.install)]
    definition = definition.but(after=str(store.folder.resolve()), accepted_flags=tuple(sorted(accepted)))
    return Defined(definition, secrets, notices), earlier


def _problem(definition: Definition, machine: Machine, earlier: State | None, notices: list[str]) -> Problem:
    problem = make_problem(definition, machine.asked(definition, notices), notices)
    return with_earlier(problem, earlier, notices) if earlier else problem


def _retune_advice(folder: Path, spec: StudySpec) -> str:
    where = ["--vllm", spec.vllm] if spec.vllm else ["--image", spec.image] if spec.image else []
    own = ["--from", spec.from_file, *where] if spec.from_file and not spec.model else where or ["--vllm", "vllm"]
    given = {"--budget": spec.budget, "--trials": spec.trials, "--patience": spec.patience}
    allowance = [word for option, value in given.items() if value for word in (option, str(value))]
    command = shlex.join(["autotune", "run", "--after", str(folder), *own, *allowance])
    return f"{folder} holds a study of this launch on another vLLM. To retune from what it learned:\n  {command}"
