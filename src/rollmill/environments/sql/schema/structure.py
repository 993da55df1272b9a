"""A database's tables, columns and keys, and how SQLite reports them."""

import itertools
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, cast

from rollmill.core.errors import InfrastructureError, InputError
from rollmill.environments.sql.connection import Unreadable, connect_read_only
from rollmill.environments.sql.dialects import SQLITE, FailedError, dialect_of

if TYPE_CHECKING:
    from rollmill.environments.sql.dialects.typed import TypedConnection

Kind = Literal[
    "integer", "decimal", "float", "text", "date", "timestamp", "boolean", "uuid", "binary", "other"
]

_LAST_PART = re.compile(r'(?:"(?:[^"]|"")*"|[^".]+)$')


class Spelled(str):
    """A name as a query must write it: quoted if need be, and after its schema if need be."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Column:
    name: str
    type: str  # as declared, possibly empty
    comment: str = ""
    kind: Kind = "other"  # SQLite's columns have none


@dataclass(frozen=True, slots=True)
class ForeignKey:
    columns: tuple[str, ...]
    parent: str
    parent_columns: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Table:
    name: str
    columns: tuple[Column, ...]
    primary_key: tuple[str, ...]
    foreign_keys: tuple[ForeignKey, ...] = ()
    is_view: bool = False
    # SQLite's tables leave these empty.
    schema: str = ""
    comment: str = ""
    unique: tuple[str, ...] = ()  # the columns of any unique index
    definition: str = ""  # a view's query

    @property
    def is_qualified(self) -> bool:
        return not _LAST_PART.fullmatch(self.name)


def bare(name: str) -> str:
    """Without its schema and its quotes."""
    if not (isinstance(name, Spelled) and (last := _LAST_PART.search(name))):
        return name
    return last[0][1:-1].replace('""', '"') if last[0].startswith('"') else last[0]


@contextmanager
def browsing(path: str) -> Iterator["sqlite3.Connection | TypedConnection"]:
    """For rollmill's own queries, in any dialect."""
    if (dialect := dialect_of(path)) == SQLITE:
        with reading(path) as connection:
            yield connection
        return
    try:
        with closing(dialect.connect(path, None)) as typed:
            yield cast("TypedConnection", typed)
    except FailedError as failure:
        assert isinstance(failure.reply, Unreadable)
        kind = InputError if failure.reply.damaged else InfrastructureError
        raise kind(f"{path} cannot be read: {failure.reply.reason}.") from None


@contextmanager
def reading(path: str) -> Iterator[sqlite3.Connection]:
    """Text that is not UTF-8 is read with replacement characters."""
    try:
        with closing(connect_read_only(path)) as connection:
            connection.text_factory = lambda cell: cell.decode(errors="replace")
            yield connection
    except sqlite3.Error as error:
        raise InputError(f"{path} cannot be read: {error}.") from None


@contextmanager
def skipping_unusable() -> Iterator[None]:
    """Passes over a broken view or a table that needs an absent extension, but never a lock or a bad disk."""
    try:
        yield
    except sqlite3.OperationalError as error:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF != sqlite3.SQLITE_ERROR:
            raise


def quoted(name: str) -> str:
    return name if isinstance(name, Spelled) else '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def read_tables(connection: "sqlite3.Connection | TypedConnection") -> list[Table]:
    """Tables and views, in SQLite in the order of their creation."""
    if not isinstance(connection, sqlite3.Connection):
        return connection.read_tables()
    listed = connection.execute(
        r"SELECT name, type FROM sqlite_master WHERE type IN ('table', 'view') "
        r"AND name NOT LIKE 'sqlite\_%' ESCAPE '\' ORDER BY rowid"
    ).fetchall()
    internal = {row[1] for row in connection.execute("PRAGMA table_list") if row[2] == "shadow"}
    tables: dict[str, Table] = {}
    for name, kind in listed:
        with skipping_unusable():
            if name not in internal and (table := _read_table(connection, name, kind)).columns:
                tables[name.lower()] = table
    return [replace(each, foreign_keys=_foreign_keys(connection, each, tables)) for each in tables.values()]


def tables_in(path: str) -> list[Table]:
    with browsing(path) as connection:
        return read_tables(connection)


def column_names(tables: Iterable[Table]) -> dict[str, frozenset[str]]:
    """By table, all in lower case."""
    names: dict[str, frozenset[str]] = {}
    for table in tables:  # namesakes in two schemas count as one
        name = bare(table.name).lower()
        names[name] = names.get(name, frozenset()) | {bare(column.name).lower() for column in table.columns}
    return names


def names_in(path: str) -> frozenset[str]:
    """Its table and column names in lower case. Empty for a database that is missing or unreadable."""
    try:
        tables = tables_in(path)
    except (InputError, OSError):
        return frozenset()
    names = [table.name for table in tables] + [column.name for table in tables for column in table.columns]
    return frozenset(bare(name).lower() for name in names)


def _read_table(connection: sqlite3.Connection, name: str, kind: str) -> Table:
    rows = connection.execute("SELECT name, type, pk FROM pragma_table_xinfo(?) WHERE hidden != 1", [name])
    described = rows.fetchall()
    columns = tuple(Column(column, " ".join(declared.split())) for column, declared, _ in described)
    key = tuple(column for column, _, rank in sorted(described, key=lambda row: row[2]) if rank)
    return Table(name, columns, key, is_view=kind == "view")


def _foreign_keys(
    connection: sqlite3.Connection, table: Table, tables: dict[str, Table]
) -> tuple[ForeignKey, ...]:
    """Spelled as their tables spell them. A key that points at nothing would mislead, and is left out."""
    rows = connection.execute(
        'SELECT id, "table", "from", "to" FROM pragma_foreign_key_list(?) ORDER BY id DESC, seq', [table.name]
    )
    keys = []
    for _, group in itertools.groupby(rows, key=lambda row: row[0]):
        _, parents, sources, targets = zip(*group, strict=True)
        if parent := tables.get(parents[0].lower()):
            own = _spelled(table, sources)
            theirs = parent.primary_key if None in targets else _spelled(parent, targets)
            if len(own) == len(theirs) == len(sources):
                keys.append(ForeignKey(own, parent.name, theirs))
    return tuple(dict.fromkeys(keys))


def _spelled(table: Table, names: tuple[str, ...]) -> tuple[str, ...]:
    known = {column.name.lower(): column.name for column in table.columns}
    return tuple(known[name.lower()] for name in names if name.lower() in known)
