"""Real text of any length, for speculation, whose gain depends on the text.

A few paragraphs of everyday prose are built in. Python's own manual and library, which every install has, supply the
rest of the prose and the code.
"""

import itertools
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics

PROSE = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8")
_LETTERS_A_TOKEN = 12
"""The letters of text for each token of the longest prompt. A third would do, but prompts start at different places."""


def natural_texts(longest_prompt: int) -> list[str]:
    """One text of prose, and one of code."""
    letters = max(longest_prompt * _LETTERS_A_TOKEN, len(PROSE))
    return [_first(letters, itertools.chain([PROSE], dict.fromkeys(topics.values()), _modules())), code_text(letters)]


def code_text(letters: int) -> str:
    return _first(letters, _modules())


def _modules() -> Iterable[str]:
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return (path.read_text(encoding="utf-8", errors="replace") for path in paths)


def _first(letters: int, parts: Iterable[str]) -> str:
    text = ""
    for part in parts:
        if len(text := f"{text}{part}\n\n") >= letters:
            break
    return text[:letters]
