"""Maximising the acquisition function: a beam search for the settings with the most expected gain a second."""

import itertools
import math
from collections.abc import Iterator

from autotune.engine.knobs import Settings
from autotune.search.candidates import Admission, is_free_move, recent_repairs
from autotune.search.limits import with_screening_limits
from autotune.search.models.posterior import Identity
from autotune.search.search import Candidate, Search
from autotune.search.starts import starting_points

_BEAM_ROUNDS, _BEAM_WIDTH = 4, 2
_EARLIER_BEST = 12
_SMALL_SPACE = 400
"""A space of up to so many points is weighed whole."""
_MOST_NEIGHBOURS = 128
"""The most neighbours of one setting that are weighed. More are sampled, so that a proposal stays quick."""


def best_candidates(search: Search) -> list[Candidate]:
    """Settings that are worth a boot, best first. The beam starts at the leader, and each round moves one knob."""
    admission, beam = Admission(search), _around_the_leader(search)
    offered = [*beam, *_elsewhere(search, beam[0])]
    found: dict[Identity, Candidate] = {}
    for _ in range(_BEAM_ROUNDS):
        for candidate in admission.admit(itertools.chain(offered, *(_neighbours(search, point) for point in beam))):
            if candidate.identity not in found or candidate.rate > found[candidate.identity].rate:
                found[candidate.identity] = candidate
        best = sorted(found.values(), key=lambda candidate: -candidate.rate)
        beam, offered = [candidate.settings for candidate in best[:_BEAM_WIDTH]], []
    return best


def _around_the_leader(search: Search) -> list[Settings]:
    problem = search.problem
    leader = problem.snap(search.posterior.ranked[0].settings)
    starts = [start for start in starting_points(problem, leader) if is_free_move(search, leader, start)]
    return [leader, *map(problem.snap, [with_screening_limits(search, leader), *starts])]


def _elsewhere(search: Search, leader: Settings) -> list[Settings]:
    """Settings that join the beam only if they prove promising."""
    problem, space = search.problem, search.problem.space.knobs
    listed = [knob.values for knob in space.values()]
    points = itertools.product(*listed) if math.prod(map(len, listed)) <= _SMALL_SPACE else ()
    whole = [dict(zip(space, values, strict=True)) for values in points]
    earlier = [problem.earlier.winner, *(trial.settings for trial in problem.earlier.trials[1:] if not trial.failure)]
    runners_up = [*(trial.settings for trial in search.posterior.ranked[1:4]), *filter(None, earlier[:_EARLIER_BEST])]
    return [*(problem.snap(leader | s) for s in whole), *map(problem.snap, runners_up), *recent_repairs(search, leader)]


def _neighbours(search: Search, settings: Settings) -> Iterator[Settings]:
    listed = search.problem.space.knobs
    few = sum(len(knob.values) for knob in listed.values()) <= _MOST_NEIGHBOURS
    most = _MOST_NEIGHBOURS if few else max(_MOST_NEIGHBOURS // len(listed), 1)
    for name in listed:
        yield from (search.one_change(settings, name, chosen) for chosen in search.some_values(name, settings, most))
