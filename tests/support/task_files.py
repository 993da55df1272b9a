"""Small databases, task files and configurations for tests of task reading."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

from rollmill.core.config import parse_config
from rollmill.rollout.prepare import questions_of, tasks_of

PETS = "CREATE TABLE pets (id INTEGER PRIMARY KEY, name TEXT); INSERT INTO pets VALUES (1, 'Max');"
CARS = "CREATE TABLE cars (plate TEXT, maker TEXT); INSERT INTO cars VALUES ('X1', 'Saab');"


def make_database(path, script=PETS):
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(f"PRAGMA synchronous = OFF; {script}")
    return path


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def question(text="How many pets?", db_id="pets", sql="SELECT count(*) FROM pets", **more):
    return {"question": text, "db_id": db_id, "sql": sql, **more}


def exclude_missing(tasks):
    """An audit that runs no query."""
    return [
        task if Path(task.db_path).is_file() else replace(task, excluded=f"missing_database: {task.db_path}")
        for task in tasks
    ]


def prepare(*data, auditor=exclude_missing, **settings):
    config = parse_config(
        {
            "data": data,
            "models": {"small": {"engine": "transformers", "model": "owner/small"}},
            "stages": [{"name": "planner", "model": "small", "prompt": "planner"}],
            **settings,
        }
    )
    if auditor is None:
        return tasks_of(config, questions_of(config), cached=False)
    with mock.patch("rollmill.environments.sql.environment.audit", lambda _, __, tasks, ___: auditor(tasks)):
        return tasks_of(config, questions_of(config))
