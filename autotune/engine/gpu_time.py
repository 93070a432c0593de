"""Where a server's GPU time goes, by family of kernels. This is the tuner's side of `hooks/autotune_profile.py`."""

import json
import re
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autotune.engine.live_limits import give_order
from autotune.record import Record

EXTENSION_CLASS = "autotune_profile.GpuProfile"
ATTENTION, RECURRENT, LINEAR, EXPERTS = "attention", "recurrent", "linear", "experts"
COMMUNICATION, SAMPLING = "communication", "sampling"
FAMILIES = (ATTENTION, RECURRENT, LINEAR, EXPERTS, COMMUNICATION, SAMPLING)
_TAKING_SECONDS, _ANSWERING_SECONDS = 5, 300

GpuSeconds = dict[str, float]
"""A load's GPU seconds by kernel family. Sampling is all that does not grow with the layers, output head included."""

# The first match counts. Inductor names its small kernels after their neighbours, so their names say nothing.
_PATTERNS = {
    "": r"^triton_(poi|red|per)_",
    COMMUNICATION: r"nccl|cross_device_reduce|all_?reduce|all_?gather|reduce_?scatter|multimem",
    EXPERTS: r"moe|expert|group_gemm|groupproblemshape|grouped|topk_?(gating|softmax)|matmul_ogs|^bmm_",
    RECURRENT: r"gated_delta|gdn|^_?chunk_|causal_conv|mamba|selective_s|solve_tril|recompute_w_u|recurrent",
    ATTENTION: r"flash::|flash_fwd|attn|attention|_and_cache|fmha|_mha|mla_|with(paged|ragged)?kvcache|mergestates"
    r"|reduce_segments",
    SAMPLING: r"sampl|argmax|topk_topp|top_[kp]",
    LINEAR: r"gemm|gemv|marlin|machete|nvjet|matmul|scaled_mm|humming|xmma|cutlass",
}


class Trace(Record):
    """The kernels of one GPU. `order` gives each one that ran as an index into `names`."""

    names: list[str]
    order: list[int]
    nanoseconds: list[int]


def start_profile(control: Path, tick: Callable[[], None]) -> None:
    """Start the profiler. Raises ValueError if this vLLM gives no profile. `tick` may raise to stop the wait."""
    _ask(control, "start", tick)


def stop_profile(control: Path, tick: Callable[[], None]) -> Trace:
    """Stop the profiler and return the first rank's trace, which stands for all ranks."""
    return Trace.model_validate(_ask(control, "stop", tick))


def layer_kernels(control: Path, tick: Callable[[], None]) -> dict[str, list[str]]:
    """The kernels of each family in the running model, the commonest first. Raises ValueError if it does not tell."""
    return dict(_ask(control, "kernels", tick))


def _ask(control: Path, step: str, tick: Callable[[], None]) -> Any:
    order, answer, began = control / f"profile-{step}", control / f"profile-{step}.json", time.monotonic()
    give_order(order, "")
    while not answer.exists():
        tick()
        time.sleep(0.02)
        if time.monotonic() - began > (_TAKING_SECONDS if order.exists() else _ANSWERING_SECONDS):
            order.unlink(missing_ok=True)
            raise ValueError("the profiler's hook did not answer")
    reply = json.loads(answer.read_text())
    answer.unlink()
    if "error" in reply:
        raise ValueError(reply["error"])
    return reply


def by_family(trace: Trace) -> GpuSeconds:
    """Sum a trace by kernel family. A small kernel, such as a norm, counts with the next one that has a family."""
    named = [next((f for f, pattern in _PATTERNS.items() if re.search(pattern, n, re.I)), "") for n in trace.names]
    seconds: GpuSeconds = defaultdict(float)
    families, in_layers = [], False
    for own in (named[index] for index in trace.order):
        # What prepares a step, attention's own planning too, runs once however deep the model is.
        in_layers = own != SAMPLING and (in_layers or own == LINEAR)
        families.append(own if in_layers else SAMPLING)
    family, before_sampler = SAMPLING, False
    for own, nanoseconds in zip(reversed(families), reversed(trace.nanoseconds), strict=True):
        if own:
            # The output head is the last linear layer before the sampler.
            family = SAMPLING if own == LINEAR and before_sampler else own
            before_sampler = own == SAMPLING or (own == COMMUNICATION and before_sampler)
        seconds[family] += nanoseconds / 1e9
    return {family: seconds[family] for family in FAMILIES if family in seconds}
