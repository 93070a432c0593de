"""Booting the sides in turn, until the verdict is clear or the budget is spent."""

import contextlib
import threading
from collections.abc import Sequence

from autotune.comparison.sides import Pair, Side
from autotune.comparison.verdict import next_side
from autotune.engine.causes import Failure
from autotune.errors import StudyError
from autotune.execution.pool import Pool
from autotune.measure.measurement import Measurement
from autotune.search.history import Boot, Proposal, Step
from autotune.search.methods import Task, method_for
from autotune.search.samplers.guided import GuidedSampler
from autotune.study.clock import Clock
from autotune.study.decisions.retries import plain_retry
from autotune.study.decisions.shortcuts import imports_ahead
from autotune.study.recorder import Recorder
from autotune.study.running import Running
from autotune.study.stages.calibration import calibrate_workload
from autotune.study.stages.server import RunningServer
from autotune.study.storage.optuna_trials import OptunaTrials
from autotune.study.storage.store import Store
from autotune.study.view import StudyView
from autotune.study.watcher import Watcher

_MOST_REPEATS = 6
_REPEATING_SHARE = 0.3
"""Measuring again is cheap beside a boot, so it may take this share of the boot's time."""


def alternate(pair: Pair, stores: Sequence[Store], pools: Sequence[Pool], watchers: Sequence[Watcher]) -> None:
    """Each side that is to boot has one of each, in the same order."""
    clock = Clock(pools[0].clock, max(side.state.progress.spent for side in pair.to_boot))
    parts = zip(pair.to_boot, stores, pools, watchers, strict=True)
    runners = {side.name: _Runner(pair, side, store, pool, watcher, clock) for side, store, pool, watcher in parts}
    booted: set[str] = set()
    try:
        while side := next_side(pair, pair.b.state.budget - clock.elapsed(), booted):
            booted.add(side.name)
            if runners[side.name].boot().retry:
                break  # It was cut off.
    finally:
        for runner in runners.values():
            runner.close()


class _Runner:
    """It boots one side, and records that in the side's own study."""

    def __init__(self, pair: Pair, side: Side, store: Store, pool: Pool, watcher: Watcher, clock: Clock) -> None:
        self._pair, self._side, self._state, self._pool = pair, side, side.state, pool
        running, lock = Running(), threading.RLock()
        self._view = StudyView(side.state, clock, running, lock)
        self._trials = OptunaTrials(store.optuna, GuidedSampler(self._view.search), store.folder)
        self._recorder = Recorder(side.state, store, self._trials, watcher, clock, running, lock)
        self._trials.close_unfinished()
        watcher.begin(self._view, store.folder)

    def boot(self) -> Boot:
        """A side's first boot is a plain one. Later ones are only for the noise, and may skip vLLM's imports."""
        self._take_calibration()
        side = self._side
        ahead = bool(side.boots) and imports_ahead(self._view.search)
        proposal = Proposal(settings=side.settings, booted=side.settings, stressed=True, import_ahead=ahead)
        while (boot := self._serve(proposal)).retry and boot.failure:
            proposal = boot.retry
        return boot

    def close(self) -> None:
        with contextlib.suppress(StudyError):  # With a full disk, the next run does this.
            self._trials.close_unfinished()

    def _take_calibration(self) -> None:
        """Both sides get the requests that were sized first. B must give A's answers, if it has A's weights."""
        pair, own = self._pair, self._state.calibration
        other = (pair.a if self._side is pair.b else pair.b).state.calibration
        if other.workload and not own.workload:
            self._recorder.calibrate(workload=other.workload, seconds=other.seconds)
        if self._side is pair.b and other.answers and pair.same_weights and own.answers != other.answers:
            self._recorder.calibrate(answers=other.answers, checks_output=other.checks_output)

    def _serve(self, proposal: Proposal) -> Boot:
        deployment, trial = self._side.deployment, self._side.trial
        lease = self._pool.lease(deployment.shape(proposal.settings).all_gpus if deployment.gpus else 1)
        assert lease
        boot = self._recorder.begin_boot(lease, proposal, confirms=trial.number if trial else None)
        server = RunningServer(lease, boot, self._view, self._recorder, lambda _: self._view.budget().deadline)
        try:
            return server.serve(lambda: self._measure(server), lambda failure: self._record_failure(server, failure))
        finally:
            self._pool.release(lease)

    def _measure(self, server: RunningServer) -> None:
        state, first = self._state, not self._side.boots
        server.check_output()
        if state.calibration.workload is None:
            calibrate_workload(server, state, self._recorder)
        server.warm_up()
        measurements = self._measurements(server)
        alone = server.run(Step.MEASURING, state.workload.single_stream()) if first else None
        outcome = method_for(state.problem).finish_trial(server, {}, measurements).outcome if first else None
        server.check_output()
        if outcome and server.boot.confirms is None:
            server.record(confirms=self._recorder.end_trial(self._side.settings, outcome, server.boot.number).number)
        context, proof = (outcome.context, outcome.proof) if outcome else (server.context, None)
        server.boot = server.boot.but(
            measurements=tuple(measurements), single_stream=alone, context=context, proof=proof, retry=None
        )

    def _measurements(self, server: RunningServer) -> list[Measurement]:
        earlier = [*self._side.boots, *self._pair.a.boots]
        task = Task(self._state.workload, leader=earlier[0].measurements[0] if earlier else None, confirms=True)
        seconds = max(self._state.pace.repeat_seconds, _REPEATING_SHARE * server.boot.boot_seconds)
        measurements: list[Measurement] = []
        while len(measurements) < _MOST_REPEATS and sum(m.seconds for m in measurements) < seconds:
            measurements.append(server.measure(task))
        return measurements

    def _record_failure(self, server: RunningServer, failure: Failure) -> None:
        with self._view.now() as now:
            retry = plain_retry(now, server.boot, failure, is_first=False)
        server.boot = server.boot.but(failure=failure, retry=retry)
