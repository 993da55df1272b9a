"""A connection on which a statement can read and do nothing else."""

import re
import sqlite3
from contextlib import suppress

from rollmill.environments.sql.messages import Limits
from rollmill.environments.sql.read_only import connect_read_only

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
