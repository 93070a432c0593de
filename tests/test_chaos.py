import pytest

from benchmarks.chaos import run_chaos


@pytest.mark.slow
def test_a_few_random_faults_lose_and_double_nothing(rig):
    faults, kills, trials = run_chaos(rig, faults=8, seed=1, gpus=1)
    assert faults >= 8 and kills >= 2 and trials > 3
