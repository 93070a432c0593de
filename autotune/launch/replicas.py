"""One launch as several servers, each on its own GPUs and port."""

import re
from collections.abc import Sequence

from autotune.launch.launch import Launch
from autotune.launch.variables import DEVICE_VARIABLES


def as_replicas(launch: Launch, groups: Sequence[Sequence[str]], by_cuda: bool) -> list[Launch]:
    """The ports count up from the launch's own. With `by_cuda`, a container gets all GPUs, and CUDA chooses."""
    return [_replica(launch, index, ",".join(gpus), by_cuda) for index, gpus in enumerate(groups)]


def _replica(launch: Launch, index: int, gpus: str, by_cuda: bool) -> Launch:
    inside, args = launch.container, dict(launch.args)
    env = {name: value for name, value in launch.env.items() if name not in DEVICE_VARIABLES}
    if gpus and (by_cuda or not inside):
        env |= {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": gpus}
    if "uds" in args:
        args["uds"] = f"{args['uds']}.{index}"
    elif not (inside and inside.ports) or inside.on_host_network:
        args["port"] = (port if type(port := args.get("port")) is int else 8000) + index
    if inside:
        inside = inside.but(
            name=inside.name and f"{inside.name}-{index}",
            # The host's network publishes nothing.
            ports=() if inside.on_host_network else tuple(_shifted(port, index) for port in inside.ports),
            gpus="all" if by_cuda else gpus,
        )
    return launch.but(args=args, env=env, container=inside)


def _shifted(published: str, by: int) -> str:
    """It moves the host's port in `[address:]host:container`."""
    return re.sub(r"([0-9]+)(?=:[0-9]+(/\w+)?$)", lambda port: str(int(port[1]) + by), published)
