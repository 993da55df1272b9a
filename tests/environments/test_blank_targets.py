"""Rows of a user's environment that give nothing to score by."""

import json

import pandas as pd
import pytest

from rollmill import Environment, read_tasks

FIELD = "coins"


def coins_of(task):
    return task.target[FIELD]


class Coins(Environment):
    def score(self, task, answer):
        return float(answer == str(coins_of(task)))

    def solution(self, task):
        return task.target["note"]


class Measure(Environment):
    def score(self, task, answer):
        return float(answer == f"{task.target['answer']}{task.target['unit']}")


class Brief(Environment):
    def score(self, task, answer):
        return 1 / len(answer)


def kept(folder, environment, rows):
    rows = [{"question": str(n)} | row for n, row in enumerate(rows)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return [int(task.question) for task in read_tasks(folder / "rows.jsonl", environment=environment)]


def test_a_blank_target_is_excluded_and_a_blank_note_is_not(tmp_path, capsys):
    rows = [{"coins": value, "note": "x"} for value in (0, False, "None", None, "", " \t", float("nan"))]
    assert kept(tmp_path, Coins, [*rows, {"note": "x"}, {"coins": 1, "note": ""}]) == [0, 1, 2, 8]
    assert "no_target: its `coins` is blank" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("method", "options"), [("to_csv", {}), ("to_csv", {"na_rep": "NaN"}), ("to_parquet", {})]
)
def test_a_missing_cell_as_pandas_saves_it(tmp_path, method, options):
    table = pd.DataFrame({"question": ["a", "b"], "coins": [float("nan"), 0], "source": "web"})
    getattr(table, method)(tmp_path / "rows", index=False, **options)
    assert [task.question for task in read_tasks(tmp_path / "rows", environment=Coins)] == ["b"]


def test_of_several_fields_the_answer_is_needed_where_its_family_has_one(tmp_path):
    rows = [{"answer": 1, "unit": "m"}, {"answer": 2, "unit": ""}, {"answer": None, "unit": "m"}]
    assert kept(tmp_path, Measure, [*rows, {"answer": None, "unit": "m", "family": "units"}]) == [0, 1, 3]


@pytest.mark.parametrize("rows", [[{}, {}], [{"note": "x"}, {"note": ""}]])
def test_an_environment_without_targets_keeps_its_tasks(tmp_path, rows):
    assert kept(tmp_path, Brief, rows) == [0, 1]


def test_a_target_is_found_in_any_spelling(tmp_path):
    (tmp_path / "rows").write_text("Question,Coins\na,\nb,3\n")
    (task,) = read_tasks(tmp_path / "rows", environment=Coins)
    assert (coins_of(task), task.target.get("coins"), "coins" in task.target) == ("3", "3", True)
    assert task.target == {"Coins": "3"}
