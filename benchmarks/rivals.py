"""The other tuners' strategies. Each pays a plain boot for a trial, and starts from the user's launch.

A strategy is a generator: it yields settings, and is sent their score, or None for a crash.
"""

import itertools
import random

import optuna

from autotune.engine.spelling import launch_with
from autotune.execution.bench import BootOrder, Load, TrialFailedError
from autotune.search.history import settings_key


def uniform(problem, seed):
    draw = random.Random(seed)
    yield {}
    while True:
        yield {name: draw.choice(knob.values) for name, knob in problem.space.knobs.items()}


def _tpe(problem, seed, crash_score):
    knobs = problem.space.knobs
    study = optuna.create_study(
        direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=10)
    )
    held = {name: problem.holds(name, {}) for name in knobs}
    study.enqueue_trial({name: knobs[name].values.index(v) for name, v in held.items() if v in knobs[name].values})
    while True:
        trial = study.ask()
        settings = {}
        for name, knob in knobs.items():
            ordered = all(type(value) in (int, float) for value in knob.values)
            last = len(knob.values) - 1
            index = trial.suggest_int(name, 0, last) if ordered else trial.suggest_categorical(name, range(last + 1))
            settings[name] = knob.values[index]
        score = (yield settings if trial.number else {}) or crash_score
        study.tell(trial, score, state=optuna.trial.TrialState.FAIL if score is None else None)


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


def run_rival(strategy, problem, bench, seed, time_left=lambda: None, is_wrong=lambda settings: False):
    """Yields each trial's settings and score. A repeated setting is answered from memory, at no cost."""
    proposals, scores, score, repeats = strategy(problem, seed), {}, None, 0
    while repeats < 200:
        settings = problem.tidy(proposals.send(score))
        repeats = repeats + 1 if settings_key(settings) in scores else 0
        if not repeats:
            speeds = boot_and_measure(problem, bench, settings, len(scores), time_left)
            scores[settings_key(settings)] = speeds[0] if speeds and not is_wrong(settings) else None
            yield settings, scores[settings_key(settings)]
        score = scores[settings_key(settings)]


def boot_and_measure(problem, bench, settings, number, time_left=lambda: None, repeats=1):
    """Output tokens a second in each repeat; none if it crashed."""
    gpus = problem.deployment.gpus[: problem.gpus(settings)]
    seeds = itertools.count(100 * number)

    def speed(workload):
        return bench.measure(Load(workload=workload, seed=next(seeds), time_left=time_left())).output_tokens_per_second

    try:
        bench.boot(BootOrder(launch=launch_with(problem.deployment, settings), gpus=gpus, time_left=time_left()))
        speed(problem.workload.warm_up())
        return [speed(problem.workload) for _ in range(repeats)]
    except TrialFailedError:
        return []
    finally:
        bench.stop()
