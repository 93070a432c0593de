"""The default study's search for a drafter and its depth."""

import json

import pytest

from autotune.engine.spelling import launch_with
from autotune.report.export import export
from autotune.report.result import Result
from autotune.search.history import Boot, Proposal
from autotune.search.models.memory import MemoryModel
from benchmarks.simulated_depths import pose_depths
from benchmarks.simulation.scenarios import DENSE_8B, DENSE_14B, H100, HYBRID_30B, RTX_4090, Scenario, pose
from benchmarks.simulation.worker import SimulatedWorker, simulate_study
from benchmarks.simulation.world import World
from tests.engine.test_todays_vllm import INSTALL, MIXED, plan
from tests.rig import CONFIG

KNOB = "speculative-config"
WITH_MTP = DENSE_8B._replace(checkpoint=DENSE_8B.checkpoint.but(mtp=True))
ALONE = Scenario(H100, 1, WITH_MTP, "--max-model-len 8192", (2, 256, 256, 2))


def methods(problem):
    knob = problem.space.knobs.get(KNOB)
    return knob and {problem.deployment.drafting({KNOB: value}).get("method") for value in knob.values}


def test_the_default_space_speculates_where_the_gpu_has_room():
    config = MIXED | {"mtp_num_hidden_layers": 1}
    few = plan(config=config, concurrency=4, install=INSTALL.but(suffix_decoding=True))
    assert methods(few) == {None, "mtp", "ngram", "suffix"} and few.workload.natural
    assert not methods(plan(config=config)) and not plan(config=config).workload.natural
    assert not methods(plan(concurrency=1, args="--load-format dummy"))
    assert methods(plan(args="--spec-method eagle3 --spec-model e --spec-tokens 2")) == {None, "eagle3", "ngram"}


@pytest.mark.parametrize("seed", range(4))
def test_one_deep_run_leads_to_the_best_depth(seed):
    definition, problem = pose(ALONE, seed)
    problem = problem.but(space=problem.space.but(knobs={KNOB: problem.space.knobs[KNOB]}))
    world = World(ALONE, seed)
    state = simulate_study(definition, problem, SimulatedWorker(world, seed), budget=3600)

    def speed(config):
        return world.true_speed(launch_with(problem.deployment, {KNOB: config}).args)

    depths = [t.settings[KNOB]["num_speculative_tokens"] for t in state.history.trials if "mtp" in str(t.settings)]
    assert depths[0] == 5 and len(depths) <= 3
    assert speed(state.best.settings.get(KNOB)) > 0.96 * max(map(speed, problem.space.knobs[KNOB].values))


class CostlyDrafts(World):
    """Its steps take as long as those of a small hybrid with MTP did on an H100, whatever is accepted."""

    STEP_MS = (3.09, 6.75, 7.87, 8.75, 9.4, 10.1)
    rates = ()

    def accepted_drafts(self, config):
        return self.rates[: config.depth]

    def _drafted_time(self, config, costs, batch):
        return self.STEP_MS[config.depth] / self.STEP_MS[0] / (1 + sum(self.accepted_drafts(config)))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("own_depth", "rates", "best"),
    [
        (5, (0.7, 0.4, 0.2, 0.08, 0.03), {0}),
        (2, (0.7, 0.4, 0.2, 0.08, 0.03), {0}),
        (5, (0.95, 0.85, 0.6, 0.15, 0.02), {3, 4}),
        (2, (0.93, 0.8, 0.66, 0.58, 0.44), {5}),
    ],
)
def test_a_launchs_own_drafter_is_turned_off_or_given_its_best_depth_in_three_boots(own_depth, rates, best, seed):
    own = json.dumps({"method": "mtp", "num_speculative_tokens": own_depth})
    scenario = ALONE._replace(flags=f"{ALONE.flags} --{KNOB} '{own}'", load=(1, 256, 256, 1))
    world = CostlyDrafts(scenario, seed)
    world.rates = rates
    state = simulate_study(*pose_depths(scenario, seed), SimulatedWorker(world, seed), budget=1800)
    searched = [boot.proposal.settings for boot in state.history.boots.values() if boot.searches]
    depths = [state.problem.deployment.shape(settings).draft_depth for settings in [state.best.settings, *searched]]
    assert depths[0] in best and 0 in depths and len(searched) <= 3


def test_a_drafters_memory_is_counted_before_its_boot():
    deployment = pose(ALONE, 0)[1].deployment
    deployment = deployment.but(drafts={"small": DENSE_8B.checkpoint.but(weight_bytes=2**31, full_layers=9)})
    facts = {"kv_cache_tokens": 400_000, "kv_available_gib": 55, "weights_gib": 9}
    memory = MemoryModel(deployment, [Boot(number=0, proposal=Proposal(settings={}, booted={}), facts=facts)])
    drafted = deployment.shape({KNOB: {"model": "small", "num_speculative_tokens": 2}})
    assert memory.capacity(drafted) == pytest.approx(400_000 * 53 / 55 / (1 + 9 / 36), rel=0.01)


def test_a_hybrid_s_cache_is_predicted_at_each_depth_from_a_boot_at_any_other():
    """The figures are those of five boots on an H100."""
    tokens, blocks = {0: 96_579, 1: 71_493, 2: 63_488, 3: 56_433, 5: 44_931}, {0: 544, 1: 544, 2: 560, 3: 560, 5: 576}
    checkpoint = HYBRID_30B.checkpoint.but(layers=24, full_layers=6, mtp=True)
    flags = "--max-model-len 8192 --kv-cache-memory-bytes 1500000000"
    deployment = pose(ALONE._replace(model=HYBRID_30B._replace(checkpoint=checkpoint), flags=flags), 0)[1].deployment
    settings = {depth: {KNOB: {"method": "mtp", "num_speculative_tokens": depth}} if depth else {} for depth in tokens}
    for seen, booted in settings.items():
        facts = {"kv_cache_tokens": tokens[seen], "block_size": blocks[seen]}
        memory = MemoryModel(
            deployment, [Boot(number=0, proposal=Proposal(settings=booted, booted=booted), facts=facts)]
        )
        predicted = {depth: memory.capacity(deployment.shape(other)) for depth, other in settings.items()}
        assert predicted == pytest.approx(tokens, rel=0.05)


class DeepDraftsDoNotFit(World):
    def boot(self, config):
        return super().boot(config._replace(cache_bytes=10**7) if config.depth > 2 else config)


def test_a_shallow_draft_is_tried_where_the_deepest_leaves_too_little_cache():
    checkpoint = HYBRID_30B.checkpoint.but(mtp=True)
    scenario = ALONE._replace(model=HYBRID_30B._replace(checkpoint=checkpoint))
    state = simulate_study(*pose_depths(scenario, 1), SimulatedWorker(DeepDraftsDoNotFit(scenario, 1), 1), budget=3600)
    assert state.history.trials[1].failure.cause == "kv_cache_too_small"
    assert state.problem.deployment.shape(state.best.settings).draft_depth in (1, 2)


class DraftersTakeCache(World):
    def boot(self, config):
        return super().boot(config._replace(cache_bytes_each=config.cache_bytes_each * (1.2 if config.drafter else 1)))


@pytest.mark.parametrize(("min_speed", "keeps"), [(0.3, False), (0.95, True)])
def test_a_drafter_gives_way_to_context_unless_its_speed_must_be_kept(min_speed, keeps):
    own = json.dumps({"method": "mtp", "num_speculative_tokens": 3})
    model = DENSE_14B._replace(checkpoint=DENSE_14B.checkpoint.but(mtp=True))
    scenario = Scenario(RTX_4090, 1, model, f"--max-model-len 4096 --{KNOB} '{own}'", ())
    posed = pose(scenario, 0, objective="context", min_speed=min_speed)
    state = simulate_study(*posed, SimulatedWorker(DraftersTakeCache(scenario, 0), 0), budget=1800)
    drafters = [state.problem.deployment.shape(trial.settings).drafter for trial in [state.best, *state.history.trials]]
    assert bool(drafters[0]) == keeps and len(set(drafters)) == 2


def test_synthetic_acceptance_is_searched_by_depth_and_never_exported():
    own = {"method": "mtp", "num_speculative_tokens": 3, "rejection_sample_method": "synthetic"}
    flags = f"{ALONE.flags} --{KNOB} '{json.dumps(own | {'synthetic_acceptance_rates': [0.9, 0.8, 0.6]})}'"
    scenario = ALONE._replace(flags=flags)
    state = simulate_study(*pose(scenario, 0), SimulatedWorker(World(scenario, 0), 0), budget=900)
    values = state.problem.space.knobs[KNOB].values
    assert [value and value["synthetic_acceptance_rates"] for value in values] == [
        None,
        [0.9],
        [0.9, 0.8],
        [0.9, 0.8, 0.6],
    ]
    for trial in state.history.trials:
        text = export(Result(state), trial, "shell")
        assert "rejection_sample" not in text and "acceptance_rates" not in text
        assert ("real gain is unknown" in text) == (trial.settings.get(KNOB, own) is not None)


@pytest.mark.slow
def test_a_draft_model_is_tried_and_its_acceptance_reported(rig):
    rig.env |= {"FAKE_ACCEPTED": "0.9", "FAKE_STEP": "0.01"}
    (rig.folder / "small").mkdir()
    (rig.folder / "small/config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": 1}))
    output = rig.run("--tune", "max-num-seqs=256", "--draft", "small", "--trials", 4).stdout
    best = rig.show()["best"]
    assert best["changes"][KNOB]["model"] == str(rig.folder / "small")
    assert best["accepted_drafts"][0] == pytest.approx(0.9, abs=0.05)
    assert "tokens a step" in output and "With more requests at once" in output and "built-in prose" in output


@pytest.mark.slow
def test_answers_that_change_on_a_warm_cache_rule_a_setting_out(rig):
    rig.fault("garbage_when_warm", {"linear-backend": "marlin"})
    (rig.folder / "own.jsonl").write_text('{"prompt": "Once upon a time"}')
    rig.call(
        "run", "model", "--out", "study", "--workload", "own.jsonl", "--requests", 4, "--tune", "linear-backend=marlin"
    )
    assert "prefix cache" in rig.show()["trials"][1]["evidence"]
