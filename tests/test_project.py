"""The layers of the package, and the examples in the docs."""

import ast
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from autotune.cli.main import cli
from autotune.engine.causes import Cause

ROOT = Path(__file__).parents[1]
LAYERS = ["cli", "api", "report", "study", "search", "execution", "measure", "engine", "launch", "hardware"]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".") for alias in node.names)


def test_a_folder_imports_only_from_those_below_it():
    def depth(name):
        return LAYERS.index(name) if name in LAYERS else -1 if name.startswith("__") else len(LAYERS)

    for path in ROOT.glob("autotune/**/*.py"):
        own = depth(path.relative_to(ROOT / "autotune").parts[0].removesuffix(".py"))
        for top, *rest in imports_of(path):
            assert top not in (["autotune"] if "hooks" in path.parts else ["vllm", "torch"]), path
            assert top != "autotune" or depth(rest[0]) >= own, f"{path} imports {rest[0]}"


def test_help_imports_nothing_heavy():
    code = "import sys, autotune.cli.main; print({'optuna', 'pydantic', 'ray', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "line",
    [
        line
        for page in PAGES
        for block in blocks(page, "sh")
        for line in block.replace("\\\n", "").splitlines()
        if line.startswith("autotune ")
    ],
)
def test_commands_in_the_docs_parse(line):
    name, *words = shlex.split(line, comments=True)[1:]
    words = ["-" if word.endswith(".log") else word for word in words]
    assert cli.commands[name].make_context(name, words).params


def test_the_docs_name_every_option_and_cause():
    options, failures = ((ROOT / f"docs/{name}.md").read_text() for name in ("options", "failures"))
    flags = {
        flag
        for command in cli.commands.values()
        for param in command.params
        for flag in param.opts[:1]
        if flag[0] == "-"
    }
    assert [flag for flag in flags if flag not in options] == []
    assert [cause for cause in Cause if f"`{cause}`" not in failures] == []


def test_the_api_example_runs(rig):
    [example] = blocks(ROOT / "docs/api.md", "python")
    example = example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "model")
    output = subprocess.check_output([sys.executable, "-c", example], cwd=rig.folder, env=rig.env, text=True)
    assert "vllm serve" in output and "confirmed" in output


def test_completion_offers_options(rig):
    assert "_AUTOTUNE_COMPLETE" in rig.call("completion", "bash").stdout
    rig.env |= {"_AUTOTUNE_COMPLETE": "bash_complete", "COMP_WORDS": "autotune run --obj", "COMP_CWORD": "2"}
    assert "--objective" in rig.call().stdout
