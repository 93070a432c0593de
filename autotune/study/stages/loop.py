"""The baseline step and the search: choose a boot, start it on free GPUs and wait, until nothing is left to start."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import NamedTuple

from autotune.engine.knobs import Settings
from autotune.errors import StudyError
from autotune.execution.pool import Availability, Lease, Pool
from autotune.search.history import Outcome, Proposal
from autotune.search.samplers.base import Sampler
from autotune.search.search import Candidate
from autotune.study.decisions.budget import rounded_up
from autotune.study.decisions.next_boot import (
    Decision,
    Enqueue,
    Fail,
    Sample,
    Stop,
    missing_seconds,
    next_baseline_boot,
    next_search_boot,
)
from autotune.study.decisions.next_survey import why_broken
from autotune.study.decisions.shortcuts import shortcut_notes, with_shortcuts
from autotune.study.decisions.situation import Situation
from autotune.study.recorder import Recorder
from autotune.study.stages.control import run_control
from autotune.study.stages.flashinfer import build_flashinfer
from autotune.study.stages.screening import Screening
from autotune.study.stages.survey import run_survey
from autotune.study.storage.optuna_trials import AskedTrial
from autotune.study.verdict import Ending
from autotune.study.view import StudyView
from autotune.units import format_budget


class _Begun(NamedTuple):
    """A boot that has its GPUs and is recorded."""

    lease: Lease
    run: Callable[[], bool]
    """The function that runs the boot, and returns whether the machine was at fault."""


Decide = Callable[[Situation, Availability], Decision]


class SearchLoop:
    def __init__(self, view: StudyView, recorder: Recorder, sampler: Sampler, pool: Pool) -> None:
        self._view, self._recorder, self._sampler, self._pool = view, recorder, sampler, pool
        self._running: dict[Future[bool], Lease] = {}
        self._passed_over = 0
        self._warned = False
        self._ending: Ending = "exhausted"

    def measure_baseline(self) -> Ending:
        """Boot the user's launch, or repairs of it, until one serves. That one sizes the workload."""
        return self._run(next_baseline_boot)

    def search(self, most_boots: float = math.inf) -> Ending:
        last = len(self._view.state.history.boots) + most_boots

        def decide(now: Situation, gpus: Availability) -> Decision:
            return next_search_boot(now, self._sampler, gpus) if len(now.history.boots) < last else Stop("budget")

        return self._run(decide)

    def screen(self, settings: Settings) -> None:
        """Measure these settings on one more boot of the search."""
        boots = [Enqueue(Proposal(settings=settings, booted=settings))]
        self._run(lambda *_: boots.pop() if boots else Stop(self._ending))

    def _run(self, decide: Decide) -> Ending:
        pool = self._pool
        try:
            while self._start_boots(decide) or self._running:
                ended = pool.threads.next_ended(self._running)
                self._recorder.note_set_aside(pool.release(self._running.pop(ended), ended.result()))
        except BaseException:
            for worker in pool.workers:
                worker.cancel()
            wait(self._running)  # Each boot stores what it has.
            raise
        return self._ending

    def _start_boots(self, decide: Decide) -> bool:
        """Start boots until the GPUs are taken or nothing is left to start. Returns whether any was started."""
        if not self._pool.slots:
            raise StudyError("Every device has been set aside after repeated faults. Check nvidia-smi and the logs.")
        started, threads = False, self._pool.threads if self._pool.parallel else None
        while self._pool.availability().free and (threads or not self._running) and (job := self._next_job(decide)):
            lease, run = job
            future: Future[bool] = threads.start(run) if threads else Future()
            if not threads:
                future.set_result(run())
            self._running[future], started = lease, True
        return started

    def _next_job(self, decide: Decide) -> _Begun | None:
        build_flashinfer(self._view.state.problem, self._pool, self._recorder)
        with self._view.now(with_pending=True) as now:
            self._warn(now)
            match decide(now, self._pool.availability()):
                case Enqueue(proposal):
                    return self._begin(proposal)
                case Sample(admits) if width := self._width_to_admit(admits):
                    asked = self._recorder.sample(lambda candidate: candidate.gpus <= width and admits(candidate))
                    proposal = Proposal(settings=asked.settings, booted=asked.settings)
                    return self._begin(with_shortcuts(now.search, proposal), asked)
                case Fail(settings, failure, boot):
                    self._recorder.end_trial(settings, Outcome(failure=failure), boot)
                    return self._next_job(decide)
                case Stop(ending):
                    self._ending = ending
        return None

    def _begin(self, proposal: Proposal, asked: AskedTrial | None = None) -> _Begun | None:
        if (lease := self._pool.lease(self._view.state.problem.gpus(proposal.booted))) is None:
            return None
        boot = self._recorder.begin_boot(lease, proposal, asked=asked)
        if proposal.checks:
            return _Begun(lease, functools.partial(run_control, lease, boot, self._view, self._recorder))
        if proposal.slices:
            on_node = sum(slot.node == lease.slots[0].node for slot in self._pool.slots)
            share = len(lease.slots) / on_node if self._pool.parallel else 1
            return _Begun(lease, functools.partial(run_survey, lease, boot, self._view, self._recorder, share))
        return _Begun(lease, Screening(lease, boot, self._view, self._recorder, self._sampler).run)

    def _width_to_admit(self, admits: Callable[[Candidate], bool]) -> int:
        """The most GPUs that the next boot may take, or zero to wait for a wide candidate long passed over."""
        free, widths = self._pool.availability().free, [c.gpus for c in self._sampler.candidates() if admits(c)]
        if widths[0] <= free:
            self._passed_over = 0
        elif self._passed_over >= 2 * len(self._pool.slots):
            return 0
        else:
            self._passed_over += 1
        return free if min(widths) <= free else 0

    def _warn(self, now: Situation) -> None:
        for note in shortcut_notes(now.problem, now.history):
            self._recorder.note(note)
        if now.history.reference and (broken := why_broken(now.search)):
            self._recorder.note(broken)
        if not self._warned and (missing := missing_seconds(now, self._sampler, self._pool.availability())):
            self._warned, needed = True, format_budget(rounded_up(now.budget.total + missing))
            self._recorder.say(
                f"The budget looks too small: to try one more setting and confirm it, the study needs about {needed}. "
                "It goes on with what it has, and can be resumed with more."
            )
