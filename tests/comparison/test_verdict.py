"""The rule of `compare`, on simulated boots."""

import pytest

from benchmarks.comparing import one, simulate


@pytest.mark.slow
def test_equal_launches_are_never_called_worse_and_slower_ones_are():
    assert 1 not in {one(seed, 1)[1] for seed in range(8)}
    assert {one(seed, 0.85)[1] for seed in range(8)} == {1}


def test_it_stops_as_soon_as_the_answer_is_clear_and_keeps_to_the_budget():
    assert len(simulate(0, 0.4, 0.02, 3600).b.boots) == 1
    # One slow boot of an equal launch can look like this.
    assert len(simulate(0, 0.65, 0.02, 3600).b.boots) == 2
    close = simulate(0, 0.97, 0.04, 1500)
    assert len(close.a.boots) == len(close.b.boots) > 2 and close.b.state.progress.spent <= 1500
