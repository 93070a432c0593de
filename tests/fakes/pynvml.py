"""A fake NVML with FAKE_GPUS logical cards. A card is full while a fake server holds its lock."""

import fcntl
import os
from pathlib import Path
from types import SimpleNamespace

nvmlMemory_v2 = NVML_CLOCK_SM = NVML_P2P_CAPS_INDEX_NVLINK = NVML_P2P_STATUS_OK = 0


class NVMLError(Exception):
    pass


def _held(index):
    if str(index) in os.environ.get("FAKE_BUSY", "").split(","):
        return True
    with Path(os.environ["FAKE_STATE"], f"gpu-{index}").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def nvmlInit():
    if not nvmlDeviceGetCount():
        raise NVMLError


def nvmlDeviceGetCount():
    return int(os.environ.get("FAKE_GPUS", 1))


def nvmlDeviceGetHandleByIndex(index):
    return index


def nvmlDeviceGetCudaComputeCapability(index):
    return divmod(int(os.environ.get("FAKE_SM", 89)), 10)


def nvmlDeviceGetUUID(index):
    return f"GPU-{index}bcd-0000"


def nvmlDeviceGetName(index):
    names = os.environ.get("FAKE_GPU_NAMES", "Logical GPU").split(",")
    return names[index % len(names)]


def nvmlSystemGetDriverVersion():
    return os.environ.get("FAKE_DRIVER", "580.1")


def nvmlDeviceGetMemoryInfo(index, version):
    total = int(float(os.environ.get("FAKE_GPU_GIB", 24)) * 2**30)
    told = Path(os.environ["FAKE_STATE"], f"free-{index}")
    in_use = int(told.readlink().name) if told.is_symlink() else total // 12
    return SimpleNamespace(total=total, reserved=0, free=in_use if _held(index) else total)


def nvmlDeviceGetComputeRunningProcesses(index):
    return [SimpleNamespace(pid=2**22)] if _held(index) else []


def nvmlDeviceGetTopologyCommonAncestor(one, other):
    """Pairs share a switch, and fours a socket."""
    return 10 * (one ^ other).bit_length()


def __getattr__(name):
    if not name.startswith("nvml"):
        raise AttributeError(name)

    def unsupported(*arguments):
        raise NVMLError(name)

    return unsupported
