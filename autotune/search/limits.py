"""Screening: one boot with high batch limits and deep drafts measures lower ones too."""

import itertools
from collections.abc import Iterable, Iterator

from autotune import priors
from autotune.engine import knobs, speculation
from autotune.engine.knobs import Settings
from autotune.engine.live_limits import Limits
from autotune.search.history import Boot, settings_key
from autotune.search.methods import method_for
from autotune.search.models.costs import Seconds
from autotune.search.problem import Problem
from autotune.search.search import CHANGE_PENALTY, Candidate, Search

_MOST_VALUES = 16
"""The most values of a batch limit that are weighed. More are sampled, so that a proposal stays quick."""
_CACHE_TO_SPARE, _SAME_FOR_CONVERSATIONS = 0.95, 0.995
"""Higher limits may leave no less than this of a cache that the load fills. Conversations need all of it, since a
small lack makes them be read again."""
_USUAL_STEP = 8192
_SMALL_LAG = 0.1
"""The lag behind the leader within which a batch has not shown that smaller ones lose."""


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
    least = _SAME_FOR_CONVERSATIONS if workload.converses else _CACHE_TO_SPARE
    for limits in dict.fromkeys([Limits(seqs, tokens), Limits(seqs, own.tokens)]):
        after = search.posterior.features(raised := problem.moved_to(settings, limits))
        kept = (memory.capacity(after.shape) or 1) / (memory.capacity(shape) or 1)
        boots = (
            search.rules.allow(raised, after.shape) and memory.chance_to_hold(after.shape, after.shape.length) > 0.95
        )
        if boots and (kept >= least or not after.cache_bound):
            return raised
    return settings


def with_screening_depths(search: Search, settings: Settings) -> Settings:
    """The settings of a server that can lower its drafter's depth, where no boot has tried that yet.

    Only that boot gets them, since its compilation is of no use to a plain one.
    """
    problem, deployment = search.problem, search.problem.deployment
    shape, config = deployment.shape(settings), deployment.drafting(settings)
    boots = search.history.boots
    # A boot whose retry has served, without the schedule, shows that the schedule does not work.
    numbers = {number for boot in boots.values() if boot.served for number in (boot.number, boot.proposal.retry_of)}
    tried = (boots[number].proposal.booted for number in numbers if number is not None)
    screened = {deployment.shape(each).drafter for each in tried if speculation.SCHEDULE in deployment.drafting(each)}
    may_screen = problem.can_screen_depths and search.history.reference and speculation.SCHEDULE not in config
    if not (may_screen and shape.decode_graphs and _lower_depths(problem, settings)) or shape.drafter in screened:
        return settings
    seqs = max(shape.seqs, min(problem.offered(search.workload, shape), shape.seqs) + shape.draft_depth - 1)
    roomy = problem.moved_to(settings, Limits(seqs, max(shape.tokens, seqs)))
    return roomy | {knobs.SPECULATION: speculation.with_every_depth(config, seqs)}


def _lower_depths(problem: Problem, settings: Settings) -> list[Settings]:
    """The changes to each lower depth of the same drafter that the space has."""
    own, changes = (
        problem.deployment.shape(settings),
        ({knobs.SPECULATION: v} for v in problem.choices(knobs.SPECULATION, settings)),
    )
    constant = (change for change in changes if speculation.SCHEDULE not in problem.deployment.drafting(change))
    shapes = ((change, problem.deployment.shape(settings | change)) for change in constant)
    return [change for change, shape in shapes if shape.drafter == own.drafter and shape.draft_depth < own.draft_depth]


def other_limits(search: Search, boot: Boot, booted: Limits, credit: float = 0) -> list[Candidate]:
    """The limits that this boot can still screen, the most promising first. Each gain is raised by `credit`."""
    problem, posterior, options = search.problem, search.posterior, []
    graphs = problem.deployment.shape(boot.proposal.booted).decode_graphs
    as_good = (t for t in search.history.judged() if problem.deployment.shape(t.settings).decode_graphs > graphs)
    with_more_graphs = {_key_without_graphs(trial.settings) for trial in as_good}
    batches = [posterior.features_of(trial).sizes.running for trial in posterior.ranked]
    # The model's doubt would favour the most remote batch. So it goes down by halves, unless all are to be tried.
    listed = credit or ((knob := problem.space.knobs.get(knobs.SEQS)) and knob.asked)
    close = (trial for trial in posterior.ranked if posterior.lead(posterior.ranked[0], trial) < _SMALL_LAG)
    least_batch = 0 if listed else min(posterior.features_of(trial).sizes.running for trial in close) / 2.5
    for settings in _grid(search, boot):
        point = posterior.features(settings, boot.facts.capacity)
        within = point.shape.seqs <= booted.seqs and point.shape.tokens <= booted.tokens
        untried = posterior.identity(point) not in posterior.tried and point.sizes.running >= least_batch
        new = (untried or search.bonus(settings)) and _key_without_graphs(settings) not in with_more_graphs
        if not (within and new) or settings_key(settings) in search.tried:
            continue
        allowed = search.rules.allow(settings, point.shape) and search.is_due(settings, point.shape)
        if problem.snap(settings) == settings and allowed:
            options.append((settings, point))
    if not options:
        return []
    leading = posterior.ranked[0].measurements[0]
    seconds = method_for(problem).seconds_to_measure(leading, confirms=False) or leading.seconds
    load, context = Seconds.about(seconds, 1.5), boot.facts.max_model_len or 0
    screened, below_all = [], min(batches) / 1.5
    for (settings, point), shown in zip(options, posterior.gains([at for _, at in options]).priority, strict=True):
        lowest_yet = priors.HALF_THE_BATCH * (point.sizes.running <= below_all)
        if (gain := shown + search.bonus(settings) + lowest_yet + credit) > 0:
            priority = gain * CHANGE_PENALTY ** len(settings)
            screened.append(Candidate(settings, posterior.identity(point), gain, load, boot.gpus, context, priority))
    return sorted(screened, key=lambda candidate: -candidate.priority)


def _grid(search: Search, boot: Boot) -> Iterator[Settings]:
    """The boot's best trial at each pair of batch limits, and at each depth if that can be lowered."""
    problem, own, booted = search.problem, boot.proposal.settings, boot.proposal.booted
    best = next((trial.settings for trial in search.posterior.ranked if trial.boot == boot.number), own)
    depth = {knobs.SPECULATION: problem.deployment.value(best, knobs.SPECULATION)}
    for limits in itertools.product(*(search.some_values(n, own, _MOST_VALUES) for n in (knobs.SEQS, knobs.TOKENS))):
        yield problem.with_limits(booted | depth, *limits)
    if booted.get(knobs.SPECULATION) != own.get(knobs.SPECULATION):
        yield from (problem.tidy(best | lower) for lower in _lower_depths(problem, own))


def _key_without_graphs(settings: Settings) -> str:
    return settings_key({name: value for name, value in settings.items() if name != knobs.GRAPH_SIZE})


def _raise_to(own: int, wanted: int, choices: Iterable[int | None]) -> int:
    """The smallest choice that covers what is wanted, or else the largest; never less than `own`."""
    numbers = sorted(filter(None, choices))
    if own >= wanted or not numbers:
        return own
    return max(own, next((number for number in numbers if number >= wanted), numbers[-1]))
