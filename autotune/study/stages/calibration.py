"""Sizing the workload on the first server that runs."""

from autotune.execution.worker import OutOfTimeError
from autotune.measure.sizing import fit_context, keep_rows_that_fit, size_workload
from autotune.search.history import Step
from autotune.study.recorder import Recorder
from autotune.study.stages.server import RunningServer
from autotune.study.state import State


def calibrate_workload(server: RunningServer, state: State, recorder: Recorder) -> None:
    asked, objective = state.problem.workload, state.problem.objective
    workload = keep_rows_that_fit(asked, server.count_tokens(asked.rows), server.context) if asked.rows else asked
    if dropped := len(asked.rows) - len(workload.rows):
        recorder.note(f"{dropped} of the workload's requests do not fit the context, and are not sent.")
    # Kernels that compile on first use must not make the server look slow to the sizing.
    server.run(Step.SIZING, workload.burst(min(workload.in_flight, 4), min(16, server.context // 2), 4))
    sizing = size_workload(
        fit_context(workload, server.context, keep_lengths=bool(objective.slos)),
        lambda pilot: server.run(Step.SIZING, pilot).seconds,
        state.budget,
        least_requests=max([objective.least_requests, *(slo.least_requests for slo in objective.slos)]),
        keep_lengths=bool(objective.slos),
    )
    recorder.calibrate(workload=sizing.workload, shortened=sizing.shortened, seconds=sizing.seconds)
    recorder.say(f"Each measurement is {sizing.workload}.")
    if state.pace.load / 2 > server.time_left(Step.MEASURING):
        raise OutOfTimeError
