"""The machine that a study runs on: its GPUs, its vLLM, and the workers on it."""

import contextlib
import functools
import itertools
import shlex
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.engine import knobs
from autotune.engine.deployment import Deployment
from autotune.engine.install import Install
from autotune.engine.questions import Values
from autotune.engine.spelling import adapt_launch, check_value
from autotune.errors import BusyError, InputError
from autotune.execution.cluster import Cluster
from autotune.execution.local import LocalWorker
from autotune.execution.pool import Pool, Slot
from autotune.execution.probe import Probed, dry_run, probe_host
from autotune.hardware.gpus import Gpu, list_gpus
from autotune.study.setup.definition import Allowance, Definition
from autotune.study.setup.devices import named_gpus, of_one_model, usable_gpus
from autotune.study.setup.gpu_locks import GpuLocks
from autotune.study.setup.plan import values_to_ask

DEFAULT_PATIENCE, _LONGEST_NAP = 300.0, 10
# Most CPUs have no fast bfloat16, compile for minutes, and would give the cache most of their RAM.
_CPU_DEMO_ARGS = {knobs.EAGER: True, "dtype": "float32", knobs.LENGTH: 2048, knobs.KV_BYTES: 1_000_000_000}


@dataclass(frozen=True)
class Machine:
    deployment: Deployment
    open_pool: Callable[[Install, int], Pool]
    """Takes the install to run, and the fewest GPUs that a trial needs."""
    dry_run: Callable[[Deployment, Values], tuple[Deployment, list[str]]]
    importing_ahead: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    """Begins to import vLLM for the first boot, which can take as long as the dry run."""
    waited: float = 0
    """The seconds that it took for the GPUs to come free, which are no part of the budget."""

    def asked(self, definition: Definition, notices: list[str]) -> Deployment:
        """The deployment, with what a dry run of its vLLM says about the model and the definition's space."""
        deployment, unanswered = self.dry_run(self.deployment, values_to_ask(definition, self.deployment))
        notices += unanswered
        return deployment


@dataclass(frozen=True)
class Host:
    """The GPUs that are to be used, here or on a cluster, on which any launch can be looked at."""

    gpus: list[Gpu]
    patience: float
    cluster: Cluster | None = None
    other_cards: bool = False
    waited: float = 0

    def machine(self, definition: Definition, secrets: dict[str, str], notices: list[str]) -> Machine:
        launch, cluster, gpus = definition.launch, self.cluster, self.gpus
        if cluster:
            probed = cluster.probe(launch, secrets, definition.drafts)
            deployment = _deployment(probed, definition, gpus, cluster.widest(), notices)
            asking = functools.partial(cluster.dry_run, secrets=secrets)
            return Machine(deployment, lambda install, _: cluster.pool(install, secrets, self.patience), asking)
        probed = probe_host(launch, gpus, secrets, definition.drafts)
        if gpus and probed.install.cpu_only:
            if definition.gpu:
                raise InputError(
                    f"--gpu {definition.gpu}: vLLM {probed.install.version} is a CPU build. Use --gpu none."
                )
            gpus = []

        def open_pool(install: Install, narrowest: int) -> Pool:
            if len(gpus) >= 2 * narrowest:
                return Cluster.local(gpus).pool(install, secrets, self.patience)
            worker.use(install, secrets)
            return Pool([Slot(worker, gpu) for gpu in gpus] or [Slot(worker)])

        @contextlib.contextmanager
        def importing_ahead() -> Iterator[None]:
            with contextlib.closing(worker):
                if len(gpus) < 2 and not definition.boot_each:  # On more GPUs, Ray's workers may take over.
                    worker.import_ahead(deployment.launch, gpus)
                yield

        worker = LocalWorker(probed.install, secrets, self.patience)
        deployment = _deployment(probed, definition, gpus, len(gpus) or 1, notices)
        deployment = deployment.but(other_cards=bool(gpus) and self.other_cards)
        return Machine(deployment, open_pool, functools.partial(dry_run, secrets=secrets), importing_ahead)


def find_machine(
    definition: Definition,
    allowance: Allowance,
    secrets: dict[str, str],
    notices: list[str],
    locks: GpuLocks | None,
    say: Callable[[str], None] = lambda _: None,
) -> Machine:
    """Find the vLLM and the GPUs for a study. Without `locks` nothing is to run, and a busy GPU is only noted."""
    host = find_host(definition, allowance, notices, locks, say)
    machine = replace(host.machine(definition, secrets, notices), waited=host.waited)
    if locks:
        locks.keep_only(machine.deployment.gpus)
    return machine


def find_host(
    definition: Definition, allowance: Allowance, notices: list[str], locks: GpuLocks | None, say: Callable[[str], None]
) -> Host:
    """Find the GPUs, and wait for busy ones as long as --wait allows."""
    began = time.monotonic()
    for attempt in itertools.count():
        tried, own = time.monotonic(), list[str]()
        try:
            host = (
                _on_cluster(definition, allowance, own)
                if allowance.ray_address
                else _here(definition, allowance, own, locks)
            )
            break
        except BusyError as busy:
            if tried - began >= (allowance.wait or 0):
                raise
            if locks:
                locks.close()
            if not attempt:
                say(f"Waiting: {str(busy).partition('. ')[0]}. The budget begins once the GPU is free.")
            time.sleep(min(0.2 + (tried - began) / 10, _LONGEST_NAP))
    notices += own
    return replace(host, waited=tried - began)


def _here(definition: Definition, allowance: Allowance, notices: list[str], locks: GpuLocks | None) -> Host:
    launch, present = definition.launch, list_gpus()
    gpus, named = named_gpus(definition.gpu, launch, present)
    share = check_value(knobs.SHARE, launch.args.get(knobs.SHARE))
    try:
        gpus = usable_gpus(locks.take(gpus, named, notices) if locks else gpus, named, share, notices)
    except BusyError as busy:
        if locks:
            raise
        notices.append(str(busy))
        gpus = [gpu.but(free_bytes=gpu.total_bytes) for gpu in of_one_model(gpus, notices)]
    if locks:
        locks.keep_only(gpus)
    return Host(gpus, allowance.patience or DEFAULT_PATIENCE, other_cards=len(gpus) < len(present))


def _on_cluster(definition: Definition, allowance: Allowance, notices: list[str]) -> Host:
    if definition.gpu not in (None, "all", "none"):
        raise InputError(f"--gpu {definition.gpu}: on a cluster Ray hands out the GPUs. Use all, or none for CPUs.")
    cluster = Cluster.join(allowance.ray_address or "", on_cpu=definition.gpu == "none")
    share = check_value(knobs.SHARE, definition.launch.args.get(knobs.SHARE))
    cluster.keep(usable_gpus(cluster.gpus(), False, share, notices))
    return Host(cluster.gpus(), allowance.patience or DEFAULT_PATIENCE, cluster)


def check_same_machine(before: Deployment, now: Deployment, folder: Path | None) -> list[str]:
    """Refuses a change that makes old scores incomparable with new ones, and notes a smaller one."""
    changes = [f"the device changed from {before.device} to {now.device}"] * (before.device != now.device)
    if before.install.version != now.install.version:
        changes.append(f"vLLM changed from {before.install.version} to {now.install.version}")
    if not before.checkpoint.is_same_as(now.checkpoint):
        changes.append(f"the files of {before.launch.model} changed")
    if changes:
        raise InputError(
            f"Since this study began, {' and '.join(changes)}, so its scores no longer hold. "
            "Change back to resume it; `autotune show` has the old result. To retune from what it learned:\n"
            f"  {shlex.join(['autotune', 'run', '--after', str(folder)])}"
        )
    smaller = ["The image's tag now names another build"] * (before.install.image_id != now.install.image_id)
    if before.gpus and before.gpus[0].driver != now.gpus[0].driver:
        smaller.append(f"The NVIDIA driver changed from {before.gpus[0].driver} to {now.gpus[0].driver}")
    return [f"{change} since this study began. What it measured before that is kept." for change in smaller]


def _deployment(probed: Probed, definition: Definition, gpus: list[Gpu], widest: int, notices: list[str]) -> Deployment:
    launch = probed.launch
    if definition.demo and not gpus:
        launch = launch.but(args=_CPU_DEMO_ARGS | launch.args)
    if inside := launch.container:
        launch = launch.but(container=inside.but(gpus=inside.gpus * bool(gpus)))
        if networks := [option[1] for option in inside.options if option[0] == "--network" and option[1] != "host"]:
            notices.append(f"Trials do not join the network {networks[0]}, so they cannot reach its other containers.")
    launch, dropped = adapt_launch(launch, probed.install, definition.accepted_flags)
    notices += dropped
    return Deployment(**probed._replace(launch=launch)._asdict(), gpus=gpus, widest=widest)
