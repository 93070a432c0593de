"""Trials an hour on eight logical GPUs against one, and how busy they are with mixed tensor parallelism.

Ray and the tuner are real. The servers are the tests' fake, which sleeps through a boot.
"""

import argparse
import tempfile
from pathlib import Path

from tests.rig import Rig

VARIANTS = ["--tune", "env.VARIANT=" + ",".join(f"v{number}" for number in range(200))]


def search_boots(gpus, trials, boot_seconds, *options):
    """Those between the baseline, which runs alone because it sizes the workload, and the confirmation."""
    with tempfile.TemporaryDirectory() as scratch:
        rig = Rig(Path(scratch))
        rig.env |= {"FAKE_GPUS": str(gpus), "FAKE_BOOT": str(boot_seconds)}
        words = rig.run_words("--gpu", "all", "--budget", "8h", "--trials", trials + 1, *VARIANTS, *options)
        driver = rig.start(*words)
        assert any("confirming" in line for line in driver.stdout), driver.stderr.read()
        driver.terminate()
        driver.communicate()
        assert not any(boot["shared"] for boot in rig.boots())
        return [boot for boot in rig.show()["boot_details"][1:] if boot["confirms"] is None]


def span(boots):
    return max(boot["started"] + boot["seconds"] for boot in boots) - boots[0]["started"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--boot-seconds", type=float, default=15)
    seconds = parser.parse_args().boot_seconds
    one, eight = (
        len(boots) * 3600 / span(boots) for boots in (search_boots(1, 4, seconds), search_boots(8, 64, seconds))
    )
    print(f"Trials an hour: {one:.0f} on one logical GPU, {eight:.0f} on eight: {eight / one:.1f}x", flush=True)
    boots = search_boots(8, 48, seconds, "--tune", "tensor-parallel-size=1,2,4", "--per-gpu")
    widths = {width: sum(boot["gpus"] == width for boot in boots) for width in (1, 2, 4)}
    busy = sum(boot["seconds"] * boot["gpus"] for boot in boots) / (8 * span(boots))
    print(f"Mixed tensor parallelism, boots by width {widths}: GPUs busy {busy:.0%} of the search")


if __name__ == "__main__":
    main()
