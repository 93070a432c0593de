"""The survey of kernels: slices, their profiles, and what the search makes of them."""

import json
import math

import pytest

from autotune.engine.causes import Cause, Failure
from autotune.engine.gpu_time import Trace, by_family
from autotune.engine.slice_launch import slice_launch
from autotune.execution.worker import SliceOutcome
from autotune.hardware.model_slice import Cache, Layer, slices_of
from autotune.report.kernels import kernel_table, time_table
from autotune.report.result import Result
from autotune.search.history import Boot, History, Proposal, Slice
from autotune.search.models.costs import BootTimes
from autotune.search.models.host_limit import is_host_bound, profiles
from autotune.search.models.kernel_times import KernelTimes
from autotune.search.survey import findings_of, surveys
from benchmarks.simulation.scenarios import DENSE_8B, H100, MOE_35B, RTX_5090, Scenario, pose
from benchmarks.simulation.worker import SimulatedWorker, simulate_study
from benchmarks.simulation.world import World

MIXTURE = Scenario(RTX_5090, 1, MOE_35B, "--max-model-len 16384", (4, 256, 256, 4), ("speculative-config",))
LINEAR, FULL, SLIDING = "linear_attention", "full_attention", "sliding_attention"


def study(worker_class=SimulatedWorker, scenario=MIXTURE, world=None, budget=1500, **options):
    definition, problem = pose(scenario, 0, **options)
    return simulate_study(definition, problem, worker_class(world or World(scenario, 0), 0), budget)


def slice_of(config, built=()):
    return next(slices_of(config, [key for key in config if key == "text_config"], built), None)


def test_the_layers_that_vllm_built_give_a_pattern_that_the_config_only_implies():
    full, sliding = Layer(caches=[Cache(token_bytes=1)]), Layer(caches=[Cache(window_bytes=1)])
    assert slice_of({"num_hidden_layers": 48}, ([sliding] * 5 + [full]) * 8).layers == 6


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            {"layer_types": ([SLIDING] * 5 + [FULL]) * 8},
            {"num_hidden_layers": 6, "layer_types": [SLIDING] * 5 + [FULL]},
        ),
        ({"hybrid_override_pattern": "MEME*E" * 8}, {"num_hidden_layers": 6, "hybrid_override_pattern": "MEME*E"}),
        ({"sliding_window": 4096}, {"num_hidden_layers": 4}),
        ({"first_k_dense_replace": 3}, {"num_hidden_layers": 4, "first_k_dense_replace": 0}),
        ({"attn_layer_indices": list(range(7, 48, 8))}, {"num_hidden_layers": 8, "attn_layer_indices": [7]}),
    ],
)
def test_a_slice_keeps_the_pattern_of_layers(config, expected):
    text = {"num_hidden_layers": 48} | config
    assert slice_of(text).overrides == expected
    assert slice_of({"text_config": text}).overrides == {"text_config": expected}


def test_a_shallow_model_or_one_that_shares_caches_has_no_slice():
    assert slice_of({"n_layer": 6}) is slice_of({"num_hidden_layers": 30, "num_kv_shared_layers": 10}) is None


def test_a_slice_keeps_the_users_overrides_and_drops_what_it_does_not_need():
    flags = """--hf-overrides '{"rope_theta": 5}' --enforce-eager --enable-lora --spec-method ngram"""
    deployment = pose(MIXTURE._replace(flags=flags), 0)[1].deployment
    args = slice_launch(deployment, {"moe-backend": "marlin"}, 12, 512, 10**8).args
    assert args["hf-overrides"] == {"rope_theta": 5, "num_hidden_layers": 4} and args["moe-backend"] == "marlin"
    assert not {"enforce-eager", "enable-lora", "spec-method"} & args.keys()
    assert (args["max-num-seqs"], args["max-cudagraph-capture-size"], args["load-format"]) == (12, 16, "dummy")


def test_small_kernels_count_with_the_next_large_one_and_the_head_with_sampling():
    layer = ["rms_norm_kernel", "nvjet_tst_64x8", "rotary", "flash::FlashAttnFwdSm90", "topkGating vllm::moe::"]
    layer += ["DeviceRadixSort", "cutlass_3x_group_gemm", "triton_red_fused_rms_norm_moe_forward_1", "marlin::Marlin"]
    step = [
        "flash::prepare_varlen_num_blocks",
        *layer,
        *layer,
        "nvjet_tst_64x8",
        "ncclDevKernel_AllGather",
        "_gumbel_sample_kernel",
        "Memcpy DtoH",
    ]
    names = list(dict.fromkeys(step))
    trace = Trace(names=names, order=list(map(names.index, step)), nanoseconds=[10**9] * len(step))
    assert by_family(trace) == {"attention": 4, "linear": 7, "experts": 6, "communication": 1, "sampling": 5}


def test_one_slice_times_a_kernel_of_each_family_and_a_failure_blames_only_what_it_names():
    own = {"attention": 1, "linear": 2, "experts": 4, "sampling": 16}
    refused = Failure(cause=Cause.UNSUPPORTED_BACKEND, suspects=("moe-backend",))
    slices = [
        Slice(changes={}, gpu_seconds=own),
        Slice(changes={"linear-backend": "a", "moe-backend": "b"}, gpu_seconds=own | {"linear": 1, "experts": 6}),
        Slice(changes={"linear-backend": "c", "moe-backend": "d"}, failure=refused),
        Slice(changes={"linear-backend": "e", "moe-backend": "f"}, failure=Failure(cause=Cause.TOOLCHAIN)),
        Slice(changes={"linear-backend": "g"}, failure=Failure(cause=Cause.WARMUP_OOM)),
    ]
    boot = Boot(number=1, proposal=Proposal(settings={}, booted={}), slices=slices)
    found = {next(iter(f.kernel.values())): (f.gpu_time, f.refused) for f in findings_of(boot, MOE_35B.checkpoint)}
    assert found == {"a": (0.88, False), "b": (1.24, False), "d": (None, True), "g": (None, False)}


def test_the_best_kernels_are_booted_first_and_a_refused_one_never():
    world = World(MIXTURE, 0)
    quick = {("linear", "cutlass"), ("moe", "marlin")}
    world._quality = lambda *kernel: (0.6, 0.3) if kernel in quick else (1, 1)
    world._flaw = lambda layer, kernel: Cause.UNSUPPORTED_BACKEND if kernel == "humming" else None
    state = study(world=world)
    searched = [boot.proposal.settings for boot in state.history.boots.values() if boot.searches]
    assert searched[1].items() >= {"linear-backend": "cutlass", "moe-backend": "marlin"}.items()
    assert "humming" not in json.dumps(searched)
    table = {row[0]: row[1:] for row in kernel_table(Result(state))}
    assert "refused" in table["moe-backend=humming"][1] and "tok/s in trial" in table["moe-backend=marlin"][1]
    assert float(table["moe-backend=marlin"][0].rstrip("x")) > 1.1
    assert time_table(Result(state))[0][1] == "baseline"


@pytest.mark.slow
def test_whole_boots_overrule_a_survey_that_misleads():
    class Misleading(SimulatedWorker):
        def survey(self, order):
            outcomes = super().survey(order)
            flattered = ("marlin" in str(boot.launch.args.get("moe-backend")) for boot in order.boots)
            quicker = outcomes[0].gpu_seconds | {"experts": outcomes[0].gpu_seconds["experts"] / 4}
            return [SliceOutcome(gpu_seconds=quicker) if f else o for f, o in zip(flattered, outcomes, strict=True)]

    world = World(MIXTURE, 0)
    world._quality = lambda *kernel: (1.6, 1.6) if kernel == ("moe", "marlin") else (1, 1)
    state = study(Misleading, world=world, budget=2400)
    assert any(trial.settings.get("moe-backend") == "marlin" for trial in state.history.trials)
    assert state.best.settings.get("moe-backend") != "marlin"


def test_a_model_whose_slice_does_not_run_is_searched_as_before():
    class Unsliceable(SimulatedWorker):
        def survey(self, order):
            return [SliceOutcome(failure=Failure(cause=Cause.UNSUPPORTED_BACKEND, evidence="No layer 5."))] * 2

    state = study(Unsliceable)
    assert len(surveys(state.history)) == 1 and sum("No layer 5." in note for note in state.progress.notes) == 1
    assert any(name.endswith("-backend") for trial in state.history.trials for name in trial.settings)


def test_where_the_host_is_the_limit_no_time_goes_to_kernels():
    class Waiting(SimulatedWorker):
        def profile(self, load):
            return {family: seconds / 2 for family, seconds in super().profile(load).items()}

    scenario = Scenario(H100, 1, DENSE_8B, "--max-model-len 8192", (4, 256, 256, 4), MIXTURE.pins, defaults_win=True)
    state = study(Waiting, scenario, budget=900)
    assert not surveys(state.history)
    assert not any("linear-backend" in trial.settings for trial in state.history.trials)


def test_kernels_still_count_where_the_gpu_waits_only_while_it_reads_prompts():
    class Waiting(SimulatedWorker):
        def profile(self, load):
            return {"linear": 0.7 * self.measure(load).seconds}

    scenario = MIXTURE._replace(load=(64, 768, 128, 64))
    state = study(Waiting, scenario, trials=1)
    profile = profiles(state.history)[0]
    assert not is_host_bound(profile) and is_host_bound(profile.but(ungraphed_share=0))


def test_a_survey_shows_how_long_a_build_of_flashinfer_takes():
    state = study(trials=1)
    deployment, history, kernel = state.problem.deployment, History(), {"moe-backend": "flashinfer_b12x"}
    history.put_boot(state.history.boots[0])
    guessed = BootTimes(deployment, history).of(kernel, plain=False).likely
    timed = Slice(changes={"linear-backend": "flashinfer_cudnn"}, gpu_seconds={"linear": 1})
    history.put_boot(Boot(number=1, proposal=Proposal(settings={}, booted={}), slices=[timed], seconds=1800))
    assert guessed < 900 and BootTimes(deployment, history).of(kernel, plain=False).likely > 1500


@pytest.mark.parametrize("options", [{"sampler": "tpe"}, {"boot_each": True}, {"tune": ["moe-backend=marlin,cutlass"]}])
def test_there_is_no_survey_where_it_would_spare_no_boot(options):
    assert not surveys(study(budget=900, **options).history)


def test_a_kernel_that_waits_for_its_build_is_credited_with_what_its_cache_saves():
    times = KernelTimes(["attention-backend", "kv-cache-dtype"])

    def chosen(*values):
        return dict(zip(times.choice_knobs, values, strict=True))

    times.add("attention", chosen("auto", "auto"), 1)
    times.add("attention", chosen("TRITON_ATTN", "fp8"), 0.7)
    timed, untimed = (times.of(chosen(backend, "fp8"), 1, graphed=True) for backend in ("TRITON_ATTN", "FLASHINFER"))
    assert untimed.gain == timed.gain > 0.3 and untimed.doubts > timed.doubts
    assert times.of(chosen("FLASHINFER", "auto"), 1, graphed=True).gain == 0
    times.add("attention", chosen("FLASHINFER", "auto"), 0.8)
    assert times.of(chosen("FLASHINFER", "fp8"), 1, graphed=True).gain == pytest.approx(-math.log(0.7 * 0.8))
