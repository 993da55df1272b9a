"""Prints the rows of a query."""

import csv
import sys
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console
from rich.text import Text

from rollmill.report.duck import Connection, distinct_names
from rollmill.report.reader import VIEWS
from rollmill.report.terminal import plain_table, printable
from rollmill.report.unfinished import open_tables

TABLE_ROWS = 200
CELL_CHARACTERS = 2000
# Wide enough that a table sent to a file or a pager is never squeezed.
PIPED_COLUMNS = 10_000

_json = msgspec.json.Encoder(decimal_format="number", enc_hook=str)


def print_tables(folder: Path) -> None:
    table = plain_table("Table", "rows", "columns", labels=3)
    table.columns[1].justify = "right"
    with open_tables(folder) as connection:
        for name, rows, columns in connection.execute(
            "SELECT table_name, estimated_size, string_agg(column_name, ', ' ORDER BY column_index) "
            "FROM duckdb_columns() AS c LEFT JOIN duckdb_tables() USING (table_oid, table_name) "
            "WHERE NOT c.internal GROUP BY ALL ORDER BY 1"
        ).fetchall():
            table.add_row(name, "" if rows is None else f"{rows:,}", columns)
    for name, view in VIEWS.items():
        table.add_row(name, "", ", ".join(view.columns))
    Console(highlight=False).print(table)


def print_table(cursor: Connection) -> None:
    rows = cursor.fetchmany(TABLE_ROWS + 1)
    names = _names(cursor)
    table = plain_table(*map(printable, names), labels=len(names))
    for position, column in enumerate(table.columns):
        if any(type(row[position]) in (int, float, Decimal) for row in rows):
            column.justify = "right"
    for row in rows[:TABLE_ROWS]:
        table.add_row(*map(_cell, row))
    Console(width=None if sys.stdout.isatty() else PIPED_COLUMNS).print(table)
    if len(rows) > TABLE_ROWS:
        print(f"Only the first {TABLE_ROWS} rows are shown. --format csv prints all.", file=sys.stderr)


def print_csv(cursor: Connection) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(_names(cursor))
    writer.writerows([_flat(value) for value in row] for row in _rows(cursor))


def print_jsonl(cursor: Connection) -> None:
    names = distinct_names(cursor)
    for row in _rows(cursor):
        print(_json.encode(dict(zip(names, row, strict=True))).decode())


def _names(cursor: Connection) -> list[str]:
    return [column[0] for column in cursor.description]


def _rows(cursor: Connection) -> Iterator[tuple[Any, ...]]:
    while batch := cursor.fetchmany(1024):
        yield from batch


def _flat(value: object) -> object:
    return _json.encode(value).decode() if isinstance(value, list | dict | tuple | bool) else value


def _cell(value: object) -> Text:
    if value is None:
        return Text("NULL", "dim")
    text = f"{round(value, 6):.15g}" if isinstance(value, float) and abs(value) > 1e-4 else str(_flat(value))
    return Text(printable(text[:CELL_CHARACTERS]) + ("…" if len(text) > CELL_CHARACTERS else ""))
