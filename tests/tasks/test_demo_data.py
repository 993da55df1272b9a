from contextlib import closing
from pathlib import Path

import pytest

from rollmill.environments.sql.connection import connect_read_only
from support.task_files import make_database, prepare

DEMO = Path(__file__).resolve().parents[2] / "demo"


def dump(path):
    with closing(connect_read_only(path)) as connection:
        return list(connection.iterdump())


@pytest.mark.parametrize("name", ["bookshop", "shelter"])
def test_each_database_is_what_its_source_builds(tmp_path, name):
    source = DEMO / "databases" / name / f"{name}.sql"
    rebuilt = make_database(tmp_path / "rebuilt.db", source.read_text(encoding="utf-8"))
    assert dump(source.with_suffix(".sqlite")) == dump(rebuilt)


def test_the_audit_finds_nothing_wrong():
    data = [
        {"split": s, "path": DEMO / f"{s}.jsonl", "databases": DEMO / "databases"} for s in ("train", "dev")
    ]
    tasks = prepare(*data, auditor=None)
    assert [task.trainable for task in tasks] == [True] * 7 + [False] * 3
    assert not any(task.excluded or task.flags for task in tasks)
