"""The results of a confirmation, and the one rule that names the winner from them."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from autotune.measure.statistics import SMALLEST_GAIN, Gain, Status
from autotune.record import Record
from autotune.search.space import LeftOut

Safety = Literal["safe", "failed", "unchecked"]
"""Whether a launch has passed a stressed plain boot, has failed one, or has had none."""
Ending = Literal["budget", "trials", "exhausted"]
"""Why a search stopped."""
Reason = Literal["gain", "limit", "failure", "choice"]
"""Why a finalist replaces the baseline: it is better, the baseline misses a limit or fails, or the user chose it."""
GAINS = ("proved", "likely")


class Baseline(Record):
    """What is known of the launch that the finalists are measured against."""

    trial: int
    safety: Safety
    is_own: bool
    """Whether it is the user's launch. If not, that one has failed, and this is the first that served."""
    misses_limit: Literal["no", "maybe", "surely"] = "no"
    """Whether it misses a limit. With `maybe`, the noise between boots could explain the miss."""


class Finalist(Record):
    """A trial that the search has chosen for confirmation."""

    trial: int
    lossy: bool = False
    """Whether it gives up precision that the baseline has."""
    exported: bool = False
    """Whether it is the export of an earlier round."""
    chosen: bool = False
    """Whether the user has asked for it. It then needs only to be safe."""
    rivals: tuple[int, ...] = ()
    """The trials that it must beat besides the baseline: the best lossless one, and the export of an earlier round."""
    since: int = 0
    """The number of the first boot that counts for it. Earlier boots did not alternate with its own."""


class Finding(Finalist):
    """What the confirmation found out about a finalist."""

    safety: Safety
    gain: Gain | None = None
    """Its gain over the baseline, once it is safe."""
    over_rivals: dict[int, Gain] = Field(default_factory=dict)
    """Its gain over each rival that has not failed, by the rival's trial."""

    @property
    def gains(self) -> list[Gain]:
        return [*filter(None, [self.gain]), *self.over_rivals.values()]

    def wins_by(self, gain: Gain) -> bool:
        """Whether one of its gains is sure enough to export. A loss of precision needs its whole interval above 1."""
        return gain.status in GAINS and (gain.low > 1 or self.exported or not self.lossy)


class Verdict(Record):
    """The result of a study, with trials by their numbers."""

    winner: int | None
    """The trial that is exported. None if no launch can be."""
    status: Status
    reason: Reason | None = None
    """Why the winner replaces the baseline. None where the baseline stays."""
    candidate: int | None = None
    """A safe finalist that leads, but not surely enough to win. It is offered beside the export."""
    findings: tuple[Finding, ...] = ()
    ended: Ending = "exhausted"
    settling_budget: float | None = None
    """The total budget that should settle an unsure verdict."""
    untried: tuple[LeftOut, ...] = ()

    @property
    def finalist(self) -> Finding | None:
        """The finding that the verdict is about: the winner's, the candidate's, or else the first that did not fail."""
        by_trial = {finding.trial: finding for finding in self.findings if finding.safety != "failed"}
        return next((by_trial[n] for n in (self.winner, self.candidate, *by_trial) if n in by_trial), None)

    @property
    def gain(self) -> Gain | None:
        return self.finalist.gain if self.finalist else None

    @property
    def unsure(self) -> bool:
        """Whether more time may change the export."""
        return (self.status in ("likely", "inconclusive") and self.reason != "choice") or self.candidate is not None

    @property
    def needs_confirming(self) -> bool:
        """Whether it is unsure for want of confirming boots, and not for want of a search."""
        return self.unsure and any(map(is_open, self.findings))


def name_winner(baseline: Baseline, findings: Sequence[Finding], searched_out: bool) -> Verdict:
    """The first finalist that qualifies wins. If none does, the baseline stays.

    `searched_out` says that the search has left nothing promising untried.
    """
    candidate = None
    beat_baseline = {finding.trial for finding in findings if _case_for(finding, [], baseline)}
    lossless = {finding.trial for finding in findings if not finding.lossy}
    for finding in findings:
        # A rival stands in the way only if it could be exported itself, except that new losses of precision must pay.
        rivals = beat_baseline | (lossless if finding.lossy and not finding.exported else set())
        over_rivals = [gain for trial, gain in finding.over_rivals.items() if trial in rivals]
        if case := _case_for(finding, over_rivals, baseline):
            status, reason = case
            return Verdict(winner=finding.trial, status=status, reason=reason, candidate=candidate, findings=findings)
        if candidate is None and _leads(finding):
            candidate = finding.trial
    # The user's own launch changes nothing, so it needs no proof. Any other must be safe.
    usable = baseline.safety == "safe" or (baseline.is_own and baseline.safety == "unchecked")
    winner = baseline.trial if usable and baseline.misses_limit == "no" else None
    nothing_open = searched_out and not any(map(is_open, findings))
    status = "no_gain" if nothing_open and (winner is not None or baseline.misses_limit != "no") else "inconclusive"
    return Verdict(winner=winner, status=status, candidate=candidate, findings=findings)


def is_beaten(finding: Finding) -> bool:
    """Whether a finalist has been shown to gain nothing over the baseline or over one of its rivals."""
    return any(gain.status == "no_gain" for gain in finding.gains)


def is_open(finding: Finding) -> bool:
    """Whether a finalist has neither failed nor been beaten."""
    return finding.safety != "failed" and not is_beaten(finding)


def _case_for(finding: Finding, over_rivals: list[Gain], baseline: Baseline) -> tuple[Status, Reason] | None:
    """How surely a finalist qualifies, and why. None if it does not."""
    if finding.safety != "safe" or finding.gain is None or not all(map(finding.wins_by, over_rivals)):
        return None
    unsure = any(gain.status == "likely" for gain in over_rivals)
    if finding.chosen:
        return finding.gain.status, "choice"
    if baseline.misses_limit == "surely":
        return "likely" if unsure else "proved", "limit"
    if finding.wins_by(finding.gain):
        return "likely" if unsure else finding.gain.status, "gain"
    if baseline.misses_limit == "maybe":
        return "likely", "limit"
    if baseline.safety == "failed":
        return "proved", "failure"
    if not baseline.is_own and baseline.safety == "unchecked" and not finding.lossy:
        return "inconclusive", "failure"
    return None


def _leads(finding: Finding) -> bool:
    ahead = all(gain.ratio > 1 + SMALLEST_GAIN for gain in finding.gains)
    return finding.safety == "safe" and ahead and not is_beaten(finding)
