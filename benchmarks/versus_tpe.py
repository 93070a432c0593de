"""autotune against one-boot-a-trial TPE on a real GPU, with the same space and workload.

autotune runs first, alone, and is charged the clock. TPE then gets trials until its bill is three times that.
Its servers share the card, so the clock would overcharge it. A trial is billed less than it could cost alone:
a plain boot that compiles and captures nothing, and one load. The two winners meet in a play-off.
"""

import argparse
import contextlib
import math
import time
from pathlib import Path
from statistics import geometric_mean

import optuna

from autotune import StudySpec, run_study
from autotune.engine.causes import Cause, Failure
from autotune.execution.worker import TrialFailedError
from autotune.measure.statistics import estimate_gain
from autotune.search.history import settings_key
from autotune.search.space import describe_settings
from autotune.study.storage.store import Store
from benchmarks.rivals import MOST_REPEATS, Tpe
from benchmarks.shared_card import SharedCard

TIME_RATIO = 3
PLAY_OFF_LOADS = 6
LOST = 2
"""A load that takes so many times the baseline's is cut short, and billed at the pace that it had."""


class Rival:
    def __init__(self, problem, card, boot_price, give_up_after):
        self._problem, self._card = problem, card
        self._boot_price, self._give_up_after = boot_price, give_up_after
        self._tpe = Tpe(problem, problem.seed)
        self.scores, self.bill = {}, 0

    def search(self, seconds):
        while self.bill < seconds:
            affordable = math.ceil((seconds - self.bill) / self._boot_price)
            if not (asked := self._ask(min(affordable, self._card.slots))):
                return
            candidates = _distinct(asked)
            for settings, outcome in zip(candidates, self._measure(candidates), strict=True):
                # The neighbours may be to blame.
                failed = isinstance(outcome, Failure) and outcome.cause is not Cause.INVALID_CONFIG
                doubtful = failed and len(candidates) > 1
                self._record(settings, self._measure([settings])[0] if doubtful else outcome)
            for trial, settings in asked:
                self._tpe.tell(trial, self.scores[settings_key(settings)][0])

    def best(self):
        return max(self.scores.values(), key=lambda pair: pair[0])

    def _ask(self, count):
        """Until so many different settings wait. One that has had its trial is answered from memory, at no cost."""
        asked = []
        for _ in range(MOST_REPEATS):
            trial, settings = self._tpe.ask()
            if known := self.scores.get(settings_key(settings := self._problem.tidy(settings))):
                self._tpe.tell(trial, known[0])
            else:
                asked.append((trial, settings))
            if len(_distinct(asked)) == count:
                break
        return asked

    def _measure(self, candidates):
        with self._card.serving(candidates) as workers:
            return [worker if isinstance(worker, Failure) else self._speed(worker) for worker in workers]

    def _speed(self, worker):
        try:
            return self._card.speed(worker, self._give_up_after)
        except TrialFailedError as error:
            return error.failure

    def _record(self, settings, outcome):
        """A failure is free."""
        workload, speed = self._problem.workload, 0 if isinstance(outcome, Failure) else outcome
        if speed:
            self.bill += self._boot_price + workload.requests * workload.output_tokens.mean / speed
        text = f"failed ({outcome.cause})" if isinstance(outcome, Failure) else f"{speed:,.0f} tok/s"
        print(f"TPE trial {len(self.scores)}, at {self.bill:.0f} s: {text}, {describe_settings(settings)}", flush=True)
        self.scores[settings_key(settings)] = speed, settings


def _distinct(asked):
    return list({settings_key(settings): settings for _, settings in asked}.values())


def least_boot_seconds(history):
    """The quickest of the study's plain boots, without its compiling and its graph capture."""
    plain = (boot for boot in history.boots.values() if boot.served and not boot.proposal.import_ahead)
    return min(
        boot.boot_seconds - (boot.facts.compile_seconds or 0) - (boot.facts.capture_seconds or 0) for boot in plain
    )


def play_off(card, ours, theirs):
    with card.serving([ours, theirs]) as workers:
        if failures := [worker for worker in workers if isinstance(worker, Failure)]:
            raise SystemExit(f"A winner did not boot for the play-off: {failures[0].evidence}")
        speeds = [[], []]
        for side in [0, 1, 1, 0] * (PLAY_OFF_LOADS // 2):
            speeds[side].append(card.speed(workers[side]))
    gain = estimate_gain([speeds[0]], [speeds[1]])
    print(
        f"Play-off: {geometric_mean(speeds[0]):,.0f} against {geometric_mean(speeds[1]):,.0f} tok/s. "
        f"autotune / TPE = {gain.ratio:.2f}, 95% from {gain.low:.2f} to {gain.high:.2f}"
    )


def report(tuner, score, seconds, settings):
    print(f"{tuner}: {score:,.0f} tok/s in {seconds / 60:.1f} min, {describe_settings(settings)}", flush=True)


def read_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--flags", required=True, help="must fix the cache's bytes, and take 1/slots of the card")
    parser.add_argument("--slots", type=int, default=10, help="TPE's servers at a time; its first 10 are random")
    parser.add_argument("--budget", default="9m", help="autotune's")
    parser.add_argument("--requests", type=int, default=96, help="of 512 prompt and 128 output tokens, all at once")
    parser.add_argument("--seed", type=int, default=0, help="of both tuners")
    parser.add_argument("--pin", action="append", default=[])
    parser.add_argument("--out", default="studies/versus-tpe", help="a new folder for autotune's study")
    options = parser.parse_args()
    if Path(options.out).exists():
        parser.error(f"--out {options.out} exists, and a resumed study would not be timed whole")
    if "--kv-cache-memory-bytes" not in options.flags or options.slots < 2:
        parser.error("servers share the card: give --kv-cache-memory-bytes in --flags, and --slots 2 or more")
    load = {"prompt_tokens": 512, "output_tokens": 128, "concurrency": options.requests, "requests": options.requests}
    shared = {name: getattr(options, name) for name in ("model", "budget", "seed", "pin", "out")}
    return StudySpec(args=options.flags, gpu=0, **shared, **load), options.slots


def main():
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    spec, slots = read_options()
    started = time.monotonic()
    ours = run_study(spec)
    seconds, store = time.monotonic() - started, Store.open(ours.folder)
    state = store.load()
    if not state.best:
        raise SystemExit("Nothing served. Give --flags that do.")
    report("autotune", ours.best.score, seconds, state.best.settings)

    boot_price = least_boot_seconds(state.history)
    print(f"TPE pays {boot_price:.0f} s a boot.", flush=True)
    with contextlib.closing(SharedCard(state.problem, slots)) as card:
        rival = Rival(state.problem, card, boot_price, LOST * state.history.reference.measurements[0].seconds)
        rival.search(TIME_RATIO * seconds)
        claimed, winner = rival.best()
        report("TPE", claimed, rival.bill, winner)
        play_off(card, state.best.settings, winner)


if __name__ == "__main__":
    main()
