"""Each sampler proposes through Optuna's ask and tell, and rules, repairs and screening serve them all."""

import json
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import optuna
import pytest
from optuna.trial import TrialState

import autotune
from autotune.search.samplers.choice import SAMPLERS
from autotune.study.storage.store import Store
from benchmarks.simulation.scenarios import SCENARIOS, pose
from benchmarks.simulation.worker import SimulatedWorker, simulate_study
from benchmarks.simulation.world import World
from tests.processes import kill_group
from tests.rig import wait_for

SPACE = ["--tune", "enforce-eager=false", "--tune", "seed=1,2,3"]
FLAGS = ["--", "--enforce-eager", "--seed", "7"]


def simulated(name, budget, **options):
    scenario = SCENARIOS[name]
    return simulate_study(*pose(scenario, 0, **options), SimulatedWorker(World(scenario, 0), 0), budget)


def stored(rig):
    return optuna.load_study(study_name="autotune", storage=f"sqlite:///{rig.folder}/study/study.db")


@pytest.mark.slow
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_each_sampler_runs_a_study_and_resumes_it(rig, sampler):
    rig.run(*SPACE, "--sampler", sampler, "--trials", "2", *FLAGS)
    rig.call("resume", "study", "--trials", "3")
    shown, trials = rig.show(), stored(rig).trials
    assert shown["sampler"] == sampler and len({str(trial["changes"]) for trial in shown["trials"]}) == 3
    assert [trial.user_attrs["number"] for trial in trials] == [0, 1, 2]
    assert "fixed_params" in trials[0].system_attrs and "fixed_params" not in trials[1].system_attrs
    for ours, theirs in zip(shown["trials"], trials, strict=True):
        assert theirs.params["seed"] == ours["settings"]["seed"] in (1, 2, 3, 7)
        assert theirs.state is TrialState.COMPLETE and theirs.duration.total_seconds() > 0.1
    assert [t.params for t in autotune.open_study(rig.folder / "study").optuna.trials] == [t.params for t in trials]


@pytest.mark.parametrize("sampler", ["tpe", "random", "grid"])
@pytest.mark.slow
def test_repairs_rules_and_screening_serve_a_sampler_that_only_draws(sampler):
    state = simulated("cannot boot", 1800, sampler=sampler)
    searched = [boot for boot in state.history.boots.values() if boot.searches]
    assert state.history.trials[0].failure and state.best and state.progress.spent < 1980
    assert len(state.history.trials) > len(searched) + 1
    assert all(limits.seqs <= limits.tokens for limits in (state.problem.limits(b.proposal.booted) for b in searched))


@pytest.mark.parametrize("sampler", ["tpe", "random", "grid"])
def test_a_small_space_is_used_up_and_no_point_is_tried_twice(sampler):
    space = {"env.A": ["a", "b", "c"], "max-num-seqs": [2, 4, 8]}
    state = simulated("defaults are best", 36_000, sampler=sampler, tune=space)
    points = [(t.settings["env.A"], t.settings["max-num-seqs"]) for t in state.history.trials if len(t.settings) > 1]
    assert len(points) == len(set(points)) == 9 and state.progress.verdict.ended == "exhausted"


@pytest.mark.slow
def test_a_trial_runs_in_optuna_while_it_boots_and_a_killed_one_is_closed(rig):
    rig.fault("hang_boot", boots=[1])
    with rig.start(*(words := rig.run_words(*SPACE, "--trials", "2", *FLAGS))) as driver:
        wait_for(lambda: len(rig.boots()) == 2)
        driver.kill()
    assert [trial.state for trial in stored(rig).trials] == [TrialState.COMPLETE, TrialState.RUNNING]
    rig.assert_nothing_is_left()
    rig.call(*words)
    assert [trial.state.name for trial in stored(rig).trials][:3] == ["COMPLETE", "FAIL", "COMPLETE"]
    assert [trial.number for trial in autotune.open_study(rig.folder / "study").optuna.trials][:2] == [0, 1]


@pytest.mark.slow
def test_optuna_dashboard_shows_a_finished_study(tmp_path):
    scenario = SCENARIOS["tight cache"]
    state = simulate_study(*pose(scenario, 0), SimulatedWorker(World(scenario, 0), 0), 3600, folder=tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("optuna-dashboard"), f"sqlite:///{tmp_path}/study.db"]
    dashboard = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], start_new_session=True)

    def get(path):
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return json.load(opener.open(f"http://127.0.0.1:{port}/api/studies/1{path}"))
        except OSError:
            return None

    try:
        wait_for(lambda: get(""))
        study, importances = get(""), get("/param_importances")
    finally:
        kill_group(dashboard)
    kinds = {item["name"]: item["distribution"]["type"] for item in study["union_search_space"]}
    assert sum(trial["state"] != "Fail" for trial in study["trials"]) == len(state.history.trials)
    assert (kinds["max-num-seqs"], kinds["kv-cache-dtype"]) == ("IntDistribution", "CategoricalDistribution")
    assert "max-num-seqs" in {item["name"] for item in importances["param_importances"][0]}


@pytest.mark.slow
def test_optunas_parameters_follow_the_defaults_that_the_first_server_reported(rig):
    rig.env["FAKE_GPU_GIB"] = "80"  # vLLM would take 1,024 seqs on such a card, and the fake takes 256.
    rig.run("--trials", "3", "--pin", "max-num-batched-tokens", "--concurrency", "1", "--", "--enforce-eager")
    later = Store.open(rig.folder / "study").optuna.trials[1:]
    unchanged = [trial for trial in later if "max-num-seqs" not in trial.user_attrs["trial"]["settings"]]
    assert unchanged and all(trial.params["max-num-seqs"] == 256 for trial in unchanged)
