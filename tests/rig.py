"""The real `autotune` command, in a folder of its own, against the fake vLLM and NVML."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from autotune.launch.variables import is_setting
from tests.forked import call_forked, prepare
from tests.processes import kill_group

ROOT = Path(__file__).parents[1]
DATA, FAKES = ROOT / "tests/data", ROOT / "tests/fakes"
NOT_INHERITED = ("CUDA_", "XDG_", "PYTHONDONTWRITEBYTECODE")
SMALL_LOAD = ["--prompt-tokens", "16", "--output-tokens", "16", "--concurrency", "8", "--requests", "8"]
CONFIG = {
    "max_position_embeddings": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "vocab_size": 32000,
    "quantization_config": {"quant_method": "fp8"},
}


class Rig:
    def __init__(self, folder):
        self.folder = folder
        prepare()
        for name in ("bin", "model", "state", "home"):
            (folder / name).mkdir(parents=True)
        self.set_model()
        script = folder / "bin/vllm"
        script.write_text(f"#!{sys.executable}\nfrom vllm.entrypoints.cli.main import main\nmain()\n")
        script.chmod(0o755)
        # A setting in the shell that runs the tests would become part of every launch.
        inherited = (name for name in os.environ if not (is_setting(name) or name.startswith(NOT_INHERITED)))
        self.env = {name: os.environ[name] for name in inherited} | {
            "PATH": f"{folder / 'bin'}:{os.environ['PATH']}",
            "PYTHONPATH": f"{FAKES}:{ROOT}",
            "HOME": str(folder / "home"),
            "FAKE_STATE": str(folder / "state"),
            "HF_HUB_OFFLINE": "1",
            # Or Ray's agents overwrite their environment with their title, and `survivors` misses them.
            "SPT_NOENV": "1",
        }

    def set_model(self, name="model", **changes):
        (self.folder / name).mkdir(parents=True, exist_ok=True)
        (self.folder / name / "config.json").write_text(json.dumps(CONFIG | changes))

    def upgrade(self, version="0.27.0", without=()):
        """From now on `vllm` is another release, which lacks these flags."""
        record = self.folder / f"site-{version}/vllm-{version}.dist-info"
        record.mkdir(parents=True)
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n")
        self.env |= {"PYTHONPATH": f"{record.parent}:{self.env['PYTHONPATH']}", "FAKE_WITHOUT": " ".join(without)}

    def fault(self, do, when=None, **more):
        rules = [*json.loads(self.env.get("FAKE_FAULTS", "[]")), {"do": do, "when": when or {}, **more}]
        self.env["FAKE_FAULTS"] = json.dumps(rules)

    def start(self, *words, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        command = [sys.executable, "-m", "autotune", *map(str, words)]
        return subprocess.Popen(command, cwd=self.folder, env=self.env, **options)

    def call(self, *words, code=0):
        # Ray's workers, and a rig without the fakes, need the environment from the start.
        if (
            int(self.env.get("FAKE_GPUS", 1)) > 1
            or "--ray-address" in words
            or str(FAKES) not in self.env["PYTHONPATH"]
        ):
            command = [sys.executable, "-m", "autotune", *map(str, words)]
            done = subprocess.run(command, cwd=self.folder, env=self.env, capture_output=True, text=True, timeout=1800)
        else:
            done = call_forked(list(map(str, words)), self.folder, self.env, timeout=600)
        assert done.returncode == code, done.stdout + done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done

    @contextlib.contextmanager
    def serving(self, *words):
        """A fake server outside any study."""
        command = ["vllm", "serve", *map(str, words)]
        options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
        with subprocess.Popen(command, cwd=self.folder, env=self.env, **options) as server:
            try:
                assert any("startup complete" in line for line in server.stdout)
                yield server
            finally:
                kill_group(server)

    def run_words(self, *words):
        return ["run", "model", "--out", "study", *SMALL_LOAD, *words]

    def run(self, *words, code=0):
        return self.call(*self.run_words(*words), code=code)

    def show(self, folder="study"):
        return json.loads(self.call("show", folder, "--json").stdout)

    def in_full(self):
        """The study's whole summary."""
        return self.call("show", "study").stdout

    def boots(self):
        path = self.folder / "state/boots.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def survivors(self):
        """Every process that still has this rig's environment."""
        found = []
        for process in psutil.process_iter(["environ", "status", "cmdline"]):
            ours = (process.info["environ"] or {}).get("FAKE_STATE") == self.env["FAKE_STATE"]
            if ours and process.info["status"] != "zombie":
                found.append(process)
        return found

    def assert_nothing_is_left(self, seconds=30):
        deadline = time.monotonic() + seconds
        while left := self.survivors():
            assert time.monotonic() < deadline, [" ".join(process.info["cmdline"] or []).strip() for process in left]
            time.sleep(0.05)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
