"""Looking at vLLM and the model on the host that will run them."""

import contextlib
import os
from collections.abc import Sequence
from typing import NamedTuple

from autotune.engine.container import with_runtime
from autotune.engine.deployment import Deployment
from autotune.engine.dry_runner import DryRunner
from autotune.engine.inherited import Inherited, read_inherited, with_inherited
from autotune.engine.install import Install, probe_install
from autotune.engine.questions import UnansweredError, Values, questioned
from autotune.errors import InputError
from autotune.hardware.checkpoint import Checkpoint
from autotune.hardware.gpus import Gpu
from autotune.hardware.model_files import HubFiles, read_checkpoint
from autotune.launch.launch import Launch
from autotune.launch.paths import with_mounts

_POOLING_OPTIONS = {"pooling", "embed", "embedding", "classify", "score", "reward"}


class Probed(NamedTuple):
    launch: Launch
    """The launch with its container runtime chosen, and the shell's settings among its variables."""
    inherited: Inherited
    install: Install
    checkpoint: Checkpoint
    drafts: dict[str, Checkpoint]


def probe_host(launch: Launch, gpus: Sequence[Gpu], secrets: dict[str, str], drafts: Sequence[str] = ()) -> Probed:
    launch = with_inherited(launch, inherited := read_inherited(launch), secrets)
    # The model first: a wrong name is found in a moment, and the probe takes a full import of vLLM.
    checkpoint = _checkpoint(launch, secrets)
    _refuse_pooling(launch, checkpoint)
    drafting = {name: with_mounts(launch.but(model=name, args={}), Launch(model=name)) for name in drafts}
    drafters = {name: _checkpoint(drafter, secrets) for name, drafter in drafting.items()}
    launch = with_runtime(launch)
    install = probe_install(launch, list(gpus[:1]), secrets)
    return Probed(launch, inherited, install, checkpoint, drafters)


def dry_run(deployment: Deployment, values: Values, secrets: dict[str, str]) -> tuple[Deployment, list[str]]:
    """The deployment with what its vLLM says about the model and these values, and a notice if it says nothing."""
    with contextlib.closing(DryRunner(deployment, secrets)) as runner:
        try:
            deployment = questioned(deployment, values, runner.ask)
        except UnansweredError as error:
            return deployment, [
                "vLLM could not be asked about this model without a boot, so boots will show which settings it takes. "
                f"The dry run ended with: {error}"
            ]
        runner.remember()
    return deployment, []


def _refuse_pooling(launch: Launch, checkpoint: Checkpoint) -> None:
    asked = {str(launch.args.get(flag)) for flag in ("runner", "convert", "task")}
    if asked & _POOLING_OPTIONS or (checkpoint.pooling and "generate" not in asked):
        raise InputError(
            f"{launch.model} is served here for embedding, reranking or classifying, and autotune measures only text "
            "generation. If the model generates text, launch it with --runner generate."
        )


def hub_files(launch: Launch, secrets: dict[str, str]) -> HubFiles | None:
    """The launch's model on the Hub. None if its vLLM would not find what is downloaded here."""
    env = _hub_variables(launch, secrets)
    if launch.args.get("download-dir") or (launch.container and "HF_HOME" not in env):
        return None
    return HubFiles.of(launch.model, launch.args.get("revision"), env)


def _hub_variables(launch: Launch, secrets: dict[str, str]) -> dict[str, str]:
    """The launch's variables for the Hub, with a container's cache by its path on the host."""
    env = launch.env | secrets
    if (inside := launch.container) is None:
        return env
    home = inside.host_path(env.get("HF_HOME", "/root/.cache/huggingface"))
    env = {name: value for name, value in env.items() if name in ("HF_TOKEN", "HF_HUB_OFFLINE")}
    return env | ({"HF_HOME": home} if home and os.access(home, os.W_OK) else {})


def _checkpoint(launch: Launch, secrets: dict[str, str]) -> Checkpoint:
    model, env = launch.args.get("hf-config-path") or launch.model, _hub_variables(launch, secrets)
    if inside := launch.container:
        home = inside.host_path(launch.env.get("HF_HOME", "/root/.cache/huggingface"))
        on_host = inside.host_path(model) if model.startswith("/") else None
        if (model.startswith("/") and not on_host) or ("HF_HUB_OFFLINE" in env and not (home or on_host)):
            # In the image or a named volume, which only the container can read.
            return Checkpoint(format="other")
        model = on_host or model
    overrides = launch.args.get("hf-overrides")
    return read_checkpoint(model, launch.args.get("revision"), env, overrides if isinstance(overrides, dict) else {})
