"""Whether a failure belongs to the settings, and what is booted again if it does not."""

from autotune.engine import knobs
from autotune.engine.causes import Cause, Failure
from autotune.engine.facts import Facts
from autotune.engine.kernels import is_kernel
from autotune.engine.knobs import Settings
from autotune.search.history import Boot, Proposal
from autotune.search.problem import Problem
from autotune.study.decisions.shortcuts import plainer_retry
from autotune.study.decisions.situation import Situation

_MOST_FAULTS = 3
"""The number of machine faults under one proposal after which its settings take the blame."""


def is_machine_fault(now: Situation, boot: Boot, failure: Failure) -> bool:
    deployment = now.problem.deployment
    if failure.cause is Cause.GPU_BUSY:
        # A share that fitted when the study began fails only because something else has come.
        share = deployment.shape(boot.proposal.booted).share
        fitted = all(share * gpu.total_bytes < gpu.free_bytes - 2**29 for gpu in deployment.gpus)
        return fitted or "memory profiling" in failure.evidence
    other_cards = not boot.proposal.faults and len(deployment.gpus) >= 2 * boot.gpus
    if failure.cause in (Cause.CUDA_FAULT, Cause.DRIVER) and other_cards and not failure.kernel_flag:
        # One failing card looks just like a bad setting or driver. Other cards can tell them apart.
        return True
    lost_driver = failure.cause is Cause.DRIVER and "PTX" not in failure.evidence and now.history.reference
    return failure.cause in (Cause.PORT_IN_USE, Cause.WORKER_LOST) or bool(lost_driver)


def fallen_back(problem: Problem, settings: Settings, facts: Facts) -> Failure | None:
    """The failure of a boot in which vLLM replaced the chosen kernel with another. Among mixed formats that is none."""
    kernel, mixed = facts.fell_back, len(problem.deployment.checkpoint.linear_formats) > 1
    if not kernel or mixed or settings.get(knobs.LINEAR) in (None, knobs.AUTO):
        return None
    if is_kernel(kernel, facts.kernels.get("linear", "")):
        return None  # The warning is about other layers, such as those that are not quantized.
    evidence = f"vLLM has no {kernel} kernel for these layers, and fell back to its own choice."
    return Failure(cause=Cause.UNSUPPORTED_BACKEND, evidence=evidence, suspects=(knobs.LINEAR,))


def search_retry(now: Situation, boot: Boot, failure: Failure, log: str) -> Proposal | None:
    """The retry of a search boot that gave no trial."""
    proposal = boot.proposal
    if is_machine_fault(now, boot, failure) and proposal.faults < _MOST_FAULTS:
        return proposal.but(retry_of=boot.number, faults=proposal.faults + 1)
    return plainer_retry(now.history, boot, failure, log)


def plain_retry(now: Situation, boot: Boot, failure: Failure, is_first: bool) -> Proposal | None:
    """The retry of a confirming boot."""
    proposal, estimate = boot.proposal, boot.facts.estimated_max_model_len
    if is_machine_fault(now, boot, failure) and proposal.faults < _MOST_FAULTS:
        return proposal.but(faults=proposal.faults + 1)
    if proposal.import_ahead:
        return proposal.but(import_ahead=False)
    # A length that the search fitted can miss on a plain boot, which may compile and so leave less room.
    searched = boot.confirms is not None and now.history.trials[boot.confirms].settings
    fitted = (
        is_first and searched and knobs.LENGTH in searched and proposal.settings[knobs.LENGTH] == searched[knobs.LENGTH]
    )
    if failure.cause is Cause.KV_CACHE_TOO_SMALL and estimate and fitted:
        shorter = proposal.settings | {knobs.LENGTH: now.problem.objective.usable_length(estimate, estimate)}
        return proposal.but(settings=shorter, booted=shorter)
    return None
