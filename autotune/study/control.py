"""A plain boot of a launch that has served before, after several others have failed alike."""

from autotune.engine.advice import advise
from autotune.errors import StudyError
from autotune.execution.bench import OutOfTimeError, TrialFailedError
from autotune.study.sitting import Sitting
from autotune.study.store import log_path


class Control(Sitting):
    def conduct(self) -> bool:
        """Stops the study if this launch fails too."""
        try:
            self.start()
            self.check_output()
            self.warm_up()
        except TrialFailedError as error:
            self.boot = self.boot.but(failure=error.failure)
        except OutOfTimeError:
            pass
        finally:
            try:
                self.stop()
            finally:
                self.boot = self.boot.but(retry=None)
                self.end()
        if failure := self.boot.failure:
            folder = self.ledger.store.folder
            raise StudyError(
                f"A launch that has served now fails too ({failure.cause}), so no setting is to blame: "
                f"{failure.evidence} {advise(failure, self.boot.facts)}"
                + (f" Log: {log_path(folder, self.boot.number)}" if folder else "")
            )
        return False

    def time_left(self, booting: bool) -> float:
        return self.ledger.budget().deadline
