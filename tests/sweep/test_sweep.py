"""Sweeps through the command line, against the fake vLLM."""

import csv
import io
import json
from pathlib import Path

import psutil
import pytest

import autotune
from autotune.errors import InputError
from autotune.study.storage.store import Store
from autotune.sweep.matrix import cells_of
from tests.processes import kill_group
from tests.ray_nodes import WITH_TOKEN, cluster
from tests.rig import ROOT, SMALL_LOAD, wait_for

EAGER = ["--tune", "enforce-eager=true,false", "--", "--enforce-eager"]


def sweep_words(*words):
    return ["sweep", "--out", "night", *SMALL_LOAD, *words]


def ranking(rig):
    return {Path(study["folder"]).name: study for study in rig.show("night")["studies"]}


def finished_trials(rig):
    states = {path.parent.name: Store.open(path.parent).load() for path in rig.folder.glob("night/*/study.db")}
    return {(name, t.number, t.score) for name, state in states.items() for t in state.history.trials if t.score}


def test_the_options_form_a_matrix_whose_cells_are_named_by_what_differs():
    cells = cells_of({"model": ("org/A-FP8", "org/A-AWQ"), "workload": ("chat", "coding"), "vllm": "vllm"})
    assert [cell.name for cell in cells] == ["a-fp8-chat", "a-fp8-coding", "a-awq-chat", "a-awq-coding"]
    assert len({cell.group for cell in cells}) == 2 and {cell.spec.vllm for cell in cells} == {"vllm"}
    assert [cell.name for cell in cells_of({"model": ("one/m", "two/m", "one/m")})] == ["m-1", "m-2"]
    both = cells_of({"model": "m", "workload": ("chat", "batch"), "objective": ("context", "throughput")})
    assert [cell.spec.objective for cell in both].count("context") == 1
    with pytest.raises(InputError, match="the limit is 64"):
        cells_of({"model": tuple(map(str, range(65)))})


def test_a_file_describes_a_sweep_which_run_refuses(rig):
    file = ROOT / "studies/overnight-sweep.yaml"
    assert len(cells_of({}, file)) == 6 and len(cells_of({"workload": ("batch",)}, file)) == 3
    assert "autotune sweep --config" in rig.call("run", "--config", file, code=2).stderr


@pytest.mark.slow
def test_the_fastest_sound_checkpoint_comes_first_and_a_second_run_boots_nothing(rig):
    rig.env["FAKE_STEP"] = "0.02"
    rig.set_model("rounded", fake_slowness=0.3, fake_kl=0.04)
    rig.set_model("garbled", fake_slowness=0.1)
    rig.set_model("huge", fake_weights_gib=200)
    rig.fault("garbage", {"model": str(rig.folder / "garbled")})
    words = sweep_words("model", "rounded", "garbled", "huge", "./missing", *EAGER)
    output = rig.call(*words).stdout
    studies = ranking(rig)
    assert list(studies)[:2] == ["rounded", "model"] and "vllm serve --config night/rounded/best.yaml" in output
    assert studies["rounded"]["kl"] == pytest.approx(0.04, rel=0.2) and studies["model"]["kl"] == 0
    assert studies["model"]["against_best"]["high"] < 1 and studies["rounded"]["changes"] == {"enforce-eager": False}
    assert "weights_oom" in studies["huge"]["cause"] and "does not exist" in studies["missing"]["cause"]
    assert "plain English" in studies["garbled"]["cause"]
    assert len({rig.show(f"night/{name}")["workload"] for name in ("model", "rounded")}) == 1
    firsts = [Path(boot["args"]["model"]).name for boot in rig.boots()[:4]]
    assert firsts == ["model", "rounded", "garbled", "huge"]

    boots = len(rig.boots())
    assert "run rounded" in rig.call(*words).stdout and len(rig.boots()) == boots
    assert "run rounded" in rig.call("show", "night").stdout.splitlines()[0]
    assert next(csv.DictReader(io.StringIO(rig.call("show", "night", "--csv").stdout)))["folder"] == "night/rounded"
    assert "enforce-eager" not in rig.call("export", "night/rounded").stdout.split("model:")[1]
    assert "holds a sweep" in rig.call("export", "night", code=2).stderr
    sweep = autotune.open_sweep(rig.folder / "night")
    assert sweep.studies[0].folder.name == "rounded" and "Score against quality" in sweep.report()


@pytest.mark.slow
def test_a_checkpoint_beyond_the_users_limit_on_quality_cannot_win(rig):
    rig.set_model("rounded", fake_slowness=0.3, fake_kl=0.2)
    rig.call(*sweep_words("model", "rounded", "--trials", "1", "--max-kl", "0.05"))
    assert list(studies := ranking(rig)) == ["model", "rounded"] and "diverge" in studies["rounded"]["cause"]


@pytest.mark.slow
def test_a_sweep_that_grows_keeps_its_studies_and_tries_a_failed_one_again(rig):
    rig.set_model("other", fake_slowness=8)
    rig.fault("unknown", {"model": str(rig.folder / "other")})
    rig.call(*sweep_words("model", "--trials", "1"))
    before = finished_trials(rig)
    words = sweep_words("other", "model", "--trials", "1")
    assert "other has not served, so quality is measured against study" in rig.call(*words).stdout
    assert finished_trials(rig) == before and list(ranking(rig)) == ["study", "other"]
    del rig.env["FAKE_FAULTS"]
    rig.call(*words, "--budget", "9h")
    assert ranking(rig)["other"]["score"]


def test_a_sweep_without_any_export_exits_with_1(rig):
    assert "No study has a launch" in rig.call(*sweep_words("./missing", "./absent"), code=1).stdout


@pytest.mark.slow
def test_a_killed_sweep_goes_on_with_every_finished_trial(rig):
    rig.env["FAKE_STEP"] = "0.01"
    rig.set_model("fast", fake_slowness=0.3)
    driver = rig.start(*(words := sweep_words("model", "fast", *EAGER)))
    wait_for(lambda: len(rig.boots()) >= 4)
    driver.kill()
    driver.communicate()
    rig.assert_nothing_is_left()
    before = finished_trials(rig)
    assert not rig.show("night")["finished"]
    rig.call(*words)
    assert len(before) >= 3 and before <= finished_trials(rig) and next(iter(ranking(rig))) == "fast"
    assert [trial["number"] for trial in rig.show("night/fast")["trials"]] == [0, 1]


@pytest.mark.slow
def test_an_interrupted_sweep_says_how_to_go_on(rig):
    rig.set_model("other")
    rig.fault("hang_boot", boots=[1])
    driver = rig.start(*sweep_words("model", "other", *EAGER))
    wait_for(lambda: len(rig.boots()) >= 2)
    driver.terminate()
    assert "The same command goes on" in driver.communicate()[1] and driver.returncode == 130
    assert "the same `autotune sweep` command goes on" in rig.call("show", "night").stdout


@pytest.mark.slow
def test_any_folder_of_studies_is_ranked(rig):
    rig.set_model("slow", fake_slowness=20)
    for model in ("slow", "model"):
        rig.call("run", model, "--out", f"night/{model}", *SMALL_LOAD, "--trials", "1")
    (rig.folder / "night/torn").mkdir()
    (rig.folder / "night/torn/study.db").write_text("no database")
    assert list(studies := ranking(rig)) == ["model", "slow", "torn"] and studies["torn"]["cause"]


@pytest.mark.slow
def test_a_study_waits_for_a_busy_gpu(rig):
    rig.env["FAKE_STEP"] = "0.01"
    first = rig.start(*rig.run_words("--gpu", "0", "--trials", "1"))
    wait_for(rig.boots)
    words = ["run", "model", "--out", "second", *SMALL_LOAD, "--gpu", "0", "--trials", "1"]
    output = rig.call(*words, "--wait").stdout
    first.communicate()
    assert "Waiting" in output and rig.show("second")["best"] and not any(boot["shared"] for boot in rig.boots())
    rig.env["FAKE_BUSY"] = "0"
    assert "is busy" in rig.call(*words, "--out", "third", "--wait", "1s", code=2).stderr


@pytest.mark.slow
def test_cells_share_eight_gpus_by_their_width_and_a_lost_worker_loses_nothing(rig):
    rig.env |= {"FAKE_GPUS": "8", "FAKE_BOOT": "1", "FAKE_STEP": "0.01"}
    rig.set_model("fast", fake_slowness=0.2)
    rig.set_model("wide", fake_weights_gib=30, fake_slowness=4)
    (rig.folder / "wide/model.safetensors").open("wb").truncate(30 * 2**30)
    rig.fault("hang_boot", boots=[3])
    driver = rig.start(*sweep_words("model", "fast", "wide", "--gpu", "all", *EAGER))
    wait_for(lambda: len(rig.boots()) >= 4, seconds=300)
    # The server's parent is its keeper, then comes the launcher, then the worker.
    worker = psutil.Process(rig.boots()[3]["pids"][0]).parents()[2]
    assert worker in psutil.Process(driver.pid).children(recursive=True), "not a process of this sweep"
    before = finished_trials(rig)
    worker.kill()
    out, errors = driver.communicate()
    assert driver.returncode == 0, out + errors
    studies, boots = ranking(rig), rig.boots()
    assert before <= finished_trials(rig) and list(studies) == ["fast", "model", "wide"], out
    assert all(study["score"] for study in studies.values()) and not any(boot["shared"] for boot in boots)
    assert max(len(boot["gpus"]) for boot in boots if boot["args"]["model"].endswith("wide")) == 2
    assert len({card for boot in boots[:3] for card in boot["gpus"]}) >= 3


@pytest.mark.slow
def test_a_sweep_on_two_nodes_with_token_authentication_survives_the_loss_of_one(rig):
    rig.env |= WITH_TOKEN | {"FAKE_GPUS": "4", "FAKE_BOOT": "1", "FAKE_STEP": "0.01"}
    names = [f"model-{number}" for number in range(4)]
    for number, name in enumerate(names):
        rig.set_model(name, fake_slowness=3 if number else 0.3)
    nodes = [rig.env | {"CUDA_VISIBLE_DEVICES": cards} for cards in ("0,1", "2,3")]
    with cluster(nodes, gpus_each=2, settings=WITH_TOKEN) as (address, (_, second)):
        rig.env["FAKE_GPUS"] = "0"  # The driver's own machine has none.
        driver = rig.start(*sweep_words(*names, "--ray-address", address, *EAGER))
        wait_for(lambda: len(rig.boots()) >= 5, seconds=300)
        before = finished_trials(rig)
        kill_group(second)
        out, errors = driver.communicate()
    assert driver.returncode == 0, out + errors
    studies = ranking(rig)
    assert before and before <= finished_trials(rig) and next(iter(studies)) == "model-0", out
    assert all(study["verdict"] and not study["cause"] for study in studies.values()), json.dumps(studies)
