"""vLLM's own YAML configuration, as `vllm serve --config` turns it into flags."""

from typing import Any

from autotune.launch.flags import flag_name, render_flag


def config_words(config: dict[Any, Any]) -> list[str]:
    """Unlike vLLM, this honours `key: false`, which is what its author meant."""
    words = []
    for key, value in config.items():
        name = flag_name(str(key).strip().lower())
        if value not in (None, []) and not (value is False and name.startswith("no-")):
            words += render_flag(name, value)
    return words
