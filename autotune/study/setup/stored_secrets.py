"""Finding the secrets of a launch again, since no study stores them."""

import contextlib
import os
from collections.abc import Collection

from autotune.engine.environment import API_KEY, NOT_FOR_TRIALS
from autotune.errors import InputError
from autotune.launch.launch import Launch
from autotune.launch.secrets import check_secrets, withhold_secrets
from autotune.study.setup.definition import Defined, Definition


def with_environment(defined: Defined) -> Defined:
    """The definition with the secrets that its launch leaves to the environment."""
    return defined._replace(secrets=_from_environment(defined.definition) | defined.secrets)


def check_has_secrets(launch: Launch, secrets: dict[str, str], began_with: Collection[str] | None = None) -> None:
    """Refuse by name a secret that the launch needs. A study that goes on needs those that it `began_with`."""
    handed_on = launch.container.passed_env if launch.container else ()
    needed = set(launch.withheld).difference(handed_on) if began_with is None else set(began_with)
    check_secrets(needed.difference(NOT_FOR_TRIALS), secrets)


def _from_environment(definition: Definition) -> dict[str, str]:
    launch = definition.launch
    names = launch.withheld if launch.container else (*launch.withheld, API_KEY)
    return {name: os.environ[name] for name in names if name in os.environ}


def recover_secrets(definition: Definition) -> dict[str, str]:
    """The values of the launch's secrets, from its file or else from the environment. No study stores them."""
    secrets = _from_environment(definition)
    if definition.launch.withheld and definition.source:
        with contextlib.suppress(InputError):
            secrets |= withhold_secrets(definition.read_source())[1]
    return secrets
