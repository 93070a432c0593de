"""Surveys and FlashInfer's build, with real processes and the fake vLLM."""

import json
import os
import sys

import psutil
import pytest

from autotune.engine.flashinfer_build import BuildOrder, FlashInferBuild, builds_resting
from autotune.launch.launch import Launch
from autotune.search.survey import surveys
from autotune.study.storage.store import Store
from tests.rig import wait_for

BUILDER = """
import os, subprocess, types
def gen_batch_prefill_module(*arguments):
    def build(verbose):
        print(arguments[:3], os.environ["FLASHINFER_CUDA_ARCH_LIST"], file=open(os.environ["BUILT"], "a"), flush=True)
        subprocess.run(["sh", "-c", os.environ["COMPILER"]], check=True, process_group=0)
    return types.SimpleNamespace(is_aot=False, build=build)
"""


@pytest.mark.slow
@pytest.mark.parametrize("gpus", [1, 2])
def test_a_survey_runs_on_slices_and_is_shown(rig, gpus):
    rig.env |= {"FAKE_COMPILE": "90", "FAKE_GPUS": str(gpus), "FAKE_STEP": "0.015"}
    rig.fault("captured/v026_linear_machete_on_fp8", {"linear-backend": "humming"})
    kept = "max-num-seqs,max-num-batched-tokens,enforce-eager,compilation-config,max-cudagraph-capture-size"
    kept += ",gpu-memory-utilization,speculative-config,tensor-parallel-size,pipeline-parallel-size,attention-backend"
    rig.run("--pin", kept, "--lossless", "--trials", "2")
    slices = [boot["args"] for boot in rig.boots() if "hf-overrides" in boot["args"]]
    assert {args.get("linear-backend") for args in slices} == {None, "marlin", "humming"}
    shown = rig.show()
    rows = {row["kernel"]["linear-backend"]: row for row in shown["kernels"]}
    assert rows["marlin"]["predicted"] == pytest.approx(100 / 74.4, rel=0.01) and rows["marlin"]["trial"] == 1
    assert "was requested but no" in rows["humming"]["refused"]
    assert shown["best"]["changes"] == {"linear-backend": "marlin"} and "Where a step's time goes" in rig.in_full()
    assert sum(shown["time_shares"]["winner"].values()) == pytest.approx(1)
    plain = [boot for boot in rig.boots() if "VLLM_WORKER_MULTIPROC_METHOD" not in boot["env"]]
    assert plain and "worker-extension-cls" not in json.dumps(plain) and "DEV_MODE" not in json.dumps(plain)


@pytest.mark.slow
def test_a_kernel_that_the_driver_cannot_run_costs_its_partner_no_second_survey(rig):
    rig.env["FAKE_COMPILE"] = "90"
    rig.fault("captured/v036_marlin_ptx_newer_than_driver", {"linear-backend": "marlin"})
    kept = "max-num-seqs,max-num-batched-tokens,enforce-eager,compilation-config,max-cudagraph-capture-size"
    rig.run("--pin", f"{kept},gpu-memory-utilization,speculative-config", "--lossless", "--trials", "2")
    first, *later = surveys(Store.open(rig.folder / "study").load().history)
    (failed,) = (each for each in first.slices if each.failure)
    assert all(each.changes in ({}, {"attention-backend": "FLASHINFER"}) for boot in later for each in boot.slices)
    rows = {json.dumps(row["kernel"]): row for row in rig.show()["kernels"]}
    assert rows[json.dumps({"attention-backend": failed.changes["attention-backend"]})]["predicted"]
    assert "PTX" in rows['{"linear-backend": "marlin"}']["refused"]


@pytest.mark.slow
def test_a_vllm_without_a_profile_is_said_once(rig):
    rig.fault("no_profile")
    assert rig.run("--tune", "linear-backend=auto,marlin").stdout.count("gives no profile") == 2  # And in the summary.
    assert sum("worker-extension-cls" in boot["args"] for boot in rig.boots()) == 1


@pytest.fixture
def build(tmp_path, monkeypatch):
    (tmp_path / "flashinfer/jit/attention").mkdir(parents=True)
    (tmp_path / "flashinfer/jit/attention/modules.py").touch()
    (tmp_path / "flashinfer/__init__.py").touch()
    (tmp_path / "flashinfer/jit/__init__.py").write_text(BUILDER)
    (tmp_path / "torch.py").write_text("bfloat16, float8_e4m3fn, int32 = 'bf16', 'fp8', 'i32'")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    begun = []

    def begin(compiler):
        env = {"PYTHONPATH": str(tmp_path), "BUILT": str(tmp_path / "built"), "COMPILER": compiler}
        order = BuildOrder(launch=Launch(env=env), sm=89, dtype="bfloat16", head_size=128)
        begun.append(FlashInferBuild(order, sys.executable))
        return begun[-1]

    yield begin
    for each in begun:
        each.close()


def test_flashinfer_is_built_for_both_caches_and_a_failure_is_told(build, tmp_path):
    working, broken = build("true"), build("exit 7")
    wait_for(lambda: "running" not in (working.state().state, broken.state().state))
    assert working.state().state == "built" and "exit status 7" in broken.state().evidence
    assert "('fa2', 'bf16', 'fp8') 8.9" in (tmp_path / "built").read_text()


def test_the_build_rests_during_a_measurement_and_ends_with_the_study(build, tmp_path):
    running = build(f"echo $$ > {tmp_path}/draft; mv {tmp_path}/draft {tmp_path}/pid; exec sleep 600")
    wait_for((tmp_path / "pid").exists)
    compiler = psutil.Process(int((tmp_path / "pid").read_text()))
    assert compiler.nice() == 19 and os.getpgid(compiler.pid) == compiler.pid
    with builds_resting():
        wait_for(lambda: compiler.status() == psutil.STATUS_STOPPED)
    wait_for(lambda: compiler.status() != psutil.STATUS_STOPPED)
    running.close()
    wait_for(lambda: not compiler.is_running() or compiler.status() == psutil.STATUS_ZOMBIE)
