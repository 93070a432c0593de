"""A scheduler whose batch limits and depth of drafts follow a file, so that one boot can screen many of them.

It leans on attributes that vLLM does not promise. So it confirms each change in a second file, and the
tuner trusts no limit that was not confirmed.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler


class LiveLimits(Scheduler):  # type: ignore[misc]
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # vLLM takes a custom class as it is, so the choice that it would have made falls to us.
        config = kwargs.get("vllm_config") or args[0]
        if getattr(config, "diffusion_config", None):
            raise RuntimeError("A diffusion model needs its own scheduler.")
        return object.__new__(AsyncLiveLimits if config.scheduler_config.async_scheduling else cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._control = Path(os.environ["AUTOTUNE_CONTROL"])
        admission = "max_num_active_reqs" if hasattr(self, "max_num_active_reqs") else "max_num_running_reqs"
        self._limit_names = (admission, "max_num_scheduled_tokens")
        self._booted_limits = [getattr(self, name) for name in self._limit_names]
        self._confirm(self._booted_limits)

    def add_request(self, request: Any) -> None:
        wanted = self._control / "wanted.json"
        # The scheduler asserts that no more requests run than its limit allows.
        if not self.running and not self.waiting and wanted.exists():
            *limits, depth = json.loads(wanted.read_text())
            wanted.unlink()
            for name, limit, booted in zip(self._limit_names, limits, self._booted_limits, strict=True):
                setattr(self, name, min(limit, booted))
            by_batch = getattr(self, "dynamic_sd_lookup", None)
            if depth and by_batch:
                by_batch[1:] = [depth] * len(by_batch[1:])
            self._confirm([*limits, depth if by_batch else 0])
        super().add_request(request)

    def _confirm(self, limits: list[int]) -> None:
        (self._control / "applied.json").write_text(json.dumps(limits))


class AsyncLiveLimits(LiveLimits, AsyncScheduler):  # type: ignore[misc]
    pass
