"""Grading on PostgreSQL, against running each distinct query once through psycopg.

    python benchmarks/postgres.py DATA [--times N] [--spellings N] [--probes N] [--repeats N]

It starts a server of its own, and loads DATA/defog into it. Each task's answers are its own gold queries in
brackets, and the golds of the three tasks after it. With `--times N`, every table holds its rows N times.
With `--spellings N`, each answer comes N times, with another comment each time.
"""

import argparse
import itertools
import os
import statistics
import sys
import time
from collections import defaultdict
from contextlib import closing, redirect_stderr, suppress
from io import StringIO
from pathlib import Path

import psycopg

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from rollmill.core.config.data import DataSource
from rollmill.core.config.environments import Grading
from rollmill.environments.base import Setup
from rollmill.environments.loader import make_environment
from rollmill.environments.reading import read_questions
from rollmill.environments.sql.task import SqlTask
from support.postgres import Postgres


def attempts_of(tasks):
    attempts = []
    for _, group in itertools.groupby(tasks, lambda task: task.db_id):
        own = list(group)
        for at, task in enumerate(own):
            others = [own[(at + step) % len(own)].gold_sql for step in (1, 2, 3)]
            attempts += [(task, sql) for sql in (*(f"({gold.rstrip('; ')})" for gold in task.golds), *others)]
    return attempts


def distinct_queries(attempts):
    queries = defaultdict(set)
    for task, sql in attempts:
        queries[task.db_path] |= {sql, *task.golds}
    return queries


def floor(attempts):
    for url, queries in distinct_queries(attempts).items():
        with psycopg.connect(url, autocommit=True) as connection:
            for sql in queries:
                with suppress(psycopg.errors.CardinalityViolation):  # where rows are repeated
                    connection.execute(sql).fetchall()


def grading(attempts, probes):
    """From nothing: no worker, connection or result is there yet."""
    setup = Setup(grading=Grading(probes=probes), jobs=1, names_mistakes=False)
    with closing(make_environment("sql", None, setup)) as environment, redirect_stderr(StringIO()):
        environment.grade(attempts)


def seconds(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def load(server, dump, times):
    name = server.create(dump.read_text(), dump.stem)
    for (table,) in server.execute(name, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'"):
        server.execute(
            name, f'INSERT INTO "{table}" SELECT t.* FROM "{table}" t, generate_series(2, {times})'
        )
    server.execute(name, "ANALYZE")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    for name, default in {"times": 1, "spellings": 1, "probes": 0, "repeats": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    with Postgres() as server:
        os.environ["PGPASSWORD"] = server.password
        for dump in (given.data / "defog/databases").glob("*.sql"):
            load(server, dump, given.times)
        source = DataSource(split="train", path=given.data / "defog/questions.csv", databases=server.url())
        attempts = [
            (task, f"-- {number}\n{sql}" if number else sql)
            for task, sql in attempts_of(map(SqlTask.of, read_questions([source])))
            for number in range(given.spellings)
        ]
        runs = [
            (seconds(floor, attempts), seconds(grading, attempts, given.probes)) for _ in range(given.repeats)
        ]
    least, taken = map(statistics.median, zip(*runs, strict=True))
    count = sum(map(len, distinct_queries(attempts).values()))
    print(f"{len(attempts):,} answers, {count:,} distinct queries")
    print(f"psycopg {least:.2f} s, rollmill {taken:.2f} s, ratio {taken / least:.2f}")


if __name__ == "__main__":
    main()
