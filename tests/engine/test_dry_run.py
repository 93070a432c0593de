"""The dry run, against the fake. `tests/contract/test_meaning.py` has it against vLLM itself."""

import json

import pytest

from autotune.engine.dry_run import DryRun
from autotune.engine.facts import Facts
from autotune.engine.questions import in_short
from autotune.hardware.model_files import read_checkpoint
from autotune.hardware.model_slice import Cache
from autotune.search.history import Boot, Proposal
from autotune.search.models.memory import MemoryModel
from tests.engine.test_todays_vllm import AWQ, gpu, plan
from tests.rig import DATA


def planned(rig, *words):
    return json.loads(rig.call("plan", "model", "--json", *words).stdout)


def test_what_vllm_refuses_is_left_out_with_its_reason(rig):
    plan = planned(rig)
    assert "machete" not in plan["searched"]["linear-backend"] and "marlin" in plan["searched"]["linear-backend"]
    reasons = {value: cut["reason"] for cut in plan["left_out"] for value in cut["values"]}
    assert reasons["machete"] == "vLLM refuses it: machete does not run these weights on SM 89."
    assert "FLASH_ATTN" in plan["searched"]["attention-backend"], "it is refused only beside an fp8 cache"
    assert plan["model"]["cache_bytes_per_token"] == 2 * 32 * 8 * 128 * 2 and not plan["notes"]
    assert planned(rig, "--", "--kv-cache-dtype", "fp8")["model"]["cache_bytes_per_token"] == 2 * 32 * 8 * 128


def test_a_kernel_of_the_users_that_vllm_refuses_takes_no_other_value_with_it(rig):
    assert planned(rig, "--", "--attention-backend", "FLASH_ATTN", "--linear-backend", "machete")["searched"][
        "kv-cache-dtype"
    ] == ["auto", "fp8", "int8_per_token_head"]


def test_a_vllm_that_cannot_be_asked_loses_only_what_is_certain(rig):
    rig.env["FAKE_NO_DRY_RUN"] = "1"
    plan = planned(rig)
    assert "machete" in plan["searched"]["linear-backend"] and "moe-backend" not in plan["searched"]
    assert "TRITON_MLA" not in plan["searched"]["attention-backend"]
    (note,) = plan["notes"]
    assert "could not be asked" in note and "has moved its parser" in note
    del rig.env["FAKE_NO_DRY_RUN"]
    assert not planned(rig)["notes"], "a failure is not remembered"


def test_the_same_questions_are_answered_from_the_cache_until_the_model_changes(rig):
    first = planned(rig)
    rig.env["FAKE_NO_DRY_RUN"] = "1"
    assert planned(rig) == first
    rig.set_model(num_hidden_layers=16)
    assert planned(rig)["notes"]


def test_vllm_is_asked_through_any_wrapper(rig):
    assert "machete" not in planned(rig, "--vllm", "env SOME=thing vllm")["searched"]["linear-backend"]


def test_the_files_alone_describe_mistrals_layout_and_wide_heads():
    for name, expected in (("mistral_params_only", 106_496), ("wide_global_heads", 16_384)):
        checkpoint = read_checkpoint(str(DATA / "checkpoints" / name), None, {}, {})
        assert checkpoint.cache.token_bytes == expected and not checkpoint.moe


def test_an_error_of_pydantics_is_cut_to_what_vllm_said():
    error = (
        "ValidationError: 1 validation error for VllmConfig\n  Value error, Too few heads. [type=value_error, x]\n y"
    )
    assert in_short(error) == "Too few heads."


def test_the_caps_of_graphs_mean_what_they_do_to_vllm():
    drafts = {"speculative-config": {"method": "ngram", "num_speculative_tokens": 3}}
    deployment = plan(config=AWQ).deployment.but(dry_run=DryRun(uncompiled_graphs="FULL_DECODE_ONLY"))
    assert deployment.shape(drafts | {"max-cudagraph-capture-size": 128}).decode_batch == 128
    uncompiled = deployment.shape({"compilation-config.mode": 0})
    assert (uncompiled.decode_graphs, uncompiled.prefill_graphs) == (512, 0)
    own = plan(config=AWQ, args="-cc.max_decode_cudagraph_capture_requests 8").deployment.shape({})
    assert (own.decode_graphs, own.prefill_graphs) == (8, 512)


@pytest.mark.parametrize(("tokens", "gib", "seen"), [(4096, 3.09, 54_912), (4096, 4.19, 90_688), (256, 4.62, 142_834)])
def test_the_context_of_a_sliding_model_is_foreseen_from_a_boot_inside_its_window(tokens, gib, seen):
    """The figures are those of `sliding-12b` on an H200."""
    deployment = plan(gpu(140, 90), config=AWQ).deployment
    cache = Cache(token_bytes=65_536, window_bytes=327_680, window=1088, window_steps=2)
    deployment = deployment.but(checkpoint=deployment.checkpoint.but(cache=cache, max_length=131_072))
    first, facts = {"max-model-len": "auto"}, Facts(kv_available_gib=1.83, kv_cache_tokens=4938, max_model_len=4928)
    memory = MemoryModel(deployment, [Boot(number=0, proposal=Proposal(settings=first, booted=first), facts=facts)])
    lean = {"kv-cache-dtype": "fp8", "max-num-batched-tokens": tokens, "kv-cache-memory-bytes": int(gib * 2**30)}
    assert memory.capacity(deployment.shape(first | lean)) == pytest.approx(seen, rel=0.03)
