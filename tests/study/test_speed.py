"""What a study does to need few GPU minutes, in simulation."""

import itertools

import pytest

from autotune.engine.dry_run import DryRun
from autotune.search import changes
from autotune.search.limits import with_screening_limits
from autotune.search.models.host_limit import is_host_bound, profiles
from autotune.search.search import Search
from benchmarks.simulated_search import Contest
from benchmarks.simulation.scenarios import MOE_35B, RTX_5090, SCENARIOS, V036, Scenario, pose
from benchmarks.simulation.worker import SimulatedWorker, simulate_study
from benchmarks.simulation.world import World
from tests.engine.test_todays_vllm import INSTALL

OF_HOST = {"stream-interval", "api-server-count", "async-scheduling-depth"}


class SlowInLargeBatches(World):
    def seconds(self, config, capacity, load, limits=None):
        return super().seconds(config, capacity, load, limits) * (1 + ((limits or config).seqs > 64))


class SlowFrontend(World):
    def seconds(self, config, capacity, load, limits=None):
        return 3 * super().seconds(config, capacity, load, limits)


def study(world, name, budget=1500, **options):
    scenario = SCENARIOS[name]
    definition, problem = pose(scenario, 0, install=INSTALL.but(python="python"), **options)
    return simulate_study(definition, problem, SimulatedWorker(world(scenario, 0), 0), budget)


@pytest.mark.parametrize("pins", [(), ("max-num-active-seqs",)])
def test_a_winner_that_only_lowers_batch_limits_is_confirmed_without_compiling(pins):
    scenario = SCENARIOS["tight cache"]
    definition, problem = pose(scenario._replace(pins=pins), 0, INSTALL, tune=["max-num-seqs=64,1024"])
    problem = problem.but(deployment=problem.deployment.but(dry_run=DryRun()))  # As in 0.35, max-num-seqs compiles.
    world = SlowInLargeBatches(scenario, 0)
    world.compile_key = lambda config: repr(config)
    state = simulate_study(definition, problem, SimulatedWorker(world, 0), 1500)
    (first, *_) = state.history.proofs(state.best)
    assert problem.deployment.shape(state.best.settings).admitted == 64 and state.progress.verdict.status == "proved"
    assert (state.best.settings == {"max-num-active-seqs": 64}) == bool(first.facts.compile_cache_hit) == (not pins)
    assert problem.limits(problem.snap(state.best.settings)).seqs == 64


def test_no_batch_is_screened_that_is_far_below_the_leaders():
    state = study(World, "32 GB, NVFP4 MoE", 900)
    trials, limits = state.history.trials, state.problem.limits
    for trial in trials[1:]:
        best = max(trials[: trial.number], key=lambda earlier: earlier.score or 0)
        assert 4 * limits(trial.settings).seqs >= min(limits(best.settings).seqs, best.measurements[0].peak_running)


@pytest.mark.parametrize(("world", "host_bound"), [(SlowFrontend, True), (World, False)])
@pytest.mark.slow
def test_the_hosts_knobs_come_first_where_it_is_the_limit_and_else_not_at_all(world, host_bound):
    state = study(world, "32 GB, NVFP4 MoE")
    assert is_host_bound(profiles(state.history)[0]) == host_bound
    boots = [boot.proposal.settings for boot in state.history.boots.values() if boot.searches]
    assert any(OF_HOST & settings.keys() for settings in (boots[:3] if host_bound else boots)) == host_bound


def on_036(name, seed, budget, **options):
    scenario = SCENARIOS[name]._replace(release=V036)
    return simulate_study(*pose(scenario, seed, **options), SimulatedWorker(World(scenario, seed), seed), budget)


def test_a_lossless_rival_that_only_lowers_batch_limits_compiles_nothing_even_before_its_soak(monkeypatch):
    monkeypatch.setattr(changes, "NEGLIGIBLE_GAIN", 0)  # Its small lead then makes it a finalist.

    def first_boots_of_rivals():
        # Only a narrow range of budgets leaves the rival a boot and no soak.
        for budget in range(800, 600, -20):
            state = on_036("tight cache", 4, budget)
            rivals = (state.history.trials[number] for number in state.progress.finalists[0].rivals)
            yield from (boot for rival in rivals for boot in state.history.proofs(rival)[:1])

    first = next(boot for boot in first_boots_of_rivals() if not boot.stressed)
    assert first.facts.compile_cache_hit and first.proposal.settings == {"max-num-active-seqs": 64}


def test_with_time_to_spare_a_rival_is_soaked_on_its_first_boot_and_a_beaten_baseline_never():
    state = on_036("tight cache", 9, 2400)
    history, (rival,) = state.history, state.progress.finalists[0].rivals
    assert state.progress.verdict.status == "proved" and history.proofs(history.trials[rival])[0].stressed
    assert not any(boot.stressed for boot in history.proofs(history.reference))


def test_a_lossless_trial_that_is_like_the_baseline_costs_a_clear_lossy_leader_no_boot():
    state = on_036("tight cache", 1, 850)
    history, (finalist,) = state.history, state.progress.finalists
    assert history.trials[1].settings["max-num-seqs"] == 64 and not history.proofs(history.trials[1])
    assert finalist.lossy and state.progress.verdict.status == "proved"


@pytest.mark.parametrize("seed", [21, 26, 30])
def test_neither_lower_limits_nor_a_survey_take_the_time_for_a_large_gain(seed):
    state = on_036("hybrid", seed, 420)
    assert all(state.problem.limits(trial.settings).seqs >= 16 for trial in state.history.trials)
    assert state.best.settings and state.progress.verdict.gain.ratio > 2


@pytest.mark.parametrize(("seed", "budget"), [(42, 750), (33, 550), (43, 750)])
def test_a_slight_lossy_lead_does_not_leave_a_launch_that_cannot_boot_without_an_export(seed, budget):
    contest = Contest("cannot boot", seed)
    worker = SimulatedWorker(contest.world, seed)
    if seed % 2:
        worker.warm_caches(contest.arguments({}))
    assert simulate_study(contest.definition, contest.problem, worker, budget).best


class SlowAboveEight(World):
    def seconds(self, config, capacity, load, limits=None):
        return super().seconds(config, capacity, load, limits) * max((limits or config).seqs / 8, 1) ** 1.3


def test_a_long_study_follows_a_slowdown_in_the_batch_down_by_halves():
    scenario = SCENARIOS["defaults are best"]._replace(flags="--max-model-len 8192 --max-num-seqs 16")
    state = simulate_study(*pose(scenario, 0), SimulatedWorker(SlowAboveEight(scenario, 0), 0), 3600)
    assert state.problem.limits(state.best.settings).seqs == 8


@pytest.mark.slow
def test_a_knob_of_the_host_that_changes_little_costs_no_second_profile():
    state = study(SlowFrontend, "32 GB, NVFP4 MoE")
    history, taken = state.history, profiles(state.history)
    profiled = [history.trials[profile.trial] for profile in taken]
    for earlier, later in itertools.pairwise(profiled):
        changed = {
            name
            for name in (*earlier.settings, *later.settings)
            if earlier.settings.get(name) != later.settings.get(name)
        }
        assert changed - OF_HOST or later.score > 1.05 * earlier.score
    assert any(OF_HOST & trial.settings.keys() for trial in history.trials)


def test_screening_takes_no_cache_from_conversations_that_nearly_fill_it():
    scenario = Scenario(RTX_5090, 1, MOE_35B, "--max-model-len 90112 --gpu-memory-utilization 0.95", (), release=V036)
    definition, problem = pose(scenario, 1, workload="coding")
    state = simulate_study(definition, problem, SimulatedWorker(World(scenario, 1), 1), 3600, trials=1)
    search = Search(state.problem, state.history).update(state.search_workload, state.pace)
    settings = {"kv-cache-dtype": "fp8", "max-num-seqs": 16}
    assert search.posterior.features(settings).cache_bound and with_screening_limits(search, settings) == settings


def test_a_baseline_that_missed_a_limit_by_chance_is_soaked_and_so_cleared():
    state = on_036("tight cache", 2, 850, slo=["e2e_p50<=6450ms"])
    reference = state.history.reference
    assert reference.measurements[0].e2e_ms.p50 > 6450 and not reference.miss
    assert state.progress.verdict.reason != "limit"
