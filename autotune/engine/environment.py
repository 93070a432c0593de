"""The environment that a trial's server gets."""

import os
from collections.abc import Sequence
from pathlib import Path

from autotune.hardware.gpus import Gpu
from autotune.launch.launch import Launch

HOOKS = Path(__file__).with_name("hooks")

# None of these is part of vLLM's compile key, so the user's own cache serves the trials and the reverse.
QUIET_AND_LOCAL = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_LEVEL": "INFO",
    "NO_COLOR": "1",
    "PYTHONUNBUFFERED": "1",
}
# The study chooses the GPUs and reads the log itself. Its servers are on loopback and take no key.
NOT_FOR_TRIALS = (
    "VLLM_API_KEY",
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_VISIBLE_DEVICES",
    "VLLM_PORT",
    "VLLM_CONFIGURE_LOGGING",
    "VLLM_LOGGING_CONFIG_PATH",
)
READ_AFTER_IMPORTING = ("VLLM_TEST_FORCE_FP8_MARLIN", "VLLM_NVFP4_GEMM_BACKEND")
"""vLLM looks at these only as it loads a model, so servers that differ in them can share one import."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "autotune"


def trial_env(launch: Launch, secrets: dict[str, str]) -> dict[str, str]:
    """The launch's own variables, as a trial has them."""
    env = launch.env | secrets | QUIET_AND_LOCAL
    return {name: value for name, value in env.items() if name not in NOT_FOR_TRIALS}


def server_env(launch: Launch, gpus: Sequence[Gpu], secrets: dict[str, str]) -> dict[str, str]:
    """For the process that is started on the host: vLLM itself, or its container runtime."""
    inherited = {
        name: value for name, value in os.environ.items() if name not in NOT_FOR_TRIALS and not name.startswith("RAY_")
    }
    if launch.container:
        return inherited | secrets
    # In bus order, CUDA numbers the cards as NVML does.
    devices = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(str(g.index) for g in gpus)}
    env = inherited | trial_env(launch, secrets) | devices
    if launch.activate:
        env["PATH"] = f"{Path(launch.activate).parent}:{env.get('PATH', os.defpath)}"
    return env
