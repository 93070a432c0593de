"""The events of a study, for whoever shows them."""

from pathlib import Path

from autotune.search.history import Boot, Trial
from autotune.study.view import StudyView


class Watcher:
    """A listener to what happens in a study. This base class does nothing with it."""

    def begin(self, view: StudyView, folder: Path | None) -> None: ...

    def say(self, text: str) -> None: ...

    def boot_began(self, boot: Boot) -> None: ...

    def boot_ended(self, boot: Boot) -> None: ...

    def trial_ended(self, trial: Trial) -> None: ...
