"""What a container's entry point does to the variables of a trial."""

import pytest

from autotune.engine.deployment import Deployment
from autotune.errors import InputError
from autotune.launch.container_command import overwrites_variable
from autotune.launch.launch import Container, Launch
from autotune.launch.write import as_docker
from autotune.study.setup.plan import make_problem
from benchmarks.simulation.scenarios import SCENARIOS, pose


def test_a_variable_that_the_entry_point_overwrites_is_not_tuned():
    prelude = 'export A=1 B="${B:-2}" && python3 fix.py C=3\n# export D=4\nexport E_LONG=$E'
    definition, problem = pose(SCENARIOS["tight cache"], 0, tune={f"env.{name}": [5, 6] for name in "ABCDE"})
    launch = definition.launch.but(container=Container(image="vllm", prelude=prelude))
    space = make_problem(definition, Deployment(**dict(problem.deployment) | {"launch": launch}), []).space
    assert list(space.knobs) == ["env.B", "env.C", "env.D", "env.E"] and "entry point" in space.left_out[0].reason


@pytest.mark.parametrize(
    ("prelude", "overwrites"),
    [
        ("X=1", True),
        ('cd /app && X="a b"; ls', True),
        ("if true; then\n  Y=2 X=1\nfi", True),
        ("declare -x X=1", True),
        ("X=", True),
        ('export X="--fast $X"', False),
        ("X+=1", False),
        ("X=1 python3 fix.py", False),
        ("cat > notes <<END\nX=1\nEND", False),
    ],
)
def test_an_assignment_overwrites_a_trials_variable_even_without_export(prelude, overwrites):
    assert overwrites_variable(Container(image="vllm", prelude=prelude), "X") is overwrites


@pytest.mark.parametrize(("image", "named"), [("vllm/vllm-openai:v0.35.0", False), ("example/vllm:26.05-py3", True)])
def test_an_export_names_vllm_unless_the_image_is_known_to_start_it(image, named):
    assert ("--entrypoint vllm" in as_docker(Launch(model="m", container=Container(image=image)))) == named


def test_a_count_of_gpus_that_is_no_number_is_refused():
    with pytest.raises(InputError, match="asks for 'two' GPUs"):
        as_docker(Launch(model="m", container=Container(image="i", gpus="count=two")))
