import itertools
import json
import random
from collections import Counter
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill.core.config.environments import Grading
from rollmill.environments.sql import grader, rules
from rollmill.environments.sql.databases import content_digests, locate
from rollmill.environments.sql.executor import Executor
from rollmill.environments.sql.rules import summarise
from rollmill.environments.sql.standard import match_in_any_order, match_in_order
from support.shop import make_database, sql_task

CELLS = st.sampled_from([None, 0, -0.0, 1, 1.0, "1", "", b"1", 0.5, 2**53 + 1, float(2**53), 1e300, "\u02cb"])


def tables(cells, width):
    return st.lists(st.tuples(*[cells] * width), min_size=1, max_size=5)


@st.composite
def near_copies(draw, cells=CELLS):
    """A table, and the same with rows and columns shuffled, and perhaps one column shuffled on its own."""
    gold = draw(tables(cells, draw(st.integers(1, 4))))
    columns = draw(st.permutations(list(zip(*draw(st.permutations(gold)), strict=True))))
    if draw(st.booleans()):
        columns[0] = draw(st.permutations(columns[0]))
    return gold, list(zip(*columns, strict=True))


def execution(rows):
    return summarise(tuple("c" * len(rows[0])), [rows[:2], rows[2:]], unstable=False)


@given(near_copies() | near_copies(st.integers(0, 1)))
def test_column_matching_agrees_with_trying_every_order(pair):
    gold, answer = pair
    orders = [
        [tuple(row[i] for i in order) for row in answer]
        for order in itertools.permutations(range(len(gold[0])))
    ]
    assert match_in_order(gold, answer) == (gold in orders)
    assert match_in_any_order(gold, answer) == (Counter(gold) in map(Counter, orders))


@given(near_copies() | st.tuples(tables(CELLS, 1), tables(CELLS, 2) | tables(CELLS, 1)), st.booleans())
def test_scoring_from_summaries_equals_scoring_from_rows(pair, ordered):
    gold, answer = pair
    text = "select 1 order by 1" * ordered
    for rule in ("bird", "spider", "soft_f1"):
        score = rules.score(rule, text, execution(gold), execution(answer))
        assert score == rules.score_rows(rule, text, gold, answer)
        assert 0 <= score.reward <= 1


@given(tables(CELLS, 2))
def test_whole_floats_and_repeats_leave_the_digest_alone(rows):
    respelled = [tuple(float(cell) if cell in (0, 1) else cell for cell in row) for row in rows]
    assert execution(rows).set_digest == execution(respelled[::-1] + rows).set_digest


def test_a_wide_result_is_matched_without_trying_every_order():
    draw = random.Random(0)
    columns = [draw.sample([0, 1] * 10, 20) for _ in range(12)] + [[None] * 20] * 500
    gold = list(zip(*columns, strict=True))
    assert rules.spider_match(gold, [row[::-1] for row in gold[::-1]], ordered=False)
    identity = [tuple(int(row == column) for column in range(100)) for row in range(100)]
    assert match_in_any_order(identity + identity[:1], identity + identity[-1:])


@pytest.mark.slow
def test_tables_built_to_defeat_the_search_are_too_large():
    def rings(*sizes):
        starts = itertools.accumulate((0, *sizes[:-1]))
        edges = [
            (at + i, at + (i + 1) % size) for at, size in zip(starts, sizes, strict=True) for i in range(size)
        ]
        return [tuple(int(column in edge) for column in range(sum(sizes))) for edge in edges]

    assert rules.score_rows("spider", "", rings(*[3] * 20), rings(*[3] * 18, 6)).status == "too_large"


def test_spider_inherits_its_graders_view_of_whole_floats_in_wide_rows():
    assert rules.spider_match([(2, 30)], [(2.0, 30)], ordered=False)
    assert not rules.spider_match([(1, 10)], [(1.0, 10)], ordered=False)


def test_repeating_a_right_column_raises_only_the_official_soft_f1():
    gold, once, often = [(1, "a", 2.5, "x", 7)], [(1, "b")], [(1,) * 40]
    assert rules.soft_f1(gold, often, official=True) > 0.95
    assert rules.soft_f1(gold, often) < rules.soft_f1(gold, once) == rules.soft_f1(gold, once, official=True)
    assert rules.soft_f1([(1, 1)], [(1, 1)]) == 1


def test_soft_f1_on_a_case_worked_by_hand():
    # Row 1 shares one value of two and adds one; row 2 is missing. Precision 1/2, recall 1/4.
    assert rules.soft_f1([(1, "a"), (2, "b")], [("a", 7), ("a", 7)]) == pytest.approx(1 / 3)
    assert (rules.soft_f1([], []), rules.soft_f1([], [(1,)]), rules.soft_f1([(1,)], [])) == (1, 0, 0)


def test_only_spider_rewrites_and_feedback_comes_from_the_text_as_written(grade):
    answers = ["SELECT id FROM item WHERE id > = 4", "SELECT id FROM item WHERE note = 'x > = y'"]
    bird, spider = grade("SELECT 4", *answers), grade("SELECT 4", *answers, rule="spider")
    assert [outcome.correct for outcome in bird + spider] == [False, True, True, False]
    assert [outcome.feedback for outcome in bird] == [outcome.feedback for outcome in spider]
    assert grade("SELECT 2020", "SELECT year(CURDATE())", rule="spider")[0].correct


def test_dropping_distinct_spares_literals_and_names(grade):
    gold = "SELECT count(DISTINCT kind), 'dis' || 'tinct' FROM item"
    answer = "SELECT count(kind) AS distinct_kinds, 'distinct' FROM item"
    (dropped,) = grade(gold, answer, rule="spider", drop_distinct=True)
    assert (dropped.correct, dropped.rule) == (True, "spider_drop_distinct")
    assert not grade(gold, answer, rule="spider")[0].correct


def test_broken_gold_is_its_own_status_and_stays_out_of_the_feedback(grade):
    (outcome,) = grade("SELECT * FROM secret", "SELECT 1 AS one")
    assert (outcome.status, outcome.reward, outcome.error) == ("gold_error", 0, None)
    assert outcome.feedback == "OK. Result rows (preview): one\n1\n(1 row)"


def read_jsonl(path):
    with path.open() as lines:
        return list(map(json.loads, lines))


@pytest.mark.parametrize("rule", ["bird", "spider"])
def test_the_edge_cases(shared_data, environment, tmp_path, rule):
    database = make_database(tmp_path / "cases.db", (shared_data / "cases/grading.sql").read_text())
    cases = read_jsonl(shared_data / "cases/grading.jsonl")
    outcomes = environment(rule=rule).grade(
        [(sql_task(database, c["gold_sql"]), c["pred_sql"]) for c in cases]
    )
    assert len(cases) == 20
    assert [c["case"] for c, outcome in zip(cases, outcomes, strict=True) if outcome.correct != c[rule]] == []


@pytest.mark.slow
def test_every_official_verdict_is_reproduced(shared_data, tmp_path):
    rows = [row for file in sorted(shared_data.glob("verdicts/*_dev.jsonl")) for row in read_jsonl(file)]
    databases = {path.stem: locate(str(path)) for path in shared_data.glob("*/*database*/*/*.sqlite")}
    attempts = [
        grader.Attempt(databases[row["db_id"]], row["gold_sql"], row["pred_sql"] or "") for row in rows
    ]
    digests = content_digests(set(databases.values()), tmp_path)
    assert len(rows) == 9701
    for rule, column in [("bird", "bird_ex"), ("spider", "spider_exec"), ("soft_f1", "bird_soft_f1")]:
        with closing(Executor(grading := Grading(rule=rule), cache=tmp_path, jobs=1)) as executor:
            graded = zip(rows, grader.grade(executor, grading, attempts, digests, official=True), strict=True)
        assert [row["id"] for row, outcome in graded if abs(outcome.reward - row[column]) > 1e-9] == []
