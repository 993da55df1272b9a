"""Queries and their results, and a connection on which they can read and do nothing else.

These records pass between the executor and its workers, and `Execution` is also the cached one.
"""

import os
import re
import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

Cell = int | float | str | bytes | None
ResultRow = tuple[Cell, ...]
RuleName = Literal["standard", "bird", "spider", "soft_f1", "official_soft_f1"]


class Limits(msgspec.Struct, frozen=True):
    timeout_s: float
    max_rows: int
    max_cell_bytes: int
    memory_mb: int


class Database(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    path: str
    version: str  # changes when the file does


class Query(msgspec.Struct, frozen=True, array_like=True, tag=True):
    database: Database
    sql: str


class QueryPair(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """Runs both queries and scores them on the spot, for results that cannot be kept."""

    database: Database
    gold_sql: str
    sql: str
    rule: RuleName
    tie_queries: tuple[str, ...] = ()  # of the gold, for the standard rule


class Execution(msgspec.Struct, frozen=True, omit_defaults=True, tag=True, gc=False):
    """What running a query showed. Nothing in it depends on the rule."""

    status: Literal["ok", "error", "timeout", "too_large", "refused", "no_sql"]
    error: str | None = None
    columns: tuple[str, ...] = ()
    row_count: int = 0
    rows: bytes | None = None  # MessagePack; None for a large result
    head: bytes = b"\x90"  # the first rows and the last, with long values cut
    tail: bytes = b"\x90"
    set_digest: str | None = None  # equal for equal sets of rows
    list_digest: str | None = None  # equal for the same rows in the same order, value types included
    only_null: bool = False
    unstable: bool = False  # it read the clock or drew a random number


class Score(msgspec.Struct, frozen=True, tag=True):
    reward: float
    correct: bool


class Unreadable(msgspec.Struct, frozen=True, tag=True):
    """The database failed, not the query."""

    reason: str
    damaged: bool  # the fault is in the file, so trying again will not help


WorkerRequest = Query | QueryPair
WorkerReply = Execution | Score | Unreadable


def decode_rows(encoded: bytes) -> list[ResultRow]:
    return list(map(tuple, msgspec.msgpack.decode(encoded)))


_WAL_MARK_OFFSET = 19


def connect_read_only(path: str | os.PathLike[str], *, unchanging: bool = False) -> sqlite3.Connection:
    """Works in read-only folders and sees rows that are still in a write-ahead log.

    Raises `sqlite3.Error`, here or at the first query, for a file that is missing or not a database. This is
    no sandbox for untrusted SQL. `unchanging` skips SQLite's locks, for a caller that watches the file.
    """
    file = os.path.realpath(path)  # SQLite looks for the log beside a link's target
    options = _options(file, unchanging)
    escaped = file.replace("%", "%25").replace("?", "%3f").replace("#", "%23")
    # With no statement cache, an authorizer sees every statement and no earlier one can be listed.
    connection = sqlite3.connect(
        f"file://{escaped}?mode=ro{options}", uri=True, isolation_level=None, cached_statements=0
    )
    if "unix-none" in options:
        # Keeps the log's index in memory, where SQLite would otherwise create a -shm file.
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")
    return connection


def database_files(path: str | os.PathLike[str]) -> list[str]:
    """The database and, if it has one, the write-ahead log that holds its latest rows."""
    log = f"{os.path.realpath(path)}-wal"
    return [os.fspath(path), log] if _has_content(log) else [os.fspath(path)]


def _options(file: str, unchanging: bool) -> str:
    if _has_content(f"{file}-wal"):
        # Without a shared index nobody is writing, and the log can be indexed in private memory.
        return "&readonly_shm=1" if _has_content(f"{file}-shm") else "&vfs=unix-none"
    # Even a reader of a WAL database creates -wal and -shm files unless it is told that none is needed.
    immutable = (unchanging or _is_in_wal_mode(file)) and not _has_content(f"{file}-journal")
    return "&immutable=1" if immutable else ""


def _is_in_wal_mode(file: str) -> bool:
    try:
        with Path(file).open("rb") as stream:
            return stream.read(_WAL_MARK_OFFSET + 1)[_WAL_MARK_OFFSET:] == b"\x02"
    except OSError:
        return False


def _has_content(path: str) -> bool:
    try:
        return Path(path).stat().st_size > 0
    except OSError:
        return False


_READS = frozenset({sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE})
# These only read. They are reached through `pragma_table_info(...)` and the like, and by full-text tables.
_NESTED_PRAGMAS = frozenset(
    {
        "table_info",
        "table_xinfo",
        "table_list",
        "foreign_key_list",
        "index_list",
        "index_info",
        "data_version",
    }
)
_UNSAFE_FUNCTIONS = frozenset({"load_extension", "fts3_tokenizer"})
_UNSTABLE_FUNCTIONS = frozenset({"random", "randomblob", "current_date", "current_time", "current_timestamp"})
_DATE_FUNCTIONS = frozenset({"date", "time", "datetime", "julianday", "unixepoch", "strftime", "timediff"})
_MEANS_NOW = re.compile(
    r"""['"]now['"]|\b(?:date|time|datetime|julianday|unixepoch)\s*\(\s*\)|strftime\s*\(\s*'[^']*'\s*\)""",
    re.IGNORECASE,
)


class ReadOnlyConnection:
    def __init__(self, path: str, limits: Limits) -> None:
        self.sqlite = connect_read_only(path, unchanging=True)
        self.sqlite.execute("PRAGMA temp_store = MEMORY")
        self.sqlite.execute("PRAGMA query_only = ON")
        self.sqlite.execute(f"PRAGMA hard_heap_limit = {limits.memory_mb << 20}")
        self._views = self._load_schema()
        self.sqlite.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, min(limits.max_cell_bytes, 2**31 - 1))
        self.sqlite.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        self.sqlite.set_authorizer(self._authorize)
        self.refused = self._selecting = False
        self._functions: set[str] = set()
        self._sources: set[str] = set()

    def execute(self, sql: str) -> sqlite3.Cursor:
        self.refused = self._selecting = False
        self._functions.clear()
        self._sources.clear()
        return self.sqlite.execute(sql)

    def was_unstable(self, sql: str) -> bool:
        """Whether `sql`, the statement last executed, reads the clock or draws random numbers."""
        if self._functions & _UNSTABLE_FUNCTIONS:
            return True
        if not self._functions & _DATE_FUNCTIONS:
            return False
        return any(map(_MEANS_NOW.search, [sql, *(self._views.get(name, "") for name in self._sources)]))

    def _load_schema(self) -> dict[str, str]:
        """Connects the virtual tables, which the authorizer would not allow. Returns the views' text."""
        self.sqlite.text_factory = lenient_text
        special = self.sqlite.execute(
            "SELECT type, name, sql FROM sqlite_master WHERE type = 'view' OR sql LIKE 'CREATE VIRTUAL%'"
        ).fetchall()
        self.sqlite.text_factory = str
        for kind, name, _ in special:
            if kind == "table":
                # A missing module fails only the queries that need it.
                with suppress(sqlite3.OperationalError):
                    self.sqlite.execute('SELECT 1 FROM "{}" LIMIT 0'.format(name.replace('"', '""')))
        return {name.lower(): sql for kind, name, sql in special if kind == "view"}

    def _authorize(
        self, action: int, first: str | None, second: str | None, _: str | None, view: str | None
    ) -> int:
        if action in _READS:
            return sqlite3.SQLITE_OK
        if action == sqlite3.SQLITE_SELECT:
            allowed = self._selecting = True
            self._sources.add((view or "").lower())
        elif action == sqlite3.SQLITE_FUNCTION:
            self._functions.add(second or "")
            allowed = second not in _UNSAFE_FUNCTIONS
        elif action == sqlite3.SQLITE_PRAGMA:
            allowed = self._selecting and first in _NESTED_PRAGMAS
        else:  # SQLite 3.40 reports the first use of `json_each` as an update of the schema
            allowed = action == sqlite3.SQLITE_UPDATE and first == "sqlite_master"
        self.refused |= not allowed
        return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


def lenient_text(value: bytes) -> str:
    """Drops bytes that are not UTF-8, as Spider's grader does."""
    return value.decode(errors="ignore")
