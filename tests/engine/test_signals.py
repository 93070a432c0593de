"""Only processes that the tuner started are signalled."""

import os
import signal
import subprocess

import psutil
import pytest

from autotune.engine.process_group import ProcessGroup
from tests.processes import has_ended, kill_group
from tests.rig import wait_for


@pytest.mark.slow
def test_a_number_that_vllms_python_prints_is_not_taken_for_a_process_group(rig):
    bystander = subprocess.Popen(["sleep", "600"], start_new_session=True)
    try:
        (rig.folder / "site").mkdir()
        hook = f"import sys\nif 'autotune_launcher' in str(sys.orig_argv): print({bystander.pid}, flush=True)\n"
        (rig.folder / "site/sitecustomize.py").write_text(hook)
        rig.env["PYTHONPATH"] += f":{rig.folder / 'site'}"
        rig.run("--trials", "1")
        assert not has_ended(bystander)
        assert ProcessGroup.led_by(bystander.pid, parent=os.getpid() + 1) is None
    finally:
        kill_group(bystander)


def test_a_group_whose_leader_was_reaped_is_ended_member_by_member(monkeypatch):
    leader = subprocess.Popen(["sh", "-c", "sleep 600 & read line"], stdin=subprocess.PIPE, start_new_session=True)
    group = ProcessGroup.led_by(leader.pid, parent=os.getpid())
    wait_for(group.followers)
    [follower] = group.followers()
    leader.communicate(b"\n")
    monkeypatch.delattr(os, "killpg")
    group.signal(signal.SIGKILL)
    wait_for(lambda: not group.members())
    assert not follower.is_running() or follower.status() == psutil.STATUS_ZOMBIE
