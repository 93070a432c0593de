"""The commands and the API example in the docs, run against the fake vLLM and docker. Only soaks are cut short."""

import json
import re
import socket
import subprocess
import sys

import pytest

from autotune.engine.causes import Cause
from tests.ray_nodes import LOCAL_ONLY, cluster
from tests.rig import CONFIG, FAKES, ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODEL = "Qwen/Qwen3-8B-FP8"
QUICK_STEP, STEP_BEFORE_UPGRADE = "0.0005", "0.02"
USERS_FILES = {
    # It keeps every study short, and leaves the commands as they are.
    "autotune.yaml": "trials: 1\nrequests: 4\noutput-tokens: 32",
    "serve.sh": f"vllm serve {MODEL} --max-model-len 8192 --max-num-seqs 8",
    "compose.yaml": json.dumps({"services": {"llm": {"image": "vllm/vllm-openai", "command": [MODEL]}}}),
    "requests.jsonl": '{"prompt": "Once upon a time", "max_tokens": 20}',
    "vllm.log": (ROOT / "tests/data/captured/v026_weights_oom.log").read_text(),
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    """Building and running the tuner's own image is left to the tests with podman."""
    lines = (line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines())
    # The command after `||` is run too, although the one before it succeeds.
    return [part for line in lines for part in line.split(" || ") if re.search(r"(^|\| )autotune ", part)]


@pytest.fixture
def user(rig):
    """The rig, with the models, files and programs that the docs take for granted."""
    measured = ("dense-8b-fp8", "moe-30b-nvfp4", "dense-7b-w4a16", "hybrid-mtp")
    sizes = {"max_position_embeddings": 32768, "fake_weights_gib": 2}
    for model in (MODEL, "Qwen/Qwen3-8B-AWQ", "HuggingFaceTB/SmolLM2-135M-Instruct", *measured):
        (rig.folder / model).mkdir(parents=True)
        # Checkpoints that are equally fast would take a sweep many boots to rank.
        speed = {"fake_slowness": 6 if "AWQ" in model else 1}
        (rig.folder / model / "config.json").write_text(json.dumps(CONFIG | sizes | speed))
    for name, text in USERS_FILES.items():
        (rig.folder / name).write_text(text)
    for name, target in (("autotune", "-m autotune"), ("docker", FAKES / "fake_docker.py")):
        (rig.folder / "bin" / name).write_text(f'#!/bin/sh\nexec {sys.executable} {target} "$@"\n')
        (rig.folder / "bin" / name).chmod(0o755)
    rig.env |= {"FAKE_GPU_GIB": "80", "FAKE_STEP": QUICK_STEP}
    return rig


def run_line(rig, line):
    done = subprocess.run(["bash", "-o", "pipefail", "-c", line], cwd=rig.folder, env=rig.env, capture_output=True)
    assert done.returncode == 0 and b"Traceback" not in done.stderr, (line, done.stdout, done.stderr)


def needs_a_service(line):
    return "127.0.0.1:" in line


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
@pytest.mark.slow
def test_the_commands_of_a_page_run(user, page):
    compared = re.findall(r"^autotune compare (\S+)$", "\n".join(commands(page)), re.MULTILINE)
    for line in commands(page):
        # The exit code of `compare` follows the speed, so the upgrade gains more than a busy host can take away.
        before_upgrade = any(f"--out {study}" in line for study in compared)
        user.env["FAKE_STEP"] = STEP_BEFORE_UPGRADE if before_upgrade else QUICK_STEP
        if "studies/NAME" in line:
            latest = max(user.folder.glob("studies/*/study.db"), key=lambda path: path.stat().st_mtime)
            line = line.replace("studies/NAME", str(latest.parent))
        if not needs_a_service(line):
            run_line(user, re.sub(r"--soak \S+", "--soak 2s", line))


@pytest.mark.slow
def test_the_commands_that_need_a_service_run(user):
    """Each service takes a free port, which stands in for the usual one."""
    bench, join = (line for page in PAGES for line in commands(page) if needs_a_service(line))
    with cluster([user.env | LOCAL_ONLY], gpus_each=1) as (address, _):
        user.env |= LOCAL_ONLY
        run_line(user, join.replace("127.0.0.1:6379", address))

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with user.serving(MODEL, "--host", "127.0.0.1", "--port", port, "--max-num-seqs", 8):
        run_line(user, bench.replace(":8000", f":{port}"))


@pytest.mark.slow
def test_a_docker_trial_is_given_its_gpu_and_published_on_loopback(user):
    user.call("run", "--from", "compose.yaml", "--out", "study")
    *_, options = map(json.loads, (user.folder / "state/containers.jsonl").read_text().splitlines())
    assert re.fullmatch(r"127\.0\.0\.1:(\d+):\1", dict(options)["--publish"]) and user.boots()[-1]["gpus"] == ["0"]
    assert user.show()["boot_details"][0]["screened"]


@pytest.mark.slow
@pytest.mark.parametrize("example", blocks(ROOT / "docs/api.md", "python"), ids=["study", "sweep"])
def test_an_example_of_the_api_runs(user, example):
    output = subprocess.check_output([sys.executable, "-c", example], cwd=user.folder, env=user.env, text=True)
    assert "vllm serve" in output and "tok/s" in output


def test_the_docs_name_every_cause():
    assert [cause for cause in Cause if f"`{cause}`" not in (ROOT / "docs/failures.md").read_text()] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_links_of_a_page_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else ()
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], anchor
