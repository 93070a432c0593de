"""A real vLLM for the benchmarks that need one server."""

import contextlib
import shlex

from autotune.engine.environment import server_env
from autotune.engine.inherited import read_inherited, with_inherited
from autotune.engine.launcher import Launcher
from autotune.engine.server import Hooks, Server
from autotune.hardware.gpus import list_gpus
from autotune.launch.flags import parse_flags
from autotune.launch.launch import Launch
from autotune.study.setup.machine import DEFAULT_PATIENCE

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU_FLAGS = "--enforce-eager --dtype float32 --max-model-len 2048 --kv-cache-memory-bytes 1000000000"


@contextlib.contextmanager
def serving(vllm, model, flags, env=None):
    """Yields the endpoint of a server on the first GPU, or else on the CPU."""
    args = parse_flags([model, *shlex.split(flags)])[1]
    launch = Launch(model=model, args=args, env=env or {}, command=shlex.split(vllm))
    launch = with_inherited(launch, read_inherited(launch), {})
    gpus = list_gpus()[:1]
    server = Server(launch, gpus, {}, Hooks(live_limits=False, profile=False), image="")
    with contextlib.closing(Launcher(server_env(launch, gpus, {}))) as launcher:
        try:
            if failure := server.boot(launcher, patience=DEFAULT_PATIENCE, tick=lambda: None):
                raise SystemExit(f"vLLM did not boot with {flags}: {failure.evidence}")
            yield server.endpoint
        finally:
            server.stop()
