"""The options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])
_DEFAULT_STUDY_FILE = Path("autotune.yaml")
# By their files, since importing them would slow --help down.
_OBJECTIVES = sorted(path.stem for path in Path(__file__).parents[1].glob("search/objectives/[a-z]*.py"))
_CANNOT_BE_COMBINED = {
    "--space": "Give one; a space file can start from a built-in space with `extends:`.",
    "--gpu": "List the GPUs in one, as in --gpu 0,1.",
} | dict.fromkeys(["--from", "--config", "--workload", "--objective", "--sampler", "--after"], "A study has one.")
"""Whoever repeats these wants both. Others are repeated to override a script's defaults."""


def _group(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _switch(name: str, help: str) -> Callable[[Command], Command]:
    # Unset is None, so that a study file's value stands unless the option is given.
    return click.option(name, is_flag=True, default=None, help=help)


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else.")
service = click.option("--service", metavar="NAME|LINE", help="Which server, if the launch file has several.")
var = click.option(
    "--var", multiple=True, metavar="NAME=VALUE", help="A variable of the launch file; 1=... for its first argument."
)
study_folder = click.argument("study", type=click.Path(path_type=Path))

server = _group(
    click.option("--url", required=True, metavar="URL", help="As in http://127.0.0.1:8000."),
    click.option("--api-key", envvar="VLLM_API_KEY", default="", metavar="KEY", help="Default: $VLLM_API_KEY."),
)

workload = _group(
    click.option(
        "--workload",
        metavar="NAME|FILE",
        help="default, interactive, chat, documents, agents, coding, batch, or your own.",
    ),
    click.option("--prompt-tokens", metavar="N|MIN-MAX", help="Length of each prompt."),
    click.option("--output-tokens", metavar="N|MIN-MAX", help="Length of each answer."),
    click.option("--turns", type=int, metavar="N", help="Turns of each conversation, which then grows."),
    click.option("--turn-tokens", metavar="N|MIN-MAX", help="New tokens in each later turn."),
    click.option("--shared-prefix", metavar="N", help="Tokens with which all prompts begin."),
    click.option(
        "--concurrency", type=int, metavar="N", help="Requests in flight. Default: your max-num-seqs, else 64."
    ),
    click.option("--requests", type=int, metavar="N", help="Requests in one measurement."),
    click.option("--rate", type=float, metavar="N", help="Requests a second, arriving at random."),
)

limits = _group(
    click.option("--slo", multiple=True, metavar="LIMIT", help="A latency limit, as in 'ttft_p95<=2s'. Repeatable."),
    click.option(
        "--capacity",
        type=click.Choice(["users", "rate"], case_sensitive=False),
        help="Find the most users, or requests a second, within the limits.",
    ),
)

_safety = _group(
    click.option(
        "--max-kl", type=float, metavar="NATS", help="How far answers may diverge from the baseline's. Default: 0.05."
    ),
    click.option("--soak", metavar="TIME", help="Mixed traffic that a launch must survive. Default: a short one."),
)
_patience = click.option("--patience", metavar="TIME", help="How long a server may show no progress. Default: 5m.")
_gpu = click.option("--gpu", metavar="LIST", help="0 or 0,1 as in nvidia-smi, UUIDs, all, or none for the CPU.")
_objective = click.option(
    "--objective", type=click.Choice(_OBJECTIVES, case_sensitive=False), help="Default: throughput."
)

allowance = _group(
    click.option(
        "--budget", metavar="TIME", help="For the whole study, as in 45m or 8h. Default: 1h, or 10m on a CPU."
    ),
    click.option("--trials", type=int, metavar="N", help="The most trials, the baseline among them."),
    _patience,
    _gpu,
    click.option("--ray-address", metavar="ADDRESS", help="Run on an existing Ray cluster."),
)

comparison = _group(
    click.option("--tolerance", metavar="PERCENT", help="How much worse B may be. Default: 3%."),
    click.option("--budget", metavar="TIME", help="For all boots together. Default: 1h, or 10m on a CPU."),
    click.option("--vllm", multiple=True, metavar="COMMAND", help="The vLLM to run; given twice, A's and B's."),
    click.option("--image", multiple=True, metavar="IMAGE", help="The same for a docker or podman image."),
    click.option("--service", multiple=True, metavar="NAME|LINE", help="The same for a server of a launch file."),
    var,
    _objective,
    _safety,
    limits,
    workload,
    _gpu,
    _patience,
    click.option("--seed", type=int, metavar="N", help="For the prompts."),
    click.option("--out", type=click.Path(), help="Where the boots are kept. Default: studies/compare-HASH."),
)

study = _group(
    click.argument("model", required=False),
    _objective,
    click.option(
        "--from", "from_file", type=click.Path(), help="Your launch: a script, compose file, unit or manifest."
    ),
    service,
    var,
    click.option("--config", type=click.Path(path_type=Path), help="These options as YAML. Default: ./autotune.yaml."),
    click.option("--after", type=click.Path(), metavar="STUDY", help="Start from what an earlier study learned."),
    click.option("--space", metavar="NAME|FILE", help="What to search: default, speculative, or a file."),
    click.option("--tune", multiple=True, metavar="FLAG=A,B,C", help="Search these knobs alone. Repeatable."),
    click.option("--pin", multiple=True, metavar="FLAG", help="Keep this knob as given. Repeatable."),
    click.option("--draft", multiple=True, metavar="MODEL", help="A drafter to try for speculation. Repeatable."),
    _switch("--lossless", "Try nothing that lowers precision."),
    _switch("--text-only", "Allow dropping a multimodal model's encoder."),
    click.option("--min-context", metavar="N", help="Context to keep. Default: the baseline's."),
    click.option(
        "--min-speed", type=float, metavar="SHARE", help="For context: single-stream speed to keep. Default: 0.5."
    ),
    click.option("--headroom", metavar="SIZE", help="GPU memory to leave free. Default: the baseline's, up to 1GiB."),
    _safety,
    limits,
    _switch("--per-gpu", "Rank by throughput per GPU."),
    workload,
    allowance,
    click.option(
        "--sampler",
        type=click.Choice(["guided", "tpe", "random", "grid"], case_sensitive=False),
        help="Who proposes the trials. Default: guided.",
    ),
    click.option("--seed", type=int, metavar="N", help="For the search and the prompts."),
    _switch("--boot-each", "Give every trial a plain boot of its own."),
    click.option("--vllm", metavar="COMMAND", help="The vLLM to run. Default: vllm on PATH."),
    click.option("--image", metavar="IMAGE", help="Run vLLM in this docker or podman image."),
    click.option("--out", type=click.Path(), help="The study's folder. Default: studies/NAME."),
)


class OnceEach(click.Command):
    """Click would keep the last of two values in silence."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        mentions = self.make_parser(ctx).parse_args(list(args))[2]
        for option in dict.fromkeys(mentions):
            takes_one = isinstance(option, click.Option) and not (option.multiple or option.is_flag)
            if takes_one and mentions.count(option) > 1 and not ctx.resilient_parsing:
                if advice := _CANNOT_BE_COMBINED.get(name := option.opts[-1]):
                    raise click.UsageError(f"{name} is given twice. {advice}", ctx)
                click.echo(f"Warning: {name} is given twice, and the last one counts.", err=True)
        return super().parse_args(ctx, args)


class WithVllmFlags(OnceEach):
    """Whatever follows `--` is vLLM's, and arrives as `args`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        try:
            rest = super().parse_args(ctx, args[:split])
        except click.NoSuchOption as error:
            raise click.UsageError(f"{error.format_message()} vLLM's own flags go after --.", ctx) from None
        ctx.params["args"] = tuple(args[split + 1 :])
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- VLLM FLAGS]"]


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None and value != ()}


def study_file(config: Path | None) -> Path | None:
    return config or (_DEFAULT_STUDY_FILE if _DEFAULT_STUDY_FILE.exists() else None)
