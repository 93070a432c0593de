"""vLLM's own YAML configuration, as `vllm serve --config` turns it into flags."""

import re
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.files import suggestion
from autotune.launch.flags import flag_name, parse_flags, render_flag
from autotune.launch.launch import Launch
from autotune.launch.reading import Reading, line_of

_FLAGS = Path(__file__).with_name("vllm_flags.txt")


def config_words(config: dict[Any, Any]) -> list[str]:
    """A config's keys as command-line words. Unlike vLLM, this honours `key: false`, which is what its author meant."""
    words = []
    for key, value in config.items():
        name = flag_name(str(key).strip().lower())
        if value not in (None, []) and not (value is False and name.startswith("no-")):
            words += render_flag(name, value)
    return words


def config_launch(documents: list[Any], path: Path, notices: list[str]) -> Launch:
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise InputError(f"{path} is not a vLLM configuration, a compose file or a Kubernetes manifest.")
    try:
        model, args = parse_flags(config_words(documents[0]))
    except TypeError:
        raise InputError(f"{path} has a value that vLLM cannot take as a flag. Put it in quotes.") from None
    notices += [
        f"vLLM ignores `{key}: false` in a config file. It is taken as meant, and exported as `no-{key}: true`."
        for key, value in documents[0].items()
        if value is False and re.match("enable|async", str(key))
    ]
    return Launch(model=model, args=args)


def check_is_config(document: dict[Any, Any], text: str, reading: Reading) -> None:
    """Refuse YAML whose keys are not vLLM's flags.

    A newer vLLM has flags that the list lacks. So a few keys that look like flags may stand among those that only vLLM
    has; the installed vLLM judges them before a study begins.
    """
    flags = set(_FLAGS.read_text().split())
    names = {key: flag_name(str(key).strip().lower()).partition(".")[0].removeprefix("no-") for key in document}
    unknown = [key for key, name in names.items() if name not in flags]
    telling = [name for name in names.values() if name in flags and "-" in name]
    foreign = [key for key in unknown if "-" not in names[key] or len(unknown) > len(telling)]
    for key in [*foreign, *(key for key in document if key == "model" and isinstance(document[key], dict | list))]:
        reading.refuse(
            line_of(text, f"{key}:"),
            f"`{str(key)[:60]}` is no flag of vLLM in this form, so this is not vLLM's configuration, nor any other "
            f"launch file that autotune reads.{suggestion(names[key][:60], flags - {'model'})}",
        )
    for key in unknown:
        reading.notice(line_of(text, f"{key}:"), f"`{key}` is taken for a flag of a newer vLLM.")
