"""The search and its confirmation, over the simulated worker."""

import itertools

import pytest

from autotune.engine.causes import OUT_OF_MEMORY, Failure
from autotune.engine.knobs import UNCOMPILED
from autotune.engine.log import read_log
from autotune.engine.spelling import launch_with
from autotune.errors import StudyError
from autotune.execution.worker import TrialFailedError
from autotune.report.result import Result
from autotune.report.verdict_text import headline
from autotune.search.acquisition import best_candidates
from autotune.search.history import Boot, History, Proposal
from autotune.search.models.costs import BootTimes
from autotune.search.models.memory import MemoryModel
from autotune.search.search import Search
from benchmarks.simulation.scenarios import H100, SCENARIOS, V036, pose
from benchmarks.simulation.worker import SimulatedWorker, simulate_study
from benchmarks.simulation.world import ContraryWorld, World
from tests.flat_world import claims_gain
from tests.rig import DATA

CAPTURED = DATA / "captured"


def study(name, budget=3600, flags="", **options):
    scenario = SCENARIOS[name]._replace(flags=f"{SCENARIOS[name].flags} {flags}")
    world = World(scenario, 0)
    return simulate_study(*pose(scenario, 0, **options), SimulatedWorker(world, 0), budget), world


def test_a_tight_cache_is_widened_within_the_budget():
    state, world = study("tight cache", budget=1500)
    speeds = [world.true_speed(launch_with(state.problem.deployment, s).args) for s in (state.best.settings, {})]
    assert speeds[0] > 1.1 * speeds[1] and state.progress.spent <= 1650
    assert state.best.settings["kv-cache-dtype"] == "fp8" and state.best.context == 8192


@pytest.mark.slow
def test_graphs_that_lost_beside_a_harmful_change_are_tried_again_without_it():
    scenario, seed = SCENARIOS["two 16 GB, TP 2"], 106  # Here a large step, a large batch and an fp8 cache all cost.
    state = simulate_study(*pose(scenario, seed), SimulatedWorker(ContraryWorld(scenario, seed), seed), 4 * 3600)
    assert state.best.settings["enforce-eager"] is False and "kv-cache-dtype" not in state.best.settings


def test_screened_limits_keep_the_graphs_that_they_ran_under():
    state, _ = study("tight cache")
    shape = state.problem.deployment.shape
    for trial in state.history.trials:
        booted = shape(state.history.boots[trial.boot].proposal.booted)
        assert shape(trial.settings).decode_graphs == min(booted.decode_graphs, shape(trial.settings).tokens)


def test_lossless_and_pins_are_honoured():
    state, _ = study("tight cache", lossless=True)
    assert not any({"kv-cache-dtype", "kv-cache-memory-bytes"} & set(trial.settings) for trial in state.history.trials)


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("cannot boot", "", "kv_cache_too_small"),
        ("hybrid", "--max-num-batched-tokens 384", "invalid_config"),
        ("hybrid", "--attention-backend FLASH_ATTN --kv-cache-dtype fp8", "unsupported_backend"),
        ("hybrid", "--gpu-memory-utilization 0.99", "graph_capture_oom"),
        ("two 16 GB, TP 2", "-tp 1", "weights_oom"),
    ],
)
@pytest.mark.slow
def test_a_baseline_that_fails_is_repaired_within_two_boots(name, flags, cause):
    state, _ = study(name, budget=1500, flags=flags)
    assert state.history.trials[0].failure.cause in (cause, "kv_cache_too_small")
    assert state.history.reference.number <= 2 and state.best.number in state.history.confirmed()


@pytest.mark.parametrize("seed", [8, 100])
@pytest.mark.slow
def test_the_search_keeps_the_lower_share_that_repaired_the_launch(seed):
    scenario = SCENARIOS["two 16 GB, TP 2"]
    state = simulate_study(*pose(scenario, seed), SimulatedWorker(World(scenario, seed), seed), 1500)
    ran_out = [trial.number for trial in state.history.trials if trial.failure and trial.failure.cause in OUT_OF_MEMORY]
    assert ran_out == [0] and len(state.history.trials) > 3


def test_a_kernel_that_failed_is_not_booted_again():
    def refuse_marlin(order, _):
        if order.launch.args.get("linear-backend") == "marlin":
            raise TrialFailedError(Failure(cause="unsupported_backend", suspects=["linear-backend"]))
        return order

    space = {"linear-backend": ["auto", "marlin", "humming"], "kv-cache-dtype": ["auto", "fp8"]}
    state = troubled_study(refuse_marlin, budget=20_000, tune=space, boot_each=True)
    tried = [trial.settings.get("linear-backend") for trial in state.history.trials]
    assert tried.count("marlin") == 1 and tried.count("humming") >= 1


@pytest.mark.slow
def test_a_long_list_of_values_does_not_starve_a_short_one():
    scenario = SCENARIOS["defaults are best"]._replace(cards=4)
    space = {"env.VARIANT": [f"v{number}" for number in range(100)], "tensor-parallel-size": [1, 2, 4]}
    posed = pose(scenario, 0, tune=space, per_gpu=True)
    state = simulate_study(*posed, SimulatedWorker(World(scenario, 0), 0), budget=50_000, trials=16)
    assert {trial.settings.get("tensor-parallel-size", 1) for trial in state.history.trials} == {1, 2, 4}


@pytest.mark.slow
def test_noise_is_not_a_gain_and_a_gain_is_found():
    assert sum(claims_gain(seed, 1) for seed in range(12)) <= 1
    assert sum(claims_gain(seed, 1.15) for seed in range(12)) >= 10


LEAN = {"kv-cache-dtype": "fp8", "max-num-seqs": 1}
# A 30B NVFP4 mixture on an H100, as in the captured logs.
LONG_CONTEXT = SCENARIOS["32 GB, NVFP4 MoE"]._replace(card=H100, flags="--gpu-memory-utilization 0.276")


@pytest.mark.parametrize(
    ("base", "first", "settings", "other"),
    [
        ({"enforce-eager": True}, "eager_default", LEAN | {"max-num-batched-tokens": 512}, "eager_lean_fp8"),
        ({}, "compiled_default", LEAN | {"max-num-batched-tokens": 1024}, "compiled_lean_fp8"),
        ({}, "compiled_default", LEAN | UNCOMPILED | {"max-num-batched-tokens": 512}, "uncompiled_lean_fp8"),
    ],
)
def test_capacity_is_predicted_from_one_real_boot(base, first, settings, other):
    deployment = pose(LONG_CONTEXT, 0)[1].deployment
    seen, real = (read_log((CAPTURED / f"v026_ctx_{name}.log").read_text()).facts for name in (first, other))
    memory = MemoryModel(deployment, [Boot(number=0, proposal=Proposal(settings=base, booted=base), facts=seen)])
    assert memory.capacity(deployment.shape(base | settings)) == pytest.approx(real.capacity, rel=0.05)


ON_FP8 = LONG_CONTEXT._replace(
    flags="--gpu-memory-utilization 0.33 --kv-cache-dtype fp8", pins=("gpu-memory-utilization", "kv-cache-dtype")
)


@pytest.mark.parametrize(("share", "cache"), [(0.31, "turboquant_4bit_nc"), (0.37, "fp8"), (0.6, "auto")])
@pytest.mark.slow
def test_the_cache_is_no_coarser_than_the_context_needs(share, cache):
    scenario = LONG_CONTEXT._replace(flags=f"--gpu-memory-utilization {share}", pins=("gpu-memory-utilization",))
    posed = pose(scenario, 0, objective="context", concurrency=1)
    state = simulate_study(*posed, SimulatedWorker(World(scenario, 0), 0), budget=2400)
    tried = [trial.settings.get("kv-cache-dtype", "auto") for trial in state.history.trials]
    assert state.problem.deployment.shape(state.best.settings).kv_dtype == cache
    assert next((dtype for dtype in tried if dtype != "auto"), "fp8") == "fp8"


def test_the_longest_context_forgoes_the_memory_that_compiling_takes():
    scenario = ON_FP8
    posed = pose(scenario, 0, objective="context", concurrency=1)
    state = simulate_study(*posed, SimulatedWorker(World(scenario, 0), 0), budget=1500)
    shape = state.problem.deployment.shape(state.best.settings)
    assert shape.decode_graphs and not shape.compiled and state.best.number <= 3


def test_where_compiling_takes_no_memory_the_first_long_context_is_compiled():
    scenario = ON_FP8._replace(release=V036)
    posed = pose(scenario, 0, objective="context", concurrency=1)
    state = simulate_study(*posed, SimulatedWorker(World(scenario, 0), 0), budget=1500)
    first = next(trial for trial in state.history.trials if (trial.context or 0) > 0.95 * state.best.context)
    assert state.problem.deployment.shape(first.settings).compiled and first is not state.history.reference


def test_a_model_that_compiles_in_its_first_run_still_pays_for_that_from_its_cache():
    deployment, lean = pose(ON_FP8._replace(release=V036), 0)[1].deployment, {"max-num-batched-tokens": 512}
    log = (CAPTURED / "v026_ctx_compiled_default.log").read_text()

    def capacity(log):
        boot = Boot(number=0, proposal=Proposal(settings={}, booted={}), facts=read_log(log).facts)
        assert boot.facts.compile_seconds
        return MemoryModel(deployment, [boot]).capacity(deployment.shape(lean | {"max-num-seqs": 4}))

    together = log.replace("torch.compile took", "torch.compile and initial profiling/warmup run together took")
    assert capacity(together) < 0.95 * capacity(log)


def test_a_context_that_only_rounding_promises_is_worth_no_boot():
    class WholeBlocks(SimulatedWorker):
        def boot(self, order):
            booted = super().boot(order)
            fitted = int(booted.facts.max_model_len * 0.97) if order.launch.args["max-model-len"] == "auto" else None
            return booted.but(facts=booted.facts.but(max_model_len=fitted)) if fitted else booted

    scenario = ON_FP8
    posed = pose(scenario, 0, objective="context", concurrency=1)
    exact, rounded = (
        simulate_study(*posed, worker(World(scenario, 0), 0), budget=7200) for worker in (SimulatedWorker, WholeBlocks)
    )
    assert len(rounded.history.boots) <= len(exact.history.boots)


def test_the_kernels_of_a_first_run_are_priced_only_for_boots_that_build_them_again():
    problem, history = pose(SCENARIOS["tight cache"], 0)[1], History()
    cold = read_log((CAPTURED / "v026_hybrid_mtp.log").read_text()).facts
    assert cold.first_run_seconds == 88.31

    def after_a_boot(settings):
        proposal = Proposal(settings=settings, booted=settings, import_ahead=True)
        history.put_boot(Boot(number=len(history.boots), proposal=proposal, facts=cold, served=True, boot_seconds=180))
        return BootTimes(problem.deployment, history).of

    seconds, new = after_a_boot({}), {"kv-cache-dtype": "fp8"}
    assert seconds({}, plain=True).likely < 60 and seconds(new, plain=False).likely < 70
    assert seconds(new, plain=True).likely < 100
    # Here a forked boot has built them again after all.
    assert after_a_boot({"linear-backend": "marlin"})(new, plain=False).likely > 130


@pytest.mark.parametrize(("log", "built"), [("v026_ctx_eager_default", 84), ("v026_ctx_eager_lean_fp8", 6)])
def test_an_eager_first_boot_that_built_kernels_does_not_make_later_ones_dear(log, built):
    problem, history, eager = pose(SCENARIOS["tight cache"], 0)[1], History(), {"enforce-eager": True}
    facts, proposal = read_log((CAPTURED / f"{log}.log").read_text()).facts, Proposal(settings=eager, booted=eager)
    history.put_boot(Boot(number=0, proposal=proposal, facts=facts, served=True, boot_seconds=45 + built))
    assert facts.warm_up_seconds == pytest.approx(built, abs=1)
    assert 35 < BootTimes(problem.deployment, history).of(eager, plain=True).likely < 50


def test_behind_a_wrapper_a_new_compilation_pays_for_gated_delta_net_though_the_baseline_was_cached():
    dense, history = pose(SCENARIOS["tight cache"], 0)[1].deployment, History()
    warm = read_log((CAPTURED / "v026_default_warm_plain.log").read_text()).facts
    history.put_boot(
        Boot(number=0, proposal=Proposal(settings={}, booted={}), facts=warm, served=True, boot_seconds=94)
    )

    def extra(settings, python):
        own = dense.but(install=dense.install.but(python=python))
        hybrid = own.but(checkpoint=own.checkpoint.but(gated_delta_net=True))
        return BootTimes(hybrid, history).of(settings, True).low - BootTimes(own, history).of(settings, True).low

    new = {"max-num-batched-tokens": 2048}
    assert extra(new, python="") > 60 and extra(new, python="python") == extra({}, python="") == 0


def test_a_context_that_the_full_layers_of_a_sliding_model_cannot_hold_is_not_booted():
    deployment = pose(LONG_CONTEXT, 0)[1].deployment
    cache = deployment.checkpoint.cache.but(token_bytes=2**16, window_bytes=5 * 2**16, window=1024)
    guessed = deployment.checkpoint.but(attention="sliding", cache=cache, weight_bytes=0)

    def bound(checkpoint):
        return MemoryModel(deployment.but(checkpoint=checkpoint), []).upper_bound(deployment.shape({}))

    assert bound(guessed) > 10**9 and 30_000 < bound(guessed.but(built_bytes=20 * 2**30)) < 131_072


def test_a_model_of_transformers_is_traced_again_at_every_boot_though_its_log_shows_no_cache_hit():
    """The figures are those of SmolLM2 on an H200 with vLLM 0.36."""
    problem, history = pose(SCENARIOS["tight cache"], 0)[1], History()
    for number, (settings, seconds) in enumerate([({}, 34.6), ({"kv-cache-dtype": "fp8"}, 37.1), ({}, 18.7)]):
        facts = {"compile_seconds": seconds, "compiled_in_first_run": True}
        proposal = Proposal(settings=settings, booted=settings)
        history.put_boot(Boot(number=number, proposal=proposal, facts=facts, served=True, boot_seconds=50 + seconds))
    seconds = BootTimes(problem.deployment, history).of
    assert seconds({}, plain=True).likely == pytest.approx(69, rel=0.1)
    assert seconds({"linear-backend": "marlin"}, plain=True).likely == pytest.approx(87, rel=0.1)


def test_a_cached_compilation_tells_what_a_new_one_costs():
    problem, history = pose(SCENARIOS["tight cache"], 0)[1], History()
    warm = read_log((CAPTURED / "v026_default_warm_plain.log").read_text()).facts
    history.put_boot(
        Boot(number=0, proposal=Proposal(settings={}, booted={}), facts=warm, served=True, boot_seconds=94)
    )
    same, other = (BootTimes(problem.deployment, history).of(s, plain=True) for s in ({}, {"kv-cache-dtype": "fp8"}))
    assert same.low < same.likely < 94 < same.high * 1.05
    assert 3 * warm.compile_seconds < other.likely - same.likely < 5 * warm.compile_seconds


class PlainBootsDiffer(SimulatedWorker):
    """`trouble` may raise or change the order of each plain boot, given how many came before."""

    def __init__(self, world, trouble):
        super().__init__(world, 0)
        self._trouble, self._plain = trouble, itertools.count()

    def boot(self, order):
        return super().boot(order if order.import_ahead else self._trouble(order, next(self._plain)))

    def measure(self, load):
        free = self.world.card.gib * (1 - self._config.share) - 0.5
        return super().measure(load).but(free_bytes=int(free * 2**30))


def troubled_study(trouble=lambda order, _: order, flags="--gpu-memory-utilization 0.93", budget=3600, **options):
    scenario = SCENARIOS["cannot boot"]._replace(flags=f"--max-model-len 4096 {flags}")
    return simulate_study(*pose(scenario, 0, **options), PlainBootsDiffer(World(scenario, 0), trouble), budget)


def time_out(order, _):
    raise TrialFailedError(Failure(cause="timeout"))


def test_where_no_plain_boot_serves_the_study_stops_after_a_few():
    plain = []
    with pytest.raises(StudyError, match="no setting is to blame"):
        troubled_study(lambda order, _: time_out(plain.append(order), 0), objective="context", concurrency=1)
    assert len(plain) <= 5


def test_a_fitted_context_is_shortened_if_the_plain_boot_has_less_room():
    def less_room(order, _):
        args = order.launch.args | {"gpu-memory-utilization": order.launch.args["gpu-memory-utilization"] - 0.02}
        return order.but(launch=order.launch.but(args=args))

    state = troubled_study(less_room, objective="context", concurrency=1)
    proof = state.history.proofs(state.best)[0]
    assert 50_000 < state.best.score == state.best.settings["max-model-len"] <= proof.facts.capacity


def test_one_failed_boot_of_a_proved_baseline_hands_no_one_the_win():
    baselines = itertools.count()
    own = {"max-model-len": 4096, "gpu-memory-utilization": 0.93}
    state = troubled_study(
        lambda order, _: time_out(order, 0) if order.launch.args == own and next(baselines) > 1 else order,
        boot_each=True,
    )
    assert next(baselines) > 2 and state.history.reference.number == 0
    assert state.best.number == 0 or state.progress.verdict.gain.ratio > 1


def test_a_large_headroom_is_left_free():
    state = troubled_study(headroom="4GiB")
    assert state.best.settings["gpu-memory-utilization"] <= 0.8 and state.best.number in state.history.confirmed()


def test_a_longer_context_is_not_bought_with_speed():
    state = troubled_study(min_context="24K", concurrency=1, requests=1, budget=1000)
    assert state.best.context == 24576 and state.best.score > 0.9 * state.history.reference.score


def test_a_kernel_that_runs_out_of_memory_does_not_condemn_sizes_that_served():
    def starve_marlin(order, _):
        if order.launch.args.get("linear-backend") == "marlin":
            raise TrialFailedError(Failure(cause="warmup_oom"))
        return order

    state = troubled_study(starve_marlin, tune={"linear-backend": ["marlin", "humming", "torch"]}, boot_each=True)
    assert len(state.history.trials) == 4


@pytest.mark.parametrize("objective", ["throughput", "context"])
def test_no_candidate_changes_a_pinned_knob_whatever_other_knobs_need(objective):
    scenario = SCENARIOS["left on eager"]._replace(cards=2)
    posed = pose(scenario, 0, objective=objective)
    state = simulate_study(*posed, SimulatedWorker(World(scenario, 0), 0), 3600, trials=1)
    conditions = {name for knob in state.problem.space.knobs.values() for name in knob.when}
    assert {"enforce-eager", "tensor-parallel-size"} <= conditions
    for pin in sorted(conditions | {"max-num-seqs", "max-num-batched-tokens", "max-cudagraph-capture-size"}):
        problem = pose(scenario._replace(pins=(pin,)), 0, objective=objective)[1]
        candidates = best_candidates(Search(problem, state.history).update(state.search_workload, state.pace))
        assert candidates and not any(pin in candidate.settings for candidate in candidates), pin


def test_a_pin_that_forbids_the_repair_is_named():
    pins = "gpu-memory-utilization", "max-model-len", "kv-cache-dtype"
    scenario = SCENARIOS["cannot boot"]._replace(pins=pins, flags="--max-model-len 65536 --gpu-memory-utilization 0.7")
    state = simulate_study(*pose(scenario, 0), SimulatedWorker(World(scenario, 0), 0), 3600)
    said = headline(Result(state))
    assert state.best is None and "gpu-memory-utilization or" in said and "--pin forbids" in said


def test_the_bound_on_a_context_allows_for_all_that_shrinks_the_weights_and_yields_to_a_boot():
    scenario = SCENARIOS["hybrid"]._replace(cards=4)
    too_large = scenario.model.checkpoint.but(weight_bytes=40 * 2**30, built_bytes=40 * 2**30)

    def bound(flags="", boots=(), **checkpoint):
        deployment = pose(scenario._replace(flags=f"{scenario.flags} {flags}"), 0)[1].deployment
        deployment = deployment.but(checkpoint=too_large.but(**checkpoint))
        return MemoryModel(deployment, boots).upper_bound(deployment.shape({}))

    facts = {"kv_cache_tokens": 100_000, "kv_available_gib": 2}
    served = Boot(number=0, proposal=Proposal(settings={}, booted={}), facts=facts, served=True)
    assert bound() == 0
    assert min(bound("--data-parallel-size 4"), bound("--offload-group-size 2"), bound(built_bytes=2**34)) > 32_768
    assert bound(boots=[served]) > 100_000
