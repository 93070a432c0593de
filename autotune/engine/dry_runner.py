"""The tuner's side of `hooks/autotune_dry_run.py`: the process that is asked, and a cache of its replies."""

import contextlib
import hashlib
import json
import shutil
import subprocess
import tempfile
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from typing import IO, Any

from pydantic import Field, TypeAdapter

from autotune.engine import container
from autotune.engine.deployment import Deployment
from autotune.engine.environment import HOOKS, cache_folder, server_env
from autotune.hardware.model_slice import Layer
from autotune.launch.flags import render_flags
from autotune.launch.launch import Launch
from autotune.launch.secrets import redact, with_secrets
from autotune.record import Record
from autotune.threads import in_thread
from autotune.writing import write_file

_MARK = "autotune-dry-run "
_WORDS = ["serve", "--help=dry-run"]
_PATIENCE = 900


class Question(Record):
    """A launch for vLLM to decide on."""

    launch: Launch
    builds: bool = False
    """Whether to build the model too, which is when kernels are chosen."""
    describes: bool = False


class Reply(Record):
    """What vLLM makes of a launch. It holds whatever was found before a refusal or an error."""

    refusal: str = ""
    error: str = ""
    """Why the question has no answer, which says nothing against the launch."""
    seqs: int = 0
    tokens: int = 0
    length: int = 0
    compiled: bool = False
    graph_mode: str = ""
    graph_size: int = 0
    caches_prefixes: bool | None = None
    compilation: str = ""
    """A hash that is equal for launches that share a compilation."""
    kernels: dict[str, list[str]] = Field(default_factory=dict)

    config: dict[str, Any] = Field(default_factory=dict)
    text_path: list[str] = Field(default_factory=list)
    mla: bool = False
    multimodal: bool = False
    quantized: list[str] = Field(default_factory=list)
    weight_bytes: int = 0
    layers: list[Layer] = Field(default_factory=list)


_REPLIES = TypeAdapter(dict[str, Reply])


class DryRunner:
    """A process of the user's vLLM that cannot use a GPU. It starts with the first question that is not cached."""

    def __init__(self, deployment: Deployment, secrets: dict[str, str]) -> None:
        self._deployment, self._secrets, gpus = deployment, secrets, deployment.gpus
        card = gpus and gpus[0].model_dump(include={"name", "sm", "total_bytes", "unified"})
        self._card = card | {"count": deployment.widest} if card else None
        self._process: subprocess.Popen[str] | None = None
        self._name, self._log = f"autotune-{uuid.uuid4().hex[:8]}", tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._error, self._replies = "", dict[str, Reply]()
        hooks = [path.read_text() for path in sorted(HOOKS.glob("*.py"))]
        # Several kernels are offered only where they can be built.
        known = deployment.install.build, deployment.checkpoint.digest, self._card, hooks, shutil.which("nvcc")
        self._cache = cache_folder() / "dry-runs" / f"{_hash(known)}.json" if all(known[:2]) else None
        with contextlib.suppress(OSError, ValueError):
            self._replies = _REPLIES.validate_json(self._cache.read_bytes()) if self._cache else {}

    def ask(self, questions: Sequence[Question]) -> list[Reply]:
        keys = [_hash(question.model_dump()) for question in questions]
        if new := {key: question for key, question in zip(keys, questions, strict=True) if key not in self._replies}:
            self._replies |= zip(new, self._ask_process(list(new.values())), strict=True)
        return [self._replies[key] for key in keys]

    def remember(self) -> None:
        """Store the replies, so that the same questions need no process."""
        if self._cache and self._process and not self._error:
            with contextlib.suppress(OSError):  # Without the cache, vLLM is only asked again.
                self._cache.parent.mkdir(parents=True, exist_ok=True)
                write_file(self._cache, _REPLIES.dump_json(self._replies, exclude_defaults=True).decode(), 0o600)

    def close(self) -> None:
        if self._process:
            # The process ends with its input, wherever a wrapper has put it.
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                self._process.stdin.close()  # type: ignore[union-attr]
                self._process.wait(2)
            if inside := self._deployment.launch.container:
                container.remove(container.removal_command(inside, self._name))
            self._process.kill()
            self._process.wait()
        self._log.close()

    def _ask_process(self, questions: list[Question]) -> list[Reply]:
        if not self._error:
            try:
                line = self._send([self._order(question) for question in questions]).result(_PATIENCE)
                return TypeAdapter(list[Reply]).validate_json(redact(line, self._secrets))
            except (OSError, ValueError):
                self._log.seek(0)
                last = self._log.read().strip().rpartition("\n")[2]
                self._error = redact(last, self._secrets)[:400] or "It gave no answer."
        return [Reply(error=self._error)] * len(questions)

    def _order(self, question: Question) -> dict[str, Any]:
        launch, own = question.launch, self._deployment.launch.env
        words = with_secrets([launch.model, *render_flags(launch.args)], self._secrets)
        env = {name: value for name, value in launch.env.items() if own.get(name) != value}
        return question.model_dump(exclude={"launch"}) | {"words": words, "env": env}

    def _send(self, orders: list[dict[str, Any]]) -> Future[str]:
        lines = [orders] if self._process else [self._card, orders]
        process = self._process = self._process or self._start()

        def converse(to: IO[str], back: IO[str]) -> str:
            print(*map(json.dumps, lines), sep="\n", file=to, flush=True)
            return next((line.removeprefix(_MARK) for line in back if line.startswith(_MARK)), "")

        return in_thread(lambda: converse(process.stdin, process.stdout))  # type: ignore[arg-type]

    def _start(self) -> subprocess.Popen[str]:
        launch, gpus, secrets = self._deployment.launch, self._deployment.gpus[:1], self._secrets
        env, argv = server_env(launch, gpus, secrets), [*(launch.command or ["vllm"]), *_WORDS]
        if launch.container:
            # The container gets a GPU only for the driver's library, without which vLLM cannot be imported.
            hooked = launch.but(env=launch.env | _python_path(launch.env, container.HOOKS_INSIDE))
            options = ["--interactive", "--name", self._name, "--volume", container.HOOKS_MOUNT]
            argv = container.run_command(hooked, _WORDS, gpus, secrets, self._deployment.install.image_id, options)
        else:
            env |= _python_path(env, str(HOOKS))
        return subprocess.Popen(
            with_secrets(argv, secrets),
            env=env,
            cwd=launch.directory or None,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            errors="replace",
        )


def _python_path(env: dict[str, str], hooks: str) -> dict[str, str]:
    return {"PYTHONPATH": ":".join(filter(None, [f"{hooks}/intercept", env.get("PYTHONPATH"), hooks]))}


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:24]
