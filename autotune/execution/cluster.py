"""A Ray cluster as a pool of slots.

Each GPU has one actor for the whole study, which keeps other Ray jobs off it. Trials are admitted by the
driver, because Ray would let small ones overtake wide ones and knows nothing of links between GPUs.
"""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from autotune.engine.deployment import Deployment
from autotune.engine.install import Install
from autotune.engine.questions import Values
from autotune.errors import BusyError, InputError
from autotune.execution import ray_start
from autotune.execution.pool import Pool, Slot
from autotune.execution.probe import Probed
from autotune.execution.ray_actor import WorkerActor
from autotune.hardware.gpus import Gpu
from autotune.launch.launch import Launch

_START_SECONDS = 300


@dataclass(frozen=True)
class _Placed:
    actor: Any
    node: str
    gpu: Gpu | None
    distances: dict[int, int]


class _ClusterPool(Pool):
    def lost_nodes(self) -> set[str]:
        import ray

        return {slot.node for slot in self.slots} - {node["NodeID"] for node in ray.nodes() if node["Alive"]}

    def close(self) -> None:
        try:
            super().close()
        finally:
            ray_start.shutdown()


class Cluster:
    """The study's actors on a Ray cluster. Ray is imported inside each method: its settings must be in place first."""

    def __init__(self, gpus: int) -> None:
        """Start an actor on each of `gpus` GPUs. With no GPUs, each node's CPU is one slot."""
        import ray

        nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
        actors = [_start_actor(None, on_gpu=True) for _ in range(gpus)] or [_start_actor(node, False) for node in nodes]
        try:
            places = ray.get([actor.whereabouts.remote() for actor in actors], timeout=_START_SECONDS)
        except ray.exceptions.RayError as error:
            ray_start.shutdown()
            reason = str(error).strip().splitlines()[-1]
            raise InputError(
                f"Ray's workers did not start ({reason}). Every node needs this version of autotune."
            ) from None
        actors = [_Placed(actor, *place) for actor, place in zip(actors, places, strict=True)]
        self._actors = sorted(actors, key=lambda placed: (placed.node, placed.gpu.index if placed.gpu else 0))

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
            raise BusyError(f"--ray-address {address}: other jobs hold all {total} GPUs. Add --wait to wait for one.")
        return cls(0 if on_cpu else free)

    def gpus(self) -> list[Gpu]:
        return [placed.gpu for placed in self._actors if placed.gpu]

    def widest(self) -> int:
        return max(Counter(placed.node for placed in self._actors).values())

    def keep(self, gpus: Sequence[Gpu]) -> None:
        """Release all GPUs but these to the cluster, by dropping their actors' handles, which ends the actors."""
        self._actors = [placed for placed in self._actors if placed.gpu is None or placed.gpu in gpus]

    def probe(self, launch: Launch, secrets: dict[str, str], drafts: tuple[str, ...]) -> Probed:
        import ray

        firsts = {placed.node: placed for placed in reversed(self._actors)}.values()
        answers = ray.get(
            [p.actor.call.remote("probe", launch, [p.gpu] if p.gpu else [], secrets, drafts) for p in firsts]
        )
        if problem := next((answer for answer in answers if isinstance(answer, Exception)), None):
            raise problem
        installs = [answer.install for answer in answers]
        if len(builds := {f"{install.version} {install.image_id[:19]}".strip() for install in installs}) > 1:
            raise InputError(
                f"The cluster's nodes have different vLLM builds ({', '.join(sorted(builds))}). Give them one."
            )
        return cast(Probed, answers[0])

    def dry_run(self, deployment: Deployment, values: Values, secrets: dict[str, str]) -> tuple[Deployment, list[str]]:
        import ray

        answer = ray.get(self._actors[0].actor.call.remote("dry_run", deployment, values, secrets))
        if isinstance(answer, Exception):
            raise answer
        return cast(tuple[Deployment, list[str]], answer)

    def pool(self, install: Install, secrets: dict[str, str], patience: float) -> Pool:
        import ray

        from autotune.execution.ray_worker import RayWorker

        def opened(actor: Any) -> Any:
            ray.wait([actor.open.remote(install, secrets, patience)], timeout=_START_SECONDS)
            return actor

        def replacement(placed: _Placed) -> Any:
            return opened(_start_actor(placed.node, on_gpu=placed.gpu is not None))

        several = len({placed.node for placed in self._actors}) > 1
        slots = [
            Slot(
                RayWorker(opened(placed.actor), functools.partial(replacement, placed)),
                placed.gpu,
                placed.node,
                placed.distances,
                several,
            )
            for placed in self._actors
        ]
        return _ClusterPool(slots, parallel=True)


def _start_actor(node: str | None, on_gpu: bool) -> Any:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    placement = NodeAffinitySchedulingStrategy(node, soft=False) if node else "DEFAULT"
    # Beside a long call there must be room to ask for its phase and to cancel it.
    options = {"num_cpus": 0, "num_gpus": int(on_gpu), "max_concurrency": 3, "scheduling_strategy": placement}
    # Ray lowers its workers' priority, and the server would be measured with less of the host than it gets in use.
    runtime = {"env_vars": {"RAY_worker_niceness": "0"}}
    return cast(Any, ray.remote(WorkerActor)).options(**options, runtime_env=runtime).remote()
