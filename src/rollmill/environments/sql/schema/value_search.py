"""The example values of each task. A database is scanned only for the questions that the row cache lacks."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

from rollmill.core.ids import digest
from rollmill.core.memory import requested_mb
from rollmill.core.progress import Progress
from rollmill.core.task import Task
from rollmill.environments.sql.schema.credentials import credential_columns
from rollmill.environments.sql.schema.structure import Column, Table, reading
from rollmill.environments.sql.schema.values import Value, find_examples, has_null
from rollmill.environments.sql.schema.words import search_terms
from rollmill.store.cache import RowCache

SEARCH_VERSION = 2  # raise it when the same database and question could give other values
MIN_THREADED_BYTES = 10_000_000
THREAD_MB = 1000  # what the search of one column may take


class Found(NamedTuple):
    """What a scan found, by `column_id`. A column without values is left out."""

    values: dict[str, tuple[Value, ...]]
    with_null: frozenset[str] = frozenset()


# For the path, tables and tasks of one database: what holds for all of them, and each one's own matches.
Search = Callable[[str, Sequence[Table], Sequence[Task], Progress], tuple[Found, list[Found]]]


def column_id(table: Table, column: Column) -> str:
    return f"{table.name}\0{column.name}"


def terms_of(task: Task) -> frozenset[str]:
    return search_terms(f"{task.question}\n{task.evidence}")


@contextmanager
def value_search(
    tasks: Sequence[Task], count: int, *, nulls: bool, cache: Path | None, jobs: int
) -> Iterator[Search]:
    """The cache serves only audited tasks, as its keys hold the digest of their database."""

    def key(task: Task, *, shared: bool = False) -> str:
        subject = nulls if shared else (task.question, task.evidence)
        return digest(SEARCH_VERSION, task.content_digest, count, subject)

    by_database = {task.content_digest: task for task in tasks}
    shelf = RowCache(cache, "schemas", "values", Found) if cache and None not in by_database else None
    wanted = {*map(key, tasks), *(key(task, shared=True) for task in by_database.values())}
    stored = shelf.get(wanted) if shelf else {}

    def search(
        path: str, tables: Sequence[Table], own: Sequence[Task], progress: Progress
    ) -> tuple[Found, list[Found]]:
        keys = [key(own[0], shared=True), *map(key, own)]
        missing = {each: task for each, task in zip(keys[1:], own, strict=True) if each not in stored}
        fresh: dict[str, Found] = {}
        if missing or keys[0] not in stored:
            scanned = _scan(path, tables, list(map(terms_of, missing.values())), count, nulls, jobs, progress)
            fresh = dict(zip([keys[0], *missing], scanned, strict=True))
        else:
            progress.advance(sum(len(table.columns) for table in tables))
        if shelf:
            for each, found in fresh.items():
                shelf.put(each, found)
        shared, *matches = (fresh[each] if each in fresh else stored[each] for each in keys)
        return shared, matches

    with shelf or nullcontext():
        yield search


def _scan(
    path: str,
    tables: Sequence[Table],
    questions: Sequence[frozenset[str]],
    count: int,
    nulls: bool,
    jobs: int,
    progress: Progress,
) -> list[Found]:
    """What all questions share, then each one's matches."""
    columns = {column_id(table, column): (table, column) for table in tables for column in table.columns}
    pending, examples, with_null = iter(columns), {}, set()
    with reading(path) as connection:
        hidden = credential_columns(connection, tables)

    def work() -> None:
        with reading(path) as connection:
            for name in pending:
                table, column = columns[name]
                shown = 0 if (table.name, column.name) in hidden else count
                examples[name] = find_examples(connection, table, column, questions, shown)
                if nulls and has_null(connection, table, column):
                    with_null.add(name)
                progress.advance()

    threads = _threads_for(path, jobs)
    with ThreadPoolExecutor(threads, "value-search") as pool:
        try:
            for worker in as_completed([pool.submit(work) for _ in range(threads)]):
                worker.result()
        finally:
            list(pending)  # after an error or an interrupt, no thread starts another column
    first = {name: examples[name].first for name in columns if examples[name].first}
    matches: list[dict[str, tuple[Value, ...]]] = [{} for _ in questions]
    for name in columns:
        for position, best in examples[name].matches.items():
            matches[position][name] = best
    return [Found(first, frozenset(with_null)), *map(Found, matches)]


def _threads_for(path: str, jobs: int) -> int:
    """A small database's time goes to Python, where threads only hinder each other."""
    if Path(path).stat().st_size < MIN_THREADED_BYTES:
        return 1
    return max(1, min(jobs, int(job_mb // THREAD_MB))) if (job_mb := requested_mb()) else jobs
