"""SQL workers within the memory that their job asked for."""

import sqlite3
from contextlib import closing

import psutil
import pytest

from rollmill.core.config.environments import Grading
from rollmill.core.resources import set_requested_mb
from rollmill.environments.sql.connection import Database, Query
from rollmill.environments.sql.executor import Executor
from support.project import Project

# It holds about 40 MB of text at once.
HUNGRY = (
    "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 400) "
    "SELECT length(group_concat(hex(zeroblob(50000 + i)))) FROM n"
)


@pytest.fixture(autouse=True)
def outside_a_job_afterwards():
    yield
    set_requested_mb(None)


@pytest.mark.parametrize(("job_mb", "workers"), [(None, 8), (16000, 8), (8000, 4), (2000, 1), (20, 1)])
def test_fewer_workers_start_and_each_query_keeps_its_memory(tmp_path, job_mb, workers):
    with closing(sqlite3.connect(path := tmp_path / "a.sqlite")) as connection:
        connection.execute("CREATE TABLE t (a)")
    queries = [Query(Database(str(path), ""), sql) for sql in (HUNGRY, *(f"SELECT {n}" for n in range(15)))]
    set_requested_mb(job_mb)
    others = set(psutil.Process().children())
    with closing(Executor(Grading(max_cell_bytes=10**8), cache=None, jobs=8)) as executor:
        assert {execution.status for execution in executor.run(queries).values()} == {"ok"}
        limits = [
            each.rlimit(psutil.RLIMIT_AS)[0] >> 20 for each in set(psutil.Process().children()) - others
        ]
    assert limits == [1564] * workers


@pytest.mark.parametrize("request_", ["mem_mb=1000", "mem_mb_per_cpu=500"])
def test_a_job_learns_its_request_and_says_when_one_query_may_exceed_it(tmp_path, request_):
    stage = {"name": "planner", "model": "coder", "prompt": "planner"}
    project = Project(tmp_path, train=1, models={"coder": {"model": "org/name"}}, stages=[stage])
    arguments = "results/tasks.parquet", "--set-resources", f"prepare:{request_}"
    done = project.execute(project.snakemake_command(*arguments, cores=2))
    assert done.stdout.count("job of 1,000 MB. Raise its `mem_mb` in the profile to 1955.") == 1
