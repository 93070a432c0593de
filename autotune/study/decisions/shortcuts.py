"""Screening and importing ahead lean on vLLM's internals. This notices when they do not work."""

from collections.abc import Callable, Iterator

from autotune.engine.causes import IN_CAPTURE, OUT_OF_MEMORY, Cause, Failure
from autotune.search.history import Boot, History, Proposal
from autotune.search.limits import with_screening_depths, with_screening_limits
from autotune.search.problem import Problem
from autotune.search.search import Search

LIMITS_HOOK, _PROFILE_HOOK = "autotune_limits", "autotune_profile"
_ABOUT_LIMITS = (*OUT_OF_MEMORY, Cause.KV_CACHE_TOO_SMALL, Cause.INVALID_CONFIG, Cause.CUDA_FAULT, Cause.UNKNOWN)
_MAYBE_OURS = (Cause.UNKNOWN, Cause.TIMEOUT, Cause.CUDA_FAULT, Cause.DRIVER, Cause.UNKNOWN_FLAG)


def with_shortcuts(search: Search, proposal: Proposal) -> Proposal:
    """The proposal with each shortcut that has not been seen to fail."""
    problem, history = search.problem, search.history
    shape = problem.deployment.shape(proposal.settings)
    live_limits = _may_screen(problem) and shape.gpus == shape.model_shards and not _live_limits_are_broken(history)
    profile = _may_profile(problem) and not _profiling_is_broken(history)
    booted = proposal.settings
    if live_limits:
        booted = with_screening_depths(search, with_screening_limits(search, booted))
    return proposal.but(booted=booted, live_limits=live_limits, profile=profile, import_ahead=imports_ahead(search))


def imports_ahead(search: Search) -> bool:
    return search.problem.can_import_ahead and not _importing_ahead_is_broken(search.history)


def shortcut_notes(problem: Problem, history: History) -> Iterator[str]:
    if _may_screen(problem) and _live_limits_are_broken(history):
        yield "This vLLM does not take batch limits while it runs, so each trial gets a boot of its own."
    if _may_profile(problem) and _profiling_is_broken(history):
        yield "This vLLM gives no profile of the GPU, so the kernels are not surveyed, and only a boot can time one."
    if problem.can_import_ahead and _importing_ahead_is_broken(history):
        yield "This vLLM does not start when it is imported ahead, so each boot imports it anew."


def plainer_retry(history: History, boot: Boot, failure: Failure, log: str) -> Proposal | None:
    """The same settings with one shortcut less, if that shortcut may be what failed."""
    proposal, boots = boot.proposal, history.boots.values()
    retry = proposal.but(retry_of=boot.number)
    in_traceback = f"{LIMITS_HOOK}.py" in log or f"No module named '{LIMITS_HOOK}'" in log
    if proposal.live_limits and (
        in_traceback or LIMITS_HOOK in failure.evidence or "--scheduler-cls" in failure.evidence
    ):
        return retry.but(booted=proposal.settings, live_limits=False)
    if proposal.profile and (_PROFILE_HOOK in failure.evidence or f"No module named '{_PROFILE_HOOK}'" in log):
        return retry.but(profile=False)
    untested = proposal.import_ahead and failure.cause in _MAYBE_OURS and not any(boot.served for boot in boots)
    if proposal.booted != proposal.settings and failure.cause in _ABOUT_LIMITS and not untested:
        return retry.but(booted=proposal.settings)
    if failure.cause in _MAYBE_OURS and not failure.kernel_flag:
        # A forked boot warms up fewer graphs, and a kernel that is first built during a capture fails it.
        in_capture = any(sign in log for sign in IN_CAPTURE)
        if proposal.import_ahead and (in_capture or not any(b.served and b.proposal.import_ahead for b in boots)):
            # While nothing has served, vLLM itself is the likelier cause, and one plain boot shows that.
            without_hooks = {"live_limits": False, "profile": False, "booted": proposal.settings}
            plain = {} if any(boot.served for boot in boots) else without_hooks
            return retry.but(import_ahead=False, **plain)
        if proposal.live_limits and not any(boot.screened for boot in boots):
            return retry.but(booted=proposal.settings, live_limits=False)
        if proposal.profile and not any(boot.served and boot.proposal.profile for boot in boots):
            return retry.but(profile=False)
    return None


def _may_screen(problem: Problem) -> bool:
    return problem.can_screen and "scheduler-cls" in problem.deployment.install.flags


def _may_profile(problem: Problem) -> bool:
    deployment, flag = problem.deployment, "worker-extension-cls"
    free = flag in deployment.install.flags and not deployment.given(flag)
    return bool(deployment.gpus) and free and not problem.boot_each


def _profiling_is_broken(history: History) -> bool:
    """Whether profiling has been seen not to work. A boot that ran out of time for its profile does not count."""
    boots = history.boots.values()
    in_vain = any(boot.profile and not boot.profile.gpu_seconds for boot in boots)
    retried = (history.boots[b.proposal.retry_of] for b in boots if b.served and b.proposal.retry_of is not None)
    dropped = (boot for boot in retried if boot.retry and boot.proposal.profile and not boot.retry.profile)
    return in_vain or any(boot.retry and boot.retry.import_ahead == boot.proposal.import_ahead for boot in dropped)


def _live_limits_are_broken(history: History) -> bool:
    def tested(boot: Boot) -> bool:
        """Whether a boot tried live limits. One that was retried without both shortcuts says nothing of them."""
        both_dropped = boot.failure and boot.retry and boot.retry.import_ahead != boot.proposal.import_ahead
        return boot.proposal.live_limits and not both_dropped

    return _broken(history, tested, lambda boot: boot.screened)


def _importing_ahead_is_broken(history: History) -> bool:
    return _broken(history, lambda boot: boot.proposal.import_ahead, lambda boot: boot.served)


def _broken(history: History, used: Callable[[Boot], bool], worked: Callable[[Boot], bool]) -> bool:
    """Whether a shortcut has never worked, and a server ran without its effect or served once it was dropped."""
    boots = history.boots
    if any(used(boot) and worked(boot) for boot in boots.values()):
        return False
    return any(
        boot.served and (used(boot) or (boot.proposal.retry_of is not None and used(boots[boot.proposal.retry_of])))
        for boot in boots.values()
    )
