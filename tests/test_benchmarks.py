"""The benchmarks that need a GPU, rehearsed on the fake so that a mistake in one costs no GPU time."""

import re
import subprocess
import sys

from autotune.search.space_file import read_space


def test_both_tuners_search_one_space_from_the_same_launch(rig):
    pins = [f"--pin={name}" for name in read_space("default") if name != "kv-cache-dtype"]
    command = [sys.executable, "-m", "benchmarks.versus_tpe", "model", "--flags", "--max-model-len 1024", *pins]
    command += ["--requests", "8", "--out", "study"]
    done = subprocess.run(command, cwd=rig.folder, env=rig.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    tried = re.findall(r"TPE trial \d: [\d,]+ tok/s, (.*)", done.stdout)
    assert tried == ["the launch as given", "kv-cache-dtype=fp8"] and "autotune / TPE = " in done.stdout
    assert len(rig.boots()) == len(rig.show()["boot_details"]) + len(tried) + 1
    assert not any(boot["shared"] for boot in rig.boots())
