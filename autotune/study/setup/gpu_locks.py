"""One study to a GPU. The locks are the kernel's, so they end with their process, however that ends."""

import contextlib
import fcntl
import os
from collections.abc import Sequence
from pathlib import Path

from autotune.engine.environment import cache_folder
from autotune.errors import BusyError
from autotune.hardware.gpus import Gpu, device_file


class GpuLocks:
    def __init__(self, holder: str) -> None:
        """Start with no GPU locked. `holder` names us to others, as in `the study in studies/fast`."""
        self._holder, self._held = f"{holder} (process {os.getpid()})", dict[str, contextlib.ExitStack]()

    def take(self, gpus: Sequence[Gpu], named: bool, notices: list[str]) -> list[Gpu]:
        """Lock and return the GPUs that no other study has. One that was `named` and is taken is an error."""
        holders = {gpu: holder for gpu in gpus if (holder := self._take(gpu))}
        taken = [f"GPU {gpu.index} is in use by {holder}" for gpu, holder in holders.items()]
        if taken and (named or len(taken) == len(gpus)):
            raise BusyError(f"{taken[0]}. Add --wait to start when that ends, or choose another with --gpu.")
        notices += [f"{text}, and is left out." for text in taken]
        return [gpu for gpu in gpus if gpu not in holders]

    def keep_only(self, gpus: Sequence[Gpu]) -> None:
        for uuid in self._held.keys() - {gpu.uuid for gpu in gpus}:
            self._held.pop(uuid).close()

    def close(self) -> None:
        self.keep_only([])

    def _take(self, gpu: Gpu) -> str:
        """Lock one GPU. Returns who has it, or an empty text once it is ours.

        The user's own lock file names its holder. The GPU's device file is the one that all users of a host share.
        """
        if gpu.uuid in self._held:
            return ""
        own = cache_folder() / "gpus" / f"{gpu.uuid}.lock"
        with contextlib.ExitStack() as files:
            if not _lock(own, os.O_RDWR | os.O_CREAT, files, self._holder):
                return own.read_text(errors="replace") or "another study, which has just begun"
            if (device := device_file(gpu)) and not _lock(device, os.O_RDONLY, files):
                return "a study of another user"
            self._held[gpu.uuid] = files.pop_all()
        return ""


def _lock(path: Path, flags: int, files: contextlib.ExitStack, note: str = "") -> bool:
    """Take a lock, and return False if another has it. A file that cannot be opened counts as taken by us."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.callback(os.close, descriptor := os.open(path, flags, 0o600))
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if note:
            os.ftruncate(descriptor, os.write(descriptor, os.fsencode(note)))
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
