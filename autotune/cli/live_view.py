"""Running studies on the screen: their events above a live panel in a terminal, and plain lines anywhere else."""

import contextlib
import os
import sys
import textwrap
import threading
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live
from rich.text import Text

from autotune.cli.screen import inert, wrapped
from autotune.report.events import Audience, Event
from autotune.report.progress import Status, status_of
from autotune.units import format_seconds

_PLAIN_STATUS_SECONDS = 30
_INDENTS = {"note": 0, "setup": 10}
"""The columns at which an event's further lines begin. Those of other kinds begin after the time."""


@contextlib.contextmanager
def terminal_may_be_gone() -> Iterator[None]:
    try:
        yield
    except OSError:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True


class LiveView:
    def __init__(self) -> None:
        self.audience = Audience(self._print)
        self._console = _Console(highlight=False, soft_wrap=True)
        self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stderr=False)
        self._closed = threading.Event()
        self._ticker = threading.Thread(target=self._tick, daemon=True)
        self._ticker.start()

    def close(self) -> None:
        self._closed.set()
        self._ticker.join()
        with terminal_may_be_gone():
            self._live.stop()

    def _print(self, event: Event) -> None:
        time = "" if event.seconds is None else f"[{format_seconds(event.seconds):>6}] "
        line = f"{time}{f'{event.study}: ' * bool(event.study)}{event.text}"
        with terminal_may_be_gone():
            self._console.print(Text(wrapped(line, sys.__stdout__, _INDENTS.get(event.kind, len(time)))))

    def _tick(self) -> None:
        is_live = self._console.is_terminal and not self._console.is_dumb_terminal
        while not self._closed.wait(1 if is_live else _PLAIN_STATUS_SECONDS):
            if (status := status_of(self.audience)) is None:
                continue
            if is_live:
                with terminal_may_be_gone():
                    self._live.start()
                    self._live.update(self._panel(status), refresh=True)
            else:
                in_sweep = bool(self.audience.sweep)
                doing = (f"{where}: {f'{study}, ' * in_sweep}{what}" for where, what, study in status.boots)
                self._print(Event(kind="boot", text="; ".join([status.headline, *doing]), seconds=status.spent))

    def _panel(self, status: Status) -> Text:
        lines = [*self._aligned(status.boots), *["Leading"] * bool(status.leaders), *self._aligned(status.leaders)]
        return Text.assemble(("\n" + self._cut(status.headline), "bold"), *(f"\n{line}" for line in lines))

    def _aligned(self, rows: list[tuple[str, str, str]]) -> list[str]:
        first, second = (max((len(row[column]) for row in rows), default=0) for column in (0, 1))
        return [self._cut(f"  {one:{first}}  {two:{second}}  {three}") for one, two, three in rows]

    def _cut(self, line: str) -> str:
        """The line, without the words that do not fit, so that the panel keeps its height."""
        width = self._console.width
        whole_words = {"break_long_words": False, "break_on_hyphens": False}
        return textwrap.fill(inert(line), width, max_lines=1, placeholder=" …", **whole_words)  # type: ignore[arg-type]
