"""The shorter warm-up of forked servers, on stand-ins for vLLM and FlashInfer."""

import json
import os
import subprocess
import sys

import pytest

from autotune.engine.environment import HOOKS
from tests.contract import cuda_build

FEWER_GRAPHS = "VLLM_CUDAGRAPH_WARMUP_ONCE_PER_REGIME"
STAND_INS = {
    "vllm/envs.py": f"{FEWER_GRAPHS} = False",
    "vllm/models/plain.py": "",
    "vllm/models/choosy.py": f"from vllm import envs\nquick_kernels = not envs.{FEWER_GRAPHS}",
    "vllm/v1/worker/gpu_worker.py": """
class Worker:
    layers = ()
    def determine_available_memory(self):
        for layer in self.layers:
            layer._warmup_prefill_kernels()
        return 7
""",
    "vllm/model_executor/layers/mamba/gdn/qwen_gdn_linear_attn.py": """
import functools
from flashinfer.jit.cute_dsl_core import JitSpecCuteDsl
kernel, launched = functools.cache(lambda name: JitSpecCuteDsl(name).build_and_load()), []

class QwenGatedDeltaNetAttention:
    gdn_prefill_backend, _prefill_kernels_warmed_up = "flashinfer", False
    def _warmup_prefill_kernels(self):
        if not self._prefill_kernels_warmed_up:
            self._prefill_kernels_warmed_up = True
            for name in ("cached", "first", "crashes", "last"):
                kernel(name)(launched)
""",
    "flashinfer/jit/cute_dsl_core.py": """
import os, pathlib
server = os.getpid()

class JitSpecCuteDsl:
    def __init__(self, name):
        self.file = pathlib.Path(name)
    is_compiled = property(lambda self: self.file.exists())
    def compile_and_persist(self):
        if self.file.name == "crashes" and os.getpid() != server:
            raise RuntimeError
        self.file.write_text("server" if os.getpid() == server else "fork")
    def build_and_load(self):
        if not self.is_compiled:
            self.compile_and_persist()
        return lambda launched: launched.append(self.file.name)
""",
    "cutlass/cutlass_dsl.py": "from unittest import mock\nCuTeDSL = mock.Mock()",
}
SERVER = f"""
import importlib, json, sys, autotune_warm_up
from vllm import envs
from vllm.v1.worker.gpu_worker import Worker

autotune_warm_up.shorten()
model, worker = importlib.import_module(sys.argv[1]), Worker()
worker.layers = [model.QwenGatedDeltaNetAttention() for _ in range(2)] if "gdn" in sys.argv[1] else ()
assert worker.determine_available_memory() == 7
print(json.dumps([envs.{FEWER_GRAPHS}, getattr(model, "launched", None)]))
"""


def boot(folder, model, **variables):
    for name, text in STAND_INS.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    env = os.environ | {"PYTHONPATH": str(HOOKS)} | variables
    return json.loads(subprocess.check_output([sys.executable, "-c", SERVER, model], cwd=folder, env=env, timeout=60))


@pytest.mark.parametrize(
    ("model", "variables", "fewer"), [("plain", {}, True), ("choosy", {}, False), ("plain", {FEWER_GRAPHS: "0"}, False)]
)
def test_fewer_graphs_are_warmed_up_unless_the_model_or_the_user_minds(tmp_path, model, variables, fewer):
    assert boot(tmp_path, f"vllm.models.{model}", **variables)[0] is fewer


def test_missing_kernels_are_built_by_forks_and_every_layer_still_runs_them_all(tmp_path):
    (tmp_path / "cached").write_text("earlier")
    _, launched = boot(tmp_path, "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn")
    builders = {name: (tmp_path / name).read_text() for name in ("cached", "first", "crashes", "last")}
    assert builders == {"cached": "earlier", "first": "fork", "crashes": "server", "last": "fork"}
    assert launched == ["cached", *builders, *builders]


@pytest.mark.slow
def test_the_flashinfer_that_vllm_installs_builds_in_the_steps_that_are_hooked():
    (module,) = cuda_build.INSTALL.glob("lib/*/site-packages/flashinfer/jit/cute_dsl_core.py")
    text = module.read_text() + module.with_name("core.py").read_text()
    for name in ("class JitSpecCuteDsl", "def is_compiled", "def compile_and_persist", "def build_and_load"):
        assert name in text
