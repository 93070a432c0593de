"""The command line. Each command imports what it needs as it runs, which keeps `--help` instant."""

import signal
import sys
from pathlib import Path
from typing import Any, TextIO

import click

from autotune.cli import options
from autotune.errors import InputError, StudyError

NOTHING_USABLE, BAD_INPUT, INTERRUPTED = 1, 2, 130


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="vllm-autotune")
def cli() -> None:
    """Find the fastest or longest-context vLLM launch on your own GPUs, and prove it."""


cli.command_class = options.OnceEach


@cli.command(cls=options.WithVllmFlags)
@options.study
def run(config: Path | None, **given: Any) -> int:
    """Tune a launch. The same command again resumes."""
    from autotune.cli.watch import watch
    from autotune.study.run import run_study
    from autotune.study.setup.spec import build_spec

    spec = build_spec(options.given(given), options.study_file(config))
    return watch(lambda view: run_study(spec, view))


@cli.command(cls=options.WithVllmFlags)
@options.study
@options.as_json
def plan(config: Path | None, as_json: bool, **given: Any) -> None:
    """Show what `run` would search and what it leaves out. Boots nothing."""
    from autotune.cli.plan_view import print_plan
    from autotune.study.run import plan_study
    from autotune.study.setup.spec import build_spec

    print_plan(plan_study(build_spec(options.given(given), options.study_file(config))), as_json)


@cli.command()
@options.study_folder
@options.allowance
@click.option("--confirm", type=int, metavar="N", help="Confirm trial N, and export it if it is safe.")
def resume(study: Path, confirm: int | None, **given: Any) -> int:
    """Go on with a study. --budget and --trials set new totals."""
    from autotune.cli.watch import watch
    from autotune.study.run import resume_study
    from autotune.study.setup.definition import Allowance
    from autotune.study.setup.spec import build_spec
    from autotune.study.storage.store import Store

    spec, store = build_spec(options.given(given)), Store.open(study)
    return watch(lambda view: resume_study(store, Allowance.of(spec), view, gpu=spec.gpu, confirm=confirm))


@cli.command(cls=options.WithVllmFlags)
@click.argument("a", metavar="A")
@click.argument("b", metavar="[B]", required=False)
@options.comparison
@options.as_json
def compare(a: str, b: str | None, as_json: bool, **given: Any) -> int:
    """Tell whether launch B is worse than A, or a study's winner worse than it was.

    Each is a launch file or a study's folder. Exits with 0 if B is no worse, 1 if it is worse or fails, and 3 if the
    budget could not tell.
    """
    from autotune.cli.compare_command import compare_launches

    return compare_launches([a] if b is None else [a, b], options.given(given), as_json)


@cli.command()
@options.study_folder
@options.as_json
@click.option("--csv", "as_csv", is_flag=True, help="Print the trials as CSV.")
def show(study: Path, as_json: bool, as_csv: bool) -> None:
    """Show a study's trials and result, also while it runs."""
    from autotune.cli.study_commands import show_study

    show_study(study, as_json, as_csv)


@cli.command()
@options.study_folder
@click.option(
    "--format",
    "form",
    type=click.Choice(["yaml", "shell", "docker", "compose", "source"], case_sensitive=False),
    default="yaml",
    help="source is your own launch file with the tuned values. Default: yaml.",
)
@click.option("--trial", type=int, metavar="N", help="Default: the winner.")
@click.option("-o", "--output", type=click.Path(path_type=Path), help="Default: standard output.")
@click.option("--force", is_flag=True, help="Allow -o to overwrite your own launch file.")
def export(study: Path, form: str, trial: int | None, output: Path | None, force: bool) -> None:
    """Write a trial's launch in the form that you run."""
    from autotune.cli.study_commands import export_trial

    export_trial(study, form, trial, output, force)


@cli.command()
@options.study_folder
@click.option("-o", "--output", type=click.Path(path_type=Path), help="Default: report.html in the study's folder.")
def report(study: Path, output: Path | None) -> None:
    """Write a study as one HTML page that works offline."""
    from autotune.cli.study_commands import write_report

    write_report(study, output)


@cli.command()
@options.server
@options.workload
@options.limits
@click.option("--budget", metavar="TIME", help="For --capacity: the most time to take. Default: 20m.")
@click.option("--soak", metavar="TIME", help="Then send mixed traffic for so long. It may crash a fragile server.")
@options.as_json
def bench(url: str, api_key: str, as_json: bool, **given: Any) -> int:
    """Measure a server that is already up, or find its capacity."""
    from autotune.cli.bench_command import bench_server

    return 0 if bench_server(url, api_key, options.given(given), as_json) else NOTHING_USABLE


@cli.command()
@options.server
@click.option("--for", "duration", default="10m", metavar="TIME", help="How long to watch. Default: 10m.")
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="The workload file to write.")
def record(url: str, api_key: str, duration: str, output: Path) -> None:
    """Write the shape of a server's traffic as a workload. Sends it no prompt."""
    from autotune.cli.record_command import record_traffic

    record_traffic(url, api_key, duration, output)


@cli.command("import")
@click.argument("source", metavar="FILE | --running [PID|CONTAINER]", required=False)
@click.option("--running", is_flag=True, help="Read a server that is up, from its process or its container.")
@click.option("-o", "--output", type=click.Path(path_type=Path), help="With --running: write a script for --from.")
@options.service
@options.var
@options.as_json
def import_(
    source: str | None, running: bool, output: Path | None, service: str | None, var: tuple[str, ...], as_json: bool
) -> None:
    """Show how a launch is understood. A file is never run, and a server is not touched."""
    from autotune.cli.file_commands import import_file, import_running

    if running and not (service or var):
        return import_running(source, output, as_json)
    if source and not (running or output):
        return import_file(Path(source), service, var, as_json)
    raise click.UsageError("Give a FILE, which may take --service and --var, or else --running, which may take -o.")


@cli.command()
@click.argument("log", type=click.File(encoding="utf-8-sig", errors="replace"), default="-")
@options.as_json
def explain(log: TextIO, as_json: bool) -> None:
    """Say why a vLLM boot failed, from its log or standard input."""
    from autotune.cli.file_commands import explain_log

    explain_log(log, as_json)


@cli.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print shell completion. Use: eval "$(autotune completion bash)"."""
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
        from autotune.launch.secrets import redact

        click.echo(f"Error: {redact(str(error), {})}", err=True)
        code = BAD_INPUT if isinstance(error, InputError) else NOTHING_USABLE
    except click.Abort:
        code = INTERRUPTED
    sys.exit(code or 0)


def _interrupt(*_: object) -> None:
    """A second Ctrl-C ends the process at once. The servers' keepers clean up after that too."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt
