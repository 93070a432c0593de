"""The search's decisions, replayed on studies that were recorded on an H200 or an H100 with vLLM 0.36."""

import dataclasses
import gzip
import json
import math

import pytest

from autotune.engine.causes import Cause, Failure
from autotune.execution.pool import Availability
from autotune.search.acquisition import best_candidates
from autotune.search.headroom import most_left_free
from autotune.search.history import Boot, History, Proposal, Trial
from autotune.search.models.costs import Pace
from autotune.search.problem import Problem
from autotune.search.samplers.guided import GuidedSampler
from autotune.search.search import Search
from autotune.study.decisions.budget import LARGE_GAIN, Budget, may_boot, reserve, time_needed
from autotune.study.decisions.finalists import closing_settings
from autotune.study.decisions.lower_share import for_first_soak, headroom_retry
from autotune.study.decisions.next_boot import Sample, Stop, next_search_boot
from autotune.study.decisions.next_survey import next_survey
from autotune.study.decisions.shortcuts import plainer_retry
from autotune.study.decisions.situation import Situation
from autotune.study.setup.definition import Allowance
from autotune.study.state import Calibration, Progress
from tests.rig import DATA


def replayed(name, last_boot=math.inf):
    """The search as it stood after this boot."""
    study, history = json.loads(gzip.decompress((DATA / f"studies/{name}.json.gz").read_bytes())), History()
    for trial in study["trials"]:
        if trial.get("boot", 0) <= last_boot:
            history.add_trial(Trial(**trial))
    for boot in study["boots"]:
        if boot["number"] <= last_boot:
            history.put_boot(Boot(**boot))
    return Search(Problem(**study["problem"]), history).update(Calibration(**study["calibration"]).workload, Pace())


def test_the_baseline_predicts_what_lean_launches_leave_to_an_extensible_cache():
    search, later = replayed("sliding-context", 0), list(replayed("sliding-context").history.boots.values())[2:]
    for boot in later:
        predicted = search.memory.capacity(search.problem.deployment.shape(boot.proposal.booted))
        assert predicted == pytest.approx(boot.facts.capacity, rel=0.06)


def test_the_first_step_goes_for_the_whole_context_compiled_and_with_the_quicker_kernel():
    search = replayed("sliding-context", 1)
    first = best_candidates(search)[0]
    shape = search.problem.deployment.shape(first.settings)
    assert first.context == 131_072 and shape.compiled and shape.seqs >= 8
    assert first.settings["linear-backend"] == "humming" and "attention-backend" not in first.settings


def test_an_import_that_was_over_before_the_first_boot_is_not_taken_for_a_part_of_it():
    search, uncompiled = replayed("sliding-context", 1), replayed("sliding-context").history.boots[2]
    assert search.costs.boots.of(uncompiled.proposal.booted, plain=False).likely > 0.7 * uncompiled.boot_seconds


def test_a_smaller_cache_type_is_tried_first_and_no_sequence_is_given_up_for_a_quicker_boot():
    search = replayed("hybrid-coding", 2)
    first = best_candidates(search)[0]
    shape = search.problem.deployment.shape(first.settings)
    assert shape.kv_dtype == "fp8" and shape.decode_batch >= shape.seqs == 128


def test_admitting_fewer_agents_is_not_expected_to_keep_their_conversations_cached():
    search = replayed("hybrid-coding", 1)
    own, fewer = (search.posterior.features({"max-num-seqs": seqs}).guesses[-1] for seqs in (128, 1))
    assert own == fewer < -0.3


def test_an_fp8_cache_has_no_more_blocks_for_recurrent_states():
    search = replayed("hybrid-coding", 3)
    failed = replayed("hybrid-coding").history.boots[4].proposal.settings
    shape = search.problem.deployment.shape(failed)
    assert "would fail" in search.rules.why_not(failed, shape) and search.rules.allow(failed, shape._replace(seqs=128))
    assert search.rules.allow(failed, shape._replace(tensor_parallel=2, model_shards=2))


def test_the_blocks_for_recurrent_states_are_known_before_vllm_refuses_the_sequences():
    search, failed = replayed("hybrid-coding", 3), replayed("hybrid-coding").history.boots[4]
    shape = search.problem.deployment.shape(failed.proposal.settings)
    assert int(search.memory.blocks(shape)) == failed.facts.max_num_seqs_limit
    chances = [search.rules.chance({}, shape._replace(seqs=seqs)) for seqs in (128, 256)]
    assert chances[1] < chances[0] / 3


def test_prefix_caching_that_is_on_by_default_is_no_change():
    search = replayed("hybrid-coding", 3)
    deployment = search.problem.deployment
    told = search.problem.but(deployment=deployment.but(dry_run=deployment.dry_run.but(caches_prefixes=True)))
    features = Search(told, search.history).update(search.workload, Pace()).posterior.features
    default, on, off = (features({"enable-prefix-caching": value}).key for value in (None, True, False))
    assert default == on != off


def test_a_twofold_gain_keeps_the_time_for_its_proof_from_a_smaller_hope():
    search = replayed("hybrid-coding", 6)
    hope, held = best_candidates(search)[0], reserve(search, Budget(731, 243))
    left = max(time_needed(search, hope).likely, hope.cost.likely + held.safe.high) + held.baseline / 2
    assert held.baseline > 60
    small, great = (dataclasses.replace(hope, gain=gain) for gain in (2 * LARGE_GAIN, 1))
    assert may_boot(search, Budget(731, left), held, great) and not may_boot(search, Budget(731, left), held, small)


def test_a_launch_that_leaves_no_cache_promises_nothing():
    search = replayed("sliding-context", 1)
    point = search.posterior.features({"max-num-batched-tokens": 16384, "max-cudagraph-capture-size": 2048})
    assert search.memory.capacity(point.shape) == 0 and search.posterior.gains([point]).expected[0] < 1e-6


@pytest.mark.parametrize("hitch_ms", [0, 3000])
def test_a_long_prompt_in_small_steps_is_priced_by_their_number(hitch_ms):
    search = replayed("sliding-context", 1)
    baseline = search.history.boots[0]
    short = baseline.by_depth[256]
    short = short.but(ttft_ms=short.ttft_ms.but(p50=short.ttft_ms.p50 + hitch_ms))
    search.history.put_boot(baseline.but(by_depth=baseline.by_depth | {256: short}))
    costs, small = search.update(search.workload, Pace()).costs, {"max-num-batched-tokens": 256, "max-num-seqs": 16}
    # Such a prompt took 21 s for half that length, without compiling.
    assert 12 < costs.trial(small, 131_072).likely - costs.trial(small).likely < 44


def test_an_attention_kernel_is_not_booted_for_its_speed_on_the_short_request():
    search = replayed("sliding-context", 4)
    deployment, leader = search.problem.deployment, search.posterior.ranked[0]
    reached = deployment.but(checkpoint=deployment.checkpoint.but(max_length=leader.context))
    search = Search(search.problem.but(deployment=reached), search.history).update(search.workload, Pace())
    (triton,) = search.weigh([search.one_change(leader.settings, "attention-backend", "TRITON_ATTN")])
    assert triton.gain < 1e-3


def test_a_boot_of_the_baseline_from_before_the_leader_does_not_count_towards_its_proof():
    search = replayed("hybrid-coding", 6)
    history, reference = search.history, search.history.reference
    proposal = Proposal(settings=reference.settings, booted=reference.settings)
    history.put_boot(Boot(number=2, proposal=proposal, confirms=reference.number, measurements=reference.measurements))
    assert reserve(search.update(search.workload, Pace()), Budget(731, 400)).baseline > 0


def test_a_value_that_failed_beside_a_refused_batch_has_not_had_its_look():
    search = replayed("hybrid-coding", 4)
    posterior, failed = search.posterior, search.history.trials[-1]
    point = posterior.features_of(failed)
    index = posterior.differences(point, posterior.features_of(posterior.ranked[0]))["kv-offloading-size"]
    assert failed.failure and not posterior.had_look(point, index)


def test_a_boot_waits_for_hummings_build_until_a_slice_has_run_it():
    def extra_seconds(last_boot):
        boots = replayed("sliding-context", last_boot).costs.boots
        humming, triton = (boots.of({"linear-backend": name}, plain=True).likely for name in ("humming", "triton"))
        return humming - triton

    assert 16 < extra_seconds(0) < 93 and extra_seconds(1) == 0


def test_a_first_boot_with_other_kernels_for_gated_delta_net_is_priced_with_their_build():
    search, real = replayed("big-hybrid-h100", 2), replayed("big-hybrid-h100").history.boots[3]
    expected = search.costs.boots.of(real.proposal.booted, plain=False)
    assert expected.likely == pytest.approx(real.boot_seconds, rel=0.3)
    assert "gdn-prefill-backend" not in best_candidates(search)[0].settings


@pytest.mark.parametrize("path", sorted(DATA.glob("studies/*.json.gz")), ids=lambda path: path.name)
def test_the_first_plain_boot_is_priced_within_a_third_however_cold_the_baseline_was(path):
    name = path.name.removesuffix(".json.gz")
    real = next(b for b in replayed(name).history.boots.values() if b.served and not b.proposal.import_ahead)
    expected = replayed(name, real.number - 1).costs.boots.of(real.proposal.booted, plain=True)
    assert expected.likely == pytest.approx(real.boot_seconds, rel=1 / 3) and expected.high > real.boot_seconds


@pytest.mark.parametrize(("name", "number"), [("sliding-context", 4), ("sliding-context-slow-host", 1)])
def test_a_first_boot_with_an_fp8_cache_on_hopper_is_priced_with_flash_attentions_build(name, number):
    real = replayed(name).history.boots[number]
    expected = replayed(name, number - 1).costs.boots.of(real.proposal.booted, plain=False)
    assert expected.likely == pytest.approx(real.boot_seconds, rel=0.4)


@pytest.mark.parametrize(("name", "last_boot"), [("hybrid-coding", 1), ("tight-cache", 0)])
def test_that_build_does_not_turn_the_search_to_a_slower_kernel_for_the_cache(name, last_boot):
    first = best_candidates(replayed(name, last_boot))[0].settings
    assert first["kv-cache-dtype"] == "fp8" and "attention-backend" not in first


def test_the_launchs_own_kernels_are_not_built_again_for_its_repair():
    real = replayed("hybrid-coding").history.boots[1]
    assert replayed("hybrid-coding", 0).costs.boots.of(real.proposal.booted, plain=False).likely < 2 * real.boot_seconds


def test_a_survey_is_priced_near_what_it_took_and_still_fits_the_short_study():
    search, real = replayed("sliding-context", 0), replayed("sliding-context").history.boots[1]
    now = Situation(search, Budget(450, 450 - real.started), Progress(allowance=Allowance()), Calibration(), (), 0)
    survey = next_survey(now, Availability(1, 1, 1, parallel=False), best_candidates(search)[0])
    assert {"linear-backend": "humming"} in survey.slices
    assert search.costs.boots.of_slice(plain=False) == pytest.approx(real.seconds, rel=0.2)


@pytest.mark.parametrize(("name", "last_boot"), [("sliding-context", 1), ("sliding-context-slow-host", 0)])
def test_the_last_candidate_of_a_short_context_study_is_compiled_and_skips_the_search_boot(name, last_boot):
    search, spent = replayed(name, last_boot), replayed(name).history.boots[last_boot + 1].started
    now = Situation(search, Budget(450, 450 - spent), Progress(allowance=Allowance()), Calibration(), (), 0)
    assert next_search_boot(now, GuidedSampler(search), Availability(1, 1, 1, parallel=False)) == Stop("budget")
    shape = search.problem.deployment.shape(closing_settings(now))
    assert shape.length == 131_072 and shape.compiled


def test_a_share_that_is_lowered_for_headroom_takes_memory_from_an_extensible_cache():
    search = replayed("host-bound", 3)
    boot = search.history.boots[3]
    taken = boot.facts.weights_gib + boot.facts.activation_gib + boot.facts.graph_gib + boot.facts.kv_available_gib
    assert headroom_retry(search, boot).settings["gpu-memory-utilization"] * boot.facts.gpu_total_gib < taken - 0.2


def test_the_memory_that_a_finalist_leaves_under_its_soak_is_known_from_its_trial():
    search, plain = replayed("host-bound", 2), replayed("host-bound").history.boots[3]
    expected = most_left_free(search.problem, search.history, search.history.trials[5], plain.proposal.settings)
    assert expected == pytest.approx(plain.soak.free_bytes, rel=0.02)


@pytest.mark.parametrize(("name", "missed"), [("big-hybrid", 1), ("host-bound", 3)])
@pytest.mark.parametrize("has_trial", [True, False])
def test_a_large_cache_gives_up_a_little_so_that_no_second_boot_is_needed_for_headroom(name, missed, has_trial):
    search, boot = replayed(name, missed - 1), replayed(name).history.boots[missed]
    settings = for_first_soak(search, boot.proposal.settings, has_trial and search.history.trials[boot.confirms])
    assert 0.97 <= settings["gpu-memory-utilization"] <= headroom_retry(search, boot).settings["gpu-memory-utilization"]
    assert for_first_soak(search, settings) == settings and for_first_soak(search, {}) == {}


def test_a_small_cache_gives_up_nothing_for_a_mere_doubt_about_headroom():
    search = replayed("big-hybrid", 0)
    first = search.history.boots[0]
    small = {"kv_available_gib": 10.2, "kv_cache_tokens": first.facts.kv_cache_tokens // 10}
    search.history.put_boot(first.but(facts=first.facts.but(**small, weights_gib=124.4, max_concurrency=None)))
    settings = {"max-num-seqs": 32}
    assert for_first_soak(search.update(search.workload, Pace()), settings) == settings


def test_a_lean_launch_is_not_expected_to_take_as_much_in_its_soak_as_the_baseline():
    search = replayed("sliding-context", 3)
    trial, booted = search.history.trials[3], search.history.boots[3].proposal.booted
    assert most_left_free(search.problem, search.history, trial, booted) == trial.measurements[0].free_bytes
    assert most_left_free(search.problem, search.history, trial, booted | {"max-num-seqs": 1}) is None


def test_the_kernels_that_a_cold_first_boot_built_are_not_charged_to_later_boots():
    search, (first, *later) = replayed("big-hybrid", 0), replayed("big-hybrid").history.boots.values()
    for boot in later:
        expected = search.costs.boots.of(boot.proposal.booted, plain=not boot.proposal.import_ahead)
        assert expected.low < boot.boot_seconds < expected.high < first.boot_seconds
    now = Situation(search, Budget(810, 810 - later[0].started), Progress(allowance=Allowance()), Calibration(), (), 0)
    assert isinstance(next_search_boot(now, GuidedSampler(search), Availability(1, 1, 1, parallel=False)), Sample)


def test_a_model_that_is_traced_at_every_boot_saves_only_a_part_of_its_compilation():
    boots, again = replayed("host-bound", 0).costs.boots, replayed("host-bound").history.boots[1]
    assert boots.of(again.proposal.booted, plain=False).likely > again.facts.compile_seconds


def test_memory_that_another_process_held_during_a_trial_lowers_no_share():
    search = replayed("host-bound", 2)
    history, trial = search.history, search.history.trials[5]
    boot = history.boots[trial.boot]
    history.put_boot(boot.but(neighbours=1))
    assert most_left_free(search.problem, history, trial, boot.proposal.booted) is None


@pytest.mark.parametrize(
    ("error", "is_retried"), [("operation not permitted when stream is capturing", True), ("unspecified launch", False)]
)
def test_a_forked_boot_whose_graph_capture_fails_is_repeated_with_the_whole_warm_up(error, is_retried):
    history, log = replayed("host-bound", 1).history, f"torch.AcceleratorError: CUDA error: {error}"
    retry = plainer_retry(history, history.boots[1], Failure(cause=Cause.UNKNOWN, evidence=log), log)
    assert (retry is not None and not retry.import_ahead) == is_retried


def test_a_compilation_that_loaded_at_once_does_not_make_a_new_one_cheap():
    search, compiling = replayed("tight-cache", 0), replayed("tight-cache").history.boots[2]
    expected = search.costs.boots.of(compiling.proposal.booted, plain=False)
    assert search.history.boots[0].facts.compile_seconds < 1
    assert expected.low < compiling.boot_seconds < expected.high


def test_a_plain_boot_that_changes_only_screened_limits_found_its_compilation():
    search, plain = replayed("tight-cache", 2), replayed("tight-cache").history.boots[3]
    booted = search.history.boots[2].proposal.booted
    assert (
        search.costs.without_compiling({"kv-cache-dtype": "fp8", "max-num-seqs": 128}, booted) == plain.proposal.booted
    )
    assert plain.facts.compile_cache_hit


@pytest.mark.parametrize(("budget", "is_surveyed"), [(446, False), (3600, True)])
def test_a_short_survey_does_not_wait_for_the_build_of_a_kernel_that_is_expected_to_lose(budget, is_surveyed):
    search, real = replayed("tight-cache", 0), replayed("tight-cache").history.boots[1]
    now = Situation(
        search, Budget(budget, budget - real.started), Progress(allowance=Allowance()), Calibration(), (), 0
    )
    survey = next_survey(now, Availability(1, 1, 1, parallel=False), best_candidates(search)[0])
    kernels = {changes.get("linear-backend") for changes in survey.slices}
    assert "marlin" in kernels and ("humming" in kernels) == is_surveyed
