"""A worker extension that lists the GPU's kernels between two calls of /collective_rpc."""

from __future__ import annotations

from typing import Any

LONGEST_NAME = 400


class GpuProfile:
    def autotune_profile_start(self) -> None:
        import torch

        self._autotune_profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._autotune_profile.start()

    def autotune_profile_stop(self) -> dict[str, list[Any]]:
        """The kernels in the order in which they ran. Where several overlap, that time counts once."""
        import torch

        torch.cuda.synchronize()
        self._autotune_profile.stop()
        cuda, events = torch.autograd.DeviceType.CUDA, self._autotune_profile.profiler.kineto_results.events()
        names: dict[str, int] = {}
        ran = sorted(
            (event.start_ns(), event.duration_ns(), names.setdefault(event.name(), len(names)))
            for event in events
            if event.device_type() == cuda
        )
        nanoseconds, busy_until = [], 0
        for start, duration, _ in ran:
            nanoseconds.append(max(start + duration - max(start, busy_until), 0))
            busy_until = max(busy_until, start + duration)
        del self._autotune_profile
        return {
            "names": [name[:LONGEST_NAME] for name in names],
            "order": [name for _, _, name in ran],
            "nanoseconds": nanoseconds,
        }
