"""A column's example values, read once for all questions together."""

import re
import sqlite3
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from rollmill.environments.sql.schema.structure import Column, Table, quoted, skipping_unusable
from rollmill.environments.sql.schema.value_ranking import best_matches

MAX_VALUE_CHARACTERS = 50
MAX_ROWS = 10_000_000
MAX_DISTINCT_VALUES = 1_000_000
BLOCK_ROWS = 2_000_000  # smaller blocks take less memory, but each one has to skip those before it

_NUMERIC_TYPE = re.compile("INT|REAL|FLOA|DOUB", re.IGNORECASE)
_UNSHOWABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ufffd]")
_SEPARATOR = "\x1f"
_IS_SHORT_TEXT = f"typeof(cell) = 'text' AND length(cell) <= {MAX_VALUE_CHARACTERS} AND trim(cell) != ''"

Value = str | int | float


@dataclass(frozen=True, slots=True)
class Examples:
    """One column's values. What a question gets does not depend on the other questions."""

    first: tuple[Value, ...]
    matches: Mapping[int, tuple[Value, ...]]  # by position of the question, best first


def find_examples(
    connection: sqlite3.Connection,
    table: Table,
    column: Column,
    questions: Sequence[frozenset[str]],
    count: int,
) -> Examples:
    """`questions` holds each one's search terms. A view may cost anything to run, so it gets no values."""
    if count and not table.is_view:
        with skipping_unusable():
            if not _NUMERIC_TYPE.search(column.type):
                if (texts := _distinct_texts(connection, table, column)) is not None:
                    return Examples(tuple(texts[:count].to_pylist()), best_matches(texts, questions, count))
                if _has_cell(connection, table, column, _IS_SHORT_TEXT):
                    values = _distinct_values(connection, table, column, MAX_DISTINCT_VALUES)
                    texts = pa.array([each if isinstance(each, str) else "" for each in values], pa.string())
                    return Examples(tuple(values[:count]), best_matches(texts, questions, count))
            return Examples(tuple(_distinct_values(connection, table, column, count)), {})
    return Examples((), {})


def has_null(connection: sqlite3.Connection, table: Table, column: Column) -> bool:
    if not table.is_view:
        with skipping_unusable():
            return _has_cell(connection, table, column, "cell IS NULL")
    return False


def _has_cell(connection: sqlite3.Connection, table: Table, column: Column, condition: str) -> bool:
    query = f"SELECT 1 FROM {_cells(table, _cell(table, column), MAX_ROWS)} WHERE {condition} LIMIT 1"
    return connection.execute(query).fetchone() is not None


def _cell(table: Table, column: Column) -> str:
    """The table's name keeps a bad column from being a string."""
    return f"{quoted(table.name)}.{quoted(column.name)} COLLATE BINARY"


def _cells(table: Table, cell: str, rows: int, start: int = 0) -> str:
    """In storage order, whichever indexes exist."""
    return f"(SELECT {cell} AS cell FROM {quoted(table.name)} NOT INDEXED LIMIT {rows} OFFSET {start})"


def _distinct_values(connection: sqlite3.Connection, table: Table, column: Column, limit: int) -> list[Value]:
    """Those that fit on a line and can be typed back as they are shown."""
    rows = connection.execute(
        f"SELECT DISTINCT cell FROM {_cells(table, _cell(table, column), MAX_ROWS)} "
        f"WHERE typeof(cell) IN ('integer', 'real') OR {_IS_SHORT_TEXT} LIMIT ?",
        [limit],
    )
    return [cell for (cell,) in rows if not isinstance(cell, str) or not _UNSHOWABLE.search(cell)]


def _distinct_texts(connection: sqlite3.Connection, table: Table, column: Column) -> pa.Array | None:
    """What `_distinct_values` gives, several times faster, or None if the column holds more than text.

    SQLite joins a block of cells into one string and Arrow splits it. That makes no Python object for a row,
    needs no B-tree on disk, and lets other threads run.
    """
    # Numbers sort before text, and blobs after it. A number becomes a separator, and so spoils the count.
    cell = ("CASE WHEN +{0} < '' THEN :separator WHEN +{0} < x'' AND length({0}) <= {1} THEN {0} END").format(
        _cell(table, column), MAX_VALUE_CHARACTERS
    )
    distinct = pa.array([], pa.binary())
    for start in range(0, MAX_ROWS, BLOCK_ROWS):
        block = _cells(table, cell, min(BLOCK_ROWS, MAX_ROWS - start), start)
        query = f"SELECT count(*), count(cell), group_concat(cell, :separator) FROM {block}"
        decode, connection.text_factory = connection.text_factory, bytes
        try:
            rows, joined_count, joined = connection.execute(query, {"separator": _SEPARATOR}).fetchone()
        finally:
            connection.text_factory = decode
        if joined_count:
            cells = pc.split_pattern(pa.array([joined], pa.binary()), _SEPARATOR).values
            del joined
            if len(cells) != joined_count:
                return None
            distinct = pc.unique(pa.chunked_array([distinct, cells]))
            distinct = distinct.filter(pc.match_substring_regex(distinct, "[^ ]"))
        if rows < BLOCK_ROWS or len(distinct) >= MAX_DISTINCT_VALUES:
            break
    texts = _decoded(distinct[:MAX_DISTINCT_VALUES])
    return texts.filter(pc.invert(pc.match_substring_regex(texts, _UNSHOWABLE.pattern)))


def _decoded(cells: pa.Array) -> pa.Array:
    try:
        return cells.cast(pa.string())
    except pa.ArrowInvalid:
        return pa.array([cell.decode(errors="replace") for cell in cells.to_pylist()], pa.string())
