"""`--objective capacity`, and the layouts of several GPUs."""

import shutil
import subprocess

import pytest
import yaml
from playwright.sync_api import sync_playwright

from autotune.launch.launch import Container, Launch
from autotune.launch.replicas import as_replica, on_gpus
from autotune.report.export import export
from autotune.report.result import Result
from autotune.report.summary import summarize
from benchmarks import layouts
from benchmarks.simulation.scenarios import DENSE_8B, FAST_LINK, RTX_4090, SCENARIOS, SLOW_LINK, Scenario, pose
from benchmarks.simulation.worker import SimulatedWorker, simulate_study
from benchmarks.simulation.world import World
from tests.rig import ROOT, wait_for

LENGTHS = {"prompt_tokens": 512, "output_tokens": 128}
TWO_CARDS = Scenario(RTX_4090, 2, DENSE_8B, "--max-model-len 8192", (), link=SLOW_LINK)


def study(scenario, budget=1800, world=None, **options):
    worker = SimulatedWorker(world or World(scenario, 0), 0)
    return simulate_study(*pose(scenario._replace(load=()), 0, **LENGTHS | options), worker, budget), worker


def test_a_tight_cache_gains_users_and_each_loser_costs_one_probe():
    state, _ = study(SCENARIOS["tight cache"], objective="capacity", slo="ttft_p95<=500ms")
    result = Result(state)
    users, before = (int(result.figures(trial).score) for trial in (result.best, result.reference))
    assert result.best.settings["kv-cache-dtype"] in ("fp8", "int8_per_token_head") and users > 1.5 * before
    said = f"This machine serves {users} users within ttft_p95<=500ms, up from {before}."
    assert summarize(result, ROOT).headline.startswith(said)
    losers = [trial for trial in state.history.trials if trial.status == "abandoned"]
    assert losers and all(len(trial.measurements[0].capacity.curve) == 1 for trial in losers)
    for boot in result.proofs(result.best):
        assert any(p.kept and p.load >= users and p.requests >= 60 for p in boot.measurements[0].capacity.curve)


def test_where_one_user_misses_the_limits_it_says_by_how_much():
    state, _ = study(SCENARIOS["tight cache"], 900, objective="capacity", slo="tpot_p95<=1ms")
    headline = summarize(Result(state), ROOT).headline
    assert (
        "even at the lightest load" in headline
        and "misses the limit tpot_p95<=1ms by" in headline
        and state.best is None
    )


@pytest.mark.parametrize("objective", layouts.OBJECTIVES)
@pytest.mark.parametrize(("kind", "link", "splits"), [("ample cache", "slow", False), ("starved cache", "fast", True)])
def test_the_best_layout_is_chosen(objective, kind, link, splits):
    share, best_splits = layouts.study(objective, kind, 4, link, seed=0)
    assert share >= 0.97 and best_splits == splits


def test_per_gpu_loads_each_layout_in_proportion():
    tune = {"tensor-parallel-size": [1, 2]}
    _, worker = study(TWO_CARDS._replace(link=FAST_LINK), per_gpu=True, concurrency=16, tune=tune)
    assert {load.concurrency for load in worker.loads if load.output_tokens.high == 128 and load.requests > 8} >= {
        16,
        32,
    }


def test_at_a_fixed_rate_no_layout_is_abandoned():
    state, _ = study(TWO_CARDS, per_gpu=True, rate=2, tune={"tensor-parallel-size": [1, 2]})
    assert len(state.history.trials) > 1 and {trial.status for trial in state.history.trials} == {"complete"}


@pytest.mark.parametrize(("penalty", "expected"), [(0, "data-parallel-size"), (0.2, "replicas"), (1, "replicas")])
def test_vllms_own_data_parallelism_is_exported_where_it_is_as_good(penalty, expected):
    world = World(TWO_CARDS, 0)
    world.rank_penalty = penalty
    tune = {"tensor-parallel-size": [1, 2], "data-parallel-size": [1, 2]}
    state, _ = study(TWO_CARDS, 3600, world, objective="capacity", slo="tpot_p95<=40ms", tune=tune)
    assert state.best.settings == {expected: 2}
    services = yaml.safe_load(export(Result(state), state.best, "compose"))["services"].values()
    devices = [service["deploy"]["resources"]["reservations"]["devices"][0].get("device_ids") for service in services]
    assert devices == ([["0"], ["1"]] if expected == "replicas" else [None])


def test_a_boot_with_data_parallelism_is_not_screened():
    tune = {"max-num-seqs": [8, 16], "data-parallel-size": [1, 2]}
    boots = [boot for boot in study(TWO_CARDS, 3600, tune=tune)[0].history.boots.values() if boot.searches]
    seen = {("data-parallel-size" in boot.proposal.settings, boot.proposal.live_limits) for boot in boots}
    assert seen == {(True, False), (False, True)}


def test_replicas_in_containers_get_their_own_names_ports_and_gpus():
    inside = Container(image="i", name="llm", ports=("127.0.0.1:8080:8000", "9000:9000/tcp"), gpus="all")
    second = as_replica(on_gpus(Launch(container=inside, env={"CUDA_VISIBLE_DEVICES": "0"}), ["2", "3"], False), 1)
    assert second.container == inside.but(name="llm-1", ports=("127.0.0.1:8081:8000", "9001:9000/tcp"), gpus="2,3")
    assert not second.env and not second.args


@pytest.mark.slow
def test_replicas_are_searched_through_ray_confirmed_together_and_exported(rig):
    rig.env |= {"FAKE_GPUS": "2", "FAKE_STEP": "0.01"}
    options = ["--objective", "capacity", "--slo", "ttft_p90<=130ms", "--tune", "tensor-parallel-size=1,2"]
    lengths = ["--prompt-tokens", "8", "--output-tokens", "16", "--budget", "100s"]
    said = rig.call("run", "model", "--out", "study", *options, *lengths, "--", "--max-num-seqs", "4").stdout
    shown = rig.show()
    assert shown["best"]["changes"] == {"replicas": 2} and (shown["best"]["score"], shown["baseline"]["score"]) == (
        8,
        4,
    )
    assert "This machine serves 8 users within ttft_p90<=130ms, up from 4." in said and "load balancer" in said
    assert any(boot["gpus"] == 2 and boot["confirms"] == shown["best"]["number"] for boot in shown["boot_details"])
    assert not any(boot["shared"] for boot in rig.boots())

    script = (rig.folder / "study/best.sh").read_text().replace("--max-num-seqs", "--host 127.0.0.1 --max-num-seqs")
    assert "--port 8000" in script and "--port 8001" in script
    before, script = len(rig.boots()), script.replace("--port 8000", "--port 0").replace("--port 8001", "--port 0")
    with subprocess.Popen(["bash", "-c", script], cwd=rig.folder, env=rig.env, stdout=subprocess.DEVNULL) as servers:
        wait_for(lambda: len(rig.boots()) == before + 2)
        servers.terminate()
    assert sorted(boot["gpus"] for boot in rig.boots()[before:]) == [["0"], ["1"]]
    for process in rig.survivors():
        assert process.name() == "sleep"  # The fake engine, which never follows its parent.
        process.kill()

    if shutil.which("chromium"):
        rig.call("report", "study")
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.goto((rig.folder / "study/report.html").as_uri())
            chart = page.locator("section", has_text="One user against all")
            assert chart.locator(".chart .winner").count() == 1 and chart.locator(".chart .misses").first.is_visible()
            assert "Trial 0" in chart.locator(".chart .baseline title").text_content()
