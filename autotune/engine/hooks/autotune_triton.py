"""Lets a server copy the Triton kernels that other launches have built.

Each compilation of a model gets a Triton cache of its own, so vLLM builds and tunes all its kernels again. For a
hybrid model that takes longer than the rest of the boot. Triton's keys are the same in every cache. The kernels are
copied, because a plain boot of the same launch looks for them in that launch's own cache.
"""

from __future__ import annotations

import contextlib
import importlib
import json
from pathlib import Path
from typing import Any

# These are below vLLM's `torch_compile_cache`, with and without compiling ahead of time.
CACHES_OF_COMPILATIONS = ("torch_aot_compile/*/inductor_cache/triton/*", "*/rank_*/triton_cache")
GROUP = "__grp__"


def share_kernels(builds: Path) -> None:
    """Patch Triton's cache to copy kernels from other caches. The file `builds` grows by a byte for each miss."""
    manager = importlib.import_module("triton.runtime.cache").FileCacheManager
    compilations = Path(importlib.import_module("vllm.envs").VLLM_CACHE_ROOT, "torch_compile_cache")
    caches = [Path.home() / ".triton/cache"]
    caches += [cache for pattern in CACHES_OF_COMPILATIONS for cache in compilations.glob(pattern)]
    open_entry = manager.__init__

    def open_shared_entry(self: Any, key: str, *args: Any, **kwargs: Any) -> None:
        open_entry(self, key, *args, **kwargs)
        # Whatever goes wrong here, Triton can still build the kernel. The further arguments are for debugging dumps.
        with contextlib.suppress(OSError, ValueError, KeyError, AttributeError, TypeError):
            if args or kwargs or files_of(Path(self.cache_dir)):
                return
            if files := next(filter(None, (files_of(cache / key) for cache in caches)), None):
                copy_entry(files, self)
            else:
                with builds.open("a") as file:
                    file.write(".")

    manager.__init__ = open_shared_entry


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
