"""Seeded studies under injected faults: no trial or export may be lost, no process left, no retry without end.

The fake server hangs, crashes, cuts streams, loses its port and dies in the output check, whether it searches or
confirms. The driver is signalled now and then, or dies as it writes an export. Each finished study is resumed.
"""

import argparse
import json
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from autotune.launch.read import read_launch
from autotune.study.storage.store import Store
from tests.rig import Rig, wait_for

SPACE = ["--tune", "linear-backend=auto,marlin", "--tune", "env.A=" + ",".join(f"v{n}" for n in range(250))]
FAULTS_A_STUDY, MOST_BOOTS_A_RUN = 100, 200
DYING_DRIVER = """
import itertools, os, pathlib, runpy, sys
replace, steps, last = pathlib.Path.replace, itertools.count(), int(sys.argv.pop(1))
def dying(draft, path):
    if "best" in draft.name and next(steps) == last:
        os._exit(9)
    return replace(draft, path)
pathlib.Path.replace = dying
runpy.run_module("autotune", run_name="__main__")
"""


class ChaosStudy:
    def __init__(self, rig, seed, gpus):
        self.rig, self.draw, self.gpus = rig, random.Random(seed), gpus
        self.kept, self.exports, self.winner, self.counts = [], {}, None, Counter()
        self.trials = 2 + gpus
        rig.env |= {"FAKE_GPUS": str(gpus), "FAKE_SEED": str(seed), "FAKE_CHAOS": "0.6"}

    def faults(self):
        return self.counts["signals"] + self.counts["in export"] + sum(bool(b["fault"]) for b in self.rig.boots())

    def words(self):
        return self.rig.run_words("--patience", "3s", "--budget", "8h", *SPACE, "--trials", self.trials)

    def run_once(self):
        rig, boots = self.rig, len(self.rig.boots())
        command = [sys.executable, "-c", DYING_DRIVER, self.draw.randrange(3), *self.words()]
        options = {"cwd": rig.folder, "env": rig.env, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        driver = subprocess.Popen(list(map(str, command)), text=True, **options)
        signal_at = boots + self.draw.choice([self.draw.randint(1, 24), MOST_BOOTS_A_RUN])
        wait_for(lambda: len(rig.boots()) >= signal_at or driver.poll() is not None, seconds=3600)
        time.sleep(self.draw.random())
        if driver.poll() is None:
            driver.send_signal(self.draw.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT]))
            self.counts["signals"] += 1
        errors = driver.communicate()[1]
        assert "Traceback" not in errors and driver.returncode != 2, errors
        assert len(rig.boots()) - boots < MOST_BOOTS_A_RUN, "a run went on without end"
        self.counts["in export"] += driver.returncode == 9
        if (state := self.check()).progress.verdict and not state.progress.reopened:
            self.trials = len(self.kept) + self.draw.randint(1, 16)
            self.counts["resumes of a finished study"] += 1

    def check(self):
        self.rig.assert_nothing_is_left()
        state = Store.open(self.rig.folder / "study").load()
        trials = [(trial.number, json.dumps(trial.settings)) for trial in state.history.trials]
        assert trials[: len(self.kept)] == self.kept, "a stored trial was lost"
        assert [number for number, _ in trials] == list(range(len(trials)))
        # Where nothing has served, each run tries the launch again.
        again = {boot.number for boot in state.history.boots.values() if boot.proposal.reason.endswith("again")}
        # A trial that a plain boot ruled out bears that boot's number from then on.
        again |= {number for number, before in state.history.overruled.items() if before.boot in again}
        judged = [json.dumps(trial.settings) for trial in state.history.judged() if trial.boot not in again]
        assert len(set(judged)) == len(judged), "a trial was doubled"
        winner = state.progress.verdict and state.progress.verdict.winner
        assert winner is not None or self.winner is None, "the winner was lost"
        assert winner is None or winner in state.history.confirmed(), "the winner is not confirmed"
        exports = {path.name: read_launch(path)[0] for path in (self.rig.folder / "study").glob("best*")}
        assert self.exports.keys() <= exports.keys() <= {"best.yaml", "best.sh"}, "an export was lost"
        self.kept, self.winner, self.exports = trials, winner, exports
        return state

    def finish(self):
        """Without faults, the study must end with its winner exported."""
        self.rig.env["FAKE_CHAOS"], self.trials = "0", len(self.kept) + self.gpus + 2
        self.rig.call(*self.words())
        state = self.check()
        assert not list(state.history.unanswered()), "an interrupted trial was not run again"
        assert self.exports["best.sh"].env.get("A") == state.best.settings.get("env.A"), "the export is stale"
        assert not any(boot["shared"] for boot in self.rig.boots())
        confirming = sum(bool(boot.failure) and boot.confirms is not None for boot in state.history.boots.values())
        checking = sum(boot["fault"].endswith("_check") for boot in self.rig.boots())
        found = {"in confirmation": confirming, "in the output check": checking, "trials": len(self.kept)}
        return self.counts + Counter(faults=self.faults(), studies=1, **found)


def run_chaos(rig, faults, seed, gpus):
    study = ChaosStudy(rig, seed, gpus)
    while study.faults() < faults:
        study.run_once()
    return study.finish()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--gpus", type=int, nargs="+", default=[1, 4, 1, 1, 1], help="logical ones, for each study in turn"
    )
    options, total = parser.parse_args(), Counter()
    while total["faults"] < options.faults:
        # It is kept if a check fails.
        rig, number = Rig(Path(tempfile.mkdtemp(prefix="chaos-"))), total["studies"]
        faults = min(options.faults - total["faults"], FAULTS_A_STUDY)
        total += run_chaos(rig, faults, options.seed + number, options.gpus[number % len(options.gpus)])
        shutil.rmtree(rig.folder)
        print(", ".join(f"{name}: {count}" for name, count in total.items()), flush=True)
    print("No trial or export was lost, no process was left, and every run ended.")


if __name__ == "__main__":
    main()
