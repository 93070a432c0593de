"""A plain boot of a launch that has served before, after several others have failed alike."""

from autotune.engine.advice import advise
from autotune.engine.causes import Failure
from autotune.errors import StudyError
from autotune.execution.pool import Lease
from autotune.search.history import Boot
from autotune.study.recorder import Recorder
from autotune.study.stages.server import RunningServer
from autotune.study.view import StudyView


def run_control(lease: Lease, boot: Boot, view: StudyView, recorder: Recorder) -> bool:
    """Run a control, and stop the study if it fails. So it always returns False: the machine was not at fault."""
    server = RunningServer(lease, boot.but(retry=None), view, recorder, lambda _: view.budget().deadline)

    def work() -> None:
        server.check_output()
        server.warm_up()

    def record(failure: Failure) -> None:
        server.boot = server.boot.but(failure=failure)

    boot = server.serve(work, record)
    if failure := boot.failure:
        log = recorder.log_path(boot.number)
        raise StudyError(
            f"A launch that has served now fails too ({failure.cause}), so no setting is to blame: "
            f"{failure.evidence} {advise(failure, boot.facts)}" + (f" Log: {log}" if log else "")
        )
    return False
