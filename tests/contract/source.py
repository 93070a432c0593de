"""The Python source of one vLLM release, read as text and never imported."""

import ast
import functools
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

SOURCES = Path(__file__).parents[2] / ".vllm/sources"
_PLATFORMS = [f"--platform=manylinux{tag}_x86_64" for tag in ("1", "_2_28", "_2_31", "_2_35", "_2_39")]


def fetch(release):
    """The folder of a release's `vllm` package, unpacked from its wheel the first time."""
    if not (folder := SOURCES / release).exists():
        SOURCES.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=SOURCES) as draft:
            options = ["--quiet", "--no-deps", "--no-cache-dir", "--only-binary=:all:", "--python-version=3.12"]
            download = [sys.executable, "-m", "pip", "download", *options, *_PLATFORMS, "--dest", draft]
            subprocess.run([*download, f"vllm=={release}"], check=True)
            with zipfile.ZipFile(next(Path(draft).glob("*.whl"))) as wheel:
                wheel.extractall(draft, [name for name in wheel.namelist() if re.fullmatch(r"vllm/.*\.py", name)])
            Path(draft, "vllm").rename(folder)
    return folder


class Source:
    def __init__(self, folder, release):
        self.folder, self.minor = folder, int(release.split(".")[1])

    def read(self, pattern):
        return "\n".join(path.read_text() for path in sorted(self.folder.glob(pattern)))

    @functools.cached_property
    def messages(self):
        """All source text, with adjacent strings joined, and a 1 in the place of each value that is formatted in."""
        joined = re.sub(r'"\s*\n\s*f?"(?!")', "", self.read("**/*.py"))
        return re.sub(r"%[\d.]*[sdfr]|\{[\w(][^{}\n]*\}", "1", joined)

    @functools.cached_property
    def flags(self):
        """The engine's flags are spelled out, and the API server's are the fields of its dataclasses."""
        frontend = self.read("entrypoints/**/cli_args.py")
        spelled = re.findall(
            r'^\s*(?:\w+\.add_argument\(\s*)?"--([\w-]+)"', self.read("engine/arg_utils.py") + frontend, re.M
        )
        return {*spelled, *(name.replace("_", "-") for name in re.findall(r"^    (\w+): ", frontend, re.M))}

    def definition(self, files, name):
        """The text of the class or assignment whose name matches, at the top level of these files."""
        for path in sorted(self.folder.glob(files)):
            if re.search(rf"^(class )?{name}\b", text := path.read_text(), re.M):
                for node in ast.parse(text).body:
                    defined = getattr(node, "name", "") or "".join(map(ast.unparse, getattr(node, "targets", [])))
                    if re.fullmatch(name, defined):
                        return ast.get_source_segment(text, node)
        return ""
