"""Ending the process groups that tests start. Once a leader has been reaped, its id may be a stranger's."""

import os
import signal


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
