"""Real vLLM on the CPU. `scripts/test` installs it."""

import contextlib
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import psutil
import pytest
from huggingface_hub import snapshot_download

from autotune.engine.endpoint import Endpoint, EndpointError, RefusedError
from autotune.engine.environment import QUIET_AND_LOCAL
from autotune.launch.flags import parse_flags
from autotune.launch.launch import Launch
from autotune.launch.read import read_launch
from autotune.launch.write import as_compose, as_docker, as_shell, as_yaml
from autotune.measure.exam import Exam, take_exam
from benchmarks.quality import SHORT_WINDOW, refusal
from benchmarks.servers import CPU_FLAGS, SMALL_MODEL, serving
from tests.processes import has_ended, kill_group
from tests.ray_nodes import LOCAL_ONLY, cluster
from tests.rig import ROOT, wait_for

INSTALL = (ROOT / ".vllm/cpu").resolve()
VLLM = str(INSTALL / "bin/vllm")
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
LOAD = ["--prompt-tokens", "16", "--output-tokens", "12", "--concurrency", "8", "--requests", "8"]
FLAGS = [*shlex.split(CPU_FLAGS), "--max-model-len", "256", "--max-num-seqs", "1"]

pytestmark = [pytest.mark.real, pytest.mark.skipif(not Path(VLLM).exists(), reason="run scripts/install cpu first")]
needs_podman = pytest.mark.skipif(not (shutil.which("podman") and shutil.which("runc")), reason="needs podman and runc")


@pytest.fixture(scope="module")
def model():
    return snapshot_download(SMALL_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])


@pytest.fixture
def real(rig):
    """The rig without its fakes."""
    rig.env |= {"PYTHONPATH": str(ROOT), "PATH": os.environ["PATH"]}
    return rig


@contextlib.contextmanager
def debugging_routes(rig):
    """By port, what each server of the rig answers to a route that only VLLM_SERVER_DEV_MODE opens."""
    answers, ended = {}, threading.Event()

    def watch():
        while not ended.wait(1):
            for process in (process for process in rig.survivors() if "vllm" in str(process.info["cmdline"]).lower()):
                with contextlib.suppress(psutil.Error, EndpointError):
                    for link in (link for link in process.net_connections() if link.status == "LISTEN"):
                        Endpoint(url := f"http://127.0.0.1:{link.laddr.port}").get("/health", timeout=1)
                        try:
                            answers[link.laddr] = Endpoint(url).get("/server_info")
                        except RefusedError as error:
                            answers[link.laddr] = str(error)

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield answers
    finally:
        ended.set()
        watcher.join()


def test_a_study_through_ray_and_then_its_best_yaml(real, model):
    real.env |= LOCAL_ONLY | {"VLLM_SERVER_DEV_MODE": "1"}
    (real.folder / "chat.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    flags = [*FLAGS, "--no-enable-prefix-caching", "--chat-template", "./chat.jinja"]
    with cluster([real.env], gpus_each=0) as (address, _), debugging_routes(real) as routes:
        options = ["--vllm", VLLM, "--ray-address", address, "--tune", "max-num-seqs=2,8", "--budget", "1h", *LOAD]
        real.call("run", model, "--out", "study", *options, "--", *flags)
    del real.env["VLLM_SERVER_DEV_MODE"]
    assert len(routes) > 2 and all(at.ip == "127.0.0.1" and "answered 404" in said for at, said in routes.items())
    study = real.show()
    assert study["best"]["settings"]["max-num-seqs"] == 8 and study["best"]["confirmed"]
    assert study["boot_details"][0]["screened"] and "It survived a full batch" in real.in_full()
    assert study["quality"]["kl"] < 0.001

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [VLLM, "serve", "--config", "best.yaml", "--host", "127.0.0.1", "--port", str(port)]
    server = subprocess.Popen(
        command, cwd=real.folder / "study", env=real.env | QUIET_AND_LOCAL, start_new_session=True
    )
    endpoint = Endpoint(f"http://127.0.0.1:{port}")

    def answers():
        with contextlib.suppress(EndpointError):
            return endpoint.post("/v1/completions", {"prompt": "The capital of France is", "temperature": 0})
        assert not has_ended(server)

    try:
        wait_for(answers, seconds=600)
        assert "Paris" in answers()["choices"][0]["text"]
        assert 'enable_prefix_caching="False"' in endpoint.get("/metrics")
        real.call("import", "--running", server.pid, "-o", "running.sh")
    finally:
        kill_group(server)
    running, best = (read_launch(real.folder / name)[0] for name in ("running.sh", "study/best.yaml"))
    assert running.args == best.args | {"host": "127.0.0.1", "port": port} and running.command == (VLLM,)


PARSE = """
import json, sys
from vllm.entrypoints.cli.serve import cmd_init
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = FlexibleArgumentParser()
cmd_init()[0].subparser_init(parser.add_subparsers(dest="subparser"))
for words in json.loads(sys.argv[1]):
    sys.argv = ["vllm", *words]
    a = parser.parse_args(words)
    print("READ", json.dumps([a.model_tag or a.model, a.enable_prefix_caching, a.async_scheduling, a.max_model_len,
          a.served_model_name, a.cudagraph_capture_sizes, a.default_chat_template_kwargs]))
"""


def test_vllms_own_parser_reads_each_export_as_intended(tmp_path):
    args = {
        "enable-prefix-caching": False,
        "async-scheduling": False,
        "max-model-len": "32K",
        "served-model-name": ["on", "it's $HOME"],
        "cudagraph-capture-sizes": [1, 2],
        "default-chat-template-kwargs": {"thinking": False, "no": "1:30"},
    }
    launch = Launch(model="org/a model", args=args)
    (tmp_path / "best.yaml").write_text(as_yaml(launch))
    commands = [["serve", "--config", str(tmp_path / "best.yaml")]]
    # Stand-ins for vllm and docker print the words that real bash gives them.
    for program, script in (("vllm", as_shell(launch)), ("docker", as_docker(launch))):
        (tmp_path / program).write_text("#!/bin/sh\nprintf '%s\\n' \"$@\"\n")
        (tmp_path / program).chmod(0o755)
        words = subprocess.check_output(
            ["bash", "-c", script], env={"PATH": f"{tmp_path}:{os.defpath}"}, text=True
        ).splitlines()
        commands.append(["serve", *words[words.index(launch.model) :]])
    (tmp_path / "compose.yaml").write_text(as_compose(launch))
    assert read_launch(tmp_path / "compose.yaml")[0].args == args

    output = subprocess.check_output([INSTALL / "bin/python", "-c", PARSE, json.dumps(commands)], text=True)
    readings = [json.loads(line[5:]) for line in output.splitlines() if line.startswith("READ")]
    assert readings == [[launch.model, False, False, 32768, *list(args.values())[3:]]] * 3


def test_the_measure_of_quality_tells_drift_from_damage_at_depth(model):
    def answers(flags):
        with serving(VLLM, model, f"{CPU_FLAGS} {flags}") as endpoint:
            return take_exam(endpoint, Exam(context=1024, depth=1024, is_reference=True, seconds=10))

    reference, windowed = answers(""), answers(SHORT_WINDOW)
    assert refusal(reference, answers("--dtype bfloat16 --max-num-seqs 3 --max-num-batched-tokens 200")) == ""
    assert "depth" in refusal(reference, windowed) and refusal(windowed, reference) == ""


@pytest.fixture
def podman(real):
    """Runs podman with storage of its own, and an image that is empty but for links into a mounted /usr."""
    folder = real.folder
    (folder / "containers.conf").write_text(
        '[containers]\nnetns = "host"\ndefault_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]\n'
        '[engine]\nruntime = "runc"\n'
    )
    (folder / "storage.conf").write_text(
        f'[storage]\ndriver = "vfs"\ngraphroot = "{folder}/graph"\nrunroot = "/tmp/at-{os.getpid()}"\n'
    )
    real.env |= {"CONTAINERS_CONF": f"{folder}/containers.conf", "CONTAINERS_STORAGE_CONF": f"{folder}/storage.conf"}

    def podman(*words):
        return subprocess.check_output(["podman", *map(str, words)], env=real.env, text=True)

    with tarfile.open(folder / "root.tar", "w") as archive:
        for name in ("bin", "lib", "lib64", "sbin"):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, f"usr/{name}"
            archive.addfile(link)
        for name in ("/tmp", "/etc/passwd", "/etc/ld.so.cache", CERTIFICATES):
            archive.add(os.path.realpath(name), name, recursive=False)
    path = f"ENV PATH={INSTALL}/bin:{sys.base_prefix}/bin:/usr/bin"
    podman(
        "import",
        "--quiet",
        "--change",
        path,
        "--change",
        f"ENV PIP_CERT={CERTIFICATES}",
        folder / "root.tar",
        "localhost/vllm-test",
    )
    yield podman
    podman("rm", "--all", "--force", "--time", "0")


def host_mounts(*folders):
    return [f"{folder}:{folder}:ro" for folder in dict.fromkeys(["/usr", sys.base_prefix, *folders])]


@needs_podman
def test_a_study_from_a_compose_file_leaves_no_container_even_when_killed(real, podman, model):
    service = {
        "image": "localhost/vllm-test",
        "container_name": "my-own",
        "restart": "always",
        "network_mode": "host",
        "volumes": host_mounts(INSTALL, Path(model).parents[1]),
        "entrypoint": ["bash", "-c", 'echo the first step ran\nexec vllm serve "$$@"', "--"],
        # Two layers of random weights are enough here, and take a fraction of the time.
        "command": [model, *FLAGS, "--load-format", "dummy", "--hf-overrides", '{"num_hidden_layers": 2}'],
    }
    (real.folder / "compose.yaml").write_text(json.dumps({"services": {"llm": service}}, indent=2))
    podman("run", "--detach", "--name", "my-own", "--volume", "/usr:/usr:ro", "localhost/vllm-test", "sleep", "3600")
    if docker := shutil.which("docker"):
        real.env["PATH"] = ":".join(part for part in real.env["PATH"].split(":") if part != str(Path(docker).parent))
    words = [
        "run",
        "--from",
        "compose.yaml",
        "--out",
        "study",
        "--gpu",
        "none",
        "--tune",
        "max-num-seqs=2,8",
        "--budget",
        "1h",
        "--trials",
        "1",
        *LOAD,
    ]

    def containers():
        return podman("ps", "--all", "--format", "{{.Names}}").split()

    driver = real.start(*words)
    log = real.folder / "study/logs/boot-0.log"
    wait_for(lambda: (log.exists() and "the first step ran" in log.read_text()) or driver.poll() is not None, 600)
    assert any(name.startswith("autotune-") for name in containers())
    driver.kill()
    assert "Error" not in driver.communicate()[1]
    wait_for(lambda: containers() == ["my-own"], seconds=30)

    real.call(*words)
    study = real.show()
    assert study["best"]["confirmed"] and study["image_id"]
    assert study["boot_details"][1]["screened"] and containers() == ["my-own"]
    assert "the first step ran" in (real.folder / "study/logs/boot-1.log").read_text()
    assert json.loads(real.call("export", "study", "--format", "source").stdout)["services"]["llm"] == service


@needs_podman
def test_a_running_container_is_read_and_left_alone(real, podman, model):
    mounts = host_mounts(INSTALL, Path(model).parents[1])
    options = [*(f"--volume={mount}" for mount in mounts), "--env=VLLM_NO_USAGE_STATS=1", "--env=HF_TOKEN=sesame-open"]
    local = ["--host", "127.0.0.1"]
    podman("run", "--detach", "--name", "llm", *options, "localhost/vllm-test", "vllm", "serve", model, *FLAGS, *local)
    real.call("import", "--running", "llm", "-o", "running.sh")
    launch = read_launch(real.folder / "running.sh")[0]
    assert (launch.model, launch.args) == parse_flags([model, *FLAGS, *local]) and launch.env == {
        "VLLM_NO_USAGE_STATS": "1"
    }
    assert set(launch.container.mounts) == set(mounts) and launch.withheld == ("HF_TOKEN",)
    script = (real.folder / "running.sh").read_text()
    assert "--entrypoint vllm" in script and "--shm-size" not in script
    assert podman("ps", "--format", "{{.Names}}").split() == ["llm"]


@needs_podman
def test_the_dockerfile_builds_on_a_local_base(podman):
    mounts = [word for mount in host_mounts() for word in ("--volume", mount)]
    podman(
        "build",
        "--quiet",
        "--layers=false",
        "--network=host",
        *mounts,
        "--build-arg=BASE=localhost/vllm-test",
        "--tag=autotune",
        ROOT,
    )
    assert "Tune a launch" in podman("run", "--rm", *mounts, "localhost/autotune")
