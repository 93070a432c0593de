"""Screening: one boot with high batch limits measures lower ones too."""

import itertools
from collections.abc import Iterable

from autotune.engine import knobs
from autotune.engine.knobs import Settings
from autotune.engine.live_limits import Limits
from autotune.search.history import Boot, settings_key
from autotune.search.methods import method_for
from autotune.search.models.costs import Seconds
from autotune.search.search import Candidate, Search

_MOST_VALUES = 16
"""The most values of a batch limit that are weighed. More are sampled, so that a proposal stays quick."""
_CACHE_TO_SPARE = 0.95
"""Higher limits may leave no less than this of a cache that the load fills."""
_USUAL_STEP = 8192
_FURTHEST_STEP_DOWN = 4
"""No batch is screened that is more than this many times smaller than the leader's."""


def with_screening_limits(search: Search, settings: Settings) -> Settings:
    """The settings with the highest batch limits worth screening, as far as memory allows."""
    problem, workload, memory = search.problem, search.workload, search.memory
    own, shape = problem.limits(settings), problem.deployment.shape(settings)
    offered = problem.offered(workload, shape)
    seqs = _raise_to(own.seqs, offered, problem.choices(knobs.SEQS, settings))
    step = min(workload.largest_step(min(seqs, offered)), _USUAL_STEP)
    tokens = _raise_to(own.tokens, step, problem.choices(knobs.TOKENS, settings))
    if search.history.reference is None:
        # The baseline must be measured as it is. Higher limits leave it so if they change no cache and no graph.
        harmless = shape.kv_bytes and not shape.decode_graphs and not settings and own.seqs <= own.tokens
        return problem.moved_to(settings, Limits(min(seqs, tokens), tokens)) if harmless else settings
    for limits in dict.fromkeys([Limits(seqs, tokens), Limits(seqs, own.tokens)]):
        after = search.posterior.features(raised := problem.moved_to(settings, limits))
        kept = (memory.capacity(after.shape) or 1) / (memory.capacity(shape) or 1)
        boots = (
            search.rules.allow(raised, after.shape) and memory.chance_to_hold(after.shape, after.shape.length) > 0.95
        )
        if boots and (kept >= _CACHE_TO_SPARE or not after.cache_bound):
            return raised
    return settings


def other_limits(search: Search, boot: Boot, booted: Limits, credit: float = 0) -> list[Candidate]:
    """The batch limits that this boot can still screen, the most promising first. Each gain is raised by `credit`."""
    problem, posterior, base = search.problem, search.posterior, boot.proposal.booted
    grid = itertools.product(*(search.some_values(name, base, _MOST_VALUES) for name in (knobs.SEQS, knobs.TOKENS)))
    options, running = [], posterior.features_of(posterior.ranked[0]).sizes.running
    graphs = problem.deployment.shape(base).decode_graphs
    as_good = (t for t in search.history.judged() if problem.deployment.shape(t.settings).decode_graphs > graphs)
    with_more_graphs = {_key_without_graphs(trial.settings) for trial in as_good}
    for settings in (problem.with_limits(base, seqs, tokens) for seqs, tokens in grid):
        point = posterior.features(settings, boot.facts.capacity)
        within = point.shape.seqs <= booted.seqs and point.shape.tokens <= booted.tokens
        new = posterior.identity(point) not in posterior.tried or search.bonus(settings)
        new = new and _key_without_graphs(settings) not in with_more_graphs
        near = point.sizes.admitted * _FURTHEST_STEP_DOWN >= running or search.bonus(settings)
        if not (within and new and near) or settings_key(settings) in search.tried:
            continue
        if problem.snap(settings) == settings and search.rules.allow(settings, point.shape):
            options.append((settings, point))
    if not options:
        return []
    leading = posterior.ranked[0].measurements[0]
    seconds = method_for(problem).seconds_to_measure(leading, confirms=False) or leading.seconds
    load, context = Seconds.about(seconds, 1.5), boot.facts.max_model_len or 0
    screened = [
        Candidate(settings, posterior.identity(point), gain + search.bonus(settings) + credit, load, boot.gpus, context)
        for (settings, point), gain in zip(
            options, posterior.gains([point for _, point in options]).expected, strict=True
        )
    ]
    return sorted(screened, key=lambda candidate: -candidate.rate)


def _key_without_graphs(settings: Settings) -> str:
    return settings_key({name: value for name, value in settings.items() if name != knobs.GRAPH_SIZE})


def _raise_to(own: int, wanted: int, choices: Iterable[int | None]) -> int:
    """The smallest choice that covers what is wanted, or else the largest; never less than `own`."""
    numbers = sorted(filter(None, choices))
    if own >= wanted or not numbers:
        return own
    return max(own, next((number for number in numbers if number >= wanted), numbers[-1]))
