"""Every wait has a limit and hears signals, and an odd server gets one line."""

import signal
import socket

import psutil
import pytest

from tests.rig import SMALL_LOAD, wait_for


def name_of(process):
    """It is empty for a process that has ended since it was listed."""
    try:
        return process.name()
    except psutil.NoSuchProcess:
        return ""


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["refuse_check", "crash_check", "hang_check"])
def test_an_engine_that_dies_in_the_output_check_gave_no_wrong_answer(rig, fault):
    rig.fault(fault, {"linear-backend": "marlin"})
    rig.run("--tune", "linear-backend=auto,marlin", "--patience", "3s")
    [failed] = [trial for trial in rig.show()["trials"] if trial["cause"]]
    assert failed["changes"] == {"linear-backend": "marlin"} and failed["cause"] != "wrong_output"


@pytest.mark.slow
def test_the_output_check_hears_a_signal(rig):
    rig.fault("hang_check")
    with rig.start(*rig.run_words("--patience", "1h")) as driver:
        wait_for((rig.folder / "state/checking").exists)
        driver.terminate()
        assert "autotune resume" in "".join(driver.communicate(timeout=120)) and driver.returncode == 130


@pytest.mark.slow
def test_a_signal_while_ray_starts_is_an_interruption(rig):
    rig.env["FAKE_GPUS"] = "2"
    with rig.start(*rig.run_words()) as driver:
        wait_for(lambda: any("gcs_server" in name_of(process) for process in rig.survivors()))
        driver.send_signal(signal.SIGTERM)
        assert "Traceback" not in driver.communicate(timeout=120)[1] and driver.returncode == 130


@pytest.mark.slow
def test_an_idle_gap_is_no_stall(rig):
    load = [*SMALL_LOAD[:4], "--rate", "0.3", "--requests", "4", "--objective", "latency"]
    rig.call("run", "model", "--out", "study", *load, "--patience", "2s", "--trials", "1")
    assert rig.show()["best"]["changes"] == {}


@pytest.mark.parametrize(("fault", "code"), [("nan_metric", 0), ("null_usage", 1), ("no_id", 2)])
def test_bench_copes_with_an_odd_server_and_shows_no_key(rig, fault, code):
    rig.fault(fault)
    rig.env["VLLM_API_KEY"] = "hunter2-key\r"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with rig.serving("model", "--host", "127.0.0.1", "--port", port):
        done = rig.call("bench", "--url", f"http://127.0.0.1:{port}", *SMALL_LOAD, code=code)
    assert "hunter2" not in done.stdout + done.stderr and len(done.stderr.splitlines()) <= 2
