"""How often the default soak fails a healthy launch of the fake server, whose allocator warms up as vLLM's does."""

import argparse
import random
import tempfile
from pathlib import Path

from tests.rig import Rig
from tests.served import served, soak


def failure_of(rig, seed):
    draw = random.Random(seed)
    context, seqs = draw.choice([64, 256, 2048, 8192, 32_768]), draw.choice([1, 2, 16, 256])
    step, cache = draw.choice([256, 2048, 8192]), context * draw.choice([1.1, 3, 50])
    rig.env["FAKE_BYTES_A_TOKEN"] = str(draw.choice([0, 2**14, 2**17]))
    sizes = {"max-model-len": context, "max-num-seqs": seqs, "max-num-batched-tokens": step}
    sizes["kv-cache-memory-bytes"] = int(min(cache, 100_000) + 16) * 2**17
    with served(rig, *(word for name, size in sizes.items() for word in (f"--{name}", size))) as endpoint:
        return soak(rig, endpoint, seqs=seqs, step=step, seed=seed).failure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=200)
    count = parser.parse_args().launches
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(Path(folder, "rig"))
        failures = {seed: failure for seed in range(count) if (failure := failure_of(rig, seed))}
    print(f"The soak failed {len(failures)} of {count} healthy launches.", *failures.items(), sep="\n")


if __name__ == "__main__":
    main()
