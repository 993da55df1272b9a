"""The example values of each task. A database is scanned only for the questions that the row cache lacks."""

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

from rollmill.core.ids import digest
from rollmill.core.task import Task
from rollmill.environments.sql.schema.structure import Column, Table
from rollmill.environments.sql.schema.values import Value, find_examples, has_null
from rollmill.environments.sql.schema.words import search_terms
from rollmill.store.cache import RowCache

SEARCH_VERSION = 1  # raise it when the same database and question could give other values


class Found(NamedTuple):
    """What a scan found, by `column_id`. A column without values is left out."""

    values: dict[str, tuple[Value, ...]]
    with_null: frozenset[str] = frozenset()


# For the tasks of one database: what holds for all of them, and each one's own matches.
Search = Callable[[sqlite3.Connection, Sequence[Table], Sequence[Task]], tuple[Found, list[Found]]]


def column_id(table: Table, column: Column) -> str:
    return f"{table.name}\0{column.name}"


def terms_of(task: Task) -> frozenset[str]:
    return search_terms(f"{task.question}\n{task.evidence}")


@contextmanager
def value_search(tasks: Sequence[Task], count: int, *, nulls: bool, cache: Path | None) -> Iterator[Search]:
    """The cache serves only audited tasks, as its keys hold the digest of their database."""

    def key(task: Task, *, shared: bool = False) -> str:
        subject = nulls if shared else (task.question, task.evidence)
        return digest(SEARCH_VERSION, task.content_digest, count, subject)

    by_database = {task.content_digest: task for task in tasks}
    shelf = RowCache(cache, "schemas", "values", Found) if cache and None not in by_database else None
    wanted = {*map(key, tasks), *(key(task, shared=True) for task in by_database.values())}
    stored = shelf.get(wanted) if shelf else {}

    def search(
        connection: sqlite3.Connection, tables: Sequence[Table], own: Sequence[Task]
    ) -> tuple[Found, list[Found]]:
        keys = [key(own[0], shared=True), *map(key, own)]
        missing = {each: task for each, task in zip(keys[1:], own, strict=True) if each not in stored}
        fresh: dict[str, Found] = {}
        if missing or keys[0] not in stored:
            scanned = _scan(connection, tables, list(map(terms_of, missing.values())), count, nulls)
            fresh = dict(zip([keys[0], *missing], scanned, strict=True))
        if shelf:
            for each, found in fresh.items():
                shelf.put(each, found)
        shared, *matches = (fresh[each] if each in fresh else stored[each] for each in keys)
        return shared, matches

    with shelf or nullcontext():
        yield search


def _scan(
    connection: sqlite3.Connection,
    tables: Sequence[Table],
    questions: Sequence[frozenset[str]],
    count: int,
    nulls: bool,
) -> list[Found]:
    """What all questions share, then each one's matches."""
    first, with_null = {}, set()
    matches: defaultdict[int, dict[str, tuple[Value, ...]]] = defaultdict(dict)
    for table in tables:
        for column in table.columns:
            name = column_id(table, column)
            examples = find_examples(connection, table, column, questions, count)
            if examples.first:
                first[name] = examples.first
            if nulls and has_null(connection, table, column):
                with_null.add(name)
            for position, best in examples.matches.items():
                matches[position][name] = best
    return [Found(first, frozenset(with_null)), *(Found(matches[at]) for at in range(len(questions)))]
