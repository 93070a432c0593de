"""A stand-in for a GPU, on which vLLM makes its decisions while the real one is out of its reach and may be serving.

Tensors go to PyTorch's meta device, which has shapes and no memory, and no rank talks to another.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os
import sys
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock


def give_up_the_gpu() -> None:
    """Go on in a process that cannot take GPU memory, since CUDA refuses to work in the fork of one that started it.

    Hiding the GPU would not do: a driver that has found none crashes when a fork asks it again.
    """
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuInit(0)
    if os.fork():
        os._exit(bool(os.wait()[1]))


def stand_in_for(card: dict[str, Any]) -> None:
    """Make PyTorch and vLLM see this card. It must be called before vLLM looks for its platform."""
    torch = importlib.import_module("torch")
    major, minor = divmod(card["sm"], 10)
    # The last three only size buffers.
    properties = SimpleNamespace(
        name=card["name"],
        major=major,
        minor=minor,
        total_memory=card["total_bytes"],
        is_integrated=card["unified"],
        multi_processor_count=128,
        shared_memory_per_block_optin=101_376,
        warp_size=32,
    )
    answers = {
        "get_device_properties": properties,
        "get_device_capability": (major, minor),
        "get_device_name": card["name"],
        "mem_get_info": (card["total_bytes"],) * 2,
        "device_count": card["count"],
        "current_device": 0,
        "is_current_stream_capturing": False,
        "current_stream": MagicMock(),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.Stream = torch.cuda.Event = vars(torch)["Event"] = _Inert
    torch.accelerator.current_device_index = lambda: 0
    # Humming asks the driver itself.
    told = SimpleNamespace(sm_version=card["sm"], sm_major=major, sm_minor=minor, is_ppu=False)
    told.max_registers_per_sm, told.sm_count = 65_536, properties.multi_processor_count
    sys.modules["humming._device_info"] = MagicMock(_DeviceInfo=lambda _: told)

    class Card(importlib.import_module("vllm.platforms.cuda").NonNvmlCudaPlatform):  # type: ignore[misc]
        @classmethod
        def device_count(cls) -> int:
            return int(card["count"])

    importlib.import_module("vllm.platforms")._current_platform = Card()  # type: ignore[attr-defined]


def without_memory() -> Any:
    """A context in which tensors that are meant for the GPU go to the meta device."""
    torch = importlib.import_module("torch")

    def moved(value: Any) -> Any:
        return "meta" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

    class ToMeta(torch.overrides.TorchFunctionMode):  # type: ignore[misc,name-defined]
        def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = dict(kwargs or {})
            if function is torch.device:
                return function(*args, **kwargs)
            if "device" in kwargs:
                kwargs["device"] = "meta" if isinstance(kwargs["device"], int) else moved(kwargs["device"])
            return function(*map(moved, args), **kwargs)

    return ToMeta()


def be_first_rank(parallel: Any) -> None:
    """Set up what a worker has before it builds a model. No process or socket is behind its groups of ranks."""
    torch, state = map(importlib.import_module, ("torch", "vllm.distributed.parallel_state"))
    store = importlib.import_module("torch.testing._internal.distributed.fake_pg").FakeStore()
    ranks = parallel.world_size * parallel.data_parallel_size
    torch.distributed.init_process_group("fake", rank=0, world_size=ranks, store=store)

    def join(group: Any, group_ranks: list[list[int]], *_: Any, **named: Any) -> None:
        group.ranks = next(each for each in group_ranks if 0 in each)
        group.world_size, group.unique_name = len(group.ranks), named.get("group_name")
        group.rank = group.local_rank = group.rank_in_group = 0
        group.cpu_group = group.device_group = torch.distributed.new_group(group.ranks)
        group.device, group.device_communicator = torch.device("meta"), MagicMock()

    state.GroupCoordinator.__init__ = join
    state._WORLD = state.init_world_group(list(range(ranks)), 0, "fake")  # type: ignore[attr-defined]
    state.initialize_model_parallel(parallel.tensor_parallel_size, parallel.pipeline_parallel_size, backend="fake")
    importlib.import_module("vllm.v1.worker.workspace").init_workspace_manager(torch.device("meta"))


class _Inert:
    """A CUDA stream or event that is made and never used."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __getattr__(self, _: str) -> Any:
        return MagicMock()
