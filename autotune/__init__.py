"""Tune vLLM on your own GPUs. The names in `__all__` are the public API; every submodule is private."""

from typing import TYPE_CHECKING, Any

from autotune.errors import InputError, StudyError

if TYPE_CHECKING:
    from autotune.api import (
        BestLaunch,
        Comparison,
        Event,
        Study,
        StudySpec,
        Sweep,
        compare,
        open_study,
        open_sweep,
        run_study,
        run_sweep,
    )

__all__ = [
    "BestLaunch",
    "Comparison",
    "Event",
    "InputError",
    "Study",
    "StudyError",
    "StudySpec",
    "Sweep",
    "compare",
    "open_study",
    "open_sweep",
    "run_study",
    "run_sweep",
]


def __getattr__(name: str) -> Any:
    # On first use, so that `autotune --help` does not wait for Optuna.
    if name not in __all__:
        raise AttributeError(f"module 'autotune' has no attribute {name!r}")
    from autotune import api

    return getattr(api, name)
