"""The fake's dry run. It comes before the real hook on the path, which needs a real vLLM."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

from autotune.hardware.quantization import formats_of
from benchmarks.simulation.gates import reply


def main():
    if os.environ.get("FAKE_NO_DRY_RUN"):
        sys.exit("ImportError: this vLLM has moved its parser")
    card = json.loads(sys.stdin.readline()) or {"sm": 0, "total_bytes": 0}
    for line in sys.stdin:
        print("autotune-dry-run", json.dumps([_reply(question, card) for question in json.loads(line)]), flush=True)


def _reply(question, card):
    folder, *words = question["words"]
    try:
        config = json.loads(Path(folder, "config.json").read_text())
    except OSError as error:
        return {"error": str(error)}
    config |= config.get("text_config", {})
    model = SimpleNamespace(
        format=formats_of(config.get("quantization_config", {})).main,
        moe=any("experts" in key for key in config),
        max_length=config.get("max_position_embeddings", 0),
    )
    return reply(_flags(words), question["builds"], model, card["sm"], card["total_bytes"] / 2**30)


def _flags(words):
    args = {}
    for word in words:
        if word.startswith("--"):
            args[name := word.removeprefix("--").removeprefix("no-")] = not word.startswith("--no-")
        else:
            args[name] = json.loads(word) if word.isdigit() or word.startswith("{") else word
    return args
