"""Ending the process groups that tests start. Once a leader has been reaped, its id may be a stranger's."""

import contextlib
import ctypes
import os
import signal

import psutil

PR_SET_CHILD_SUBREAPER = 36


def has_ended(process):
    """Unlike `poll`, this does not reap it."""
    return process.returncode is not None or bool(
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    )


def kill_group(process):
    """Of a process that was started with `start_new_session`."""
    if process.returncode is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def orphans_unreaped():
    """Orphans that end stay zombies, as in a container whose first process is `sleep infinity`."""
    before, prctl = set(psutil.Process().children()), ctypes.CDLL(None).prctl
    assert prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    try:
        yield
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
        for orphan in set(psutil.Process().children()) - before:
            orphan.kill()
            orphan.wait()
