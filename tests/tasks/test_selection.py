from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from rollmill import Environment, read_tasks
from rollmill.environments.sql.syntax import sql_shape
from rollmill.rollout.prepare import audit_table
from support.task_files import CARS, exclude_missing, make_database, prepare, question, write_jsonl

MANY = [question(f"Question {n}?", db_id="gone" if n % 3 else "pets") for n in range(300)]


@pytest.fixture
def source(tmp_path):
    make_database(tmp_path / "dbs/pets.db")
    make_database(tmp_path / "dbs/cars.db", CARS)

    def source(split, rows, **more):
        path = write_jsonl(tmp_path / f"{split}.jsonl", rows)
        return {"split": split, "path": path, "databases": tmp_path / "dbs", **more}

    return source


def runnable(tasks):
    return {task.task_id for task in tasks if task.excluded is None}


def test_limit_takes_the_first_questions_runnable_or_not(source):
    assert [task.position for task in prepare(source("train", MANY, limit=4))] == [0, 1, 2, 3]


def test_a_sample_counts_runnable_tasks_and_audits_little_in_few_batches(source):
    batches = []

    def audit(tasks):
        batches.append(len(tasks))
        return exclude_missing(tasks)

    tasks = prepare(source("train", MANY, sample=20), auditor=audit)
    positions = [task.position for task in tasks]
    assert len(runnable(tasks)) == 20 < len(tasks)
    assert positions == sorted(positions)
    assert len(batches) <= 3 and sum(batches) < 150


def test_a_sample_depends_on_the_seed_alone_and_only_grows(source):
    small = prepare(source("train", MANY, sample=10))
    large = prepare(source("train", MANY, sample=30))
    assert all(task in large for task in small)
    assert runnable(prepare(source("train", MANY[::-1], sample=10))) == runnable(small)
    assert runnable(prepare(source("train", MANY, sample=10), seed=1)) != runnable(small)


def test_a_sample_larger_than_the_file_takes_everything(source):
    assert len(prepare(source("train", MANY, sample=1000))) == 300


def test_one_file_under_two_splits(source):
    train = source("train", [question("A?"), question("B?")], limit=1)
    tasks = prepare(train, train | {"split": "dev", "limit": None})
    assert [(task.split, task.question) for task in tasks] == [("train", "A?"), ("dev", "A?"), ("dev", "B?")]


def test_train_is_compared_with_every_held_out_question_selected_or_not(source):
    dev = [
        question("Any?", db_id="gone", sql="SELECT 0"),
        question("Who is 7?", sql="SELECT name FROM pets WHERE id = 7"),
    ]
    train = [
        question("who is  7", sql="SELECT max(name) FROM pets"),
        question("Who is 1?", sql="select p.name from pets p where p.id=1;"),
        question("Who is 7?", db_id="cars", sql="SELECT maker FROM cars"),
        question("Twice?", db_id="cars", sql="SELECT plate FROM cars"),
        question("Twice?", db_id="cars", sql="SELECT plate FROM cars"),
    ]
    tasks = prepare(source("train", train, limit=4), source("dev", dev, limit=1))
    assert [(task.flags, task.trainable) for task in tasks] == [
        (["heldout_question", "heldout_database"], False),
        (["heldout_sql_shape", "heldout_database"], True),
        ([], True),
        (["repeated_question"], True),
        ([], False),
    ]


GOLD = "SELECT name, count(*) FROM pets WHERE name != 'Rex' GROUP BY name ORDER BY count(*)"


@pytest.mark.parametrize(
    ("gold", "db_id", "leaks"),
    [
        (GOLD, "pets", True),
        (f"{GOLD.lower().replace(' ', '  ')} asc; -- by number", "pets", True),
        (
            'SELECT p.name, count(*) n FROM pets p WHERE (p.name <> "Rex") GROUP BY p.name ORDER BY n',
            "pets",
            True,
        ),
        (["SELECT 1", GOLD], "pets", True),
        (GOLD.replace("Rex", "Tom"), "pets", False),
        (f"{GOLD} DESC", "pets", False),
        (GOLD, "cars", False),
    ],
)
def test_a_held_out_gold_is_not_trained_on_however_it_is_spelled(source, gold, db_id, leaks):
    train = source("train", [question("In other words?", sql=gold, db_id=db_id)])
    task, _ = prepare(train, source("dev", [question(sql=GOLD)]))
    assert ("heldout_gold" in task.flags, task.trainable) == (leaks, not leaks)


class Anything(Environment):
    def audit(self, tasks):
        return [replace(task, excluded=None) for task in tasks]

    def score(self, task, answer):
        return 1


@pytest.mark.parametrize("environment", ["sql", Anything])
def test_a_row_that_says_it_is_held_out_is_not_trained_on(source, environment, capsys):
    held = [{"split": name} for name in ("test", " Dev", "validation_matched", "val", "held-out")]
    held += [{"Split": "test"}, {"extra_info": {"split": "test"}}]
    kept = [{"split": name} for name in ("train", "trainval", "latest", "", None, 1)]
    rows = [question(f"{n}?", sql=f"SELECT {n + 1}") | said for n, said in enumerate([*held, *kept])]
    twin = question("0?", sql="SELECT 'twin'")
    tasks = read_tasks(**source("train", [*rows, twin]), environment=environment)
    assert [task.position for task in tasks] == list(range(len(held), len(rows) + 1))
    assert [task.trainable for task in tasks] == [True] * len(kept) + [False]
    assert "line 1 says that its split is 'test'" in capsys.readouterr().err
    assert len(read_tasks(**source("test", rows), environment=environment)) == len(rows)


def test_a_copy_of_a_database_overlaps_but_a_namesake_does_not(source, tmp_path):
    make_database(tmp_path / "copy/pets.db")
    make_database(tmp_path / "namesake/pets.db", CARS)
    for folder, overlaps in (("copy", True), ("namesake", False)):
        task, _ = prepare(
            source("train", [question()]), source("dev", [question()], databases=tmp_path / folder)
        )
        assert ("heldout_question" in task.flags) is overlaps


def test_the_configuration_says_which_flags_stop_training(source):
    def tie(tasks):
        return [replace(task, flags=["tie_at_limit"]) for task in tasks]

    train = source("train", [question()])
    (default,) = prepare(train, auditor=tie)
    (allowed,) = prepare(train, auditor=tie, audit={"untrainable": ["empty_gold"]})
    assert (default.excluded, default.trainable, allowed.trainable) == (None, False, True)


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("SELECT a FROM t WHERE b = 'x''y' -- note", 'select "a" from `T` where b == "z";', True),
        (
            "SELECT T1.a FROM t AS T1 JOIN u AS T2 ON T1.b = T2.c",
            "SELECT a FROM t x INNER JOIN u ON x.b = u.c",
            True,
        ),
        (
            "SELECT a FROM t WHERE b IN (1, 2.5) AND c > -3",
            'SELECT a FROM t WHERE b IN ("x") AND c > 1e3',
            True,
        ),
        ("SELECT sum(a) AS n FROM t ORDER BY n", "SELECT sum(a) AS total FROM t ORDER BY total ASC", True),
        ("SELECT a FROM t WHERE b <> 1e-3 AND c = .5", "SELECT a FROM t WHERE b != 2 AND c = 1", True),
        ("SELECT a FROM t", "SELECT b FROM t", False),
        ("SELECT t.a FROM t", "SELECT u.a FROM u", False),
        ("SELECT t.a FROM u, t", "SELECT v.a FROM u, v", False),
        ("SELECT a FROM t WHERE b > 1", "SELECT a FROM t WHERE b >= 1", False),
        ("SELECT a FROM t WHERE b = '--' AND c", "SELECT a FROM t WHERE b = '--' OR c", False),
    ],
)
def test_shapes_ignore_literals_and_spelling_but_not_structure(first, second, same):
    assert (sql_shape(first) == sql_shape(second)) is same


@given(st.lists(st.sampled_from([*"'\"`[](),.-=;1", "/*", "as", "from", "by", "in", "t"])).map(" ".join))
def test_any_text_has_a_shape_that_ignores_case(text):
    assert sql_shape(text.upper()) == sql_shape(text)


def test_the_table_counts_by_split_and_shows_text_as_text(source):
    train = [question(), question(), question(db_id="gone", task_id="[/bold]\x1b[2J")]
    tasks = prepare(source("train", train), source("dev", [question(db_id="cars", sql="SELECT 1")]))
    with (console := Console(width=300)).capture() as output:
        console.print(audit_table(tasks))
    lines = [" ".join(line.split()) for line in output.get().splitlines()]
    assert lines[0] == "Audit train dev"
    assert lines[2:7] == [
        "tasks 3 1",
        "runnable 2 1",
        "trainable 2 0",
        "excluded: missing_database 1 0",
        "flagged: repeated_question 2 0",
    ]
    assert lines[7].startswith("missing_database, such as task [/bold] [2J: ")


def test_bird_dev_lists_the_questions_whose_database_is_absent(shared_data):
    bird = shared_data / "bird"
    tasks = prepare({"split": "dev", "path": bird / "dev.json", "databases": bird / "dev_databases"})
    assert Counter(task.excluded is None for task in tasks) == {True: 432, False: 1102}
    assert all(bool(task.schema) == (task.excluded is None) for task in tasks)
