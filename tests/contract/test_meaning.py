"""Plans against what vLLM's own parser, config and gates decide, for six kinds of card."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from autotune.engine.dry_runner import Question
from autotune.engine.environment import HOOKS
from autotune.engine.slice_launch import slice_launch
from autotune.engine.speculation import NGRAM, with_every_depth
from autotune.engine.spelling import launch_with
from autotune.report.model import model_facts
from tests.contract.cuda_build import CHECKPOINTS, INSTALL, Card, environment
from tests.contract.meaning import disagreements
from tests.rig import FAKES, ROOT

pytestmark = pytest.mark.real
EXPECTED = json.loads((CHECKPOINTS / "expected.json").read_text())
ONE_KNOB = {"tune": ["enforce-eager=false,true"]}


def check_case(card, name, sm):
    case = EXPECTED[name]
    assert round(float(case["cc"]) * 10) == sm
    problem = card.plan(name, workload=case.get("options", [None])[-1])
    searched = {name: set(map(str, knob.values)) for name, knob in problem.space.knobs.items()}
    for knob, values in case.get("searched", {}).items():
        # Its package is optional, and so not installed here.
        lacking = {"b12x"} if "b12x" in problem.deployment.refusal(knob, {knob: "b12x"}).lower() else set()
        assert set(values) - lacking <= searched[knob], name
    for knob, values in case.get("not_searched", {}).items():
        assert not set(values) & searched.get(knob, set()), name
    facts = model_facts(problem.deployment)
    assert facts["described_by"] == "vllm"
    assert facts["cache_bytes_per_token"] == case.get("cache_bytes_per_token", facts["cache_bytes_per_token"])
    return problem


def test_ampere():
    with Card(86, count=1) as card:
        check_case(card, "mistral_params_only", 86)
        assert not disagreements(card, check_case(card, "only_experts_mxfp4_with_sinks", 86))


def test_ada_and_the_slices_of_configs_that_transformers_rewrites():
    depths = {"flat_vision": 4, "pattern_hybrid": 4, "renamed_layer_types": 4, "implied_pattern": 6}
    with Card(89) as card:
        models = {name: card.plan(name, **ONE_KNOB).deployment for name in (*depths, "ignored_dense_layer")}
        for name, depth in depths.items():
            launch = slice_launch(models[name], {}, 4, 512, 2**30)
            (reply,) = card.ask([Question(launch=launch, builds=True, describes=True)])
            assert len(reply.layers) == models[name].checkpoint.slice.layers == depth, name
    implied = models["implied_pattern"].checkpoint
    assert (implied.max_length, implied.full_layers, implied.attention) == (131_072, 2, "sliding")
    assert not implied.slice.text_only, "images rule out FlashAttention, so the slice must keep them"
    assert "first_k_dense_replace" not in models["ignored_dense_layer"].checkpoint.slice.overrides


def test_hopper():
    with Card(90, count=1) as card:
        sparse = check_case(card, "sparse_mla_hopper", 90)
        assert not sparse.deployment.compile_key({}) and "flashinfer_cutedsl" in sparse.choices("moe-backend", {})
        experts = check_case(card, "block_fp8_experts_hopper", 90)
        assert not disagreements(card, experts)
        screened = experts.as_screened({"max-num-seqs": 64, "max-num-batched-tokens": 2048}, booted={})
        changes = [screened, {"async-scheduling": False}, {"max-num-seqs": 512}]
        own, *others = card.ask([Question(launch=launch_with(experts.deployment, each)) for each in ({}, *changes)])
        drafts = with_every_depth(NGRAM | {"num_speculative_tokens": 5}, seqs=8)
        screening = launch_with(experts.deployment, {"speculative-config": drafts, "max-num-seqs": 8})
        assert card.ask([Question(launch=screening)])[0].graph_mode == "FULL_AND_PIECEWISE"
    key = experts.deployment.compile_key
    shared = [reply.compilation == own.compilation for reply in others]
    assert len(screened) == 2 and own.compilation and shared[0] and not shared[-1]
    assert [key(change) == key({}) for change in changes[1:]] == shared[1:]


def test_triton_itself_finds_a_kernel_that_another_compilation_has_built(tmp_path):
    script = """if True:
        import os, sys
        from triton.runtime.cache import get_cache_manager
        def entry(compilation):
            folder = f"{sys.argv[1]}/vllm/torch_compile_cache/{compilation}"
            os.environ["TRITON_CACHE_DIR"] = f"{folder}/rank_0_0/triton_cache"
            return get_cache_manager("ab12")
        if sys.argv[2] == "first":
            entry("first").put_group("k.json", {"k.cubin": entry("first").put(b"code", "k.cubin")})
        else:
            print(entry("second").get_group("k.json")["k.cubin"])
    """
    env = {"HOME": tmp_path, "XDG_CACHE_HOME": tmp_path, "AUTOTUNE_CONTROL": tmp_path, "PYTHONPATH": HOOKS}
    env["TRITON_CACHE_MANAGER"] = "autotune_triton:SharedCache"
    for step in ("first", "second"):
        found = subprocess.check_output([INSTALL / "bin/python", "-c", script, tmp_path, step], env=env, text=True)
    assert "/second/" in found and Path(found.strip()).read_bytes() == b"code"


def test_blackwell_for_data_centres():
    with Card(100) as card:
        problem = card.plan("mixed_formats")
        assert not disagreements(card, problem)
    shape = problem.deployment.shape
    assert (shape({}).tokens, shape({}).prefill_graphs, shape({"max-num-seqs": 8}).prefill_graphs) == (
        16384,
        8192,
        8192,
    )
    assert "marlin" in problem.choices("kernel-config.linear_backend_per_quant.nvfp4_w4a4", {})


def test_blackwell_for_desktops():
    with Card(120, count=1) as card:
        for name in ("fp4_experts_under_fp8_config", "wide_global_heads", "bf16_workstation_one_user"):
            check_case(card, name, 120)


def test_a_gate_that_changes_in_a_copy_of_vllm_changes_the_plan(rig):
    """It runs the command itself, as a DGX Spark."""
    (package,) = INSTALL.glob("lib/*/site-packages/vllm")
    copy = shutil.copytree(
        package, rig.folder / "site/vllm", copy_function=lambda file, link: Path(link).symlink_to(file)
    )
    shutil.copy(package.parents[3] / "bin/vllm", rig.folder / "bin/vllm")
    shutil.copy(FAKES / "pynvml.py", copy.parent)
    rig.env |= environment() | {"FAKE_SM": "121", "FAKE_GPU_GIB": "120"}
    rig.env["PYTHONPATH"] += f":{copy.parent}:{ROOT}"

    def backends():
        words = "plan", CHECKPOINTS / "dense-0.6b", "--json", "--tune", "attention-backend=FLASH_ATTN,TRITON_ATTN"
        return json.loads(rig.call(*words).stdout)["searched"]["attention-backend"]

    assert backends() == ["FLASH_ATTN", "TRITON_ATTN"]
    text = (gate := copy / "v1/attention/backends/triton_attn.py").read_text()
    gate.unlink()
    gate.write_text(f"{text}\nTritonAttentionBackend.supports_head_size = classmethod(lambda *_: False)\n")
    assert backends() == ["FLASH_ATTN"]


def test_flashinfer_still_has_the_private_generator_of_the_module_that_a_server_loads():
    (source,) = INSTALL.glob("lib/*/site-packages/flashinfer/jit/attention/modules.py")
    assert "def _gen_batch_prefill_primary_module(" in source.read_text()
