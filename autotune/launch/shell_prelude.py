"""The steps that a container's entry point takes before vLLM. They must run in each trial too."""

import re
from dataclasses import replace

from tree_sitter import Node

from autotune.launch.reading import Reading


def keep_prelude(command: Node, reading: Reading) -> None:
    """Add the text before this command to the launch that it was just found to start."""
    found, top = reading.found[-1], command
    if not (container := found.launch.container):
        return
    while top.parent:
        top = top.parent
        if top.type not in ("program", "list", "redirected_statement", "pipeline"):
            reading.refuse(found.line, "the entry point starts vLLM inside a block. Make it the last plain step.")
    before = (top.text or b"")[: command.start_byte - top.start_byte].decode().rstrip(" \\\n")
    steps = re.sub(r"(&&|;|\\)?\s*$", "", before)
    prelude = "\n".join(filter(None, [steps, container.prelude]))
    reading.found[-1] = replace(found, launch=found.launch.but(container=container.but(prelude=prelude)))
