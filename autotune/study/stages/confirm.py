"""The confirm step: plain boots that show whether each finalist is safe, and how sure its gain is."""

import functools

from autotune.measure.statistics import NEGLIGIBLE_GAIN, Gain
from autotune.study.decisions.findings import Contender, baseline_of, find_out, findings_of
from autotune.study.stages.alternate import Entrant, alternate
from autotune.study.stages.booter import Booter
from autotune.study.verdict import GAINS, Finalist, Verdict, name_winner
from autotune.study.view import StudyView

_MOST_PAIRS = 24
"""The most pairs of boots that a round adds for a finalist."""
_PAIRS_ON_HOPE = 6
"""The pairs after which a finalist gets more only while its gain is likely, or if a resume is to settle it."""


def confirm(view: StudyView, booter: Booter, settles: bool) -> None:
    """Confirm the finalists in their order until one beats the baseline. If none does, make the baseline safe."""
    history, finalists = view.state.history, view.state.progress.finalists
    for finalist in finalists:
        booter.take_reference()
        booter.make_safe(history.trials[finalist.trial])
        if finalist.chosen and history.reference and finalist.trial == history.reference.number:
            return
        so_far = len(Contender(view.state, finalist.trial, finalist.since).boots)
        alternate(functools.partial(_undecided, view, booter, finalist, settles), so_far + _MOST_PAIRS)
        if history.reference and (verdict := _verdict(view)).winner == finalist.trial and verdict.reason != "failure":
            # The best lossless launch is exported beside a lossy winner, so it should be safe too.
            repair = [history.reference.number] * bool(finalist.lossy and history.reference.settings)
            for rival in finalist.rivals or repair:
                booter.make_safe(history.trials[rival], needed=False)
            return
    # Where all finalists have failed, the next round may find a better use for the time.
    if history.reference and not (finalists and all(history.trials[f.trial].failure for f in finalists)):
        booter.make_safe(history.reference, needed=bool(history.reference.settings))


def _verdict(view: StudyView) -> Verdict:
    with view.now() as now:
        return name_winner(baseline_of(view.state, now.search), findings_of(view.state, now.search), searched_out=False)


def _undecided(view: StudyView, booter: Booter, finalist: Finalist, settles: bool) -> list[Entrant]:
    """The finalist, and each launch that it is not yet known to beat. Empty once it has won or lost."""
    state, reference = view.state, view.state.history.reference
    if reference is None or finalist.chosen or finalist.trial == reference.number or finalist.trial in booter.given_up:
        return []
    with view.now() as now:
        finding, baseline = find_out(state, now.search, finalist), baseline_of(state, now.search)
    if finding.gain is None:
        return []
    gains = finding.over_rivals
    if baseline.misses_limit != "surely" and baseline.safety != "failed":
        gains = {baseline.trial: finding.gain} | gains
    # Against a baseline that may miss a limit, the boots are to show whether it does, whatever the gain.
    lost = (n for n, gain in gains.items() if _is_decided(gain, "no_gain"))
    if any(number != baseline.trial or baseline.misses_limit == "no" for number in lost):
        return []
    ours = Contender(state, finalist.trial, finalist.since)
    others = [Contender(state, n, finalist.since) for n, gain in gains.items() if not _is_decided(gain, "proved")]
    doubtful = (other for other in others if gains[other.number].status not in GAINS)
    if not settles and any(min(len(ours.boots), len(other.boots)) >= _PAIRS_ON_HOPE for other in doubtful):
        return []
    two_rounds = 2 * sum(booter.seconds(each.trial, stress=False).likely for each in (ours, *others))

    def is_stressed(other: Contender) -> bool:
        """Whether it may still be exported. A soak now then saves a boot later, but must not cost the proof."""
        gain = gains[other.number]
        if any(boot.stressed for boot in state.history.proofs(other.trial)):
            return False
        if other.number == baseline.trial and baseline.is_own and baseline.misses_limit == "no":
            return gain.ratio < 1 + NEGLIGIBLE_GAIN  # The user's own launch can stay without one.
        has_time = booter.seconds(other.trial, stress=True).likely + two_rounds <= booter.budget().left
        # The best lossless launch is exported beside a lossy winner.
        return not finding.wins_by(gain) or (other.number in finalist.rivals and has_time)

    opponents = [Entrant(other, booter, is_stressed(other)) for other in others]
    # Where time runs out, an export that is safe counts for more than a sure gain.
    opponents.sort(key=lambda opponent: not opponent.stress)
    return [Entrant(ours, booter), *opponents] if opponents else []


def _is_decided(gain: Gain, status: str) -> bool:
    return gain.may_stop and gain.status == status
