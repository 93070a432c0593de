"""A Ray cluster as a pool of seats.

Each GPU has one actor for the whole study, which keeps other Ray jobs off it. Trials are admitted by the
driver, because Ray would let small ones overtake wide ones and knows nothing of links between GPUs.
"""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from autotune.engine.install import Install
from autotune.errors import InputError
from autotune.execution import ray_start
from autotune.execution.pool import Pool, Seat
from autotune.execution.ray_worker import Worker
from autotune.hardware.checkpoint import Checkpoint
from autotune.hardware.gpus import Gpu
from autotune.launch.launch import Launch

_START_SECONDS = 300


@dataclass(frozen=True)
class _Post:
    actor: Any
    node: str
    gpu: Gpu | None
    distances: dict[int, int]


class _ClusterPool(Pool):
    def close(self) -> None:
        import ray

        try:
            super().close()
        finally:
            ray.shutdown()


class Cluster:
    """Ray is imported inside each method: its settings must be in place first."""

    def __init__(self, gpus: int) -> None:
        """With no GPUs, each node's CPU is one seat."""
        import ray

        nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
        actors = [_start_actor(None, on_gpu=True) for _ in range(gpus)] or [_start_actor(node, False) for node in nodes]
        try:
            places = ray.get([actor.whereabouts.remote() for actor in actors], timeout=_START_SECONDS)
        except ray.exceptions.RayError as error:
            ray.shutdown()
            reason = str(error).strip().splitlines()[-1]
            raise InputError(
                f"Ray's workers did not start ({reason}). Every node needs this version of autotune."
            ) from None
        posts = [_Post(actor, *place) for actor, place in zip(actors, places, strict=True)]
        self._posts = sorted(posts, key=lambda post: (post.node, post.gpu.index if post.gpu else 0))

    @classmethod
    def local(cls, gpus: Sequence[Gpu]) -> "Cluster":
        ray_start.start_local(gpus)
        return cls(len(gpus))

    @classmethod
    def join(cls, address: str, on_cpu: bool) -> "Cluster":
        ray_start.join(address)
        import ray

        total, free = (int(ask().get("GPU", 0)) for ask in (ray.cluster_resources, ray.available_resources))
        if total and not free and not on_cpu:
            raise InputError(f"--ray-address {address}: other jobs hold all {total} GPUs. Try again when one is free.")
        return cls(0 if on_cpu else free)

    def gpus(self) -> list[Gpu]:
        return [post.gpu for post in self._posts if post.gpu]

    def widest(self) -> int:
        return max(Counter(post.node for post in self._posts).values())

    def keep(self, gpus: Sequence[Gpu]) -> None:
        """An actor ends with its last handle, and its GPU goes back to the cluster."""
        self._posts = [post for post in self._posts if post.gpu is None or post.gpu in gpus]

    def survey(self, launch: Launch, secrets: dict[str, str]) -> tuple[Launch, Install, Checkpoint]:
        import ray

        firsts = {post.node: post for post in reversed(self._posts)}.values()
        answers = ray.get([p.actor.call.remote("survey", launch, [p.gpu] if p.gpu else [], secrets) for p in firsts])
        if problem := next((answer for answer in answers if isinstance(answer, Exception)), None):
            raise problem
        if len(builds := {f"{install.version} {install.image_id[:19]}".strip() for _, install, _ in answers}) > 1:
            raise InputError(
                f"The cluster's nodes have different vLLM builds ({', '.join(sorted(builds))}). Give them one."
            )
        return cast(tuple[Launch, Install, Checkpoint], answers[0])

    def pool(self, install: Install, secrets: dict[str, str], patience: float) -> Pool:
        import ray

        from autotune.execution.ray_bench import RayBench

        def opened(actor: Any) -> Any:
            ray.wait([actor.open.remote(install, secrets, patience)], timeout=_START_SECONDS)
            return actor

        def replacement(post: _Post) -> Any:
            return opened(_start_actor(post.node, on_gpu=post.gpu is not None))

        def reachable(node: str) -> bool:
            return any(entry["NodeID"] == node and entry["Alive"] for entry in ray.nodes())

        several = len({post.node for post in self._posts}) > 1
        seats = [
            Seat(
                RayBench(opened(post.actor), functools.partial(replacement, post)),
                post.gpu,
                post.node if several else "",
                post.distances,
                functools.partial(reachable, post.node),
            )
            for post in self._posts
        ]
        return _ClusterPool(seats, parallel=True)


def _start_actor(node: str | None, on_gpu: bool) -> Any:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    placement = NodeAffinitySchedulingStrategy(node, soft=False) if node else "DEFAULT"
    # Beside a long call there must be room to ask for its phase and to cancel it.
    options = {"num_cpus": 0, "num_gpus": int(on_gpu), "max_concurrency": 3, "scheduling_strategy": placement}
    return cast(Any, ray.remote(Worker)).options(**options).remote()
