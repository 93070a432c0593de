"""The tuner's side of `hooks/autotune_limits.py`."""

import json
import time
from pathlib import Path
from typing import NamedTuple

from autotune.engine.endpoint import Endpoint
from autotune.writing import replacing

SCHEDULER_CLASS = "autotune_limits.LiveLimits"


class Limits(NamedTuple):
    """What the scheduler may put into a step."""

    seqs: int
    tokens: int
    depth: int = 0
    """The tokens that are drafted for each request, or zero to leave that as it was booted."""


def give_order(path: Path, text: str) -> None:
    """Write a file for a hook, which in a container may run as another user."""
    with replacing(path) as draft:
        draft.write_text(text)
        draft.chmod(0o644)


class LiveLimits:
    def __init__(self, folder: Path, endpoint: Endpoint) -> None:
        self._folder, self._endpoint = folder, endpoint

    def applied(self) -> Limits | None:
        """The limits that the scheduler last confirmed, or None if the hook is not running."""
        try:
            return Limits(*json.loads((self._folder / "applied.json").read_text()))
        except (OSError, ValueError):
            return None

    def apply(self, limits: Limits) -> bool:
        """Set the limits, and return whether the scheduler confirmed them.

        It reads the file only when a request finds it idle, so this sends requests until one does.
        """
        if self.applied() == limits:
            return True
        give_order(self._folder / "wanted.json", json.dumps(limits))
        for attempt in range(8):
            self._endpoint.post("/v1/completions", {"prompt": [300], "max_tokens": 1})
            if self.applied() == limits:
                return True
            time.sleep(0.1 * attempt)
        return False
