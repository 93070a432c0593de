"""Shortens the warm-up of a forked server. The server ends up with the same kernels and CUDA graphs.

FlashInfer builds a dozen kernels for Gated DeltaNet layers, one after another, which is a third of a first boot. So
the layers warm up twice. The first pass only finds out which kernels are missing, and gives each to a process of its
own. The second is vLLM's usual one, which finds them on disk and builds any whose process has failed.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

_FEWER_GRAPHS = "VLLM_CUDAGRAPH_WARMUP_ONCE_PER_REGIME"
_MODELS = "vllm.models.", "vllm.model_executor.models."
_LAYERS = "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn"
_BYTES_A_BUILD, _SECONDS_A_BUILD = 2**30, 120


def shorten() -> None:
    """Arrange for it, before the server starts its workers. A release that lacks what it needs is left as it is."""
    with contextlib.suppress(ImportError, AttributeError):
        worker = importlib.import_module("vllm.v1.worker.gpu_worker").Worker
        first_run = worker.determine_available_memory

        @functools.wraps(first_run)
        def shortened(self: Any) -> Any:
            _warm_up_fewer_graphs()
            with contextlib.suppress(KeyError, AttributeError):  # The model has no such layers.
                _warm_up_twice(sys.modules[_LAYERS].QwenGatedDeltaNetAttention)
            return first_run(self)

        worker.determine_available_memory = shortened


def _warm_up_fewer_graphs() -> None:
    """Run only the largest graph of each kind before it is captured, unless the model's own code minds that.

    Some models choose slower kernels under this variable. So it is set only now, when the model has been loaded.
    """
    models = (module for name, module in list(sys.modules.items()) if name.startswith(_MODELS))
    files = filter(None, (vars(module).get("__file__") for module in models))
    if _FEWER_GRAPHS not in os.environ and not any(_FEWER_GRAPHS.encode() in Path(f).read_bytes() for f in files):
        setattr(sys.modules["vllm.envs"], _FEWER_GRAPHS, True)


def _warm_up_twice(layers: Any) -> None:
    warm_up = layers._warmup_prefill_kernels

    def twice(layer: Any, *args: Any, **kwargs: Any) -> None:
        layers._warmup_prefill_kernels = warm_up  # The other layers use the same kernels.
        if getattr(layer, "gdn_prefill_backend", "") == "flashinfer":
            with contextlib.suppress(ImportError, AttributeError):
                build_side_by_side(lambda: warm_up(layer, *args, **kwargs))
            layer._prefill_kernels_warmed_up = False
        warm_up(layer, *args, **kwargs)

    layers._warmup_prefill_kernels = twice


def build_side_by_side(run: Callable[[], None]) -> None:
    """Build the CuTe kernels that `run` lacks. From the first that is missing, none is launched during that run."""
    specs = importlib.import_module("flashinfer.jit.cute_dsl_core").JitSpecCuteDsl
    load, build = specs.build_and_load, specs.compile_and_persist
    # A fork cannot use CUDA, and would take the card for another kind. The compiler remembers this answer.
    _ = importlib.import_module("cutlass.cutlass_dsl").CuTeDSL._get_dsl().envar.arch
    most = max(min(len(os.sched_getaffinity(0)), psutil.virtual_memory().available // 2 // _BYTES_A_BUILD), 1)
    builders, finding = list[int](), True

    def load_later(spec: Any) -> Any:
        if spec.is_compiled and not builders:
            return load(spec)
        if not spec.is_compiled:
            if len(builders) >= most:
                os.waitpid(builders.pop(0), 0)
            builders.append(_in_a_fork(lambda: build(spec)))
        # FlashInfer keeps what it is given, so this must become the real kernel.
        kernel = functools.cache(lambda: load(spec))
        return lambda *args, **kwargs: None if finding else kernel()(*args, **kwargs)

    try:
        with mock.patch.object(specs, "build_and_load", load_later):
            run()
    finally:
        finding = False
        for builder in builders:
            os.waitpid(builder, 0)


def _in_a_fork(work: Callable[[], None]) -> int:
    if child := os.fork():
        return child
    try:
        signal.alarm(_SECONDS_A_BUILD)  # A lock that another thread held at the fork would never be released.
        work()
    finally:
        os._exit(0)
