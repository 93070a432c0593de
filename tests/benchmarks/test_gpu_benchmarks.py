"""The benchmarks that need a GPU, rehearsed on the fake so that a mistake in one costs no GPU time."""

import re
import subprocess
import sys

import pytest

from autotune.search.space_file import read_space
from benchmarks.capacity_agreement import latencies_ms


@pytest.mark.slow
def test_tpe_starts_from_the_launch_and_is_billed_for_what_served(rig):
    rig.fault("captured/v026_weights_oom", when={"kv-cache-dtype": "fp8", "enforce-eager": True})
    pins = [f"--pin={name}" for name in read_space("default") if name not in ("kv-cache-dtype", "enforce-eager")]
    command = [sys.executable, "-m", "benchmarks.versus_tpe", "model", *pins, "--pin=speculative-config"]
    command += ["--requests", "8", "--slots", "2"]
    command += ["--flags", "--max-model-len 1024 --kv-cache-memory-bytes 2000000000", "--out", "study"]
    done = subprocess.run(command, cwd=rig.folder, env=rig.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

    trials = re.findall(r"TPE trial \d, at (\d+) s: (.*?), ([^,]*)$", done.stdout, re.MULTILINE)
    bills, outcomes, settings = zip(*trials, strict=True)
    assert settings[0] == "the launch as given" and len(set(settings)) == len(settings) == 4
    failed = settings.index("enforce-eager=true kv-cache-dtype=fp8")
    assert [outcome.startswith("failed") for outcome in outcomes] == [n == failed for n in range(4)]
    assert bills[failed] == bills[failed - 1] and int(bills[-1]) > int(bills[0])
    assert "autotune / TPE = " in done.stdout and not rig.survivors()

    # The study has the card to itself. Then come four trials, the failed one again, and the play-off.
    ours = len(rig.show()["boot_details"])
    assert not any(boot["shared"] for boot in rig.boots()[:ours])
    assert len(rig.boots()) == ours + 4 + 1 + 2
    assert [boot["shared"] for boot in rig.boots()[ours:] if boot["fault"]][-1] is False


@pytest.mark.slow
def test_the_chosen_depth_is_set_against_a_sweep(rig):
    rig.set_model(num_nextn_predict_layers=1, fake_weights_gib=2)
    rig.env |= {"FAKE_ACCEPTED": "0.9", "FAKE_GPU_GIB": "80", "FAKE_STEP": "0.001"}
    command = [sys.executable, "-m", "benchmarks.draft_depth", "model", "--rates", "0.9,0.5", "--budget", "30s"]
    command += ["--flags", "--load-format dummy --max-model-len 1024 --kv-cache-memory-bytes 2000000000", "--out", "s"]
    done = subprocess.run(command, cwd=rig.folder, env=rig.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"Depth (\d): \d+ tok/s .* synthetic", done.stdout) == ["0", "1", "2"], done.stdout
    assert 0 < float(re.search(r"best of the sweep = ([\d.]+)", done.stdout)[1]) <= 1


def test_the_ramp_of_vllm_bench_serve_is_left_out():
    report = {"start_times": [1, 0, 3, 2], "ttfts": [0.1, 9, 9, 0.2], "itls": [[0.01, 0.03]] * 4}
    timed = latencies_ms(report | {"output_lens": [3] * 4, "errors": [""] * 4}, left_out=1)
    assert [*timed["ttft"], *timed["tpot"], *timed["e2e"]] == pytest.approx([100, 200, 20, 20, 140, 240])
