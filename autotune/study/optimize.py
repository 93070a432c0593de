"""One run of a study: baseline, search, confirm and verdict, in one round or several."""

from autotune.engine import knobs
from autotune.execution.pool import Pool
from autotune.search.history import Boot
from autotune.study.decisions.finalists import choose_finalists, closing_settings
from autotune.study.decisions.outlook import conclude
from autotune.study.session import Session, open_session
from autotune.study.stages.confirm import confirm
from autotune.study.stages.loop import SearchLoop
from autotune.study.state import State
from autotune.study.storage.store import Store
from autotune.study.verdict import Verdict, is_beaten
from autotune.study.watcher import Watcher

_MOST_CLOSING_TRIALS = 3
_MOST_PAIRS, _MOST_PAIRS_TO_SETTLE = 6, 24
"""The most pairs of plain boots for one finalist: in a round, and in a resume that is to settle an unsure verdict."""


def optimize(state: State, store: Store, pool: Pool, watcher: Watcher) -> None:
    """Go on from the step that is due, until the study has its verdict."""
    with open_session(state, store, pool, watcher) as session:
        loop = SearchLoop(session.view, session.recorder, session.sampler, pool)
        while state.progress.due != "nothing":
            settles = state.progress.due == "confirm" and state.progress.verdict is not None
            if state.progress.due == "search":
                _search(session, loop)
            boots_before = len(state.history.boots)
            confirm(session.view, session.booter, _MOST_PAIRS_TO_SETTLE if settles else _MOST_PAIRS)
            with session.view.now() as now:
                verdict = conclude(state, now.search, now.budget)
            if _needs_another_round(verdict, list(state.history.boots.values())[boots_before:]):
                session.recorder.save(due="search")
            else:
                session.recorder.save(verdict=verdict, due="search" if state.progress.searches_on else "nothing")


def _search(session: Session, loop: SearchLoop) -> None:
    """Measure the baseline, search, and store the finalists."""
    ended = loop.measure_baseline()
    if session.view.state.history.reference:
        ended = loop.search()
        _measure_closing_trials(session, loop)
    with session.view.now() as now:
        finalists = choose_finalists(now) if now.history.reference else ()
    session.recorder.save(due="confirm", ended=ended, finalists=finalists, searches_on=False)


def _measure_closing_trials(session: Session, loop: SearchLoop) -> None:
    for _ in range(_MOST_CLOSING_TRIALS):
        with session.view.now() as now:
            settings = closing_settings(now) if now.history.reference else None
        if settings is None:
            return
        if settings.get(knobs.LENGTH) == knobs.AUTO:
            loop.screen(settings)  # An export has its context written out, and only a boot can tell that.
        else:
            session.booter.boot_new(settings)


def _needs_another_round(verdict: Verdict, confirming_boots: list[Boot]) -> bool:
    """Whether the confirmation has shown the search to be wrong: a launch failed, or no finalist gains anything."""
    all_beaten = verdict.reason is None and bool(verdict.findings) and all(map(is_beaten, verdict.findings))
    return any(boot.failure or boot.miss or all_beaten for boot in confirming_boots)
