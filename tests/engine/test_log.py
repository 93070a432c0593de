import io
import json
import tracemalloc

import pytest

from autotune.engine.advice import advise
from autotune.engine.log import read_log
from tests.rig import DATA

CASES = [
    pytest.param(DATA / folder / f"{name}.log", expected, id=name)
    for folder in ("captured", "logs")
    for name, expected in json.loads((DATA / folder / "expected.json").read_text()).items()
]
HEALTHY = (DATA / "captured/v026_default_warm_plain.log").read_text()
FAILED = (DATA / "captured/v026_kv_too_small.log").read_text()


def cause(log):
    failure = read_log(log).failure
    return failure.cause if failure else "none"


@pytest.mark.parametrize(("path", "expected"), CASES)
def test_logs_read_as_labelled(path, expected):
    reading = read_log(path.read_text())
    assert cause(path.read_text()) == expected["cause"]
    facts = reading.facts.model_dump()
    assert {name: facts[name] for name in expected.get("facts", {})} == expected.get("facts", {})
    assert expected.get("fix_names", " ") in advise(reading.failure, reading.facts)
    if reading.failure:
        assert reading.failure.evidence[:60] in path.read_text()
        assert "See root cause" not in reading.failure.evidence or expected["cause"] == "host_oom"


def test_kernels_that_took_effect_are_named():
    facts = read_log((DATA / "captured/v026_ctx_default_cold.log").read_text()).facts
    assert facts.kernels == {"linear": "MarlinNvFp4LinearKernel", "attention": "FLASH_ATTN", "moe": "MARLIN"}


def test_a_drafter_s_lines_do_not_replace_the_model_s():
    log = (DATA / "captured/v026_hybrid_mtp.log").read_text()
    own_kernel = "Loading drafter model...\nINFO Using FLASHINFER Unquantized MoE backend out of potential backends\n"
    facts = read_log(log[: log.index("GPU KV cache size")].replace("Loading drafter model...\n", own_kernel)).facts
    assert (facts.max_model_len, facts.compile_seconds, facts.kernels["moe"]) == (8192, 30.02, "TRITON")


def test_the_last_finished_run_of_a_restart_loop_counts():
    assert cause(FAILED + HEALTHY) == "none"
    assert cause(HEALTHY + FAILED) == "kv_cache_too_small"
    assert cause(FAILED + HEALTHY[:2000]) == "kv_cache_too_small"


def test_a_refused_request_is_not_a_failure():
    assert cause(HEALTHY + "ERROR ValueError: This model's maximum context length is 8192 tokens.\n") == "none"


def test_an_unknown_error_within_a_kernel_s_first_run_names_its_family():
    log = (DATA / "captured/v036_flashinfer_cannot_download.log").read_text()
    failure = read_log(log.replace("Artifact not found locally", "Something new")).failure
    assert (failure.cause, failure.kernel_flag) == ("unknown", "moe-backend")


def test_an_unknown_error_is_shown_rather_than_its_wrappers():
    log = (
        "ERROR EngineCore failed to start.\nERROR KeyError: 'layers.0.gate'\n"
        "RuntimeError: Engine core initialization failed. See root cause above.\n"
    )
    failure = read_log(log).failure
    assert (failure.cause, failure.evidence) == ("unknown", "ERROR KeyError: 'layers.0.gate'")


def test_a_crash_in_a_worker_s_own_process_is_shown_rather_than_the_engine_s_death():
    log = (DATA / "captured/v032_cpu_worker_crash.log").read_text()
    assert read_log(log).failure.evidence == "TypeError: 'function' object is not subscriptable"
    engine_only = "\n".join(line for line in log.split("\n") if not line.startswith("(Worker"))
    assert "object is not subscriptable" in read_log(engine_only).failure.evidence
    # vLLM serves on after a worker's error in a call that was no step.
    assert cause(log[: log.index("EngineCore encountered a fatal")]) == "none"


@pytest.mark.parametrize(
    ("module", "expected"),
    [("humming", "unsupported_backend"), ("flashinfer.gemm", "unsupported_backend"), ("timm", "unknown")],
)
def test_a_missing_package_is_named(module, expected):
    error = f"(EngineCore pid=7) ERROR 12-29 15:10:28 [core.py:1330] ModuleNotFoundError: No module named '{module}'\n"
    reading = read_log(error + "RuntimeError: Engine core initialization failed. See root cause above.\n")
    assert reading.failure.cause == expected and f"{module} is not installed" in advise(reading.failure, reading.facts)
    # vLLM also reports imports that it can do without.
    assert cause(FAILED.replace("(EngineCore", error + "(EngineCore", 1)) == "kv_cache_too_small"


def test_memory_does_not_grow_with_the_log():
    stream = io.StringIO("x" * 12_000_000 + "\n" + FAILED)
    tracemalloc.start()
    assert cause(stream) == "kv_cache_too_small"
    assert tracemalloc.get_traced_memory()[1] < 30_000_000
    tracemalloc.stop()


def test_an_error_keeps_the_lines_that_hold_its_reason():
    log = (
        "ERROR 12-26 23:40:11 [core.py:1] ValueError: Failed to find a kernel that can implement the WNA16 linear "
        "layer. Reasons: \nERROR 12-26 23:40:11 [core.py:1]  HummingLinearKernel cannot implement due to: Humming is "
        "not installed\n"
    )
    assert read_log(log).failure.evidence.endswith("Humming is not installed")


@pytest.mark.parametrize(
    ("name", "helps"),
    [
        ("custom_all_reduce_after_capture", "Add --disable-custom-all-reduce"),
        ("wsl_uva_unavailable", "VLLM_WSL2_ENABLE_PIN_MEMORY=1"),
        ("wsl_device_not_ready_in_repack", "expandable_segments"),
        ("chat_template_not_shipped", "--chat-template"),
        ("undefined_symbol_torch_mismatch", "Reinstall"),
        ("checkpoint_shape_mismatch", "another quantization"),
        ("deepgemm_jit_exit_code", "VLLM_USE_DEEP_GEMM=0"),
        ("semaphore_across_two_hosts", "--distributed-executor-backend ray"),
        ("compile_oom_weights_fill_the_card", "smaller checkpoint"),
        ("no_kernel_image_in_plain_matmul", "made for the card"),
    ],
)
def test_the_advice_is_what_would_have_helped(name, helps):
    reading = read_log((DATA / f"logs/{name}.log").read_text())
    assert helps in advise(reading.failure, reading.facts)


def test_a_stop_is_no_failure_and_hides_none():
    assert read_log((DATA / "logs/interrupted_during_boot.log").read_text()).stopped
    assert cause(FAILED + "INFO trigger received signal=SIGTERM\n") == "kv_cache_too_small"
    assert cause("ERROR KeyError: 'gate'\nKeyboardInterrupt\n") == "unknown"


def test_damaged_weights_are_no_settings_fault():
    line = "safetensors._safetensors_rust.SafetensorError: Error while deserializing header: incomplete metadata"
    reading = read_log(f"INFO Starting to load model x\n{line}\n")
    assert reading.failure.is_incurable and "Download the model again" in advise(reading.failure, reading.facts)
