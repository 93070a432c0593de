"""Boots that yield no trial: a control after several have failed alike, and one for the reference answers."""

from autotune.engine.advice import advise
from autotune.errors import StudyError
from autotune.execution.pool import Lease
from autotune.search.history import Boot
from autotune.study.recorder import Recorder
from autotune.study.stages.answers import Examiner
from autotune.study.stages.server import RunningServer
from autotune.study.stages.soaking import soak_baseline
from autotune.study.view import StudyView


def run_control(lease: Lease, boot: Boot, view: StudyView, recorder: Recorder) -> bool:
    """Run a control, and stop the study if it fails. So it always returns False: the machine was not at fault."""
    server = RunningServer(lease, boot.but(retry=None), view, recorder, lambda _: view.budget().deadline)

    def work() -> None:
        # A lossy repair may be too far from the reference answers on a sound machine too.
        if not (examiner := Examiner(server, view.state, recorder)).lossy:
            examiner.check()
        server.warm_up()

    boot = server.serve(work, lambda failure: server.record(failure=failure))
    if failure := boot.failure:
        log = recorder.log_path(boot.number)
        raise StudyError(
            f"A launch that has served now fails too ({failure.cause}), so no setting is to blame: "
            f"{failure.evidence} {advise(failure, boot.facts)}" + (f" Log: {log}" if log else "")
        )
    return False


def run_for_answers(lease: Lease, boot: Boot, view: StudyView, recorder: Recorder) -> Boot:
    server = RunningServer(lease, boot, view, recorder, lambda _: view.budget().deadline)
    examiner = Examiner(server, view.state, recorder)

    def work() -> None:
        examiner.take_reference()
        if not view.state.baseline_soak:
            soak_baseline(server, view, plain_text=False)

    return server.serve(work, lambda failure: server.record(failure=failure))
