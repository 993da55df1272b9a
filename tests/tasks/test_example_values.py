"""The search for example values against its definition, which released prompts were built with."""

import math
import sqlite3
import threading
from contextlib import closing
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollmill.core import progress
from rollmill.core.config.environments import SchemaText
from rollmill.core.errors import InputError
from rollmill.environments.sql.schema import values
from rollmill.environments.sql.schema.structure import read_tables
from rollmill.environments.sql.schema.text import with_schema_text
from rollmill.environments.sql.schema.values import find_examples
from rollmill.environments.sql.schema.words import words
from rollmill.environments.sql.task import SqlTask
from support.task_files import CARS, PETS, make_database

PIECES = [
    "red",
    "Red",
    "fox",
    "7",
    " ",
    " ",
    "-",
    "_",
    "é",
    "É",
    "\u0301",
    "—",
    "™",
    "東",
    "\n",
    "\0",
    "x" * 24,
]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
ODD_CELLS = st.sampled_from([None, 1, 1.0, 2.5, b"red", "a\x1fb", "not UTF-8"])
TERMS = st.frozensets(st.sampled_from(["red", "fox", "7", "e", "東", "tm", "redfox"]))


def defined_values(connection, rows, limit):
    cells = connection.execute(
        f"SELECT DISTINCT cell FROM (SELECT v COLLATE BINARY AS cell FROM t NOT INDEXED LIMIT {rows}) "
        "WHERE typeof(cell) IN ('integer', 'real') "
        f"OR typeof(cell) = 'text' AND length(cell) <= 50 AND trim(cell) != '' LIMIT {limit}"
    )
    return [cell for (cell,) in cells if not set(str(cell)) & set("\0\n\x1f\ufffd")]


def defined_matches(found, terms, count):
    documents = [words(value) if isinstance(value, str) else [] for value in found]
    per_word, scores = 1.2 * 0.75 * len(found) / max(1, sum(map(len, documents))), {}
    for term in sorted(terms):
        holders = {at: each.count(term) for at, each in enumerate(documents) if term in each}
        rarity = math.log(1 + (len(found) - len(holders) + 0.5) / (len(holders) + 0.5))
        for at, n in holders.items():
            scores[at] = scores.get(at, 0) + rarity * n / (n + 1.2 * 0.25 + per_word * len(documents[at]))
    return tuple(found[at] for at in sorted(scores, key=lambda at: (-scores[at], at))[:count])


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    cells=st.lists(TEXTS, max_size=30) | st.lists(TEXTS | ODD_CELLS, max_size=12),
    declared=st.sampled_from(["TEXT", "TEXT COLLATE NOCASE", "", "DATE"]),
    encoding=st.sampled_from(["UTF-8", "UTF-16"]),
    questions=st.lists(TERMS, max_size=3),
    count=st.integers(1, 3),
)
def test_blocks_give_what_one_plain_query_and_bm25_give(cells, declared, encoding, questions, count):
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.text_factory = lambda cell: cell.decode(errors="replace")
        connection.executescript(
            f"PRAGMA encoding = '{encoding}'; CREATE TABLE t (v {declared}); CREATE INDEX sorted ON t (v)"
        )
        connection.executemany("INSERT INTO t VALUES (?)", [[cell] for cell in cells])
        connection.execute("UPDATE t SET v = CAST(x'72E9' AS TEXT) WHERE v = 'not UTF-8'")
        (table,), found = read_tables(connection), defined_values(connection, rows=14, limit=9)
        with mock.patch.multiple(values, BLOCK_ROWS=4, MAX_ROWS=14, MAX_DISTINCT_VALUES=9):
            examples = values.find_examples(connection, table, table.columns[0], questions, count)
    assert repr(examples.first) == repr(tuple(found[:count]))
    expected = {at: defined_matches(found, terms, count) for at, terms in enumerate(questions)}
    assert examples.matches == {at: best for at, best in expected.items() if best}


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    monkeypatch.setattr(values, "MIN_THREADED_BYTES", 0)
    path = make_database(tmp_path / "both.db", PETS + CARS)
    return [SqlTask(task_id="1", split="dev", family="sql", question="Is Max in a Saab?", db_path=str(path))]


def test_columns_are_searched_side_by_side_and_counted(tasks, monkeypatch, capsys):
    alone, together = with_schema_text(tasks, SchemaText()), threading.Barrier(2, timeout=60)

    def meeting(*arguments):
        together.wait()
        return find_examples(*arguments)

    monkeypatch.setattr(values, "find_examples", meeting)
    monkeypatch.setattr(progress, "REPORT_EVERY_S", 0)
    assert with_schema_text(tasks, SchemaText(), jobs=2) == alone
    assert "columns searched for values: " in capsys.readouterr().err


def test_a_failure_in_a_thread_names_the_database(tasks, monkeypatch):
    monkeypatch.setattr(values, "find_examples", mock.Mock(side_effect=sqlite3.DatabaseError("bad disk")))
    with pytest.raises(InputError, match=r"both\.db cannot be read: bad disk"):
        with_schema_text(tasks, SchemaText(), jobs=2)
