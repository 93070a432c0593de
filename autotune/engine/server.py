"""One vLLM server, from its start to the end of its last process."""

import contextlib
import io
import os
import re
import shutil
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from autotune.engine import container
from autotune.engine.causes import Cause, Failure
from autotune.engine.endpoint import Endpoint, EndpointError
from autotune.engine.environment import API_KEY, READ_AFTER_IMPORTING, trial_key
from autotune.engine.facts import Facts
from autotune.engine.gpu_time import EXTENSION_CLASS, layer_kernels
from autotune.engine.late_builds import count_builds
from autotune.engine.launcher import Launcher
from autotune.engine.live_limits import SCHEDULER_CLASS, LiveLimits
from autotune.engine.log import READY, LogReading, read_log
from autotune.engine.process_group import ProcessGroup
from autotune.hardware.gpus import Gpu
from autotune.launch.flags import render_flags
from autotune.launch.launch import Launch
from autotune.launch.secret_signs import is_harmless, is_secret
from autotune.launch.secrets import redact, with_secrets
from autotune.launch.variables import bears_on_vllm

# A trial is reached over plain HTTP on loopback, and its counters and its log are read. The study picks its GPUs.
_NOT_FOR_TRIALS = (
    *("host", "port", "uds", "root-path", "headless", "ssl-", "device-ids"),
    *("disable-log-stats", "uvicorn-log-level", "log-level", "logging-config"),
)
# A silent boot that keeps a core busy is probably compiling. A hung collective spins too, hence a limit.
_PATIENCE_WHILE_BUSY = 6
_SHUTDOWN_SECONDS = 3


class Hooks(NamedTuple):
    """Which scripts of `hooks/` run inside a server."""

    live_limits: bool
    profile: bool


class Server:
    def __init__(self, launch: Launch, gpus: Sequence[Gpu], secrets: dict[str, str], hooks: Hooks, image: str) -> None:
        self._launch, self._gpus, self._secrets, self._image = launch, gpus, secrets, image
        self._folder = Path(tempfile.mkdtemp(prefix="autotune-"))
        (self._folder / "log").touch()
        self._port = _free_port()
        self._group: ProcessGroup | None = None
        self._cleanup = container.removal_command(launch.container, self._folder.name) if launch.container else []
        self.endpoint = Endpoint(f"http://127.0.0.1:{self._port}", trial_key(launch, secrets))
        self.control = self._folder / "control"
        """The folder in which the hooks find their order files."""
        self.control.mkdir()
        # A container may run as another user. The parent folder keeps the host's other users out.
        self.control.chmod(0o777)
        self.limits = LiveLimits(self.control, self.endpoint)
        self._hooks = hooks
        self._ready_at: int | None = None
        self._followed = 0
        self._shares_kernels = False
        of_shell = {name: v for name, v in os.environ.items() if is_secret(name, v) or _is_unstored(name, v)}
        self._hidden = of_shell | secrets | {API_KEY: self.endpoint.api_key}

    def boot(self, launcher: Launcher, patience: float, tick: Callable[[], None]) -> Failure | None:
        """Start, and wait for health as long as there is progress. `tick` may raise to stop the wait."""
        started, self._shares_kernels = time.monotonic(), launcher.shares_kernels

        def importing() -> None:
            tick()
            if time.monotonic() - started > patience * _PATIENCE_WHILE_BUSY:
                raise TimeoutError

        try:
            self._group = launcher.start(self._order(), importing)
        except TimeoutError:
            evidence = f"No progress for {time.monotonic() - started:.0f} s while importing vLLM."
            return Failure(cause=Cause.TIMEOUT, evidence=evidence)
        if self._group is None:
            return Failure(cause=Cause.UNKNOWN, evidence="autotune_launcher ended before it started vLLM.")
        logged, worked, last_line, last_work = 0, 0.0, time.monotonic(), time.monotonic()
        while not self._healthy():
            if self.ended():
                return self.failure()
            tick()
            time.sleep(min(0.5, 0.02 + (time.monotonic() - started) / 50))
            now = time.monotonic()
            if (size := self._meaningful_log_size()) != logged:
                logged, last_line, last_work = size, now, now
            if self._launch.container or (work := self._work_done()) - worked > 1:
                worked, last_work = (0 if self._launch.container else work), now
            if now - last_work > patience or now - last_line > patience * _PATIENCE_WHILE_BUSY:
                evidence = f"No progress for {now - last_line:.0f} s while {self.reading().phase}."
                return self.reading().failure or Failure(cause=Cause.TIMEOUT, evidence=evidence)
        self._ready_at = len(self.log())
        return None

    def ended(self) -> bool:
        return (self._folder / "exit").is_symlink() or not (self._group and self._group.has_leader())

    def failure(self) -> Failure:
        """Why a server that has ended did so."""
        if failure := self.reading().failure:
            return failure
        marker = self._folder / "exit"
        code = os.readlink(marker) if marker.is_symlink() else "unknown"
        last = "".join(self.log().strip().splitlines()[-1:])[-2000:]
        cause = Cause.HOST_OOM if code in ("-9", "137") else Cause.UNKNOWN
        return Failure(cause=cause, evidence=f"vLLM ended with exit code {code}. Its last line: {last}")

    def log(self) -> str:
        with contextlib.suppress(FileNotFoundError):
            return redact((self._folder / "log").read_text(errors="replace"), self._hidden)
        return ""

    def new_lines(self) -> str:
        """The whole lines that the log has gained since this was last asked."""
        with contextlib.suppress(FileNotFoundError), (self._folder / "log").open("rb") as log:
            log.seek(self._followed)
            lines = b"".join(log.read().rpartition(b"\n")[:2])
            self._followed += len(lines)
            return redact(io.TextIOWrapper(io.BytesIO(lines), errors="replace").read(), self._hidden)
        return ""

    def boot_progress(self) -> str:
        """The phase of the boot, with the percentage of the progress bar that vLLM is drawing. Empty once it serves."""
        if self._ready_at is not None:
            return ""
        bar = re.search(r"(\d+%)(?: Completed )?\|[^\n]*\s*\Z", (log := self.log())[-1000:])
        return read_log(log).phase + (f" {bar[1]}" if bar else "")

    def kernels_built(self) -> int:
        return count_builds(self._folder / "log", self.control / "builds" if self._shares_kernels else None)

    def reading(self) -> LogReading:
        """What the log says. It is told when the server became ready, which the Rust frontend does not log."""
        log, at = self.log(), self._ready_at
        return read_log(log if at is None else f"{log[:at]}\n{READY}\n{log[at:]}")

    def facts(self, tick: Callable[[], None]) -> Facts:
        """What the server itself says of its cache and its kernels. The log fills in the rest."""
        facts = self.reading().facts
        if tokens := self.endpoint.cache_tokens(exactly=True):
            facts = facts.but(kv_cache_tokens=tokens)
        with contextlib.suppress(ValueError):
            for family, names in (layer_kernels(self.control, tick) if self._hooks.profile else {}).items():
                if chosen := [name.split()[0] for name in names if name != "?" and "unquantized" not in name]:
                    facts = facts.but(kernels=facts.kernels | {family: chosen[0]})
        return facts

    def stop(self, at_once: bool = False) -> None:
        """End the whole group: the engine does not follow its parent."""
        container.remove(self._cleanup)
        for number, seconds in ((signal.SIGTERM, 0 if at_once else _SHUTDOWN_SECONDS), (signal.SIGKILL, 30)):
            if self._group:
                self._group.signal(number)
            deadline = time.monotonic() + seconds
            while self._group and self._group.followers() and time.monotonic() < deadline:
                time.sleep(0.02)
        # Again, in case the runtime was still creating the container the first time.
        container.remove(self._cleanup)
        self._group = None
        shutil.rmtree(self._folder, ignore_errors=True)

    def _order(self) -> dict[str, object]:
        launch, inside = self._launch, self._launch.container
        args = {name: value for name, value in launch.args.items() if not name.startswith(_NOT_FOR_TRIALS)}
        # Inside its own network a container must listen widely; only a loopback port leads to it.
        args["host"] = "0.0.0.0" if inside and not inside.on_host_network else "127.0.0.1"
        args["port"] = self._port
        env = {name: launch.env[name] for name in READ_AFTER_IMPORTING if name in launch.env}
        if self._hooks.live_limits:
            args["scheduler-cls"] = SCHEDULER_CLASS
        if self._hooks.profile:
            args["worker-extension-cls"] = EXTENSION_CLASS
        words = ["serve", launch.model, *render_flags(args)]
        argv = [*(launch.command or ["vllm"]), *words]
        if inside:
            if any(self._hooks):
                path = ":".join(filter(None, [launch.env.get("PYTHONPATH"), container.HOOKS_INSIDE]))
                hooked = {"AUTOTUNE_CONTROL": container.CONTROL_INSIDE, "PYTHONPATH": path}
                launch = launch.but(env=launch.env | env | hooked)
            options = container.trial_options(inside, self._folder.name, self._port, self.control)
            argv = container.run_command(launch, words, self._gpus, self._secrets, self._image, options)
        return {
            "argv": with_secrets(argv, self._secrets),
            "env": env | {"AUTOTUNE_CONTROL": str(self.control)},
            "directory": launch.directory,
            "folder": str(self._folder),
            "cleanup": self._cleanup,
        }

    def _healthy(self) -> bool:
        try:
            self.endpoint.get("/health", timeout=2)
        except EndpointError:
            return False
        # Whoever stole the port may answer too, but cannot write to this server's log.
        failure = read_log(log := self.log()).failure
        return f":{self._port}" in log and not (failure and failure.cause is Cause.PORT_IN_USE)

    def _meaningful_log_size(self) -> int:
        return sum(len(line) for line in self.log().splitlines() if "shared memory broadcast" not in line)

    def _work_done(self) -> float:
        """The work done so far: CPU seconds, plus one per 10 MB read or written, since a download uses little CPU."""
        work = 0.0
        for member in self._group.members() if self._group else ():
            with contextlib.suppress(psutil.Error, OSError, ValueError):
                work += sum(member.cpu_times()[:4])
                traffic = member.io_counters()
                work += (traffic.read_chars + traffic.write_chars) / 1e7
        return work


def _is_unstored(name: str, value: str) -> bool:
    return bears_on_vllm(name) and not is_harmless(name, value)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
