"""Lets a server copy the Triton kernels that other launches have built.

Each compilation of a model gets a Triton cache of its own, so vLLM builds and tunes all its kernels again. For a
hybrid model that takes longer than the rest of the boot. Triton's keys are the same in every cache. The kernels are
copied, because the export looks for them in that launch's own cache.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
from pathlib import Path
from typing import Any

from triton.runtime.cache import FileCacheManager  # type: ignore[import-not-found]

# These are below vLLM's `torch_compile_cache`, with and without compiling ahead of time.
CACHES_OF_COMPILATIONS = (
    "torch_aot_compile/*/inductor_cache/triton/*",
    "*/rank_*/triton_cache",
    "*/rank_*/*/triton_cache",
)
GROUP = "__grp__"


class SharedCache(FileCacheManager):  # type: ignore[misc]
    """One entry of Triton's cache, filled from another cache. The file `builds` grows by a byte where none has it."""

    def __init__(self, key: str, *args: Any, **kwargs: Any) -> None:
        super().__init__(key, *args, **kwargs)
        # Whatever goes wrong here, Triton can still build the kernel. The further arguments are for debugging dumps.
        with contextlib.suppress(OSError, ValueError, KeyError, AttributeError, TypeError, RuntimeError):
            if args or kwargs or files_of(Path(self.cache_dir)):
                return
            if files := next(filter(None, (files_of(cache / key) for cache in other_caches())), None):
                copy_entry(files, self)
            else:
                with Path(os.environ["AUTOTUNE_CONTROL"], "builds").open("a") as file:
                    file.write(".")


@functools.cache
def other_caches() -> list[Path]:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vllm")
    compilations = Path(os.environ.get("VLLM_CACHE_ROOT") or usual, "torch_compile_cache").expanduser()
    found = (cache for pattern in CACHES_OF_COMPILATIONS for cache in compilations.glob(pattern))
    return [Path.home() / ".triton/cache", *found]


def files_of(entry: Path) -> list[Path]:
    """The files of a cache entry. The group file, which lists a kernel's files and marks them complete, is last."""
    return sorted(filter(Path.is_file, entry.glob("*")), key=lambda file: file.name.startswith(GROUP))


def copy_entry(files: list[Path], manager: Any) -> None:
    copies: dict[str, str] = {}
    for file in files:
        if file.name.startswith(GROUP):
            names = json.loads(file.read_bytes())["child_paths"]
            manager.put_group(file.name[len(GROUP) :], {name: copies[name] for name in names})
        else:
            copies[file.name] = manager.put(file.read_bytes(), file.name)
