"""Real Ray over logical GPUs."""

import contextlib
import json
import os

import psutil
import pytest

from tests.processes import kill_group
from tests.ray_nodes import LOCAL_ONLY, cluster
from tests.rig import SMALL_LOAD, wait_for

pytestmark = pytest.mark.slow

VARIANTS_GAIN = {"FAKE_SLOW_WITHOUT": "VARIANT"}
MIXED = ["--tune", "tensor-parallel-size=1,2,4", "--tune", "env.VARIANT=a,b,c,d", "--trials", "13"]


def addresses_in_use(rig):
    seen = set()
    for process in rig.survivors():
        with contextlib.suppress(psutil.Error):
            seen |= {end.ip for link in process.net_connections() for end in (link.laddr, link.raddr) if end}
    return seen


def test_mixed_trials_share_eight_gpus_on_loopback(rig):
    rig.env |= VARIANTS_GAIN | {"FAKE_GPUS": "8", "FAKE_BOOT": "1", "FAKE_STEP": "0.01"}
    driver = rig.start(*rig.run_words("--gpu", "all", "--per-gpu", *MIXED))
    wait_for(lambda: len(rig.boots()) >= 4, seconds=300)
    assert addresses_in_use(rig) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    out, errors = driver.communicate()
    assert driver.returncode == 0, out + errors

    study, boots = rig.show(), rig.boots()
    # Stripping a finalist of what brings nothing may add a trial.
    assert len({json.dumps(trial["changes"]) for trial in study["trials"][:13]}) == 13
    assert not any(trial["cause"] for trial in study["trials"])
    assert {len(boot["gpus"]) for boot in boots} == {1, 2, 4}
    assert all(len(boot["gpus"]) == boot["args"].get("tensor-parallel-size", 1) for boot in boots)
    assert not any(boot["shared"] or "OMP_NUM_THREADS" in boot["env"] for boot in boots)
    assert {boot["nice"] for boot in boots} == {os.nice(0)}
    assert {trial["gpus"] * trial["replicas"] for trial in study["trials"][1:]} == {8}
    best = study["best"]
    assert best["score"] == pytest.approx(best["output_tokens_per_second"] / best["gpus"] / best["replicas"], rel=0.02)
    assert "tok/s per GPU" in out

    def overlapping(boot):
        spans = ((other["started"], other["started"] + other["seconds"]) for other in study["boot_details"])
        return sum(start < boot["started"] + boot["seconds"] and boot["started"] < end for start, end in spans)

    assert max(map(overlapping, study["boot_details"])) > 2
    assert all(overlapping(boot) == 1 for boot in study["boot_details"] if boot["confirms"] is not None)


def test_gpus_keep_their_numbers_under_a_preset_list_and_a_lost_worker_is_replaced(rig):
    rig.env |= VARIANTS_GAIN | {"FAKE_GPUS": "4", "CUDA_VISIBLE_DEVICES": "3,2"}
    rig.fault("hang_boot", boots=[1])
    driver = rig.start(*rig.run_words("--gpu", "all", "--tune", "env.VARIANT=a,b"))
    wait_for(lambda: len(rig.boots()) >= 2)
    # The server's parent is its keeper, then comes the launcher, then the worker.
    worker = psutil.Process(rig.boots()[1]["pids"][0]).parents()[2]
    assert worker in psutil.Process(driver.pid).children(recursive=True), "not a process of this study"
    worker.kill()
    out, errors = driver.communicate()
    assert driver.returncode == 0, out + errors
    study = rig.show()
    assert [trial["cause"] for trial in study["trials"]] == [None] * 3
    assert "worker_lost" in {boot["cause"] for boot in study["boot_details"]}
    assert {card for boot in rig.boots() for card in boot["gpus"]} == {"2", "3"}


def test_a_card_that_crashes_every_kernel_is_set_aside_and_a_setting_that_crashes_everywhere_is_blamed(rig):
    rig.env |= VARIANTS_GAIN | {"FAKE_GPUS": "2", "FAKE_BOOT": "2"}
    rig.fault("logs/illegal_memory_access_mtp", card="0")
    output = rig.run("--gpu", "all", "--tune", "env.VARIANT=a,b,c,d,e", "--trials", "6").stdout
    assert [trial["cause"] for trial in rig.show()["trials"]] == [None] * 6
    assert "GPU 0 keeps failing" in output and sum(boot["gpus"] == ["0"] for boot in rig.boots()) == 3

    del rig.env["FAKE_FAULTS"]
    rig.fault("logs/illegal_memory_access_mtp", {"linear-backend": "marlin"})
    output = rig.call("run", "model", "--gpu", "all", "--tune", "linear-backend=auto,marlin", *SMALL_LOAD).stdout
    assert output.count("trial 1 failed (cuda_fault)") == 1 and "set aside" not in output


def test_a_study_survives_the_loss_of_one_of_two_nodes(rig):
    rig.env |= LOCAL_ONLY | VARIANTS_GAIN | {"FAKE_GPUS": "4", "FAKE_BOOT": "2"}
    nodes = [rig.env | {"CUDA_VISIBLE_DEVICES": cards} for cards in ("0,1", "2,3")]
    with cluster(nodes, gpus_each=2) as (address, (_, second)):
        rig.env["FAKE_GPUS"] = "0"  # The driver's own machine has none.
        words = ["--ray-address", address, "--tune", "env.VARIANT=a,b,c,d,e,f", "--trials", "7"]
        driver = rig.start(*rig.run_words(*words))
        wait_for(lambda: any(boot["gpus"][0] in "23" for boot in rig.boots()[1:]))
        kill_group(second)
        out, errors = driver.communicate()
    assert driver.returncode == 0, out + errors
    study = rig.show()
    assert [trial["cause"] for trial in study["trials"]] == [None] * 7 and study["best"]["confirmed"]
    assert "set aside" in out and "KV cache size" in (rig.folder / "study/logs/boot-0.log").read_text()
