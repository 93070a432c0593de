"""One plain boot of a finalist, exactly as it would be exported."""

import math

from autotune.engine.causes import Failure
from autotune.execution.pool import Lease
from autotune.measure.measurement import Measurement
from autotune.measure.sizing import target_seconds
from autotune.measure.workload import Workload
from autotune.search.headroom import kept_free, left_free
from autotune.search.history import Boot, Outcome, Step, Trial
from autotune.search.methods import Task, method_for
from autotune.study.decisions.budget import spare_in_plain_boot
from autotune.study.decisions.next_trial import concurrencies_to_time
from autotune.study.decisions.retries import plain_retry
from autotune.study.recorder import Recorder
from autotune.study.stages.answers import Examiner
from autotune.study.stages.calibration import calibrate_workload
from autotune.study.stages.server import RunningServer
from autotune.study.stages.soaking import FULL_CONTEXT, soak_for_export
from autotune.study.view import StudyView


class Proving:
    def __init__(self, lease: Lease, boot: Boot, view: StudyView, recorder: Recorder, stress: bool) -> None:
        self._view, self._state, self._recorder, self._stress = view, view.state, recorder, stress
        self._server = RunningServer(lease, boot, view, recorder, lambda _: view.budget().deadline)
        self._examiner, self._crowd = Examiner(self._server, view.state, recorder), lease.slots[0].crowd

    def run(self) -> Boot:
        """Run the boot. It has a `retry` if it was cut off, or if its failure may not be the launch's own."""
        return self._server.serve(self._prove, self._record_failure)

    def _prove(self) -> None:
        server, state = self._server, self._state
        self._examiner.check()
        if state.calibration.workload is None:
            calibrate_workload(server, state, self._recorder)
        server.warm_up()
        crowd = self._crowd()
        measurements = self._measure(state.workload)
        server.boot = server.boot.but(crowd=(crowd + self._crowd()) / 2)
        if server.boot.confirms is None:
            self._add_own_trial(self._measure(state.search_workload) if state.calibration.shortened else measurements)
        assert server.boot.confirms is not None
        trial = state.history.trials[server.boot.confirms]
        with self._view.now() as now:
            higher = concurrencies_to_time(now, server.boot)
        speed_at = self._time_concurrencies(higher)
        if self._stress:
            self._stress_test(measurements[-1], trial)
        else:
            self._examiner.check()
        boot = server.boot.but(
            measurements=tuple(measurements),
            context=server.usable_context,
            speed_at=speed_at,
            retry=None,
            stressed=self._stress,
        )
        # The first boot settles the limits. Later ones refine the gain, and would disqualify by chance.
        server.boot = boot.but(violations=self._violations(boot, trial) if self._stress else {})

    def _stress_test(self, measured: Measurement, trial: Trial) -> None:
        """Serve one request alone and the soak. Quality is measured last, since traffic may be what spoils it."""
        server, workload = self._server, self._state.workload
        is_alone = workload.in_flight == 1 and not server.problem.objective.compares_layouts
        server.record(single_stream=measured if is_alone else server.run(Step.STRESSING, workload.single_stream()))
        self._examiner.take_reference()
        if server.is_baseline:
            self._examiner.measure()  # It stays the baseline if a feature kills it, and could not be asked then.
        if not soak_for_export(server, self._view, trial.proof if trial.boot == server.boot.number else None).failure:
            self._examiner.check() if server.is_baseline else self._examiner.measure()

    def _violations(self, boot: Boot, trial: Trial) -> dict[str, float]:
        problem, reference = self._state.problem, self._reference_for(trial)
        violations = problem.objective.violations(boot, reference)
        free = left_free(problem, boot.soak) if boot.soak else None
        least = kept_free(problem, self._state.history) if reference else problem.objective.headroom
        return violations | ({"headroom": math.log(least / max(free, least / 3))} if least and free is not None else {})

    def _time_concurrencies(self, concurrencies: list[int]) -> dict[int, float]:
        speeds, seconds = {}, 2 * target_seconds(self._state.budget)
        for concurrency in concurrencies:
            load = self._server.run(
                Step.STRESSING, self._state.workload.at_concurrency(concurrency), give_up_after=seconds
            )
            if load.abandoned:
                break
            speeds[concurrency] = load.output_tokens_per_second
        return speeds

    def _measure(self, workload: Workload) -> list[Measurement]:
        measurements: list[Measurement] = []
        with self._view.now() as now:
            own = self._server.boot.confirms
            like = now.history.reference and now.search.posterior.ranked[0] if own is None else now.history.trials[own]
            earlier = [like, *now.history.proofs(like)][-1].measurements[0] if like else None
            spare = spare_in_plain_boot(now.search, now.budget, self._server.context)
        task = Task(workload, leader=earlier, confirms=True, spare_seconds=spare)
        # A repeat only refines the speed, and must not cost the launch its soak.
        while self._state.pace.repeats(measurements) and (not measurements or _time_for_another(measurements, spare)):
            measurements.append(self._server.measure(task))
        return measurements

    def _add_own_trial(self, measurements: list[Measurement]) -> None:
        boot, method = self._server.boot, method_for(self._state.problem)
        with self._server.under(FULL_CONTEXT):
            outcome = method.finish_trial(self._server, {}, measurements).outcome
        violations = self._state.problem.objective.violations(outcome, self._state.history.reference)
        trial = self._recorder.end_trial(boot.proposal.settings, outcome.but(violations=violations), boot.number)
        self._server.record(confirms=trial.number)

    def _reference_for(self, trial: Trial) -> Outcome | None:
        """The baseline as last measured, against which a trial's limits are checked. None for the baseline itself."""
        history = self._state.history
        if history.reference is None or history.reference.number == trial.number:
            return None
        return next(reversed(history.proofs(history.reference)), history.reference)

    def _record_failure(self, failure: Failure) -> None:
        with self._view.now() as now:
            retry = plain_retry(now, self._server.boot, failure, is_first=self._stress)
        boot = self._server.boot = self._server.boot.but(failure=failure, retry=retry)
        if not retry and boot.confirms is None:
            self._recorder.end_trial(boot.proposal.settings, Outcome(failure=failure), boot.number)


def _time_for_another(measurements: list[Measurement], spare_seconds: float) -> bool:
    return sum(each.seconds for each in measurements) + measurements[-1].seconds <= spare_seconds
