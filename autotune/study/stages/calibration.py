"""Sizing the workload on the first server that runs."""

from autotune.execution.worker import OutOfTimeError
from autotune.measure.measurement import Measurement
from autotune.measure.row_fitting import fit_rows
from autotune.measure.sizing import fit_context, size_workload
from autotune.measure.workload import Span, Workload
from autotune.search.history import Step
from autotune.study.recorder import Recorder
from autotune.study.stages.server import RunningServer
from autotune.study.state import State


def calibrate_workload(server: RunningServer, state: State, recorder: Recorder) -> None:
    workload, objective, pilots = state.problem.workload, state.problem.objective, list[Measurement]()
    if workload.rows:
        workload, notices = fit_rows(workload, server.count_rows(workload.rows), server.context, server.random_weights)
        for notice in notices:
            recorder.note(notice)

    def run_pilot(pilot: Workload) -> float:
        pilots.append(server.run(Step.SIZING, pilot))
        return pilots[-1].seconds

    # Kernels that compile on first use must not make the server look slow to the sizing.
    server.run(Step.SIZING, workload.burst(min(workload.in_flight, 4), min(16, server.context // 2), 4))
    sizing = size_workload(
        fit_context(workload, server.context, keep_lengths=bool(objective.slos)),
        run_pilot,
        state.budget,
        least_requests=max([objective.least_requests, *(slo.least_requests for slo in objective.slos)]),
        keep_lengths=bool(objective.slos),
    )
    sized = sizing.workload
    if any(row.capped for row in sized.rows) and not sized.rate:
        # The search reasons with the length that answers really have, which may be far below their caps.
        usual = max(round(pilots[-1].output_tokens / max(pilots[-1].completed_requests, 1)), 1)
        sized = sized.but(output_tokens=Span(usual, usual))
    recorder.calibrate(workload=sized, shortened=sizing.shortened, seconds=sizing.seconds)
    if not objective.chooses_load:
        recorder.say(f"Each measurement is {sizing.workload}.")
    if state.pace.load / 2 > server.time_left(Step.MEASURING):
        raise OutOfTimeError
