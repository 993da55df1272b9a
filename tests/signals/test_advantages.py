import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill.signals.advantages import advantages


def test_a_worked_group():
    assert advantages([1, 0, 0, 0], scale=False) == [0.75, -0.25, -0.25, -0.25]
    assert advantages([1, 0, 0, 0], scale=True) == pytest.approx([1.5, -0.5, -0.5, -0.5])


@pytest.mark.parametrize("rewards", [[], [1.0], [0.1] * 3])
@pytest.mark.parametrize("scale", [False, True])
def test_a_constant_group_has_no_signal_at_all(rewards, scale):
    assert advantages(rewards, scale=scale) == [0.0] * len(rewards)


@given(st.lists(st.integers(0, 100).map(lambda n: n / 100), min_size=2).filter(lambda r: len(set(r)) > 1))
def test_scaled_advantages_have_mean_0_and_deviation_1(rewards):
    scaled = advantages(rewards, scale=True)
    assert (statistics.mean(scaled), statistics.stdev(scaled)) == pytest.approx((0, 1), abs=1e-9)
