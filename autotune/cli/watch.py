"""A running study on the screen: a live panel in a terminal, and plain lines anywhere else."""

import contextlib
import os
import shlex
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from autotune.cli.screen import inert, print_summary, warn
from autotune.errors import StudyError
from autotune.report.best_files import write_best
from autotune.report.result import Result
from autotune.report.setup import setup_rows
from autotune.report.summary import summarize
from autotune.report.verdict_text import score_text
from autotune.search.history import Boot, Step, Trial
from autotune.search.models.host_limit import busy_share, is_host_bound
from autotune.search.space import describe_settings
from autotune.search.survey import findings_of
from autotune.study.storage.store import Store
from autotune.study.view import StudyView
from autotune.study.watcher import Watcher
from autotune.units import counted, format_seconds

_PLAIN_STATUS_SECONDS = 30


def watch(run: Callable[[Watcher], Store]) -> int:
    """Run a study in view, and return the exit code."""
    # A study outlives its terminal. Ray's processes inherit this too.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    terminal = _Terminal()
    try:
        with contextlib.closing(terminal):
            store = run(terminal)
    except (KeyboardInterrupt, StudyError):
        if terminal.folder:
            with _terminal_may_be_gone():
                folder = shlex.quote(terminal.folder)
                warn(f"Stopped. Every finished trial is kept. To go on:\n  autotune resume {folder}")
        raise
    assert store.folder
    result = Result(store.load())
    notices = write_best(result, store.folder)
    with _terminal_may_be_gone():
        for notice in notices:
            warn(notice)
        print_summary(summarize(result, store.folder))
    return 0 if result.best else 1


@contextlib.contextmanager
def _terminal_may_be_gone() -> Iterator[None]:
    try:
        yield
    except OSError:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True


class _Terminal(Watcher):
    def __init__(self) -> None:
        self.folder = ""
        self._console = _Console(highlight=False, soft_wrap=True)
        self._study: StudyView | None = None
        self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stderr=False)
        self._closed = threading.Event()
        self._ticker = threading.Thread(target=self._tick, daemon=True)

    def begin(self, study: StudyView, folder: Path | None) -> None:
        self._study, self.folder = study, str(folder)
        knobs = ", ".join(study.state.problem.space.knobs) or "nothing"
        for label, text in [*setup_rows(study.state), ("Searching", knobs), ("Study", self.folder)]:
            self.say(f"{label:<10}{text}")
        if study.state.history.trials:
            trials = counted(len(study.state.history.trials), "trial")
            self.say(f"Resuming after {trials}, with {format_seconds(study.budget().left)} left.")
        if self._console.is_terminal:
            self._live.start()
        self._ticker.start()

    def say(self, text: str) -> None:
        with _terminal_may_be_gone():
            self._console.print(Text(inert(text)))

    def boot_began(self, boot: Boot) -> None:
        proposal = boot.proposal
        if proposal.slices:
            return self._event(
                f"boot {boot.number} on {boot.where}: a survey of kernels on {len(proposal.slices)} slices"
            )
        reason = f" ({proposal.reason})" if proposal.reason else ""
        raised = "; other batch limits will be measured on the same boot" * (proposal.booted != proposal.settings)
        return self._event(
            f"boot {boot.number} on {boot.where}{reason}: {describe_settings(proposal.settings)}{raised}"
        )

    def boot_ended(self, boot: Boot) -> None:
        assert self._study
        trials = [trial for trial in self._study.state.history.trials[-100:] if trial.boot == boot.number]
        if boot.slices:
            for found in findings_of(boot, self._study.state.problem.deployment.checkpoint):
                told = found.failure and f"failed ({found.failure.cause}): {found.failure.evidence}"
                self._event(f"{describe_settings(found.kernel)} {told or f'predicts {1 / (found.gpu_time or 1):.2f}x'}")
        elif boot.failure and (boot.confirms is not None or not trials or len(trials) > 1):
            self._event(f"boot {boot.number} failed ({boot.failure.cause}): {boot.failure.evidence}")
        elif boot.confirms is not None and boot.measurements:
            score = self._study.state.problem.objective.score(boot, boot.gpus) or 0
            misses = ", misses a limit" * bool(boot.miss)
            self._event(f"trial {boot.confirms} on a confirming boot: {self._score(score)}{misses}")
        elif not trials:
            self._event(f"boot {boot.number} was stopped before it gave a result")
        if boot.profile and boot.profile.gpu_seconds:
            busy, limit = busy_share(boot.profile), ", so the host is the limit" * is_host_bound(boot.profile)
            self._event(f"in trial {boot.profile.trial} the GPU works {busy:.0%} of the time{limit}")

    def trial_ended(self, trial: Trial) -> None:
        if trial.failure:
            outcome = f"failed ({trial.failure.cause}): {trial.failure.evidence}"
        else:
            outcome = "stopped early, as it is clearly slower" if trial.score is None else self._score(trial.score)
            outcome += f"{', misses a limit' * bool(trial.miss)}: {describe_settings(trial.settings)}"
        self._event(f"trial {trial.number} {outcome}")

    def close(self) -> None:
        self._closed.set()
        if self._ticker.is_alive():
            self._ticker.join()
        with _terminal_may_be_gone():
            self._live.stop()

    def _event(self, text: str) -> None:
        assert self._study
        self.say(f"[{format_seconds(self._study.clock.elapsed()):>6}] {text}")

    def _score(self, score: float) -> str:
        assert self._study
        return score_text(self._study.state.problem.objective, score)

    def _tick(self) -> None:
        live = self._live.is_started
        while not self._closed.wait(1 if live else _PLAIN_STATUS_SECONDS):
            if live:
                with _terminal_may_be_gone():
                    self._live.update(self._panel(), refresh=True)
            else:
                self._event("; ".join(self._status()))

    def _panel(self) -> RenderableType:
        return Text(inert("\n" + "\n".join(self._status())), style="bold")

    def _status(self) -> list[str]:
        study = self._study
        assert study
        lines = []
        for number, boot in list(study.running.items()):
            step = (boot.lease.worker.phase() or "starting") if boot.step is Step.BOOTING else boot.step
            lines.append(
                f"boot {number} on {boot.lease}: {step}, {format_seconds(study.clock.elapsed() - boot.started)}"
            )
        leader = study.state.problem.objective.best(study.state.history.trials)
        leading = f"trial {leader.number} leads with {self._score(leader.score or 0)}" if leader else "no leader yet"
        if confirming := [
            n for number in list(study.running) if (n := study.state.history.boots[number].confirms) is not None
        ]:
            leading = f"confirming trial {confirming[0]}"
        trials, left = counted(len(study.state.history.trials), "trial"), format_seconds(study.budget().left)
        return [*lines, f"{trials}, {leading}, {left} left"]
