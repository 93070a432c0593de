"""vLLM 0.35 as its source reads, on consumer cards, a DGX Spark and WSL2. None of them has been booted."""

import json
from types import SimpleNamespace

import psutil
import pytest

from autotune.engine import container, kernels
from autotune.engine.advice import advise
from autotune.engine.deployment import Deployment
from autotune.engine.install import Install, parse_help
from autotune.engine.log import read_log
from autotune.engine.spelling import adapt_launch, launch_with
from autotune.execution.local import LocalWorker
from autotune.execution.worker import BootOrder, TrialFailedError
from autotune.hardware.checkpoint import describe_checkpoint
from autotune.hardware.gpus import Gpu
from autotune.hardware.model_files import read_checkpoint
from autotune.launch.launch import Container, Launch
from autotune.search.history import Boot, History, Proposal
from autotune.search.models.memory import MemoryModel
from autotune.search.rules import Rules
from autotune.study.decisions.retries import fallen_back
from autotune.study.setup.definition import define
from autotune.study.setup.devices import named_gpus, with_wsl_devices
from autotune.study.setup.plan import make_problem
from autotune.study.setup.spec import StudySpec
from autotune.study.storage.store import Store
from benchmarks.simulation.scenarios import asked
from tests.rig import CONFIG, DATA

INSTALL = Install(version="0.35.0", flags=parse_help((DATA / "captured/v035_help.txt").read_text()))
FP8, FP4 = ({"type": "float", "num_bits": bits} for bits in (8, 4))
GROUPS = {
    "a": {"targets": ["re:.*self_attn.*", "re:.*shared_expert.*"], "weights": FP8, "input_activations": FP8},
    "b": {"targets": ["re:.*mlp.experts.*"], "weights": FP4, "input_activations": FP4},
}
MIXED = CONFIG | {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "num_experts": 128,
    "full_attention_interval": 4,
    "linear_key_head_dim": 128,
    "quantization_config": {"quant_method": "compressed-tensors", "config_groups": GROUPS},
}
AWQ = CONFIG | {"quantization_config": {"quant_method": "awq"}}
TWO_LINEAR_FORMATS = CONFIG | {
    "quantization_config": {"config_groups": GROUPS | {"b": GROUPS["b"] | {"targets": ["re:.*mlp.*proj"]}}}
}


def gpu(gib=32, sm=120, index=0, **more):
    size = gib * 2**30
    return Gpu(
        index=index, uuid=f"GPU-{index}", name="card", total_bytes=size, free_bytes=size, sm=sm, driver="1", **more
    )


def plan(*gpus, config=MIXED, install=INSTALL, **options):
    definition, gpus = define(StudySpec(model="m", **options))[0], gpus or [gpu()]
    launch, checkpoint = adapt_launch(definition.launch, install)[0], describe_checkpoint(config, 2**34)
    deployment = Deployment(launch=launch, install=install, gpus=gpus, widest=len(gpus), checkpoint=checkpoint)
    return make_problem(definition, asked(definition, deployment), [])


def test_the_lossy_caches_are_in_the_default_space():
    hybrid, dense = plan().space.knobs, plan(config=AWQ).space.knobs
    assert "float16" in hybrid["mamba-ssm-cache-dtype"].values and "mamba-ssm-cache-dtype" not in dense
    assert "int8_per_token_head" in dense["kv-cache-dtype"].values


def test_awq_on_two_cards_gets_integer_kernels_and_both_ways_to_split():
    listed = {name: knob.values for name, knob in plan(gpu(16), gpu(16, index=1), config=AWQ).space.knobs.items()}
    assert set(listed["linear-backend"]) == {"auto", "marlin", "humming", "triton"}
    assert listed["tensor-parallel-size"] == listed["pipeline-parallel-size"] == (1, 2)
    assert "disable-custom-all-reduce" in listed and not {"moe-backend", "enable-expert-parallel"} & listed.keys()


@pytest.mark.parametrize(
    ("knob", "gpus", "options"),
    [
        ("enable-expert-parallel", [gpu(), gpu(index=1)], {}),
        ("enable-prefix-caching", [], {"workload": "agents"}),
        ("kv-offloading-size", [], {"workload": "agents"}),
        ("long-prefill-token-threshold", [], {"prompt_tokens": 3000, "slo": ["ttft_p99<=2s"]}),
        ("env.VLLM_WSL2_ENABLE_PIN_MEMORY", [gpu(wsl=True)], {}),
        ("kernel-config.linear_backend_per_quant.nvfp4_w4a4", [], {"config": TWO_LINEAR_FORMATS}),
    ],
)
def test_a_knob_is_searched_only_where_it_applies(knob, gpus, options):
    config = MIXED | {"max_position_embeddings": 32768}
    assert knob in plan(*gpus, **{"config": config} | options).space.knobs and knob not in plan().space.knobs


def test_a_hybrids_prefill_kernel_and_smaller_caches_follow_the_card():
    assert plan().space.knobs["gdn-prefill-backend"].values == (None, "triton")
    assert "gdn-prefill-backend" not in plan(gpu(24, 86)).space.knobs
    assert {"turboquant_k8v4"} < set(plan(objective="context").space.knobs["kv-cache-dtype"].values)
    assert not {"kv-cache-dtype", "mamba-ssm-cache-dtype"} & plan(objective="context", lossless=True).space.knobs.keys()


def test_graph_sizes_are_spelled_as_the_install_wants_them():
    tuned = launch_with(plan(args="--max-cudagraph-capture-size 64").deployment, {"max-cudagraph-capture-size": 16})
    caps = {"max_prefill_cudagraph_capture_tokens": 16, "max_decode_cudagraph_capture_requests": 16}
    assert tuned.args == {"compilation-config": caps}


@pytest.mark.slow
def test_default_limits_come_from_the_server_and_a_quiet_launch_still_boots(rig):
    """The fake takes 256 and 2,048 on any card, where 1,024 and 8,192 are expected of a large one."""
    rig.env["FAKE_GPU_GIB"] = "96"
    load = ["--prompt-tokens", "1000", "--output-tokens", "4", "--concurrency", "8", "--requests", "8"]
    options = ["--out", "study", "--tune", "max-num-batched-tokens=8192", "--trials", "2", *load]
    rig.call("run", "model", *options, "--", "--uvicorn-log-level", "warning")
    assert any(boot["args"].get("max-num-batched-tokens") == 8192 for boot in rig.boots())
    assert Store.open(rig.folder / "study").load().problem.limits({})[:2] == (256, 2048)
    assert not any("log-level" in flag for boot in rig.boots() for flag in boot["args"])


def test_a_spark_keeps_memory_for_its_host():
    problem = plan(gpu(120, 121, unified=True))
    assert 0.8 < max(problem.space.knobs["gpu-memory-utilization"].values) <= 0.85


def test_a_boot_that_starves_a_host_with_unified_memory_is_stopped(rig, monkeypatch):
    for name in ("PATH", "PYTHONPATH", "FAKE_STATE"):
        monkeypatch.setenv(name, rig.env[name])
    monkeypatch.setenv("FAKE_BOOT", "600")
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: SimpleNamespace(total=2**37, available=2 ** (30 if rig.boots() else 36))
    )
    worker = LocalWorker(INSTALL, {}, patience=600)
    with pytest.raises(TrialFailedError, match="unified memory"):
        worker.boot(BootOrder(launch=Launch(model="m"), gpus=[gpu(unified=True)]))
    worker.close()


def test_an_extensible_cache_stops_short_of_the_free_memory():
    deployment = plan().deployment
    assert deployment.shape({}).share == deployment.shape({"gpu-memory-utilization": 0.99}).share == 0.95
    assert plan(args="--disable-extensible-kv-cache").deployment.shape({}).share == 0.92


@pytest.mark.parametrize(
    ("version", "flags", "allowed"),
    [("0.26.0", "--enable-prefix-caching", False), ("0.26.0", "", True), ("0.35.0", "--enable-prefix-caching", True)],
)
def test_a_step_must_reach_a_hybrids_block_only_where_old_releases_cache_prefixes(version, flags, allowed):
    problem, history = plan(install=INSTALL.but(version=version), args=flags), History()
    history.put_boot(Boot(number=0, proposal=Proposal(settings={}, booted={}), facts={"block_size": 2144}))
    rules = Rules(problem, history, MemoryModel(problem.deployment, history.boots.values()))
    assert rules.is_valid({}, problem.deployment.shape({})) == allowed


def test_other_spellings_mean_what_they_do_to_vllm():
    flags = "--enable-custom-all-reduce --spec-method mtp --spec-tokens 2 --kernel-config.moe_backend marlin"
    problem = plan(args=f"{flags} --disable-cascade-attn", tune=["disable-prefix-caching=true"])
    assert problem.space.knobs["enable-prefix-caching"].values == (False,)
    assert problem.deployment.given("moe-backend") == "marlin"
    tuned = launch_with(problem.deployment, {"speculative-config": None, "moe-backend": "b12x"})
    assert tuned.args == {"disable-custom-all-reduce": False, "moe-backend": "b12x"}
    launch, present = (
        Launch(args={"device-ids": 1}, env={"CUDA_VISIBLE_DEVICES": "0,2"}),
        [gpu(index=n) for n in range(3)],
    )
    assert named_gpus(None, launch, present)[0] == present[2:]
    sizes = map(kernels.kv_dtype_bytes, ["turboquant_3bit_nc", "nvfp4", "turboquant_k8v4", "fp8_e4m3"])
    assert list(sizes) == pytest.approx([0.435, 0.56, 0.81, 1])


def test_the_log_of_035_gives_memory_and_the_models_own_kernels():
    log = """INFO Actual usage is 20.1 GiB for consumed memory (weights + non-torch), 1.5 GiB for peak activation, \
and 0.7 GiB for CUDAGraph memory.
  layer     | count | backend                             | modules
  attention |    30 | GDN_ATTN                            | layers.[0-38].linear_attn
  attention |    27 | FLASH_ATTN                          | visual.blocks.[0-26].attn
  attention |    10 | FLASHINFER [kv_cache=fp8]           | layers.[3-39].attn
  linear    |    90 | CutlassFP8ScaledMMLinearKernel      | layers.[0-39].qkv_proj
  linear    |   120 | unquantized [w=bfloat16]            | layers.[0-39].gate
  moe       |    40 | FlashInferExperts [w=nvfp4, a=nvfp4] | layers.[0-39].experts
  layer     | count | backend       | modules
  moe       |    99 | TritonExperts | layers.0.experts
WARNING --linear-backend=b12x was requested, but no b12x kernel exists for NVFP4 layers; falling back
"""
    facts = read_log(log).facts
    assert (facts.activation_gib, facts.graph_gib) == (1.5, 0.7)
    assert all(map(kernels.is_kernel, ["FLASHINFER", "cutlass", "flashinfer_cutlass"], facts.kernels.values()))
    pool = "INFO CUDA graph pool memory: 0.7 GiB (actual), 0.9 GiB (estimated), difference: 0.2 GiB (28.6%)."
    assert read_log(pool).facts.graph_reserved_gib == 0.9
    assert read_log("INFO Loading model from scratch...").phase == "loading weights"
    chosen = {"linear-backend": "b12x"}
    assert fallen_back(plan(), chosen, facts)


def test_overrides_change_single_keys_and_a_scaled_length_is_left_to_vllm(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"text_config": CONFIG}))
    checkpoint = read_checkpoint(str(tmp_path), None, {}, {"text_config": {"max_position_embeddings": 999}})
    assert (checkpoint.layers, checkpoint.max_length) == (32, 999)
    assert describe_checkpoint(CONFIG | {"rope_scaling": {"type": "yarn", "factor": None}}, 0).max_length == 4096
    assert describe_checkpoint(CONFIG | {"rope_scaling": {"type": "linear", "factor": 8}}, 0).max_length == 0


def test_containers_get_their_gpu_under_wsl2_and_their_caches_as_another_user(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    launch = Launch(container=Container(image="i", runtime="docker", options=[("--user", "2000:0")]))
    command = " ".join(container.run_command(launch, [], [gpu(index=1, wsl=True)], {}, "i"))
    assert "--gpus all --env CUDA_VISIBLE_DEVICES=GPU-1" in command and ":/home/vllm/.cache/vllm" in command
    exported = with_wsl_devices(launch.but(container=launch.container.but(gpus="1")), [gpu(index=1, wsl=True)])
    assert (exported.container.gpus, exported.env) == (
        "all",
        {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": "GPU-1"},
    )


def test_a_pooling_model_is_refused_before_any_boot(rig):
    rig.set_model(architectures=["XLMRobertaForSequenceClassification"])
    assert "measures only text generation" in rig.run(code=2).stderr
    rig.set_model()
    assert "measures only text generation" in rig.run("--", "--runner", "pooling", code=2).stderr and not rig.boots()


def test_too_little_shared_memory_is_explained():
    reading = read_log("RuntimeError: Insufficient space in /dev/shm for shared-memory allocation: 160 MiB required")
    assert "--shm-size" in advise(reading.failure, reading.facts) and reading.failure.cause == "multi_gpu_comm"
