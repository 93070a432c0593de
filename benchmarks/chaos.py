"""Seeded studies under injected faults: no trial or export may be lost, no process left, no retry without end.

The fake server hangs, crashes, cuts streams, loses its port and dies while it answers, whether it searches or
confirms. The driver is signalled now and then. Each command that writes a file is killed as it does, or finds its disk
full. Each finished study is resumed.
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
from unittest import mock

from autotune.engine.server import _free_port as free_port
from autotune.launch.read import read_launch
from autotune.measure.request_file import read_requests
from autotune.study.storage.store import Store
from benchmarks.file_faults import call_with_fault
from tests.rig import SMALL_LOAD, Rig, wait_for

SPACE = ["--tune", "linear-backend=auto,marlin", "--tune", "env.A=" + ",".join(f"v{n}" for n in range(250))]
FAULTS_A_STUDY, MOST_BOOTS_A_RUN = 100, 200
FILE_FAULTS_A_RUN = 20
LAUNCH = "# Mine\nexport VLLM_API_KEY=sesame-open\nvllm serve model   --seed 1\n"


class ChaosStudy:
    def __init__(self, rig, seed, gpus):
        self.rig, self.draw, self.gpus = rig, random.Random(seed), gpus
        self.kept, self.exports, self.winner, self.counts = [], {}, None, Counter()
        self.trials = 2 + gpus
        (rig.folder / "serve.sh").write_text(LAUNCH)
        (rig.folder / "serve.sh").chmod(0o750)
        rig.env |= {"FAKE_GPUS": str(gpus), "FAKE_SEED": str(seed), "FAKE_CHAOS": "0.6"}

    def faults(self):
        return self.counts["signals"] + self.counts["of files"] + sum(bool(b["fault"]) for b in self.rig.boots())

    def words(self):
        return self.rig.run_words(
            "--from", "serve.sh", "--patience", "3s", "--budget", "8h", *SPACE, "--trials", self.trials
        )

    def fault(self, steps):
        """A fault at one of a command's first so many operations on files."""
        kind, size = self.draw.choice(["kill", "full", "torn"]), self.draw.choice([0, 1, 40, 300, 5000])
        return kind, self.draw.randrange(steps), size, self.rig.folder / "struck"

    def start(self, words, steps, stdout=subprocess.DEVNULL):
        options = {"cwd": self.rig.folder, "env": self.rig.env, "stdout": stdout, "stderr": subprocess.PIPE}
        command = [sys.executable, "-m", "benchmarks.file_faults", *self.fault(steps), *words]
        return subprocess.Popen(list(map(str, command)), text=True, **options)

    def ended(self, process, name):
        errors = process.communicate()[1]
        return self.struck(name, process.returncode, errors)

    def call(self, words, steps, name):
        """The command's exit code, and whether the fault struck."""
        code, errors = call_with_fault(self.fault(steps), words, self.rig.folder, self.rig.env)
        return code, self.struck(name, code, errors)

    def struck(self, name, code, errors):
        """Whether the fault struck. Without it, the command must not have met bad input."""
        if struck := (marker := self.rig.folder / "struck").exists():
            marker.rmdir()
            self.counts.update(["of files", f"in {name}"])
        assert "Traceback" not in errors and (struck or code != 2), errors
        return struck

    def run_once(self):
        rig, boots = self.rig, len(self.rig.boots())
        driver = self.start(self.words(), steps=self.draw.choice([20, 120]))
        signal_at = boots + self.draw.choice([self.draw.randint(1, 24), MOST_BOOTS_A_RUN])
        wait_for(lambda: len(rig.boots()) >= signal_at or driver.poll() is not None, seconds=3600)
        time.sleep(self.draw.random())
        if driver.poll() is None:
            driver.send_signal(self.draw.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT]))
            self.counts["signals"] += 1
        self.ended(driver, "run")
        assert len(rig.boots()) - boots < MOST_BOOTS_A_RUN, "a run went on without end"
        if not self.kept and not Store.find(rig.folder / "study"):
            return
        if self.check().progress.due == "nothing":
            self.trials = len(self.kept) + self.draw.randint(1, 16)
            self.counts["resumes of a finished study"] += 1
        for _ in range(FILE_FAULTS_A_RUN * (self.winner is not None)):
            self.draw.choice([self.export] * 10 + [self.rewrite_launch] * 10 + [self.read_server, self.compare])()

    def export(self):
        """The file is as it was, or whole."""
        form = self.draw.choice(["yaml", "shell", "docker", "compose", "source", None])
        words = ["export", "study", "--format", form] if form else ["report", "study"]
        (path := self.rig.folder / "out").write_text("earlier")
        self.rig.call(*words, "-o", "whole")
        code, struck = self.call([*words, "-o", "out"], 8, words[0])
        assert path.read_text() == (self.rig.folder / "whole").read_text() or (struck and path.read_text() == "earlier")
        assert code or path.read_text() != "earlier", "a failure went unsaid"

    def rewrite_launch(self):
        """The user's file always reads as a trial's launch, and trial 0 gives the original back."""
        path, over = (
            self.rig.folder / "serve.sh",
            ["export", "study", "--format", "source", "--force", "-o", "serve.sh"],
        )
        number, settings = self.draw.choice(self.kept)
        self.call([*over, "--trial", number], 14, "export over the launch file")
        assert path.read_text() == LAUNCH or read_launch(path)[0].env.get("A") == json.loads(settings).get("env.A")
        self.rig.call(*over, "--trial", 0)
        assert path.read_text() == LAUNCH and path.stat().st_mode & 0o777 == 0o750, "the launch file was lost"
        assert all(backup.read_text() == LAUNCH for backup in self.rig.folder.glob("serve.sh?*"))

    def read_server(self):
        """A recording or an imported launch is absent, or whole."""
        rig, port = self.rig, free_port()
        with (
            mock.patch.dict(rig.env, FAKE_CHAOS="0"),
            rig.serving("model", "--host", "127.0.0.1", "--port", port) as server,
        ):
            self.call(["import", "--running", server.pid, "-o", "seen.sh"], 8, "import")
            recorder = self.start(["record", "--url", f"127.0.0.1:{port}", "-o", "seen.jsonl"], 8, subprocess.PIPE)
            if "Watching" in recorder.stdout.readline():
                rig.call("bench", "--url", f"127.0.0.1:{port}", *SMALL_LOAD)
                time.sleep(0.6)
                recorder.terminate()
            self.ended(recorder, "record")
        if (script := rig.folder / "seen.sh").exists():
            assert read_launch(script)[0].args["port"] == port
        if (trace := rig.folder / "seen.jsonl").exists():
            assert trace.read_text().endswith("}\n") and len(read_requests(trace).rows) >= 8
        for path in (script, trace):
            path.unlink(missing_ok=True)

    def compare(self):
        """A comparison that met a fault goes on to a verdict."""
        words = [
            "compare",
            "serve.sh",
            "serve.sh",
            *SMALL_LOAD,
            "--tolerance",
            "90%",
            "--gpu",
            "0",
            "--out",
            "compared",
        ]
        with mock.patch.dict(self.rig.env, FAKE_CHAOS="0"):
            self.ended(self.start(words, steps=20), "compare")
            self.rig.assert_nothing_is_left()
            self.rig.call(*words)
        shutil.rmtree(self.rig.folder / "compared")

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
        assert winner in (None, 0) or winner in state.history.confirmed(), "the winner is not confirmed"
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
        found = {"in confirmation": confirming, "while answering": checking, "trials": len(self.kept)}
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
