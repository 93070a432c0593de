"""No winner is worse in a way that nobody asked for: in its answers, under mixed traffic, or in what it gives up."""

import json
from pathlib import Path

import pytest

from autotune.engine.causes import Cause, Failure
from autotune.measure.sizing import for_tokenizer
from autotune.measure.soak import Kind
from autotune.report.doubts import workload_doubts
from autotune.report.result import Result
from autotune.report.sacrifices import headroom_text
from autotune.report.tables import as_json
from autotune.search.history import Step
from autotune.study.storage.store import Store
from autotune.units import GIB
from benchmarks.simulation.scenarios import DENSE_8B, RTX_4090, SCENARIOS, Scenario, pose
from benchmarks.simulation.worker import SimulatedWorker, simulate_study
from benchmarks.simulation.world import World
from tests.flat_world import FlatWorld
from tests.rig import CONFIG, SMALL_LOAD
from tests.study.test_released import restore
from tests.study.test_winner import LONG_24GB

FOR_CONTEXT = ["run", "model", "--out", "study", "--objective", "context", "--pin", "gpu-memory-utilization"]
SMALL_CACHE = ["--", "--kv-cache-memory-bytes", 2048 * 2**17]


def simulated(scenario, budget=3600, seed=1, late_death=None, divergence=None, world=World, **options):
    worker = SimulatedWorker(world(scenario, seed), seed)
    worker.late_death, worker.divergence = late_death or worker.late_death, divergence or {}
    state = simulate_study(*pose(scenario, seed, **options), worker, budget)
    return state, as_json(Result(state), Path("study"))


def dies(when, of=Kind.MIXED, cause=Cause.RUNTIME_OOM):
    return lambda config, kind: Failure(cause=cause, evidence="It died.") if kind is of and when(config) else None


@pytest.mark.slow
def test_a_lossy_winner_shows_its_figures_and_the_lossless_launch_has_files(rig):
    rig.env["FAKE_KL"] = '{"fp8": 0.02, "turboquant_4bit_nc": 0.2}'
    rig.set_model(max_position_embeddings=16_384)
    said = rig.call(*FOR_CONTEXT, "--tune", "kv-cache-dtype=auto,fp8,turboquant_4bit_nc", *SMALL_CACHE).stdout
    shown = rig.show()
    assert shown["best"]["changes"]["kv-cache-dtype"] == "fp8" and shown["quality"]["kl"] == pytest.approx(
        0.02, rel=0.1
    )
    assert [sacrifice["what"] for sacrifice in shown["gives_up"]][:1] == ["quality"]
    assert shown["quality"]["depth"] > 1900 and shown["quality"]["recall"][-1]["baseline"] is None
    assert sum("turboquant" in str(boot["args"]) for boot in rig.boots()) == 1 and "--max-kl allows 0.05" in said
    rig.call("report", "study")
    for text in (said, *((rig.folder / "study" / name).read_text() for name in ("best.yaml", "report.html"))):
        assert "It gives up some precision (KL divergence 0.02" in text
    assert "kv-cache-dtype" not in (rig.folder / "study/lossless.yaml").read_text() and "lossless.yaml" in said


@pytest.mark.slow
def test_without_a_measure_of_quality_no_lossy_setting_wins(rig):
    rig.set_model(max_position_embeddings=16_384)
    said = rig.call(*FOR_CONTEXT, "--tune", "kv-cache-dtype=auto,fp8", *SMALL_CACHE, "--max-logprobs", 0).stdout
    assert "no lossy setting can win" in said and not any("fp8" in str(boot["args"]) for boot in rig.boots())


@pytest.mark.slow
def test_random_weights_have_no_answers_to_lose(rig):
    rig.set_model(max_position_embeddings=16_384)
    rig.fault("garbage")
    said = rig.call(*FOR_CONTEXT, "--tune", "kv-cache-dtype=auto,fp8", *SMALL_CACHE, "--load-format", "dummy").stdout
    assert "no answers to lose" in said and rig.show()["best"]["lossy"]


@pytest.mark.parametrize(("fault", "cause"), [("oom_on_four_long", "runtime_oom"), ("short_window", "wrong_output")])
@pytest.mark.slow
def test_a_finalist_that_dies_or_forgets_is_not_exported(rig, fault, cause):
    rig.fault(fault, {"enforce-eager": None})
    said = rig.run("--tune", "enforce-eager=true,false", "--", "--enforce-eager").stdout
    shown = rig.show()
    assert shown["best"]["number"] == 0 and shown["trials"][1]["cause"] == cause
    assert ("Under long and short prompts at once" if "oom" in fault else "at a depth of 4,0") in said
    assert "Nothing that was tried" not in said


@pytest.mark.slow
def test_a_launch_that_plain_text_kills_is_the_headline_and_is_repaired(rig):
    rig.fault("crash_on_fifth_turn", {"no-async-scheduling": None})
    rig.run("--trials", "2")
    shown = rig.show()
    assert shown["summary"].startswith("Your launch fails under conversations that grow (cuda_fault).")
    assert shown["best"]["changes"] == {"async-scheduling": False} and shown["best"]["confirmed"]
    assert shown["quality"]["depth"] > 4000


@pytest.mark.slow
def test_a_feature_that_kills_the_users_launch_is_the_headline_and_counts_against_no_other(rig):
    rig.fault("oom_on_prompt_logprobs")
    rig.run("--tune", "enforce-eager=true,false", "--", "--enforce-eager")
    shown = rig.show()
    assert shown["own_launch_fails_under"] == "log-probabilities" in shown["summary"] and shown["reason"] == "gain"
    assert "log-probabilities" in shown["soak"]["unreached"]


@pytest.mark.slow
def test_a_winner_that_leaves_too_little_free_gets_a_lower_share(monkeypatch):
    usual = World.free_bytes
    monkeypatch.setattr(World, "free_bytes", lambda world, config: usual(world, config) - config.compiled * GIB // 2)
    state, shown = simulated(Scenario(RTX_4090, 1, DENSE_8B, "--max-model-len 8192 --enforce-eager", (4, 64, 64, 4)))
    assert shown["verdict"] == "proved" and shown["best"]["changes"]["gpu-memory-utilization"] <= 0.91
    assert shown["soak"]["free_bytes"] >= min(state.baseline_soak.free_bytes, GIB) - 64 * 2**20


@pytest.mark.slow
def test_compare_measures_quality_and_judges_only_one_checkpoint_by_it(rig):
    rig.env["FAKE_KL"] = '{"fp8": 0.1}'
    (rig.folder / "other").mkdir()
    (rig.folder / "other/config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": 30}))
    for name, words in {"a": "model --enforce-eager", "b": "model", "c": "other"}.items():
        (rig.folder / f"{name}.sh").write_text(f"vllm serve {words}" + " --kv-cache-dtype fp8" * (name != "a"))

    def compare(*words, code):
        return json.loads(rig.call("compare", "--json", *SMALL_LOAD, "--soak", "0s", *words, code=code).stdout)

    assert compare("a.sh", "b.sh", code=1)["quality"]["kl"] > 0.1
    assert compare("a.sh", "b.sh", "--max-kl", 0.2, code=0)["verdict"] == "better"
    assert compare("a.sh", "c.sh", code=0)["quality"]["kl"] > 0.1
    assert compare("a.sh", "c.sh", "--max-kl", 0.05, code=1)["b"]["cause"] == "wrong_output"


@pytest.mark.slow
def test_an_older_study_takes_its_reference_and_soaks_its_winner_when_it_is_resumed(rig):
    folder = restore(rig, "finished", "e95e156")
    assert "not compared with the baseline's at depth" in " ".join(rig.call("show", folder).stdout.split())
    rig.call("resume", folder, "--trials", "4")
    shown = json.loads(rig.call("show", folder, "--json").stdout)
    assert shown["quality"]["depth"] > 1900 and shown["soak"]["requests"]
    assert sum(boot.proposal.for_answers for boot in Store.open(folder).load().history.boots.values()) == 1


@pytest.mark.slow
def test_max_kl_keeps_a_lossy_value_from_winning_at_the_cost_of_few_boots():
    tight = SCENARIOS["tight cache"]
    assert simulated(tight, divergence={1: 0.02})[1]["best"]["lossy"]
    state, shown = simulated(tight, divergence={1: 0.02, 1.03: 0.02}, max_kl=0.005)
    with_fp8 = [boot for boot in state.history.boots.values() if boot.proposal.settings.get("kv-cache-dtype") == "fp8"]
    assert (
        not shown["best"]["lossy"] and 1 <= len(with_fp8) <= 2 and all(Step.MEASURING not in b.steps for b in with_fp8)
    )


@pytest.mark.parametrize(("kl", "exported"), [(0.02, True), (0.2, False)])
@pytest.mark.parametrize("death", [None, dies(lambda _: True, of=Kind.LOGPROBS)], ids=["healthy", "feature kills"])
@pytest.mark.slow
def test_a_lossy_repair_is_measured_against_a_lossless_boot(kl, exported, death):
    scenario = LONG_24GB._replace(flags="--max-model-len 131072", load=(4, 128, 64, 4))
    _, shown = simulated(scenario, late_death=death, divergence={1: kl, 1.03: kl}, min_context="128K", trials=4)
    assert bool(shown["best"] and shown["best"]["lossy"]) == exported
    assert not exported or shown["quality"]["kl"] == pytest.approx(kl, rel=0.01) == shown["gives_up"][0]["launch"]


def test_a_late_death_becomes_a_rule():
    state, shown = simulated(
        SCENARIOS["tight cache"], late_death=dies(lambda config: config.fp8_cache, cause=Cause.CUDA_FAULT)
    )
    assert shown["best"]["confirmed"] and shown["best"]["settings"].get("kv-cache-dtype") != "fp8"
    assert 1 <= sum(bool(trial.failure and trial.failure.traffic) for trial in state.history.trials) <= 4


@pytest.mark.parametrize("seed", range(3))
def test_a_little_context_buys_neither_a_single_request_nor_the_free_memory(seed):
    state, shown = simulated(LONG_24GB, seed=seed, objective="context", lossless=True)
    kept = min(state.baseline_soak.free_bytes, GIB) - 64 * 2**20
    assert shown["best"]["settings"].get("max-num-seqs", 256) >= 16 and shown["soak"]["free_bytes"] >= kept


def test_the_context_that_the_headroom_costs_is_said_and_can_be_taken():
    (state, _), (_, bold) = (simulated(LONG_24GB, objective="context", lossless=True, headroom=h) for h in (None, "0"))
    said = int(headroom_text(Result(state), state.best).split("about ")[1].split()[0].replace(",", ""))
    assert 0 < bold["best"]["context"] - state.best.context <= 1.2 * said


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_what_the_context_did_not_need_is_put_back(seed):
    class CompilingPays(World):
        def seconds(self, config, *load):
            return super().seconds(config, *load) * (1 if config.compiled else 1.1)

    model = DENSE_8B._replace(checkpoint=DENSE_8B.checkpoint.but(max_length=65_536))
    scenario = Scenario(RTX_4090, 1, model, "--gpu-memory-utilization 0.72", (), ("gpu-memory-utilization",))
    state, _ = simulated(scenario, budget=1500, seed=seed, world=CompilingPays, objective="context")
    shape = state.problem.deployment.shape(state.best.settings)
    assert state.best.context == 65_536 and shape.compiled and shape.seqs >= 16


def test_the_only_candidate_for_the_whole_context_goes_straight_to_its_plain_boot():
    model = DENSE_8B._replace(checkpoint=DENSE_8B.checkpoint.but(max_length=65_536))
    state, _ = simulated(Scenario(RTX_4090, 1, model, "--max-model-len 8192", ()), budget=500, objective="context")
    (boot,) = [boot for boot in state.history.boots.values() if boot.facts.max_model_len == 65_536]
    assert boot.stressed and boot.proposal.booted["max-model-len"] == state.best.context == 65_536
    assert state.progress.verdict.status == "proved" and boot.proof.prompt_tokens > 65_000


@pytest.mark.parametrize(
    ("from_round", "headroom", "is_lowered"), [(9, None, False), (0, None, True), (9, "1GiB", True)]
)
def test_free_memory_is_compared_with_the_baseline_s_over_the_same_traffic(from_round, headroom, is_lowered):
    class Hoarding(SimulatedWorker):
        def soak(self, order, time_left):
            sent, late = super().soak(order, time_left), order.seed % 10_000 >= from_round
            hoards = late and self._config.linear == "marlin" and self._config.share > 0.9
            return sent.but(free_bytes=GIB // 4) if hoards else sent

    scenario = SCENARIOS["defaults are best"]
    posed = pose(scenario, 0, tune={"linear-backend": ["auto", "marlin"]}, soak="2m", headroom=headroom)
    state = simulate_study(*posed, Hoarding(FlatWorld(scenario, 0, 1.5), 0), 3600)
    missed = [boot for boot in state.history.boots.values() if boot.violations.get("headroom", 0) > 0]
    assert bool(missed) == is_lowered and (is_lowered or state.best.settings == {"linear-backend": "marlin"})


def test_a_finalist_whose_trial_left_too_little_memory_free_gets_a_lower_share_without_a_second_boot():
    class Hoarding(SimulatedWorker):
        def free(self, taken):
            return self.world.free_bytes(self._config) - taken - GIB * (self._config.linear == "marlin")

        def measure(self, load):
            return super().measure(load).but(free_bytes=self.free(0))

        def soak(self, order, time_left):
            return super().soak(order, time_left).but(free_bytes=self.free(self.world.free_bytes(own) - GIB))

    scenario = SCENARIOS["defaults are best"]
    world, posed = FlatWorld(scenario, 0, 1.5), pose(scenario, 0, tune={"linear-backend": ["auto", "marlin"]})
    own = world.resolve(posed[1].deployment.launch.args)
    state = simulate_study(*posed, Hoarding(world, 0), 3600)
    assert state.best.settings["linear-backend"] == "marlin"
    assert state.best.settings["gpu-memory-utilization"] < own.share
    assert not any(boot.violations.get("headroom", 0) > 0 for boot in state.history.boots.values())


@pytest.mark.parametrize("options", [{"slo": ["ttft_p50<=400ms"]}, {"concurrency": 2}])
def test_a_context_that_may_have_to_be_shortened_gets_a_search_boot_first(options):
    model = DENSE_8B._replace(checkpoint=DENSE_8B.checkpoint.but(max_length=65_536))
    scenario = Scenario(RTX_4090, 1, model, "--max-model-len 8192", ())
    state, _ = simulated(scenario, budget=580, objective="context", **options)
    assert state.history.boots[state.best.boot].searches and state.best.context > 8192
    assert state.best.settings["max-model-len"] == state.best.context


def test_lengths_that_were_shortened_are_named_with_their_true_cause():
    state, _ = simulated(SCENARIOS["defaults are best"], budget=600)
    assert not workload_doubts(state)
    state.calibration = state.calibration.but(workload=for_tokenizer(state.workload, 0.8))
    assert "do not fit the context" in workload_doubts(state)[0]
    state.problem = state.problem.but(workload=state.problem.workload.but(named=False))
    assert "too long for this server" in workload_doubts(state)[0]
    state.calibration = state.calibration.but(text_tokens=1200)
    assert "as much text" in workload_doubts(state)[0]
