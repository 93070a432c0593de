"""One boot of the search: measure the proposal, then screen other batch limits while that pays."""

from autotune.engine.causes import Cause, Failure
from autotune.engine.knobs import Settings
from autotune.engine.live_limits import Limits
from autotune.execution.pool import Lease
from autotune.execution.worker import TrialFailedError
from autotune.measure.measurement import Measurement
from autotune.search.history import Boot, Outcome, Step
from autotune.search.methods import Task, method_for
from autotune.search.samplers.base import Sampler
from autotune.study.decisions import next_trial
from autotune.study.decisions.budget import may_soak_baseline, search_deadline, spare_in_search
from autotune.study.decisions.retries import fallen_back, is_machine_fault, search_retry
from autotune.study.decisions.shortcuts import LIMITS_HOOK
from autotune.study.recorder import Recorder
from autotune.study.stages.answers import Examiner
from autotune.study.stages.calibration import calibrate_workload
from autotune.study.stages.depths import time_baseline_depths
from autotune.study.stages.server import RunningServer
from autotune.study.stages.soaking import soak_baseline
from autotune.study.view import StudyView


class Screening:
    def __init__(self, lease: Lease, boot: Boot, view: StudyView, recorder: Recorder, sampler: Sampler) -> None:
        self._view, self._recorder, self._sampler = view, recorder, sampler
        self._server = RunningServer(lease, boot, view, recorder, self._time_left)
        self._examiner = Examiner(self._server, view.state, recorder)
        self._trying: Settings | None = None
        self._trials = 0
        self._machine_fault = False

    def run(self) -> bool:
        """Run the boot, and return whether the machine was at fault."""
        self._server.serve(self._measure_all, self._record_failure)
        return self._machine_fault

    def _measure_all(self) -> None:
        server, proposal = self._server, self._server.boot.proposal
        if server.limits is None and proposal.booted != proposal.settings:
            raise TrialFailedError(Failure(cause=Cause.UNKNOWN, evidence=f"{LIMITS_HOOK} is not at work."))
        if failure := fallen_back(server.problem, proposal.settings, server.boot.facts):
            raise TrialFailedError(failure)
        self._examiner.check()
        with self._view.now() as now:
            new_loss = self._view.state.calibration.has_deep_reference and next_trial.has_new_loss(
                now, proposal.settings
            )
        if new_loss:
            self._examiner.measure()
        if self._view.state.calibration.workload:
            server.warm_up()
        else:
            calibrate_workload(server, self._view.state, self._recorder)
        self._run_trial(proposal.settings)
        if server.is_baseline and not self._study_baseline():
            return
        while (settings := self._next_settings()) is not None:
            self._run_trial(settings)
        self._examiner.check()
        self._profile_leader()

    def _study_baseline(self) -> bool:
        """Take from the baseline what others are held to. Returns whether its server can go on."""
        self._examiner.take_reference()
        reference = self._view.state.history.reference
        time_baseline_depths(self._server, self._view, reference.proof if reference else None)
        with self._view.now() as now:
            has_time = may_soak_baseline(now.search, now.budget)
        return not soak_baseline(self._server, self._view, plain_text=has_time).failure

    def _run_trial(self, settings: Settings) -> None:
        server, objective = self._server, self._server.problem.objective
        self._trying = settings
        measured = method_for(server.problem).finish_trial(server, settings, self._measure(settings))
        with self._view.now() as now:
            outcome = measured.outcome
            if outcome.status != "abandoned":
                outcome = outcome.but(violations=objective.violations(outcome, now.history.reference))
            self._recorder.end_trial(measured.settings, outcome, server.boot.number)
        self._trying, self._trials = None, self._trials + 1

    def _measure(self, settings: Settings) -> list[Measurement]:
        server, state, limits = self._server, self._view.state, self._limits(settings)
        with self._view.now() as now:
            bar, spare = next_trial.pruning(now), spare_in_search(now.search, now.budget, settings, server.context)
        task = Task(state.search_workload, leader=bar.leader, give_up_after=bar.give_up_after, spare_seconds=spare)
        measurements: list[Measurement] = []
        while True:
            measurements.append(server.measure(task, limits))
            speed = state.problem.objective.mean_speed(measurements, server.boot.gpus)
            if not next_trial.repeats(measurements, speed, state.pace, bar):
                return measurements

    def _limits(self, settings: Settings) -> Limits | None:
        server = self._server
        return server.limits and next_trial.limits_to_set(server.problem, settings, server.boot, server.limits)

    def _profile_leader(self) -> None:
        """Profile the leader, if this boot measured it. That comes last, since a profiled server may stay slower."""
        with self._view.now() as now:
            leader = next_trial.trial_to_profile(now, self._server.boot)
        if leader:
            self._server.profile(leader, self._limits(leader.settings))

    def _next_settings(self) -> Settings | None:
        boot, limits = self._server.boot, self._server.limits
        with self._view.now() as now:
            option = limits and next_trial.next_limits(now, self._sampler, boot, limits, self._trials)
            if not option:
                return None
            self._recorder.begin_trial(option.settings, boot.number)
            return option.settings

    def _time_left(self, step: Step) -> float:
        with self._view.now() as now:
            return search_deadline(now.search, now.budget, booting=step is Step.BOOTING)

    def _record_failure(self, failure: Failure) -> None:
        """Record a failure: as a retry if it may not be the settings' own, and otherwise as a failed trial."""
        server, boot = self._server, self._server.boot
        with self._view.now() as now:
            self._machine_fault = is_machine_fault(now, boot, failure)
            failure = failure.but(traffic="") if self._machine_fault else failure
            if self._trials:
                blamed = None if self._machine_fault or LIMITS_HOOK in failure.evidence else self._trying
                server.record(failure=failure)
            else:
                retry = search_retry(now, boot, failure, server.log)
                blamed = None if retry else boot.proposal.settings
                server.record(failure=failure, retry=retry or boot.retry)
            if blamed is not None:
                self._recorder.end_trial(blamed, Outcome(failure=failure), boot.number)
