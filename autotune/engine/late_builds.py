"""Noticing the kernels that a server builds while it serves. Each one stalls it for seconds."""

import contextlib
import re
from pathlib import Path

from autotune.engine.install import Install
from autotune.launch.launch import Launch

_LOG_EACH = "jit-monitor-verbose"
_LOGGED = re.compile(rb"(Triton kernel )?JIT compilation during inference: ")


def logging_each_build(launch: Launch, install: Install) -> Launch:
    """The launch with the flag without which vLLM logs only the first of a kernel's variants."""
    return launch.but(args=launch.args | {_LOG_EACH: True}) if _LOG_EACH in install.flags else launch


def count_builds(log: Path, triton_counter: Path | None) -> int:
    """The builds so far. Triton's come from `SharedCache` where that runs: the log also has those read from disk."""
    count = 0
    with contextlib.suppress(FileNotFoundError):
        count += sum(not (triton_counter and triton) for triton in _LOGGED.findall(log.read_bytes()))
        count += triton_counter.stat().st_size if triton_counter else 0
    return count
