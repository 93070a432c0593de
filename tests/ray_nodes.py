"""A Ray cluster on loopback, with each node in a process group of its own."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.rig import wait_for

LOCAL_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "disabled"}
QUICK_TO_NOTICE = {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "1000"}


def kill_node(node):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(node.pid, signal.SIGKILL)
    node.wait()


@contextlib.contextmanager
def cluster(envs, gpus_each):
    """Yields the address and one process for each environment, the head first."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    nodes = []
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home, contextlib.ExitStack() as stack:
        # With this file in HOME, Ray does not ask cloud metadata addresses where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        for number, env in enumerate(envs):
            head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={home}/ray"]
            sizes = [f"--num-gpus={gpus_each}", "--num-cpus=0", f"--object-store-memory={80 * 2**20}"]
            ports = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
            words = [*([f"--address=127.0.0.1:{port}"] if number else head), *sizes, *ports, "--disable-usage-stats"]
            log = Path(home, f"node-{number}.log")
            node = subprocess.Popen(
                [Path(sys.executable).with_name("ray"), "start", "--block", *words],
                env=env | LOCAL_ONLY | QUICK_TO_NOTICE | {"HOME": home, "PYTHONUNBUFFERED": "1"},
                stdout=stack.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            nodes.append(node)
            stack.callback(kill_node, node)
            wait_for(lambda log=log, node=node: "runtime started" in log.read_text() or node.poll() is not None)
            assert node.poll() is None, log.read_text()
        yield f"127.0.0.1:{port}", nodes
