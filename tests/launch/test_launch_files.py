import json
import random
import shlex

import pytest

from autotune.errors import InputError
from autotune.launch.flags import parse_flags
from autotune.launch.launch import Container, Launch
from autotune.launch.read import read_launch
from autotune.launch.rewrite import rewrite_source
from autotune.launch.secrets import withhold_secrets
from autotune.launch.write import as_compose, as_docker, as_shell, as_yaml
from tests.rig import DATA

CASES = DATA / "launch"
EXPECTED = json.loads((CASES / "expected.json").read_text().replace("<parent of this folder>", str(DATA)))
READABLE = [name for name in EXPECTED if not name.endswith(".ps1")]


@pytest.fixture
def read(tmp_path):
    def read(text, name="launch.sh", service=None):
        (tmp_path / name).write_text(text)
        return read_launch(tmp_path / name, service)[0]

    return read


def summary(launch):
    return {"model": launch.model, "args": launch.args, "env": launch.env, "image": launch.image}


@pytest.mark.parametrize("name", READABLE)
def test_cases_read_as_labelled(name, monkeypatch):
    monkeypatch.delenv("CPATH", raising=False)
    monkeypatch.delenv("PKG_CONFIG_PATH", raising=False)
    launch, expected = read_launch(CASES / name)[0], EXPECTED[name]
    assert summary(launch) == {key: expected[key] for key in summary(launch)}
    assert list(launch.command) == expected.get("command", list(launch.command))


def test_powershell_is_refused_by_line():
    with pytest.raises(InputError, match="line 2: this is PowerShell"):
        read_launch(CASES / "docker_powershell_crlf.ps1")


def test_the_activated_vllm_and_entry_steps_are_kept():
    script = read_launch(CASES / "bash_exports_api_server.sh")[0]
    assert (script.command[0], script.directory) == ("/srv/llm/.venv/bin/python", "/srv/llm")
    container = read_launch(CASES / "compose_entrypoint_override.yml")[0].container
    assert (container.prelude, container.mounts) == ("python3 /fixes/apply.py", (f"{CASES}/fixes:/fixes:ro",))


@pytest.mark.parametrize(
    ("script", "args", "env"),
    [
        ("vllm serve m > log --max-num-seqs 4 2>&1", {"max-num-seqs": 4}, {}),
        ("vllm serve --enforce-eager m", {"enforce-eager": True}, {}),
        ("$ vllm serve --port 1 m", {"port": 1}, {}),
        ("sudo -E env A=1 nohup vllm serve m &", {}, {"A": "1"}),
        ('go() { local n=$1; vllm serve m --max-num-seqs "$n"; }\ngo 7', {"max-num-seqs": 7}, {}),
        ('case "${MODE:-b}" in a) N=1;; b|c) N=2;; *) N=3;; esac\nvllm serve m --seed $N', {"seed": 2}, {}),
        ('if [ -z "$X" ]; then N=1; else N=2; fi\nvllm serve m --seed $N', {"seed": 1}, {}),
        ('[ -n "$HF_TOKEN" ] || exit 1\nvllm serve m ${EAGER:+--enforce-eager} "$@"', {}, {}),
        ('X="--seed 1"\nX="$X --port 2"\nvllm serve m $X', {"seed": 1, "port": 2}, {}),
        ("vllm serve m ${X:---seed 3} \\\n `# why` \\\n --port 2", {"seed": 3, "port": 2}, {}),
        ('P=a/b\nvllm serve m --served-model-name "${P##*/} v1.10"', {"served-model-name": "b v1.10"}, {}),
        ("tmux new -d -s llm 'A=1 vllm serve m --seed 2'", {"seed": 2}, {"A": "1"}),
        ("while true; do vllm serve m; sleep 1; done", {}, {}),
        ("cat <<E\nvllm serve other\nE\n(export A=1)\nvllm serve m | tee log", {}, {}),
        ("export HF_TOKEN=$(cat t)\nvllm serve m --api-key $KEY", {}, {}),
        ("docker run -itd -eA=1 -v ~/h:/h vllm/vllm-openai m --seed=1", {"seed": 1}, {"A": "1"}),
        ("docker run --entrypoint bash mine -c 'pip install x && vllm serve m --seed 1'", {"seed": 1}, {}),
        ("docker run nvcr.io/nvidia/vllm:26 vllm serve m", {}, {}),
        ("uv run --with vllm vllm serve m", {}, {}),
    ],
)
def test_shell_forms(read, script, args, env):
    launch = read(script)
    assert (launch.model, launch.args, launch.env) == ("m", args, env)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.sh", "\nN=$(nproc)\nvllm serve m --seed $N", r"line 2: \$\(nproc\) runs a command"),
        ("a.sh", "vllm serve $MODEL", r"line 1: \$MODEL is not set"),
        ("a.sh", "N=1\nif [ -f x ]; then N=2; fi\nvllm serve m --seed $N", "line 2: N depends on a condition"),
        ("a.sh", "for p in 1 2; do vllm serve m --port $p; done", "a loop sets"),
        ("a.sh", "vllm serve m \\\n # --a \\\n --seed 1", "cut short"),
        ("a.sh", "vllm serve m \\ \n --seed 1", "line"),
        ("a.sh", "source ./missing.sh\nvllm serve m", "line 1: .* is sourced"),
        ("a.sh", "vllm serve a &\nvllm serve b", "starts 2 servers.*--service 2"),
        ("a.sh", "vllm serve m\xa0--seed 1", "no-break space"),
        ("a.sh", "ssh box vllm serve m", "through `ssh`"),
        ("a.yml", "services:\nvllm:\nimage: vllm/vllm-openai\ncommand: m", "indentation"),
        ("a.yml", 'services:\n  v:\n    volumes:\n      - "C:\\new:/m"', "line 4: a Windows path"),
        ("a.yml", "services:\n  v:\n    image: vllm/vllm-openai\n    command: ${M}", r"line 4: \$M is not set"),
    ],
)
def test_what_cannot_be_known_is_refused(read, name, text, message):
    with pytest.raises(InputError, match=message):
        read(text, name)


def test_a_file_is_never_run(read, tmp_path):
    assert read(f"touch {tmp_path}/ran\nX=$(touch {tmp_path}/ran)\nvllm serve m").model == "m"
    assert not (tmp_path / "ran").exists()


def test_one_of_several_servers_can_be_chosen(read):
    text = "services:\n" + "".join(f"  {n}:\n    image: vllm/vllm-openai\n    command: {n}-model\n" for n in "ab")
    assert read(text, "compose.yml", service="b").model == "b-model"


def test_a_config_file_is_read_under_the_command_line(read, tmp_path):
    (tmp_path / "c.yaml").write_text("model: m\nseed: 1\nport: 2\n")
    assert read("vllm serve --config c.yaml --port 3").args == {"seed": 1, "port": 3}


NASTY = ["plain", "two words", "it's", 'a "b"', "$HOME `id` $(id)", "on", "1:30", "é#;&|*", "a\\b", "x\ny", "~/a", "%h"]


def random_launch(seed):
    draw = random.Random(seed)
    options = {
        "max-num-seqs": draw.randrange(1, 999),
        "gpu-memory-utilization": draw.randrange(1, 99) / 100,
        "enable-prefix-caching": draw.random() < 0.5,
        "max-model-len": draw.choice([-1, "auto", "32K", 4096]),
        "served-model-name": draw.choice([*NASTY, "1.10", ["a", draw.choice(NASTY)]]),
        "cudagraph-capture-sizes": [1, 2, draw.randrange(3, 99)],
        "compilation-config": {"mode": 0, "on": False, "text": draw.choice(NASTY)},
    }
    args = dict(draw.sample(sorted(options.items()), draw.randrange(len(options) + 1)))
    return Launch(model="org/" + draw.choice(NASTY), args=args, env={"VLLM_X": draw.choice(NASTY)})


@pytest.mark.parametrize("seed", range(60))
def test_export_then_import_returns_the_launch(read, seed):
    launch, header = random_launch(seed), ["line\nbreak; touch x"]
    assert read(as_shell(launch, header)) == launch
    assert read(as_yaml(launch, header), "best.yaml") == launch.but(env={})
    container = Container(
        image="vllm/vllm-openai:v1",
        mounts=("/a b:/c:ro",),
        options=(("--ipc", "host"), ("--ulimit", "memlock=-1")),
        prelude="python3 fix.py $X" if seed % 2 else "",
        name="llm",
        ports=("8000:8000",),
        restart="always",
        gpus=["all", "0,1", "count=2"][seed % 3],
    )
    inside = launch.but(container=container, withheld=("HF_TOKEN",))
    assert read(as_compose(inside, header), "compose.yaml") == inside
    assert read(as_docker(inside, header)) == inside.but(container=container.but(runtime="docker"))


def test_secrets_are_in_no_export():
    launch, secrets = withhold_secrets(Launch(model="m", args={"api-key": "sesame"}, env={"HF_TOKEN": "hidden"}))
    assert secrets == {"VLLM_API_KEY": "sesame", "HF_TOKEN": "hidden"}
    for write in (as_yaml, as_shell, as_docker, as_compose):
        assert "sesame" not in write(launch) and "hidden" not in write(launch)


@pytest.mark.parametrize(
    "name", [name for name in READABLE if "/" not in name and not name.startswith(("helm", "recipe_w"))]
)
def test_the_source_changes_in_the_tuned_values_alone(name):
    path, before = CASES / name, read_launch(CASES / name)[0]
    changes = {"max-num-seqs": 48, "max-model-len": 9984, "kv-cache-dtype": "fp8_e5m2", "enforce-eager": None}
    changes["compilation-config"] = before.args.get("compilation-config", {}) | {"cudagraph_mode": "FULL"}
    env = {} if name == "vllm_config_nested.yaml" else {"VLLM_TEST_FORCE_FP8_MARLIN": "1"}
    text = rewrite_source(path.read_bytes().decode(), lambda text: read_launch(path, text=text)[0], changes, env)
    after = read_launch(path, text=text.replace("\r\n", "\n"))[0]
    assert after.args == {flag: value for flag, value in (before.args | changes).items() if value is not None}
    assert after.env == before.env | env
    original = path.read_bytes().decode()
    assert ("\r\n" in text) == ("\r\n" in original)
    assert all(line in text for line in original.splitlines() if line.lstrip().startswith("#"))
    assert len(set(original.splitlines()) - set(text.splitlines())) <= 5


@pytest.mark.parametrize("name", READABLE)
def test_damaged_files_are_read_or_refused(name):
    draw, text = random.Random(name), (CASES / name).read_text()
    outcomes = set()
    for _ in range(60):
        start = draw.randrange(len(text))
        damaged = (
            text[:start] + draw.choice([*"\"'$(){}[]\\\n:-#`=|&", "", "${", "$(("]) + text[start + draw.randrange(12) :]
        )
        try:
            outcomes.add(bool(read_launch(CASES / name, text=damaged)[0].model))
        except InputError:
            outcomes.add("refused")
    assert outcomes <= {True, "refused"}


def test_dotted_keys_replace_whole_json_as_in_vllm():
    words = shlex.split("""m -cc.mode=0 --compilation-config '{"a": 1}' -O3 --max_num_seqs=2""")
    assert parse_flags(words)[1] == {"compilation-config": {"mode": 0}, "optimization-level": 3, "max-num-seqs": 2}


def test_a_file_is_sourced_for_sure_only_if_its_condition_is_that_it_exists(tmp_path):
    (tmp_path / "card.env").write_text("SEQS=64\n")
    script = tmp_path / "serve.sh"
    script.write_text("SEQS=8\n[ -f card.env ] && source card.env\nvllm serve m --max-num-seqs $SEQS\n")
    assert read_launch(script)[0].args == {"max-num-seqs": 64}
    script.write_text(script.read_text().replace("[ -f card.env ]", "nvidia-smi | grep -q H100"))
    with pytest.raises(InputError, match="line 2: SEQS depends on a condition"):
        read_launch(script)


def test_secrets_in_a_containers_first_steps_are_not_kept(tmp_path):
    def withheld(steps):
        (tmp_path / "run.sh").write_text(f"docker run --entrypoint bash vllm/vllm-openai -c '{steps} && vllm serve m'")
        return withhold_secrets(read_launch(tmp_path / "run.sh")[0])

    launch, secrets = withheld("export HF_TOKEN=token-of-mine && pip install x")
    assert secrets == {"HF_TOKEN": "token-of-mine"} and "of-mine" not in launch.model_dump_json()
    assert launch.container.prelude.strip() == 'export HF_TOKEN="$HF_TOKEN" && pip install x'
    with pytest.raises(InputError, match="spell out a key or token"):
        withheld("hf auth login --token hf_" + "a" * 34)
