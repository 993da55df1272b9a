from contextlib import closing

import pytest

from rollmill.core.config.environments import Grading
from rollmill.core.task import Task
from rollmill.environments.base import Setup
from rollmill.environments.loader import make_environment
from rollmill.store.layout import Layout
from rollmill.store.tables import write_rows
from support.shop import make_database, sql_task


@pytest.fixture
def prepared(tmp_path):
    """Writes the tasks of a run with the given grading settings, and returns its output folder."""

    def prepare(name="results", **settings):
        database = make_database(tmp_path / name / "shop.sqlite")
        tasks = [
            sql_task(database, "SELECT id, kind FROM item", name),
            sql_task(database, "SELECT nope", "broken"),
            sql_task(database, "SELECT 1", "held-out", split="dev"),
        ]
        with closing(make_environment("sql", None, Setup(grading=Grading(**settings)))) as environment:
            write_rows(Layout(tmp_path / name).tasks, Task, environment.audit(tasks))
        return tmp_path / name

    return prepare
