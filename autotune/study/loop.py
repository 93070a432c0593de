"""The search: propose, admit to GPUs, and wait, until the budget or the candidates run out."""

import contextlib
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from autotune.errors import StudyError
from autotune.execution.pool import Lease, Pool
from autotune.search.history import Boot, Outcome, Proposal
from autotune.search.search import Candidate
from autotune.study.breakdown import alike_failures, control_for, is_hopeless
from autotune.study.budget import least_study, may_boot, reserve, rounded_up, time_needed, worth_trying
from autotune.study.control import Control
from autotune.study.finalist import long_shot
from autotune.study.ledger import Ledger
from autotune.study.screening import Screening
from autotune.study.shortcuts import with_shortcuts
from autotune.study.state import Ending
from autotune.units import format_budget


class SearchLoop:
    def __init__(self, ledger: Ledger, pool: Pool) -> None:
        self._ledger, self._pool = ledger, pool
        self._running: dict[Future[bool], Lease] = {}
        self._passed_over = 0
        self._warned = False
        self._ending: Ending = "exhausted"

    def run(self) -> Ending:
        with contextlib.ExitStack() as stack:
            threads = (
                stack.enter_context(ThreadPoolExecutor(len(self._pool.seats) or 1)) if self._pool.parallel else None
            )
            try:
                while self._admit(threads) or self._running:
                    self._collect()
            except BaseException:
                for bench in self._pool.benches:
                    bench.cancel()
                raise
        return self._ending

    def _admit(self, threads: ThreadPoolExecutor | None) -> bool:
        """Start boots until the GPUs are taken or nothing is left to start. True if any was started."""
        ledger, started = self._ledger, False
        if not self._pool.seats:
            raise StudyError("Every device has been set aside after repeated faults. Check nvidia-smi and the logs.")
        while self._pool.widest(free_only=True) and (threads or not self._running):
            with ledger.lock:
                if (proposal := self._next()) is None:
                    break
                lease = self._pool.lease(ledger.problem.gpus(proposal.booted))
                if lease is None:
                    break
                kind = Control if proposal.checks else Screening
                sitting = kind(ledger, lease, ledger.begin_boot(lease, proposal))
            future: Future[bool] = threads.submit(sitting.conduct) if threads else Future()
            if not threads:
                future.set_result(sitting.conduct())
            self._running[future], started = lease, True
        return started

    def _collect(self) -> None:
        for future in wait(self._running, return_when=FIRST_COMPLETED)[0]:
            self._ledger.note_set_aside(self._pool.release(self._running.pop(future), machine_fault=future.result()))

    def _next(self) -> Proposal | None:
        ledger, history = self._ledger, self._ledger.history
        self._ending = "trials" if ledger.trials_left() <= 0 else "budget"
        search = ledger.updated_search(with_pending=True)
        budget = ledger.budget()
        failures = alike_failures(history, ledger.first_boot, other_gpus=self._pool.parallel)
        if budget.left > 0 and (again := self._baseline_again()):
            return again
        if any(activity.proposal.checks for activity in ledger.active.values()):
            return None
        if budget.left > 0 and (control := control_for(history, failures)):
            return control
        if history.reference is None and is_hopeless(failures):
            return self._give_up(failures[-1])
        if self._ending == "trials":
            return None
        held, retry = reserve(search, budget), self._due_retry()
        if retry and (not history.reference or search.costs.trial(retry.booted).low + held.safe.high <= budget.left):
            return retry if budget.left > 0 else None
        if history.reference is None:
            return None if ledger.active or budget.left <= 0 else self._first_launch()
        hopeful = [c for c in search.candidates() if worth_trying(budget, c) and c.gpus <= self._pool.widest()]
        self._ending = "budget" if hopeful or any(history.unanswered()) else "exhausted"
        if hopeful and sum(boot.served for boot in history.boots.values()) == 1 and not held.has_gain:
            self._warn_if_short(least_study(search, hopeful[0]).likely - budget.left)
        shot = None if held.has_gain or ledger.active else long_shot(search, budget)
        if shot and time_needed(search, shot).likely > budget.left:
            return None  # The confirmation tries it, on a plain boot that can be exported at once.
        chosen = self._choose([candidate for candidate in hopeful if may_boot(search, budget, held, candidate)])
        return with_shortcuts(ledger, Proposal(settings=chosen.settings, booted=chosen.settings)) if chosen else None

    def _warn_if_short(self, missing: float) -> None:
        if missing > 0 and not self._warned:
            self._warned, needed = True, format_budget(rounded_up(self._ledger.total + missing))
            self._ledger.watcher.say(
                f"The budget looks too small: to try one more setting and confirm it, the study needs about {needed}. "
                "It goes on with what it has, and can be resumed with more."
            )

    def _due_retry(self) -> Proposal | None:
        for boot in self._ledger.history.unanswered():
            assert boot.retry
            width = self._ledger.problem.gpus(boot.retry.booted)
            # One that ran out of time in this very run would only do so again.
            gave_up = boot.number >= self._ledger.first_boot and not boot.failure
            waits_for_sound_gpus = boot.retry.faults and self._running and self._pool.only_suspects_free(width)
            if not gave_up and not waits_for_sound_gpus and width <= self._pool.widest():
                return boot.retry
        return None

    def _first_launch(self) -> Proposal | None:
        ledger, trials = self._ledger, self._ledger.history.trials
        if not trials and (failure := ledger.search.hopeless_baseline()):
            ledger.add_trial({}, Outcome(failure=failure), boot=None)
            return self._next()
        if any(ledger.history.unanswered()):
            return None
        self._ending = "exhausted"
        proposal = None if ledger.history.beyond_repair else ledger.search.first_launch(ledger.first_boot)
        return proposal and with_shortcuts(ledger, proposal)

    def _baseline_again(self) -> Proposal | None:
        """Nothing served in the last run, and the user may have mended the machine since."""
        ledger, history = self._ledger, self._ledger.history
        gave_up = ledger.state.progress.verdict and not ledger.state.progress.verdict.settling_budget
        booted = next((trial for trial in history.trials if trial.boot is not None), None)
        stuck = history.beyond_repair or (booted if gave_up else None)
        if history.reference or stuck is None or len(history.boots) > ledger.first_boot:
            return None
        again = Proposal(settings=stuck.settings, booted=stuck.settings, reason=f"trial {stuck.number} again")
        return with_shortcuts(ledger, again)

    def _give_up(self, last: Boot) -> Proposal | None:
        assert last.failure
        self._ending = "exhausted"
        if not self._ledger.history.trials:
            self._ledger.add_trial(last.proposal.settings, Outcome(failure=last.failure), last.number)
        return None

    def _choose(self, candidates: list[Candidate]) -> Candidate | None:
        """The best that fits the free GPUs. A wider one that keeps being passed over makes them wait."""
        free = self._pool.widest(free_only=True)
        fitting = next((candidate for candidate in candidates if candidate.gpus <= free), None)
        if not candidates or fitting is candidates[0]:
            self._passed_over = 0
        elif self._passed_over >= 2 * len(self._pool.seats):
            return None
        else:
            self._passed_over += 1
        return fitting
