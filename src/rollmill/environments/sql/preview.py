"""How a result is shown to a model, with credentials taken out."""

import functools
import re
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Literal

import msgspec

from rollmill.environments.sql.connection import Cell, Database, Execution, Query, decode_rows
from rollmill.environments.sql.databases import structure_key
from rollmill.environments.sql.dialects import SQLITE
from rollmill.environments.sql.dialects.typed import Browsed, TypedConnection
from rollmill.environments.sql.lexer import tokens
from rollmill.environments.sql.rules import SHOWN_CELL_LENGTH, TAIL_ROWS
from rollmill.environments.sql.schema.credentials import credential_columns
from rollmill.environments.sql.schema.structure import (
    Table,
    bare,
    browsing,
    literal,
    quoted,
    read_tables,
    skipping_unusable,
)

PreviewStyle = Literal["table", "pandas"]

SHOWN_COLUMNS = 10
SHOWN_CHARACTERS = 60  # of one value
PANDAS_CHARACTERS = 300  # of the whole frame


def describe(query: Query, execution: Execution, style: PreviewStyle) -> tuple[str, str | None]:
    """The feedback, and the preview in it if the query ran."""
    if execution.status != "ok":
        return f"Error: {execution.error}", None
    execution = redacted(query, execution)
    preview = _pandas_frame(execution) if style == "pandas" else _table(execution)
    return f"OK. Result rows (preview): {preview}", preview


def _table(execution: Execution) -> str:
    rows, count, width = decode_rows(execution.head), execution.row_count, len(execution.columns)
    lines = [" | ".join(map(_cell, row[:SHOWN_COLUMNS])) for row in (execution.columns, *rows)]
    size = f"{count:,} row{'' if count == 1 else 's'}"
    if count > len(rows):
        size = f"first {len(rows)} of {size}"
    if width > SHOWN_COLUMNS:
        size += f", first {SHOWN_COLUMNS} of {width} columns"
    return "\n".join([*lines, f"({size})"])


def _cell(value: Cell) -> str:
    if value is None:
        return "NULL"
    text = f"x'{value.hex()}'" if isinstance(value, bytes) else str(value).replace("\n", "\\n")
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[: SHOWN_CHARACTERS - 3]}..."


@functools.lru_cache(128)  # it takes longer than most queries, and a task's answers give few results
def _pandas_frame(execution: Execution) -> str:
    """As pandas 2 prints it, which is what MATS checkpoints were trained on."""
    import pandas as pd

    count = execution.row_count
    if execution.rows is not None:
        rows, index = decode_rows(execution.rows), None
    else:  # only the ends are printed
        head, tail = decode_rows(execution.head), decode_rows(execution.tail)
        ends = dict(enumerate(head)) | dict(enumerate(tail, count - len(tail)))
        rows, index = list(ends.values()), list(ends)
    # pandas 3 would give text a type of its own, which is slow and whose missing values print as NaN.
    frame = pd.DataFrame(rows, index, pd.Index(execution.columns, dtype=object), dtype=object)
    for position, cells in enumerate(zip(*rows, strict=True)):
        if str not in map(type, cells):
            frame.isetitem(position, pd.Series(cells, index))
    text = frame.to_string(
        max_rows=5, max_cols=10, max_colwidth=50, line_width=80, show_dimensions="truncate"
    )
    return str(text).replace(f"\n[{len(rows)} rows x ", f"\n[{count} rows x ")[:PANDAS_CHARACTERS]


# Takes credentials out of a result before it is shown. What is graded is the whole result.

HIDDEN = "<hidden>"
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d( \d\d:\d\d:\d\d(\.\d{1,6})?)?")

Columns = set[tuple[str, str]]  # each as its table's name and its own


def redacted(query: Query, result: Execution) -> Execution:
    """A query may rename, cut or join a credential. So if it reads one, text must come from elsewhere."""
    if not result.row_count:
        return result
    tables, credentials, ordinary = _columns(structure_key(query.database))
    if not credentials:
        return result
    named = None if query.database.dialect == SQLITE.key else _columns_named(query, tables)
    if named is not None and named.isdisjoint(credentials):  # which saves connecting
        return result
    with browsing(query.database.path) as connection:
        read = _columns_read(connection, query.sql) if isinstance(connection, sqlite3.Connection) else named
        assert read is not None
        if read.isdisjoint(credentials):
            return result
        shown = [*decode_rows(result.head), *decode_rows(result.rows or result.tail)[-TAIL_ROWS:]]
        hidden = set()
        for position, (name, *cells) in enumerate(zip(result.columns, *shown, strict=True)):
            likeliest_first = sorted(read & ordinary, key=lambda column: column[1] != name)
            if named is not None:  # a moment is shown in another form than it is stored in
                cells = [cell for cell in cells if not _MOMENT.fullmatch(str(cell))]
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
def _columns(database: Database) -> tuple[list[Table], Columns, Columns]:
    """Its tables, their credentials, and their other columns."""
    with browsing(database.path) as connection:
        tables = read_tables(connection)
        credentials = credential_columns(connection, tables)
    stored = {(table.name, column.name) for table in tables if not table.is_view for column in table.columns}
    return tables, credentials, stored - credentials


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


def _columns_named(query: Query, tables: Sequence[Table]) -> Columns:
    """Those that it may read, also through views. A whole row, or a doubt, counts as all of its table's."""
    from sqlglot import exp

    from rollmill.environments.sql.syntax import parse

    texts, read = [query.sql], Columns()
    for text in texts:
        tree, lowered = parse(text, query.database.dialect), text.lower()
        named = [table for table in tables if bare(table.name).lower() in lowered]
        texts += {table.definition for table in named if table.definition}.difference(texts)
        nodes = list(tree.walk()) if tree else []
        names = {node.name.lower() for node in nodes if isinstance(node, exp.Identifier)}
        sources = {node.alias_or_name.lower() for node in nodes if isinstance(node, exp.Table)}
        reads_all = not sources or any(
            (isinstance(node, exp.Star) and not isinstance(node.parent, exp.Count))
            or isinstance(node, exp.Columns | exp.PositionalColumn | exp.Pivot | exp.Summarize)
            or (isinstance(node, exp.Column) and node.name.lower() in sources)
            or (isinstance(node, exp.Column) and node.name.lower() in ("row_to_json", "to_json", "to_jsonb"))
            or (isinstance(node, exp.Table) and bool(node.alias_column_names))
            for node in nodes
        )
        read |= {
            (table.name, column.name)
            for table in named
            for column in table.columns
            if reads_all or bare(column.name).lower() in names
        }
    return read


def _is_in(connection: Browsed, columns: Iterable[tuple[str, str]], cell: Cell) -> bool:
    cut = f"substr({{}}, 1, {SHOWN_CELL_LENGTH})".format
    for table, column in columns:
        if isinstance(connection, TypedConnection):
            start = literal(str(cell)[:SHOWN_CELL_LENGTH].replace("\0", ""))
            own = cut(f"CAST({column} AS text)")
            if connection.scan(f"SELECT 1 FROM {table} WHERE {own} = {start} LIMIT 1"):
                return True
            continue
        with skipping_unusable():
            query = f"SELECT 1 FROM {quoted(table)} WHERE {cut(quoted(column))} = {cut('?')} LIMIT 1"
            if connection.execute(query, [cell]).fetchone():
                return True
    return False
