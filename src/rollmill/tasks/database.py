"""Opening a task's SQLite file without changing or creating any file. Standard library only."""

import sqlite3
from pathlib import Path

_WAL_MARK_OFFSET = 19


def connect_read_only(path: str | Path) -> sqlite3.Connection:
    """Works in read-only folders and sees rows that are still in a write-ahead log.

    Text that is not UTF-8 is read with replacement characters. Raises `sqlite3.Error`, here or at the
    first query, for a file that is missing or not a database. This is no sandbox for untrusted SQL.
    """
    file = Path(path).resolve()
    options = _options(file)
    connection = sqlite3.connect(
        f"{file.as_uri()}?{options}", uri=True, isolation_level=None, check_same_thread=False
    )
    connection.text_factory = _decode
    if "unix-none" in options:
        # Keeps the log's index in memory, where SQLite would otherwise create a -shm file.
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")
    return connection


def write_ahead_log(path: Path) -> Path | None:
    """The file beside a database that holds its latest rows, if there is one."""
    log = Path(f"{path.resolve()}-wal")
    return log if log.is_file() and log.stat().st_size else None


def _options(file: Path) -> str:
    if write_ahead_log(file):
        return "mode=ro" if Path(f"{file}-shm").exists() else "mode=ro&vfs=unix-none"
    # Even a reader of a WAL database creates -wal and -shm files unless it is told that none is needed.
    return "mode=ro&immutable=1" if _is_in_wal_mode(file) else "mode=ro"


def _is_in_wal_mode(file: Path) -> bool:
    try:
        with file.open("rb") as stream:
            return stream.read(_WAL_MARK_OFFSET + 1)[_WAL_MARK_OFFSET:] == b"\x02"
    except OSError:
        return False


def _decode(cell: bytes) -> str:
    return cell.decode(errors="replace")
