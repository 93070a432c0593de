"""Markdown pages, such as a README, whose launch stands in a fenced block of code."""

import re
from collections.abc import Iterator
from pathlib import Path

from autotune.launch.reading import Reading

_FENCE = re.compile(r"([ \t]*)(`{3,}|~{3,})[ \t]*([\w-]*)[^`]*")
_LAUNCH = re.compile(r"vllm +serve|vllm\.entrypoints|vllm/vllm|(docker|podman) +run|^model:", re.MULTILINE)
_SETS_UP = re.compile(r"^(export +)?[A-Za-z_]\w*=|^(source|\.) ", re.MULTILINE)
_SHELLS = ("", "bash", "sh", "shell", "zsh", "console")


def is_markdown(path: Path, text: str) -> bool:
    named = path.suffix.lower()
    return named in (".md", ".markdown") or (named in ("", ".txt") and text[:2] != "#!" and "\n```" in f"\n{text}")


def launch_blocks(text: str, reading: Reading) -> Iterator[str]:
    """Each block that may start vLLM, on its own lines of the page, after the earlier blocks that set variables."""
    before = ""
    for start, language, code in _blocks(text, reading):
        reading.spend(start, 1 + (len(before) + start) / 10 + len(code) / 20)
        is_shell = language in _SHELLS and not re.search(r"^(services:|\[Service\]|apiVersion:|model:)", code, re.M)
        earlier = before * is_shell
        placed = earlier + "\n" * (start - earlier.count("\n")) + code
        if _LAUNCH.search(code) and language in (*_SHELLS, "yaml", "yml", "ini", "systemd", "text"):
            if earlier:
                reading.notice(start + 1, "the earlier blocks that set variables are read before this one.")
            yield placed
        elif is_shell and _SETS_UP.search(code):
            before = placed


def _blocks(text: str, reading: Reading) -> Iterator[tuple[int, str, str]]:
    """The line of each opening fence, its language, and its code without prompts."""
    opening, start, code = None, 0, list[str]()
    for number, line in enumerate(text.split("\n"), 1):
        reading.spend(number, 0.1)
        if opening is None:
            opening, start, code = _FENCE.fullmatch(line[:200]), number, []
        elif line.strip().startswith(opening[2]) and not line.strip(" \t`~"):
            yield start, opening[3].lower(), "".join(code)
            opening = None
        else:
            code.append(line.removeprefix(opening[1]).removeprefix("$ ") + "\n")
    if opening:
        reading.refuse(start, "this Markdown block of code is not closed. Add its closing fence.")
