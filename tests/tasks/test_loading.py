import json
import pickle
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rollmill.core.config.data import DataSource
from rollmill.core.errors import InputError
from rollmill.core.task import Task
from rollmill.environments.reading import read_questions, references
from rollmill.environments.sql.task import SqlTask
from rollmill.store.tables import read_rows, write_rows
from support.task_files import make_database, question, write_jsonl


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_database(tmp_path / "dbs/pets/pets.sqlite")


def source(rows, path="tasks.jsonl", split="train", databases="dbs", **more):
    return DataSource(split=split, path=write_jsonl(Path(path), rows), databases=databases, **more)


def load(*rows, **options):
    return read_questions([source(rows, **options)])


def ids(*rows, **options):
    return [task.task_id for task in load(*rows, **options)]


@pytest.mark.parametrize(
    "row",
    [
        {"db_id": "pets", "query": "SELECT 1", "question": "Why?", "sql": {"select": []}},
        {"db_id": "pets", "query": "SELECT 1", "question": "Why?", "sql": "{'select': []}"},
        {"question_id": 7, "db_id": "pets", "question": "Why?", "evidence": "", "SQL": "SELECT 1"},
        {"db_path": "./dbs/pets/pets.sqlite", "sql": "SELECT 1", "question": "Why?", "evidence": None},
        {" DB ID": " pets ", "Gold SQL": "SELECT 1", "QUESTION": "Why?", "evidence": float("nan")},
    ],
    ids=["spider", "spider via csv", "bird", "mats", "spreadsheet"],
)
def test_every_layout_gives_the_same_task(row, tmp_path):
    assert [replace(task, grading=None) for task in load(row)] == [
        SqlTask(
            task_id="c80a68d1355a7390",  # in every cache key, so it must never change
            split="train",
            family="sql",
            source="tasks.jsonl",
            question="Why?",
            db_id="pets",
            db_path=str(tmp_path / "dbs/pets/pets.sqlite"),
            gold_sql="SELECT 1",
        )
    ]


def test_ids_survive_reordering_growth_renaming_and_a_corrected_gold():
    first, second = ids(question("A?"), question("B?"))
    later = ids(
        question("C?"), question("B?", sql="SELECT 2"), question("A?"), question("A?"), path="new.jsonl"
    )
    assert later[1:3] == [second, first]
    assert len(set(later)) == 4


def test_ids_tell_apart_split_database_evidence_and_repeats_across_files():
    rows = [question(), question(db_id="cars"), question(evidence="a hint")]
    tasks = read_questions([source(rows), source(rows, split="dev"), source(rows, path="more.jsonl")])
    assert len({task.task_id for task in tasks}) == 9


def test_a_task_id_used_twice_names_both_places():
    sources = [source([question(task_id=1)]), source([question(), question(task_id="1")], "b.jsonl", "dev")]
    with pytest.raises(
        InputError, match=r"b.jsonl, line 2: task_id '1' is already used by tasks.jsonl, line 1"
    ):
        read_questions(sources)


def test_a_file_listed_twice_for_one_split_is_refused():
    with pytest.raises(InputError, match=r"data\[1\]: .* already listed"):
        read_questions([source([question()])] * 2)


def test_a_supplied_schema_is_kept_as_text_or_as_python_prints_it():
    tasks = load(question(schema_sequence=" given\n", schema={"a": 1}), question(schema={"a": [None]}))
    assert [task.schema for task in tasks] == [" given\n", "{'a': [None]}"]


@pytest.mark.parametrize(
    ("file", "databases", "names"),
    [
        ("flat/shop.db", "flat", {"db_id": "shop"}),
        ("flat/shop.sqlite3", "flat", {"db_id": "shop.sqlite3"}),
        ("nested/shop/shop.db", "nested", {"db_id": "shop"}),
        ("nested/café/café.db", "nested", {"db_id": "CAFE\u0301"}),
        ("flat/shop.db", "flat", {}),
        ("my shop é.db", "my shop é.db", {}),
        ("shop.db", "shop.db", {"db_id": "store"}),
        ("data/shop.db", None, {"db_path": "shop.db"}),
        ("data/sub/shop.db", None, {"db_path": "sub\\shop.db"}),
        ("moved/shop/shop.sqlite", "moved", {"db_path": "/another/machine/shop/shop.sqlite"}),
    ],
)
def test_databases_are_found_however_they_are_laid_out(tmp_path, file, databases, names):
    make_database(tmp_path / file)
    (task,) = load({"question": "Why?", "sql": "SELECT 1", **names}, path="data/q.jsonl", databases=databases)
    assert task.db_path == str(tmp_path / file)


def test_the_working_directory_comes_before_the_files_folder(tmp_path):
    for folder in (tmp_path, tmp_path / "data"):
        make_database(folder / "shop.db")
    assert load(question(db_path="shop.db"), path="data/q.jsonl")[0].db_path == str(tmp_path / "shop.db")


def test_a_missing_database_gets_its_expected_path_and_a_blank_gold_its_line(tmp_path):
    missing, blank = load(question(db_id="gone"), question(sql=" "))
    assert (missing.db_path, missing.excluded) == (str(tmp_path / "dbs/gone/gone.sqlite"), None)
    assert blank.excluded == "no_gold: tasks.jsonl, line 2 has a blank query"


@pytest.mark.parametrize(
    ("row", "databases", "message"),
    [
        ({"text": "Why?", "sql": "x"}, "dbs", "no `question`. The row has: 'text, sql'"),
        (question(""), "dbs", "`question` holds no text"),
        (question(["Why?"]), "dbs", "`question` should be text"),
        (question("\ud83d"), "dbs", "`question` holds .* half of a character"),
        ({"question": "Why?", "db_id": "pets"}, "dbs", "no `sql` or `gold_sql` or `query`"),
        (question(sql=["a", 1]), "dbs", "`sql` should be the text of a query"),
        (question(environment="bsh"), "dbs", "unknown environment 'bsh'. Did you mean 'bash'"),
        (question(), None, "no `db_path`, .* has no `databases`"),
        (question(db_id=None), "dbs", "no `db_id` or `db_path` says which of the 2 databases"),
        ({"issue": "Fix it", "environment": "bash"}, None, "no `repo`"),
        ({"issue": "Fix it"}, None, "no `repo`"),
        ({"issue": "Fix it", "repo": ".", "FAIL_TO_PASS": "[a"}, None, "`FAIL_TO_PASS` should be a list"),
    ],
)
def test_a_bad_row_names_the_file_the_line_and_the_cause(row, databases, message):
    make_database(Path("dbs/other.db"))
    with pytest.raises(InputError, match=f"tasks.jsonl, line 2: {message}"):
        load(question(db_path="dbs/other.db"), row, databases=databases)


def test_one_file_cannot_stand_for_several_databases():
    with pytest.raises(InputError, match="line 2: the rows name both 'pets' and 'cars'"):
        load(question(), question(db_id="cars"), databases="dbs/pets/pets.sqlite")


def test_an_empty_file_is_an_error():
    with pytest.raises(InputError, match="holds no tasks"):
        load()


def test_a_bash_task(tmp_path):
    (tmp_path / "data/calc").mkdir(parents=True)
    row = {"task_id": "t", "family": "bugs", "environment": "bash", "issue": "Fix it", "repo": "calc"}
    listed, typed = load(
        row | {"test_command": ["pytest", "a b"], "protected": ["tests", "conftest.py"]},
        row | {"task_id": "u", "test_command": "pytest 'a b'", "protected": "tests, conftest.py"},
        path="data/tasks.jsonl",
    )
    assert (listed.question, listed.family, listed.repo) == ("Fix it", "bugs", str(tmp_path / "data/calc"))
    for task in (listed, typed):
        assert (task.test_command, task.protected) == ("pytest 'a b'", ["tests", "conftest.py"])


@pytest.mark.parametrize(
    ("clone", "repos"),
    [("all/acme/calc", "all"), ("all/acme__calc", "all"), ("all/calc", "all"), ("calc", "calc")],
)
def test_a_swe_bench_row_finds_its_clone(tmp_path, clone, repos):
    for inside in (".git", "calc"):
        (tmp_path / clone / inside).mkdir(parents=True)
    row = {
        "instance_id": "acme__calc-1",
        "repo": "acme/calc",
        "problem_statement": "Sums are off",
        "base_commit": "abc123",
        "patch": "the gold patch",
        "test_patch": "--- a\n+++ b\n \n",
        "FAIL_TO_PASS": json.dumps(["t.py::test[1, 2]"]),
        "PASS_TO_PASS": ["t.py::other"],
    }
    (task,) = load(row, repos=repos)
    assert (task.task_id, task.environment, task.repo) == ("acme__calc-1", "bash", str(tmp_path / clone))
    assert (task.base_commit, task.test_patch, task.test_command) == ("abc123", "--- a\n+++ b\n \n", None)
    assert (task.fail_to_pass, task.pass_to_pass) == (["t.py::test[1, 2]"], ["t.py::other"])
    assert "gold patch" not in repr(task)


def test_referenced_files_are_all_that_shapes_a_task_and_nothing_else(tmp_path):
    needed = ["dbs/pets/database_description/pets.csv", "tables.json", "ready.jsonl", "calc/src/a.py"]
    needed += ["dbs/pets/pets.sqlite-wal", "clone/.git/refs/heads/main", "dbs/pets/pets.sqlite"]
    for name in [*needed, "dbs/unused/unused.sqlite", "calc/__pycache__/a.pyc", "clone/edited.py"]:
        write_jsonl(tmp_path / name, [{}])
    rows = [question(), question(db_id="gone"), {"repo": "calc"}, {"repo": "clone", "base_commit": "main"}]
    sources = [source(rows, prompts="ready.jsonl"), source(rows, split="dev", prompts="owner/on-the-hub")]
    assert {path.resolve() for path in references(sources)[0]} == {tmp_path / name for name in needed}


NAMES = "question sql query db_id db_path task_id environment issue repo protected test_command schema family"
TEXT = st.sampled_from(["bash", "", "~x", "/", "..", "\0", "\ud800", "x" * 5000, "[1]", "pets"]) | st.text()
VALUE = st.recursive(st.none() | st.booleans() | st.floats() | TEXT, st.lists, max_leaves=3)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(st.sampled_from(NAMES.split()), VALUE, max_size=3))
def test_any_row_gives_a_storable_task_or_a_message(changes):
    try:
        tasks = load(question() | changes)
    except InputError as error:
        assert "tasks.jsonl, line 1: " in str(error)
    else:
        assert write_rows(Path("tasks.parquet"), Task, tasks) == 1


def test_a_benchmarks_database_in_a_place_that_cannot_be_looked_at_is_left_to_the_audit():
    place = f"{'x' * 300}/singer.sqlite"
    (task,) = load({"db_path": place, "query": "SELECT 1", "question": "Why?"})
    assert task.db_path.endswith(place)


def test_typed_tasks_share_their_schema_text_and_are_stored_whole():
    first = SqlTask(question="Why?", schema="x" * 100_000, gold_sql="SELECT 1", db_path="/pets.sqlite")
    tracemalloc.start()
    tasks = [replace(first, task_id=str(number), evidence=f"Hint {number}") for number in range(50)]
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 10 * len(first.schema)
    write_rows(Path("tasks.parquet"), Task, pickle.loads(pickle.dumps(tasks)))
    assert list(map(SqlTask.of, read_rows(Path("tasks.parquet"), Task))) == tasks
