"""What the survey has found: for each kernel, the whole model's GPU time as its slice predicts it, or its failure."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from autotune.engine import gpu_time, knobs
from autotune.engine.causes import Cause, Failure
from autotune.engine.knobs import Settings
from autotune.hardware.checkpoint import Checkpoint
from autotune.search.history import Boot, History, Slice, settings_key

_REFUSALS = (Cause.UNSUPPORTED_BACKEND, Cause.TOOLCHAIN, Cause.BROKEN_INSTALL)
MATRIX_FAMILIES = {gpu_time.LINEAR, gpu_time.EXPERTS}
"""The families that a profile cannot tell apart, since some libraries give their kernels the same names."""


@dataclass(frozen=True)
class Finding:
    kernel: Settings
    """The values of the knobs of one family of kernels."""
    boot: int
    gpu_time: float | None = None
    """The GPU time, as a ratio to that with the kernels that the survey started from."""
    failure: Failure | None = None
    refused: bool = False
    """Whether the whole model would fail too."""


def surveys(history: History) -> list[Boot]:
    return [boot for boot in history.boots.values() if boot.proposal.slices]


def kernels_in(changes: Settings) -> dict[str, Settings]:
    """A slice's changes, by family."""
    families: dict[str, Settings] = {}
    for name, value in changes.items():
        families.setdefault(knobs.spec_of(name).family, {})[name] = value
    return families


def packed(kernels: Iterable[Settings]) -> list[Settings]:
    """The changes of as few slices as can time these kernels. Each has families that a profile tells apart."""
    families: dict[str, list[Settings]] = {}
    for kernel in kernels:
        (family,) = kernels_in(kernel)
        families.setdefault("matrix" if family in MATRIX_FAMILIES else family, []).append(kernel)
    rows = itertools.zip_longest(*families.values(), fillvalue={})
    return [{name: value for kernel in row for name, value in kernel.items()} for row in rows]


def spare_of(changes: Settings) -> Settings:
    """What is still to be timed if a slice does not boot: all but its matrix kernel, which is the likelier to fail."""
    rest = {name: value for name, value in changes.items() if knobs.spec_of(name).family not in MATRIX_FAMILIES}
    return rest if rest != changes else {}


def findings(history: History, checkpoint: Checkpoint) -> dict[str, Finding]:
    """The latest finding for each kernel, by the key of its settings."""
    return {settings_key(found.kernel): found for boot in surveys(history) for found in findings_of(boot, checkpoint)}


def findings_of(boot: Boot, checkpoint: Checkpoint) -> Iterator[Finding]:
    if not (boot.slices and (reference := boot.slices[0].gpu_seconds) and checkpoint.slice):
        return
    depth = checkpoint.layers / checkpoint.slice.layers
    whole = sum(seconds * (1 if family == gpu_time.SAMPLING else depth) for family, seconds in reference.items())
    for other in boot.slices[1:]:
        kernels = kernels_in(other.changes)
        for family, kernel in kernels.items():
            if other.gpu_seconds:
                own = {family} | (MATRIX_FAMILIES - kernels.keys() if family in MATRIX_FAMILIES else set())
                added = sum(other.gpu_seconds.get(name, 0) - reference.get(name, 0) for name in own)
                # A kernel can save no more time than its family took.
                added = max(added, -reference.get(family, math.inf))
                yield Finding(kernel, boot.number, gpu_time=max(1 + depth * added / whole, 0.1))
            elif other.failure and _is_blamed(other, kernel, boot):
                yield Finding(kernel, boot.number, failure=other.failure, refused=_is_refusal(other.failure))


def _is_refusal(failure: Failure) -> bool:
    """Whether a slice's failure holds for the whole model too: it is of the GPU, the install or a layer's shape."""
    return failure.cause in _REFUSALS or bool(failure.cause is Cause.DRIVER and failure.kernel_flag)


def _is_blamed(failed: Slice, kernel: Settings, boot: Boot) -> bool:
    """Whether a kernel is to blame for its slice's failure: the rest ran without it, or a refusal names it."""
    assert failed.failure
    rest = {name: value for name, value in failed.changes.items() if name not in kernel}
    named = {knobs.spec_of(name).family for name in failed.failure.suspects}
    ran_without = any(other.changes == rest and other.gpu_seconds for other in boot.slices)
    return ran_without or (_is_refusal(failed.failure) and named == kernels_in(kernel).keys())
