"""The processes of one server, which are signalled only while they are certainly the ones that we started."""

import contextlib
import os

import psutil


class ProcessGroup:
    """A server's process group. Its id is its leader's, so no other group can have it while the leader is unreaped."""

    def __init__(self, leader: psutil.Process) -> None:
        self._leader = leader
        self._seen: set[psutil.Process] = set()

    @classmethod
    def led_by(cls, pid: int, parent: int) -> "ProcessGroup | None":
        """The group that process `pid` leads. None unless it leads one and is a child of `parent`."""
        with contextlib.suppress(psutil.Error, OSError, ValueError, OverflowError):
            if (leader := psutil.Process(pid)).ppid() == parent and os.getpgid(pid) == pid:
                return cls(leader)
        return None

    def has_leader(self) -> bool:
        return _is_alive(self._leader)

    def members(self) -> list[psutil.Process]:
        """The group's live processes. Once the leader has been reaped, only those that were seen before count."""
        found = set()
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                if os.getpgid(pid) == self._leader.pid:
                    found.add(psutil.Process(pid))
        # psutil knows a process by its id and its start, and a zombie still runs in this sense.
        self._seen = set(filter(_is_alive, found if self._leader.is_running() else self._seen))
        return list(self._seen)

    def followers(self) -> list[psutil.Process]:
        return [member for member in self.members() if member != self._leader]

    def signal(self, number: int) -> None:
        members = self.members()
        with contextlib.suppress(ProcessLookupError):
            if self._leader.is_running():
                return os.killpg(self._leader.pid, number)
        for member in members:
            with contextlib.suppress(psutil.Error):
                member.send_signal(number)
        return None


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False
