"""How a study spends its budget, and whose lengths it measures. On the simulated clock."""

import json

import pytest

from autotune.engine.causes import Failure
from autotune.engine.facts import Facts
from autotune.execution.worker import TrialFailedError
from autotune.measure.workload import PRESETS
from autotune.search.acquisition import best_candidates
from autotune.search.repairs import repair
from autotune.search.search import Search
from autotune.study.watcher import Watcher
from benchmarks.random_studies import run_one
from benchmarks.simulation.scenarios import DENSE_8B, H100, HYBRID_30B, RTX_5060_TI, SCENARIOS, Scenario, pose
from benchmarks.simulation.worker import SimulatedWorker, simulate_study
from benchmarks.simulation.world import World
from tests.study.test_verdict import text_of

LONG_8B = DENSE_8B._replace(checkpoint=DENSE_8B.checkpoint.but(max_length=262_144))
SLOW = Scenario(RTX_5060_TI, 1, DENSE_8B, "--max-model-len 16384 --enforce-eager --max-num-seqs 2", ())


class Listener(Watcher):
    def __init__(self):
        self.said = []

    def say(self, text):
        self.said.append(text)


def study(scenario, budget, worker=None, watcher=None, **options):
    worker = worker or SimulatedWorker(World(scenario, 0), 0)
    return simulate_study(*pose(scenario, 0, **options), worker, budget, watcher)


@pytest.mark.slow
def test_graphs_are_tried_on_an_eager_launch_of_a_long_context():
    state = study(Scenario(H100, 1, LONG_8B, "--enforce-eager", ()), 3600, workload="interactive")
    assert state.history.boots[1].proposal.settings["enforce-eager"] is False
    assert state.progress.verdict.status == "proved" and state.best.context == 262_144


def test_a_context_study_keeps_its_budget_and_leaves_the_baseline_unstressed():
    model = HYBRID_30B._replace(checkpoint=HYBRID_30B.checkpoint.but(max_length=262_144))
    scenario = Scenario(
        H100, 1, model, "--enforce-eager --gpu-memory-utilization 0.28", (), ("gpu-memory-utilization",)
    )
    state = study(scenario, 480, objective="context")
    assert state.progress.spent <= 1.1 * 480 and state.best.context > 1.5 * state.history.reference.context
    assert [boot.confirms for boot in state.history.boots.values() if boot.stressed] == [state.best.number]


def test_a_cold_first_boot_screens_what_it_was_booted_for_and_prices_no_other():
    flags = "--max-model-len 2048 --enforce-eager --kv-cache-memory-bytes 6000000000 --max-num-seqs 1"
    scenario = Scenario(H100, 1, DENSE_8B, flags, (16, 32, 16, 16))
    worker = SimulatedWorker(World(scenario, 0), 0, first_boot=4)
    state = study(scenario, 600, worker, tune={"max-num-seqs": [1, 4, 16]})
    assert [trial.boot for trial in state.history.trials] == [0, 0, 0] and state.best.settings == {"max-num-seqs": 16}
    assert state.progress.verdict.gain.ratio > 5 and state.progress.spent <= 660


def test_the_likeliest_gain_is_tried_before_the_baseline_is_booted_again():
    scenario = SCENARIOS["left on eager"]
    worker = SimulatedWorker(World(scenario, 0), 0)
    worker.warm_caches(pose(scenario, 0)[0].launch.args)
    state = study(scenario, 330, worker)
    assert state.history.boots[1].proposal.settings["enforce-eager"] is False and state.best.settings


def test_a_budget_that_is_too_small_is_said_early_with_the_one_needed():
    listener = Listener()
    state = study(SCENARIOS["tight cache"], 260, watcher=listener)
    assert any("looks too small" in text and "needs about" in text for text in listener.said)
    assert state.progress.verdict.status == "inconclusive" and state.progress.spent <= 286
    assert state.progress.verdict.settling_budget > 260


@pytest.mark.parametrize("seed", [4, 21, 47])
@pytest.mark.slow
def test_a_study_drawn_at_random_keeps_its_budget_and_does_not_give_up(seed):
    row, _ = run_one(seed)
    assert row["used"] <= 1.1 and not (row["gave_up"] and row["boots"] >= 8)


@pytest.mark.parametrize("limits", [[], ["ttft_p95<=200s"]])
def test_a_presets_lengths_are_confirmed_as_they_are_and_never_shrunk_under_a_limit(limits):
    worker = SimulatedWorker(World(SLOW, 0), 0)
    state = study(SLOW, 1200, worker, workload="chat", slo=limits, tune={"max-num-seqs": [2, 32]})
    for part in ("prompt_tokens", "output_tokens"):
        assert getattr(state.workload, part) == PRESETS["chat"][part]
    assert state.workload in worker.loads
    assert (state.calibration.shortened is None) == bool(limits) == ("so the search sent" not in text_of(state))


def test_lengths_are_chosen_only_where_the_user_named_none_and_that_is_said():
    state = study(SLOW, 600, concurrency=64, tune={"max-num-seqs": [2, 32]})
    assert state.workload.longest < 640 and "You named no workload" in text_of(state)


@pytest.mark.parametrize(("rows", "limits"), [(12, []), (40, ["e2e_p95<=100s"]), (3000, [])])
def test_a_files_sample_stands_for_the_whole_file(tmp_path, rows, limits):
    # The file begins with its short requests.
    requests = [{"prompt": "word " * (10 + 2000 * number // rows), "max_tokens": 64} for number in range(rows)]
    (path := tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, requests)))
    scenario = SCENARIOS["left on eager"]._replace(load=())
    state = study(scenario, 900, workload=str(path), concurrency=1, slo=limits, tune={"enforce-eager": [False]})
    sent = [len(row.body["prompt"]) for row in state.workload.rows]
    assert len(sent) >= 8 and sum(sent) / len(sent) == pytest.approx(5 * 1010, rel=0.15)
    assert ("That percentile needs --requests" in text_of(state)) == (bool(limits) and len(sent) < 20)


def test_a_percentile_of_too_few_requests_draws_a_warning():
    state = study(SCENARIOS["left on eager"], 900, slo=["e2e_p99<=100s"], tune={"enforce-eager": [False]})
    assert "its p99 is little more than its slowest" in text_of(state)


def test_one_values_memory_failure_bars_none_of_its_siblings():
    class Hungry(SimulatedWorker):
        def boot(self, order):
            booted = super().boot(order)
            if order.launch.env.get("V") == "a":
                raise TrialFailedError(Failure(cause="kv_cache_too_small"))
            return booted

    scenario = SCENARIOS["defaults are best"]
    state = study(scenario, 7200, Hungry(World(scenario, 0), 0), tune={"env.V": list("abcd")})
    assert {trial.settings.get("env.V") for trial in state.history.trials} == {None, *"abcd"}


def test_a_context_study_tries_the_language_model_alone():
    model = LONG_8B._replace(checkpoint=LONG_8B.checkpoint.but(multimodal=True))
    scenario = Scenario(RTX_5060_TI, 1, model, "--max-model-len 8192", ())
    state = study(scenario, 2400, objective="context", text_only=True)
    assert any(trial.settings.get("language-model-only") for trial in state.history.trials)


@pytest.mark.parametrize("cause", ["kv_cache_too_small", "warmup_oom", "weights_oom"])
@pytest.mark.parametrize("facts", [Facts(), Facts(kv_available_gib=0.4), Facts(estimated_max_model_len=9000)])
def test_a_repair_never_raises_the_context_and_takes_a_default_among_the_degrees(cause, facts):
    scenario = Scenario(RTX_5060_TI, 2, LONG_8B, "--max-model-len 16384", ())
    problem, settings = pose(scenario, 0, tune=["tensor-parallel-size=default,2"])[1], {}
    for _ in range(8):
        settings = repair(problem, settings, Failure(cause=cause), facts, floor=0) or settings
        assert 0 < problem.deployment.shape(settings).length <= 16384
    assert settings


@pytest.mark.slow
def test_a_proposal_weighs_a_bounded_share_of_a_huge_space(monkeypatch):
    weighed, weigh = [], Search.weigh
    monkeypatch.setattr(Search, "weigh", lambda search, offered: weigh(search, weighed.extend(o := list(offered)) or o))
    scenario = SCENARIOS["defaults are best"]
    posed = pose(scenario, 0, tune={f"env.K{knob}": list(range(256)) for knob in range(64)})
    state = simulate_study(*posed, SimulatedWorker(World(scenario, 0), 0), 3600, trials=1)
    weighed.clear()
    search = Search(state.problem, state.history)
    search.update(state.workload, state.pace)
    assert best_candidates(search) and len(weighed) < 2000


def test_a_lossy_leader_that_has_nearly_all_of_the_gain_is_confirmed_even_if_time_is_short():
    row, state = run_one(50102)
    assert state.progress.verdict.finalist.lossy and row["exported"] > 1.1
