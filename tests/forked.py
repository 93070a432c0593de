"""The `autotune` command in a process forked from one that has imported it, which saves a second a call."""

import importlib
import multiprocessing.forkserver
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preloaded"])


def prepare():
    """Start importing now, before a test changes this process's environment."""
    multiprocessing.forkserver.ensure_running()


def call_forked(words, cwd, env, timeout):
    with tempfile.TemporaryDirectory() as scratch:
        out, err = Path(scratch, "out"), Path(scratch, "err")
        process = _CONTEXT.Process(target=_become_command, args=(words, cwd, env, out, err))
        process.start()
        try:
            process.join(timeout)
        finally:
            process.kill()
            process.join()
        return subprocess.CompletedProcess(words, process.exitcode, out.read_text(), err.read_text())


def _become_command(words, cwd, env, out, err):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = ["autotune", *words]
    importlib.import_module("autotune.cli.main").main()
