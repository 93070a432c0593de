"""Which GPUs a study uses."""

import contextlib
import os
from collections.abc import Sequence

import psutil

from autotune.engine.container import container_of
from autotune.errors import BusyError, InputError
from autotune.hardware.gpus import Gpu, compute_pids, find_gpus
from autotune.launch.launch import Launch, counted_gpus
from autotune.launch.replicas import on_gpus
from autotune.launch.variables import DEVICE_VARIABLES
from autotune.units import GIB

# A desktop takes up to this much of a card. A repair makes room for that; more means another workload.
_DESKTOP_SHARE = 0.15


def named_gpus(option: str | None, launch: Launch, present: list[Gpu]) -> tuple[list[Gpu], bool]:
    """The GPUs to consider, and whether each was named, so that a busy one cannot just be skipped."""
    if option == "none":
        return [], True
    if option not in (None, "all"):
        return find_gpus(option or "", present), True
    own = _launch_devices(launch, present) if option is None else None
    if option is None and "device-ids" in launch.args and present:
        # They count among the visible devices.
        visible = [gpu.but(index=position) for position, gpu in enumerate(own or present)]
        own = [
            (own or present)[gpu.index] for gpu in find_gpus(str(launch.args["device-ids"]), visible, "--device-ids")
        ]
    if own is not None:
        return own, True
    if option == "all" and not present:
        raise InputError("--gpu all: no NVIDIA GPU was found. Check nvidia-smi, or use --gpu none for the CPU.")
    preset = os.environ.get("CUDA_VISIBLE_DEVICES")
    if preset in ("", "-1") and option is None:
        return [], True
    return (find_gpus(preset, present, "CUDA_VISIBLE_DEVICES") if preset and present else present), False


def usable_gpus(gpus: list[Gpu], named: bool, share: float | None, notices: list[str]) -> list[Gpu]:
    """The GPUs that are free, and of one type. `share` is the launch's own memory share, if it has one."""
    busy = [gpu for gpu in gpus if gpu.free_bytes / gpu.total_bytes < min(share or 1, 1 - _DESKTOP_SHARE)]
    if busy and (named or busy == gpus):
        raise BusyError(_why_busy(busy[0]))
    notices += [f"GPU {gpu.index} is busy, and is left out." for gpu in busy]
    return of_one_model([gpu for gpu in gpus if gpu not in busy], notices)


def of_one_model(gpus: list[Gpu], notices: list[str]) -> list[Gpu]:
    """The GPUs of the type with the most memory in all, since different cards cannot be ranked together."""
    models = {gpu.name: [other for other in gpus if other.name == gpu.name] for gpu in gpus}
    kept = max(models.values(), key=lambda cards: sum(card.total_bytes for card in cards), default=[])
    if len(models) > 1:
        others = ", ".join(f"{gpu.index} ({gpu.name})" for gpu in gpus if gpu not in kept)
        notices.append(f"A study uses one GPU model, here the {kept[0].name}. Left out: GPU {others}.")
    return kept


def on_cards(launch: Launch, gpus: Sequence[Gpu]) -> Launch:
    wsl = any(gpu.wsl for gpu in gpus)
    return on_gpus(launch, [gpu.uuid if wsl else str(gpu.index) for gpu in gpus], by_cuda=wsl)


def names_cards(launch: Launch) -> bool:
    """Whether the launch chooses its GPUs itself, and does not just take all or a number of them."""
    named = [
        *(launch.env.get(name, "") for name in DEVICE_VARIABLES),
        launch.container.gpus if launch.container else "",
    ]
    return any(cards not in ("", "all") and not cards.startswith("count=") for cards in named)


def with_enough_gpus(launch: Launch, needed: Sequence[Gpu]) -> Launch:
    """The launch with these GPUs, if it names fewer than a trial needs."""

    def too_few(named: str) -> bool:
        count = counted_gpus(named) or named.count(",") + 1
        return named not in ("", "all") and count < len(needed)

    numbers = ",".join(str(gpu.index) for gpu in needed)
    env = {name: value for name, value in launch.env.items() if name in DEVICE_VARIABLES and too_few(value)}
    launch = launch.but(env=launch.env | dict.fromkeys(env, numbers))
    if not launch.container:
        return launch
    if too_few(launch.container.gpus):
        launch = launch.but(container=launch.container.but(gpus=numbers))
    # A container numbers the GPUs that it was given from zero.
    inside = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(needed))))} if "CUDA_VISIBLE_DEVICES" in env else {}
    return launch.but(env=launch.env | inside)


def with_wsl_devices(launch: Launch, used: Sequence[Gpu]) -> Launch:
    """The launch with its choice of GPUs made through CUDA under WSL2, which gives a container all GPUs or none."""
    if not (launch.container and any(gpu.wsl for gpu in used)) or launch.container.gpus in ("", "all"):
        return launch
    return on_cards(launch, used)


def _launch_devices(launch: Launch, present: list[Gpu]) -> list[Gpu] | None:
    visible = present
    given = launch.container and (launch.container.gpus or launch.env.get("NVIDIA_VISIBLE_DEVICES", ""))
    if given and given != "all" and present:
        count = counted_gpus(given)
        visible = find_gpus(given, present, "The launch's GPUs") if count is None else present[:count]
    if (listed := launch.env.get("CUDA_VISIBLE_DEVICES")) and present:
        # A container numbers the GPUs that it was given from zero.
        inside = [gpu.but(index=position) for position, gpu in enumerate(visible)]
        return [visible[gpu.index] for gpu in find_gpus(listed, inside, "The launch's CUDA_VISIBLE_DEVICES")]
    return None if visible is present else visible


def _why_busy(gpu: Gpu) -> str:
    state = f"GPU {gpu.index} is busy: {gpu.free_bytes / GIB:.1f} of {gpu.total_bytes / GIB:.1f} GiB are free."
    for pid in compute_pids(gpu):
        if held_by := container_of(pid):
            return f"{state} The container {held_by[1]} holds it; stop that with: {held_by[0]} stop {held_by[1]}"
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            state += f" Process {pid} ({process.name()}, of user {process.username()}) uses it."
    if "Process" not in state:
        state += " What holds it cannot be seen from here; nvidia-smi on the host shows it."
    return f"{state} Stop that, add --wait to start once the GPU is free, or choose another with --gpu."
