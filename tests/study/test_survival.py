"""A study outlives signals, faults and changes of its machine, and leaves nothing running."""

import os
import pty
import resource
import signal

import pytest

from tests.processes import orphans_unreaped
from tests.rig import wait_for

TUNE = ["--tune", "linear-backend=auto,marlin,humming"]


def start_and_hang(rig, *extra, **options):
    """A study that is stuck in its second boot, with the baseline's trial stored."""
    rig.fault("hang_boot", boots=[1])
    driver = rig.start(*rig.run_words(*TUNE, *extra), **options)
    wait_for(lambda: len(rig.boots()) >= 2)
    return driver


@pytest.mark.parametrize("gpus", ["1", "2"], ids=["local", "ray"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
@pytest.mark.slow
def test_a_stopped_study_leaves_nothing_and_resumes(rig, number, gpus):
    rig.env["FAKE_GPUS"] = gpus
    driver = start_and_hang(rig)
    driver.send_signal(number)
    errors = driver.communicate()[1]
    if number != signal.SIGKILL:
        assert driver.returncode == 130 and "autotune resume study" in errors
    rig.assert_nothing_is_left()
    before = rig.show()
    assert before["trials"][0]["score"] and not before["finished"]

    rig.call("resume", "study", "--trials", "3")
    after = rig.show()
    assert [trial["number"] for trial in after["trials"]] == [0, 1, 2] and after["best"]["confirmed"]
    assert {trial["settings"].get("linear-backend") for trial in after["trials"]} == {None, "marlin", "humming"}
    assert after["seconds"] > before["seconds"]


@pytest.mark.parametrize("gpus", ["1", "2"], ids=["local", "ray"])
@pytest.mark.slow
def test_a_killed_study_leaves_nothing_in_a_container_without_an_init(rig, gpus):
    rig.env["FAKE_GPUS"] = gpus
    with orphans_unreaped():
        driver = start_and_hang(rig)
        driver.kill()
        driver.communicate()
        rig.assert_nothing_is_left()


@pytest.mark.slow
def test_a_running_study_can_be_read_but_not_driven_twice(rig):
    driver = start_and_hang(rig)
    assert "already running" in rig.call("resume", "study", code=2).stderr
    assert rig.show()["best"]["confirmed"] is False
    exported = rig.call("export", "study")
    assert "model:" in exported.stdout and "not confirmed" in exported.stderr
    driver.terminate()
    driver.communicate()

    rig.env["FAKE_GPU_NAMES"] = "Another GPU"
    assert "changed from Logical GPU to Another GPU" in rig.call("resume", "study", code=2).stderr
    rig.env |= {"FAKE_GPU_NAMES": "Logical GPU", "FAKE_DRIVER": "590.2"}
    assert "driver changed from 580.1 to 590.2" in rig.call("resume", "study", "--trials", "1").stdout


@pytest.mark.slow
def test_a_study_outlives_its_terminal(rig):
    ours, theirs = pty.openpty()
    rig.env["TERM"] = "xterm"
    driver = rig.start(*rig.run_words("--trials", "2", *TUNE), stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    while b"left" not in shown:
        shown += os.read(ours, 4096)
    os.close(ours)
    driver.send_signal(signal.SIGHUP)
    assert b"\x1b[" in shown and driver.wait() == 0
    assert rig.show()["best"]["confirmed"]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("hang_boot", "timeout"),
        ("hang_request", "timeout"),
        ("crash", "runtime_oom"),
        ("truncate", "request_failed"),
        ("sigkill", "host_oom"),
        ("captured/v026_linear_machete_on_fp8", "unsupported_backend"),
    ],
)
@pytest.mark.slow
def test_a_fault_costs_one_trial(rig, fault, cause):
    rig.fault(fault, {"linear-backend": "marlin"})
    rig.run("--tune", "linear-backend=auto,marlin", "--patience", "3s")
    study = rig.show()
    assert [trial["cause"] for trial in study["trials"]] == [None, cause] and study["best"]["confirmed"]


@pytest.mark.slow
def test_a_stolen_port_is_not_blamed_on_the_settings(rig):
    rig.fault("steal_port", boots=[0, 2])
    rig.run("--trials", "1")
    study = rig.show()
    assert [trial["cause"] for trial in study["trials"]] == [None] and study["best"]["confirmed"]


@pytest.mark.slow
def test_a_full_disk_under_a_finalist_does_not_rule_it_out(rig):
    rig.fault("disk_full", boots=[1])
    assert "ran out of disk space" in rig.run("--trials", "1", code=1).stderr
    rig.run("--trials", "1")
    assert rig.show()["best"]["confirmed"]


@pytest.mark.slow
def test_logs_are_bounded(rig):
    rig.fault("flood")
    rig.run("--trials", "1")
    log = (rig.folder / "study/logs/boot-0.log").read_text()
    assert len(log) < 5 * 2**20 and "KV cache size" in log and "was dropped" in log


@pytest.mark.slow
def test_a_full_disk_stops_the_study_with_its_data_whole(rig):
    driver = rig.start(*rig.run_words(*TUNE))
    wait_for(lambda: len(rig.boots()) >= 2)
    # From now on no write of the driver's may reach past the first bytes of a file.
    resource.prlimit(driver.pid, resource.RLIMIT_FSIZE, (512, resource.RLIM_INFINITY))
    errors = driver.communicate()[1]
    assert driver.returncode == 1 and "If the disk is full" in errors and "Traceback" not in errors
    assert rig.show()["trials"][0]["score"]
    rig.call("resume", "study", "--trials", "2")
    assert rig.show()["best"]["confirmed"]
