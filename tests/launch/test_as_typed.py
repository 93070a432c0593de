"""Values reach vLLM as they were typed, and exports are as safe as the launch that they came from."""

import pytest

from autotune.errors import InputError
from autotune.launch.launch import Launch
from autotune.launch.read import read_launch
from autotune.launch.write import as_compose, as_docker, as_yaml, not_held
from autotune.measure.request_file import read_requests
from autotune.study.setup.definition import define
from autotune.study.setup.spec import build_spec
from benchmarks.simulation.scenarios import SCENARIOS, pose

LOOKALIKES = ["0123456", "12e4567", "1.10", "1e5", "0x1F", "2026-01-02", "007", "+1", "1_0"]
COMPOSE = """
services:
  llm:
    image: vllm/vllm-openai
    command: [m]
    ports: [{target: 8000, published: "8001", host_ip: 127.0.0.1}, {target: 53, host_ip: "::1", protocol: udp}]
    read_only: true
    cap_drop: [ALL]
    dns: 10.0.0.2
    sysctls: {net.core.somaxconn: 1024}
    networks: {back: {aliases: [model]}}
    volumes: [{type: tmpfs, target: /tmp, tmpfs: {size: 1g}}]
    deploy: {resources: {limits: {cpus: "2.50", memory: 20G, pids: 500}}}
    healthcheck: {test: ["CMD", "true"]}
networks:
  back: {internal: true, name: back}
"""


@pytest.fixture
def saved(tmp_path):
    def saved(text, name="file.yaml"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return saved


@pytest.mark.parametrize("text", LOOKALIKES)
def test_text_that_looks_like_a_number_stays_as_typed_in_every_file(saved, text):
    launches = [
        read_launch(saved(f"model: m\nrevision: {text}\nresponse-role: {text}"))[0].but(env={"V": text}),
        define(
            build_spec({}, saved(f"model: m\nargs: {{revision: {text}, response-role: {text}}}\nenv:\n  V: {text}"))
        )[0].launch,
        read_launch(saved(f"V={text} vllm serve m --revision {text} --response-role {text}", "a.sh"))[0],
    ]
    service = f"image: vllm/vllm-openai, command: [m, --revision, {text}, --response-role, {text}]"
    launches.append(read_launch(saved(f"services:\n  a: {{{service}, environment: {{V: {text}}}}}"))[0])
    for launch in launches:
        assert (launch.args, launch.env) == ({"revision": text, "response-role": text}, {"V": text})
        assert read_launch(saved(as_yaml(launch)))[0].args == launch.args
    tuned = define(build_spec({}, saved(f"tune: {{revision: [{text}], env.V: [{text}]}}")))[0].knobs
    assert [knob.values for knob in tuned.values()] == [(text,), (text,)]


def test_numbers_stay_numbers_and_an_empty_variable_is_unset(saved):
    text = "model: m\nmin-speed: 0.50\nenv:\n  HF_HOME:\nargs:\n  gpu-memory-utilization: 0.90\n"
    text += "  override-generation-config: {temperature: 0.60, since: 2026-01-02}"
    launch = define(build_spec({}, saved(text)))[0].launch
    assert launch.env == {} and launch.args["gpu-memory-utilization"] == 0.9
    assert launch.args["override-generation-config"] == {"temperature": 0.6, "since": "2026-01-02"}


@pytest.mark.parametrize(
    ("knob", "listed", "values"),
    [
        ("env.X", 'null,false,true,"false"', (None, "0", "1", "false")),
        ("speculative-config", 'null,{"method": "ngram", "on": false}', (None, {"method": "ngram", "on": False})),
        ("enable-prefix-caching", "default,false", (None, False)),
        ("cudagraph-capture-sizes", "[1, 2],[1, 2, 4]", ([1, 2], [1, 2, 4])),
        ("speculative-config.disable_by_batch_size", "null,4,0.50", (None, 4, 0.5)),
    ],
)
def test_a_knobs_values_mean_the_same_wherever_they_are_written(saved, knob, listed, values):
    space = saved(f"knobs:\n  {knob}: [{listed}]", "space.yaml")
    in_file = build_spec({}, saved(f"tune:\n  {knob}: [{listed}]"))
    for spec in (build_spec({"tune": [f"{knob}={listed}"]}), build_spec({"space": space}), in_file):
        assert define(spec)[0].knobs[knob].values == values


@pytest.mark.parametrize("value", ["1.5", "true", "many"])
def test_a_value_that_does_not_fit_its_flag_is_refused(value):
    with pytest.raises(InputError, match="--max-num-seqs"):
        pose(SCENARIOS["tight cache"], 0, tune=[f"max-num-seqs={value}"])


def test_an_option_that_is_given_twice_is_refused_or_said(rig):
    assert (
        "--space is given twice"
        in rig.call("plan", "model", "--space", "default", "--space=speculative", code=2).stderr
    )
    done = rig.call("plan", "model", "--budget", "5m", "--budget", "7m")
    assert "the last one counts" in done.stderr and "7m00s" in done.stdout


def test_endless_or_broken_input_is_refused_by_its_cause(saved, rig):
    with pytest.raises(InputError, match="line 2: this row holds a broken character"):
        read_requests(saved('{"prompt": "a"}\n{"prompt": "half \\ud83d"}'))
    with pytest.raises(InputError, match="broken character"):
        build_spec({}, saved('model: "\\ud83d"'))
    assert "larger than the limit" in rig.call("plan", "model", "--workload", "/dev/zero", code=2).stderr


def test_a_copy_of_a_record_does_not_answer_for_the_original():
    deployment = pose(SCENARIOS["tight cache"], 0)[1].deployment
    assert deployment.value({}, "max-model-len") == 8192
    assert deployment.but(launch=Launch(args={"max-model-len": 99})).value({}, "max-model-len") == 99


def test_a_containers_addresses_and_restrictions_are_kept_or_named(saved):
    launch = read_launch(saved(COMPOSE))[0]
    docker = as_docker(launch)
    kept = ["--publish 127.0.0.1:8001:8000", "[::1]::53/udp", "--read-only", "--cap-drop ALL", "--dns 10.0.0.2"]
    kept += ["--sysctl net.core.somaxconn=1024", "--network back", "--tmpfs /tmp:size=1g", "--cpus 2.50"]
    assert [option for option in [*kept, "--memory 20G", "--pids-limit 500"] if option not in docker] == []
    again = read_launch(saved(as_compose(launch)))[0].container
    assert (again.ports, again.networks) == (launch.container.ports, {"back": {"internal": True}})
    assert set(again.options) == set(launch.container.options)
    assert not_held(launch, "compose") == ["healthcheck", "networks.back.aliases"]
    assert {"the container's port 127.0.0.1:8001:8000", "--cap-drop ALL"} <= set(not_held(launch, "yaml"))


@pytest.mark.parametrize(
    ("args", "published", "named"),
    [
        ({"host": "192.168.1.5"}, "192.168.1.5:8000:8000", False),
        ({"host": "::1", "port": 9}, "[::1]:9:9", False),
        ({"host": "0.0.0.0"}, "--publish 8000:8000", False),
        ({"host": "llm.lan"}, "127.0.0.1:8000:8000", True),
        ({"uds": "/run/llm.sock"}, "127.0.0.1:8000:8000", True),
    ],
)
def test_a_launch_on_the_host_is_published_no_more_widely_than_it_listened(args, published, named):
    launch = Launch(model="m", args=args)
    assert published in as_docker(launch) and bool(not_held(launch, "docker")) == named


def test_the_restrictions_of_a_unit_and_a_pod_are_named(saved):
    unit = saved("[Service]\nUser=llm\nProtectSystem=strict\nExecStart=vllm serve m\n", "a.service")
    assert not_held(read_launch(unit)[0], "shell") == ["User", "ProtectSystem"]
    pod = "apiVersion: v1\nspec:\n  containers:\n  - {image: vllm/vllm-openai, args: [m], securityContext: {a: 1}}"
    assert not_held(read_launch(saved(pod))[0], "docker") == ["securityContext"]
