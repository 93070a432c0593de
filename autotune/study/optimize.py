"""One run of a study: baseline, search, confirm and verdict, in one round or several."""

from autotune.engine import knobs
from autotune.execution.pool import Pool
from autotune.search.history import Trial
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


def optimize(state: State, store: Store, pool: Pool, watcher: Watcher, searches: bool = True) -> None:
    """Go on from the step that is due, until the study has its verdict. Without `searches`, from its finalists."""
    with open_session(state, store, pool, watcher) as session:
        loop, boots_after_last_round = SearchLoop(session.view, session.recorder, session.sampler, pool), -1
        while state.progress.due != "nothing":
            settles = state.progress.due == "confirm" and state.progress.verdict is not None
            if state.progress.due == "search":
                _search(session, loop, searches or boots_after_last_round >= 0)
            baseline = state.history.reference
            confirm(session.view, session.booter, settles)
            with session.view.now() as now:
                verdict = conclude(state, now.search, now.budget)
            # A round without a boot has learned nothing, so another would only repeat it.
            by_choice = any(finalist.chosen for finalist in state.progress.finalists)
            again = (
                not by_choice
                and len(state.history.boots) > boots_after_last_round
                and _search_was_wrong(state, verdict, baseline)
            )
            session.recorder.save(
                verdict=state.progress.verdict if again and verdict.reason is None else verdict,
                due="search" if again or state.progress.searches_on else "nothing",
            )
            boots_after_last_round = len(state.history.boots)


def advance(state: State, store: Store, pool: Pool, watcher: Watcher, boots: int) -> None:
    """Take one step of a study that shares its GPUs: the baseline, or else at most so many boots of the search."""
    with open_session(state, store, pool, watcher) as session:
        loop = SearchLoop(session.view, session.recorder, session.sampler, pool)
        if state.history.reference is None:
            session.recorder.save(ended=loop.measure_baseline())
        else:
            session.booter.take_reference()
            session.recorder.save(ended=loop.search(boots), due="search")


def _search(session: Session, loop: SearchLoop, searches: bool) -> None:
    """Measure the baseline, search, and store the finalists."""
    ended = loop.measure_baseline()
    if session.view.state.history.reference:
        session.booter.take_reference()
        ended = loop.search() if searches else session.view.state.progress.ended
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


def _search_was_wrong(state: State, verdict: Verdict, baseline: Trial | None) -> bool:
    """Whether a finalist or the baseline has failed its plain boot, or no finalist gains anything."""
    history, findings = state.history, verdict.findings
    if baseline and (history.trials[baseline.number].failure or history.failed_under_stress(baseline)):
        return True
    all_beaten = verdict.reason is None and bool(findings) and all(map(is_beaten, findings))
    return all_beaten or any(finding.safety == "failed" for finding in findings)
