"""A SQLite file, on which an authorizer lets a query read and do nothing else."""

import re
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress

from rollmill.environments.sql import rules
from rollmill.environments.sql.connection import (
    Execution,
    Limits,
    Unreadable,
    connect_read_only,
    file_version,
)
from rollmill.environments.sql.dialects import CHUNK_ROWS, Connection, FailedError, Read, Result
from rollmill.environments.sql.lexer import tokens

_DATABASE_FAULTS = frozenset(
    getattr(sqlite3, f"SQLITE_{name}")
    for name in ("BUSY", "CANTOPEN", "CORRUPT", "FULL", "IOERR", "LOCKED", "NOTADB", "PERM", "PROTOCOL")
)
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


class SQLiteConnection(Connection):
    def __init__(self, path: str, limits: Limits) -> None:
        self._path, self._limits, self.version = path, limits, file_version(path)
        try:
            self._open(path, limits)
        except (sqlite3.Error, OSError) as error:
            raise FailedError(_unreadable(error)) from None

    def run(self, sql: str, copy: int | None, read: Callable[[Result], Read]) -> Read:
        """A copy is a file of its own."""
        self.refused = self._selecting = False
        self._functions.clear()
        self._sources.clear()
        try:
            with closing(self.sqlite.execute(sql)) as cursor:
                if cursor.description is None:
                    raise FailedError(
                        rules.REFUSED if any(t[0] != ";" for t in tokens(sql)) else rules.NO_SQL
                    )
                columns = tuple(column[0] for column in cursor.description)
                chunks = iter(lambda: cursor.fetchmany(CHUNK_ROWS), [])
                return read(Result(columns, chunks, self._was_unstable(sql)))
        except (sqlite3.Error, sqlite3.Warning, ValueError) as error:
            if str(error).startswith("Could not decode") and self.sqlite.text_factory is str:
                self.sqlite.text_factory = lenient_text  # slower, so only where it is needed
                return self.run(sql, copy, read)
            raise FailedError(self._classify(error, self.refused)) from None

    def has_held(self) -> bool:
        return file_version(self._path) == self.version

    def close(self) -> None:
        self.sqlite.close()

    def _open(self, path: str, limits: Limits) -> None:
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

    def _was_unstable(self, sql: str) -> bool:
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

    def _classify(self, error: Exception, refused: bool) -> Execution | Unreadable:
        code = _code(error)
        if refused or code == sqlite3.SQLITE_READONLY or str(error).endswith("may not be modified"):
            return rules.REFUSED
        if code in _DATABASE_FAULTS:
            return _unreadable(error)
        if code == sqlite3.SQLITE_TOOBIG:
            return Execution("too_large", f"a value is longer than {self._limits.max_cell_bytes:,} bytes")
        return Execution("error", str(error)[:2000])


def _unreadable(error: Exception) -> Unreadable:
    return Unreadable(str(error), damaged=_code(error) in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT))


def _code(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def lenient_text(value: bytes) -> str:
    """Drops bytes that are not UTF-8, as Spider's grader does."""
    return value.decode(errors="ignore")
