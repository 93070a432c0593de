"""Spelling knobs for the installed vLLM."""

from autotune.engine.deployment import Deployment
from autotune.engine.install import Install, parse_help
from autotune.engine.spelling import launch_with
from benchmarks.simulation.scenarios import SCENARIOS, pose
from tests.rig import DATA

CAPTURED = DATA / "captured"


def deployment_with(help_file, scenario, without=()):
    base = pose(SCENARIOS[scenario], 0)[1].deployment
    flags = {name: flag for name, flag in parse_help((CAPTURED / help_file).read_text()).items() if name not in without}
    return Deployment(**dict(base) | {"install": Install(version="any", flags=flags)})


def test_knobs_are_spelled_for_the_install():
    marlin = {"linear-backend": "marlin"}
    assert launch_with(deployment_with("v026_help.txt", "tight cache"), marlin).env == {
        "VLLM_TEST_FORCE_FP8_MARLIN": "1"
    }
    assert launch_with(deployment_with("v035_help.txt", "tight cache"), marlin).env == {}
    old = launch_with(
        deployment_with("v026_help.txt", "left on eager", without=marlin), {"linear-backend": "flashinfer_cutlass"}
    )
    assert old.env == {"VLLM_NVFP4_GEMM_BACKEND": "flashinfer-cutlass"} and "linear-backend" not in old.args
    newest = deployment_with("v035_help.txt", "tight cache")
    assert newest.install.flags["enable-prefix-caching"].negatable and 0.97 < newest.shape({}).share < 1
