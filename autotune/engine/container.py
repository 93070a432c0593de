"""Trials in docker or podman."""

import contextlib
import functools
import json
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from autotune.engine.environment import API_KEY, HOOKS, NOT_FOR_TRIALS, cache_folder, trial_env
from autotune.errors import InputError
from autotune.hardware.gpus import Gpu
from autotune.launch.container_command import entry_words
from autotune.launch.launch import Container, Launch

HOOKS_INSIDE = "/autotune/hooks"
HOOKS_MOUNT = f"{HOOKS}:{HOOKS_INSIDE}:ro,z"
CONTROL_INSIDE = "/autotune/control"
LABEL = "autotune.trial"
NETWORK = "autotune-trials"
_ANSWER_SECONDS, _PULL_SECONDS = 60, 3600
# What the official image fills as it compiles and downloads.
_CACHES = (".cache/vllm", ".cache/flashinfer", ".cache/huggingface", ".triton")


def with_runtime(launch: Launch) -> Launch:
    """The launch with a container runtime: its own, else one that has the image, else the first that is installed."""
    if (container := launch.container) is None:
        return launch
    wanted = [container.runtime] if container.runtime else ["docker", "podman"]
    if not (installed := list(filter(shutil.which, wanted))):
        raise InputError(f"The image {container.image} needs {' or '.join(wanted)}, which is not on PATH. Install it.")
    having = (name for name in installed if not run_runtime([name, "image", "inspect", container.image]).returncode)
    return launch.but(container=container.but(runtime=next(having, installed[0])))


def image_id(container: Container) -> str:
    """The digest of the image, which a study keeps to because tags such as `latest` move."""
    inspect = [container.runtime, "image", "inspect", "--format", "{{.Id}}", container.image]
    if (answer := run_runtime(inspect)).returncode:
        pulled = run_runtime([container.runtime, "pull", container.image], _PULL_SECONDS)
        if (answer := run_runtime(inspect)).returncode:
            raise InputError(f"The image {container.image} cannot be found or pulled: {pulled.stderr.strip()}")
    return answer.stdout.strip()


def with_shared_memory(container: Container) -> Container:
    """The container with enough shared memory for vLLM's workers. A runtime's default of 64 MB is too little."""
    if any(option[0] in ("--ipc", "--shm-size") for option in container.options):
        return container
    return container.but(options=(*container.options, ("--shm-size", "8g")))


def run_command(
    launch: Launch,
    words: list[str],
    gpus: Sequence[Gpu],
    secrets: dict[str, str],
    image: str,
    extra: Sequence[str] = (),
) -> list[str]:
    """The command that runs `vllm WORDS` in a container that removes itself."""
    container = launch.container
    assert container
    program = container.runtime
    argv = [program, "run", "--rm", "--label", LABEL, *extra, *_devices(program, gpus)]
    # A trial joins none of the user's networks, where other containers could reach it.
    kept = [o for o in with_shared_memory(container).options if o[0] != "--network" or container.on_host_network]
    argv += [word for option in kept for word in option]
    for mount in (*container.mounts, *_cache_mounts(container, launch.env)):
        argv += ["--volume", mount]
    # A secret is named only, so that the process list does not show it.
    for name, value in trial_env(launch, secrets).items():
        argv += ["--env", name if name in (*secrets, API_KEY) else f"{name}={value}"]
    for name in {*container.passed_env, *launch.withheld}.difference(NOT_FOR_TRIALS):
        argv += ["--env", name]
    entry, *rest = entry_words(launch, explicit=True)
    return [*argv, "--entrypoint", entry, image, *rest, *words]


def trial_options(container: Container, name: str, port: int, control: Path) -> list[str]:
    options = ["--name", name, "--volume", HOOKS_MOUNT, "--volume", f"{control}:{CONTROL_INSIDE}:z"]
    if container.on_host_network:
        return options
    return [*options, *_own_network(container.runtime), "--publish", f"127.0.0.1:{port}:{port}"]


@functools.cache
def _own_network(program: str) -> list[str]:
    """The options that put a trial on a network for trials only. If none can be made, its API key guards it."""
    isolated = "isolate=true" if program == "podman" else "com.docker.network.bridge.enable_icc=false"
    for words in (["create", "--opt", isolated], ["inspect"], ["create"]):
        if not run_runtime([program, "network", *words, NETWORK]).returncode:
            return ["--network", NETWORK]
    return []


def removal_command(container: Container, name: str) -> list[str]:
    program = container.runtime
    return [program, "rm", "--force", *(["--time", "0"] if program == "podman" else []), name]


def remove(command: list[str]) -> None:
    if command:
        with contextlib.suppress(InputError):
            run_runtime(command)


def container_of(pid: int) -> tuple[str, str] | None:
    """The runtime and name of the container that a process is in, if it is in one."""
    try:
        groups = Path(f"/proc/{pid}/cgroup").read_text()
    except OSError:
        return None
    for program in filter(shutil.which, ("docker", "podman")):
        listing = run_runtime([program, "ps", "--no-trunc", "--format", "{{.ID}} {{.Names}}"]).stdout
        for identifier, _, name in (line.partition(" ") for line in listing.splitlines()):
            if identifier in groups:
                return program, name
    return None


def _devices(program: str, gpus: Sequence[Gpu]) -> list[str]:
    if any(gpu.wsl for gpu in gpus):
        # WSL2 gives a container all GPUs or none, so CUDA must choose among them.
        everything = ["--device", "nvidia.com/gpu=all"] if program == "podman" else ["--gpus", "all"]
        return [*everything, "--env", f"CUDA_VISIBLE_DEVICES={','.join(gpu.uuid for gpu in gpus)}"]
    if program == "podman":
        return [word for gpu in gpus for word in ("--device", f"nvidia.com/gpu={gpu.index}")]
    return ["--gpus", json.dumps("device=" + ",".join(gpu.uuid for gpu in gpus))] if gpus else []


def _cache_mounts(container: Container, env: dict[str, str]) -> list[str]:
    """Mounts for the caches that the user does not mount, without which every trial would download and compile anew."""
    mounted = [Path(mount.split(":")[1]) for mount in container.mounts if ":" in mount]
    for path in (path for path in mounted if f"{path}:{path}" in container.mounts and not path.exists()):
        path.mkdir(parents=True)  # It is a cache of the launch's own, and podman makes none.
    mounts = []
    user = next((option[1].partition(":")[0] for option in container.options if option[0] == "--user"), "root")
    is_root, folder = user in ("root", "0"), cache_folder() / "containers"
    for target in (Path(env.get("HOME", "/root" if is_root else "/home/vllm"), cache) for cache in _CACHES):
        if not any(target.is_relative_to(path) or path.is_relative_to(target) for path in mounted):
            source = folder / ("" if is_root else f"user-{user}") / target.name.lstrip(".")
            source.mkdir(parents=True, exist_ok=True)
            if not is_root:  # That user must write there, and the folder above keeps the host's other users out.
                source.parent.chmod(0o700)
                source.chmod(0o777)
            mounts.append(f"{source}:{target}:z")
    return mounts


def run_runtime(argv: list[str], seconds: float = _ANSWER_SECONDS) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(argv, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise InputError(f"`{' '.join(argv[:3])}` did not end within {seconds:.0f} s. Check that it works.") from None
