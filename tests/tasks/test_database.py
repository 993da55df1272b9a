import shutil
import sqlite3
from contextlib import closing

import pytest

from rollmill.environments.sql.connection import connect_read_only
from rollmill.environments.sql.schema.structure import reading
from support.task_files import PETS, make_database


def names(path):
    with closing(connect_read_only(path)) as connection:
        return [name for (name,) in connection.execute("SELECT name FROM pets")]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
def test_reading_leaves_an_oddly_named_folder_as_it_was(tmp_path, journal):
    path = make_database(
        tmp_path / "a b?c#d%20é" / "x?mode=rw.db", f"PRAGMA journal_mode = {journal}; {PETS}"
    )
    before = contents(path.parent)
    with closing(connect_read_only(path)) as connection:
        assert connection.execute("SELECT name FROM pets").fetchall() == [("Max",)]
        with pytest.raises(sqlite3.OperationalError, match="readonly"):
            connection.execute("DELETE FROM pets")
        assert contents(path.parent) == before


def test_rows_still_in_the_log_are_seen_with_or_without_a_live_writer(tmp_path):
    (copy := tmp_path / "copy").mkdir()
    with closing(sqlite3.connect(tmp_path / "x.db")) as writer:
        writer.executescript(f"PRAGMA journal_mode = WAL; {PETS}")
        for name in ("x.db", "x.db-wal"):
            shutil.copy(tmp_path / name, copy)
        assert names(tmp_path / "x.db") == ["Max"]
    before = contents(copy)
    assert names(copy / "x.db") == ["Max"]
    assert contents(copy) == before


def test_a_reader_sees_what_is_committed_while_it_is_open(tmp_path):
    with reading(path := make_database(tmp_path / "x.db", PETS)) as connection:
        assert connection.execute("SELECT name FROM pets").fetchall() == [("Max",)]
        make_database(path, "UPDATE pets SET name = 'Rex'")
        assert connection.execute("SELECT name FROM pets").fetchall() == [("Rex",)]


def test_a_missing_file_is_not_created(tmp_path):
    with pytest.raises(sqlite3.OperationalError):
        names(tmp_path / "x.db")
    assert contents(tmp_path) == {}


def test_text_that_is_not_utf8_is_readable(tmp_path):
    path = make_database(tmp_path / "x.db", f"{PETS} UPDATE pets SET name = CAST(x'4DE978' AS TEXT);")
    with reading(path) as connection:
        assert connection.execute("SELECT name FROM pets").fetchall() == [("M\ufffdx",)]
