"""Opening a task's SQLite file without changing or creating any file.

Every SQL worker imports this, and pathlib would slow its start.
"""

import os
import sqlite3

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
        with open(file, "rb") as stream:  # noqa: PTH123
            return stream.read(_WAL_MARK_OFFSET + 1)[_WAL_MARK_OFFSET:] == b"\x02"
    except OSError:
        return False


def _has_content(path: str) -> bool:
    try:
        return os.stat(path).st_size > 0  # noqa: PTH116
    except OSError:
        return False
