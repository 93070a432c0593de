"""A seeded study under injected faults: no trial may be lost or doubled, and no process may be left.

The fake server hangs, crashes, cuts streams and loses its port, and the driver is killed now and then.
"""

import argparse
import json
import random
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from autotune.study.store import Store
from tests.rig import Rig, wait_for

VARIANTS = ",".join(f"v{number}" for number in range(250))


def stored_trials(rig):
    store = Store.find(rig.folder / "study")
    return [(trial.number, json.dumps(trial.settings)) for trial in store.load().history.trials] if store else []


def run_chaos(rig, faults, seed, gpus):
    """Returns the faults injected, the kills among them, and the trials."""
    draw, kills, kept = random.Random(seed), 0, []
    rig.env |= {"FAKE_GPUS": str(gpus), "FAKE_SEED": str(seed), "FAKE_CHAOS": "0.6"}
    words = rig.run_words(
        "--patience", "3s", "--budget", "8h", "--tune", f"env.A={VARIANTS}", "--tune", "env.B=1,2,3,4"
    )

    def injected():
        return kills + sum(bool(boot["fault"]) for boot in rig.boots())

    while injected() < faults:
        driver = rig.start(*words, "--trials", 1000, stdout=subprocess.DEVNULL)
        goal = min(injected() + draw.randint(faults // 10 + 1, faults // 4 + 2), faults)
        wait_for(lambda goal=goal, driver=driver: injected() >= goal or driver.poll() is not None, seconds=3600)
        assert driver.poll() != 0, "the study ran out of settings"
        time.sleep(draw.random())
        driver.send_signal(draw.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT]))
        errors = driver.communicate()[1]
        assert "Traceback" not in errors, errors
        kills += 1
        wait_for(lambda: not rig.survivors(), seconds=30)
        now = stored_trials(rig)
        assert now[: len(kept)] == kept, "a stored trial was lost"
        kept = now
    total, rig.env["FAKE_CHAOS"] = injected(), "0"
    rig.call(*words, "--trials", len(kept) + gpus + 2)
    history = Store.open(rig.folder / "study").load().history
    trials = stored_trials(rig)
    assert trials[: len(kept)] == kept, "a stored trial was lost"
    assert [number for number, _ in trials] == list(range(len(trials)))
    assert len({settings for _, settings in trials}) == len(trials), "a trial was doubled"
    assert not list(history.unanswered()), "an interrupted trial was not run again"
    assert history.confirmed() and not any(boot["shared"] for boot in rig.boots())
    wait_for(lambda: not rig.survivors(), seconds=30)
    return total, kills, len(trials)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gpus", type=int, default=4, help="logical ones; with more than one, Ray runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        faults, kills, trials = run_chaos(Rig(Path(scratch)), options.faults, options.seed, options.gpus)
    print(
        f"{faults} faults, {kills} of them signals to the driver: {trials} trials, none lost or doubled, "
        "no process left."
    )


if __name__ == "__main__":
    main()
