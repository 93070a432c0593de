"""The study's only writer, and its clock."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from autotune.engine.deployment import Settings
from autotune.execution.pool import Lease, Seat
from autotune.search.history import Boot, Outcome, Proposal, Step, Trial
from autotune.search.search import Search
from autotune.study.budget import Budget
from autotune.study.state import State
from autotune.study.store import Store


@dataclass
class Activity:
    lease: Lease
    proposal: Proposal
    started: float
    step: Step = Step.BOOTING
    owes_trial: bool = True
    """It holds one of the trials that --trials allows."""


class Watcher:
    """Is told what happens. This one does nothing with it."""

    def begin(self, ledger: "Ledger") -> None: ...

    def say(self, text: str) -> None: ...

    def boot_began(self, boot: Boot) -> None: ...

    def boot_ended(self, boot: Boot) -> None: ...

    def trial_ended(self, trial: Trial) -> None: ...


class Ledger:
    """Boots run in threads. Whoever reads the search or the history holds `lock`."""

    def __init__(self, state: State, store: Store, watcher: Watcher, clock: Callable[[], float]) -> None:
        self.state, self.store, self.watcher = state, store, watcher
        self.problem, self.history = state.problem, state.history
        self.search = Search(state.problem, state.history)
        self.lock = threading.RLock()
        self.active: dict[int, Activity] = {}
        self.total = state.budget
        self.first_boot = len(state.history.boots)
        """Of this run. Those before it came before a resume."""
        self._clock = clock
        self._zero = clock() - state.progress.spent
        self._ended_gpu_seconds = state.progress.gpu_seconds

    def elapsed(self) -> float:
        return self._clock() - self._zero

    def remaining(self) -> float:
        return self.total - self.elapsed()

    def budget(self) -> Budget:
        return Budget(self.total, self.remaining(), self.trials_left())

    def trials_left(self) -> float:
        owed = sum(activity.owes_trial for activity in self.active.values())
        return (self.state.progress.allowance.trials or float("inf")) - len(self.history.trials) - owed

    def updated_search(self, with_pending: bool = False) -> Search:
        pending = [activity.proposal for activity in self.active.values()] if with_pending else []
        self.search.update(self.state.search_workload, self.state.pace, pending)
        return self.search

    def note(self, text: str) -> None:
        """Say it once, and keep it for the summary."""
        with self.lock:
            if text not in self.state.progress.notes:
                self.save(notes=(*self.state.progress.notes, text))
                self.watcher.say(text)

    def note_set_aside(self, seats: list[Seat]) -> None:
        for seat in seats:
            self.note(f"{seat} keeps failing or cannot be reached, and is set aside.")

    def save(self, **changes: Any) -> None:
        with self.lock:
            self.state.progress = self.state.progress.but(
                spent=self.elapsed(), gpu_seconds=self._gpu_seconds(), **changes
            )
            self.store.put(progress=self.state.progress)

    def fix_yardstick(self, **changes: Any) -> None:
        with self.lock:
            self.state.yardstick = self.state.yardstick.but(**changes)
            self.store.put(yardstick=self.state.yardstick)

    def begin_boot(self, lease: Lease, proposal: Proposal, confirms: int | None = None) -> Boot:
        """Stored at once with its own retry, so that a study that is killed knows what to run again."""
        with self.lock:
            number, now = len(self.history.boots), self.elapsed()
            boot = Boot(
                number=number,
                proposal=proposal,
                confirms=confirms,
                overrules=not self._is_settled(confirms),
                where=str(lease),
                gpus=len(lease.seats),
                started=now,
                retry=proposal.but(retry_of=number),
            )
            self.put_boot(boot)
            self.active[number] = Activity(lease, proposal, now, owes_trial=confirms is None and not proposal.checks)
            self.watcher.boot_began(boot)
            return boot

    def put_boot(self, boot: Boot) -> None:
        with self.lock:
            self.store.put_boot(boot)
            self.history.put_boot(boot)

    def end_boot(self, boot: Boot, log: str) -> Boot:
        with self.lock:
            boot = boot.but(seconds=self.elapsed() - boot.started)
            self._ended_gpu_seconds += (self.elapsed() - boot.started) * boot.gpus
            del self.active[boot.number]
            self.put_boot(boot)
            self.save()
            self.store.put_log(boot.number, log)
            self.watcher.boot_ended(boot)
            return boot

    def add_trial(self, settings: Settings, outcome: Outcome, boot: int | None) -> Trial:
        with self.lock:
            trial = Trial(
                **dict(outcome),
                number=len(self.history.trials),
                settings=settings,
                boot=boot,
                score=self.problem.objective.score(outcome, self.problem.gpus(settings)),
                gpu_seconds=self._gpu_seconds(),
            )
            self.store.add_trial(self.problem, trial)
            self.history.add_trial(trial)
            if boot in self.active:
                self.active[boot].owes_trial = False
            self.save(confirmed_from=self.first_boot)
            self.watcher.trial_ended(trial)
            return trial

    def _is_settled(self, trial: int | None) -> bool:
        """Whether a verdict that stands rests on this trial."""
        verdict, reference = self.state.progress.verdict, self.history.reference
        if verdict is None or verdict.winner is None or reference is None:
            return False
        return trial in (verdict.winner, reference.number)

    def _gpu_seconds(self) -> float:
        running = sum((self.elapsed() - a.started) * len(a.lease.seats) for a in self.active.values())
        return self._ended_gpu_seconds + running
