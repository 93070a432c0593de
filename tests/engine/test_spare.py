"""The spare process, which stands in for an engine that vLLM spawns because its server has started CUDA."""

import json
import os
import shlex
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
import json, multiprocessing, os, resource, sys, torch

def engine(pipe):
    seen = {"imports": torch.imported_by == os.getpid(), "cuda": torch.started, "threads": torch.threads}
    seen["files"] = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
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
    torch.started = sys.argv[1] != "without CUDA"
    if sys.argv[1] == "behind a wrapper":
        multiprocessing.set_executable(os.path.join(os.path.dirname(__file__), "wrapper"))
    resource.setrlimit(resource.RLIMIT_NOFILE, (777, 777))
    del os.environ["EARLY"]
    os.environ.update(LATE="set", OMP_NUM_THREADS="3")
    print(json.dumps([start_engine(), start_engine()]))
"""


@pytest.mark.parametrize("how", ["for CUDA", "without CUDA", "behind a wrapper"])
def test_the_first_engine_that_is_spawned_for_cuda_imports_nothing(tmp_path, how):
    (tmp_path / "wrapper").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"')
    (tmp_path / "wrapper").chmod(0o755)
    (tmp_path / "torch.py").write_text(TORCH)
    (tmp_path / "server.py").write_text(SERVER)
    env, command = os.environ | {"PYTHONPATH": str(HOOKS), "EARLY": "set"}, [tmp_path / "server.py", how]
    # The output ends only once the spare has ended too, whether it was used or not.
    first, second = json.loads(subprocess.check_output([sys.executable, *command], env=env, timeout=60))
    inherited = {"EARLY": None, "LATE": "set", "files": 777}
    assert second == {"imports": True, "cuda": False, "threads": None, "exit": 7} | inherited
    assert first == second | ({"imports": False, "threads": 3} if how == "for CUDA" else {})
