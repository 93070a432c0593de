"""Trials an hour on eight logical GPUs against one, and how busy they are with mixed tensor parallelism.

Ray and the tuner are real. The servers are the tests' fake, which sleeps through a boot.
"""

import argparse
import json
import tempfile
from pathlib import Path

from tests.rig import Rig

VALUES = [f"v{number}" for number in range(200)]
NARROW = {"env.VARIANT": VALUES}
# Each width has values of its own to try, so the search cannot settle on the best width.
MIXED = {"tensor-parallel-size": [1, 2, 4]} | {
    f"env.VARIANT_{width}": {"values": VALUES[:count], "when": {"tensor-parallel-size": width}}
    for width, count in ((1, 48), (2, 24), (4, 12))
}


def search_boots(gpus, trials, boot_seconds, knobs):
    """Those between the baseline, which runs alone because it sizes the workload, and the confirmation."""
    with tempfile.TemporaryDirectory() as scratch:
        rig = Rig(Path(scratch))
        rig.env |= {"FAKE_GPUS": str(gpus), "FAKE_BOOT": str(boot_seconds)}
        (rig.folder / "space.yaml").write_text(json.dumps({"knobs": knobs}))
        words = rig.run_words("--gpu", "all", "--budget", "8h", "--trials", trials + 1, "--space", "space.yaml")
        driver = rig.start(*words)
        assert any("confirming" in line for line in driver.stdout), driver.stderr.read()
        driver.terminate()
        driver.communicate()
        assert not any(boot["shared"] for boot in rig.boots())
        return [boot for boot in rig.show()["boot_details"][1:] if boot["confirms"] is None]


def span(boots):
    return max(boot["started"] + boot["seconds"] for boot in boots) - boots[0]["started"]


def mixed_share(boots):
    """Of the boots, those that began beside one of another width."""
    beside = (
        any(
            other["gpus"] != boot["gpus"] and 0 <= boot["started"] - other["started"] < other["seconds"]
            for other in boots
        )
        for boot in boots
    )
    return sum(beside) / len(boots)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--boot-seconds", type=float, default=15)
    seconds = parser.parse_args().boot_seconds
    runs = (search_boots(1, 4, seconds, NARROW), search_boots(8, 64, seconds, NARROW))
    one, eight = (len(boots) * 3600 / span(boots) for boots in runs)
    print(f"Trials an hour: {one:.0f} on one logical GPU, {eight:.0f} on eight: {eight / one:.1f}x", flush=True)
    boots = search_boots(8, 84, seconds, MIXED)
    widths = {width: sum(boot["gpus"] == width for boot in boots) for width in (1, 2, 4)}
    busy = sum(boot["seconds"] * boot["gpus"] for boot in boots) / (8 * span(boots))
    print(f"Boots by width {widths}, {mixed_share(boots):.0%} of them beside another width: GPUs busy {busy:.0%}")


if __name__ == "__main__":
    main()
