"""What a container runs, and where its paths are on the host."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import is_dataclass

from autotune.launch.launch import Container, Launch
from autotune.launch.shell import tree
from autotune.launch.shell.parser import parse


def entry_words(launch: Launch, explicit: bool = False) -> list[str]:
    """The entry point up to `serve`. Unless `explicit`, it is empty for the official image, whose own will do."""
    command = list(launch.command) or ["vllm"]
    if launch.container and launch.container.prelude:
        return ["bash", "-c", f'{launch.container.prelude}\nexec {shlex.join(command)} "$@"', "--"]
    official = launch.container and re.search(r"(^|/)vllm/vllm-openai\b", launch.container.image)
    return command if explicit or launch.command or not official else []


def overwrites_variable(container: Container, name: str) -> bool:
    """Whether the entry point sets a value of its own, and not one built on what the container was given.

    It needs no `export` for that: a variable that came from the environment is exported already.
    """
    own_value = re.compile(rf"{re.escape(name)}=(?!.*\$\{{?{re.escape(name)}\b)", re.DOTALL)
    return any(own_value.match(assignment) for assignment in _lasting_assignments(parse(container.prelude)))


def _lasting_assignments(node: object) -> Iterator[str]:
    if isinstance(node, tree.Command):
        yield from (part.source for part in node.words or node.assignments if isinstance(part, tree.Assignment))
    elif isinstance(node, tuple) or (is_dataclass(node) and not isinstance(node, tree.Subshell | tree.Word)):
        for child in node if isinstance(node, tuple) else vars(node).values():
            yield from _lasting_assignments(child)
