"""Starts servers, each under a keeper that ends it if the tuner dies.

    launcher -> keeper (leads a new process group) -> vllm -> its engine and workers

Each line on standard input orders one server, and is answered with its keeper's process id. With
`--import-ahead` vLLM is imported once, here, and every server is forked from that.

The lifeline is a pipe that only the tuner can write to, so it closes however the tuner ends. The keeper is
the tuner's grandchild because Ray kills a lost worker's children, and only those.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, BinaryIO

LOG_LIMIT = 4 * 2**20
SLOW_IMPORTS = (
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.run_batch",
    "vllm.entrypoints.cli.serve",
    "vllm.v1.engine.core",
    "vllm.v1.worker.gpu_worker",
    "vllm.v1.worker.gpu.model_runner",
)


def take_orders(lifeline: int, answers: int, import_ahead: bool) -> dict[str, Any] | None:
    """Fork a keeper for each order on standard input. Returns an order only in the process that becomes its server."""
    os.set_inheritable(answers, False)
    if import_ahead:
        for module in SLOW_IMPORTS:
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
    while line := sys.stdin.readline():
        # Keepers are reaped only now. Until then their ids, which the tuner signals, cannot be given out again.
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if os.fork() == 0:
            os.setsid()
            os.write(answers, b"%d\n" % os.getpid())
            os.close(answers)
            order: dict[str, Any] = json.loads(line)
            keep_server(order, lifeline)
            return order
    return None


def keep_server(order: dict[str, Any], lifeline: int) -> None:
    """Fork the server and return in it. The keeper itself stays here until its group is killed."""
    output, server_end = os.pipe()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if (server := os.fork()) == 0:
        os.dup2(server_end, 1)
        os.dup2(server_end, 2)
        for descriptor in (output, server_end, lifeline):
            os.close(descriptor)
        return
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        watch(server, output, lifeline, Path(order["folder"]))
    finally:
        try:
            if order["cleanup"]:
                subprocess.run(order["cleanup"], capture_output=True, timeout=25)
            shutil.rmtree(order["folder"], ignore_errors=True)
        finally:
            os.killpg(0, signal.SIGKILL)


def watch(server: int, output: int, lifeline: int, folder: Path) -> None:
    running = True
    with (folder / "log").open("r+b", buffering=0) as log:
        while lifeline not in (ready := select.select([lifeline, output], [], [], 0.05)[0]):
            if ready:
                append(log, os.read(output, 2**16))
            elif running and (ended := os.waitpid(server, os.WNOHANG))[0]:
                # Only once the output is drained, so that the log is whole when the tuner sees this.
                running = False
                (folder / "exit").symlink_to(str(os.waitstatus_to_exitcode(ended[1])))


def append(log: BinaryIO, data: bytes) -> None:
    """Append to the log. Past the size limit, keep its start, with the facts, and its end, with the failure."""
    if log.tell() > LOG_LIMIT:
        log.seek(-LOG_LIMIT // 4, os.SEEK_END)
        data = b"\n[autotune: the middle of this log was dropped]\n" + log.read() + data
        log.truncate(log.seek(LOG_LIMIT // 4))
    log.write(data)


def become_server(order: dict[str, Any], import_ahead: bool) -> None:
    os.environ.update(order["env"])
    os.chdir(order["directory"] or ".")
    if not import_ahead:
        # Python ignores it, and that would be inherited.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execvp(order["argv"][0], order["argv"])
    sys.argv = order["argv"]
    importlib.import_module("autotune_warm_up").shorten()
    if os.environ.get("VLLM_WORKER_MULTIPROC_METHOD") == "fork":
        importlib.import_module("autotune_spare").fork_spare()
    importlib.import_module("vllm.entrypoints.cli.main").main()


if __name__ == "__main__":
    ahead = "--import-ahead" in sys.argv
    if server_order := take_orders(int(sys.argv[1]), int(sys.argv[2]), ahead):
        become_server(server_order, ahead)
