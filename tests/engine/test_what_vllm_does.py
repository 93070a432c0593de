"""Behaviour of today's vLLM that would lose a winner or flatter one, if it were not known."""

import contextlib
import re
import runpy
import sys
from types import SimpleNamespace

import pytest

from autotune.engine import knobs
from autotune.engine.facts import Facts
from autotune.engine.kernels import is_kernel
from autotune.engine.launcher import Launchers
from autotune.engine.log import read_log
from autotune.execution.pool import Availability
from autotune.hardware import gpus
from autotune.launch.launch import Launch
from autotune.measure.prompts import request_body
from autotune.measure.workload import Span, Workload
from autotune.search.cut import is_lossy
from autotune.search.headroom import highest_share
from autotune.search.history import Boot, History, Proposal, Slice, Trial, settings_key
from autotune.search.models.costs import Pace
from autotune.search.models.memory import MemoryModel
from autotune.search.repairs import repair
from autotune.search.rules import Rules
from autotune.search.search import Search
from autotune.search.survey import findings_of
from autotune.study.decisions.budget import Budget
from autotune.study.decisions.next_boot import next_baseline_boot
from autotune.study.decisions.retries import fallen_back
from autotune.study.decisions.situation import Situation
from autotune.study.setup.definition import Allowance
from autotune.study.state import Calibration, Progress
from benchmarks.simulation.scenarios import DENSE_8B
from tests.engine.test_todays_vllm import AWQ, gpu, plan
from tests.rig import CONFIG, DATA, ROOT


def reading(name):
    return read_log((DATA / f"{name}.log").read_text())


def rules_after(problem, settings, read):
    history = History()
    history.put_boot(Boot(number=0, proposal=Proposal(settings=settings, booted=settings), facts=read.facts))
    history.add_trial(Trial(number=0, settings=settings, boot=0, failure=read.failure))
    return Rules(problem, history, MemoryModel(problem.deployment, []))


def test_a_drafter_meets_new_text_in_each_load_and_keeps_no_corpus():
    natural = Workload(prompt_tokens=Span(9, 9), output_tokens=Span(9, 9), concurrency=1, requests=1, natural=True)
    first, second = (request_body(natural, [list(range(9000))], seed, 0) for seed in (1, 2))
    assert first["prompt"] != second["prompt"] and "seed" not in first
    suffixes = [v for v in plan(concurrency=1).space.knobs[knobs.SPECULATION].values if v and v["method"] == "suffix"]
    assert suffixes and all(value["suffix_decoding_max_cached_requests"] == 0 for value in suffixes)


@pytest.mark.parametrize(("logged", "fell_back"), [("MacheteLinearKernel", True), ("HummingLinearKernel", False)])
def test_a_kernel_is_not_measured_under_another_name(logged, fell_back):
    log = "WARNING --linear-backend=humming has no kernel for this linear layer type; using automatic selection\n"
    facts = read_log(log).facts.but(kernels={"linear": logged})
    assert bool(fallen_back(plan(config=AWQ), {knobs.LINEAR: "humming"}, facts)) == fell_back


@pytest.mark.parametrize(("sm", "lossy"), [(90, False), (120, True)])
def test_deep_gemm_is_lossy_where_vllm_avoids_it_for_accuracy(sm, lossy):
    deployment = plan(gpu(sm=sm), config=CONFIG | {"architectures": ["Qwen3_5ForCausalLM"]}).deployment
    assert is_lossy({knobs.LINEAR: "deep_gemm"}, {}, deployment) == lossy


def test_an_image_sets_a_floor_for_the_step_with_any_cache():
    problem = plan(config=AWQ)
    rules = rules_after(problem, {knobs.TOKENS: 2048}, reading("logs/image_above_batched_tokens"))
    for tokens, allowed in ((1024, False), (4096, True)):
        settings = {knobs.TOKENS: tokens, knobs.KV_DTYPE: "fp8"}
        assert rules.allow(settings, problem.deployment.shape(settings)) == allowed


def test_a_kernel_that_switches_between_two_is_neither():
    assert is_kernel("triton", "TritonExperts") and not is_kernel("triton", "TritonOrDeepGemmExperts")
    assert not is_kernel("FLASH_ATTN", "TRITON_FLASH_ATTN")


def test_an_old_memory_share_may_be_dropped():
    assert None in plan(args="--gpu-memory-utilization 0.9").space.knobs[knobs.SHARE].values


def test_the_batch_limits_stay_above_the_launchs_own_lower_ones():
    problem = plan(config=AWQ, args="--max-num-active-seqs 32")
    rules = Rules(problem, History(), MemoryModel(problem.deployment, []))
    valid = [n for n in (16, 32) if rules.is_valid({knobs.SEQS: n}, problem.deployment.shape({knobs.SEQS: n}))]
    assert valid == [32] and not problem.can_screen


def test_every_narrow_recurrent_state_is_lossy():
    deployment = plan().deployment
    assert [is_lossy({knobs.SSM_DTYPE: d}, {}, deployment) for d in ("int8", "fp8", "float32")] == [True, True, False]


def test_no_request_asks_for_more_than_the_launch_allows():
    problem = plan(output_tokens="64-512", args="""--override-generation-config '{"max_new_tokens": 100}'""")
    assert problem.workload.output_tokens == (64, 100)


def test_a_kernel_saves_no_more_than_its_family_took():
    own = Slice(changes={}, gpu_seconds={"experts": 2, "linear": 6, "attention": 2})
    other = Slice(changes={knobs.MOE: "humming"}, gpu_seconds={"linear": 3, "attention": 2})
    boot = Boot(number=0, proposal=Proposal(settings={}, booted={}), slices=[own, other])
    assert [found.gpu_time for found in findings_of(boot, DENSE_8B.checkpoint)] == [pytest.approx(0.8)]


@pytest.mark.parametrize(
    ("log", "flag"),
    [
        ("logs/own_linear_kernel_fails", knobs.LINEAR),
        ("captured/v036_flashinfer_cannot_download", knobs.MOE),
        ("logs/own_fp4_kernel_has_no_image", knobs.LINEAR),
        ("logs/driver_ptx_mismatch", knobs.ATTENTION),
    ],
)
def test_the_others_of_its_family_replace_a_kernel_that_fails(log, flag):
    read, problem, tried = reading(log), plan(config=CONFIG), {settings_key({})}
    while (settings := repair(problem, {}, read.failure, read.facts, 0, tried)) and flag in settings:
        tried.add(settings_key(settings))
    assert len(tried) > 2 and not read.failure.is_incurable


def test_a_fine_tune_without_its_encoder_is_served_as_text():
    read = reading("logs/finetune_without_vision_weights")
    assert repair(plan(), {}, read.failure, Facts(), 0) == {knobs.TEXT_ONLY: True}


@pytest.mark.slow
def test_a_kernel_that_the_driver_cannot_run_is_replaced_with_a_word_about_the_driver(rig):
    rig.fault("captured/v036_marlin_ptx_newer_than_driver", {"linear-backend": "marlin"})
    said = rig.run("--trials", "2", "--", "--linear-backend", "marlin").stdout
    assert "a newer driver would bring it back" in said and rig.show()["best"]["confirmed"]
    assert sum(boot["args"].get("linear-backend") == "marlin" for boot in rig.boots()) == 1


@pytest.mark.slow
def test_a_harmless_error_does_not_keep_a_server_from_counting_as_ready(rig):
    rig.fault("rust_frontend")
    rig.run("--trials", "1", "--patience", "20s")
    assert rig.show()["best"]["confirmed"]


def test_a_launch_that_would_take_all_unified_memory_is_repaired_without_a_boot():
    problem = plan(gpu(120, 121, unified=True))
    search = Search(problem, History()).update(problem.workload, Pace())
    now = Situation(search, Budget(3600, 3600), Progress(allowance=Allowance()), Calibration(), (), 0)
    failure = next_baseline_boot(now, Availability(1, 1, 1, False)).failure
    assert repair(problem, {}, failure, Facts(), 0)[knobs.SHARE] <= highest_share(problem)


@pytest.mark.parametrize(("args", "shares"), [({}, True), ({"distributed-executor-backend": "ray"}, False)])
def test_workers_of_a_running_ray_are_not_sent_to_a_triton_cache_that_they_cannot_import(args, shares):
    with contextlib.closing(Launchers(sys.executable)) as launchers:
        launcher = launchers.for_launch(Launch(model="model", args=args), {}, import_ahead=False, hooked=False)
        assert ("TRITON_CACHE_MANAGER" in launcher.env) == shares


def test_flash_attention_keeps_its_kernels_where_it_can_write_and_the_user_has_not_said_otherwise(
    tmp_path, monkeypatch
):
    def variables(env):
        given = Launchers(sys.executable).for_launch(Launch(model="model"), env, False, False).env
        return [given.get(f"FLASH_ATTENTION_CUTE_DSL_CACHE_{name}") for name in ("ENABLED", "DIR")]

    monkeypatch.setattr("autotune.engine.launcher.Launcher", lambda env, _: SimpleNamespace(env=env))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert variables({}) == ["1", str(tmp_path / "autotune/flash-attention")]
    assert variables({"FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "0"})[0] == "0"
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert variables({}) == [None, None]


@pytest.mark.parametrize(("nodes", "numactl", "forked"), [(1, True, True), (2, False, True), (2, True, False)])
def test_an_engine_is_spawned_where_a_plain_boot_would_bind_it(tmp_path, monkeypatch, nodes, numactl, forked):
    for node in range(nodes):
        (tmp_path / f"node{node}").mkdir()
    (tmp_path / "numactl").touch(0o755 if numactl else 0o644)
    monkeypatch.setattr("autotune.engine.launcher.NUMA_NODES", tmp_path)
    monkeypatch.setattr("autotune.engine.launcher.Launcher", lambda env, _: SimpleNamespace(env=env))
    env = Launchers(sys.executable).for_launch(Launch(model="model"), {"PATH": str(tmp_path)}, True, False).env
    assert (env.get("VLLM_WORKER_MULTIPROC_METHOD") == "fork") == forked


@pytest.mark.parametrize(("reasons", "throttled"), [(0x01, False), (0x40, True)])
def test_throttling_is_read_by_the_name_that_later_drivers_keep(monkeypatch, reasons, throttled):
    monkeypatch.delattr(gpus.pynvml, "nvmlDeviceGetCurrentClocksThrottleReasons")
    monkeypatch.setattr(gpus.pynvml, "nvmlDeviceGetCurrentClocksEventReasons", lambda _: reasons)
    for limit in ("nvmlDeviceGetEnforcedPowerLimit", "nvmlDeviceGetPowerManagementDefaultLimit"):
        monkeypatch.setattr(gpus.pynvml, limit, lambda _: 450_000)
    assert gpus._throttled(0) == throttled


def test_the_image_is_built_on_a_release_that_the_readme_names():
    (release,) = re.findall(r"vllm-openai:v(\d+\.\d+)", (ROOT / "Dockerfile").read_text())
    assert release in (ROOT / "README.md").read_text()


def test_the_scheduler_of_live_limits_does_not_replace_that_of_a_diffusion_model(monkeypatch):
    for module, name in (("scheduler", "Scheduler"), ("async_scheduler", "AsyncScheduler")):
        monkeypatch.setitem(sys.modules, f"vllm.v1.core.sched.{module}", SimpleNamespace(**{name: type(name, (), {})}))
    live_limits = runpy.run_path(str(ROOT / "autotune/engine/hooks/autotune_limits.py"))["LiveLimits"]
    with pytest.raises(RuntimeError, match="diffusion model"):
        live_limits(SimpleNamespace(diffusion_config=True))
