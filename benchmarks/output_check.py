"""The output check on real weights: harmless changes must pass, and corrupted servers must not."""

import argparse
import json
import shutil
import struct
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

from autotune.measure.output_check import Questions, collect_answers, find_corruption, measure_drift
from benchmarks.servers import CPU_FLAGS, SMALL_MODEL, serving

HARMLESS = {
    "other batch limits": "--max-num-seqs 2 --max-num-batched-tokens 48",
    "bfloat16 for float32": "--dtype bfloat16",
}
WRONG_ROPE = (
    """--hf-overrides '{"rope_theta": 2000, "rope_parameters": {"rope_type": "default", "rope_theta": 2000}}'"""
)


def altered_copy(folder, names, change):
    """The model with each bfloat16 matrix whose name has one of `names` passed through `change`."""
    shutil.copytree(snapshot_download(SMALL_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]), folder)
    data = bytearray((path := Path(folder, "model.safetensors")).read_bytes())
    start = 8 + struct.unpack("<Q", data[:8])[0]
    for name, entry in json.loads(data[8:start]).items():
        if any(part in name for part in names):
            low, high = entry["data_offsets"]
            bits = np.frombuffer(data, np.uint16, (high - low) // 2, start + low)
            bits[:] = change(bits)
    path.write_bytes(data)
    return str(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", default="vllm")
    vllm = parser.parse_args().vllm

    def answers(model, flags=""):
        with serving(vllm, model, f"{CPU_FLAGS} {flags}") as endpoint:
            return collect_answers(endpoint, Questions(context=2048))

    reference = answers(SMALL_MODEL)
    print(f"The reference needs {-np.mean(reference.forced):.2f} nats a token.\n")
    print("| Server | Forced text, nats | Probability moved | Flip, nats | Verdict |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        # Three bits of mantissa are what fp8 keeps.
        rounded = altered_copy(f"{scratch}/rounded", ["k_proj", "v_proj"], lambda bits: (bits + 8) & 0xFFF0)
        damaged = altered_copy(f"{scratch}/damaged", ["layers.2.mlp.down_proj"], lambda bits: np.roll(bits, 1))
        servers = {name: (SMALL_MODEL, flags) for name, flags in HARMLESS.items()} | {
            "key and value weights rounded as fp8": (rounded, ""),
            "wrong RoPE base": (SMALL_MODEL, WRONG_ROPE),
            "one matrix shifted by a column": (damaged, ""),
        }
        for name, server in servers.items():
            drift = measure_drift(reference, got := answers(*server))
            verdict = "refused" if find_corruption(reference, got) else "passed"
            print(f"| {name} | {drift.forced:.3f} | {drift.decoded:.1%} | {drift.flip:.2f} | {verdict} |", flush=True)


if __name__ == "__main__":
    main()
