"""The command line. Each command imports what it needs as it runs, which keeps `--help` instant."""

import signal
import sys
from pathlib import Path
from typing import Any, TextIO

import click

from autotune.cli import options
from autotune.cli.commands import Program, WithVllmFlags
from autotune.errors import InputError, StudyError

NOTHING_USABLE, BAD_INPUT, INTERRUPTED = 1, 2, 130


@click.group(cls=Program, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="vllm-autotune")
def cli() -> None:
    """Find the fastest or longest-context vLLM launch on your own GPUs."""


@cli.command(cls=WithVllmFlags, example="--from serve.sh --objective throughput --gpu 0")
@options.study()
def run(config: Path | None, **given: Any) -> int:
    """Tune a launch of vLLM, and export the best settings.

    Name a model, or your launch file with --from. The run is kept as a study in a folder, and the same command goes on
    with it if it was stopped.
    """
    from autotune.cli.watch import watch_study
    from autotune.study.run import run_study
    from autotune.study.setup.spec import build_spec

    spec = build_spec(options.given(given), options.study_file(config))
    return watch_study(lambda watcher: run_study(spec, watcher))


@cli.command(cls=WithVllmFlags, example="Qwen/Qwen3-8B-FP8 -- --max-model-len 32K")
@options.study()
@options.as_json
def plan(config: Path | None, as_json: bool, **given: Any) -> None:
    """Show what `run` would search, without starting a server."""
    from autotune.cli.plan_view import print_plan
    from autotune.study.run import plan_study
    from autotune.study.setup.spec import build_spec

    print_plan(plan_study(build_spec(options.given(given), options.study_file(config))), as_json)


@cli.command(example="studies/NAME")
@options.study_folder
@options.as_json
@click.option("--csv", "as_csv", is_flag=True, help="Print the trials, or a folder's studies, as CSV.")
def show(study: Path, as_json: bool, as_csv: bool) -> None:
    """Show a study in full, or rank a folder of studies.

    It also works while the study runs.
    """
    from autotune.cli.study_commands import show_study

    show_study(study, as_json, as_csv)


@cli.command(example="studies/NAME")
@options.study_folder
@click.option("-o", "--output", type=click.Path(path_type=Path), help="Default: report.html in that folder.")
def report(study: Path, output: Path | None) -> None:
    """Write a study, or a folder of studies, as one HTML page."""
    from autotune.cli.study_commands import write_report

    write_report(study, output)


@cli.command(example="studies/NAME --format source -o serve-tuned.sh")
@options.study_folder
@click.option(
    "--format",
    "form",
    type=click.Choice(["yaml", "shell", "docker", "compose", "source"], case_sensitive=False),
    metavar="NAME",
    default="yaml",
    help="yaml (the default), shell, docker, compose, or source, which is your own launch file with the tuned values.",
)
@click.option("--trial", type=int, metavar="N", help="Default: the winner. Trial 0 is your own launch, to roll back.")
@click.option("-o", "--output", type=click.Path(path_type=Path), help="Default: standard output.")
@click.option("--force", is_flag=True, help="Let -o overwrite your own launch file. A backup is kept.")
def export(study: Path, form: str, trial: int | None, output: Path | None, force: bool) -> None:
    """Write the winner in the form that you deploy."""
    from autotune.cli.study_commands import export_trial

    export_trial(study, form, trial, output, force)


@cli.command(example="studies/NAME --budget 3h")
@options.study_folder
@options.allowance
@click.option("--confirm", type=int, metavar="N", help="Confirm trial N, and export it if it is safe.")
def resume(study: Path, confirm: int | None, **given: Any) -> int:
    """Go on with a study, or give it more time."""
    from autotune.cli.watch import watch_study
    from autotune.study.run import resume_study
    from autotune.study.setup.definition import Allowance
    from autotune.study.setup.spec import build_spec
    from autotune.study.storage.store import Store
    from autotune.sweep.record import check_is_no_sweep

    check_is_no_sweep(study, "Run its `autotune sweep` command again to go on")
    spec, store = build_spec(options.given(given)), Store.open(study)
    return watch_study(lambda watcher: resume_study(store, Allowance.of(spec), watcher, gpu=spec.gpu, confirm=confirm))


@cli.command(cls=WithVllmFlags, example="Qwen/Qwen3-8B-FP8 Qwen/Qwen3-8B-AWQ --budget 8h")
@options.study(is_sweep=True)
def sweep(config: Path | None, **given: Any) -> int:
    """Tune several models or launches in one budget, and rank them.

    Name several models, or repeat --from, --workload, --objective, --vllm or --image. Each combination is a study in a
    folder of its own. With --from, each model takes that file's flags. Quality is measured against the first model.
    The same command goes on if it was stopped.
    """
    from autotune.cli.watch import watch_sweep
    from autotune.sweep.matrix import cells_of

    return watch_sweep(cells_of(options.given(given), options.study_file(config)))


@cli.command(cls=WithVllmFlags, example="serve.sh serve-tuned.sh")
@click.argument("a", metavar="A")
@click.argument("b", metavar="[B]", required=False)
@options.comparison
@options.as_json
def compare(a: str, b: str | None, as_json: bool, **given: Any) -> int:
    """Tell whether launch B is worse than launch A.

    Each is a launch file or a study's folder. With one study alone, it tells whether the winner has become worse, as
    after an upgrade. It exits with 0 if B is no worse, 1 if it is worse or fails, and 3 if the budget could not tell.
    """
    from autotune.cli.compare_command import compare_launches

    return compare_launches([a] if b is None else [a, b], options.given(given), as_json)


@cli.command("import", example="compose.yaml")
@click.argument("source", metavar="FILE | --running [PID|CONTAINER]", required=False)
@click.option("--running", is_flag=True, help="Read a server that is up, from its process or its container.")
@click.option("-o", "--output", type=click.Path(path_type=Path), help="With --running, write a script for --from.")
@options.as_json
@options.service
@options.var
def import_(
    source: str | None, running: bool, output: Path | None, service: str | None, var: tuple[str, ...], as_json: bool
) -> None:
    """Show how a launch file, or a running server, is understood.

    A file is never run, and a server is not touched.
    """
    from autotune.cli.file_commands import import_file, import_running

    if running and not (service or var):
        return import_running(source, output, as_json)
    if source and not (running or output):
        return import_file(Path(source), service, var, as_json)
    raise click.UsageError("Give a FILE, which may take --service and --var, or else --running, which may take -o.")


@cli.command(example="--url http://127.0.0.1:8000 --workload chat")
@options.server
@click.option("--budget", metavar="TIME", help="With --capacity, the most time to take. Default: 20m.")
@click.option("--soak", metavar="TIME", help="Then send mixed traffic for so long. It may crash a fragile server.")
@options.as_json
@options.workload
@options.limits("Limits")
def bench(url: str, api_key: str, as_json: bool, **given: Any) -> int:
    """Measure a running server, or find its capacity."""
    from autotune.cli.bench_command import bench_server

    return 0 if bench_server(url, api_key, options.given(given), as_json) else NOTHING_USABLE


@cli.command(example="--url http://127.0.0.1:8000 -o traffic.yaml")
@options.server
@click.option("--for", "duration", default="10m", metavar="TIME", help="How long to watch. Default: 10m.")
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="The workload file to write.")
def record(url: str, api_key: str, duration: str, output: Path) -> None:
    """Write the shape of a running server's traffic as a workload.

    It reads the server's metrics, and sends it no prompt.
    """
    from autotune.cli.record_command import record_traffic

    record_traffic(url, api_key, duration, output)


@cli.command(example="vllm.log")
@click.argument("log", type=click.File(encoding="utf-8-sig", errors="replace"), default="-")
@options.as_json
def explain(log: TextIO, as_json: bool) -> None:
    """Say why vLLM failed, from its log or standard input."""
    from autotune.cli.file_commands import explain_log

    explain_log(log, as_json)


@cli.command(example="bash >> ~/.bashrc")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes commands in a shell."""
    from click.shell_completion import get_completion_class

    completer = get_completion_class(shell)
    assert completer
    click.echo(completer(cli, {}, "autotune", "_AUTOTUNE_COMPLETE").source())


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    try:
        code = cli.main(prog_name="autotune", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        code = BAD_INPUT
    except (InputError, StudyError) as error:
        from autotune.cli.screen import warn
        from autotune.launch.secrets import redact

        warn(f"Error: {redact(str(error), {})}")
        code = BAD_INPUT if isinstance(error, InputError) else NOTHING_USABLE
    except click.Abort:
        code = INTERRUPTED
    sys.exit(code or 0)


def _interrupt(*_: object) -> None:
    """A second Ctrl-C ends the process at once. The servers' keepers clean up after that too."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt
