"""Choosing the next boot, and the next batch limits to screen on it."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.engine import deployment as knobs
from autotune.engine.causes import Cause, Failure
from autotune.engine.deployment import Settings
from autotune.engine.live_limits import Limits
from autotune.measure.workload import Workload
from autotune.search import sampler
from autotune.search.beliefs import Beliefs
from autotune.search.costs import Costs, Pace, Seconds
from autotune.search.effects import Effect
from autotune.search.history import Boot, History, Proposal, Trial, settings_key
from autotune.search.memory import MemoryModel
from autotune.search.problem import Problem
from autotune.search.repairs import repair
from autotune.search.rules import Rules
from autotune.search.space import value_text

_MOST_REPAIRS = 8
_SMALL_SPACE = 400
_BEAM_ROUNDS, _BEAM_WIDTH = 4, 2
_MOST_NEIGHBOURS, _MOST_LIMITS = 128, 16
"""Of one setting, and the values of one batch limit: a larger space is sampled, so that a proposal stays quick."""
_ASKED_BONUS = 0.02
"""The least gain credited to a value that the user listed and no trial has had."""
_CHANGE_PENALTY = 0.99
_CACHE_TO_SPARE = 0.95
"""Higher limits for screening may leave no less than this of a cache that the load fills."""
_USUAL_STEP = 8192


@dataclass(frozen=True)
class Candidate:
    settings: Settings
    gain: float
    """Expected, as a logarithm."""
    cost: Seconds
    gpus: int
    context: int

    @property
    def rate(self) -> float:
        return self.gain / self.cost.likely * _CHANGE_PENALTY ** len(self.settings)


class Search:
    """Holds no state of its own beyond caches, so a resumed study goes on as it would have."""

    def __init__(self, problem: Problem, history: History) -> None:
        self.problem, self.history = problem, history
        self._beliefs: Beliefs | None = None
        self._tried_values: set[tuple[str, str]] = set()
        self._tried: set[str] = set()
        self._counted = 0
        self._known: object = None

    def update(self, workload: Workload, pace: Pace, pending: Sequence[Proposal] = ()) -> None:
        problem, history = self.problem, self.history
        if (known := (history.version, workload, pace, pending)) == self._known:
            return
        self._known = known
        self.memory = MemoryModel(problem.deployment, list(history.boots.values())[-200:])
        self.rules = Rules(problem, history, self.memory)
        self.costs = Costs(problem, history, pace)
        self._workload, self._pending = workload, pending
        self._pending_values = {value for proposal in pending for value in self._asked_values(proposal.settings)}
        for trial in (trial for trial in history.trials[self._counted :] if trial.boot not in history.excused):
            self._tried.add(settings_key(trial.settings))
            self._tried_values |= self._asked_values(trial.settings)
        self._counted = len(history.trials)
        if history.reference:
            self._beliefs = self._beliefs or Beliefs(problem, workload, history, pace.slowdown == 1)
            self._beliefs.update(self.memory, [proposal.settings for proposal in pending])

    @property
    def beliefs(self) -> Beliefs:
        assert self._beliefs
        return self._beliefs

    def hopeless_baseline(self) -> Failure | None:
        """Spares the boot, and its compile, of a launch whose context cannot fit by a wide margin."""
        shape = self.problem.deployment.shape({})
        most = self.memory.ceiling(shape)
        if not 0 < most < shape.length or not self.problem.space.may_change(knobs.LENGTH):
            return None
        evidence = f"Not booted: the context is {shape.length:,} tokens, and the memory holds {most:,.0f} at most."
        return Failure(cause=Cause.KV_CACHE_TOO_SMALL, evidence=evidence)

    def first_launch(self, since: int) -> Proposal | None:
        """The baseline, then one repair after another until something serves. `since` is this run's first boot."""
        if not self.history.trials:
            return Proposal(settings={}, booted={}, reason="baseline")
        failed = [trial for trial in self.history.trials if trial.failure]
        spent = self._tried | self._booted()
        for trial in reversed(failed) if sum((t.boot or 0) >= since for t in failed) <= _MOST_REPAIRS else ():
            repaired = self._repair(trial, self.problem.objective.min_context or 0)
            if repaired is not None and settings_key(repaired) not in spent:
                return Proposal(settings=repaired, booted=repaired, reason=f"repair of trial {trial.number}")
        return None

    def candidates(self) -> list[Candidate]:
        """Settings worth a boot, by expected gain per second. A beam climbs from several starting points."""
        booted = self._booted()
        taken = {self._boot_identity(proposal.settings) for proposal in self._pending}
        cold = {self.problem.deployment.compile_key(p.booted) for p in self._pending} - self.costs.boots.compiled - {""}
        found: dict[object, Candidate] = {}
        visited: set[str] = set()
        homes, frontier = self._starting_points()
        for _ in range(_BEAM_ROUNDS):
            fresh = {}
            for settings in itertools.chain(frontier, *map(self._neighbours, homes)):
                if (key := settings_key(settings := self._with_length(settings))) not in visited:
                    visited.add(key)
                    if key not in booted and not (taken and self._boot_identity(settings) in taken):
                        fresh[key] = settings
            for identity, candidate in self._weigh(fresh.values()):
                racing = cold and self.problem.deployment.compile_key(self.ceiling(candidate.settings)) in cold
                if not racing and (identity not in found or candidate.rate > found[identity].rate):
                    found[identity] = candidate
            best = sorted(found.values(), key=lambda candidate: -candidate.rate)
            homes, frontier = [candidate.settings for candidate in best[:_BEAM_WIDTH]], []
        return best

    def ceiling(self, settings: Settings) -> Settings:
        """The settings with the highest batch limits worth screening, as far as memory allows."""
        problem, workload = self.problem, self._workload
        own, shape = problem.limits(settings), problem.deployment.shape(settings)
        seqs = _raise_to(own.seqs, workload.in_flight, problem.choices(knobs.SEQS, settings))
        tokens = _raise_to(
            own.tokens, min(workload.largest_step(seqs), _USUAL_STEP), problem.choices(knobs.TOKENS, settings)
        )
        if self.history.reference is None:
            # The baseline must be measured as it is. Higher limits leave it so if they change no cache and no graph.
            harmless = shape.kv_bytes and not shape.decode_graphs and not settings and own.seqs <= own.tokens
            return self._with_limits(settings, Limits(min(seqs, tokens), tokens)) if harmless else settings
        before = self.beliefs.effect(settings)
        for limits in dict.fromkeys([Limits(seqs, tokens), Limits(seqs, own.tokens)]):
            raised = self._with_limits(settings, limits)
            after = self.beliefs.effect(raised)
            kept = (self.memory.capacity(after.shape) or 1) / (self.memory.capacity(before.shape) or 1)
            if (
                self.rules.allow(raised, after.shape)
                and self.memory.chance_to_hold(after.shape, after.shape.length) > 0.95
                and (kept >= _CACHE_TO_SPARE or not after.cache_bound)
            ):
                return raised
        return settings

    def other_limits(self, boot: Boot, booted: Limits) -> list[Candidate]:
        """The batch limits that this boot can still screen, the most promising first."""
        problem, base = self.problem, boot.proposal.booted
        grid = itertools.product(*(self.some_values(name, base, _MOST_LIMITS) for name in (knobs.SEQS, knobs.TOKENS)))
        options = []
        for settings in (problem.with_limits(base, seqs, tokens) for seqs, tokens in grid):
            effect = self.beliefs.effect(settings, boot.facts.capacity)
            within = effect.shape.seqs <= booted.seqs and effect.shape.tokens <= booted.tokens
            new = self.beliefs.key(effect) not in self.beliefs.seen or self._bonus(settings)
            if not (within and new) or settings_key(settings) in self._tried:
                continue
            if problem.snap(settings) == settings and self.rules.allow(settings, effect.shape):
                options.append((settings, effect))
        if not options:
            return []
        gains = self.beliefs.gains([effect for _, effect in options])
        load = Seconds.about(self.beliefs.ranked[0].measurements[0].seconds, 1.5)
        screened = [
            Candidate(settings, gain + self._bonus(settings), load, boot.gpus, boot.facts.max_model_len or 0)
            for (settings, _), gain in zip(options, gains, strict=True)
        ]
        return sorted(screened, key=lambda candidate: -candidate.rate)

    def some_values(self, name: str, settings: Settings, most: int) -> Sequence[Any]:
        """The knob's values, or so many of them at random, with those first that the user listed and no trial had."""
        values = self.problem.choices(name, settings)
        if len(values) <= most:
            return values
        shuffled = random.Random(f"{self.problem.seed}-{len(self.history.trials)}-{name}").sample(values, len(values))
        return sorted(shuffled, key=lambda value: (name, value_text(value)) in self._tried_values)[:most]

    def one_change(self, settings: Settings, name: str, chosen: Any) -> Settings:
        """Every value that the user listed must be within reach, so its conditions are met along with it."""
        knob, value = self.problem.space.knobs[name], self.problem.deployment.value
        unmet = {k: wanted[0] for k, wanted in knob.when.items() if wanted and value(settings, k) not in wanted}
        return self._with_length(self.problem.snap(settings | (unmet if knob.asked else {}) | {name: chosen}))

    def weigh(self, offered: Iterable[Settings]) -> list[Candidate]:
        """Those that are allowed, and differ in effect from every trial."""
        return [candidate for _, candidate in self._weigh(offered)]

    def _booted(self) -> set[str]:
        """As proposed. A trial's own settings may differ, by a length that was fitted."""
        boots = (boot for boot in self.history.boots.values() if boot.number not in self.history.excused)
        return {settings_key(boot.proposal.settings) for boot in boots}

    def _starting_points(self) -> tuple[list[Settings], list[Settings]]:
        """Those whose neighbours are all weighed, and those that must first prove promising."""
        problem, ranked = self.problem, self.beliefs.ranked
        leader = problem.snap(ranked[0].settings)
        leaner = [self._with_limits(leader, Limits(problem.limits(leader).seqs, 2048))]
        if problem.objective.name == "context":
            leaner = [problem.tidy(leader | self._leanest() | graphs) for graphs in ({}, knobs.UNCOMPILED)]
        homes = [leader, problem.snap(self.ceiling(leader))]
        homes += [problem.snap(lean) for lean in leaner if self._may(lean, leader)]
        floor = problem.objective.context_floor(self.history.reference)
        repaired = [self._repair(trial, floor) for trial in self.history.trials[-20:] if trial.failure]
        listed = [knob.values for knob in problem.space.knobs.values()]
        if math.prod(map(len, listed)) <= _SMALL_SPACE:
            drawn = [dict(zip(problem.space.knobs, values, strict=True)) for values in itertools.product(*listed)]
        else:
            drawn = sampler.draw(problem, ranked, self.history.trials, salt=len(self.history.boots))
        others = [problem.snap(leader | settings) for settings in drawn]
        others += [problem.snap(trial.settings) for trial in ranked[1:4]]
        # Once a launch works, a repair may not leave the space, but for the context that it gives up.
        others += [settings for settings in repaired if settings is not None and self._may(settings, leader)]
        return homes, [*homes, *others]

    def _leanest(self) -> Settings:
        seqs = [n for n in self.problem.choices(knobs.SEQS, {}) if n and n >= self.problem.objective.streams]
        text_only = {knobs.TEXT_ONLY: True} if knobs.TEXT_ONLY in self.problem.space.knobs else {}
        return ({knobs.SEQS: min(seqs)} if seqs else {}) | {knobs.TOKENS: 1024} | text_only

    def _may(self, settings: Settings, leader: Settings) -> bool:
        space = self.problem.space.knobs
        changed = {name for name in settings.keys() | leader if settings.get(name) != leader.get(name)}
        return all(name in space and not space[name].asked for name in changed - {knobs.LENGTH, knobs.GRAPH_SIZE})

    def _neighbours(self, settings: Settings) -> Iterator[Settings]:
        listed = self.problem.space.knobs
        few = sum(len(knob.values) for knob in listed.values()) <= _MOST_NEIGHBOURS
        most = _MOST_NEIGHBOURS if few else max(_MOST_NEIGHBOURS // len(listed), 1)
        for name in listed:
            yield from (self.one_change(settings, name, chosen) for chosen in self.some_values(name, settings, most))

    def _with_length(self, settings: Settings) -> Settings:
        """The context that a candidate is booted with."""
        problem, floor = self.problem, self.problem.objective.min_context
        if problem.objective.name == "context":
            return problem.tidy(settings | {knobs.LENGTH: knobs.AUTO})
        shape = problem.deployment.shape(settings)
        movable = floor and shape.length and problem.space.may_change(knobs.LENGTH)
        if movable and (shape.length < (floor or 0) or not self.rules.fits(shape)):
            return problem.tidy(settings | {knobs.LENGTH: floor})
        return settings

    def _weigh(self, offered: Iterable[Settings]) -> Iterator[tuple[object, Candidate]]:
        options: list[tuple[Settings, Effect, object]] = []
        for settings in offered:
            effect = self.beliefs.effect(settings)
            key = self.beliefs.key(effect)
            # Screening measured these limits with a larger boot's cache, which matters only if the load fills it.
            repeats = key in self.beliefs.seen or (settings_key(settings) in self._tried and not effect.cache_bound)
            if (not repeats or self._must_differ(settings)) and self.rules.allow(settings, effect.shape):
                options.append((settings, effect, key))
        if not options:
            return
        gains = self.beliefs.gains([effect for _, effect, _ in options])
        leading = sum(self.beliefs.effect(self.beliefs.ranked[0].settings).guesses)
        for (settings, effect, key), gain in zip(options, gains, strict=True):
            # Of the settings that may keep a limit, the quickest to boot is often far from the quickest to serve.
            needed = self._must_differ(settings) * math.exp(3 * min(sum(effect.guesses) - leading, 0.1))
            gain = (gain + needed) * self.rules.chance(settings, effect.shape) + self._bonus(settings)
            context = self.beliefs.context(effect.shape)
            cost = self.costs.trial(settings, context if self.problem.objective.name == "context" else 0)
            yield key, Candidate(settings, gain, cost, self.problem.gpus(settings), context)

    def _must_differ(self, settings: Settings) -> bool:
        """While no trial keeps the context or the headroom, a setting that may is worth a boot at any speed."""
        leader = self.beliefs.ranked[0]
        shape, seen = self.problem.deployment.shape(settings), self.problem.deployment.shape(leader.settings)
        if leader.violations.get("context", 0) > 0 and not (
            shape.length == 0 and settings_key(settings) in self._tried
        ):
            return shape.length > (leader.context or 0) or (shape.length == 0 and shape != seen)
        return leader.violations.get("headroom", 0) > 0 and shape.share < seen.share

    def _repair(self, trial: Trial, floor: int) -> Settings | None:
        assert trial.failure
        return repair(self.problem, trial.settings, trial.failure, self.history.facts(trial), floor)

    def _with_limits(self, settings: Settings, limits: Limits) -> Settings:
        """Leaves a limit that does not change as the settings have it, which may be unset."""
        own, value = self.problem.limits(settings), self.problem.deployment.value
        seqs = value(settings, knobs.SEQS) if limits.seqs == own.seqs else limits.seqs
        tokens = value(settings, knobs.TOKENS) if limits.tokens == own.tokens else limits.tokens
        return self.problem.with_limits(settings, seqs, tokens)

    def _boot_identity(self, settings: Settings) -> object:
        """Equal for settings that one boot can measure."""
        effect = self.beliefs.effect(settings)
        return (effect.key[:2], effect.shape.prefill_graphs) if self.problem.can_screen else self.beliefs.key(effect)

    def _asked_values(self, settings: Settings) -> set[tuple[str, str]]:
        asked = (name for name, knob in self.problem.space.knobs.items() if knob.asked)
        return {(name, value_text(self.problem.holds(name, settings))) for name in asked}

    def _bonus(self, settings: Settings) -> float:
        """It grows with each boot, and faster for a short list, so that a long list cannot starve the others."""
        untried = self._asked_values(settings) - self._tried_values - self._pending_values
        waits = (len(self.history.boots) / len(self.problem.space.knobs[name].values) for name, _ in untried)
        return _ASKED_BONUS * max((max(wait, 1) for wait in waits), default=0)


def _raise_to(own: int, wanted: int, choices: Iterable[int | None]) -> int:
    """The smallest choice that covers what is wanted, or else the largest; never less than `own`."""
    numbers = sorted(filter(None, choices))
    if own >= wanted or not numbers:
        return own
    return max(own, next((number for number in numbers if number >= wanted), numbers[-1]))
