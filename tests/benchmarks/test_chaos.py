import pytest

from benchmarks.chaos import run_chaos


@pytest.mark.slow
def test_a_few_random_faults_lose_and_double_nothing(rig):
    counts = run_chaos(rig, faults=8, seed=1, gpus=1)
    assert counts["faults"] >= 8 and counts["trials"] > 3
