"""Kernels that are built on first use, into the Triton cache of the launch's own compilation."""

import importlib
import os
import time

from vllm.envs import VLLM_CACHE_ROOT


def use_cache_of_compilation(args):
    if not args.get("enforce-eager"):
        folder = f"{VLLM_CACHE_ROOT}/torch_compile_cache/torch_aot_compile/{args.get('linear-backend', 'auto')}"
        os.environ.setdefault("TRITON_CACHE_DIR", f"{folder}/inductor_cache/triton/0")


def load_kernel(name, build_seconds=0):
    module, _, manager = os.environ.get("TRITON_CACHE_MANAGER", "triton.runtime.cache:FileCacheManager").partition(":")
    cache = getattr(importlib.import_module(module), manager)(name)
    print(f"WARNING Triton kernel JIT compilation during inference: {name}.", flush=True)
    if group := cache.get_group(f"{name}.json"):
        assert all(path.startswith(cache.cache_dir) and os.path.exists(path) for path in group.values())
        return
    print(f"Triton builds {name}", flush=True)
    time.sleep(build_seconds)
    cache.put_group(f"{name}.json", {f"{name}.cubin": cache.put(b"code", f"{name}.cubin")})
