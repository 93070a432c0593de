"""The options that several commands share. docs/options.md is generated from their help."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from autotune.cli.commands import Option

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
_DEFAULT_STUDY_FILE = Path("autotune.yaml")
_COMMON, _LAUNCH, _TRAFFIC = "Common options", "Your launch", "The traffic to tune for"
_LIMITS, _SPACE, _RUNNING = "What the winner must keep", "What is searched", "How the study runs"


def _objectives() -> dict[str, str]:
    """What each objective looks for, by the first line of its file. Importing them would slow --help down."""
    paths = sorted(Path(__file__).parents[1].glob("search/objectives/[a-z]*.py"), reverse=True)
    return {path.stem: path.read_text(encoding="utf-8").partition(": ")[2].partition(".")[0] for path in paths}


def _all(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _option(heading: str, typed: str, help: str, *names: str, **settings: Any) -> Decorator:
    """An option as it is typed, such as `--budget TIME`. One without a value is a switch."""
    name, _, metavar = typed.partition(" ")
    # An unset switch is None, so that a study file's value stands unless the option is given.
    kind = {"metavar": metavar} if metavar else {"is_flag": True, "default": None}
    return click.option(name, *names, cls=Option, heading=heading, help=help, **kind, **settings)


def _one_of(*values: str) -> click.Choice:  # type: ignore[type-arg]
    return click.Choice(values, case_sensitive=False)


def _objective(**settings: Any) -> Decorator:
    lines = "".join(f"\n{name}: {meaning}." for name, meaning in _OBJECTIVES.items())
    help = f"What to look for. Default: throughput.{lines}"
    return _option(_COMMON, "--objective NAME", help, type=_one_of(*_OBJECTIVES), **settings)


def _workload(heading: str, **settings: Any) -> Decorator:
    help = "The kind of traffic: default, interactive, chat, documents, agents, coding, batch, or a file of your own."
    return _option(heading, "--workload NAME|FILE", help, **settings)


_OBJECTIVES = _objectives()
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else.")
study_folder = click.argument("study", type=click.Path(path_type=Path))
service = _option(_LAUNCH, "--service NAME|LINE", "Which server, if the launch file has several.")
var = _option(
    _LAUNCH, "--var NAME=VALUE", "A variable of the launch file, or 1=... for its first argument.", multiple=True
)
server = _all(
    click.option("--url", required=True, metavar="URL", help="The server, as in http://127.0.0.1:8000."),
    click.option("--api-key", envvar="VLLM_API_KEY", default="", metavar="KEY", help="Default: $VLLM_API_KEY."),
)

_traffic = _all(
    _option(_TRAFFIC, "--prompt-tokens N|MIN-MAX", "The length of each prompt, as in 2000 or 4K-32K."),
    _option(_TRAFFIC, "--output-tokens N|MIN-MAX", "The length of each answer."),
    _option(_TRAFFIC, "--concurrency N", "Requests in flight. Default: your max-num-seqs, else 64.", type=int),
    _option(_TRAFFIC, "--rate N", "Requests a second, arriving at random.", type=float),
    _option(_TRAFFIC, "--requests N", "Requests in one measurement.", type=int),
    _option(_TRAFFIC, "--turns N", "Turns of each conversation, which grows with every turn.", type=int),
    _option(_TRAFFIC, "--turn-tokens N|MIN-MAX", "New tokens in each later turn."),
    _option(_TRAFFIC, "--shared-prefix N", "Tokens with which all prompts begin."),
)
workload = _all(_workload(_TRAFFIC), _traffic)


def limits(heading: str = _LIMITS) -> Decorator:
    return _all(
        _option(heading, "--slo LIMIT", "A limit on latency, as in 'ttft_p95<=2s'. Repeatable.", multiple=True),
        _option(
            heading,
            "--capacity users|rate",
            "Find the most users, or requests a second, within the limits.",
            type=_one_of("users", "rate"),
        ),
    )


_safety = _all(
    _option(
        _LIMITS,
        "--max-kl NATS",
        "How far its answers may diverge from those of your launch, as a KL divergence. Default: 0.05.",
        type=float,
    ),
    _option(_LIMITS, "--soak TIME", "How long it must survive mixed traffic. Default: each kind of traffic once."),
)
_gpu = _option(_COMMON, "--gpu LIST", "0 or 0,1 as in nvidia-smi, UUIDs, all, or none for the CPU.")
_patience = _option(_RUNNING, "--patience TIME", "How long a server may show no progress. Default: 5m.")
_seed = _option(_RUNNING, "--seed N", "The seed of the search and the prompts.", type=int)
_trials = _option(_RUNNING, "--trials N", "The most settings to try, your own launch among them.", type=int)
_where = _all(
    _option(
        _RUNNING,
        "--wait [TIME]",
        "Start once the GPU is free, and wait at most so long for that.",
        is_flag=False,
        flag_value="forever",
    ),
    _patience,
    _option(_RUNNING, "--ray-address ADDRESS", "Run on an existing Ray cluster."),
)

allowance = _all(
    _option(_COMMON, "--budget TIME", "The new total time, which includes what the study has spent."),
    _gpu,
    _trials,
    _where,
)

comparison = _all(
    _option(_COMMON, "--tolerance PERCENT", "How much worse B may be. Default: 3%."),
    _option(_COMMON, "--budget TIME", "The time for all boots together. Default: 1h, or 10m on a CPU."),
    _objective(),
    _workload(_COMMON),
    _gpu,
    _option(_COMMON, "--out DIR", "Where the boots are kept. Default: studies/compare-HASH.", type=click.Path()),
    _option(_LAUNCH, "--vllm COMMAND", "The vLLM to run. Given twice, it is A's and then B's.", multiple=True),
    _option(_LAUNCH, "--image IMAGE", "The same for a docker or podman image.", multiple=True),
    _option(_LAUNCH, "--service NAME|LINE", "The same for a server of a launch file.", multiple=True),
    var,
    _traffic,
    limits(),
    _safety,
    _patience,
    _seed,
)


def study(is_sweep: bool = False) -> Decorator:
    """The options of `run`. A sweep takes several models, and several values of some options."""
    budget = "for all studies. Default: 8h, or 10m each" if is_sweep else "as in 45m or 8h. Default: 1h, or 10m"
    after = _option(_SPACE, "--after STUDY", "Start from what an earlier study learned.", type=click.Path())
    return _all(
        click.argument("model", required=False, nargs=-1 if is_sweep else 1),
        _option(
            _COMMON,
            "--from FILE",
            "Your launch: a script, a compose file, a systemd unit or a manifest. It is read, and never run.",
            "from_file",
            type=click.Path(),
            multiple=is_sweep,
        ),
        _objective(multiple=is_sweep),
        _workload(_COMMON, multiple=is_sweep),
        _option(_COMMON, "--budget TIME", f"The total time, {budget} on a CPU."),
        _gpu,
        _option(_COMMON, "--out DIR", "The folder for the results. Default: one in studies/.", type=click.Path()),
        _option(_LAUNCH, "--vllm COMMAND", "The vLLM to run. Default: your launch's, else vllm.", multiple=is_sweep),
        _option(_LAUNCH, "--image IMAGE", "Run vLLM in this docker or podman image.", multiple=is_sweep),
        service,
        var,
        _traffic,
        limits(),
        _option(_LIMITS, "--lossless", "Try nothing that lowers precision."),
        _option(_LIMITS, "--min-context N", "The context to keep. Default: that of your launch."),
        _option(
            _LIMITS,
            "--min-speed SHARE",
            "With --objective context, the share of a single request's speed to keep. Default: 0.5.",
            type=float,
        ),
        _option(_LIMITS, "--headroom SIZE", "GPU memory to leave free. Default: as your launch does, up to 1GiB."),
        _safety,
        _option(_SPACE, "--tune FLAG=A,B,C", "Search these flags alone. Repeatable.", multiple=True),
        _option(_SPACE, "--pin FLAG", "Keep this flag as your launch has it. Repeatable.", multiple=True),
        _option(_SPACE, "--space NAME|FILE", "The flags and values to search: default, speculative, or a file."),
        _option(_SPACE, "--draft MODEL", "A draft model to try for speculative decoding. Repeatable.", multiple=True),
        _option(_SPACE, "--text-only", "Allow dropping a multimodal model's encoder."),
        _option(_SPACE, "--per-gpu", "Rank by throughput for each GPU, and try replicas."),
        *[after] * (not is_sweep),
        _option(
            _RUNNING,
            "--config FILE",
            "These options as YAML. Default: ./autotune.yaml.",
            type=click.Path(path_type=Path),
        ),
        _trials,
        _where,
        _option(
            _RUNNING,
            "--sampler NAME",
            "What proposes the settings: guided (the default), tpe, random or grid.",
            type=_one_of("guided", "tpe", "random", "grid"),
        ),
        _option(_RUNNING, "--boot-each", "Boot vLLM anew for every setting, with no shortcut."),
        _seed,
    )


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None and value != ()}


def study_file(config: Path | None) -> Path | None:
    return config or (_DEFAULT_STUDY_FILE if _DEFAULT_STUDY_FILE.exists() else None)
