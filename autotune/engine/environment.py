"""The environment that a trial's server gets."""

import contextlib
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from secrets import token_urlsafe

from autotune.hardware.gpus import Gpu
from autotune.launch.launch import Launch
from autotune.launch.secret_signs import is_harmless
from autotune.launch.variables import is_setting
from autotune.writing import write_file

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
API_KEY = "VLLM_API_KEY"
# The study chooses the key and the GPUs, reads the log itself, and never opens the debugging routes.
NOT_FOR_TRIALS = (
    API_KEY,
    "VLLM_SERVER_DEV_MODE",
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_VISIBLE_DEVICES",
    "VLLM_PORT",
    "VLLM_CONFIGURE_LOGGING",
    "VLLM_LOGGING_CONFIG_PATH",
)
READ_AFTER_IMPORTING = ("VLLM_TEST_FORCE_FP8_MARLIN", "VLLM_NVFP4_GEMM_BACKEND")
"""Variables that vLLM reads only as it loads a model, so servers that differ in them can share one import."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "autotune"


def flash_attention_cache() -> dict[str, str]:
    """The variables that make FlashAttention 4 keep its kernels on disk. Otherwise every boot builds them again."""
    folder = cache_folder() / "flash-attention"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    variables = {"FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "1", "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": str(folder)}
    return variables if os.access(folder, os.W_OK) else {}


def trial_key(launch: Launch, secrets: dict[str, str]) -> str:
    """A trial's API key, or empty. It has one if the launch does, and whenever it listens on a container's network."""
    key = secrets.get(API_KEY, "")
    if key and key.isascii() and key.isprintable():
        return key
    in_network = launch.container and not launch.container.on_host_network
    return _own_key() if in_network or API_KEY in launch.withheld else ""


@functools.cache
def _own_key() -> str:
    """A generated API key. It is cached on disk, since up to vLLM 0.26 a new key means a new compilation."""
    path, key = cache_folder() / "trial-key", token_urlsafe()
    with contextlib.suppress(OSError):
        if path.exists():
            return path.read_text()
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, key, 0o600)
    return key


def trial_env(launch: Launch, secrets: dict[str, str]) -> dict[str, str]:
    """The launch's own variables, as a trial has them."""
    env = {name: v for name, v in (launch.env | secrets | QUIET_AND_LOCAL).items() if name not in NOT_FOR_TRIALS}
    return env | ({API_KEY: key} if (key := trial_key(launch, secrets)) else {})


def server_env(launch: Launch, gpus: Sequence[Gpu], secrets: dict[str, str]) -> dict[str, str]:
    """The environment of the process that is started on the host: vLLM itself, or its container runtime."""
    inherited = {
        name: value for name, value in os.environ.items() if name not in NOT_FOR_TRIALS and not name.startswith("RAY_")
    }
    if launch.container:
        return inherited | secrets | {API_KEY: trial_key(launch, secrets)}
    # The shell's settings reach a trial only as part of its launch, which is what is exported.
    inherited = {name: v for name, v in inherited.items() if not (is_setting(name) and is_harmless(name, v))}
    # In bus order, CUDA numbers the cards as NVML does.
    devices = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(str(g.index) for g in gpus)}
    env = inherited | trial_env(launch, secrets) | devices
    if launch.activate:
        env["PATH"] = f"{Path(launch.activate).parent}:{env.get('PATH', os.defpath)}"
    return env
