import itertools
import random
from statistics import fmean, quantiles

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill.report.figures import Comparison, Scores, TreeFigures
from rollmill.report.headline import headline
from rollmill.report.page import axis_over
from rollmill.report.statistics import Cluster, accuracy_interval, paired_difference, pass_at_k


def difference(up, down, same):
    changes = [1] * up + [-1] * down + [0] * same
    return paired_difference([Cluster(change, 1) for change in changes], improved=up, worsened=down)


@pytest.mark.parametrize("correct, k", list(itertools.product(range(6), range(1, 6))))
def test_pass_at_k_is_the_mean_over_every_subset(correct, k):
    subsets = itertools.combinations([True] * correct + [False] * (5 - correct), k)
    assert pass_at_k(5, correct, k) == pytest.approx(fmean(map(any, subsets)))


def test_the_accuracy_interval_is_wilsons_and_widens_for_paraphrases():
    alone = accuracy_interval([Cluster(1, 1)] * 50 + [Cluster(0, 1)] * 50)
    assert alone == pytest.approx((0.404, 0.596), abs=0.001)
    assert accuracy_interval([Cluster(5, 5)] * 50 + [Cluster(0, 5)] * 50) == pytest.approx(alone)
    assert accuracy_interval([Cluster(0, 1)] * 10) == pytest.approx((0, 0.2775), abs=0.0001)


@given(st.lists(st.tuples(st.integers(0, 16), st.integers(1, 5)), min_size=1))
def test_the_accuracy_interval_holds_the_mean(drawn):
    clusters = [Cluster(sixteenths / 16 * size, size) for sixteenths, size in drawn]
    low, high = accuracy_interval(clusters)
    assert 0 <= low <= sum(c.total for c in clusters) / sum(c.size for c in clusters) <= high <= 1


def test_the_bootstrap_matches_one_done_the_long_way():
    chance = random.Random(1)
    sizes = [chance.randint(1, 4) for _ in range(60)]
    clusters = [Cluster(size * chance.choice([-1, 0, 0, 0.5, 1]), size) for size in sizes]
    draws = (chance.choices(clusters, k=len(clusters)) for _ in range(4000))
    cuts = quantiles([sum(c.total for c in each) / sum(c.size for c in each) for each in draws], n=40)
    found = paired_difference(clusters, improved=0, worsened=0)
    assert found.interval == pytest.approx((cuts[0], cuts[-1]), abs=0.015)


@pytest.mark.parametrize(
    "up, down, same, finding",
    [
        (30, 10, 160, "better"),
        (10, 30, 160, "worse"),
        (12, 10, 178, "cannot_tell"),
        (3, 0, 0, "cannot_tell"),  # the bootstrap alone would be certain
        (5, 0, 195, "cannot_tell"),
        (6, 0, 194, "better"),
        (0, 0, 20, "cannot_tell"),
        (0, 0, 200, "no_gain"),
        (20, 22, 1958, "no_gain"),
    ],
)
def test_findings(up, down, same, finding):
    assert difference(up, down, same).finding == finding


def test_the_p_value_is_mcnemars_and_the_detectable_difference_follows_the_standard_error():
    found = difference(8, 2, 90)
    assert found.p_value == pytest.approx(2 * (1 + 10 + 45) / 2**10, abs=0.01)
    assert found.detectable == pytest.approx(2.8 * ((0.1 - 0.06**2) / 100) ** 0.5, rel=0.03)
    assert (difference(0, 0, 200).detectable, difference(3, 0, 0).detectable) == (8 / 200, None)


@pytest.mark.parametrize(
    "before, changes, title, remark",
    [
        ("round0", {"round1": (30, 10, 160)}, "Round 1 helped.", "+10.0 points"),
        ("round1", {"round2": (10, 30, 160)}, "Round 2 made it worse.", "one seed"),
        ("base", {"round0": (0, 0, 200)}, "The warm start brought no gain.", "no task's score changed"),
        ("round0", {"round1": (3, 0, 0)}, "This run cannot tell whether round 1 helped.", "chance could"),
        ("round0", {"round1-a": (9, 0, 9), "round1-b": (0, 9, 9)}, "Whether round 1 helped depends", "arm b"),
        ("round0", {"round1-a": (0, 0, 200), "round1-b": (9, 8, 183)}, "No arm of round 1 shows", "arm a"),
    ],
)
def test_headlines(before, changes, title, remark):
    scores = Scores(tasks=200, accuracy=0.5, reward=0.5, vote=0.5, oracle=0.5, pass_at_k={})
    where = {"split": "dev", "greedy": True}
    rest = {"arm": None, "interval": (0, 1), "accuracy_of_all": 0.5, "stages": [], "by": {}, "pair_sets": []}
    trees = [
        TreeFigures(tree=name, round=name, scores=scores, **where, **rest) for name in (before, *changes)
    ]
    steps = [
        Comparison(kind="previous", round=name, against=before, **where, **vars(difference(*counts)))
        for name, counts in changes.items()
    ]
    found = headline(trees, steps, [])
    assert found.title.startswith(title)
    assert remark in " ".join(found.details)


@given(st.lists(st.tuples(st.floats(-1, 1), st.floats(-1, 1))))
def test_an_axis_holds_zero_and_every_value(intervals):
    axis = axis_over(intervals)
    assert 0 in axis.ticks and 2 <= len(axis.ticks) <= 6
    assert all(0 <= float(axis.at(end)[:-1]) <= 100 for interval in intervals for end in interval)
