import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill.core.soundness import advantages, floored


@given(st.lists(st.tuples(st.integers(-20, 20).map(lambda n: n / 10), st.booleans())), st.booleans())
def test_an_unsound_sample_is_never_raised_and_the_group_stays_centred(group, scale):
    rewards, sound = [each[0] for each in group], [each[1] for each in group]
    found = advantages(floored(rewards, sound), scale=scale)
    assert all(advantage <= 0 for advantage, is_sound in zip(found, sound, strict=True) if not is_sound)
    assert sum(found) == pytest.approx(0, abs=1e-9)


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
