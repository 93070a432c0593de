"""The plain rival: Optuna's TPE as other tuners run it, with a plain boot for each trial, from the user's launch."""

import optuna

from autotune.engine.spelling import launch_with
from autotune.execution.worker import BootOrder, Load, TrialFailedError
from autotune.search.history import settings_key

MOST_REPEATS = 200
"""A rival that proposes nothing new so many times running has used up its space."""


class Tpe:
    """Optuna's sampler, as the other tuners set it up."""

    def __init__(self, problem, seed):
        self._knobs = problem.space.knobs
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
        """A crash scores zero. Reported as FAIL, it would teach TPE nothing, which is the weaker way in simulation."""
        self._study.tell(trial, score or 0.0)


def run_plain_tpe(problem, worker, seed, is_wrong):
    """Yields each trial's settings and score. A repeated setting is answered from memory, at no cost."""
    tpe, scores, repeats = Tpe(problem, seed), {}, 0
    while repeats < MOST_REPEATS:
        trial, settings = tpe.ask()
        key = settings_key(settings := problem.tidy(settings))
        repeats = repeats + 1 if key in scores else 0
        if not repeats:
            speed = _boot_and_measure(problem, worker, settings, len(scores))
            scores[key] = speed if speed and not is_wrong(settings) else 0
            yield settings, scores[key]
        tpe.tell(trial, scores[key])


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
