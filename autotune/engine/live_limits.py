"""The tuner's side of `hooks/autotune_limits.py`."""

import json
import time
from pathlib import Path
from typing import NamedTuple

from autotune.engine.endpoint import Endpoint
from autotune.writing import write_file

SCHEDULER_CLASS = "autotune_limits.LiveLimits"


class Limits(NamedTuple):
    seqs: int
    tokens: int


class LiveLimits:
    def __init__(self, folder: Path, endpoint: Endpoint) -> None:
        self.folder, self._endpoint = folder, endpoint
        folder.mkdir()
        # A container may run as another user. The parent folder keeps the host's other users out.
        folder.chmod(0o777)

    def applied(self) -> Limits | None:
        """None if the hook is not at work."""
        try:
            return Limits(*json.loads((self.folder / "applied.json").read_text()))
        except (OSError, ValueError):
            return None

    def apply(self, limits: Limits) -> bool:
        """The scheduler looks at the file when a request finds it idle, so send some until one does."""
        if self.applied() == limits:
            return True
        write_file(self.folder / "wanted.json", json.dumps(limits))
        for attempt in range(8):
            self._endpoint.post("/v1/completions", {"prompt": [300], "max_tokens": 1})
            if self.applied() == limits:
                return True
            time.sleep(0.1 * attempt)
        return False
