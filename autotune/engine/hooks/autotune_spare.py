"""A spare process for vLLM's engine, forked from a server before that can have touched CUDA.

Some models' code starts CUDA as the API server imports it. vLLM cannot fork its engine after that, and spawns a new
interpreter, which imports everything again. The spare takes that interpreter's place, with the imports done.
"""

from __future__ import annotations

import fcntl
import importlib
import json
import multiprocessing.util
import os
import resource
import socket
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

_MOST_DESCRIPTORS = 253  # Linux sends no more in one message.


def fork_spare() -> None:
    """Fork the spare, and let it stand in for the first interpreter that this process spawns once CUDA has started."""
    ours, theirs = socket.socketpair()
    server, spawn = os.getpid(), multiprocessing.util.spawnv_passfds
    if (spare := os.fork()) == 0:
        ours.close()
        _become_spawned(theirs)
    theirs.close()

    def spawn_or_wake(path: Any, args: Sequence[Any], passfds: Sequence[int]) -> int:
        torch = sys.modules.get("torch")
        # Whatever else makes vLLM spawn, such as a library to preload or numactl, needs a new interpreter.
        is_for_cuda = "--multiprocessing-fork" in args and torch and torch.cuda.is_initialized()
        if not is_for_cuda or os.getpid() != server or os.fsdecode(path) != sys.executable:
            return spawn(path, args, passfds)
        multiprocessing.util.spawnv_passfds = spawn
        # vLLM has raised its own limit on open files since the fork.
        resource.prlimit(spare, resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE))
        with ours:
            socket.send_fds(ours, [b" "], passfds)
            ours.sendall(json.dumps([args[-2], list(passfds), dict(os.environ)]).encode())
            ours.shutdown(socket.SHUT_WR)
        return spare

    multiprocessing.util.spawnv_passfds = spawn_or_wake


def _become_spawned(channel: socket.socket) -> NoReturn:
    """Wait for the server, and run what a new interpreter would, with the same descriptors and variables."""
    with channel, channel.makefile("rb") as stream:
        woken, received, *_ = socket.recv_fds(channel, 1, _MOST_DESCRIPTORS)
        if not woken:
            os._exit(0)
        program, wanted, env = json.load(stream)
    # They may have arrived under one another's numbers.
    parked = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(wanted) + 1) for descriptor in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(parked, wanted, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(env)
    # PyTorch has read this variable at its import, and vLLM sets it only now.
    if (threads := env.get("OMP_NUM_THREADS", "")).isdigit() and int(threads):
        importlib.import_module("torch").set_num_threads(int(threads))
    sys.argv = ["-c", "--multiprocessing-fork"]
    exec(program, {})
    sys.exit()
