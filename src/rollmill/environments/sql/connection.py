"""Queries and their results, and the files that hold a database.

These records pass between the executor and its workers, and `Execution` is also the cached one.
"""

import os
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
    path: str  # or URL
    version: str  # changes when its data do
    dialect: str = "sqlite"
    engine: str = sqlite3.sqlite_version  # as results record it
    copy: int | None = None  # the probe that is laid over it, where a copy is no file of its own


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

    status: Literal["ok", "error", "timeout", "too_large", "refused", "no_sql", "gold_error"]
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
    coarse: bool = False  # it holds 4-byte floats, or is computed from them
    moved: bool = False  # the data were no longer those of the database's version, so it is never kept


class Score(msgspec.Struct, frozen=True, tag=True):
    reward: float
    correct: bool


class Unreadable(msgspec.Struct, frozen=True, tag=True):
    """The database failed, not the query."""

    reason: str
    damaged: bool  # the fault is in the file, so trying again will not help
    passing: bool = False  # as a restart or a lock is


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
    return [os.fspath(path), *filter(_has_content, _logs(os.path.realpath(path)))]


def file_version(real_path: str) -> str:
    """Empty for a file that is gone."""
    stats = []
    for file in (real_path, *_logs(real_path)):
        if os.access(file, os.F_OK):  # quicker than an exception, and this follows every query
            with suppress(OSError):
                if (stat := os.stat(file)).st_size or file == real_path:  # noqa: PTH116
                    # Under root, SQLite sets a log's owner on opening it, and with that its ctime.
                    changed = stat.st_ctime_ns if file == real_path else 0
                    stats.append((stat.st_ino, stat.st_size, stat.st_mtime_ns, changed))
    return repr(stats) if stats else ""


def _logs(real_path: str) -> tuple[str, str]:
    """SQLite's and DuckDB's."""
    return f"{real_path}-wal", f"{real_path}.wal"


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
