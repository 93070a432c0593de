"""The benchmarks that need a GPU, rehearsed on the fake so that a mistake in one costs no GPU time."""

import re
import subprocess
import sys

import pytest

from benchmarks.capacity_agreement import latencies_ms


@pytest.mark.slow
def test_the_chosen_depth_is_set_against_a_sweep(rig):
    rig.set_model(num_nextn_predict_layers=1, fake_weights_gib=2)
    rig.env |= {"FAKE_ACCEPTED": "0.9", "FAKE_GPU_GIB": "80", "FAKE_STEP": "0.004"}
    command = [sys.executable, "-m", "benchmarks.draft_depth", "model", "--rates", "0.9,0.5", "--budget", "30s"]
    command += ["--flags", "--load-format dummy --max-model-len 1024 --kv-cache-memory-bytes 2000000000", "--out", "s"]
    done = subprocess.run(command, cwd=rig.folder, env=rig.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    speeds = {int(depth): int(speed) for depth, speed in re.findall(r"Depth (\d): (\d+) tok/s", done.stdout)}
    chosen, share = re.search(r"chose depth (\d).*best of the sweep = ([\d.]+)", done.stdout, re.DOTALL).groups()
    assert list(speeds) == [0, 1, 2] and speeds[0] < min(speeds[1], speeds[2]), done.stdout
    assert int(chosen) > 0 and float(share) == pytest.approx(speeds[int(chosen)] / max(speeds.values()), abs=0.01)


@pytest.mark.slow
def test_the_two_best_kernels_of_a_survey_are_set_against_whole_boots(rig):
    rig.env |= {"FAKE_GPU_GIB": "80", "FAKE_STEP": "0.0005"}
    command = [sys.executable, "-m", "benchmarks.survey_accuracy", "model", "--leave-out", "flashinfer", "int8", "fp8"]
    command += ["--flags", "--load-format dummy --kv-cache-memory-bytes 2000000000"]
    done = subprocess.run(command, cwd=rig.folder, env=rig.env, capture_output=True, text=True)
    compared = re.findall(r"At (\d+) users, linear-backend=marlin: predicted 1.344x, whole \d", done.stdout)
    assert compared == ["4", "64"] and done.stdout.count("off by") == 4, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("side_by_side", [[], ["--cache-bytes", "2e9"]])
def test_an_export_is_set_against_launches_made_by_hand(rig, side_by_side):
    rig.env |= {"FAKE_GPU_GIB": "80", "FAKE_STEP": "0.002"}
    rig.run("--trials", "1")
    command = [sys.executable, "-m", "benchmarks.by_hand", "study", *side_by_side]
    command += ["{}", '{"max-num-seqs": 2}', '{"max-model-len": 100000000}']
    done = subprocess.run(command, cwd=rig.folder, env=rig.env, capture_output=True, text=True)
    ratios = dict(re.findall(r"^(\w.*): [\d,]+ tok/s, ([\d.]+)x", done.stdout, re.MULTILINE))
    assert ratios.get("By hand 1") == ratios.get("The export") == "1.00", done.stdout + done.stderr
    assert float(ratios["By hand 2"]) < 1 and "By hand 3 did not boot" in done.stdout


def test_the_ramp_of_vllm_bench_serve_is_left_out():
    report = {"start_times": [1, 0, 3, 2], "ttfts": [0.1, 9, 9, 0.2], "itls": [[0.01, 0.03]] * 4}
    timed = latencies_ms(report | {"output_lens": [3] * 4, "errors": [""] * 4}, left_out=1)
    assert [*timed["ttft"], *timed["tpot"], *timed["e2e"]] == pytest.approx([100, 200, 20, 20, 140, 240])
