"""Random scripts, read by autotune and run by real bash with a stub for vLLM: the two must agree, or autotune refuse.

python -m benchmarks.bash_agreement [SCRIPTS] [FIRST SEED]
"""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from autotune.errors import InputError
from autotune.launch.flags import parse_flags
from autotune.launch.read import read_launch
from benchmarks.bash_scripts import Script

STUB = """#!/bin/sh
printf '%s\\0' "$@" >"$0.args"
cat /proc/$$/environ >"$0.env"
"""
OF_BASH = ("PATH", "HOME", "PWD", "OLDPWD", "SHLVL", "_")
FAULTS = ("misread", "refused inside the subset")


def under_bash(path, stubs):
    """The model, flags and variables that vLLM gets; None if the script does not start it."""
    for record in stubs.glob("vllm.*"):
        record.unlink()
    env = {"PATH": f"{stubs}:/usr/bin:/bin", "HOME": os.environ["HOME"]}
    subprocess.run(["bash", path], cwd=path.parent, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=20)
    if not (stubs / "vllm.env").exists():
        return None
    words, entries = ((stubs / f"vllm.{name}").read_text().split("\0")[:-1] for name in ("args", "env"))
    given = {name: value for name, _, value in (entry.partition("=") for entry in entries)}
    # An exported function is no variable.
    return (*parse_flags(words[1:]), {n: v for n, v in given.items() if n not in OF_BASH and "%" not in n})


def outcome(seed, scratch):
    """What became of this seed's script, and the evidence. Even seeds keep to the subset."""
    stubs, folder = scratch / "bin", Path(tempfile.mkdtemp(dir=scratch))
    if not stubs.exists():
        stubs.mkdir()
        (stubs / "vllm").write_text(STUB)
        (stubs / "vllm").chmod(0o755)
    script = Script(seed, inside=seed % 2 == 0)
    for name, text in ({"serve.sh": script.text()} | script.files).items():
        (folder / name).write_text(text)
    try:
        launch, notices = read_launch(folder / "serve.sh")
        ours = (launch.model, launch.args, launch.env)
    except InputError as error:
        ours, notices = None, [str(error)]
    try:
        theirs = under_bash(folder / "serve.sh", stubs)
    except InputError:
        theirs = None  # Its words are no command line of vLLM.
    evidence = f"seed {seed}, in {folder}\nautotune: {ours} {notices}\nbash: {theirs}"
    if theirs is None:
        return "bash starts nothing, and it is " + ("read" if ours else "refused"), evidence
    if ours is None:
        return "refused inside the subset" if script.inside else "refused", evidence
    return "agreed" if ours == theirs else "misread", evidence


def main():
    count, first = (int(word) for word in [*sys.argv[1:], *["20000", "0"][len(sys.argv) - 1 :]])
    counts = Counter()
    with tempfile.TemporaryDirectory(prefix="bash-") as scratch:
        for seed in range(first, first + count):
            kind, evidence = outcome(seed, Path(scratch))
            counts[("inside" if seed % 2 == 0 else "beyond", kind)] += 1
            if kind in FAULTS:
                print(kind, evidence, sep=": ", flush=True)
    for (where, kind), number in sorted(counts.items()):
        print(f"{where} the subset, {kind}: {number}")
    return any(kind in FAULTS for _, kind in counts)


if __name__ == "__main__":
    sys.exit(main())
