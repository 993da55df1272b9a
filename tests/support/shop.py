"""A small SQLite database, and tasks on it."""

import sqlite3
from contextlib import closing

from rollmill.environments.sql.task import SqlTask

SCRIPT = """
CREATE TABLE item(id INTEGER PRIMARY KEY, name TEXT, kind TEXT, price REAL, note TEXT);
INSERT INTO item VALUES
    (1, 'bolt', 'part', 2.5, NULL), (2, 'nut', 'part', NULL, ''),
    (3, 'a;b', 'kit', 9.0, 'mysql'), (4, 'gear', 'odd', 9.0, 'x > = y');
"""
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n"


def make_database(path, script=SCRIPT):
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)
    return path


def sql_task(database, gold, task_id="task", split="train", **fields):
    return SqlTask(
        task_id=task_id,
        split=split,
        family="sql",
        question="?",
        db_path=str(database),
        gold_sql=gold,
        **fields,
    )


def numbers(count, columns="i"):
    counting = f"SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT {count}"
    return f"WITH RECURSIVE n(i) AS ({counting}) SELECT {columns} FROM n"
