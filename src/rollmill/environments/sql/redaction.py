"""Takes credentials out of a result before it is shown. What is graded is the whole result."""

import functools
import sqlite3
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from rollmill.environments.sql.lexer import tokens
from rollmill.environments.sql.messages import Cell, Database, Execution, Query, decode_rows
from rollmill.environments.sql.schema.credentials import credential_columns
from rollmill.environments.sql.schema.structure import quoted, read_tables, reading, skipping_unusable
from rollmill.environments.sql.summary import SHOWN_CELL_LENGTH, TAIL_ROWS

HIDDEN = "<hidden>"

Columns = set[tuple[str, str]]  # each as its table's name and its own


def redacted(query: Query, result: Execution) -> Execution:
    """A query may rename, cut or join a credential. So if it reads one, text must come from elsewhere."""
    if not result.row_count:
        return result
    credentials, ordinary = _columns(query.database)
    if not credentials:
        return result
    with reading(query.database.path) as connection:
        read = _columns_read(connection, query.sql)
        if read.isdisjoint(credentials):
            return result
        shown = [*decode_rows(result.head), *decode_rows(result.rows or result.tail)[-TAIL_ROWS:]]
        hidden = set()
        for position, (name, *cells) in enumerate(zip(result.columns, *shown, strict=True)):
            likeliest_first = sorted(read & ordinary, key=lambda column: column[1] != name)
            numbers = {cell for cell in cells if isinstance(cell, int | float)}
            if any(_is_in(connection, read & credentials, cell) for cell in numbers) or not all(
                _is_in(connection, likeliest_first, cell) for cell in set(cells) - numbers if cell
            ):
                hidden.add(position)

    def without(encoded: bytes) -> bytes:
        rows = decode_rows(encoded)
        return msgspec.msgpack.encode(
            [
                [HIDDEN if at in hidden and cell is not None else cell for at, cell in enumerate(row)]
                for row in rows
            ]
        )

    parts = {name: without(rows) for name in ("rows", "head", "tail") if (rows := getattr(result, name))}
    return msgspec.structs.replace(result, **parts)


@functools.lru_cache(256)
def _columns(database: Database) -> tuple[Columns, Columns]:
    """The credentials, and the other columns of its tables."""
    with reading(database.path) as connection:
        tables = read_tables(connection)
        credentials = credential_columns(connection, tables)
    stored = {(table.name, column.name) for table in tables if not table.is_view for column in table.columns}
    return credentials, stored - credentials


def _columns_read(connection: sqlite3.Connection, sql: str) -> Columns:
    """Also through `*` and views. The query is only compiled."""
    read: Columns = set()

    def note(action: int, table: str | None, column: str | None, *_: str | None) -> int:
        if action == sqlite3.SQLITE_READ:
            read.add((table or "", column or ""))
        return sqlite3.SQLITE_OK

    start = next(token.start() for token in tokens(sql) if token[0] != ";")
    connection.set_authorizer(note)
    with suppress(sqlite3.OperationalError):  # it is an EXPLAIN itself, and shows no data
        connection.execute(f"EXPLAIN {sql[start:]}")
    connection.set_authorizer(None)
    return read


def _is_in(connection: sqlite3.Connection, columns: Iterable[tuple[str, str]], cell: Cell) -> bool:
    cut = f"substr({{}}, 1, {SHOWN_CELL_LENGTH})".format
    for table, column in columns:
        with skipping_unusable():
            query = f"SELECT 1 FROM {quoted(table)} WHERE {cut(quoted(column))} = {cut('?')} LIMIT 1"
            if connection.execute(query, [cell]).fetchone():
                return True
    return False
