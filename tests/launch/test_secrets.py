"""Secrets reach vLLM, and nothing else."""

import json
import random
import shlex
import stat
import subprocess

import pytest

from autotune.launch.launch import Launch
from autotune.launch.read import read_launch
from autotune.launch.secrets import withhold_secrets
from autotune.launch.write import as_compose, as_docker, as_shell

HARMLESS = {
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
    "HF_TOKEN_PATH": "/run/hf/token",
    "VLLM_MAX_TOKENS_PER_EXPERT_FP4_MOE": "163840",
    "VLLM_MOE_TOKEN_CHUNK": "4096",
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True,max_split_size_mb:512",
    "HF_HOME": "/data/hub/snapshots/9f86d081884c7d659a2feaa0c55ad015a3bf4f1b",
    "CUDA_VISIBLE_DEVICES": "GPU-8932f937-d72c-4106-c12f-20bd9faed9f6",
    "VLLM_ATTENTION_BACKEND": "FLASHINFER_MLA_SPARSE",
    "HTTPS_PROXY": "http://proxy.example:3128",
    "MODEL_REVISION": "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b",
    "BYPASS_CACHE": "kernels",
}
HARMLESS_FLAGS = {
    "revision": "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b",
    "hf-overrides": {"architectures": ["Qwen3VLMoeForConditionalGeneration"], "eos_token": "<|im_end|>"},
    "compilation-config": {"pass_config": {"fuse_norm_quant": True}},
    "allowed-headers": '["*"]',
    "ssl-keyfile": "/etc/ssl/server.key",
    "max-num-batched-tokens": "8K",
    "chat-template": "{{ bos_token }}{% set key = 1 %}",
    "kv-transfer-config": {"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"},
}


def planted(draw):
    """Variables, flags and a command that carry marked secrets in every way, and the secrets."""
    secrets = []

    def secret(alphabet="abcdefghijkmnopqrstuvwxyz", length=6):
        secrets.append("Zq7" + "".join(draw.choices(alphabet, k=length)))
        return secrets[-1]

    named = ["PGPASSWORD", "REDIS_PASS", "HF_TOKEN_2", "AWS_SECRET_ACCESS_KEY", "my_apiKey", "DB_PWD", "WANDB_API_KEY"]
    env = {name: secret() for name in named} | {
        "CACHE_URL": f"redis://:{secret()}@cache.example:6379",
        "PIP_INDEX_URL": f"https://me:{secret()}@index.example/simple",
        "WEBHOOK": f"https://hooks.example/in?id=1&token={secret()}",
        "OTEL_EXPORTER_OTLP_HEADERS": f"x-team={secret()}",
        "UPSTREAM": f"Bearer {secret()}",
        "STORE_OPTIONS": json.dumps({"user": "me", "password": secret()}),
        "UNTELLING": secret("aB3dE5gH7jK9mN1pQ", 29),
    }
    extra = {"password": secret(), "nested": [{"url": f"redis://u:{secret()}@h"}], "Authorization": f"Basic {secret()}"}
    flags = [
        [draw.choice(["--api-key", "--api-k", "--api_key"]), secret(), secret()],
        [f"{draw.choice(['--hf-token', '--hf-tok'])}={secret()}"],
        ["--otlp-traces-endpoint", f"https://me:{secret()}@traces.example"],
        ["--kv-transfer-config", json.dumps({"kv_connector_extra_config": extra})],
        ["--model-loader-extra-config.secret_key", secret()],
    ]
    command = f"env {draw.choice(['HF_TOKEN', 'S3_SECRET'])}={secret()} vllm"
    return env, [word for flag in draw.sample(flags, len(flags)) for word in flag], command, secrets


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_no_planted_secret_is_stored_shown_or_exported(rig, seed):
    env, flags, command, secrets = planted(random.Random(seed))
    env |= {"VLLM_MOE_TOKEN_CHUNK": "4096"}
    service = {"image": "vllm/vllm-openai", "environment": env, "command": ["model", "--enforce-eager", *flags]}
    script = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in env.items())
    script += f"vllm serve model --enforce-eager {shlex.join(flags)}\n"
    name, text = ("serve.sh", script) if seed % 2 == 0 else ("compose.yaml", json.dumps({"services": {"a": service}}))
    (rig.folder / name).write_text(text)
    calls = [rig.run("--from", name, "--vllm", command, "--tune", "enforce-eager=false"), rig.call("import", name)]
    calls += [rig.call("show", "study", *option) for option in ([], ["--json"], ["--csv"])]
    calls += [rig.call("report", "study"), rig.call("plan", "--from", name, "model", "--vllm", command)]
    exports = [rig.call("export", "study", "--format", form) for form in ("yaml", "shell", "docker", "compose")]
    source = rig.call("export", "study", "--format", "source")
    seen = [call.stdout + call.stderr for call in (*calls, *exports)] + [source.stderr]
    seen += [path.read_text("latin-1") for path in (rig.folder / "study").rglob("*") if path.is_file()]
    assert [secret for secret in secrets if any(secret in text for text in seen)] == []

    assert all("VLLM_MOE_TOKEN_CHUNK" in call.stdout for call in exports) and secrets[0] in source.stdout
    for boot in rig.boots():
        assert "Zq7" in boot["args"]["otlp-traces-endpoint"] and "SECRET_" not in json.dumps(boot["args"])
    assert stat.S_IMODE((rig.folder / "study").stat().st_mode) == 0o700


def test_harmless_variables_and_flags_are_not_taken_for_secrets():
    launch = Launch(model="m", env=HARMLESS, args=HARMLESS_FLAGS, command=("uv", "run", "--with", "vllm", "vllm"))
    assert withhold_secrets(launch) == (launch, {})


@pytest.mark.parametrize(("write", "name"), [(as_shell, "a.sh"), (as_docker, "a.sh"), (as_compose, "a.yaml")])
def test_an_export_demands_each_secret_and_reads_back(tmp_path, write, name):
    args = {"api-key": "sesame", "kv-transfer-config": {"password": "pw", "port": 1}}
    launch, secrets = withhold_secrets(Launch(model="m", args=args))
    (tmp_path / name).write_text(text := write(launch))
    assert all(f"${{{variable}:?" in text for variable in secrets)
    read = read_launch(tmp_path / name)[0]
    assert (read.args, read.withheld) == (launch.args, launch.withheld)


def test_a_script_gives_vllm_the_secret_from_its_environment():
    launch, secrets = withhold_secrets(Launch(model="m", args={"x": {"password": "a $b"}}, command=("echo",)))
    printed = subprocess.check_output(["bash", "-c", as_shell(launch)], env=secrets | {"PATH": "/usr/bin"}, text=True)
    assert printed == 'serve m --x {"password":"a $b"}\n'


@pytest.mark.slow
def test_a_resume_that_lacks_a_secret_says_which_before_it_boots(rig):
    (rig.folder / "autotune.yaml").write_text("env: {HF_TOKEN: token-of-mine}")
    rig.run("--trials", "1")
    boots = len(rig.boots())
    assert "needs HF_TOKEN" in rig.call("resume", "study", "--trials", "2", code=2).stderr and len(rig.boots()) == boots
    rig.env["HF_TOKEN"] = "token-of-mine"
    rig.call("resume", "study", "--trials", "2")
    assert rig.boots()[-1]["env"]["HF_TOKEN"] == "token-of-mine"


def test_an_error_does_not_repeat_a_secret(rig):
    error = rig.call("plan", "model", "--", "--kv-transfer-config", '{"password": "of-mine", oops}', code=2).stderr
    assert "not valid JSON" in error and "of-mine" not in error


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HTTPS_PROXY", "bob:pw@proxy:3128"),
        ("STORE", "postgres://bob:p/w99x@db"),
        ("NOTIFY", "https://hooks.example/services/abc/def"),
        ("VLLM_TRACE_URL", "https://hooks.example/abcdefgh"),
        ("HF_ENDPOINT", "https://bob:p/w@mirror.example"),
        ("LOGIN", "bob:hunter"),
        ("BLOB", "/wJalrXUtnFEMIK7MDENGbPxRfiCYq9+Z"),
        ("PHRASE", "s3cr3t!pw"),
        ("SETTINGS", '{"a": "b"}'),
    ],
)
def test_a_variable_is_withheld_unless_it_is_known_to_be_harmless(name, value):
    launch, secrets = withhold_secrets(Launch(model="m", env={name: value}, command=("env", f"{name}={value}", "vllm")))
    assert (
        secrets[name] == value and name in launch.withheld and json.dumps(value)[1:-1] not in launch.model_dump_json()
    )


@pytest.mark.slow
def test_a_proxys_password_reaches_vllm_from_the_file_the_shell_or_a_var_and_nothing_else(rig):
    script = "export HTTPS_PROXY=$P\ncurl $HOOK\nvllm serve model\n"
    (rig.folder / "serve.sh").write_text(script)
    rig.env["HF_ENDPOINT"] = "https://hub.example/sesame/mirror"
    given = ["--var", "P=bob:sesame@proxy:3128", "--var", "HOOK=https://hooks.example/sesame"]
    calls = [rig.run("--from", "serve.sh", *given, "--trials", "1")]
    calls += [
        rig.call("export", "study", "--format", form) for form in ("yaml", "shell", "docker", "compose", "source")
    ]
    stored = [path.read_text("latin-1") for path in (rig.folder / "study").rglob("*") if path.is_file()]
    assert not any("sesame" in text for text in [*stored, *(call.stdout + call.stderr for call in calls)])
    assert all("sesame" in boot["env"][name] for boot in rig.boots() for name in ("HTTPS_PROXY", "HF_ENDPOINT"))
    assert "HF_ENDPOINT (not stored)" in calls[2].stdout


def test_a_missing_secret_is_refused_by_name_before_anything_boots(rig):
    launch = Launch(model="model", args={"kv-transfer-config": {"password": "pw"}}, env={"HF_TOKEN": "token-of-mine"})
    (rig.folder / "serve.sh").write_text(as_shell(withhold_secrets(launch)[0]))
    rig.env.pop("HF_TOKEN", None)
    for words in (rig.run_words("--from", "serve.sh"), ["compare", "serve.sh", "serve.sh"]):
        assert "needs HF_TOKEN, SECRET_KV_TRANSFER_CONFIG_PASSWORD" in rig.call(*words, code=2).stderr
    assert not rig.boots()
