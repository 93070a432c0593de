"""Running a sweep: check every cell and fetch its weights, and only then spend the budget."""

import contextlib
import hashlib
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from autotune.engine import knobs
from autotune.engine.deployment import Deployment
from autotune.errors import InputError
from autotune.launch.secrets import redact
from autotune.measure.sizing import fit_context
from autotune.report.best_files import write_best
from autotune.report.events import Audience, Event, Narrator, SweepStatus
from autotune.report.result import Result
from autotune.search.problem import Problem
from autotune.study.setup.definition import Allowance, Definition, define
from autotune.study.setup.gpu_locks import GpuLocks
from autotune.study.setup.machine import Host, Machine, check_same_machine, find_host
from autotune.study.setup.plan import make_problem
from autotune.study.setup.stored_secrets import check_has_secrets, with_environment
from autotune.study.sizer import SharedSizing
from autotune.study.state import Progress, State
from autotune.study.storage.database import DATABASE
from autotune.study.storage.folder import check_writable, only_driver
from autotune.study.storage.identity import fingerprint, is_same_study
from autotune.study.storage.store import Store
from autotune.sweep.cell import Cell
from autotune.sweep.gpus import Turns
from autotune.sweep.matrix import Planned
from autotune.sweep.night import Night
from autotune.sweep.record import Entry, SweepRecord
from autotune.sweep.weights import fetch_all
from autotune.units import counted, format_seconds

_GPU_BUDGET, _CPU_BUDGET_EACH = 8 * 3600.0, 600.0
_ROOM_FOR_WEIGHTS = 0.85
"""The share of a GPU beyond which weights leave no useful cache, so that the cell gets more GPUs."""


def run_sweep(planned: Sequence[Planned], audience: Audience) -> Path:
    """Run the sweep, or go on with it. Returns its folder."""
    spec = planned[0].spec
    if spec.after:
        raise InputError("--after starts one study from another. A sweep's cells learn from each other; leave it out.")
    folder = Path(spec.out).expanduser() if spec.out else _default_folder(planned)
    if (folder / DATABASE).exists():
        raise InputError(f"--out {folder} holds a single study. Choose another folder for the sweep.")
    check_writable(folder)
    with contextlib.ExitStack() as stack:
        stack.enter_context(only_driver(folder))
        locks = stack.enter_context(contextlib.closing(GpuLocks(f"the sweep in {folder.absolute()}")))
        setting_up = _SettingUp(planned, folder, stack, locks, audience)
        cells, record = setting_up.cells(), setting_up.record
        on_gpus = any(cell.state.problem.deployment.gpus for cell in cells)
        budget = Allowance.of(spec).seconds or (_GPU_BUDGET if on_gpus else _CPU_BUDGET_EACH * len(planned))
        if cells and not (record.finished_with == budget and all(cell.finished for cell in cells)):
            record = record.but(finished_with=None)
            record.write(folder)
            left, install = format_seconds(budget - record.spent), cells[0].state.problem.deployment.install
            studies = counted(len(cells), "study", "studies")
            audience.tell(Event.note(f"The sweep has {left} for {studies}, in {folder}."))
            pool = stack.enter_context(contextlib.closing(setting_up.machine.open_pool(install, 1)))
            night = Night(cells, Turns(pool), record, budget, lambda now: now.write(folder))
            audience.folder, audience.sweep = folder, lambda: SweepStatus(night.phase, night.clock.elapsed(), budget)
            try:
                night.run()
            finally:
                for cell in cells:
                    write_best(Result(cell.state), folder / cell.name)
        else:
            record.write(folder)
    return folder


class _SettingUp:
    """Everything that can be checked before the first boot. A cell that fails a check is noted, and left out."""

    def __init__(
        self,
        planned: Sequence[Planned],
        folder: Path,
        stack: contextlib.ExitStack,
        locks: GpuLocks,
        audience: Audience,
    ) -> None:
        self.record = SweepRecord.read(folder)
        self._planned = _under_old_names(planned, self.record, folder)
        self._folder, self._stack, self._locks = folder, stack, locks
        self._audience, self._tell = audience, audience.tell
        self._allowance, self._host = Allowance.of(planned[0].spec), list[Host]()
        self._errors: dict[str, str] = {}
        self._models = {each.name: each.spec.model or each.spec.from_file or "" for each in self._planned}
        self.machine: Machine

    def cells(self) -> list[Cell]:
        began = time.monotonic()
        checked = [found for each in self._planned if (found := self._or_noted(each, self._checked))]
        checking = time.monotonic() - began - sum(host.waited for host in self._host)
        if not self._allowance.ray_address:
            self._errors |= fetch_all({c.name: (c.state.problem.deployment, c.secrets) for c in checked}, self._say)
        cells = [cell for cell in checked if cell.name not in self._errors]
        join_groups(cells)
        before = {entry.name: entry for entry in self.record.entries}
        entries = [
            before.get(p.name) or Entry(name=p.name, group=p.group, model=self._models[p.name]) for p in self._planned
        ]
        entries = [entry.but(error=self._errors.get(entry.name, "")) for entry in entries]
        self.record = self.record.but(entries=entries, spent=self.record.spent + checking * (not before))
        return cells

    def _or_noted(self, planned: Planned, check: Callable[[Planned], Cell]) -> Cell | None:
        try:
            return check(planned)
        except _OfTheSweepError as error:
            raise InputError(str(error)) from None
        except InputError as error:
            self._errors[planned.name] = redact(str(error), {})
            self._tell(Event.note(f"It cannot run. {self._errors[planned.name]}", planned.name))
            return None

    def _checked(self, planned: Planned) -> Cell:
        definition, secrets, notices = with_environment(define(planned.spec))
        self._models[planned.name], folder = definition.launch.model, self._folder / planned.name
        check_has_secrets(definition.launch, secrets)
        store = Store.find(folder, to_write=True)
        if store and not is_same_study(store, definition):
            raise _OfTheSweepError(f"{folder} holds a study with other options. Choose another --out.")
        machine = self._host_for(definition).machine(definition, secrets, notices)
        if hasattr(self, "machine") and bool(machine.deployment.gpus) != bool(self.machine.deployment.gpus):
            raise InputError("One vLLM of this sweep is a CPU build, and another is not. Sweep them apart.")
        self.machine = getattr(self, "machine", machine)
        if store:
            state = store.load()
            notices = check_same_machine(state.problem.deployment, machine.deployment, folder)
        else:
            known = tuple(name for name in definition.launch.withheld if name in secrets)
            problem = _problem(definition, machine, notices)
            state = State(definition, problem, Progress(allowance=self._allowance, secrets=known))
        self._stack.enter_context(only_driver(folder))
        for notice in notices:
            self._tell(Event.note(notice, planned.name))
        store = store or Store.create(folder, state, fingerprint(definition))
        return Cell(planned.name, planned.group, state, store, secrets, Narrator(self._audience, planned.name))

    def _host_for(self, definition: Definition) -> Host:
        if not self._host:
            notices: list[str] = []
            # The cells share the GPUs, whichever cards a launch file names.
            anywhere = definition.but(launch=definition.launch.but(env={}, container=None, args={}))
            try:
                self._host.append(find_host(anywhere, self._allowance, notices, self._locks, self._say))
            except InputError as error:
                raise _OfTheSweepError(error) from None
            for notice in notices:
                self._say(notice)
        return self._host[0]

    def _say(self, text: str) -> None:
        self._tell(Event.note(text))


class _OfTheSweepError(Exception):
    """A fault of the whole sweep, which no cell can run with."""


def _under_old_names(planned: Sequence[Planned], record: SweepRecord, folder: Path) -> list[Planned]:
    """The cells, with those that have begun in their old folders. A value added to the matrix can change every name."""
    stores = {}
    for name in {entry.name for entry in record.entries} - {each.name for each in planned}:
        with contextlib.suppress(InputError):
            if store := Store.find(folder / name):
                stores[name] = store

    def name_of(cell: Planned) -> str:
        with contextlib.suppress(InputError):  # The cell's own check names the cause.
            definition = with_environment(define(cell.spec))[0]
            return next((name for name, store in stores.items() if is_same_study(store, definition)), cell.name)
        return cell.name

    return [cell._replace(name=name_of(cell)) if stores else cell for cell in planned]


def _problem(definition: Definition, machine: Machine, notices: list[str]) -> Problem:
    deployment = machine.asked(definition, notices)
    width = min(_width(definition, deployment), deployment.widest)
    return make_problem(definition, deployment.but(widest=width, gpus=deployment.gpus[:width]), notices)


def _width(definition: Definition, deployment: Deployment) -> int:
    """The GPUs of a cell: its launch's, the fewest that hold its weights, or the most that its space lists."""
    listed = definition.knobs.get(knobs.TENSOR_PARALLEL)
    asked = [degree for degree in listed.values if type(degree) is int] if listed and listed.asked else []
    weights = deployment.checkpoint.weight_bytes or deployment.checkpoint.built_bytes
    cards = weights / (_ROOM_FOR_WEIGHTS * deployment.gpus[0].total_bytes) if deployment.gpus else 0
    return max(deployment.shape({}).gpus, 1 << max(math.ceil(cards) - 1, 0).bit_length(), *asked)


def join_groups(cells: Sequence[Cell]) -> None:
    """Give the cells of each group one workload, which fits the shortest of their contexts, and is sized once."""
    for group in dict.fromkeys(cell.group for cell in cells):
        members = [cell for cell in cells if cell.group == group]
        problems = [cell.state.problem for cell in members]
        workload = problems[0].workload.but(natural=any(problem.workload.natural for problem in problems))
        workload = workload.but(vocabulary=min(problem.workload.vocabulary for problem in problems))
        contexts = list(filter(None, (problem.deployment.shape({}).length for problem in problems)))
        if contexts and problems[0].objective.scores_workload:
            workload = fit_context(workload, min(contexts), keep_lengths=bool(problems[0].objective.slos))
        sizing = SharedSizing(next((c.state.calibration for c in members if c.state.calibration.workload), None))
        for cell in members:
            cell.first, cell.state.sizing = members[0], sizing
            if not cell.state.calibration.workload:
                cell.state.problem = cell.state.problem.but(workload=workload)
                cell.store.put(problem=cell.state.problem)


def _default_folder(planned: Sequence[Planned]) -> Path:
    """A folder that the same options find again, whatever their budget."""
    left_out = {"budget", "trials", "patience", "ray_address", "wait", "env"}
    stated = [each.spec.model_dump_json(exclude=left_out, exclude_defaults=True) for each in planned]
    return Path("studies", f"sweep-{hashlib.sha256(str(stated).encode()).hexdigest()[:8]}")
