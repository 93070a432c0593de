"""Screening and importing ahead lean on vLLM's internals. This notices when they do not work."""

from collections.abc import Callable

from autotune.engine.causes import OUT_OF_MEMORY, Cause, Failure
from autotune.search.history import Boot, History, Proposal
from autotune.study.ledger import Ledger
from autotune.study.sitting import Sitting

_ABOUT_LIMITS = (*OUT_OF_MEMORY, Cause.KV_CACHE_TOO_SMALL, Cause.INVALID_CONFIG, Cause.CUDA_FAULT, Cause.UNKNOWN)
_MAYBE_OURS = (Cause.UNKNOWN, Cause.TIMEOUT, Cause.CUDA_FAULT, Cause.DRIVER, Cause.UNKNOWN_FLAG)


def with_shortcuts(ledger: Ledger, proposal: Proposal) -> Proposal:
    """The proposal with each shortcut that has not been seen to fail."""
    problem, history = ledger.problem, ledger.history
    live_limits = problem.can_screen and "scheduler-cls" in problem.deployment.install.flags
    # A boot that was retried without both shortcuts counts against importing ahead alone.
    if live_limits and _broken(history, _tested_live_limits, lambda boot: boot.screened):
        ledger.note("This vLLM does not take batch limits while it runs, so each trial gets a boot of its own.")
        live_limits = False
    import_ahead = bool(problem.deployment.install.python) and not problem.boot_each
    if import_ahead and _broken(history, lambda boot: boot.proposal.import_ahead, lambda boot: boot.served):
        ledger.note("This vLLM does not start when it is imported ahead, so each boot imports it anew.")
        import_ahead = False
    booted = ledger.search.ceiling(proposal.settings) if live_limits else proposal.settings
    return proposal.but(booted=booted, live_limits=live_limits, import_ahead=import_ahead)


def plainer_retry(sitting: Sitting, failure: Failure) -> Proposal | None:
    """The same settings with one shortcut less, if that shortcut may be what failed."""
    proposal, boots = sitting.boot.proposal, sitting.ledger.history.boots.values()
    retry = proposal.but(retry_of=sitting.boot.number)
    if proposal.live_limits and (sitting.names_hook("autotune_limits") or "autotune_limits" in failure.evidence):
        return retry.but(booted=proposal.settings, live_limits=False)
    untested = proposal.import_ahead and failure.cause in _MAYBE_OURS and not any(boot.served for boot in boots)
    if proposal.booted != proposal.settings and failure.cause in _ABOUT_LIMITS and not untested:
        return retry.but(booted=proposal.settings)
    if failure.cause in _MAYBE_OURS:
        if proposal.import_ahead and not any(boot.served and boot.proposal.import_ahead for boot in boots):
            # While nothing has served, vLLM itself is the likelier cause, and one plain boot shows that.
            plain = {} if any(boot.served for boot in boots) else {"live_limits": False, "booted": proposal.settings}
            return retry.but(import_ahead=False, **plain)
        if proposal.live_limits and not any(boot.screened for boot in boots):
            return retry.but(booted=proposal.settings, live_limits=False)
    return None


def _tested_live_limits(boot: Boot) -> bool:
    both_dropped = boot.failure and boot.retry and boot.retry.import_ahead != boot.proposal.import_ahead
    return boot.proposal.live_limits and not both_dropped


def _broken(history: History, used: Callable[[Boot], bool], worked: Callable[[Boot], bool]) -> bool:
    """It has never worked, and either a server ran without its effect, or a retry without it served."""
    boots = history.boots
    if any(used(boot) and worked(boot) for boot in boots.values()):
        return False
    return any(
        boot.served and (used(boot) or (boot.proposal.retry_of is not None and used(boots[boot.proposal.retry_of])))
        for boot in boots.values()
    )
