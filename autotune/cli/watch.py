"""Running a study or a sweep in view: its events as they happen, and then its answer."""

import contextlib
import shlex
import signal
from collections.abc import Callable, Iterator, Sequence

from autotune.cli.live_view import LiveView, terminal_may_be_gone
from autotune.cli.screen import warn
from autotune.cli.summary_view import print_brief, print_overview
from autotune.errors import StudyError
from autotune.report.best_files import write_best
from autotune.report.events import Audience, Narrator
from autotune.report.result import Result
from autotune.report.summary import summarize
from autotune.study.storage.store import Store
from autotune.study.watcher import Watcher
from autotune.sweep.matrix import Planned
from autotune.sweep.overview import Overview
from autotune.sweep.run import run_sweep


def watch_study(run: Callable[[Watcher], Store]) -> int:
    """Run a study, and return the exit code."""
    with _in_view("To go on:\n  autotune resume {}") as audience:
        store = run(Narrator(audience))
    assert store.folder
    result = Result(store.load())
    notices = write_best(result, store.folder)
    with terminal_may_be_gone():
        for notice in notices:
            warn(notice)
        print_brief(summarize(result, store.folder))
    return 0 if result.best else 1


def watch_sweep(planned: Sequence[Planned]) -> int:
    """Run a sweep, and return the exit code."""
    with _in_view("The same command goes on from here. To see how it stands:\n  autotune show {}") as audience:
        overview = Overview(run_sweep(planned, audience))
    with terminal_may_be_gone():
        print_overview(overview, after_run=True)
    return 0 if overview.has_export else 1


@contextlib.contextmanager
def _in_view(to_go_on: str) -> Iterator[Audience]:
    # A study outlives its terminal. Ray's processes inherit this too.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    view = LiveView()
    try:
        with contextlib.closing(view):
            yield view.audience
    except (KeyboardInterrupt, StudyError):
        if folder := view.audience.folder:
            with terminal_may_be_gone():
                warn(f"Stopped. Every finished trial is kept. {to_go_on.format(shlex.quote(str(folder)))}")
        raise
