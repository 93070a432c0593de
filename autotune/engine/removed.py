"""Flags and variables that old recipes still carry, and what to do about each."""

from autotune.launch.launch import Launch

_NO_REPLACEMENT = "remove it, nothing replaces it"

REMOVED_FLAGS = {
    "swap-space": _NO_REPLACEMENT,
    "disable-log-requests": "remove it, requests are no longer logged by default",
    "num-scheduler-steps": "remove it, asynchronous scheduling is the default",
    "use-v2-block-manager": _NO_REPLACEMENT,
    "max-seq-len-to-capture": "use --max-cudagraph-capture-size, which counts tokens per step",
    "cuda-graph-sizes": "use --cudagraph-capture-sizes",
    "guided-decoding-backend": "use --structured-outputs-config.backend",
    "enable-reasoning": "remove it, --reasoning-parser is enough",
    "rope-scaling": "use --hf-overrides",
    "calculate-kv-scales": _NO_REPLACEMENT,
    "mamba-cache-mode": _NO_REPLACEMENT,
    "max-num-partial-prefills": _NO_REPLACEMENT,
    "disable-cascade-attn": _NO_REPLACEMENT,
}
_GONE_IN_35 = ("calculate-kv-scales", "mamba-cache-mode", "max-num-partial-prefills", "disable-cascade-attn")

# Each with the first minor version that is known to ignore or refuse it.
_REMOVED_VARIABLES = {
    "VLLM_ATTENTION_BACKEND": (19, "use --attention-backend"),
    "VLLM_SLEEP_WHEN_IDLE": (19, _NO_REPLACEMENT),
    "VLLM_USE_V1": (19, _NO_REPLACEMENT),
    "VLLM_NVFP4_GEMM_BACKEND": (26, "use --linear-backend"),
    "VLLM_USE_FLASHINFER_MOE_FP4": (26, "use --moe-backend"),
    "VLLM_USE_FLASHINFER_MOE_FP8": (26, "use --moe-backend"),
    "VLLM_USE_FLASHINFER_MOE_FP16": (26, "use --moe-backend"),
    "VLLM_FLASHINFER_MOE_BACKEND": (26, "use --moe-backend"),
    "VLLM_MXFP4_USE_MARLIN": (26, "use --moe-backend marlin"),
    "VLLM_USE_V2_MODEL_RUNNER": (35, "remove it, only the new runner is left and 0 stops the boot"),
    "VLLM_MARLIN_INPUT_DTYPE": (35, "remove it, it stops the boot"),
}


def advice_on_flag(flag: str) -> str:
    return REMOVED_FLAGS.get(flag, "check whether a newer flag replaces it")


def dead_settings(launch: Launch) -> list[str]:
    """What the launch carries that vLLM has dropped, judged without an install."""
    notes = [
        f"--{flag} is gone{' in vLLM 0.35' if flag in _GONE_IN_35 else ''}: {REMOVED_FLAGS[flag]}."
        for flag in launch.args
        if flag in REMOVED_FLAGS
    ]
    return notes + dead_variables(launch, minor=None)


def dead_variables(launch: Launch, minor: int | None) -> list[str]:
    return [
        f"{name} is not read from vLLM 0.{since} on: {fix}."
        for name, (since, fix) in _REMOVED_VARIABLES.items()
        if name in launch.env and (minor is None or minor >= since)
    ]
