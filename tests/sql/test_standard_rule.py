import json
import sqlite3
from contextlib import closing
from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from rollmill import TaskRewarder, read_tasks
from rollmill.cli.app import app
from rollmill.core.config.loading import apply_preset
from rollmill.core.task import pack
from rollmill.environments.sql import standard
from rollmill.reward.verl import compute_score
from support.project import Project, served
from support.scripted_server import ScriptedServer
from support.shop import SCRIPT, make_database, numbers
from support.task_files import write_jsonl

NAMES = "SELECT name FROM item"
BY_PRICE = f"{NAMES} ORDER BY price"  # nut, bolt, and then a;b and gear, which tie
CASES = [
    (BY_PRICE, f"{BY_PRICE} DESC", False),
    (BY_PRICE, NAMES, False),
    (BY_PRICE, f"{BY_PRICE}, id DESC", True),
    (f"{BY_PRICE}, id", f"{BY_PRICE}, id DESC", False),
    (f"{NAMES} order\nby /* limit */ price -- cheapest first\n;", f"{BY_PRICE}, id DESC", True),
    (f"{NAMES} order\nby price", f"{BY_PRICE} DESC", False),
    ("SELECT name, price AS p FROM item ORDER BY p", "SELECT price, name FROM item ORDER BY 1, 2 DESC", True),
    ("SELECT * FROM item ORDER BY 4 DESC NULLS FIRST", "SELECT * FROM item ORDER BY 4 DESC", False),
    ("SELECT DISTINCT price FROM item", "SELECT a.price FROM item a, item b", False),
    ("SELECT price FROM item", "SELECT DISTINCT price FROM item", False),
    (NAMES, f"{BY_PRICE} DESC", True),
    (NAMES, "SELECT name, id FROM item", False),
    (f"SELECT * FROM ({BY_PRICE})", f"{BY_PRICE} DESC", True),
    (f"{NAMES} WHERE name != 'order by'", f"{BY_PRICE} DESC", True),
    ("SELECT rank() OVER (ORDER BY id) FROM item", "SELECT id FROM item ORDER BY id DESC", True),
    (f"{BY_PRICE} DESC LIMIT 1", f"{BY_PRICE} DESC, id DESC LIMIT 1", True),
    (f"{BY_PRICE} DESC LIMIT 1", f"{BY_PRICE} LIMIT 1", False),
    (f"{BY_PRICE} DESC LIMIT 1", f"{BY_PRICE} DESC LIMIT 2", False),
    (f"{BY_PRICE} DESC LIMIT 1 OFFSET 1", f"{BY_PRICE} DESC LIMIT 1", True),
    (f"{BY_PRICE} DESC LIMIT 2, 1", f"{BY_PRICE} DESC LIMIT 1", False),
    (f"{BY_PRICE} DESC LIMIT 1 OFFSET (SELECT 2)", f"{BY_PRICE} DESC LIMIT 1", False),
    (
        "SELECT id, kind FROM item ORDER BY price LIMIT 3",
        "SELECT kind, id FROM item ORDER BY price, -id LIMIT 3",
        True,
    ),
    ("SELECT id, kind FROM item ORDER BY price DESC LIMIT 1", "SELECT 3, 'odd'", False),
    ("SELECT 'a' AS x UNION SELECT 'A' ORDER BY x COLLATE NOCASE", "VALUES ('a'), ('A')", True),
    ("SELECT 'a' AS x UNION SELECT 'A' ORDER BY x", "VALUES ('a'), ('A')", False),
    ("SELECT 0.3, 10", "SELECT 10.0, 0.1 + 0.2", True),
    ("VALUES (0.3, 'a'), (0.1 + 0.2, 'b')", "VALUES (0.1 + 0.2, 'a'), (0.3, 'b')", True),
    ("SELECT 0", "SELECT 0.1 + 0.2 - 0.3", True),
    ("SELECT 1 / 3.0", "SELECT 0.3333", False),
    ("SELECT 1700000000.0", "SELECT 1700000001.0", False),
    ("SELECT 9007199254740993", "SELECT 9007199254740992", False),
    ("SELECT 1", "SELECT '1'", False),
    ("SELECT 9e999", "SELECT 1e308", False),
    (f"{numbers(70_000, 'i, i')} ORDER BY i % 2", f"{numbers(70_000, 'i, i')} ORDER BY i % 2, i DESC", True),
    (f"{numbers(70_000, 'i, i')} ORDER BY i % 2", numbers(70_000, "i, i"), False),
]


@pytest.mark.parametrize(("gold", "answer", "right"), CASES)
def test_the_standard_rule(grade, gold, answer, right):
    (outcome,) = grade(gold, answer)
    assert (outcome.status, outcome.rule, outcome.correct) == ("ok", "standard", right)


@pytest.mark.parametrize("rule", ["standard", "spider", "bird"])
@pytest.mark.parametrize(
    ("gold", "answer"),
    [
        (BY_PRICE, f"{BY_PRICE} DESC"),
        (NAMES, f"{BY_PRICE} DESC"),
        ("SELECT DISTINCT price FROM item", "SELECT price FROM item"),
        ("VALUES (1), (1), (2)", "VALUES (1), (2), (2)"),
        ("VALUES (1), (1), (2)", "VALUES (2.0), (1), (1)"),
        ("SELECT 1", "VALUES (1), (1)"),
    ],
)
def test_two_answers_are_one_result_in_a_vote_only_if_the_rule_takes_them_alike(grade, rule, gold, answer):
    own, other = grade(gold, gold, answer, rule=rule, probes=0)
    assert (own.result_digest == other.result_digest) == other.correct


def test_the_order_of_columns_is_never_named_as_the_mistake(grade):
    (outcome,) = grade("SELECT id, name FROM item ORDER BY id", "SELECT name, id FROM item ORDER BY id DESC")
    assert outcome.mistakes == ("order_or_limit",)


@given(
    st.lists(st.tuples(*[st.integers(0, 2)] * 3), min_size=1, max_size=6),
    st.integers(0, 2),
    st.integers(1, 6),
    st.data(),
)
def test_an_answer_is_right_if_some_order_of_the_ties_gives_it(rows, offset, limit, data):
    gold = f"SELECT a, b FROM t ORDER BY key LIMIT {limit} OFFSET {offset}"
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE t(key, a, b)")
        database.executemany("INSERT INTO t VALUES (?, ?, ?)", rows)
        wanted = database.execute(gold).fetchall()
        tied = [database.execute(sql).fetchall() for sql in standard.tie_queries(gold, 2, len(wanted))]
    allowed = {
        tuple(row[1:][::step] for row in sorted(order, key=lambda row: row[0])[offset:][:limit])
        for order in permutations(rows)
        for step in (1, -1)
    }
    anything = st.permutations([row[1:] for row in rows]).map(lambda each: tuple(each[: len(wanted)]))
    answer = data.draw(anything | st.sampled_from(sorted(allowed)))
    assert standard.matches(gold, wanted, list(answer), tied) == (answer in allowed)


GOLD = "SELECT name, price FROM item ORDER BY price"
ANSWERS = [f"{GOLD} DESC", f"{GOLD}, id DESC"]
REAL = {  # what makes a database the benchmark's, and not a namesake
    "superhero": "CREATE TABLE hero_attribute (hair_colour_id);",
    "toxicology": "CREATE TABLE bond (molecule_id, bond_type);",
    "concert_singer": "CREATE TABLE singer_in_concert (Song_release_year);",
    "pets_1": "CREATE TABLE Has_Pet (pet_age);",
}
REWARDS = {"bird": [1, 1], "spider": [0, 0], "standard": [0, 1]}


@pytest.mark.parametrize(
    ("db_id", "fields", "rule"),
    [
        ("shop", {"sql": GOLD}, "standard"),
        ("shop", {"SQL": GOLD}, "standard"),
        ("shop", {"query": GOLD}, "standard"),
        ("shop", {"sql": GOLD, "evidence": "A hint."}, "standard"),
        ("superhero", {"sql": GOLD}, "standard"),
        ("concert_singer", {"sql": GOLD}, "standard"),
        ("shop", {"SQL": GOLD, "evidence": ""}, "bird"),
        ("superhero", {"sql": GOLD, "evidence": ""}, "bird"),
        ("shop", {"query": GOLD, "query_toks": [], "sql": {"select": []}}, "spider"),
        ("concert_singer", {"query": GOLD}, "spider"),
        ("singer", {"query": GOLD}, "standard"),
        ("financial", {"sql": GOLD, "evidence": ""}, "standard"),
    ],
)
def test_the_rule_follows_the_file_wherever_answers_are_graded(tmp_path, db_id, fields, rule):
    databases = make_database(tmp_path / "dbs" / f"{db_id}.sqlite", SCRIPT + REAL.get(db_id, "")).parent
    path = write_jsonl(tmp_path / "tasks.jsonl", [{"db_id": db_id, "question": "Cheapest first?"} | fields])
    (task,) = read_tasks(path, databases=databases)
    for grading in (None, {"timeout_s": 5}, {"rule": None}):
        reward = TaskRewarder([task], grading=grading)
        assert reward(completions=ANSWERS, task_id=[task.task_id] * 2) == REWARDS[rule]
    assert [compute_score("", answer, pack(task))["score"] for answer in ANSWERS] == REWARDS[rule]
    (named,) = read_tasks(path, databases=databases, grading={"rule": "soft_f1"})
    assert json.loads(named.grading)["rule"] == "soft_f1"

    (predictions := tmp_path / "pred.txt").write_text(ANSWERS[0])
    assert f"rule {rule}," in run_grade(predictions, "--data", path, "--databases", databases)


def test_each_file_of_a_run_has_its_own_rule_and_the_summary_names_them(tmp_path, capsys):
    gold, project = "SELECT name FROM item ORDER BY price", Project(tmp_path, train=1, dev=1)
    project.write_questions("train", [{"db_id": "shop", "question": "Cheapest first?", "sql": gold}])
    project.write_questions("dev", [{"db_id": "shop", "question": "In order?", "SQL": gold, "evidence": ""}])
    with ScriptedServer(lambda *_: f"{gold} DESC") as server:
        project.settings["models"] = {"model": served(server)}
        project.settings["stages"] = [{"name": "planner", "model": "model", "prompt": "planner"}]
        project.grow("all")
    for split, expected in {"train": ("standard", 0), "dev": ("bird", 1)}.items():
        assert project.table(f"round0/{split}/stages/*/grades/*").select("rule", "reward").rows() == [
            expected
        ]
    assert "Grading rule: bird, standard." in capsys.readouterr().out


def run_grade(*arguments):
    return CliRunner().invoke(app, ["grade", *map(str, arguments)], catch_exceptions=False).output


def test_queries_without_questions_get_the_rule_of_their_database(tmp_path):
    rules = {"shop": "standard", "toxicology": "bird", "pets_1": "spider"}
    for name in rules:
        make_database(tmp_path / "dbs" / f"{name}.sqlite", SCRIPT + REAL.get(name, ""))
    rows = [{"db_id": name, "gold_sql": GOLD, "pred_sql": sql} for name in rules for sql in ANSWERS]
    pairs, out = write_jsonl(tmp_path / "pairs.jsonl", rows), tmp_path / "out.jsonl"
    said = run_grade(pairs, "--databases", tmp_path / "dbs", "--out", out)
    graded = [(row["rule"], row["reward"]) for row in map(json.loads, out.read_text().splitlines())]
    assert graded == [(rule, reward) for rule in rules.values() for reward in REWARDS[rule]]
    assert "rule bird and spider and standard," in said


def test_the_mats_preset_keeps_the_papers_labels():
    assert apply_preset({"preset": "mats"})["grading"].items() >= {"rule": "bird", "probes": 0}.items()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "databases", "column"),
    [
        ("spider_dev", "spider/database", "spider_exec"),
        ("bird_dev", "bird/dev_databases", "bird_ex"),
        ("bird_mini_dev", "bird/dev_databases", "bird_ex"),
    ],
)
def test_the_official_verdicts_need_no_option(shared_data, tmp_path, name, databases, column):
    out = tmp_path / "out.jsonl"
    run_grade(shared_data / f"verdicts/{name}.jsonl", "--databases", shared_data / databases, "--out", out)
    rows = list(map(json.loads, out.read_text().splitlines()))
    assert rows and [row["id"] for row in rows if not row["correct"] == row["reward"] == row[column]] == []
