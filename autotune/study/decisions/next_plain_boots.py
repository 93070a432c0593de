"""Which plain boots the confirmation makes: first one that makes the finalist safe, then pairs that make it sure."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from autotune.engine.knobs import Settings
from autotune.search.history import Trial
from autotune.study.decisions.budget import first_plain_boot
from autotune.study.decisions.comparison import Comparison, compare
from autotune.study.decisions.finalist import choose_finalist
from autotune.study.decisions.shortcuts import imports_ahead
from autotune.study.decisions.situation import Situation
from autotune.study.decisions.verdict import best_lossless, judge, kept_or_replaced
from autotune.study.state import Ending, Verdict

_MOST_PAIRS = 6
"""One run adds so many for a finalist. A resume that is meant to settle a verdict adds more."""
_MOST_PAIRS_TO_SETTLE = 24


@dataclass(frozen=True)
class PlainBoot:
    of: Trial | Settings
    """Settings become a new trial, which the same boot confirms."""
    stress: bool
    needed: bool = True
    """Without it, nothing is exported or no gain can be stated."""
    import_ahead: bool = False
    """Its launch has served a plain boot, and this one is only for the noise between boots."""


def next_plain_boots(now: Situation, settles: int | None, given_up: Collection[int | None]) -> list[PlainBoot]:
    """The boots to make before deciding again, for as long as each fits and serves.

    `settles` is the finalist of an unsure verdict, which is kept unless it fails. `given_up` has the trials whose plain
    boot was cut off or failed without ruling them out, and None if that of a new trial was.
    """
    finalist = _finalist(now, settles, may_add_trial=None not in given_up)
    if isinstance(finalist, dict):
        return [PlainBoot(finalist, stress=True)]
    if finalist and finalist.number not in now.history.confirmed():
        return [PlainBoot(finalist, stress=True)]
    standing = now.progress.verdict
    if not finalist or finalist is now.history.reference:
        return []
    if standing and standing.finalist == finalist.number and not standing.unsure:
        return []
    comparison = _comparison(now, finalist)
    most = _MOST_PAIRS if settles is None else _MOST_PAIRS_TO_SETTLE
    if not comparison.settled and min(len(comparison.ours), len(comparison.theirs)) < most:
        pair = _next_pair(now, comparison)
        if fits(now, pair[0], given_up):
            return pair
    return _last_checks(now, comparison)


def fits(now: Situation, boot: PlainBoot, given_up: Collection[int | None]) -> bool:
    """A boot without which nothing is exported is begun whenever it may end in time."""
    if not isinstance(trial := boot.of, Trial):
        return True
    budget = now.budget
    seconds = first_plain_boot(now.search, trial) if boot.stress else now.search.costs.plain_boot(trial)
    in_time = seconds.low <= budget.deadline if boot.stress and boot.needed else seconds.likely <= budget.left
    # Only the baseline's first plain boot, which the gain rests on, may run into the budget's grace.
    first = boot.needed and not now.history.proofs(trial) and seconds.high <= budget.deadline
    return trial.number not in given_up and (in_time or first)


def conclude(now: Situation, settles: int | None, ended: Ending) -> Verdict:
    finalist = _finalist(now, settles, may_add_trial=False)
    assert not isinstance(finalist, dict)
    rival = finalist if finalist is not now.history.reference else None
    comparison = _comparison(now, rival) if rival and rival.number in now.history.confirmed() else None
    verdict = judge(now.search, now.budget, finalist, comparison, ended).but(confirmed_from=_since(now, finalist))
    return kept_or_replaced(now.history, now.progress.verdict, verdict)


def _finalist(now: Situation, settles: int | None, may_add_trial: bool) -> Trial | Settings | None:
    if settles is not None and (kept := now.history.trials[settles]).status == "complete":
        return kept
    may_add_trial = may_add_trial and settles is None
    return choose_finalist(now.search, now.budget if may_add_trial else replace(now.budget, trials_left=0))


def _next_pair(now: Situation, comparison: Comparison) -> list[PlainBoot]:
    """The order is ABBA, so that a steady drift weighs on both sides alike."""
    ours, theirs = len(comparison.ours), len(comparison.theirs)
    # The baseline is stressed only if it may be what is exported. A lead within the noise may be gone after this boot.
    stress = _is_unsafe(now, comparison.reference) and not (comparison.finalist_wins and comparison.gain.low > 1)
    ahead = imports_ahead(now.search) and min(ours, theirs) > 0
    finalist = [PlainBoot(comparison.finalist, stress=False, import_ahead=ahead)] * (ours <= theirs)
    reference = [PlainBoot(comparison.reference, stress, import_ahead=ahead and not stress)] * (theirs <= ours)
    return reference + finalist if theirs % 2 else finalist + reference


def _last_checks(now: Situation, comparison: Comparison) -> list[PlainBoot]:
    reference = comparison.reference
    if not comparison.finalist_wins:
        return [PlainBoot(reference, stress=True)] * _is_unsafe(now, reference)
    lossless = best_lossless(now.search, comparison.finalist)
    if lossless and lossless is not reference and lossless.number not in now.history.confirmed():
        return [PlainBoot(lossless, stress=True, needed=False)]
    return []


def _is_unsafe(now: Situation, reference: Trial) -> bool:
    return not reference.miss and reference.number not in now.history.confirmed()


def _comparison(now: Situation, finalist: Trial) -> Comparison:
    return compare(now.search, finalist, _since(now, finalist), same_workload=now.calibration.shortened is None)


def _since(now: Situation, finalist: Trial | None) -> int:
    """The number of the first boot that counts for this finalist."""
    verdict = now.progress.verdict
    kept = verdict and finalist and verdict.finalist == finalist.number
    return verdict.confirmed_from if verdict and kept else now.progress.confirmed_from
