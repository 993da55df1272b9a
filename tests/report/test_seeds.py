"""Arms that were trained with several seeds, and the number of comparisons."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from rollmill.cli.app import app
from rollmill.core.plan import RolloutSet, Round
from rollmill.report import statistics
from rollmill.report.figures import read_summary
from rollmill.report.headline import headline
from rollmill.report.statistics import adjusted, compare_rounds, seed_luck, swapped
from rollmill.report.terminal import print_summary
from support.worked_run import rounds

TASKS = [str(number) for number in range(400)]


def solving(*counts):
    return {seed: {task: float(int(task) < count) for task in TASKS} for seed, count in enumerate(counts)}


def compared(old, new, kind="arms"):
    return compare_rounds(
        kind, RolloutSet(Round(1, "b"), "dev"), Round(1, "a"), old, new, {t: t for t in TASKS}
    )


@pytest.fixture(scope="module")
def seeded(tmp_path_factory):
    solved = {
        "round0": 10,
        "round1-a.seed1": 30,
        "round1-a.seed2": 31,
        "round1-b.seed1": 10,
        "round1-b.seed2": 11,
    }
    return rounds(
        tmp_path_factory.mktemp("seeds"), {name: range(n) for name, n in solved.items()}, tasks=50
    ).output


def test_seeds_are_pooled_and_the_run_ends_in_its_answer(seeded, capsys):
    summary = read_summary(seeded)
    assert [(each.round, each.against) for each in summary.comparisons] == [
        ("round1-a", "round0"),
        ("round1-b", "round0"),
        ("round1-b", "round1-a"),
    ]
    arms = summary.comparisons[-1]
    assert (arms.by_seed, arms.against_by_seed) == ({1: 0.2, 2: 0.22}, {1: 0.6, 2: 0.62})
    assert (arms.difference, arms.finding, summary.headline.finding) == (-0.4, "worse", "better")
    assert summary.headline.tree == "round1-a.seed1/dev.greedy"
    print_summary(seeded)
    assert (
        capsys.readouterr().out.splitlines()[-1].startswith("Over 2 seeds, arm a beat b by +40.0 points (95%")
    )
    assert "to 61.0% (seed 1: 60.0%, seed 2: 62.0%) in arm a" in summary.headline.details[0]
    assert "By seed: 20.0%, 22.0% against 60.0%, 62.0%" in (seeded / "report.html").read_text()


def test_compare_pools_seeds_and_lends_their_spread_to_a_run_with_one(seeded, tmp_path):
    lone = rounds(tmp_path, {"round0": range(10), "round1-a": range(20)}, tasks=50).output
    arguments = ["compare", str(lone), str(seeded)]
    _, found = json.loads(CliRunner().invoke(app, [*arguments, "--format", "json"]).stdout)
    assert (found["round"], found["difference"]) == ("round1-a", 0.21)
    assert (found["by_seed"], found["against_by_seed"]) == ({"1": 0.6, "2": 0.62}, {"100": 0.4})
    assert found["interval"][0] < 0  # two seeds say little of a third
    text = CliRunner().invoke(app, arguments).stdout
    assert "40.0% in A and 61.0% (seed 1: 60.0%, seed 2: 62.0%) in B" in text
    assert "--tree round1-a.seed1/dev.greedy" in text


def test_show_takes_an_arm_without_its_seed(seeded):
    for name in ("round1-a", "round1-a/dev.greedy"):
        shown = CliRunner().invoke(app, ["show", "-r", str(seeded), "--tree", name], catch_exceptions=False)
        assert "round1-a.seed2/dev.greedy" in shown.stdout


@pytest.mark.parametrize(
    ("levels", "title"),
    [
        ((200, 200, 260), "arm c beat a and b"),
        ((260, 200, 259), "arm a beat b, and this run cannot tell it from c"),
        ((200, 201, 200), "this run cannot tell arm b, which scored highest, from a or c"),
    ],
)
def test_the_best_of_three_arms_is_set_against_the_others(seeded, levels, title):
    scores = {Round(1, arm): solving(n, n + 1, n + 2) for arm, n in zip("abc", levels, strict=True)}
    like = read_summary(seeded).trees[0]
    trees = [like] + [
        replace(
            like, round=replace(arm, seed=seed).name, seed=seed, scores=replace(like.scores, accuracy=mean)
        )
        for arm, own in scores.items()
        for seed, mean in statistics.seed_means(own, TASKS).items()
    ]
    scores, clusters = {Round(0): {None: solving(80)[0]}} | scores, {task: task for task in TASKS}
    found = [
        compare_rounds(kind, RolloutSet(b, "dev", greedy=True), a, scores[a], scores[b], clusters)
        for a, b in itertools.combinations(scores, 2)
        for kind in ["arms" if a.arm else "previous"]
    ]
    told = headline(trees, found, [])
    assert told.title == f"Over 3 seeds, {title}."
    assert len(told.details) == 3 + 3 + 1


def test_the_same_gain_is_a_finding_only_if_the_seeds_agree():
    steady, lucky = (
        compared(solving(200, 201, 202), solving(*new)) for new in ((240, 241, 242), (200, 203, 320))
    )
    assert [steady.difference, lucky.difference] == pytest.approx([0.1, 0.1])
    assert (steady.finding, lucky.finding) == ("better", "cannot_tell")
    assert lucky.interval[0] < 0 < steady.interval[0]


def test_a_seed_is_compared_with_its_own_earlier_round():
    assert compared(solving(100, 200, 300), solving(140, 241, 342), "previous").finding == "better"


def test_the_seeds_luck_is_welchs():
    assert seed_luck([1, 2, 3], [4, 5, 6]) == (pytest.approx((2 / 3) ** 0.5), 4)
    assert seed_luck([1, 2, 3], [0, 2, 4]) == (pytest.approx((5 / 3) ** 0.5), 2)
    assert seed_luck([1, 2, 3], []) == (pytest.approx((1 / 3) ** 0.5), 2)
    assert seed_luck([1], [2]).error == seed_luck([1, 1], []).error == 0


def test_findings_allow_for_their_number_and_the_main_one_pays_least():
    one = replace(compared(solving(200), solving(240)), p_value=0.02)
    assert [each.finding for each in adjusted([one] * 2)] == ["better"] * 2
    assert [each.adjusted_p_value for each in adjusted([one] * 5)] == [0.1] * 5
    main, *others = adjusted([replace(one, kind="first"), *[one] * 4], lambda each: each.kind == "first")
    assert (main.adjusted_p_value, main.finding) == (0.04, "better")
    assert {(each.adjusted_p_value, each.finding) for each in others} == {(0.08, "cannot_tell")}
    assert adjusted([one, *[compared(solving(200), solving(200))] * 4])[0].finding == "better"
    assert swapped(main).finding == "worse" and swapped(swapped(main)) == main


@pytest.mark.parametrize("other_spread", [0.1, 0.03])
def test_seeds_that_differ_without_an_effect_seldom_give_a_finding(other_spread, monkeypatch):
    monkeypatch.setattr(statistics, "RESAMPLES", 1000)
    random, pooled, single = np.random.default_rng(0), 0, 0
    for _ in range(runs := 150):
        start = {None: solving(200)[0]}
        a, b = (solving(*400 * random.normal(0.5, spread, 3)) for spread in (0.1, other_spread))
        run = [compared(start, a, "previous"), compared(start, b, "previous"), compared(a, b)]
        pooled += any(
            each.finding in ("better", "worse") for each in adjusted(run, lambda c: c.kind == "arms")
        )
        single += compared({0: a[0]}, {0: b[0]}).finding in ("better", "worse")
    assert pooled <= 0.05 * runs < 0.5 * runs < single
