"""The default study's search for a drafter and its depth."""

import json

import pytest

from autotune.engine.causes import Cause, Failure
from autotune.engine.spelling import launch_with
from autotune.measure.measurement import Measurement
from autotune.report.export import export
from autotune.report.result import Result
from autotune.search.history import Boot, Proposal, Trial
from autotune.search.models.features import Encoder
from autotune.search.models.memory import MemoryModel
from autotune.search.search import Search
from autotune.study.setup.after import with_earlier
from benchmarks.simulated_depths import own_mtp, pose_depths, with_mtp
from benchmarks.simulation.scenarios import DENSE_8B, DENSE_14B, H100, HYBRID_30B, RTX_4090, V036, Scenario, pose
from benchmarks.simulation.worker import SimulatedWorker, simulate_study
from benchmarks.simulation.world import World
from tests.engine.test_todays_vllm import INSTALL, MIXED, plan
from tests.rig import CONFIG

KNOB = "speculative-config"
ALONE = Scenario(H100, 1, with_mtp(DENSE_8B), "--max-model-len 8192", (2, 256, 256, 2))


def methods(problem):
    knob = problem.space.knobs.get(KNOB)
    return knob and {problem.deployment.drafting({KNOB: value}).get("method") for value in knob.values}


def test_the_default_space_speculates_where_the_gpu_has_room():
    config = MIXED | {"mtp_num_hidden_layers": 1}
    few = plan(config=config, concurrency=4, install=INSTALL.but(suffix_decoding=True))
    assert methods(few) == {None, "mtp", "ngram", "suffix"} and few.workload.natural
    assert not methods(plan(config=config)) and not plan(config=config).workload.natural
    assert not methods(plan(concurrency=1, args="--load-format dummy"))
    assert methods(plan(args="--spec-method eagle3 --spec-model e --spec-tokens 2")) >= {None, "eagle3", "ngram"}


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
    """Its steps take as long as those of a small hybrid with MTP did on an H100. Depth 4 is interpolated."""

    STEP_MS = (3.09, 6.75, 7.87, 8.75, 9.4, 10.1)
    BUSY = 0.44
    """The share of such a step that the GPU worked."""
    rates = ()

    def accepted_drafts(self, config, depth=0):
        return self.rates[: config.depth]

    def _drafted_time(self, config, costs, batch, with_host, depth):
        step = self.STEP_MS[config.depth] / self.STEP_MS[0] * (1 if with_host else self.BUSY)
        return step / (1 + sum(self.accepted_drafts(config)))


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
    scenario = ALONE._replace(flags=f"{ALONE.flags} {own_mtp(own_depth)}", load=(1, 256, 256, 1))
    world = CostlyDrafts(scenario, seed)
    world.rates = rates
    state = simulate_study(*pose_depths(scenario, seed), SimulatedWorker(world, seed), budget=1800)
    chosen, searched = state.problem.deployment.shape(state.best.settings).draft_depth, searched_depths(state)
    assert chosen in best and 0 in searched and len(searched) <= 3


def searched_depths(state):
    searched = (boot.proposal.settings for boot in state.history.boots.values() if boot.searches)
    return [state.problem.deployment.shape(settings).draft_depth for settings in searched]


@pytest.mark.parametrize("own_depth", [2, 5])
def test_a_drafter_that_keeps_the_gpu_waiting_is_turned_off_before_any_other_depth(own_depth):
    world = CostlyDrafts(ALONE._replace(flags=f"{ALONE.flags} {own_mtp(own_depth)}", load=(1, 256, 256, 1)), 0)
    world.rates = (0.7, 0.4, 0.2, 0.08, 0.03)
    state = simulate_study(*pose_depths(world.scenario, 0), SimulatedWorker(world, 0), budget=1800)
    assert searched_depths(state)[:2] == [own_depth, 0]


@pytest.mark.parametrize("accepted", [0, 0.02])
def test_drafts_that_are_hardly_accepted_get_one_boot(accepted):
    class CheapDrafts(World):
        def accepted_drafts(self, config, depth=0):
            return [accepted * 0.1**position for position in range(config.depth)]

        def _drafted_time(self, *_, with_host, depth):
            return 1.02

    world, (definition, problem) = CheapDrafts(ALONE, 0), pose_depths(ALONE, 0)
    first = simulate_study(definition, problem, SimulatedWorker(world, 0), budget=7200)
    second = simulate_study(definition, with_earlier(problem, first, []), SimulatedWorker(world, 1), budget=7200)
    assert (searched_depths(first), searched_depths(second)) == ([0, 5], [0])


def test_a_lucky_first_load_is_corrected_by_the_acceptance_of_later_ones():
    problem = pose_depths(ALONE, 0)[1]

    def trial(*accepted):
        load = Measurement(seconds=1, output_tokens_per_second=1, accepted_drafts=accepted)
        return Trial(number=0, boot=0, settings={KNOB: {"method": "mtp"}}, measurements=[load])

    encoder = Encoder(problem, problem.workload, trial())
    assert encoder.learn_acceptance(trial(0.06, 0.01)) and encoder.learn_acceptance(trial(0))
    assert list(encoder.accepted.values()) == [(0.03, 0.01)]


def test_an_unlucky_load_of_the_earlier_study_does_not_bar_its_drafter():
    definition, problem = pose_depths(ALONE, 0)
    first = simulate_study(definition, problem, SimulatedWorker(World(ALONE, 0), 0), budget=900)
    trials = first.history.trials
    deepest = next(trial for trial in trials if problem.deployment.shape(trial.settings).draft_depth == 5)
    load = deepest.measurements[0]
    trials[deepest.number] = deepest.but(measurements=(load.but(accepted_drafts=(0,) * 5), load))
    (accepted,) = with_earlier(problem, first, []).earlier.accepted_drafts.values()
    assert accepted[0] >= load.accepted_drafts[0] / 2 and accepted[4] == load.accepted_drafts[4] / 2


def test_a_graph_must_hold_the_drafts_of_a_batch_too():
    scenario = ALONE._replace(flags=f"{ALONE.flags} {own_mtp(2)}", load=(16, 256, 256, 16))
    state = simulate_study(*pose_depths(scenario, 0), SimulatedWorker(World(scenario, 0), 0), budget=300)
    posterior = Search(state.problem, state.history).update(state.search_workload, state.pace).posterior
    points = [posterior.features({"max-cudagraph-capture-size": size}) for size in (24, 48)]
    short, enough = posterior.ahead(points, of=state.history.reference).mean
    assert short < enough - 0.5


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_costly_drafter_is_turned_off_among_all_the_other_knobs(seed):
    scenario = Scenario(RTX_4090, 1, with_mtp(DENSE_14B), f"--max-model-len 8192 {own_mtp(3)}", (4, 256, 256, 4))
    world = CostlyDrafts(scenario, seed)
    world.rates = (0.7, 0.4, 0.2, 0.08, 0.03)
    state = simulate_study(*pose(scenario, seed), SimulatedWorker(world, seed), budget=1200)
    assert state.best.settings[KNOB] is None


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
    model = with_mtp(HYBRID_30B, layers=24, full_layers=6)
    flags = "--max-model-len 8192 --kv-cache-memory-bytes 1500000000"
    deployment = pose(ALONE._replace(model=model, flags=flags), 0)[1].deployment
    settings = {depth: {KNOB: {"method": "mtp", "num_speculative_tokens": depth}} if depth else {} for depth in tokens}
    for seen, booted in settings.items():
        facts = {"kv_cache_tokens": tokens[seen], "block_size": blocks[seen]}
        memory = MemoryModel(
            deployment, [Boot(number=0, proposal=Proposal(settings=booted, booted=booted), facts=facts)]
        )
        predicted = {depth: memory.capacity(deployment.shape(other)) for depth, other in settings.items()}
        assert predicted == pytest.approx(tokens, rel=0.05)


class DeepDraftsDoNotFit(World):
    deepest = 2

    def boot(self, config):
        return super().boot(config._replace(cache_bytes=10**7) if config.depth > self.deepest else config)


class DeepestDoesNotFit(DeepDraftsDoNotFit):
    deepest = 4


def test_a_shallow_draft_is_tried_where_the_deepest_leaves_too_little_cache():
    scenario = ALONE._replace(model=with_mtp(HYBRID_30B))
    state = simulate_study(*pose_depths(scenario, 1), SimulatedWorker(DeepDraftsDoNotFit(scenario, 1), 1), budget=3600)
    assert state.history.trials[1].failure.cause == "kv_cache_too_small"
    assert state.problem.deployment.shape(state.best.settings).draft_depth in (1, 2)


def test_no_depth_waits_for_one_that_failed_in_an_earlier_study():
    scenario = ALONE._replace(model=with_mtp(HYBRID_30B), flags=f"{ALONE.flags} {own_mtp(1)}")
    definition, problem = pose_depths(scenario, 0)
    deepest = problem.space.knobs[KNOB].but(values=problem.space.knobs[KNOB].values[1::4])
    narrow = problem.but(space=problem.space.but(knobs={KNOB: deepest}))
    earlier = simulate_study(definition, narrow, SimulatedWorker(DeepestDoesNotFit(scenario, 0), 0), budget=3600)
    assert earlier.history.trials[1].failure
    definition, problem = pose_depths(scenario._replace(load=(4, 512, 256, 4)), 0)
    worker = SimulatedWorker(DeepestDoesNotFit(scenario, 0), 0)
    state = simulate_study(definition, with_earlier(problem, earlier, []), worker, budget=3600)
    depths = {problem.deployment.shape(trial.settings).draft_depth for trial in state.history.trials}
    assert 4 in depths and 5 not in depths


def test_the_guess_at_a_launchs_own_drafter_does_not_bar_a_boot_without_it():
    own = json.dumps({"model": "unknown", "num_speculative_tokens": 3})
    deployment = pose(ALONE._replace(flags=f"{ALONE.flags} --{KNOB} '{own}'"), 0)[1].deployment
    facts = {"kv_cache_tokens": 9000, "kv_available_gib": 1.3, "weights_gib": 12}
    memory = MemoryModel(deployment, [Boot(number=0, proposal=Proposal(settings={}, booted={}), facts=facts)])
    assert memory.capacity_at_best(deployment.shape({})) and not memory.capacity_at_best(deployment.shape({KNOB: None}))


class DraftersTakeCache(World):
    def boot(self, config):
        return super().boot(config._replace(cache_bytes_each=config.cache_bytes_each * (1.2 if config.drafter else 1)))


@pytest.mark.parametrize(("min_speed", "keeps"), [(0.3, False), (0.95, True)])
@pytest.mark.slow
def test_a_drafter_gives_way_to_context_unless_its_speed_must_be_kept(min_speed, keeps):
    scenario = Scenario(RTX_4090, 1, with_mtp(DENSE_14B), f"--max-model-len 4096 {own_mtp(3)}", ())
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
    rig.run("--tune", "max-num-seqs=256", "--draft", "small", "--trials", 4)
    best, output = rig.show()["best"], rig.in_full()
    assert best["changes"][KNOB]["model"] == str(rig.folder / "small")
    assert best["accepted_drafts"][0] == pytest.approx(0.9, abs=0.05)
    assert "tokens a step" in output and "With more requests at once" in output and "built-in prose" in output


@pytest.mark.parametrize("seed", range(3))
def test_from_vllm_0_35_on_one_boot_screens_a_drafters_depths(seed):
    scenario = ALONE._replace(flags=f"{ALONE.flags} --max-num-seqs 2", release=V036)
    world = CostlyDrafts(scenario, seed)
    world.rates = (0.97, 0.95, 0.9, 0.02, 0)
    state = simulate_study(*pose_depths(scenario, seed), SimulatedWorker(world, seed), budget=900)
    assert state.best.settings == {KNOB: {"method": "mtp", "num_speculative_tokens": 3}}
    assert searched_depths(state) == [0, 5]
    plain = [boot.proposal.booted for boot in state.history.boots.values() if not boot.searches]
    assert plain and "per_batch_size" not in json.dumps(plain)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["", "deaf_drafter"])
def test_a_depth_is_screened_only_if_the_server_drafts_no_deeper(rig, fault):
    rig.upgrade("0.36.0")
    rig.fault(fault)
    rig.env |= {"FAKE_ACCEPTED": "0.9", "FAKE_STEP": "0.01"}
    rig.set_model("small", num_hidden_layers=1)
    rig.run("--tune", "max-num-seqs=256", "--draft", "small", "--trials", 3, "--soak", "0s")
    _, deepest, lower, *_ = rig.show()["trials"]
    assert len(deepest["accepted_drafts"]) == 5 > len(lower["accepted_drafts"]) > 0
    assert len(lower["accepted_drafts"]) == lower["changes"][KNOB]["num_speculative_tokens"]
    assert (lower["boot"] == deepest["boot"]) == (not fault)


@pytest.mark.slow
def test_answers_that_change_on_a_warm_cache_rule_a_setting_out(rig):
    rig.fault("garbage_when_warm", {"linear-backend": "marlin"})
    (rig.folder / "own.jsonl").write_text('{"prompt": "Once upon a time"}')
    rig.call(
        "run", "model", "--out", "study", "--workload", "own.jsonl", "--requests", 4, "--tune", "linear-backend=marlin"
    )
    assert [trial["cause"] for trial in rig.show()["trials"]] == [None, "wrong_output"]


def test_a_failure_of_the_schedule_of_depths_is_held_against_no_trial():
    class NoRoomForSchedule(CostlyDrafts):
        def boot(self, config):
            facts, failure = super().boot(config)
            return facts, Failure(cause=Cause.GRAPH_CAPTURE_OOM) if config.scheduled else failure

    scenario = ALONE._replace(release=V036)
    world = NoRoomForSchedule(scenario, 0)
    world.rates = (0.97, 0.95, 0.9, 0.02, 0)
    state = simulate_study(*pose_depths(scenario, 0), SimulatedWorker(world, 0), budget=1800)
    assert sum(bool(boot.failure) for boot in state.history.boots.values()) == 1 and KNOB in state.best.settings
    rules = Search(state.problem, state.history).update(state.search_workload, state.pace).rules
    assert all(rules.allow(t.settings, state.problem.deployment.shape(t.settings)) for t in state.history.trials)


def test_two_listed_schedules_of_depths_are_both_tried():
    config = {"method": "mtp", "num_speculative_tokens": 3}
    listed = [config | {"num_speculative_tokens_per_batch_size": [[1, 256, depth]]} for depth in (2, 3)]
    scenario = ALONE._replace(release=V036)
    state = simulate_study(*pose(scenario, 0, tune={KNOB: listed}), SimulatedWorker(World(scenario, 0), 0), 3600)
    assert all(state.history.find({KNOB: each}) for each in listed)


def test_a_drafter_that_failed_by_a_raised_memory_share_is_still_owed_its_deepest_run():
    state = simulate_study(*pose_depths(ALONE, 0), SimulatedWorker(World(ALONE, 0), 0), 3600, trials=1)
    history, deepest = state.history, {KNOB: {"method": "mtp", "num_speculative_tokens": 5}}
    failed, failure = deepest | {"gpu-memory-utilization": 0.97}, Failure(cause=Cause.GRAPH_CAPTURE_OOM)
    history.put_boot(Boot(number=(boot := len(history.boots)), proposal=Proposal(settings=failed, booted=failed)))
    history.add_trial(Trial(number=len(history.trials), settings=failed, failure=failure, boot=boot))
    search = Search(state.problem, history).update(state.search_workload, state.pace)
    assert search.bonus(deepest) and search.weigh([deepest]) and not search.weigh([failed])
