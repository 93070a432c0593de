"""A launch on chosen GPUs, or as several servers that each have their own GPUs and port."""

import re
from collections.abc import Sequence

from autotune.launch.launch import Launch
from autotune.launch.variables import DEVICE_VARIABLES


def on_gpus(launch: Launch, gpus: Sequence[str], by_cuda: bool) -> Launch:
    """The launch on just these GPUs. With `by_cuda`, a container gets all GPUs, and CUDA chooses."""
    inside, listed = launch.container, ",".join(gpus)
    env = {name: value for name, value in launch.env.items() if name not in DEVICE_VARIABLES}
    if gpus and (by_cuda or not inside):
        env |= {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": listed}
    return launch.but(env=env, container=inside and inside.but(gpus="all" if by_cuda else listed))


def as_replica(launch: Launch, index: int) -> Launch:
    """The launch as replica number `index`. The replicas' ports count up from the launch's own."""
    inside, args = launch.container, dict(launch.args)
    # On the host's network a container publishes nothing, and vLLM's own port is the host's.
    ports = inside.ports if inside and not inside.on_host_network else ()
    if "uds" in args:
        args["uds"] = f"{args['uds']}.{index}"
    elif not ports:
        args["port"] = (port if type(port := args.get("port")) is int else 8000) + index
    if inside:
        shifted = tuple(_shifted(port, index) for port in ports)
        inside = inside.but(name=inside.name and f"{inside.name}-{index}", ports=shifted)
    return launch.but(args=args, container=inside)


def _shifted(published: str, by: int) -> str:
    """`[address:]host:container` with `by` added to the host's port."""
    return re.sub(r"([0-9]+)(?=:[0-9]+(/\w+)?$)", lambda port: str(int(port[1]) + by), published)
