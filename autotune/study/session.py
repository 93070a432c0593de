"""The parts that work on a study while it runs."""

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

from autotune.errors import StudyError
from autotune.execution.pool import Pool
from autotune.search.samplers.base import Sampler
from autotune.search.samplers.choice import SAMPLERS
from autotune.study.clock import Clock
from autotune.study.recorder import Recorder
from autotune.study.running import Running
from autotune.study.stages.booter import Booter
from autotune.study.state import State
from autotune.study.storage.optuna_trials import OptunaTrials
from autotune.study.storage.store import Store
from autotune.study.view import StudyView
from autotune.study.watcher import Watcher


class Session(NamedTuple):
    """One run's reader, writer, sampler and maker of plain boots."""

    view: StudyView
    recorder: Recorder
    sampler: Sampler
    booter: Booter


@contextlib.contextmanager
def open_session(
    state: State, store: Store, pool: Pool, watcher: Watcher, clock: Clock | None = None
) -> Iterator[Session]:
    """Open a study for running. The two sides of `compare` share one `clock`."""
    clock, running, lock = clock or Clock(pool.clock, state.progress.spent), Running(), threading.RLock()
    view = StudyView(state, clock, running, lock)
    sampler = SAMPLERS[state.problem.sampler](view.search)
    trials = OptunaTrials(store.optuna, sampler, store.folder)
    recorder = Recorder(state, store, trials, watcher, clock, running, lock)
    trials.close_unfinished()
    recorder.save()
    watcher.begin(view, store.folder)
    try:
        yield Session(view, recorder, sampler, Booter(view, recorder, pool))
    finally:
        with contextlib.suppress(StudyError):  # With a full disk, the next run does this.
            trials.close_unfinished()
