"""The models of a study, kept up to date with its history, and how they weigh a candidate."""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from autotune import priors
from autotune.engine import knobs
from autotune.engine.knobs import Settings
from autotune.engine.shape import Shape
from autotune.measure.statistics import NEGLIGIBLE_GAIN
from autotune.measure.workload import Workload
from autotune.search.history import History, Proposal, settings_key
from autotune.search.methods import method_for
from autotune.search.models.context_posterior import ContextPosterior
from autotune.search.models.costs import Costs, Pace, Seconds
from autotune.search.models.features import Features
from autotune.search.models.memory import MemoryModel
from autotune.search.models.posterior import Identity, Posterior
from autotune.search.problem import Problem
from autotune.search.rules import Rules
from autotune.search.space import value_text

_ASKED_BONUS = 0.02
"""The least gain that is credited to a value that the user listed and no trial has had."""
CHANGE_PENALTY, _HALVING_PENALTY, _ROOM_POWER = 0.99, 0.96, 3
_RECENT_BOOTS = 200


@dataclass(frozen=True)
class Candidate:
    settings: Settings
    identity: Identity
    gain: float
    """The expected improvement, as a logarithm."""
    cost: Seconds
    gpus: int
    context: int
    priority: float
    """What the gain counts for in the order of boots. It has no unit, and only compares candidates of one search."""

    @property
    def rate(self) -> float:
        """The acquisition value: the priority for each second."""
        return self.priority / self.cost.likely


class Search:
    """The search's models.

    They follow from the problem and the history, so a resumed study goes on as it would have.
    """

    def __init__(self, problem: Problem, history: History) -> None:
        self.problem, self.history = problem, history
        self.tried: set[str] = set()
        """The key of each trial's settings."""
        self.version = 0
        """A counter that grows whenever the models change."""
        self._posterior: Posterior | None = None
        self._tried_values: set[tuple[str, str]] = set()
        self._counted = 0
        self._known: object = None
        self.workload: Workload

    def update(self, workload: Workload, pace: Pace, pending: Sequence[Proposal] = ()) -> "Search":
        """Fit the models to the history. `pending` are the boots that still run."""
        problem, history = self.problem, self.history
        if (known := (history.version, id(problem), workload, pace, tuple(pending))) == self._known:
            return self
        self._known, self.version = known, self.version + 1
        self.memory = MemoryModel(problem.deployment, list(history.boots.values())[-_RECENT_BOOTS:])
        self.rules = Rules(problem, history, self.memory)
        self.costs = Costs(problem, history, pace)
        workload = method_for(problem).planned_workload(workload, history.trials)
        if self._posterior and workload != self.workload:
            self._posterior = None
        self.workload, self.pending = workload, pending
        self._pending_values = {value for proposal in pending for value in self._asked_values(proposal.settings)}
        for trial in (trial for trial in history.trials[self._counted :] if trial.boot not in history.excused):
            self.tried.add(settings_key(trial.settings))
            self._tried_values |= self._asked_values(trial.settings)
        self._counted = len(history.trials)
        self._reference_shape = problem.deployment.shape(history.reference.settings if history.reference else {})
        judged = [trial for trial in history.judged() if not self.rules.blames_share(trial)]
        self._depths_served = defaultdict[str, set[int]](set)
        for trial in judged:  # A trial that failed counts as the depth 0.
            shape = problem.deployment.shape(trial.settings)
            self._depths_served[shape.drafter].add(shape.draft_depth * bool(trial.measurements))
        begun = [*(trial.settings for trial in judged), *(proposal.settings for proposal in pending)]
        self._host_knobs_tried = self.problem.only_for_host.intersection(
            name for settings in begun for name in settings
        )
        self._drafters = self._known_drafters(begun) if knobs.SPECULATION in problem.space.knobs else None
        self._degrees = (
            {problem.deployment.shape(s).tensor_parallel for s in begun} if problem.objective.compares_layouts else None
        )
        # A trial's own settings may differ from those proposed, by a length that was fitted.
        boots = (
            boot
            for boot in history.boots.values()
            if boot.number not in history.excused and not (boot.proposal.slices or boot.proposal.for_answers)
        )
        self.booted = {settings_key(boot.proposal.settings) for boot in boots}
        if history.reference:
            kind = Posterior if problem.objective.scores_workload else ContextPosterior
            self._posterior = self._posterior or kind(problem, workload, history, pace.slowdown == 1)
            self._posterior.update(self.memory, [proposal.settings for proposal in pending], self.rules.would_fail_late)
        return self

    @property
    def posterior(self) -> Posterior:
        assert self._posterior
        return self._posterior

    def weigh(self, offered: Iterable[Settings], in_order: bool = True) -> list[Candidate]:
        """The offered settings as candidates, without those that a rule excludes or that would repeat a trial.

        With `in_order`, a drafter's depths wait for its deepest, and a knob of the host must pay to be tried again.
        """
        posterior, objective = self.posterior, self.problem.objective
        points = ((settings, posterior.features(settings)) for settings in offered)
        new = ((settings, point) for settings, point in points if self._is_new(settings, point))
        due = ((s, at) for s, at in new if not in_order or (self.is_due(s, at.shape) and self._may_relieve_host(s, at)))
        kept = [(s, point) for s, point in due if self.rules.allow(s, point.shape)]
        if not kept:
            return []
        at_leader, candidates = posterior.features(posterior.ranked[0].settings), []
        leading = sum(at_leader.guesses)
        for (settings, point), gain, priority in zip(kept, *posterior.gains([point for _, point in kept]), strict=True):
            # Of the settings that may keep a limit, the quickest to boot is often far from the quickest to serve.
            needed = self._may_keep_limit(settings) * math.exp(3 * min(sum(point.guesses) - leading, 0.1))
            context, chance = posterior.context(point.shape), self.rules.chance(settings, point.shape)
            credit, bonus = needed + self._surprise(point), self.bonus(settings)
            candidates.append(
                Candidate(
                    settings=settings,
                    identity=posterior.identity(point),
                    # A value that is owed a try gets it however risky it is, but in the safest company.
                    gain=(gain + credit) * chance + bonus,
                    priority=(priority + credit + bonus) * chance * _plainness(settings, point, at_leader),
                    cost=self.costs.trial(settings, 0 if objective.scores_workload else context),
                    gpus=self.problem.gpus(settings),
                    context=context,
                )
            )
        return candidates

    def some_values(self, name: str, settings: Settings, most: int) -> Sequence[Any]:
        """The knob's values, or so many of them at random, with those first that the user listed and no trial had."""
        values = self.problem.choices(name, settings)
        if len(values) <= most:
            return values
        shuffled = random.Random(f"{self.problem.seed}-{len(self.history.trials)}-{name}").sample(values, len(values))
        return sorted(shuffled, key=lambda value: (name, value_text(value)) in self._tried_values)[:most]

    def one_change(self, settings: Settings, name: str, chosen: Any) -> Settings:
        """The settings with another value. The conditions under which it counts are met too, but for pinned ones."""
        problem, knob = self.problem, self.problem.space.knobs[name]
        value = problem.deployment.value
        unmet = {k: wanted[0] for k, wanted in knob.when.items() if wanted and value(settings, k) not in wanted}
        free = [k for k in unmet if problem.space.may_change(k) and (knob.asked or k in problem.space.knobs)]
        changed = settings | {k: unmet[k] for k in free} | {name: chosen}
        # An attention backend that was chosen for one type of cache must not put the others out of reach.
        refused = name == knobs.KV_DTYPE and problem.deployment.refusal(name, changed)
        if refused and knobs.AUTO in problem.choices(knobs.ATTENTION, changed):
            changed[knobs.ATTENTION] = knobs.AUTO
        return self.to_boot(problem.snap(changed))

    def to_boot(self, settings: Settings) -> Settings:
        """A candidate's settings with the replicas and the context that it is booted with."""
        problem, floor = self.problem, self.problem.objective.min_context
        if not problem.objective.scores_workload:
            return problem.tidy(settings | {knobs.LENGTH: knobs.AUTO})
        settings = problem.with_replicas(settings)
        shape = problem.deployment.shape(settings)
        movable = floor and shape.length not in (0, floor) and problem.space.may_change(knobs.LENGTH)
        if movable and (shape.length < (floor or 0) or not self.rules.fits(shape)):
            return problem.tidy(settings | {knobs.LENGTH: floor})
        return settings

    def bonus(self, settings: Settings) -> float:
        """The credit for values that the user listed and no trial had, and for a drafter or a layout that none had.

        It grows with each boot, and faster for a short list, so that a long list cannot starve the others.
        """
        untried = self._asked_values(settings) - self._tried_values - self._pending_values
        waits = (len(self.history.boots) / len(self.problem.space.knobs[name].values) for name, _ in untried)
        # No model can tell what a drafter costs or makes of the user's text, or how fast the link between the cards is.
        shape = self.problem.deployment.shape(settings)
        new_degree = self._degrees is not None and shape.tensor_parallel not in self._degrees
        new_drafter = self._drafters is not None and shape.drafter not in self._drafters and self._tells_drafter(shape)
        unknown = new_drafter or (new_degree and shape.tensor_parallel <= 2 * max(self._degrees or [1]))
        turned_off = priors.WITHOUT_OWN_DRAFTER * (new_drafter and not shape.drafter)
        return max(_ASKED_BONUS * max((max(wait, 1) for wait in waits), default=unknown), turned_off)

    def _surprise(self, point: Features) -> float:
        """A guess may be wrong by more than a Gaussian allows. So each value earns one look, alone."""
        posterior = self.posterior
        own = posterior.features_of(posterior.ranked[0])
        changed = posterior.differences(point, own)
        graphs = {point.shape.decode_graphs, own.shape.decode_graphs} - {0}
        alike = (point.sizes.admitted, point.sizes.step) == (own.sizes.admitted, own.sizes.step) and len(graphs) < 2
        alone = len(changed) == 1 or changed.keys() == {knobs.EAGER, knobs.GRAPH_MODE}
        # Where the merit is the context, no surprise in speed makes up for a shorter one.
        if not (alone and alike) or posterior.identity(point).merit < posterior.identity(own).merit:
            return 0
        # Nor does its short request say anything of attention at depth.
        if knobs.ATTENTION in changed and not self.problem.objective.scores_workload:
            return 0
        unseen = [index for index in changed.values() if not posterior.had_look(point, index)]
        if any(posterior.is_new_in_release(point, index) for index in unseen):
            return priors.NEW_IN_RELEASE
        return priors.SURPRISE * bool(unseen)

    def _may_relieve_host(self, settings: Settings, point: Features) -> bool:
        """Until it has paid, a knob of the host gets one look, beside no other choice whose credit it could share."""
        posterior, leader = self.posterior, self.posterior.ranked[0]
        if not (added := (self.problem.only_for_host & settings.keys()) - leader.settings.keys()):
            return True
        if added - self._host_knobs_tried and len(posterior.differences(point, posterior.features_of(leader))) == 1:
            return True
        alone = [posterior.features(leader.settings | {name: settings[name]}) for name in added]
        return bool(posterior.ahead(alone, of=leader).mean.min() >= NEGLIGIBLE_GAIN)

    def _is_new(self, settings: Settings, point: Features) -> bool:
        # Screening measured these limits with a larger boot's cache, which matters only if the load fills it.
        screened = settings_key(settings) in self.tried and not point.cache_bound
        repeats = screened or self.posterior.identity(point) in self.posterior.tried
        return not repeats or self._may_keep_limit(settings)

    def _known_drafters(self, begun: list[Settings]) -> set[str]:
        """The drafters that have run on this text. Running without one counts as the empty name."""
        earlier = self.problem.earlier
        before = [trial.settings for trial in earlier.trials] if earlier.accepted_drafts else []
        shapes = map(self.problem.deployment.shape, [*begun, *before])
        return {*earlier.accepted_drafts, *(shape.drafter for shape in shapes if self._tells_drafter(shape))}

    def _tells_drafter(self, shape: Shape) -> bool:
        """An eager boot is quick and shows a drafter's acceptance, but not its cost, nor the speed without one.

        Where one boot can screen all depths, it is worth its CUDA graphs.
        """
        own = self._reference_shape
        return (bool(shape.drafter) and not self.problem.can_screen_depths) or (
            shape.compiled >= own.compiled and bool(shape.decode_graphs or not own.decode_graphs)
        )

    def is_due(self, settings: Settings, shape: Shape) -> bool:
        """A depth whose acceptance is unknown waits for the deepest run, or if that fails, for the shallowest."""
        knob, deployment = self.problem.space.knobs.get(knobs.SPECULATION), self.problem.deployment
        if not shape.drafter or knob is None or knob.asked:
            return True
        if self._drafts_in_vain(shape):
            return False
        if not self._tells_drafter(shape) and shape.drafter not in (self._drafters or ()):
            return False
        depths_served = self._depths_served[shape.drafter]
        seen, failed = max(depths_served, default=0), 0 in depths_served
        if shape.draft_depth <= seen or (seen and failed) or shape.drafter in self.problem.earlier.accepted_drafts:
            return True
        offered = ((s := settings | {knobs.SPECULATION: value}, deployment.shape(s)) for value in knob.values)
        depths = [it.draft_depth for s, it in offered if it.drafter == shape.drafter and self.rules.allow(s, it)]
        return shape.draft_depth == (min if failed else max)(depths, default=shape.draft_depth)

    def _drafts_in_vain(self, shape: Shape) -> bool:
        """However cheap drafts are, they gain no more than the tokens accepted. The leader's may stay as they are."""
        accepted = self.posterior.accepted_drafts(shape.drafter)
        # No position is accepted more often than the one before it.
        most = sum([*accepted, *accepted[-1:] * shape.draft_depth][: shape.draft_depth])
        leading = self.posterior.features_of(self.posterior.ranked[0]).shape
        stays = (shape.drafter, shape.draft_depth) == (leading.drafter, leading.draft_depth)
        return bool(accepted) and most < NEGLIGIBLE_GAIN and not stays

    def _may_keep_limit(self, settings: Settings) -> bool:
        """Whether the settings may keep the context or the headroom that no trial does. That is worth any boot."""
        leader = self.posterior.ranked[0]
        if not leader.miss:
            return False
        shape, seen = self.problem.deployment.shape(settings), self.problem.deployment.shape(leader.settings)
        if leader.violations.get("context", 0) > 0 and not (shape.length == 0 and settings_key(settings) in self.tried):
            return shape.length > (leader.context or 0) or (shape.length == 0 and shape != seen)
        return leader.violations.get("headroom", 0) > 0 and shape.share < seen.share

    def _asked_values(self, settings: Settings) -> set[tuple[str, str]]:
        asked = (name for name, knob in self.problem.space.knobs.items() if knob.asked)
        return {(name, value_text(self.problem.holds(name, settings))) for name in asked}


def _plainness(settings: Settings, point: Features, leader: Features) -> float:
    """The factor by which a candidate waits for one that is as promising, and gives up less of what the leader has.

    Fewer sequences or graphs boot a little sooner, but unless they pay it takes a whole boot to put them back. And
    where conversations nearly fill the cache, less of it would spoil the look at whatever else is new.
    """
    ours, theirs = (min(each.shape.seqs, each.shape.decode_batch or math.inf) for each in (point, leader))
    halvings, room = max(math.log2(theirs / ours), 0), min(point.room / leader.room, 1)
    return float(CHANGE_PENALTY ** len(settings) * _HALVING_PENALTY**halvings * room**_ROOM_POWER)
