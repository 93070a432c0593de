"""The tuner's side of `hooks/autotune_launcher.py`."""

import json
import os
import select
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from autotune.engine.environment import HOOKS
from autotune.engine.process_group import ProcessGroup


class Launcher:
    """Good for any number of servers that share one environment. `python` is vLLM's, to import it ahead."""

    def __init__(self, env: dict[str, str], python: str = "") -> None:
        self.env = env
        watched, self._lifeline = os.pipe()
        # Answers have a pipe of their own, since anything that Python imports may write to standard output.
        self._answers, answering = os.pipe()
        script = [str(HOOKS / "autotune_launcher.py"), str(watched), str(answering)]
        self._process = subprocess.Popen(
            [python, *script, "--import-ahead"] if python else [sys.executable, "-I", *script],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            pass_fds=[watched, answering],
            start_new_session=True,
        )
        os.close(watched)
        os.close(answering)

    def alive(self) -> bool:
        return self._process.poll() is None

    def start(self, order: dict[str, Any], tick: Callable[[], None]) -> ProcessGroup | None:
        """The server's process group; None if the launcher died. `tick` may raise to stop the wait."""
        assert self._process.stdin
        try:
            self._process.stdin.write(json.dumps(order).encode() + b"\n")
        except BrokenPipeError:
            return None
        try:
            while not select.select([self._answers], [], [], 0.1)[0]:
                tick()
        except BaseException:
            # Or the next order would be given this one's answer.
            self.close()
            raise
        answer = os.read(self._answers, 64).strip()
        return ProcessGroup.led_by(int(answer), parent=self._process.pid) if answer.isdigit() else None

    def close(self) -> None:
        if self._lifeline >= 0:
            os.close(self._lifeline)
            os.close(self._answers)
            self._lifeline = -1
            self._process.kill()
            self._process.communicate()
