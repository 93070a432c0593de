"""What a study takes over from an earlier one, with `--after`. It is stored, so a resume needs no other folder."""

import functools

from pydantic import Field

from autotune.engine.knobs import Settings
from autotune.measure.workload import Workload
from autotune.record import Record
from autotune.search.history import Boot, History, Trial

WINNER_REASON = "the earlier study's winner"
REPAIRED_WINNER_REASON = "the earlier study's winner, repaired"


class Earlier(Record):
    """What an earlier study has to offer. All its settings are changes to the present launch."""

    changes: tuple[str, ...] = ()
    """What differs between the two studies, in words."""
    winner: Settings = Field(default_factory=dict)
    repair: Settings = Field(default_factory=dict)
    """The settings that made the earlier launch boot."""
    workload: Workload | None = None
    trials: tuple[Trial, ...] = ()
    boots: tuple[Boot, ...] = ()
    """The earlier results and failures that still say something, in this field and the two before it."""
    correlation: float = 0
    """Between what a setting did to the speed then, and what it does now."""
    failures_hold: bool = False
    """Whether no change could have cured the earlier failures. If one could, they only make a setting less likely."""
    accepted_drafts: dict[str, tuple[float, ...]] = Field(default_factory=dict)
    new_values: tuple[tuple[str, str], ...] = ()
    """The earlier vLLM or GPU lacked these, each a knob and the text of its value."""

    @functools.cached_property
    def history(self) -> History:
        history = History()
        for boot in self.boots:
            history.put_boot(boot)
        for trial in self.trials:
            history.add_trial(trial)
        return history
