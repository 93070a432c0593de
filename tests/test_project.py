"""The layers of the package, and its start-up."""

import ast
import graphlib
import subprocess
import sys

from tests.rig import ROOT

LAYERS = [
    "cli",
    "api",
    "sweep",
    "comparison",
    "report",
    "study",
    "search",
    "execution",
    "measure",
    "engine",
    "launch",
    "hardware",
]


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


def test_no_files_import_each_other_in_a_circle():
    """Imports for type checking count too."""
    paths = (path for path in ROOT.glob("autotune/**/*.py") if path.stem != "__init__")
    files = {path.relative_to(ROOT).with_suffix("").parts: path for path in paths}
    graph = {
        module: {name for parts in imports_of(path) for name in (tuple(parts), tuple(parts[:-1])) if name in files}
        for module, path in files.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(files)


def test_help_imports_nothing_heavy():
    code = "import sys, autotune.cli.main; print({'optuna', 'pydantic', 'ray', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_completion_offers_options(rig):
    assert "_AUTOTUNE_COMPLETE" in rig.call("completion", "bash").stdout
    rig.env |= {"_AUTOTUNE_COMPLETE": "bash_complete", "COMP_WORDS": "autotune run --obj", "COMP_CWORD": "2"}
    assert "--objective" in rig.call().stdout
