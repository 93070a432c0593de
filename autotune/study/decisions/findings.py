"""Reading the results of a confirmation from its plain boots."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from autotune.measure.statistics import Gain, Noise, Speeds, estimate_gain
from autotune.search.history import Boot, Outcome, Trial
from autotune.search.objective import Objective
from autotune.search.search import Search
from autotune.study.state import State
from autotune.study.verdict import Baseline, Finalist, Finding, Safety


@dataclass(frozen=True)
class Contender:
    """One of the launches that a confirmation compares. Its properties follow the study as it goes on."""

    state: State
    number: int
    """The number of its trial."""
    since: int = 0
    """The number of the first boot that counts."""

    @property
    def trial(self) -> Trial:
        return self.state.history.trials[self.number]

    @property
    def boots(self) -> list[Boot]:
        """The plain boots that have measured it, and count."""
        return self.state.history.proofs(self.trial, self.since)

    @property
    def safety(self) -> Safety:
        history = self.state.history
        if self.number in history.confirmed():
            return "safe"
        ruled_out = self.trial.failure or history.failed_under_stress(self.trial)
        # A baseline that misses a limit is still what the others are measured against.
        return "failed" if ruled_out or (self.trial.miss and self.trial is not history.reference) else "unchecked"

    def speeds(self, objective: Objective, outcomes: Sequence[Outcome]) -> Speeds:
        gpus = self.state.problem.gpus(self.trial.settings)
        return [[objective.mean_speed([m], gpus) for m in outcome.measurements] for outcome in outcomes]


def gain_over(ours: Contender, theirs: Contender, search_noise: Noise | None = None) -> Gain:
    """Our speed over theirs, by the plain boots of both. Until both have one, the search's measurements stand in.

    `search_noise` is the noise between the boots of the whole study. It is used until each side has two plain boots.
    """
    objective, alike = ours.state.problem.objective, _in_like_crowds(ours.boots, theirs.boots)
    pairs = min(map(len, alike))
    if exact := objective.exact_ratio(ours.trial, theirs.trial):
        return Gain.exactly(exact)
    own, other = alike if pairs else _stand_ins(ours, theirs)
    noise = search_noise if pairs < 2 and not ours.state.calibration.shortened else None
    return estimate_gain(ours.speeds(objective, own), theirs.speeds(objective, other), noise).but(boots=pairs)


def find_out(state: State, search: Search, finalist: Finalist) -> Finding:
    """A finalist's finding as the boots stand. An export keeps the gains that were proved for it."""
    standing, reference = state.progress.verdict, state.history.reference
    assert reference
    won = standing.finalist if standing and standing.status == "proved" and standing.reason else None
    proved = won if won and won.trial == finalist.trial and won.trial in state.history.confirmed() else None
    if proved and not finalist.chosen and set(finalist.rivals) <= set(proved.rivals):
        return proved.but(exported=True)
    ours, noise = Contender(state, finalist.trial, finalist.since), search.posterior.boot_noise
    finding = Finding(**dict(finalist), safety=ours.safety)
    if finding.safety != "safe":
        return finding
    baseline, *rivals = (Contender(state, number, finalist.since) for number in (reference.number, *finalist.rivals))
    return finding.but(
        gain=proved.gain if proved else gain_over(ours, baseline, noise),
        over_rivals={rival.number: gain_over(ours, rival, noise) for rival in rivals if rival.safety != "failed"},
    )


def findings_of(state: State, search: Search) -> list[Finding]:
    """The finding of each finalist. One that has become the baseline, because that failed, has none."""
    reference = state.history.reference
    return [find_out(state, search, f) for f in state.progress.finalists if reference and f.trial != reference.number]


def baseline_of(state: State, search: Search) -> Baseline:
    reference, objective = state.history.reference, state.problem.objective
    assert reference
    own = Contender(state, reference.number)
    baseline = Baseline(trial=own.number, safety=own.safety, is_own=not reference.settings)
    if not reference.miss:
        return baseline
    seen: list[Outcome] = [*own.boots] or [reference]
    excess = fmean(max(objective.violations(outcome, None).values(), default=0) for outcome in seen)
    # A context has no noise.
    surely = reference.violations.get("context", 0) > 0 or excess > search.posterior.boot_noise.margin(len(seen))
    return baseline.but(misses_limit="surely" if surely else "maybe")


def _in_like_crowds(ours: list[Boot], theirs: list[Boot]) -> tuple[list[Boot], list[Boot]]:
    """The most pairs of boots that met about as many neighbours on the host. Outside a sweep, that is all of them."""

    def near(crowd: float) -> tuple[list[Boot], list[Boot]]:
        own, other = ([boot for boot in side if 0 <= boot.crowd - crowd <= 1] for side in (ours, theirs))
        return own, other

    return max(
        map(near, {boot.crowd for boot in (*ours, *theirs)}), key=lambda sides: min(map(len, sides)), default=([], [])
    )


def _stand_ins(ours: Contender, theirs: Contender) -> tuple[Sequence[Outcome], Sequence[Outcome]]:
    """The boots to compare while one side has no plain boot that counts."""
    if ours.state.calibration.shortened:
        return [ours.trial], [theirs.trial]  # Plain boots serve other lengths than the search did.
    # A finalist was chosen for doing well in the search, so that measurement flatters it.
    return ours.state.history.proofs(ours.trial), theirs.state.history.proofs(theirs.trial) or [theirs.trial]
