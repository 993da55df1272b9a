"""Several gold queries, and several databases."""

import json

import duckdb
import pytest
from typer.testing import CliRunner

from rollmill import TaskRewarder, read_tasks
from rollmill.cli.app import app
from rollmill.core.config.data import databases_place
from rollmill.core.errors import RollmillError
from rollmill.environments.sql.rows import alternatives
from support.shop import SCRIPT, make_database, sql_task
from support.task_files import write_jsonl

DEAR, CHEAP = "SELECT name FROM item WHERE price > 5", "SELECT name FROM item WHERE price < 5"


@pytest.mark.parametrize(
    ("text", "golds"),
    [
        ("SELECT 1;SELECT 2; ", ["SELECT 1", "SELECT 2"]),
        (
            "SELECT {a, f(b, c)} FROM t",
            ["SELECT a, f(b, c) FROM t", "SELECT a FROM t", "SELECT f(b, c) FROM t"],
        ),
        (
            "SELECT {a,b}, max(c) FROM t GROUP BY {}",
            [f"SELECT {s}, max(c) FROM t GROUP BY {s}" for s in ("a, b", "a", "b")],
        ),
        ("SELECT {'x,y'} FROM t; SELECT ';'", ["SELECT 'x,y' FROM t", "SELECT ';'"]),
    ],
)
def test_one_text_can_stand_for_several_queries(text, golds):
    assert list(alternatives(text)) == golds


@pytest.mark.parametrize(
    "text",
    [
        "SELECT 'a;b', '{x, y}' ;\n",
        "SELECT 1; -- one; only",
        'SELECT [a;b], "{" /* ; */',
        "SELECT {a",
        "SELECT 'a;b",
    ],
)
def test_other_text_stays_as_written(text):
    assert list(alternatives(text)) == [text]


def read(shop, *golds):
    rows = [{"question": f"Q{at}?", "sql": gold, "db_path": str(shop)} for at, gold in enumerate(golds)]
    return read_tasks(write_jsonl(shop.parent / "tasks.jsonl", rows))


def test_any_gold_of_a_list_makes_an_answer_right(shop):
    tasks = read(shop, [DEAR, CHEAP], json.dumps([DEAR, CHEAP]), str([DEAR, CHEAP]), f"{DEAR};{CHEAP}")
    assert [task.golds for task in tasks] == [[DEAR, CHEAP]] * 4
    replies = [
        "SELECT name FROM item WHERE id = 1",
        "SELECT name FROM item WHERE id > 2",
        "SELECT name FROM item",
    ]
    assert TaskRewarder(tasks)(completions=replies, task_id=[tasks[0].task_id] * 3) == [1, 1, 0]


def test_too_many_golds_are_refused_at_once(shop):
    with pytest.raises(RollmillError, match="line 1: `sql` stands for over 255 queries"):
        read(shop, f"SELECT {{{', '.join(f'c{n}' for n in range(60))}}} FROM item")


def test_the_audit_keeps_the_golds_that_run_and_has_the_flags_of_all(shop, environment):
    empty, broken = "SELECT 1 FROM item WHERE 0", "SELECT * FROM absent"
    tasks = [sql_task(shop, broken, other_golds=others) for others in ([DEAR, empty], ["SELEC"])]
    mixed, lost = environment().audit(tasks)
    assert (mixed.golds, mixed.flags) == ([DEAR, empty], ["empty_gold", "broken_alternative"])
    assert lost.excluded == "gold_error: no such table: absent"


@pytest.fixture
def suite(shop):
    make_database(shop.with_name("shop_2.sqlite"), SCRIPT + "UPDATE item SET price = 7 WHERE id = 2;")
    shop.with_name("._shop.sqlite").write_text("left by an archiver")
    return shop


@pytest.mark.parametrize("cached", [False, True])
def test_a_suite_takes_only_answers_that_match_on_every_database(suite, environment, tmp_path, cached):
    cache = tmp_path / "cache" if cached else None
    answers = ["SELECT name FROM item WHERE price >= 6", "SELECT name FROM item WHERE price = 9"]
    attempts = [(sql_task(suite, DEAR), answer) for answer in answers]
    alone, held = environment(cache).grade(attempts), environment(cache, suite=True).grade(attempts)
    assert [(each.correct, each.reward) for each in (*alone, *held)] == [(True, 1)] * 3 + [(False, 0)]
    assert [(each.status, each.feedback) for each in held] == [(each.status, each.feedback) for each in alone]


def test_one_gold_must_hold_on_the_whole_suite(suite, environment):
    task = sql_task(suite, "SELECT 'one'", other_golds=["SELECT 'two'"])
    answer = "SELECT iif(price ISNULL, 'one', 'two') FROM item WHERE id = 2"
    assert [environment(suite=each).grade([(task, answer)])[0].correct for each in (False, True)] == [
        True,
        False,
    ]


def test_a_fault_in_the_suite_is_never_the_answers(suite, environment):
    make_database(other := suite.with_name("z.sqlite"), "CREATE TABLE other(x)")
    (task,) = environment(suite=True).audit([sql_task(suite, DEAR)])
    assert task.excluded == f"gold_error: no such table: item (on {other}, in its suite)"
    assert environment(suite=True).grade([(task, DEAR)])[0].status == "gold_error"
    other.write_text("<html>Not found</html>" * 9)
    (task,) = environment(suite=True).audit([sql_task(suite, DEAR)])
    assert task.excluded.startswith(f"unreadable_database: {other}")


def test_the_command_grades_suites_and_probes_and_says_what_it_leaves_out(suite, tmp_path):
    out = tmp_path / "out.jsonl"
    answers = ["SELECT name FROM item WHERE price = 9", "SELECT 'bolt'"]
    rows = [{"db_id": "shop", "gold_sql": [DEAR, CHEAP], "pred_sql": each} for each in answers]
    file = write_jsonl(tmp_path / "pairs.jsonl", rows)

    def run(*flags):
        done = CliRunner().invoke(
            app, ["grade", str(file), "--databases", str(suite.parents[1]), "--out", str(out), *flags]
        )
        return done.output, [
            (row["correct"], row["reward"]) for row in map(json.loads, out.read_text().splitlines())
        ]

    said, verdicts = run("--probes", "0")
    assert "shop_2.sqlite" in said and "--suite" in said and verdicts == [(True, 1), (True, 1)]
    said, verdicts = run("--suite")
    assert "--suite" not in said and "1 hard-coded" in said and verdicts == [(False, 0), (True, 0)]


@pytest.mark.parametrize(
    ("row", "databases"),
    [({}, "shop.duckdb"), ({}, "."), ({"db_id": "shop"}, "."), ({"db_path": "shop.duckdb"}, None)],
)
def test_a_duckdb_file_is_found(tmp_path, monkeypatch, row, databases):
    monkeypatch.chdir(tmp_path)
    duckdb.connect("shop.duckdb").close()
    file = write_jsonl(tmp_path / "tasks.jsonl", [{"question": "Why?", "sql": "SELECT 1", **row}])
    (task,) = read_tasks(file, databases=databases)
    assert (task.db_id, task.dialect) == ("shop", "DuckDB")


def test_a_task_file_cannot_choose_the_server(tmp_path):
    row = {"question": "Why?", "sql": "SELECT 1", "db_path": "postgres://me:secret@host/shop"}
    with pytest.raises(RollmillError, match="Name the server in `databases`") as refusal:
        read_tasks(write_jsonl(tmp_path / "tasks.jsonl", [row]), databases=None)
    assert "secret" not in str(refusal.value)


def test_another_engine_is_refused_with_a_way_out():
    with pytest.raises(ValueError, match=r"mysql URL.*environment of your own"):
        databases_place("mysql://me@host/shop")
