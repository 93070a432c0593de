"""NVIDIA GPUs, as NVML and `nvidia-smi` see and number them."""

import contextlib
import functools
import platform
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil
import pynvml

from autotune.errors import InputError
from autotune.record import Record

# Power brake, and thermal or hardware slow-down. The ordinary power cap is left out: a busy card lives at it.
_THROTTLE_BITS = 0x08 | 0x20 | 0x40 | 0x80
_POWER_CAP_BIT = 0x04
_HOST_SHARE, _HOST_BYTES = 0.15, 6 * 2**30
_STARVING_SHARE, _STARVING_BYTES = 0.03, 2 * 2**30


class Gpu(Record):
    index: int
    uuid: str
    name: str
    total_bytes: int
    free_bytes: int
    sm: int
    """Compute capability: 89 for 8.9."""
    driver: str
    unified: bool = False
    """Whether it shares the host's memory, as the GB10 of a DGX Spark does. Such a host freezes when that runs out."""
    wsl: bool = False
    """Whether the host is WSL2."""

    @property
    def kept_for_host(self) -> float:
        """The bytes that no memory share may take."""
        return max(_HOST_SHARE * self.total_bytes, _HOST_BYTES) if self.unified else 0


class GpuReading(Record):
    """The state of a trial's GPUs at one moment."""

    free_bytes: int | None = None
    """The free memory of the fullest GPU."""
    joules: float | None = None
    clock_mhz: int | None = None
    throttled: bool = False
    processes: int = 0
    """The most compute processes on any one of them."""


def list_gpus() -> list[Gpu]:
    """Every GPU on this host; none where there is no driver."""
    if not _started():
        return []
    # A card that has fallen off the bus keeps its number, and answers nothing.
    return list(filter(None, (_optional(_describe, index) for index in range(pynvml.nvmlDeviceGetCount()))))


def find_gpus(names: str, present: Sequence[Gpu], setting: str = "--gpu") -> list[Gpu]:
    """The GPUs in a comma-separated list of numbers, UUIDs or beginnings of UUIDs."""
    found: dict[int, Gpu] = {}
    for name in (part.strip().lower() for part in names.split(",")):
        matches = [
            gpu
            for gpu in present
            if name == str(gpu.index) or (name.startswith("gpu-") and gpu.uuid.lower().startswith(name))
        ]
        if len(matches) != 1:
            listing = ", ".join(f"{gpu.index} ({gpu.name})" for gpu in present)
            fix = f"This host has: {listing}." if present else "No NVIDIA GPU was found; use --gpu none."
            raise InputError(f"{setting} {names}: there is no single GPU {name!r}. {fix}")
        found[matches[0].index] = matches[0]
    return list(found.values())


def read_gpus(gpus: Sequence[Gpu]) -> GpuReading:
    """Read the state of these GPUs. The reading is empty if a card is lost: its server's failure will say so."""
    handles = [_optional(pynvml.nvmlDeviceGetHandleByIndex, gpu.index) for gpu in gpus if _started()]
    if not handles or None in handles:
        return GpuReading()
    millijoules = [_optional(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle) for handle in handles]
    return GpuReading(
        free_bytes=min(_memory(handle)[1] for handle in handles),
        joules=sum(millijoules) / 1000 if all(millijoules) else None,
        clock_mhz=_optional(pynvml.nvmlDeviceGetClockInfo, handles[0], pynvml.NVML_CLOCK_SM),
        throttled=any(map(_throttled, handles)),
        processes=max(len(_pids(handle)) for handle in handles),
    )


def starved_host(gpus: Sequence[Gpu]) -> int | None:
    """The bytes that the host has left, if these GPUs share its memory and have nearly used it up."""
    if not any(gpu.unified for gpu in gpus):
        return None
    host = psutil.virtual_memory()
    return host.available if host.available < max(_STARVING_SHARE * host.total, _STARVING_BYTES) else None


def compute_pids(gpu: Gpu) -> list[int]:
    return _pids(pynvml.nvmlDeviceGetHandleByIndex(gpu.index))


def device_file(gpu: Gpu) -> Path | None:
    """The GPU's device file, or None if it has none, as on WSL2."""
    minor = _optional(pynvml.nvmlDeviceGetMinorNumber, pynvml.nvmlDeviceGetHandleByIndex(gpu.index))
    return None if minor is None else Path(f"/dev/nvidia{minor}")


def link_distance(one: Gpu, other: Gpu) -> int:
    """The distance between two GPUs: 0 for NVLink, else NVML's level of their common PCIe ancestor. Lower is closer."""
    handles = [pynvml.nvmlDeviceGetHandleByIndex(gpu.index) for gpu in (one, other)]
    status = _optional(pynvml.nvmlDeviceGetP2PStatus, *handles, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
    if status == pynvml.NVML_P2P_STATUS_OK:
        return 0
    return int(_optional(pynvml.nvmlDeviceGetTopologyCommonAncestor, *handles) or 50)


@functools.cache
def _started() -> bool:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return False
    return True


def _describe(index: int) -> Gpu:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    total, free = _memory(handle)
    return Gpu(
        index=index,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        name=pynvml.nvmlDeviceGetName(handle),
        total_bytes=total,
        free_bytes=free,
        sm=major * 10 + minor,
        driver=pynvml.nvmlSystemGetDriverVersion(),
        unified=(major, minor) == (12, 1) or _own_memory(handle) is None,
        wsl="microsoft" in platform.release().lower(),
    )


def _pids(handle: Any) -> list[int]:
    return [process.pid for process in _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []]


def _memory(handle: Any) -> tuple[int, int]:
    """Total and free bytes, as CUDA counts them: without the part that the driver reserves."""
    # A GPU with unified memory has no figure of its own.
    return _own_memory(handle) or ((host := psutil.virtual_memory()).total, host.available)


def _own_memory(handle: Any) -> tuple[int, int] | None:
    if memory := _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2):
        return memory.total - memory.reserved, memory.free
    if memory := _optional(pynvml.nvmlDeviceGetMemoryInfo, handle):
        return memory.total, memory.free
    return None


def _throttled(handle: Any) -> bool:
    reasons = _optional(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle) or 0
    limit = _optional(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle) or 0
    usual = _optional(pynvml.nvmlDeviceGetPowerManagementDefaultLimit, handle) or 0
    return bool(reasons & _THROTTLE_BITS or (reasons & _POWER_CAP_BIT and limit < usual))


def _optional(query: Callable[..., Any], *arguments: Any) -> Any:
    """The result of an NVML query, or None if it fails. Consumer cards and WSL2 lack many counters."""
    with contextlib.suppress(pynvml.NVMLError):
        return query(*arguments)
    return None
