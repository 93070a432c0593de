"""When two commands mean the same study, and where that study's folder is."""

import hashlib
import json
import re
from pathlib import Path

from autotune.errors import InputError
from autotune.launch.secret_signs import is_secret
from autotune.launch.secrets import withhold_secrets
from autotune.study.setup.definition import Definition
from autotune.study.storage.store import Store


def default_folder(definition: Definition) -> Path:
    """The folder that holds this study, or else a new one. A folder's hash only keeps names apart."""
    own = Path("studies", f"{_stem(definition)}-{fingerprint(definition)[:8]}")
    others = () if own.exists() else similar_folders(definition)
    return next((folder for folder in others if _holds(folder, definition)), own)


def similar_folders(definition: Definition) -> list[Path]:
    """The default folders of studies of this model and objective."""
    return sorted(Path("studies").glob(f"{_stem(definition)}-{'[0-9a-f]' * 8}"))


def is_on_another_vllm(folder: Path, definition: Definition) -> bool:
    """Whether the folder holds this study but for the command or the image that runs vLLM."""

    def without_vllm(study: Definition) -> str:
        return fingerprint(study.but(launch=study.launch.but(command=(), activate="", container=None)))

    try:
        return bool((store := Store.find(folder)) and without_vllm(store.definition()) == without_vllm(definition))
    except InputError:
        return False


def fingerprint(definition: Definition) -> str:
    """A hash of what the user asked for. The order of flags and the default space's contents are no part of that."""
    launch = withhold_secrets(definition.located(definition.launch))[0]
    if inside := launch.container:
        # A path that is mounted under its own name follows from the flags.
        mounts = tuple(mount for mount in inside.mounts if len(set(mount.split(":")[:2])) > 1)
        launch = launch.but(container=inside.but(mounts=mounts, passed_env=()))
    # Without defaults, so that a field added later changes nothing.
    asked = definition.but(
        launch=launch.but(not_carried=(), withheld=tuple(name for name in launch.withheld if not is_secret(name))),
        source_launch=None,
        variables={},
        knobs={name: knob for name, knob in definition.knobs.items() if knob.asked},
        objective=definition.objective.but(slos=tuple(sorted(definition.objective.slos, key=str))),
        workload=definition.workload.but(named=False, file_rows=0),
    ).model_dump(mode="json", exclude_defaults=True)
    default_space = any(not knob.asked for knob in definition.knobs.values())
    return hashlib.sha256(json.dumps([asked, default_space], sort_keys=True).encode()).hexdigest()


def is_same_study(store: Store, definition: Definition) -> bool:
    return fingerprint(store.definition()) == fingerprint(definition)


def _stem(definition: Definition) -> str:
    model = re.sub(r"[^a-z0-9.]+", "-", Path(definition.launch.model).name.lower()).strip("-.")[:48]
    return f"{model or 'model'}-{definition.objective.name}"


def _holds(folder: Path, definition: Definition) -> bool:
    try:
        return bool((store := Store.find(folder)) and is_same_study(store, definition))
    except InputError:
        return False  # A damaged study of another launch must not stop this one.
