"""The commands that read a user's launch file or log."""

import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO

from autotune.cli.screen import print_json, print_table, say
from autotune.engine.advice import advise
from autotune.engine.causes import Cause
from autotune.engine.log import SERVING, read_log
from autotune.engine.removed import dead_settings
from autotune.engine.running_server import read_running
from autotune.launch.flags import render_flag
from autotune.launch.launch import Launch
from autotune.launch.read import parse_variables, read_launch
from autotune.launch.secret_signs import HIDDEN
from autotune.launch.secrets import redact, withhold_secrets
from autotune.launch.write import as_shell
from autotune.writing import check_output, write_output


def import_file(file: Path, service: str | None, variables: Iterable[str], as_json: bool) -> None:
    _show_launch(*read_launch(file, service, variables=parse_variables(variables)), as_json)


def import_running(which: str | None, output: Path | None, as_json: bool) -> None:
    if output:
        check_output(output, new=True)
    launch, notices = read_running(which)
    launch = withhold_secrets(launch)[0]
    if output:
        header = ["The launch of a running server, as `autotune import --running` read it.", *notices]
        write_output(output, as_shell(launch, header), 0o777)
        if launch.withheld:
            notices.append(f"The script takes these from your environment: {', '.join(launch.withheld)}.")
        notices.append(f"Stop that server to free its GPUs, and then: autotune run --from {shlex.quote(str(output))}")
    _show_launch(launch, notices, as_json)


def _show_launch(launch: Launch, notices: list[str], as_json: bool) -> None:
    notices += dead_settings(launch)
    container = launch.container
    if as_json:
        # For programs, so with every value as the file states it.
        reading = {
            "model": launch.model,
            "args": launch.args,
            "env": launch.env,
            "image": launch.image,
        }
        return print_json(reading | {"command": launch.command or ["vllm"], "notices": notices})
    launch = withhold_secrets(launch)[0]
    rows = [("model", launch.model), ("command", shlex.join(launch.command or ["vllm"]))]
    if container:
        rows += [("image", container.image), *(("mount", mount) for mount in container.mounts)]
        rows += [("first", step) for step in container.prelude.splitlines()]
    rows += [("flag", shlex.join(render_flag(name, value))) for name, value in launch.args.items()]
    rows += [
        ("env", f"{name}={value}") for name, value in (launch.env | dict.fromkeys(launch.withheld, HIDDEN)).items()
    ]
    print_table(rows)
    for notice in notices:
        say(f"Note: {notice}")


def explain_log(log: TextIO, as_json: bool) -> None:
    reading = read_log(log)
    failure, advice = reading.failure, advise(reading.failure, reading.facts)
    if failure is None and reading.stopped:
        advice = f"Nothing failed, and no setting is at fault: the server was told to stop while {reading.phase}."
    elif failure is None and reading.phase != SERVING:
        advice = f"The log shows no failure, and no server either: it ends while {reading.phase}. Give the whole of it."
    cause, evidence = (failure.cause, redact(failure.evidence, {})) if failure else (Cause.NONE, "")
    facts = reading.facts.model_dump(exclude_defaults=True)
    if as_json:
        return print_json(
            {"cause": cause.value, "evidence": evidence, "facts": facts, "advice": advice, "phase": reading.phase}
        )
    say(f"Cause: {cause}", bold=True)
    if evidence:
        say(f"Line:  {evidence}")
        say(f"While: {reading.phase}")
    say(f"Fix:   {advice}")
    if facts:
        say()
        print_table((name, str(value)) for name, value in facts.items())
