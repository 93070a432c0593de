"""An export starts, from any folder and any shell, the launch that was proved. No trial is more open than that."""

import json
import re
import shlex
import subprocess
import sys

import pytest
import yaml

from autotune.engine.environment import QUIET_AND_LOCAL
from autotune.launch.launch import Container, Launch
from autotune.launch.read import read_launch
from autotune.launch.replicas import as_replica
from autotune.launch.write import as_docker
from tests.rig import CONFIG, FAKES, SMALL_LOAD

pytestmark = pytest.mark.slow


def with_docker(rig):
    (docker := rig.folder / "bin/docker").write_text(f'#!/bin/sh\nexec {sys.executable} {FAKES}/fake_docker.py "$@"\n')
    docker.chmod(0o755)


def containers(rig):
    return list(map(json.loads, (rig.folder / "state/containers.jsonl").read_text().splitlines()))


def received(boot):
    args = {name: value for name, value in boot["args"].items() if name not in ("host", "port")}
    return args, {name: value for name, value in boot["env"].items() if name not in QUIET_AND_LOCAL}, boot["gpus"]


def test_each_format_gives_vllm_what_was_proved_from_another_folder_in_an_empty_environment(rig, tmp_path_factory):
    with_docker(rig)
    (rig.folder / "chat.jinja").write_text("{{ messages }}")
    (rig.folder / "hub").mkdir()
    rig.env |= {"FAKE_GPUS": "2", "VLLM_USE_DEEP_GEMM": "0", "HF_HOME": "hub", "FAKE_STEP": "0.008"}
    tuned = ["--tune", "linear-backend=marlin", "--tune", "enforce-eager=false"]
    done = rig.run("--gpu", "1", *tuned, "--", "--chat-template", "./chat.jinja", "--enforce-eager")
    best = rig.show()["best"]
    plain = (boot for boot in rig.boots() if not boot["args"].keys() & {"enforce-eager", "worker-extension-cls"})
    proved = received(next(boot for boot in plain if "linear-backend" in boot["args"]))
    assert proved[0].pop("jit-monitor-verbose")  # It only logs, and no export may have it.
    assert proved[1]["VLLM_USE_DEEP_GEMM"] == "0" and proved[2] == ["1"]
    assert best["variables"] == {"VLLM_TEST_FORCE_FP8_MARLIN": "1"} and "env.VLLM_TEST_FORCE_FP8_MARLIN" in done.stdout
    assert "bash study/best.sh" in done.stdout and re.search("GPU 1.*VLLM_USE_DEEP_GEMM=0", rig.in_full())

    elsewhere = tmp_path_factory.mktemp("elsewhere")
    of_fakes = {"FAKE_STATE": rig.env["FAKE_STATE"], "FAKE_ONLY_RECORD": "1", "FAKE_GPUS": "2", "PATH": "/usr/bin:/bin"}
    of_image = {"PATH": rig.env["PATH"], "PYTHONPATH": rig.env["PYTHONPATH"]}

    def started(command, **env):
        subprocess.run(command, cwd=elsewhere, env=of_fakes | env, check=True)
        for process in rig.survivors():
            process.kill()
        return received(rig.boots()[-1])

    def exported(form):
        rig.call("export", "study", "--format", form, "-o", path := elsewhere / f"launch-{form}")
        return path

    assert started([exported("shell")]) == proved
    named = next(line for line in exported("yaml").read_text().splitlines() if "cannot hold" in line).partition(": ")[2]
    assert started(["env", *shlex.split(named), rig.folder / "bin/vllm", "serve", "--config", "launch-yaml"]) == proved
    # No compose runs here, so that format goes through the same reading as a user's own file.
    (elsewhere / "of-compose").write_text(as_docker(read_launch(exported("compose"))[0]))
    for script in (exported("docker"), elsewhere / "of-compose"):
        assert started(["bash", script], **of_image) == proved
        mounts = {value for option, value in containers(rig)[-1] if option == "--volume"}
        paths = [rig.folder / name for name in ("model", "chat.jinja")]
        assert mounts == {*(f"{path}:{path}:ro" for path in paths), f"{rig.folder}/hub:{rig.folder}/hub"}


def test_a_study_keeps_the_shells_settings_that_it_began_with(rig):
    rig.env["VLLM_USE_DEEP_GEMM"] = "0"
    rig.run("--trials", "1", "--tune", "env.V=a,b")
    del rig.env["VLLM_USE_DEEP_GEMM"]
    rig.env["NCCL_P2P_DISABLE"] = "1"
    assert "This shell differs in" in rig.call("resume", "study", "--trials", "2").stdout
    assert all(
        boot["env"]["VLLM_USE_DEEP_GEMM"] == "0" and "NCCL_P2P_DISABLE" not in boot["env"] for boot in rig.boots()
    )


def test_a_study_on_the_cpu_is_exported_with_the_cpu_image(rig):
    rig.run("--gpu", "none", "--trials", "1")
    service = yaml.safe_load(rig.call("export", "study", "--format", "compose").stdout)["services"]["vllm"]
    assert service["image"] == "vllm/vllm-openai-cpu:v0.26.0" and "deploy" not in service


def test_a_drafters_folder_is_mounted(rig):
    with_docker(rig)
    (draft := rig.folder / "draft").mkdir()
    (draft / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": 1}))
    (draft / "model.safetensors").write_bytes(bytes(1000))
    rig.env["FAKE_GPU_GIB"] = "80"
    rig.run("--image", "vllm/vllm-openai", "--draft", "draft", "--tune", "speculative-config=null", "--trials", "2")
    assert any(["--volume", f"{draft}:{draft}:ro"] in options for options in containers(rig))
    assert f"{draft}:{draft}:ro" in rig.call("export", "study", "--trial", "1", "--format", "docker").stdout


def test_a_trial_has_a_key_and_a_network_of_its_own_and_no_debugging_routes(rig):
    with_docker(rig)
    run = f"docker run --network proxy -e VLLM_SERVER_DEV_MODE=1 vllm/vllm-openai {rig.folder}/model"
    (rig.folder / "serve.sh").write_text(run)
    output = rig.call("run", "--from", "serve.sh", "--out", "study", "--trials", "2", *SMALL_LOAD).stdout
    assert "do not join the network proxy" in output
    trials = [options for options in containers(rig) if "--name" in dict(options)]
    assert trials and all(
        [v for option, v in trial if option == "--network"] == ["autotune-trials"] for trial in trials
    )
    assert all(dict(trial)["--publish"].startswith("127.0.0.1:") for trial in trials)
    assert all(boot["env"]["VLLM_API_KEY"] and "VLLM_SERVER_DEV_MODE" not in boot["env"] for boot in rig.boots())
    assert "--network proxy" in (rig.folder / "study/best.sh").read_text()


def test_a_trial_on_the_host_has_the_launchs_key_and_is_profiled_without_the_debugging_routes(rig):
    rig.env["VLLM_SERVER_DEV_MODE"] = "1"
    rig.run("--trials", "1", "--", "--api-key", "key-of-mine")
    assert all(
        b["env"]["VLLM_API_KEY"] == "key-of-mine" and "VLLM_SERVER_DEV_MODE" not in b["env"] for b in rig.boots()
    )
    assert rig.show()["time_shares"]


def test_replicas_on_the_hosts_network_get_ports_that_count_up():
    inside = Container(image="i", options=(("--network", "host"),), ports=("18600:18600",))
    launch = Launch(model="m", args={"port": 18600}, container=inside)
    assert [as_replica(launch, index).args["port"] for index in range(2)] == [18600, 18601]
