"""Finding a model's metadata, in a folder or on the Hub, without fetching its weights."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.files import read_text
from autotune.hardware.checkpoint import Checkpoint, describe_checkpoint
from autotune.hardware.model_slice import Config

_CONFIG_LIMIT = 64 * 2**20
_CONFIG_FILES = ("config.json", "params.json")
"""The second is Mistral's own layout."""
_WEIGHT_FILES = (".safetensors", ".bin", ".pt", ".gguf")
_TO_SERVE: dict[str, Any] = {
    "allow_patterns": ["*.json", "*.safetensors", "*.model", "*.txt", "*.jinja", "*.tiktoken"],
    "ignore_patterns": ["*/*"],
}
_BLOCKS, _BLOCK_BYTES = 64, 2**14


def read_checkpoint(model: str, revision: str | None, env: Mapping[str, str], overrides: Config) -> Checkpoint:
    path = Path(model).expanduser()
    if os.path.isfile(path) or "gguf" in model.lower():
        # GGUF has no config.json, so only vLLM can tell the rest.
        return Checkpoint(format="other", weights=_sampled_weights(path) if os.path.exists(path) else "")
    if on_hub := not os.path.isdir(path):
        if model.startswith(("/", ".", "~")):
            raise InputError(f"The model folder {model} does not exist. Check the path.")
        path = HubFiles.of(model, revision, env).config_folder()
    file = next((path / name for name in _CONFIG_FILES if (path / name).exists()), path / _CONFIG_FILES[0])
    config = overridden(_read_json(file), overrides)
    if file.name == "params.json" and config.get("quantization"):
        config.setdefault("quantization_config", {"quant_method": str(config["quantization"])})
    if (path / "hf_quant_config.json").exists() and not config.get("quantization_config"):
        config["quantization_config"] = _read_json(path / "hf_quant_config.json").get("quantization")
    digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:16]
    try:
        checkpoint = describe_checkpoint(config, _weight_bytes(path))
        weights = _sampled_weights(path) if not on_hub or _is_downloaded(path) else ""
        checkpoint = checkpoint.but(weights=weights, commit=path.name * on_hub)
        # Sentence Transformers models often have the architecture of a text generator.
        return checkpoint.but(digest=digest, pooling=checkpoint.pooling or (path / "modules.json").exists())
    except (AttributeError, ArithmeticError, LookupError, TypeError, ValueError):
        raise InputError(f"{file} has a value of the wrong kind. Download the model again.") from None


def overridden(config: Config, overrides: Config) -> Config:
    """The config with the overrides applied. As in vLLM, one under `text_config` or the like changes single keys."""
    nested = {key for key, value in overrides.items() if isinstance(value, dict) and isinstance(config.get(key), dict)}
    merged = {key: overridden(config[key], overrides[key]) for key in nested if key.endswith("_config")}
    return config | overrides | merged


def _read_json(path: Path) -> Config:
    try:
        return dict(json.loads(read_text(path, _CONFIG_LIMIT)))
    except (ValueError, TypeError):
        raise InputError(f"{path} is not a JSON object. Download the model again.") from None


def _weight_bytes(folder: Path) -> int:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return int(_read_json(index).get("metadata", {}).get("total_size", 0))
    return sum(file.stat().st_size for file in folder.glob("model*.safetensors"))


def _is_downloaded(folder: Path) -> bool:
    index = folder / "model.safetensors.index.json"
    names = _read_json(index).get("weight_map", {}).values() if index.exists() else ["model.safetensors"]
    return all((folder / name).exists() for name in set(names))


def _sampled_weights(path: Path) -> str:
    """A hash of evenly spaced blocks of each weight file. It tells a fine-tune from a copy, and is quick."""
    digest = hashlib.sha256()
    for file in sorted(file for file in (path.iterdir() if path.is_dir() else [path]) if file.suffix in _WEIGHT_FILES):
        with contextlib.suppress(OSError), file.open("rb") as stream:
            size = file.stat().st_size
            digest.update(str(size).encode())
            for start in range(0, size, max(size // _BLOCKS, _BLOCK_BYTES)):
                digest.update(os.pread(stream.fileno(), _BLOCK_BYTES, start))
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class HubFiles:
    """A model's files on the Hugging Face Hub, and the cache that holds them here."""

    model: str
    revision: str | None
    token: str | None
    cache_dir: str | None
    offline: bool

    @classmethod
    def of(cls, model: str, revision: str | None, env: Mapping[str, str]) -> "HubFiles":
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        cache = env.get("HF_HUB_CACHE") or (f"{home}/hub" if (home := env.get("HF_HOME")) else None)
        return cls(model, revision, env.get("HF_TOKEN") or None, cache, env.get("HF_HUB_OFFLINE") == "1")

    @property
    def nearest_folder(self) -> Path:
        """The cache, or the nearest folder above it that exists."""
        from huggingface_hub.constants import HF_HUB_CACHE

        cache = Path(self.cache_dir or HF_HUB_CACHE).absolute()
        return next(folder for folder in (cache, *cache.parents) if folder.exists())

    def config_folder(self) -> Path:
        from huggingface_hub import errors, hf_hub_download

        with self._as_input_error("its config.json"):
            with contextlib.suppress(errors.EntryNotFoundError):
                return Path(hf_hub_download(self.model, _CONFIG_FILES[0], **self._options())).parent
            return Path(hf_hub_download(self.model, _CONFIG_FILES[1], **self._options())).parent

    def missing_bytes(self) -> int:
        """The size of what `download` would fetch, or zero if the Hub does not say."""
        from huggingface_hub import snapshot_download

        with contextlib.suppress(InputError), self._as_input_error("its files"):
            files = snapshot_download(self.model, dry_run=True, **self._options(), **_TO_SERVE)
            return sum(file.file_size for file in files if file.will_download)
        return 0

    def download(self) -> None:
        from huggingface_hub import snapshot_download

        with self._as_input_error("its weights"):
            snapshot_download(self.model, **self._options(), **_TO_SERVE)

    def _options(self) -> dict[str, Any]:
        return {
            "revision": self.revision,
            "token": self.token,
            "cache_dir": self.cache_dir,
            "local_files_only": self.offline,
        }

    @contextlib.contextmanager
    def _as_input_error(self, what: str) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError:
            raise InputError(
                f"The model {self.model} is gated. Accept its terms on the Hub, and set HF_TOKEN."
            ) from None
        except (OSError, ValueError, errors.HfHubHTTPError, errors.EntryNotFoundError, errors.DryRunError):
            raise InputError(
                f"The model {self.model} is not a folder here, and the Hugging Face Hub did not give {what}. "
                "Check the name and the connection; a private model needs HF_TOKEN."
            ) from None
