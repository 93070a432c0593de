"""Wrappers, scripts that run scripts, templates, `--var`, and servers that are up."""

import json
import socket
import time

import pytest

from autotune.errors import InputError
from autotune.launch.read import read_launch

IMAGE = "image: vllm/vllm-openai"


@pytest.fixture
def read(tmp_path):
    def read(files, service=None, **variables):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        return read_launch(tmp_path / next(iter(files)), service, variables=variables)

    return read


@pytest.mark.parametrize(
    ("files", "variables"),
    [
        ({"a.sh": 'vllm serve "$1" --seed ${SEED:-1}'}, {"1": "m", "SEED": "7"}),
        ({"a.sh": 'M=$1; shift; vllm serve $M "$@"'}, {"1": "m", "2": "--seed", "3": "7"}),
        ({"a.yml": f"services:\n  a:\n    {IMAGE}\n    command: $M --seed 7", ".env": "M=other"}, {"M": "m"}),
        ({"a@.service": "[Service]\nExecStart=vllm serve %i --seed ${S}"}, {"i": "m", "S": "7"}),
        ({"a.yml": "model: m\ndefaults: {seed: 1}\ncommand: vllm serve {model} --seed {seed}"}, {"seed": "7"}),
        ({"a.yml": "macros: {go: vllm serve}\nmodels:\n  m: {cmd: '${go} ${MODEL_ID} --seed 7'}"}, {}),
        ({"a.yml": "image: {repository: vllm/vllm-openai, command: [vllm, serve, m, --seed, 7]}"}, {}),
        ({"a.sh": 'cd bin && ./go.sh 7', "bin/go.sh": 'vllm serve "$(basename /x/m)" --seed $1'}, {}),
        ({"a.sh": 'srun --gpus=1 vllm serve m $(if [ -z "$X" ]; then echo --seed 7; else echo -q; fi)'}, {}),
        ({"a.sh": "export A=1\nsystemd-run -p MemoryMax=1G --unit vllm vllm serve m --seed 7"}, {}),
        ({"a.yml": f"services:\n  a: {{{IMAGE}, volumes: [./e:/e], entrypoint: [/e/go.sh], command: [m]}}",
          "e/go.sh": 'exec vllm serve "$@" --seed 7'}, {}),
    ],
)  # fmt: skip
def test_each_form_reads_as_it_would_run(read, files, variables):
    launch = read(files, **variables)[0]
    assert (launch.model, launch.args, launch.env) == ("m", {"seed": 7}, {})


def test_extends_merges_and_keeps_each_files_own_paths(read, tmp_path):
    base = f"services:\n  b: {{{IMAGE}, command: [x], environment: [A=1, B=1], volumes: [./w:/w, ./c:/c]}}"
    own = "services:\n  a: {extends: {file: d/b.yml, service: b}, command: [m], environment: {B: 2}, volumes: [./c:/c]}"
    launch = read({"a.yml": own, "d/b.yml": base})[0]
    assert (launch.model, launch.env) == ("m", {"A": "1", "B": "2"})
    assert launch.container.mounts == (f"{tmp_path}/d/w:/w", f"{tmp_path}/c:/c")


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"a.sh": "export CPATH=/x:$CPATH\nvllm serve m"}, "CPATH builds on its value here, which is /mine"),
        ({"a.sh": "module load cuda/13\nvllm serve m"}, "modules are not loaded: cuda/13"),
        ({"a.yml": f"services:\n  a: {{{IMAGE}, entrypoint: [sh, -c, '. /x.sh; vllm serve m']}}"}, "/x.sh is in no"),
        ({"a.yml": f"services:\n  a: {{{IMAGE}, command: [m]}}", "a.override.yml": ""}, "override.yml was not read"),
    ],
)
def test_what_depends_on_the_machine_or_an_unread_file_is_said(read, monkeypatch, files, said):
    monkeypatch.setenv("CPATH", "/mine")
    assert said in " ".join(read(files)[1])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.sh": "vllm serve $1"}, "--var 1=VALUE"),
        ({"a.sh": "apptainer run --nv vllm.sif --model m"}, "an Apptainer launch"),
        ({"a.sh": "apptainer exec --cleanenv v.sif vllm serve m"}, "an Apptainer launch"),
        ({"a.service": "[Service]\nExecStart=/opt/gone.sh"}, "gone.sh was not found"),
        ({"a.yml": "image: {repository: vllm/vllm-openai}"}, "helm template"),
        ({"a.yml": "services:\n  a: {extends: a}"}, "without end"),
        ({"a.sh": "./a.sh # vllm"}, "nested too deeply"),
    ],
)
def test_each_refusal_names_the_way_out(read, files, message):
    with pytest.raises(InputError, match=f"{message}.*import --running"):
        read(files)


@pytest.mark.slow
def test_a_study_keeps_its_variables_for_the_source_and_no_secret(rig):
    (rig.folder / "serve.sh").write_text('export HF_TOKEN=$T\nvllm serve "$1" --max-num-seqs 1\n')
    rig.run("--from", "serve.sh", "--var", "1=model", "--var", "T=sesame-open", "--tune", "max-num-seqs=8")
    assert '"$1" --max-num-seqs 8' in rig.call("export", "study", "--format", "source").stdout
    assert b"sesame" not in (rig.folder / "study/study.db").read_bytes()


def test_a_running_server_gives_a_script_without_its_secrets(rig):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    rig.env |= {"VLLM_X": "1", "HF_TOKEN": "sesame-open"}
    with rig.serving("model", "--host", "127.0.0.1", "--port", port, "--api-key", "sesame-key") as server:
        done = rig.call("import", "--running", server.pid, "-o", "serve.sh", "--json")
        assert "exists" in rig.call("import", "--running", server.pid, "-o", "serve.sh", code=2).stderr
    launch = read_launch(rig.folder / "serve.sh")[0]
    assert launch.args == json.loads(done.stdout)["args"] == {"host": "127.0.0.1", "port": port}
    assert launch.env["VLLM_X"] == "1" and launch.command == (str(rig.folder / "bin/vllm"),)
    assert {"HF_TOKEN", "VLLM_API_KEY"} <= set(launch.withheld)
    assert "sesame" not in done.stdout + (rig.folder / "serve.sh").read_text()
    assert "no such process" in rig.call("import", "--running", "nothing-here", code=2).stderr


RECIPE = """
meta: {title: Dense}
model: {model_id: org/dense, base_args: [--trust-remote-code], base_env: {VLLM_A: "1"}}
features:
  tools: {args: [--tool-call-parser, hermes]}
  spec_decoding: {args: [--speculative-config, '{"method": "mtp"}']}
opt_in_features: [spec_decoding]
variants:
  default: {precision: bf16}
  fp8: {model_id: org/dense-fp8, extra_args: [--kv-cache-dtype, fp8], extra_env: {VLLM_B: 2}}
hardware_overrides: {blackwell: {extra_args: [--seed, 1]}}
"""


def test_a_recipe_gives_its_default_or_the_variant_asked_for_and_names_the_rest(read):
    launch, notices = read({"r.yaml": RECIPE})
    assert (launch.model, launch.args) == ("org/dense", {"trust-remote-code": True, "tool-call-parser": "hermes"})
    assert "another variant: fp8" in notices[0] and "spec_decoding, hardware_overrides" in notices[0]
    launch = read({"r.yaml": RECIPE}, "fp8")[0]
    assert (launch.model, launch.args["kv-cache-dtype"]) == ("org/dense-fp8", "fp8")
    assert launch.env == {"VLLM_A": "1", "VLLM_B": "2"}
    with pytest.raises(InputError, match=r"--service default .*--service fp8"):
        read({"r.yaml": RECIPE}, "awq")


@pytest.mark.parametrize(
    "text",
    [
        "model: m\nworkload: chat\n",
        "model: gpt\nmax_tokens: 9\nport: 1\n",
        "model: {name: m}\n",
        "model: m\nmeta: {a: 1}",
    ],
)
def test_yaml_whose_keys_are_not_vllms_flags_is_refused(read, text):
    with pytest.raises(InputError, match="is no flag of vLLM"):
        read({"a.yaml": text})


def test_a_config_may_have_a_flag_of_a_newer_vllm(read):
    launch, notices = read({"a.yaml": "model: m\nmax_num_seqs: 4\nenable-time-travel: true\n"})
    assert launch.args == {"max-num-seqs": 4, "enable-time-travel": True} and "newer vLLM" in notices[0]


def test_an_included_file_keeps_its_own_folder_and_variables(read, tmp_path):
    part = f"services:\n  a: {{{IMAGE}, command: [$M], volumes: [./w:/w]}}"
    launch = read({"compose.yaml": "include:\n  - path: d/b.yml\n", "d/b.yml": part, "d/.env": "M=m"})[0]
    assert (launch.model, launch.container.mounts) == ("m", (f"{tmp_path}/d/w:/w",))


@pytest.mark.parametrize(
    ("command", "model"),
    [
        ("docker compose up -d", "over"),
        ("M=given docker-compose -f compose.yaml up", "given"),
        ("docker compose -f compose.yaml -f d/more.yml up a", "more"),
        ("docker compose --profile x up --pull always b", "big"),
    ],
)
def test_a_command_that_runs_compose_reads_the_services_that_it_starts(read, command, model):
    files = {
        "compose.yaml": f"services:\n  a: {{{IMAGE}, command: [$M]}}\n  b: {{{IMAGE}, command: [big], profiles: [x]}}",
        "compose.override.yaml": "services:\n  a: {command: [over]}",
        "d/more.yml": "services:\n  a: {command: [more]}",
    }
    assert read({"up.sh": f"docker compose pull\n{command}"} | files)[0].model == model


def test_a_page_is_read_from_top_to_its_launch_and_several_launches_are_told_apart(read):
    page = "It's simple:\n```sh\n$ pip install <it>\n```\n```\nexport A=1\n```\n"
    page += "1. Then\n   ```bash\n   vllm serve m\n   ```\n"
    launch = read({"README.md": page + "```python\nprint('vllm serve x')\n```\n"})[0]
    assert (launch.model, launch.env) == ("m", {"A": "1"})
    two = page + f"~~~yaml\nservices:\n  llm: {{{IMAGE}, command: [other]}}\n~~~\n"
    with pytest.raises(InputError, match=r"--service 10 .*--service llm"):
        read({"README.md": two})
    assert read({"README.md": two}, "llm")[0].model == "other"


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{', '.join([f'*a{n}'] * 9)}]}}\n" for n in range(13)),
        "a: &a [*a]",
        "a: " + "[" * 100 + "]" * 100,
        "a: [" + "1, " * 260_000 + "]",
    ],
    ids=["merges", "circle", "deep", "long"],
)
def test_yaml_past_the_limits_is_refused_before_it_is_built(read, text):
    with pytest.raises(InputError, match="more than the limit"):
        read({"a.yaml": text})


def test_a_config_that_changed_after_the_server_started_is_said(rig):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        text = f"model: model\nhost: 127.0.0.1\nport: {probe.getsockname()[1]}\n"
    (config := rig.folder / "c.yaml").write_text(text)
    time.sleep(0.05)  # A process's start is known to a hundredth of a second.
    with rig.serving("--config", "c.yaml") as server:
        assert "has been changed" not in rig.call("import", "--running", server.pid).stdout
        config.write_text(text + "seed: 2\n")
        assert "c.yaml has been changed since" in rig.call("import", "--running", server.pid).stdout
