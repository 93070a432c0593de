"""The spare process, which stands in for an engine that vLLM spawns because its server has started CUDA."""

import json
import os
import subprocess
import sys

import pytest

from autotune.engine.environment import HOOKS

TORCH = """
import os, types
imported_by, threads, started = os.getpid(), None, False
cuda = types.SimpleNamespace(is_initialized=lambda: started)
def set_num_threads(count):
    globals().update(threads=count)
"""
SERVER = """
import json, multiprocessing, os, sys, torch

def engine(pipe):
    seen = {"imports": torch.imported_by == os.getpid(), "cuda": torch.started, "threads": torch.threads}
    pipe.send(seen | {name: os.environ.get(name) for name in ("EARLY", "LATE")})
    sys.exit(7)

def start_engine():
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=engine, args=(theirs,))
    process.start()
    theirs.close()
    seen = ours.recv()
    process.join()
    return seen | {"exit": process.exitcode}

if __name__ == "__main__":
    import autotune_spare
    autotune_spare.fork_spare()
    torch.started = sys.argv[1] == "True"
    del os.environ["EARLY"]
    os.environ.update(LATE="set", OMP_NUM_THREADS="3")
    print(json.dumps([start_engine(), start_engine()]))
"""


@pytest.mark.parametrize("has_cuda", [True, False])
def test_the_first_engine_that_is_spawned_for_cuda_imports_nothing(tmp_path, has_cuda):
    (tmp_path / "torch.py").write_text(TORCH)
    (tmp_path / "server.py").write_text(SERVER)
    env, command = os.environ | {"PYTHONPATH": str(HOOKS), "EARLY": "set"}, [tmp_path / "server.py", str(has_cuda)]
    # The output ends only once the spare has ended too, whether it was used or not.
    first, second = json.loads(subprocess.check_output([sys.executable, *command], env=env, timeout=60))
    assert second == {"imports": True, "cuda": False, "threads": None, "EARLY": None, "LATE": "set", "exit": 7}
    assert first == second | ({"imports": False, "threads": 3} if has_cuda else {})
