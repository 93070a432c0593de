"""What a launch takes from the shell that autotune runs in. It shapes every boot, so the study records it."""

import os
import shutil
from pathlib import Path

from pydantic import Field

from autotune.engine.environment import API_KEY, NOT_FOR_TRIALS, QUIET_AND_LOCAL
from autotune.launch.launch import Launch
from autotune.launch.paths import with_absolute_paths
from autotune.launch.secret_signs import is_harmless
from autotune.launch.variables import bears_on_vllm, is_setting
from autotune.record import Record


class Inherited(Record):
    settings: dict[str, str] = Field(default_factory=dict)
    """The variables that become part of the launch, and hold for the whole study."""
    of_host: dict[str, str] = Field(default_factory=dict)
    """The variables for search paths and model downloads. Like vLLM itself, they are taken anew on each run."""
    unstored: tuple[str, ...] = ()
    """The variables whose values may be secret, which are taken anew too."""
    program: str = ""
    """The absolute path of the launch's command, as found on `PATH`."""


def read_inherited(launch: Launch) -> Inherited:
    """Read what the launch inherits from this shell. A container gets only the variables that its launch passes on."""
    inside, overridden = launch.container, {*launch.env, *launch.withheld, *NOT_FOR_TRIALS, *QUIET_AND_LOCAL}
    names = sorted(inside.passed_env if inside else filter(bears_on_vllm, os.environ))
    given = {name: os.environ[name] for name in names if name in os.environ and name not in overridden}
    harmless = {name: value for name, value in given.items() if is_harmless(name, value)}
    values = with_absolute_paths(Launch(env=harmless, container=inside), [launch.directory or "."]).env
    of_host = {name: value for name, value in values.items() if not (inside or is_setting(name))}
    program = (launch.command or ["vllm"])[0]
    found = None if inside or "/" in program else shutil.which(program, path=launch.env.get("PATH"))
    return Inherited(
        settings={name: value for name, value in values.items() if name not in of_host},
        of_host=of_host,
        unstored=[name for name in given if name not in harmless],
        program=os.path.abspath(found) if found else "",
    )


def with_inherited(launch: Launch, inherited: Inherited, secrets: dict[str, str]) -> Launch:
    """The launch with the shell's settings as its own. Of the secrets that it hands on, it needs those that it had."""
    inside, withheld = launch.container, set(launch.withheld)
    if inside:
        withheld -= {name for name in inside.passed_env if name not in secrets}
        inside = inside.but(passed_env=tuple(name for name in inside.passed_env if name not in inherited.settings))
    elif os.environ.get(API_KEY):
        withheld.add(API_KEY)
    return launch.but(env=inherited.settings | launch.env, container=inside, withheld=tuple(sorted(withheld)))


def with_install(launch: Launch, inherited: Inherited) -> Launch:
    """The launch with its program's full path and the host's variables, so that any shell starts the same vLLM."""
    if inherited.program:
        # A virtual environment also holds the tools that vLLM builds its kernels with.
        script = Path(inherited.program).with_name("activate")
        activate = launch.activate or str(script) * (script.is_file() and (script.parents[1] / "pyvenv.cfg").is_file())
        launch = launch.but(command=(inherited.program, *launch.command[1:]), activate=activate)
    return launch.but(env=inherited.of_host | launch.env)
