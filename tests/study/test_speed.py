"""What a study does to need few GPU minutes, in simulation."""

import pytest

from autotune.engine.dry_run import DryRun
from autotune.search.models.host_limit import is_host_bound, profiles
from benchmarks.simulation.scenarios import SCENARIOS, pose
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
