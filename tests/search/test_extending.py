"""An objective and a knob are each added in one place, as docs/architecture.md shows."""

import re
import subprocess
import sys

import pytest

from autotune import priors
from tests.rig import ROOT

STUDY = """
import autotune
space = ["max-num-seqs=1,8", "mamba-cache-dtype=default,float16", "enable-eplb=false,true"]
load = {"prompt_tokens": 16, "output_tokens": 32, "concurrency": 8, "requests": 8}
options = {"args": "--max-num-seqs 1", "objective": "first_token", "tune": space, "trials": 4, "out": "study"}
study = autotune.run_study(autotune.StudySpec(model="model", **options, **load))
print(study.best.args["max-num-seqs"], study.optuna.direction.name)
print(study.trials.dropna(subset="mamba-cache-dtype").lossy.unique().tolist())
print(autotune.open_study("study")._result.problem.space.left_out[0].reason)
"""


@pytest.mark.slow
def test_the_documented_objective_and_knobs_run_a_study(rig):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    output = subprocess.check_output([sys.executable, "-c", "".join([*examples, STUDY])], cwd=rig.folder, env=rig.env)
    assert output.decode().splitlines() == ["8 MINIMIZE", "[True]", "the model has no experts"]


def test_only_an_objectives_own_method_and_posterior_ask_which_it_is():
    asks = re.compile(
        r"""objective(\.name|\.option)? (==|!=|in|not in) [("']|isinstance\(\S*objective|objectives\.\w+ import"""
    )
    asking = {path.name for path in ROOT.glob("autotune/**/*.py") if asks.search(path.read_text())}
    assert asking == {"methods.py", "context_posterior.py"}


def test_every_first_guess_has_a_unit_and_a_source_and_is_used():
    code = "".join(path.read_text() for path in ROOT.glob("autotune/**/*.py"))
    table = {name: value for name, value in vars(priors).items() if name.isupper() and name[0] != "_"}
    assert [
        name for name, prior in table.items() if not (prior.unit and prior.source and f"priors.{name}" in code)
    ] == []
