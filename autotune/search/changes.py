"""What each change of a launch brings, and the launch without the changes that bring nothing."""

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass
from statistics import geometric_mean

from autotune.engine import knobs
from autotune.engine.knobs import Settings
from autotune.measure.statistics import NEGLIGIBLE_GAIN
from autotune.search.cut import is_lossy
from autotune.search.history import History, Trial
from autotune.search.models.features import Features
from autotune.search.models.surrogate import TIE
from autotune.search.problem import Problem
from autotune.search.search import Search
from autotune.search.space import value_text

_LARGEST_GROUP = 3
_MOST_GROUPED = 12
_LEAST_WORTH, _LEAST_WORTH_OF_A_SACRIFICE = 0.01, 0.02
"""A change must bring the first. One that is lossy, or replaces the user's own value, must bring the second."""
_LOSSY_MEMORY_MARGIN = 1.15


@dataclass(frozen=True)
class Contribution:
    """What changes bring, as measured in pairs of trials that differ in nothing else. More than 1 is better."""

    knobs: tuple[str, ...]
    """The knob that changed, or several if they were never measured apart."""
    speed: float
    context: float
    keeps_limits: bool
    """A limit was missed without these changes."""
    pairs: int


def contributions(problem: Problem, history: History, settings: Settings) -> list[Contribution]:
    """What each change from the reference to these settings brought. Nothing is modelled."""
    reference, measured = history.reference, [trial for trial in history.trials if trial.score]
    assert reference
    names = sorted(set(settings).union(*(trial.settings for trial in measured)) - set(problem.objective.own_knobs))

    def held(of: Settings) -> tuple[str, ...]:
        return tuple(value_text(problem.in_force(name, of)) for name in names)

    trials = {held(trial.settings): trial for trial in measured}
    before, after = held(reference.settings), held(settings)
    changed = [index for index in range(len(names)) if before[index] != after[index]]

    def pairs(group: tuple[int, ...]) -> list[tuple[Trial, Trial]]:
        having = (values for values in trials if all(values[index] == after[index] for index in group))
        twins = {v: tuple(before[i] if i in group else own for i, own in enumerate(v)) for v in having}
        found = {values: (trials[values], trials[twin]) for values, twin in twins.items() if twin in trials}
        # Changes act on each other, so a pair with these very settings overrules those with others.
        return [found[after]] if after in found else list(found.values())

    def speed(trial: Trial) -> float:
        return problem.objective.mean_speed(trial.measurements, problem.gpus(trial.settings))

    largest = _LARGEST_GROUP if len(changed) <= _MOST_GROUPED else 1
    sizes = (size for size in range(1, len(changed) + 1) if size <= largest or size == len(changed))
    listed, explained = [], set[int]()
    written = settings.keys() | reference.settings  # A default that merely follows another knob is not named.
    for group in (group for size in sizes for group in itertools.combinations(changed, size)):
        if not explained.issuperset(group) and (seen := pairs(group)):
            explained.update(group)
            listed.append(
                Contribution(
                    knobs=tuple(names[index] for index in group if names[index] in written) or (names[group[0]],),
                    speed=geometric_mean(speed(ours) / speed(theirs) for ours, theirs in seen),
                    context=geometric_mean((ours.context or 1) / (theirs.context or 1) for ours, theirs in seen),
                    keeps_limits=any(theirs.miss > ours.miss for ours, theirs in seen),
                    pairs=len(seen),
                )
            )
    return listed


def without_idle_changes(search: Search, trial: Trial, measured_only: bool = False) -> Settings:
    """The trial's settings, less each change that the model of speed rates at nothing.

    With `measured_only`, any but a knob of the host goes only if it cannot matter, or if a pair of trials bears the
    model out.
    """
    problem, reference = search.problem, search.history.reference
    assert reference
    settings, offered = trial.settings, {*problem.space.knobs, knobs.GRAPH_SIZE}
    changed = [name for name in settings if name in offered and settings[name] != reference.settings.get(name)]
    # The trial may have been chosen for its few changes over one that is a little faster, and that loss counts too.
    best, ties = search.posterior.ranked[0], search.problem.objective.scores_workload
    start = search.posterior.features_of(best if ties and 0 < search.posterior.lead(best, trial) <= TIE else trial)
    of_host = search.problem.only_for_host
    # Knobs of the host come first. The graph size comes last, because its default follows the batch limits.
    changed.sort(
        key=lambda name: (name not in of_host, name == knobs.GRAPH_SIZE, -_least_worth(problem, settings, name))
    )
    for name in changed[:_MOST_GROUPED]:
        simpler = undone(search, settings, [name])
        if name in settings and _is_idle(search, trial, start, settings, simpler, name, measured_only):
            settings = simpler
            # What a knob of the host seemed to bring was taken for luck, so it does not count as lost.
            start = search.posterior.features(settings) if name in of_host else start
    return settings


def undone(search: Search, settings: Settings, names: Collection[str]) -> Settings:
    """The settings with these knobs as the reference has them."""
    problem, reference = search.problem, search.history.reference
    assert reference
    back = {name: value for name, value in reference.settings.items() if name in names}
    return problem.with_replicas(problem.tidy({k: v for k, v in settings.items() if k not in names} | back))


def lossy_changes(search: Search, settings: Settings) -> list[str]:
    """The knobs by which the settings give up precision that the reference has."""
    problem, reference = search.problem, search.history.reference
    assert reference
    changed = (name for name, value in settings.items() if reference.settings.get(name) != value)
    return [name for name in changed if is_lossy({name: settings[name]}, problem.space.knobs, problem.deployment)]


def best_lossless(search: Search) -> Trial | None:
    """The best trial that keeps the baseline's precision, unless that is the baseline."""
    best = next((t for t in search.posterior.finalists() if not lossy_changes(search, t.settings)), None)
    return None if best is search.history.reference else best


def lossless_rival(search: Search, trial: Trial) -> Trial | None:
    """The lossless trial that a lossy one must beat besides the baseline.

    There is none where the best gains next to nothing and is far behind, since the baseline then stands for it.
    """
    reference, lead = search.history.reference, search.posterior.lead
    if not (reference and lossy_changes(search, trial.settings) and (best := best_lossless(search))):
        return None
    is_like_baseline = not reference.miss and lead(best, reference) < NEGLIGIBLE_GAIN
    return None if is_like_baseline and lead(trial, best) > 2 * NEGLIGIBLE_GAIN else best


def with_own_context(search: Search, settings: Settings) -> Settings:
    """The settings with the user's own context, where a repair has shortened that and these settings have the room."""
    deployment = search.problem.deployment
    restored = {name: value for name, value in settings.items() if name != knobs.LENGTH}
    length, shape = deployment.shape(settings).length, deployment.shape(restored)
    asked = knobs.LENGTH in search.problem.space.knobs or knobs.LENGTH in search.problem.objective.own_knobs
    if asked or not 0 < length < shape.length or not search.rules.allow(restored, shape):
        return settings
    has_room = search.memory.capacity(shape) and search.memory.chance_to_hold(shape, shape.length) > 0.9
    return restored if has_room else settings


def _is_idle(
    search: Search, trial: Trial, start: Features, settings: Settings, simpler: Settings, name: str, sure: bool
) -> bool:
    problem, posterior = search.problem, search.posterior
    twin, points = search.history.find(simpler), [posterior.features(settings), posterior.features(simpler)]
    if (twin and twin.status != "complete") or not _keeps_context(search, trial, settings, simpler, name):
        return False
    least = _least_worth(problem, settings, name)
    (ours, theirs, at_start), (_, doubt, _) = posterior.ahead([*points, start], of=trial)
    pair = next((c for c in contributions(problem, search.history, settings) if c.knobs == (name,)), None)
    if name in search.problem.only_for_host:
        # It changes how clients are served, and has had only one look, so a small lead is taken for luck.
        return bool(min(ours - theirs, math.log(pair.speed) if pair else math.inf) < NEGLIGIBLE_GAIN)
    # What goes must bring little, and so must all that goes together.
    modelled_idle = (lost := max(ours, at_start) - theirs) < least or ours <= theirs
    if pair is None:
        return points[0].key == points[1].key or (modelled_idle and not sure)
    # Where the pair shows nothing, a gain that the model cannot tell from nothing is what is left of its guess.
    modelled_idle = modelled_idle or (math.log(pair.speed) < least and lost < doubt)
    # One pair is too noisy to drop a change. It can keep one, where it shows more than noise that the model misses.
    noise = 0 if sure else posterior.boot_noise.error(pair.pairs, pair.pairs)
    return modelled_idle and not pair.keeps_limits and math.log(pair.speed) < least + noise


def _keeps_context(search: Search, trial: Trial, settings: Settings, simpler: Settings, name: str) -> bool:
    if twin := search.history.find(simpler):
        return (twin.context or 0) >= (trial.context or 0)
    shape, context = search.problem.deployment.shape(simpler), trial.context or 0
    if not search.rules.allow(simpler, shape):
        return False
    context *= search.problem.objective.streams
    if search.memory.trusted or knobs.LENGTH not in search.problem.objective.own_knobs:
        return search.memory.chance_to_hold(shape, context) > 0.95
    # The memory model only advises here. That is worth a boot for precision, and not for tidiness.
    lossy = is_lossy({name: settings.get(name)}, search.problem.space.knobs, search.problem.deployment)
    return lossy and (search.memory.capacity(shape) or 0) > _LOSSY_MEMORY_MARGIN * context


def _least_worth(problem: Problem, settings: Settings, name: str) -> float:
    lossy = is_lossy({name: settings.get(name)}, problem.space.knobs, problem.deployment)
    return _LEAST_WORTH_OF_A_SACRIFICE if lossy or problem.deployment.given(name) is not None else _LEAST_WORTH
