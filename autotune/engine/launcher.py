"""The tuner's side of `hooks/autotune_launcher.py`."""

import json
import os
import select
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autotune.engine.environment import HOOKS, READ_AFTER_IMPORTING, flash_attention_cache
from autotune.engine.process_group import ProcessGroup
from autotune.launch.launch import Launch

NUMA_NODES = Path("/sys/devices/system/node")
_SHARED_CACHE = "autotune_triton:SharedCache"


class Launcher:
    """A process that starts servers which share one environment. With vLLM's `python`, it imports vLLM ahead."""

    def __init__(self, env: dict[str, str], python: str = "") -> None:
        self.env, self._one_at_a_time = env, threading.Lock()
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

    @property
    def shares_kernels(self) -> bool:
        return self.env.get("TRITON_CACHE_MANAGER") == _SHARED_CACHE

    def alive(self) -> bool:
        return self._process.poll() is None

    def start(self, order: dict[str, Any], tick: Callable[[], None]) -> ProcessGroup | None:
        """Start a server and return its process group; None if the launcher died. `tick` may raise to stop the wait."""
        with self._one_at_a_time:
            return self._start(order, tick) if self._lifeline >= 0 else None

    def _start(self, order: dict[str, Any], tick: Callable[[], None]) -> ProcessGroup | None:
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


class Launchers:
    """A worker's two launchers, with and without vLLM imported. Each is reused until its environment changes."""

    def __init__(self, python: str) -> None:
        self._python, self._lock = python, threading.Lock()
        self._launchers: dict[bool, Launcher] = {}

    def for_launch(self, launch: Launch, env: dict[str, str], import_ahead: bool, hooked: bool) -> Launcher:
        env = {name: value for name, value in env.items() if name not in READ_AFTER_IMPORTING}
        ahead = import_ahead and bool(self._python)
        if hooked or self._python:
            env["PYTHONPATH"] = ":".join(filter(None, [env.get("PYTHONPATH"), str(HOOKS)]))
        # Triton builds nothing if it cannot find the class, as behind a wrapper, or in the workers of a running Ray.
        on_ray = "ray" in map(launch.args.get, ("distributed-executor-backend", "data-parallel-backend"))
        if self._python and not on_ray:
            env.setdefault("TRITON_CACHE_MANAGER", _SHARED_CACHE)
            env = flash_attention_cache() | env
        if ahead and not _may_bind_to_a_socket(env):
            # Or the engine would import everything again. vLLM overrides this where forking is unsafe.
            env.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")
        with self._lock:
            launcher = self._launchers.get(ahead)
            if launcher is None or launcher.env != env or not launcher.alive():
                if launcher:
                    launcher.close()
                launcher = self._launchers[ahead] = Launcher(env, self._python if ahead else "")
            return launcher

    def close(self) -> None:
        while self._launchers:
            self._launchers.popitem()[1].close()


def _may_bind_to_a_socket(env: dict[str, str]) -> bool:
    """Whether vLLM may bind its engine to the GPU's NUMA node. It does so only for an engine that it spawns."""
    return len(list(NUMA_NODES.glob("node[0-9]*"))) > 1 and bool(shutil.which("numactl", path=env.get("PATH")))
