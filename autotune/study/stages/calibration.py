"""Sizing the workload on the first server that runs."""

from collections.abc import Callable

from autotune.errors import InputError
from autotune.execution.worker import OutOfTimeError
from autotune.measure.measurement import Measurement
from autotune.measure.natural_text import PROSE, code_text
from autotune.measure.row_fitting import fit_rows
from autotune.measure.rows import LETTERS_A_TOKEN, Row
from autotune.measure.sizing import Sizing, fit_context, size_workload
from autotune.measure.workload import Span, Workload
from autotune.search.history import Step
from autotune.study.recorder import Recorder
from autotune.study.sizer import SharedSizing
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

    def size() -> Sizing:
        return size_workload(
            fit_context(workload, server.context, keep_lengths=bool(objective.slos)),
            run_pilot,
            state.budget,
            least_requests=max([objective.least_requests, *(slo.least_requests for slo in objective.slos)]),
            keep_lengths=bool(objective.slos),
        )

    sizing = _shared_sizing(server, state.sizing, size, recorder) if state.sizing else size()
    sized = sizing.workload
    if pilots and any(row.capped for row in sized.rows) and not sized.rate:
        # The search reasons with the length that answers really have, which may be far below their caps.
        usual = max(round(pilots[-1].output_tokens / max(pilots[-1].completed_requests, 1)), 1)
        sized = sized.but(output_tokens=Span(usual, usual))
    recorder.calibrate(workload=sized, shortened=sizing.shortened, seconds=sizing.seconds)
    if not objective.chooses_load:
        recorder.say(f"Each measurement is {sizing.workload}.")
    if not pilots:
        server.warm_up()
    if state.pace.load / 2 > server.time_left(Step.MEASURING):
        raise OutOfTimeError


def _shared_sizing(
    server: RunningServer, shared: SharedSizing, size: Callable[[], Sizing], recorder: Recorder
) -> Sizing:
    (tokens,) = server.count_rows((Row(body={"prompt": PROSE[:4000] + code_text(2000)}),)).lengths
    recorder.calibrate(text_tokens=(tokens := tokens if isinstance(tokens, int) else 6000 // LETTERS_A_TOKEN))
    sizing = shared.get(size, tokens)
    if not sizing.workload.rows and sizing.workload.longest > server.context:
        raise InputError(
            f"Its context of {server.context:,} tokens is too short for the requests of {sizing.workload.longest:,} "
            "that the sweep's other cells get. Lower --prompt-tokens, or give it a study of its own."
        )
    return sizing
