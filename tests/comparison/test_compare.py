"""`autotune compare`, through the real command against the fake server."""

import json
import shutil
import signal

import pytest

import autotune
from tests.rig import SMALL_LOAD, wait_for
from tests.study.test_released import restore


@pytest.fixture
def files(rig):
    (rig.folder / "eager.sh").write_text("vllm serve model --enforce-eager --max-model-len 2048")
    (rig.folder / "graphs.sh").write_bytes(b"\xef\xbb\xbf#!/bin/sh\r\nvllm serve model --max-model-len 1024\r\n")
    return rig


def compare(rig, *words, code=0):
    return json.loads(rig.call("compare", "--json", "--budget", "90s", *words, code=code).stdout)


@pytest.mark.slow
def test_a_slower_launch_is_told_apart_in_both_orders(files):
    worse = compare(files, "graphs.sh", "eager.sh", *SMALL_LOAD, code=1)
    assert worse["verdict"] == "worse" and worse["low"] < worse["ratio"] < worse["high"] < 0.97
    assert worse["differences"] == {"max-model-len": {"a": 1024, "b": 2048}, "enforce-eager": {"a": None, "b": True}}
    assert worse["a"]["score"] > worse["b"]["score"] and worse["b"]["context"] == 2048
    assert worse["b"]["kernels"] == {"attention": "FLASH_ATTN"} and worse["a"]["boots"] == worse["b"]["boots"] <= 4

    said = files.call("compare", "eager.sh", "graphs.sh", *SMALL_LOAD).stdout
    assert "B is better than A" in said and "the KL divergence is 0.0000" in said and "Attention kernel" in said
    assert "The context is shorter: 1,024 tokens against 2,048" in said
    booted = len(files.boots())
    assert files.call("compare", "eager.sh", "graphs.sh", *SMALL_LOAD).stdout.split("\n")[1] == said.split("\n")[1]
    assert len(files.boots()) == booted


@pytest.mark.slow
def test_an_interrupted_comparison_keeps_its_boots_and_alternates(files):
    words = ["compare", "eager.sh", "eager.sh", *SMALL_LOAD, "--budget", "20s", "--json"]
    files.fault("hang_boot", boots=[1])
    driver = files.start(*words)
    wait_for(lambda: len(files.boots()) == 2)
    driver.send_signal(signal.SIGINT)
    assert "goes on from there" in driver.communicate()[1] and driver.returncode == 130
    again = files.start(*words)
    shown, said = again.communicate()
    assert again.returncode in (0, 3) and "A: eager.sh, on vLLM 0.26.0; 1 boot kept" in said
    order = "".join(line.split()[-8] for line in said.splitlines() if " boots on " in line)
    assert order.startswith("B") and ("A" + order) in "ABBA" * 20 and json.loads(shown)["differences"] == {}


@pytest.mark.slow
def test_a_side_that_does_not_boot_is_explained_and_tried_again(files):
    files.fault("captured/v026_weights_oom", {"enforce-eager": True})
    failed = files.call("compare", "graphs.sh", "eager.sh", *SMALL_LOAD, code=1).stdout
    assert "B fails (weights_oom)" in failed and "boot-0.log" in failed
    shown = compare(files, "eager.sh", "graphs.sh", *SMALL_LOAD, code=3)
    assert (shown["ratio"], shown["a"]["cause"], shown["a"]["score"]) == (None, "weights_oom", None)
    del files.env["FAKE_FAULTS"]
    mended = files.call("compare", "graphs.sh", "eager.sh", *SMALL_LOAD, code=1).stdout
    assert "behind A" in mended and "In an earlier run, B failed a boot" in mended


@pytest.mark.slow
def test_wrong_answers_fail_wherever_the_checkpoint_is(files):
    files.fault("garbage", {"max-model-len": 1024})
    (files.folder / "model/model.safetensors").write_bytes(b"weights")
    shutil.copytree(files.folder / "model", files.folder / "copy")
    (files.folder / "copy.sh").write_text("vllm serve copy --max-model-len 1024")
    for b in ("graphs.sh", "copy.sh"):
        shown = compare(files, "eager.sh", b, *SMALL_LOAD, code=1)
        assert (shown["summary"], shown["b"]["cause"]) == ("B answers wrongly.", "wrong_output")
    (files.folder / "copy/model.safetensors").write_bytes(b"another")
    shown = compare(files, "eager.sh", "copy.sh", *SMALL_LOAD, code=1)
    assert shown["verdict"] == "failed" and not any("baseline" in warning for warning in shown["warnings"])


@pytest.mark.slow
def test_a_side_that_has_failed_never_yields_a_pass(files):
    files.env["FAKE_STEP"] = "0.004"
    files.fault("sigkill", {"seed": 1}, boots=list(range(2, 20)))
    (files.folder / "a.sh").write_text("vllm serve model --max-model-len 1024 --seed 1")
    shown = compare(files, "a.sh", "graphs.sh", *SMALL_LOAD, "--tolerance", "60%", code=3)
    assert shown["a"]["cause"] and shown["a"]["boots"] == 1 and "A fails" in shown["summary"]


@pytest.mark.slow
def test_other_weights_make_a_new_comparison(files):
    (weights := files.folder / "model/model.safetensors").write_bytes(b"weights")
    assert compare(files, "eager.sh", "graphs.sh", *SMALL_LOAD)["verdict"] == "better"
    weights.write_bytes(b"damaged")
    files.fault("unknown", {"max-model-len": 1024})
    assert compare(files, "eager.sh", "graphs.sh", *SMALL_LOAD, code=1)["verdict"] == "failed"


@pytest.mark.slow
def test_todays_launch_file_and_the_full_context_count_for_a_study(files):
    files.call("run", "--from", "eager.sh", "--out", "study", *SMALL_LOAD, "--tune", "enforce-eager=false")
    slower = files.folder / "bin/slower/vllm"
    slower.parent.mkdir()
    slower.write_text(f'#!/bin/sh\nFAKE_STEP=0.02 exec {files.folder}/bin/vllm "$@"\n')
    slower.chmod(0o755)
    launch = (files.folder / "eager.sh").read_text()
    (files.folder / "eager.sh").write_text(launch.replace("vllm", str(slower)) + " --seed 3")
    shown = compare(files, "study", code=1)
    assert shown["verdict"] == "worse" and shown["differences"]["command"]["b"] == str(slower)
    assert any("has changed in --seed" in warning for warning in shown["warnings"])
    (files.folder / "eager.sh").write_text(launch)
    files.fault("crash_long")
    assert compare(files, "study", code=1)["verdict"] == "failed"


@pytest.mark.slow
def test_a_limit_that_only_b_misses_makes_it_worse(files):
    """B's speed is within the tolerance. A step takes 10 ms with graphs, and 30 ms without."""
    files.env["FAKE_STEP"] = "0.01"
    options = "--tolerance", "95%", "--slo", "tpot_p50<=20ms"
    shown = compare(files, "graphs.sh", "eager.sh", *SMALL_LOAD, *options, code=1)
    assert "tpot_p50<=20ms, which A keeps" in shown["summary"]


@pytest.mark.slow
def test_a_study_is_the_gate_of_an_upgrade(rig):
    rig.env["FAKE_STEP"] = "0.01"
    rig.run("--tune", "enforce-eager=false", "--budget", "30s", "--", "--enforce-eager", "--disable-cascade-attn")
    stored = (rig.folder / "study/study.db").read_bytes()
    rig.upgrade("0.27.0")
    same = compare(rig, "study", "--tolerance", "30%")
    assert (
        same["a"]["stored"]
        and same["allowance"] > 0
        and same["differences"] == {"vLLM": {"a": "0.26.0", "b": "0.27.0"}}
    )
    rig.upgrade("0.28.0")
    rig.env["FAKE_STEP"] = "0.04"
    said = rig.call("compare", "study", code=1).stdout
    assert "another day" in said and "autotune run --after study" in said
    rig.upgrade("0.29.0", without=["disable-cascade-attn"])
    booted, gone = len(rig.boots()), compare(rig, "study", code=1)
    assert "has no --disable-cascade-attn: remove it" in gone["b"]["evidence"] and len(rig.boots()) == booted
    assert (rig.folder / "study/study.db").read_bytes() == stored


@pytest.mark.slow
def test_a_released_study_is_compared_alone_and_with_a_file(files, monkeypatch):
    folder = restore(files, "finished")
    stored = (folder / "study.db").read_bytes()
    assert compare(files, folder.name, "--tolerance", "90%")["a"]["stored"]
    monkeypatch.chdir(files.folder)
    monkeypatch.setattr("os.environ", files.env)
    monkeypatch.syspath_prepend(files.env["PYTHONPATH"].split(":")[0])
    result = autotune.compare(folder, "eager.sh", budget="60s", gpu="none")
    assert result.verdict == "worse" and result.ratio < 0.9 and not result.a["stored"]
    assert (folder / "study.db").read_bytes() == stored


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["eager.sh"], "Name a second launch"),
        (["eager.sh", "missing.sh"], "missing.sh"),
        (["eager.sh", "model"], "not a study's folder"),
        (["eager.sh", "graphs.sh", "--tolerance", "3"], "as in 3%"),
        (["eager.sh", "graphs.sh", "--tolerance", "nan%"], "as in 3%"),
        (["eager.sh", "graphs.sh", *["--vllm", "vllm"] * 3], "given 3 times"),
        (["model-throughput-8fe485b9", "--concurrency", "4"], "--concurrency cannot change"),
        (["eager.sh", "graphs.sh", "--out", "studies/model-throughput-8fe485b9"], "holds a study"),
    ],
)
def test_bad_input_is_refused_before_any_boot(files, words, expected):
    restore(files, "finished")
    assert expected in files.call("compare", *words, code=2).stderr and not files.boots()
