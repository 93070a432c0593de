"""The user's vLLM: where it is, and which flags it has."""

import contextlib
import hashlib
import re
import shutil
import subprocess
from pathlib import Path

from autotune.engine import container
from autotune.engine.advice import advise
from autotune.engine.environment import cache_folder, server_env
from autotune.engine.log import read_log
from autotune.errors import InputError
from autotune.hardware.gpus import Gpu
from autotune.launch.launch import Launch
from autotune.launch.secrets import redact, with_secrets
from autotune.record import Record
from autotune.writing import write_file

_PROBE_SECONDS = 600
_JSON_FLAGS = ("compilation-config", "kernel-config")
_ASK_VERSION = """
import importlib.metadata as m, importlib.util as u, os
root = os.path.dirname(u.find_spec("vllm").origin)
files = [os.path.join(folder, name) for folder, _, names in os.walk(root) for name in names if name.endswith(".py")]
# An edit of vLLM, or another package beside it, may change what it answers.
changed = sum(os.stat(path).st_mtime_ns for path in files), sorted(os.listdir(m.distribution("vllm").locate_file("")))
print(m.version("vllm"), root, changed, u.find_spec("arctic_inference") is not None)
"""


class Flag(Record):
    choices: tuple[str, ...] = ()
    switch: bool = False
    """Whether the flag takes no value."""
    negatable: bool = False
    alias_of: str = ""
    keys: tuple[str, ...] = ()
    """The keys that the flag's default shows, for a JSON flag whose keys are tuned."""


class Install(Record):
    version: str
    flags: dict[str, Flag]
    python: str = ""
    """The interpreter behind the command, where the command is vLLM's own script."""
    image_id: str = ""
    build: str = ""
    """A hash that changes with the install's files. It is empty where a wrapper hides them."""
    suffix_decoding: bool = False
    """Whether `arctic_inference`, which vLLM before 0.35 needs for suffix decoding, is known to be installed."""

    @property
    def cpu_only(self) -> bool:
        return "cpu" in self.version

    @property
    def minor(self) -> int | None:
        match = re.match(r"0\.(\d\d+)", self.version)
        return int(match[1]) if match else None

    def has_key(self, name: str) -> bool:
        """Whether the help shows this `flag.key`."""
        flag, _, key = name.partition(".")
        return flag in self.flags and key in self.flags[flag].keys

    def is_from(self, minor: int) -> bool:
        """Whether it is release 0.`minor` or later. A build without a number is taken to be new."""
        return self.minor is None or self.minor >= minor


def parse_help(text: str) -> dict[str, Flag]:
    """The flags in the output of `vllm serve --help=all`."""
    flags = {}
    for line, about in re.findall(r"^  (--\w.*)((?:\n(?!  --).*)*)", re.sub(r"\x1b\[[0-9;]*m", "", text), re.MULTILINE):
        usage = line.split("  ")[0]
        name, *others = re.findall(r"(?:^|, )--([\w-]+)", usage)
        switch = not re.match(r"--[\w-]+ ", usage)
        listed = re.match(r"--[\w-]+ (\{.*?\}|\['.*?\])", usage)
        negations = [other for other in others if switch and other.startswith(("no-", "disable-", "enable-"))]
        choices = tuple(re.findall(r"[\w.+-]+", listed[1])) if listed else ()
        # The help is wrapped even inside words.
        default = re.sub(r"\s", "", about).rpartition("(default:")[2] if name in _JSON_FLAGS else ""
        keys = tuple(dict.fromkeys(re.findall(r"(\w+)(?:':|=)", default)))
        flags[name] = flag = Flag(choices=choices, switch=switch, negatable=bool(negations), keys=keys)
        flags |= {other: flag.but(alias_of=name) for other in others if not other.startswith("no-")}
    return flags


def probe_install(launch: Launch, gpus: list[Gpu], secrets: dict[str, str]) -> Install:
    """Ask vLLM for its flags. That takes a full import, so the answer is cached for each build."""
    python, image_id = "", ""
    if launch.container:
        identity = image_id = container.image_id(launch.container)
    else:
        python = _interpreter(launch)
        identity = _run(launch, [python, "-c", _ASK_VERSION], gpus, secrets).stdout if python else ""
        python = python if identity else ""
    key = hashlib.sha256(f"{identity}{launch.command}{launch.container}{list(Flag.model_fields)}".encode()).hexdigest()[
        :16
    ]
    cached = cache_folder() / "installs" / f"{key}.json"
    if identity and cached.exists():
        return Install.model_validate_json(cached.read_bytes())

    def ask(*words: str) -> subprocess.CompletedProcess[str]:
        argv = [*(launch.command or ["vllm"]), *words]
        if launch.container:
            argv = container.run_command(launch, list(words), gpus, secrets, image=image_id)
        return _run(launch, argv, gpus, secrets)

    flags = _read_flags(ask("serve", "--help=all"), launch, secrets)
    named = re.search(r"^\d+\.\d+\S*", identity if python else ask("--version").stdout, re.MULTILINE)
    install = Install(version=named[0] if named else "unknown", flags=flags, python=python, image_id=image_id)
    install = install.but(suffix_decoding=identity.strip().endswith("True"), build=key * bool(identity))
    if identity:
        with contextlib.suppress(OSError):  # Without the cache, vLLM is only asked again.
            cached.parent.mkdir(parents=True, exist_ok=True)
            write_file(cached, install.model_dump_json())
    return install


def _read_flags(answer: subprocess.CompletedProcess[str], launch: Launch, secrets: dict[str, str]) -> dict[str, Flag]:
    flags = parse_help(answer.stdout)
    if "max-model-len" in flags:
        return flags
    output = redact(answer.stdout + answer.stderr, secrets).strip()
    reading = read_log(output)
    why = f"{reading.failure.evidence} {advise(reading.failure, reading.facts)}" if reading.failure else output[-400:]
    where = launch.container.image if launch.container else " ".join(launch.command or ["vllm"])
    raise InputError(f"{where} did not list the flags of `vllm serve`, which needs vLLM 0.19 or later. {why}")


def _interpreter(launch: Launch) -> str:
    program, *rest = launch.command or ["vllm"]
    path = shutil.which(program, path=launch.env.get("PATH"))
    if path is None:
        raise InputError(
            f"vLLM was not found: there is no command {program!r}. Install it with `pip install vllm`, "
            "or name yours with --vllm COMMAND or --image IMAGE."
        )
    if rest:
        return program if rest == ["-m", "vllm.entrypoints.cli.main"] else ""
    with Path(path).open("rb") as script:
        head = script.read(4096).decode(errors="replace")
    shebang = re.match(r"#!(/\S*python[\d.]*)\n", head)
    return shebang[1] if shebang and "vllm.entrypoints.cli.main" in head else ""


def _run(launch: Launch, argv: list[str], gpus: list[Gpu], secrets: dict[str, str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            with_secrets(argv, secrets),
            env=server_env(launch, gpus, secrets) | {"COLUMNS": "200"},
            cwd=launch.directory or None,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROBE_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        why = error.strerror if isinstance(error, OSError) else f"it did not end within {_PROBE_SECONDS} s"
        raise InputError(f"{argv[0]} could not be run: {why}. Check --vllm.") from None
