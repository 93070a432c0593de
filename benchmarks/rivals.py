"""The other tuners' strategies. Each pays a plain boot for a trial, and starts from the user's launch.

A strategy is a generator: it yields settings, and is sent their score, or None for a crash.
"""

import random

import optuna

from autotune.engine.spelling import launch_with
from autotune.execution.worker import BootOrder, Load, TrialFailedError
from autotune.search.history import settings_key

MOST_REPEATS = 200
"""A rival that proposes nothing new so many times running has used up its space."""


def uniform(problem, seed):
    draw = random.Random(seed)
    yield {}
    while True:
        yield {name: draw.choice(knob.values) for name, knob in problem.space.knobs.items()}


class Tpe:
    """Optuna's sampler, as the other tuners set it up."""

    def __init__(self, problem, seed, crash_score):
        self._knobs, self._crash_score = problem.space.knobs, crash_score
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=10)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        held = {name: (knob.values, problem.holds(name, {})) for name, knob in self._knobs.items()}
        self._study.enqueue_trial({name: values.index(v) for name, (values, v) in held.items() if v in values})

    def ask(self):
        trial, settings = self._study.ask(), {}
        for name, knob in self._knobs.items():
            ordered = all(type(value) in (int, float) for value in knob.values)
            last = len(knob.values) - 1
            index = trial.suggest_int(name, 0, last) if ordered else trial.suggest_categorical(name, range(last + 1))
            settings[name] = knob.values[index]
        return trial, settings if trial.number else {}

    def tell(self, trial, score):
        score = score or self._crash_score
        self._study.tell(trial, score, state=optuna.trial.TrialState.FAIL if score is None else None)


def _tpe(problem, seed, crash_score):
    tpe = Tpe(problem, seed, crash_score)
    while True:
        trial, settings = tpe.ask()
        tpe.tell(trial, (yield settings))


def tpe_ignoring_crashes(problem, seed):
    return _tpe(problem, seed, crash_score=None)


def tpe_scoring_crashes_zero(problem, seed):
    return _tpe(problem, seed, crash_score=0.0)


def one_knob_at_a_time(problem, seed):
    """Each value of each knob on the leader, in rounds, and then at random when a round gains nothing."""
    draw, knobs = random.Random(seed), list(problem.space.knobs.values())
    leader, best, improved = {}, (yield {}) or 0, True
    while improved:
        improved = False
        for knob in draw.sample(knobs, len(knobs)):
            for settings in [leader | {knob.name: value} for value in knob.values]:
                if (score := (yield settings) or 0) > best:
                    leader, best, improved = settings, score, True
    yield from (settings for settings in uniform(problem, seed))


RIVALS = {
    "random": uniform,
    "TPE, crash ignored": tpe_ignoring_crashes,
    "TPE, crash scored 0": tpe_scoring_crashes_zero,
    "one knob at a time": one_knob_at_a_time,
}


def run_rival(strategy, problem, worker, seed, is_wrong):
    """Yields each trial's settings and score. A repeated setting is answered from memory, at no cost."""
    proposals, scores, score, repeats = strategy(problem, seed), {}, None, 0
    while repeats < MOST_REPEATS:
        settings = problem.tidy(proposals.send(score))
        repeats = repeats + 1 if settings_key(settings) in scores else 0
        if not repeats:
            speed = _boot_and_measure(problem, worker, settings, len(scores))
            scores[settings_key(settings)] = speed if speed and not is_wrong(settings) else None
            yield settings, scores[settings_key(settings)]
        score = scores[settings_key(settings)]


def _boot_and_measure(problem, worker, settings, number):
    """Output tokens a second; None if it crashed."""
    gpus = problem.deployment.gpus[: problem.gpus(settings)]
    try:
        worker.boot(BootOrder(launch=launch_with(problem.deployment, settings), gpus=gpus))
        worker.measure(Load(workload=problem.workload.warm_up(), seed=100 * number))
        return worker.measure(Load(workload=problem.workload, seed=100 * number + 1)).output_tokens_per_second
    except TrialFailedError:
        return None
    finally:
        worker.stop()
