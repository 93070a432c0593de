"""What every sampler shares: which settings may be booted now, and the repairs of trials that failed."""

from collections.abc import Iterable

from autotune.engine import knobs
from autotune.engine.knobs import Settings
from autotune.search.changes import undone
from autotune.search.earlier import REPAIRED_WINNER_REASON, WINNER_REASON
from autotune.search.history import Trial, settings_key
from autotune.search.limits import with_screening_limits
from autotune.search.repairs import repair
from autotune.search.search import Candidate, Search

PUT_BACK_REASON = "putting back what the context may not need"
_RECENT_TRIALS = 20
_MOST_WINNER_BOOTS = 3


class Admission:
    """A filter that turns offered settings into candidates, each once, and leaves out what is booted or running."""

    def __init__(self, search: Search) -> None:
        self._search, self._offered = search, set(search.booted)
        self._running = {self._boot_identity(proposal.settings) for proposal in search.pending}
        compiling = {search.problem.deployment.compile_key(proposal.booted) for proposal in search.pending}
        self._compiling = compiling - search.costs.boots.compiled - {""}

    def admit(self, offered: Iterable[Settings]) -> list[Candidate]:
        search, fresh = self._search, []
        for settings in (search.to_boot(settings) for settings in offered):
            if (key := settings_key(settings)) not in self._offered:
                self._offered.add(key)
                fresh += [] if self._running and self._boot_identity(settings) in self._running else [settings]
        return [candidate for candidate in search.weigh(fresh) if not self._would_compile_twice(candidate.settings)]

    def _would_compile_twice(self, settings: Settings) -> bool:
        deployment = self._search.problem.deployment
        return (
            bool(self._compiling)
            and deployment.compile_key(with_screening_limits(self._search, settings)) in self._compiling
        )

    def _boot_identity(self, settings: Settings) -> object:
        """A key that is equal for settings that one boot can measure."""
        point = self._search.posterior.features(settings)
        if self._search.problem.can_screen:
            return point.key.choices, point.key.outside_the_space, point.shape.prefill_graphs, point.shape.draft_depth
        return self._search.posterior.identity(point)


def earlier_winner(search: Search) -> Candidate | None:
    """The winner of the study that this one comes after, until it has been tried or a rule excludes it."""
    problem = search.problem
    if not problem.earlier.winner or any(b.proposal.reason == WINNER_REASON for b in search.history.boots.values()):
        return None
    # The context that was fitted then may be too short for this study, or no longer fit.
    own_length = {name: value for name, value in problem.earlier.winner.items() if name != knobs.LENGTH}
    offered = (search.to_boot(problem.snap(s)) for s in (problem.earlier.winner, own_length))
    allowed = next((s for s in offered if search.rules.allow(s, problem.deployment.shape(s))), None)
    fresh = allowed is not None and settings_key(allowed) not in search.tried | search.booted
    return next(iter(search.weigh([allowed], in_order=False)), None) if allowed is not None and fresh else None


def repaired_winner(search: Search) -> Candidate | None:
    """The repair of the earlier study's winner, if that has failed here. One broken kernel leaves its other gains."""
    history, reasons = search.history, (WINNER_REASON, REPAIRED_WINNER_REASON)
    proposals = (boot.proposal for boot in history.boots.values())
    boots = [proposal for proposal in proposals if proposal.reason in reasons and proposal.retry_of is None]
    if not 0 < len(boots) < _MOST_WINNER_BOOTS:
        return None
    failed = next((t for t in history.judged() if t.failure and t.settings == boots[-1].settings), None)
    repaired = _free_repairs(search, [failed], failed.settings) if failed else []
    return next(iter(Admission(search).admit(filter(None, repaired))), None)


def with_compiling_back(search: Search) -> Candidate | None:
    """The leader with torch.compile again, once it has reached the longest context without. It is tried only once."""
    problem, leader = search.problem, search.posterior.ranked[0]
    reached = (
        not problem.objective.scores_workload and (leader.context or 0) >= problem.deployment.checkpoint.max_length
    )
    if not reached or any(boot.proposal.reason == PUT_BACK_REASON for boot in search.history.boots.values()):
        return None
    settings = undone(search, leader.settings, [knobs.EAGER, knobs.COMPILE_MODE])
    gains = problem.deployment.shape(settings).compiled > problem.deployment.shape(leader.settings).compiled
    return next(iter(Admission(search).admit([settings] * gains)), None)


def repair_of(search: Search, trial: Trial, floor: int) -> Settings | None:
    assert trial.failure
    return repair(search.problem, trial.settings, trial.failure, search.history.facts(trial), floor, search.booted)


def recent_repairs(search: Search, leader: Settings) -> list[Settings]:
    return _free_repairs(search, search.history.trials[-_RECENT_TRIALS:], leader)


def _free_repairs(search: Search, trials: Iterable[Trial], leader: Settings) -> list[Settings]:
    """The repairs of these trials that stay within the space, but for the context that they give up."""
    floor = search.problem.objective.context_floor(search.history.reference)
    repaired = (repair_of(search, trial, floor) for trial in trials if trial.failure)
    return [settings for settings in repaired if settings is not None and is_free_move(search, leader, settings)]


def is_free_move(search: Search, leader: Settings, settings: Settings) -> bool:
    """Whether the settings differ from the leader's only in knobs of the space whose values the user did not list."""
    space = search.problem.space.knobs
    changed = {name for name in settings.keys() | leader if settings.get(name) != leader.get(name)}
    return all(name in space and not space[name].asked for name in changed - set(knobs.SET_BY_THE_SEARCH))
