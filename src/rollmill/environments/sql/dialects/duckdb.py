"""A DuckDB file, attached read-only to an engine that can reach nothing else."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import duckdb

from rollmill.environments.sql.connection import Execution, Limits, ResultRow, Unreadable, file_version
from rollmill.environments.sql.dialects import CHUNK_ROWS, FailedError, Read, Result
from rollmill.environments.sql.dialects.guard import Named, Reach
from rollmill.environments.sql.dialects.typed import (
    OWN_TABLES_ONLY,
    REFUSED,
    TypedConnection,
    kind_of,
    one_line,
)
from rollmill.environments.sql.lexer import tokens
from rollmill.environments.sql.schema.structure import Column, ForeignKey, Spelled, Table, literal, quoted

_SETTINGS: dict[str, Any] = {
    "threads": 1,  # so that rows come in one order, and a sum of floats is the same each time
    "temp_directory": "",
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "allow_persistent_secrets": False,
}
_NAMES = """
SELECT DISTINCT function_name, CASE WHEN NOT internal THEN macro_definition END FROM duckdb_functions()
WHERE NOT internal
    OR function_type IN ('table', 'table_macro') AND function_name NOT IN (
        'range', 'generate_series', 'unnest', 'repeat', 'json_each', 'json_tree', 'histogram', 'summary',
        'pragma_table_info', 'duckdb_tables', 'duckdb_views', 'duckdb_columns', 'duckdb_constraints')
    OR function_name IN ('setseed', 'setval', 'nextval', 'sleep_ms', 'write_log', 'current_setting',
        'json_serialize_plan')
"""
_OWN = "database_name = current_database()"
_FAULTS = (duckdb.IOException, duckdb.FatalException, duckdb.SerializationException)

_functions: dict[tuple[str, str], list[tuple[Any, ...]]] = {}  # slower to list than the file is to open


class DuckDBConnection(TypedConnection):
    _OPENERS = TypedConnection._OPENERS | {"from", "pivot", "unpivot", "describe", "summarize", "show"}

    def __init__(self, path: str, limits: Limits | None) -> None:
        self._path, self.limits, self.version = path, limits, file_version(path)
        self._is_broken = False
        memory = {"memory_limit": f"{limits.memory_mb}MiB"} if limits else {}
        self._duckdb = duckdb.connect(config=_SETTINGS | memory)
        stem = Path(path).name.partition(".")[0]
        self.catalog = f"{stem}_db" if stem.lower() in ("", "main", "memory", "system", "temp") else stem
        name = quoted(self.catalog)
        try:
            self._duckdb.execute(f"ATTACH {literal(path)} AS {name} (TYPE duckdb, READ_ONLY); USE {name}")
        except duckdb.Error as error:
            self._duckdb.close()
            is_locked = "lock" in str(error).replace(path, "").lower().split()
            raise FailedError(Unreadable(str(error), damaged=not is_locked, passing=is_locked)) from None
        # Without the second ban, a query could open the database's own file again, past the probes.
        self._duckdb.execute(
            "SET TimeZone = 'UTC'; SET enable_progress_bar = false; SET enable_external_access = false; "
            "SET disabled_filesystems = 'LocalFileSystem'; SET lock_configuration = true"
        )

    def has_held(self) -> bool:
        return not self._is_broken and file_version(self._path) == self.version

    def close(self) -> None:
        self._duckdb.close()

    def rows(self, sql: str) -> list[tuple[Any, ...]]:
        try:
            return self._duckdb.execute(sql).fetchall()
        except duckdb.Error as error:
            raise FailedError(Unreadable(str(error), damaged=False)) from error

    def scan(self, sql: str) -> list[tuple[Any, ...]]:
        try:
            return self.rows(sql)
        except FailedError as failure:
            if isinstance(failure.__cause__, duckdb.ProgrammingError | duckdb.DataError):
                return []
            raise

    def read_names(self) -> Iterable[Named]:
        views = self.rows(f"SELECT view_name, sql FROM duckdb_views() WHERE {_OWN} AND NOT internal")
        if (key := (self._path, self.version)) not in _functions:
            _functions[key] = self.rows(_NAMES)
        return [
            *(Named(name, body, is_call=True, is_routine=True) for name, body in _functions[key]),
            *(Named(name, _query_of(sql)) for name, sql in views),
            *map(Named, ("pg_settings", "duckdb_databases")),  # built-in views of refused functions
        ]

    def read_tables(self) -> list[Table]:
        keywords = "SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category <> 'unreserved'"
        reserved = {word for (word,) in self.rows(keywords)}

        def spelled(name: str, schema: str = "main") -> Spelled:
            own = name if name.isidentifier() and name.lower() not in reserved else quoted(name)
            if schema.lower() == self.catalog.lower():  # alone, that name is ambiguous
                own = f"{spelled(schema)}.{own}"
            return Spelled(own if schema == "main" else f"{spelled(schema)}.{own}")

        columns, keys = defaultdict[int, list[Column]](list), defaultdict[tuple[int, str], list[Any]](list)
        for table, name, kind, comment in self.rows(
            f"SELECT table_oid, column_name, data_type, comment FROM duckdb_columns() WHERE {_OWN} "
            "AND column_name NOTNULL ORDER BY column_index"
        ):
            columns[table].append(Column(spelled(name), kind, one_line(comment), kind_of(kind)))
        for table, kind, schema, own, parent, theirs in self.rows(
            "SELECT table_oid, constraint_type, schema_name, constraint_column_names, referenced_table, "
            f"referenced_column_names FROM duckdb_constraints() WHERE {_OWN} ORDER BY constraint_index"
        ):
            own = tuple(map(spelled, own))
            link = parent and ForeignKey(own, spelled(parent, schema), tuple(map(spelled, theirs)))
            keys[table, kind] += [link] if link else own
        listed = self.rows(
            f"SELECT table_oid, schema_name, table_name, comment, '' FROM duckdb_tables() WHERE {_OWN} "
            "UNION ALL SELECT view_oid, schema_name, view_name, comment, sql FROM duckdb_views() "
            f"WHERE {_OWN} AND NOT internal ORDER BY 2, 3"
        )
        # A foreign key spells its parent as its author did.
        names = {spelled(name, schema).lower(): spelled(name, schema) for _, schema, name, *_ in listed}
        return [
            Table(
                spelled(name, schema),
                tuple(columns[table]),
                tuple(keys[table, "PRIMARY KEY"]),
                tuple(
                    ForeignKey(key.columns, names[key.parent.lower()], key.parent_columns)
                    for key in keys[table, "FOREIGN KEY"]
                    if key.parent.lower() in names
                ),
                is_view=bool(sql),
                schema=schema,
                comment=one_line(comment),
                unique=tuple(keys[table, "UNIQUE"]),
                definition=sql and _query_of(sql),
            )
            for table, schema, name, comment, sql in listed
            if columns[table] and not self.guard.reach(sql and _query_of(sql)).forbidden
        ]

    def _execute(self, sql: str, read: Callable[[Result], Read], reach: Reach) -> Read:
        try:
            statement, *others = self._duckdb.extract_statements(sql)
            if others:
                raise FailedError(Execution("error", "only one statement can run at a time"))
            if statement.type.name not in ("SELECT", "MULTI"):  # PIVOT first makes a type of its values
                raise FailedError(REFUSED)
            self._duckdb.begin()
            try:
                cursor = self._duckdb.execute(statement)
                names, types = zip(*((each[0], str(each[1])) for each in cursor.description), strict=True)
                return read(Result(names, self._chunks(types), reach.unstable, "FLOAT" in types))
            finally:
                with suppress(duckdb.TransactionException):
                    self._duckdb.rollback()
        except duckdb.OutOfMemoryException:
            raise MemoryError from None
        except (duckdb.Error, ValueError, ArithmeticError, RecursionError, TypeError) as error:
            self._is_broken = isinstance(error, duckdb.FatalException)
            if isinstance(error, _FAULTS):
                raise FailedError(Unreadable(str(error), damaged=False)) from None
            if isinstance(error, duckdb.PermissionException):
                raise FailedError(Execution("refused", f"{OWN_TABLES_ONLY}, and no file")) from None
            if "in read-only mode" in str(error):
                raise FailedError(REFUSED) from None
            raise FailedError(Execution("error", str(error).partition("\n\nLINE ")[0][:2000])) from None

    def _chunks(self, types: tuple[str, ...]) -> Iterator[list[ResultRow]]:
        readers = [_READERS.get(each) for each in types]
        while rows := self._duckdb.fetchmany(CHUNK_ROWS):
            if any(readers):
                rows = [
                    tuple(v if v is None or not f else f(v) for f, v in zip(readers, row, strict=True))
                    for row in rows
                ]
            yield self._cells(rows)


# The driver leaves JSON as text, and gives a 4-byte float digits that it never had.
_READERS: dict[str, Callable[[Any], Any]] = {"JSON": json.loads, "FLOAT": lambda value: float(f"{value:.7g}")}


def _query_of(view: str) -> str:
    """What follows `CREATE VIEW name AS`."""
    return view[next(token.end() for token in tokens(view) if token[0].upper() == "AS") :]
