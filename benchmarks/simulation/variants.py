"""The search with one thing changed: another sampler, wrong guesses, or one lever taken away."""

import contextlib
from dataclasses import replace
from unittest.mock import patch

from autotune.search import acquisition
from autotune.search.models.features import Encoder
from autotune.search.problem import Problem
from autotune.search.rules import Rules
from autotune.search.search import Candidate, Search
from autotune.study.decisions import next_boot, next_trial


def guesses_times(factor):
    """Every term of the prior mean. At zero the surrogate also loses them as features."""
    guesses = Encoder.guesses
    return patch.object(Encoder, "guesses", lambda *given: tuple(factor * term for term in guesses(*given)))


@contextlib.contextmanager
def without_rules():
    with patch.object(Rules, "why_not", lambda *_: ""), patch.object(Rules, "chance", lambda *_: 1.0):
        yield


def without_pruning():
    pruning = next_trial.pruning
    return patch.object(next_trial, "pruning", lambda *given: replace(pruning(*given), give_up_after=None))


WRONG_GUESSES = {"guesses zeroed": lambda: guesses_times(0), "guesses reversed": lambda: guesses_times(-1)}
ABLATIONS = {
    "no screening": lambda: patch.object(Problem, "can_screen", False),
    "no importing ahead": lambda: patch.object(Problem, "can_import_ahead", False),
    "no survey": lambda: patch.object(next_boot, "next_survey", lambda *_: None),
    "no rules or memory model": without_rules,
    "no merging of equal settings": lambda: patch.object(Search, "_is_new", lambda *_: True),
    "no costs in the acquisition": lambda: patch.object(Candidate, "rate", property(lambda self: self.priority)),
    "no beam, one change a boot": lambda: patch.object(acquisition, "_BEAM_ROUNDS", 1),
    "no abandoning": without_pruning,
}
