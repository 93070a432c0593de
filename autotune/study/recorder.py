"""Recording what happens: in the study's state, in its store, and to the watcher."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from autotune.engine.knobs import Settings
from autotune.execution.pool import Lease, Slot
from autotune.search.history import Boot, Outcome, Proposal, Step, Trial
from autotune.search.problem import Problem
from autotune.search.search import Candidate
from autotune.study.clock import Clock
from autotune.study.running import Running, RunningBoot
from autotune.study.state import State
from autotune.study.storage.optuna_trials import AskedTrial, OptunaTrials
from autotune.study.storage.store import Store
from autotune.study.watcher import Watcher
from autotune.threads import in_thread
from autotune.units import counted

_GLIMPSE_SECONDS = 1


class Recorder:
    """The only writer of a study's state and store. It decides nothing."""

    def __init__(
        self,
        state: State,
        store: Store,
        trials: OptunaTrials,
        watcher: Watcher,
        clock: Clock,
        running: Running,
        lock: AbstractContextManager[object],
    ) -> None:
        self._state, self._history, self._store, self._trials = state, state.history, store, trials
        self._watcher, self._clock, self._running, self._lock = watcher, clock, running, lock
        self._ended_gpu_seconds = state.progress.gpu_seconds

    def say(self, text: str) -> None:
        self._watcher.say(text)

    def note(self, text: str) -> None:
        """Say it once, and keep it for the summary."""
        with self._lock:
            if text not in self._state.progress.notes:
                self.save(notes=(*self._state.progress.notes, text))
                self.say(text)

    def note_set_aside(self, slots: list[Slot]) -> None:
        for slot in slots:
            self.note(f"{slot} keeps failing or cannot be reached, and is set aside.")

    def save(self, **changes: Any) -> None:
        """Store the progress with these changes, and the time spent."""
        with self._lock:
            spent = {"spent": self._clock.elapsed(), "gpu_seconds": self._gpu_seconds()}
            self._state.progress = self._state.progress.but(**spent, **changes)
            self._store.put(progress=self._state.progress)

    def calibrate(self, **changes: Any) -> None:
        with self._lock:
            self._state.calibration = self._state.calibration.but(**changes)
            self._store.put(calibration=self._state.calibration)

    def correct(self, problem: Problem) -> None:
        """Replace the problem with one that a running server has corrected."""
        with self._lock:
            if problem != self._state.problem:
                self._state.problem = problem
                self._store.put(problem=problem)

    def sample(self, admits: Callable[[Candidate], bool]) -> AskedTrial:
        with self._lock:
            return self._trials.sample(admits)

    def begin_boot(
        self, lease: Lease, proposal: Proposal, confirms: int | None = None, asked: AskedTrial | None = None
    ) -> Boot:
        """Record a new boot.

        It is stored with its own retry, so that a study that is killed knows what to run again.
        """
        with self._lock:
            if self._state.stopped:
                raise KeyboardInterrupt
            number, now = len(self._history.boots), self._clock.elapsed()
            if asked is None and confirms is None and proposal.yields_trial:
                asked = self._trials.enqueue(proposal.settings)
            boot = Boot(
                number=number,
                proposal=proposal,
                confirms=confirms,
                overrules=not self._verdict_rests_on(confirms),
                where=str(lease),
                gpus=len(lease.slots),
                started=now,
                retry=None if proposal.slices or proposal.for_answers else proposal.but(retry_of=number),
            )
            self.put_boot(boot)
            self._running[number] = RunningBoot(lease, proposal, now, asked, step_started=now)
            self._watcher.boot_began(boot)
            return boot

    def put_boot(self, boot: Boot) -> None:
        with self._lock:
            self._store.put_boot(boot)
            self._history.put_boot(boot)

    def show_step(self, boot: int, step: Step) -> None:
        running = self._running[boot]
        if step is not running.step:
            running.step, running.step_started, running.detail = step, self._clock.elapsed(), ""

    @contextlib.contextmanager
    def following(self, boot: int) -> Iterator[None]:
        """Keep a boot's log file and its progress up to date while the block runs."""
        running, ended = self._running[boot], threading.Event()

        def follow() -> None:
            step, before = running.step, 0
            while not ended.wait(_GLIMPSE_SECONDS):
                seen = running.lease.worker.glimpse()
                self._store.follow_log(boot, seen.log)
                if step is not running.step:
                    step, before = running.step, seen.answers
                answered = f"with {counted(seen.answers - before, 'request')} answered"
                running.detail = seen.phase or answered * (seen.answers > before)

        self._store.follow_log(boot, "")
        followers = [in_thread(follow)] if self._store.folder else []
        try:
            yield
        finally:
            ended.set()
            wait(followers)

    def end_boot(self, boot: Boot, log: str) -> Boot:
        with self._lock:
            ended, now = self._running.pop(boot.number), self._clock.elapsed()
            self._ended_gpu_seconds += ended.gpu_seconds(now)
            self.put_boot(boot := boot.but(seconds=now - boot.started))
            self.save()
            self._store.put_log(boot.number, log)
            if ended.asked:
                self._trials.keep_for_retry(ended.asked)
            self._watcher.boot_ended(boot)
            if self._state.stopped:
                raise KeyboardInterrupt  # Or the boot that was cut off would be taken for the end of the budget.
            return boot

    def log_path(self, boot: int) -> Path | None:
        return self._store.log_path(boot)

    def begin_trial(self, settings: Settings, boot: int) -> None:
        """Begin a further trial on a server that runs."""
        with self._lock:
            self._running[boot].asked = self._trials.enqueue(settings)

    def end_trial(self, settings: Settings, outcome: Outcome, boot: int | None) -> Trial:
        with self._lock:
            problem, running = self._state.problem, self._running.get(boot) if boot is not None else None
            trial = Trial(
                **dict(outcome),
                number=len(self._history.trials),
                settings=settings,
                boot=boot,
                score=problem.objective.score(outcome, problem.gpus(settings)),
                gpu_seconds=self._gpu_seconds(),
            )
            self._trials.tell((running and running.asked) or self._trials.enqueue(settings), trial)
            self._history.add_trial(trial)
            if running:
                running.asked = None
            self.save()
            self._watcher.trial_ended(trial)
            return trial

    def _verdict_rests_on(self, trial: int | None) -> bool:
        """Whether this trial is the winner or the baseline of a standing verdict whose winner is safe."""
        verdict, reference = self._state.progress.verdict, self._history.reference
        if verdict is None or verdict.winner is None or reference is None:
            return False
        # A winner from before there was a soak has yet to pass one.
        soaked = trial != verdict.winner or any(
            b.soak for b in self._history.proofs(self._history.trials[verdict.winner])
        )
        return trial in (verdict.winner, reference.number) and verdict.winner in self._history.confirmed() and soaked

    def _gpu_seconds(self) -> float:
        return self._ended_gpu_seconds + sum(b.gpu_seconds(self._clock.elapsed()) for b in self._running.values())
