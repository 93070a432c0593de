"""Finding the secrets of a launch again, since no study stores them."""

import contextlib
import os

from autotune.engine.environment import NOT_FOR_TRIALS
from autotune.errors import InputError
from autotune.launch.secrets import withhold_secrets
from autotune.study.setup.definition import Defined, Definition
from autotune.study.state import State


def with_environment(defined: Defined) -> Defined:
    """It adds the secrets that the launch leaves to the environment."""
    return defined._replace(secrets=_from_environment(defined.definition) | defined.secrets)


def check_secrets(state: State, secrets: dict[str, str]) -> None:
    stored = state.progress.secrets
    needed = set(state.definition.launch.withheld if stored is None else stored).difference(NOT_FOR_TRIALS)
    if missing := sorted(needed - secrets.keys()):
        raise InputError(
            f"This study's launch needs {', '.join(missing)}, which is secret and so was not stored. "
            "Set it in the environment, or go on with the `autotune run` command that began the study."
        )


def _from_environment(definition: Definition) -> dict[str, str]:
    return {name: os.environ[name] for name in definition.launch.withheld if name in os.environ}


def recover_secrets(definition: Definition) -> dict[str, str]:
    """They are not stored: take them from the launch file again, or else from the environment."""
    secrets = _from_environment(definition)
    if definition.launch.withheld and definition.source:
        with contextlib.suppress(InputError):
            secrets |= withhold_secrets(definition.read_source())[1]
    return secrets
