"""One run of a study, from its first boot to its verdict."""

import contextlib
import threading

from autotune.errors import StudyError
from autotune.execution.pool import Pool
from autotune.search.samplers.base import Sampler
from autotune.search.samplers.choice import SAMPLERS
from autotune.study.clock import Clock
from autotune.study.recorder import Recorder
from autotune.study.running import Running
from autotune.study.stages.confirm import Confirmation
from autotune.study.stages.loop import SearchLoop
from autotune.study.state import Progress, State, Verdict
from autotune.study.storage.optuna_trials import OptunaTrials
from autotune.study.storage.store import Store
from autotune.study.view import StudyView
from autotune.study.watcher import Watcher


def optimize(state: State, store: Store, pool: Pool, watcher: Watcher) -> None:
    clock, running, lock = Clock(pool.clock, state.progress.spent), Running(), threading.RLock()
    view = StudyView(state, clock, running, lock)
    sampler = SAMPLERS[state.problem.sampler](view.search)
    trials = OptunaTrials(store.optuna, sampler, store.folder)
    recorder = Recorder(state, store, trials, watcher, clock, running, lock)
    trials.close_unfinished()
    recorder.save()
    watcher.begin(view, store.folder)
    try:
        if not _settle(view, recorder, pool):
            _search_and_confirm(view, recorder, sampler, pool)
    finally:
        with contextlib.suppress(StudyError):  # With a full disk, the next run does this.
            trials.close_unfinished()


def _search_and_confirm(view: StudyView, recorder: Recorder, sampler: Sampler, pool: Pool) -> None:
    """Each plain boot corrects the estimates, so the search may go on after it."""
    search, confirmation = SearchLoop(view, recorder, sampler, pool), Confirmation(view, recorder, pool)
    ending = search.run()
    while confirmation.advance():
        ending = search.run()
    _record(recorder, view.state.progress, confirmation.verdict(ending), reopened=False)


def _settle(view: StudyView, recorder: Recorder, pool: Pool) -> bool:
    """Add confirming boots to an unsure verdict. Returns whether that was all that this run is for."""
    standing = view.state.progress.verdict
    if not (standing and standing.unsure and standing.finalist is not None):
        return False
    confirmation = Confirmation(view, recorder, pool, settles=standing.finalist)
    while confirmation.advance():
        pass
    done = view.state.budget <= (standing.settling_budget or 0) and not view.state.progress.wants_trials
    _record(recorder, view.state.progress, confirmation.verdict(standing.ended), reopened=not done)
    return done


def _record(recorder: Recorder, progress: Progress, verdict: Verdict, reopened: bool) -> None:
    before = progress.verdict.winner if progress.verdict else None
    replaced = () if before is None or before == verdict.winner else (before,)
    recorder.save(verdict=verdict, reopened=reopened, earlier_winners=progress.earlier_winners + replaced)
