"""The time that a study has spent, over all of its runs."""

from collections.abc import Callable


class Clock:
    def __init__(self, now: Callable[[], float], spent: float) -> None:
        """Count on from the seconds already spent. `now` is a monotonic clock, which simulated studies replace."""
        self._now, self._zero = now, now() - spent

    def elapsed(self) -> float:
        return self._now() - self._zero
