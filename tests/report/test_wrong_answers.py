"""Kinds of mistake, doubted right answers and the list to review, outside the browser."""

import csv
import io

from typer.testing import CliRunner

from rollmill.cli.app import app
from rollmill.report import Results
from support.marked_run import ANSWERS, OTHER_GOLD


def test_the_summary_counts_them(marked, summary_of):
    trees = {tree["tree"]: tree for tree in summary_of(marked)["trees"]}
    (stage,) = trees["round0/dev"]["stages"]
    assert stage["mistakes"] == {"wrong_columns": 3, "wrong_filter_value": 2, "extra_columns": 1}
    assert (stage["probed"], stage["fragile"], stage["flags"]) == (2, 1, {"hard_coded": 1})
    assert (trees["round0/dev"]["disputed"], trees["round0/dev.greedy"]["disputed"]) == (1, 0)


def test_a_task_is_disputed_when_over_half_of_several_samples_agree_on_a_wrong_result(marked):
    def sql(*arguments):
        return CliRunner().invoke(app, ["sql", *arguments, "-r", marked.output]).output

    (row,) = csv.DictReader(io.StringIO(sql("FROM disputed", "--format", "csv")))
    expected = {
        "tree": "round0/dev",
        "task_id": "item1",
        "question": "What does item 1 cost?",
        "gold_sql": "SELECT price AS golden FROM item WHERE id = 1",
        "gold_result": "golden\n2.5\n(1 row)",
        "agreed_answer": ANSWERS[1][0],
        "agreed_result": "name\nbolt\n(1 row)",
        "share": "0.75",
        "samples": "3",
    }
    assert {name: row[name] for name in expected} == expected
    assert "agreed_answer" in sql()


def test_show_names_them_and_explains_an_opened_one(marked):
    results = Results(marked.output)
    tree = repr(results.show("item2"))
    assert [tree.count(each) for each in ("wrong filter value", "fragile, hard coded", OTHER_GOLD)] == [
        2,
        1,
        1,
    ]
    sample_id = results.sql("SELECT sample_id FROM disputed").item()
    opened = repr(results.show(sample_id))
    assert "Gold result\ngolden\n2.5" in opened
    assert "Wrong columns. It returns as many columns" in opened
