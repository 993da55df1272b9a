"""Runs each distinct query once: from memory if it can, else from the row cache, else in a worker."""

import sqlite3
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from rollmill.core.config.grading import Grading
from rollmill.core.errors import InfrastructureError
from rollmill.core.ids import digest
from rollmill.environments.sql.messages import (
    Database,
    Execution,
    Limits,
    Query,
    QueryPair,
    Score,
    Unreadable,
)
from rollmill.environments.sql.pool import Pool

if TYPE_CHECKING:
    from rollmill.store.cache import RowCache

SQLITE_VERSION = sqlite3.sqlite_version
MAX_SQL_CHARACTERS = 1_000_000
REMEMBERED_BYTES = 128_000_000


class UnreadableDatabaseError(InfrastructureError):
    def __init__(self, database: Database, fault: Unreadable) -> None:
        super().__init__(f"The database {database.path} cannot be read: {fault.reason}.")
        self.reason, self.damaged = fault.reason, fault.damaged


class Executor:
    """Any thread may use it. A timeout counts CPU time, so load does not cause one and it can be cached."""

    def __init__(self, grading: Grading, *, cache: Path | None, jobs: int) -> None:
        self._limits = Limits(
            float(grading.timeout_s), grading.max_rows, grading.max_cell_bytes, grading.memory_mb
        )
        self._pool = Pool(self._limits, max(jobs, 1))
        self.workers = self._pool.size
        self._cache = cache
        self._recent, self._opening, self._closing = _Recent(), threading.Lock(), ExitStack()
        self._shelf: RowCache[Execution] | None = None

    def run(
        self,
        queries: Iterable[Query],
        digests: Mapping[Database, str] | None = None,
        advance: Callable[[float], None] = lambda share: None,
    ) -> dict[Query, Execution]:
        """The row cache needs `digests`. `advance` hears of each finished share of the work."""
        wanted = dict.fromkeys(queries)
        found = {q: known for q in wanted if (known := self._recent.get(q) or _unfit(q.sql))}
        missing = [query for query in wanted if query not in found]
        with ExitStack() as stack:
            shelf = None
            if self._cache and digests and missing:
                shelf = self._open_shelf(self._cache)
                keys = {q: digest(digests[q.database], q.sql, self._limits, SQLITE_VERSION) for q in missing}
                stored = shelf.get(keys.values())
                found |= {query: stored[key] for query, key in keys.items() if key in stored}
                missing = [query for query in missing if query not in found]
            for position, reply in stack.enter_context(closing(self._pool.run(missing))):
                query = missing[position]
                if isinstance(reply, Unreadable):
                    raise UnreadableDatabaseError(query.database, reply)
                assert isinstance(reply, Execution)
                found[query] = reply
                self._recent.put(query, reply)
                if shelf:
                    shelf.put(keys[query], reply)
                advance(1 / len(missing))
        if not missing:
            advance(1)
        return found

    def compare(self, comparisons: Sequence[QueryPair]) -> dict[QueryPair, Score | Execution]:
        scores = {}
        with closing(self._pool.run(comparisons)) as replies:
            for position, reply in replies:
                if isinstance(reply, Unreadable):
                    raise UnreadableDatabaseError(comparisons[position].database, reply)
                scores[comparisons[position]] = reply
        return scores

    def close(self) -> None:
        self._pool.close()
        self._closing.close()

    def _open_shelf(self, cache: Path) -> "RowCache[Execution]":
        """It stays open, so that many small batches do not leave a file each."""
        from rollmill.store.cache import RowCache

        with self._opening:
            if self._shelf is None:
                self._shelf = self._closing.enter_context(RowCache(cache, "executions", "sqlite", Execution))
            return self._shelf


def _unfit(sql: str) -> Execution | None:
    """The verdict on text that cannot be sent to a worker."""
    if len(sql) > MAX_SQL_CHARACTERS:
        return Execution("too_large", f"the query is longer than {MAX_SQL_CHARACTERS:,} characters")
    try:
        sql.encode()
    except UnicodeEncodeError:
        return Execution("error", "the query is not valid Unicode")
    return None


class _Recent:
    """The executions used last, up to a total size."""

    def __init__(self) -> None:
        self._executions: OrderedDict[Query, Execution] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, query: Query) -> Execution | None:
        with self._lock:
            if execution := self._executions.get(query):
                self._executions.move_to_end(query)
            return execution

    def put(self, query: Query, execution: Execution) -> None:
        with self._lock:
            if self._executions.setdefault(query, execution) is execution:
                self._bytes += self._size(query, execution)
            while self._bytes > REMEMBERED_BYTES:
                self._bytes -= self._size(*self._executions.popitem(last=False))

    @staticmethod
    def _size(query: Query, execution: Execution) -> int:
        return (
            800
            + len(query.sql)
            + len(execution.rows or b"")
            + len(execution.head)
            + 80 * len(execution.columns)
        )
