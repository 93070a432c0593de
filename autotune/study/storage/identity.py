"""When two commands mean the same study, and where that study's folder is."""

import hashlib
import json
import re
from pathlib import Path

from autotune.errors import InputError
from autotune.launch.launch import Container
from autotune.launch.secrets import withhold_secrets
from autotune.measure.request_file import MOST_ROWS
from autotune.measure.rows import Row
from autotune.measure.workload import Span
from autotune.study.setup.definition import Definition
from autotune.study.storage.store import Store

# What format 1 kept of a workload.
_ONCE_SENT = ("prompt", "messages", "tools", "tool_choice", "response_format", "temperature", "top_p")
_ONCE_LONGEST_PROSE = 768


def default_folder(definition: Definition) -> Path:
    """Older releases named their folders by another hash, so each one of this model and objective is looked into."""
    own = Path("studies", f"{_stem(definition)}-{fingerprint(definition)[:8]}")
    others = () if own.exists() else similar_folders(definition)
    return next((folder for folder in others if _holds(folder, definition)), own)


def similar_folders(definition: Definition) -> list[Path]:
    """The default folders of studies of this model and objective."""
    return sorted(Path("studies").glob(f"{_stem(definition)}-{'[0-9a-f]' * 8}"))


def is_on_another_vllm(folder: Path, definition: Definition) -> bool:
    """Whether the folder holds this study but for the command or the image that runs vLLM."""

    def without_vllm(study: Definition) -> str:
        launch = study.launch.but(command=(), activate="", container=None)
        return fingerprint(_as_once_read(study.but(launch=launch), without_rows=False))

    try:
        return bool((store := Store.find(folder)) and without_vllm(store.definition()) == without_vllm(definition))
    except InputError:
        return False


def fingerprint(definition: Definition) -> str:
    """It hashes what the user asked for. The order of flags and the default space's contents are no part of that."""
    # Without defaults, so that a field added later changes nothing.
    asked = definition.but(
        launch=definition.launch.but(not_carried=()),
        source_launch=None,
        variables={},
        knobs={name: knob for name, knob in definition.knobs.items() if knob.asked},
        objective=definition.objective.but(slos=tuple(sorted(definition.objective.slos, key=str))),
        workload=definition.workload.but(named=False, file_rows=0),
    ).model_dump(mode="json", exclude_defaults=True)
    default_space = any(not knob.asked for knob in definition.knobs.values())
    return hashlib.sha256(json.dumps([asked, default_space], sort_keys=True).encode()).hexdigest()


def is_same_study(store: Store, definition: Definition) -> bool:
    stored = store.definition()
    if store.fingerprint == fingerprint(stored):
        return store.fingerprint == fingerprint(definition)
    # An older release stored it. That knew fewer secrets and container options, and kept a long file's first rows.
    stored = stored.but(launch=withhold_secrets(stored.launch)[0])
    rows = [_first_request(row) for row in definition.workload.rows]
    cut = definition.workload.file_rows > MOST_ROWS and any(row in stored.workload.rows for row in rows)
    return fingerprint(_as_once_read(stored, cut)) == fingerprint(_as_once_read(definition, cut))


def _stem(definition: Definition) -> str:
    model = re.sub(r"[^a-z0-9.]+", "-", Path(definition.launch.model).name.lower()).strip("-.")[:48]
    return f"{model or 'model'}-{definition.objective.name}"


def _as_once_read(definition: Definition, without_rows: bool) -> Definition:
    launch, workload = definition.launch, definition.workload
    if inside := launch.container:
        mounts = [mount.removesuffix(":ro") for mount in inside.mounts]
        launch = launch.but(container=Container(image=inside.image, mounts=mounts, gpus=inside.gpus))
    if workload.natural and not workload.rows:
        prompts = Span(*(min(end, _ONCE_LONGEST_PROSE) for end in workload.prompt_tokens))
        workload = workload.but(prompt_tokens=prompts, shared_prefix=0)
    rows = () if without_rows else tuple(map(_first_request, workload.rows))
    return definition.but(launch=launch.but(withheld=()), workload=workload.but(rows=rows))


def _first_request(row: Row) -> Row:
    return Row(body={name: row.body[name] for name in _ONCE_SENT if name in row.body}, max_tokens=row.max_tokens)


def _holds(folder: Path, definition: Definition) -> bool:
    try:
        return bool((store := Store.find(folder)) and is_same_study(store, definition))
    except InputError:
        return False  # A damaged study of another launch must not stop this one.
