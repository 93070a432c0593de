"""A Ray cluster on loopback, with each node in a process group of its own."""

import contextlib
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.processes import has_ended, kill_group
from tests.rig import wait_for

LOCAL_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "disabled"}
WITH_TOKEN = LOCAL_ONLY | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "made-up-for-this-test"}
QUICK_TO_NOTICE = {
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_failure_threshold": "3",
}
# `ray start` refuses a second node under the setting that keeps Ray on loopback, so it is started as a library.
SECOND_NODE = """
import sys, time
from ray._private.node import Node
from ray._private.parameter import RayParams
options = RayParams(
    gcs_address=f"127.0.0.1:{sys.argv[1]}", node_ip_address="127.0.0.1", num_cpus=0, num_gpus=int(sys.argv[2]),
    object_store_memory=80 * 2**20, dashboard_agent_listen_port=0,
)
node = Node(options, head=False)
print("runtime started")
time.sleep(3600)
"""


@contextlib.contextmanager
def cluster(envs, gpus_each, settings=LOCAL_ONLY):
    """Yields the address and one process for each environment, the head first."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    nodes = []
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home, contextlib.ExitStack() as stack:
        # With this file in HOME, Ray does not ask cloud metadata addresses where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        for number, env in enumerate(envs):
            head = [Path(sys.executable).with_name("ray"), "start", "--block", "--head", f"--port={port}"]
            head += ["--include-dashboard=false", f"--temp-dir={home}/ray", "--disable-usage-stats"]
            head += [f"--num-gpus={gpus_each}", "--num-cpus=0", f"--object-store-memory={80 * 2**20}"]
            head += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
            log = Path(home, f"node-{number}.log")
            node = subprocess.Popen(
                [sys.executable, "-c", SECOND_NODE, str(port), str(gpus_each)] if number else head,
                env=env | settings | QUICK_TO_NOTICE | {"HOME": home, "PYTHONUNBUFFERED": "1"},
                stdout=stack.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            nodes.append(node)
            stack.callback(kill_group, node)
            wait_for(lambda log=log, node=node: "runtime started" in log.read_text() or has_ended(node))
            assert not has_ended(node), log.read_text()
        yield f"127.0.0.1:{port}", nodes
