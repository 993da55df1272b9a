"""Builds small databases with another's tables and other rows. The original is only read.

A copy depends on the original's content and its own number alone, so the workflow and the reward agree.
"""

import random
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

from rollmill.core.ids import number
from rollmill.environments.sql.messages import Cell
from rollmill.environments.sql.schema.credentials import credential_columns
from rollmill.environments.sql.schema.structure import (
    ForeignKey,
    Table,
    quoted,
    read_tables,
    reading,
    skipping_unusable,
)
from rollmill.store.atomic import replacing

RECIPE = 2  # in the key of every stored copy and of its results. Raise it when a copy would differ
BLOCKS, BLOCK_ROWS = 10, 400  # of a large table. Neighbouring rows tend to belong together
KEPT_SHARE = 0.75
LONGEST_VALUE = 1000
LONGEST_CHAIN = 16  # of references, as from an employee up through the managers
INVENTED_ROWS, FIRST_INVENTED_VALUE = 23, 70_001

Row = dict[str, Cell]


def write_altered_copy(original: str, copy: Path, copy_number: int) -> None:
    """Some rows are gone, and some have traded values. Every key that was valid still is."""
    with reading(original) as source:
        source.execute("PRAGMA temp_store = MEMORY")
        tables = [table for table in read_tables(source) if not table.is_view]
        parts = {table.name: _Part(source, table, tables, copy_number) for table in tables}
        _add_referenced_rows(parts)
        for part in parts.values():
            part.trade_values()
        _replace_credentials(parts, sorted(credential_columns(source, tables)))
        _write(source, {name: part.rows for name, part in parts.items()}, copy)


def write_invented_copy(original: str, copy: Path) -> None:
    """It shares no value and no row count with the original. Row i of every table joins row i of any."""
    with reading(original) as source:
        names = [table.name for table in read_tables(source) if not table.is_view]
        sizes = {_count(source, name, most=INVENTED_ROWS + len(names) + 1) for name in names}
        size = min(set(range(INVENTED_ROWS, INVENTED_ROWS + len(names) + 1)) - sizes)
        values = range(FIRST_INVENTED_VALUE, FIRST_INVENTED_VALUE + size)
        columns = {name: _stored_columns(source, name) for name in names}
        _write(
            source, {name: [dict.fromkeys(columns[name], each) for each in values] for name in names}, copy
        )


class _Part:
    """The rows of one table that go into a copy."""

    def __init__(
        self, source: sqlite3.Connection, table: Table, tables: Sequence[Table], copy_number: int
    ) -> None:
        self._source, self.table = source, table
        self._random = random.Random(number("probe", table.name, copy_number))
        self._columns = _stored_columns(source, table.name)
        keys = _key_columns(source, table, tables)
        self._free = [column for column in self._columns if column not in keys]
        cells = (quoted(each) if each in keys else _shortened(quoted(each)) for each in self._columns)
        self._select = f"SELECT {', '.join(cells)} FROM main.{quoted(table.name)}"
        self.rows: list[Row] = []
        with skipping_unusable():
            self.rows = self._some_rows()

    def add_rows_with(self, columns: Sequence[str], keys: Sequence[tuple[Cell, ...]]) -> list[Row]:
        """The rows with these keys that were not there yet."""
        slots, listed = [f"c{at}" for at in range(len(columns))], ", ".join(map(quoted, columns))
        self._source.execute(f"CREATE TEMP TABLE rollmill_wanted ({', '.join(slots)})")
        self._source.executemany(f"INSERT INTO rollmill_wanted VALUES ({', '.join('?' * len(slots))})", keys)
        # With `+`, a value takes the type of the column that it is compared with, as a foreign key does.
        wanted = f"SELECT {', '.join(f'+{slot}' for slot in slots)} FROM rollmill_wanted"
        found: list[Row] = []
        with skipping_unusable():
            found = self._read(f"WHERE ({listed}) IN ({wanted}) GROUP BY {listed}")
        self._source.execute("DROP TABLE temp.rollmill_wanted")
        present = {tuple(row.values()) for row in self.rows}
        added = [row for row in found if tuple(row.values()) not in present]
        self.rows += added
        return added

    def trade_values(self) -> None:
        """In each column that is part of no key, half of the rows pass their values on."""
        for column in self._free if len(self.rows) > 1 else ():
            rows = self._random.sample(self.rows, max(2, len(self.rows) // 2))
            values = [row[column] for row in rows]
            for row, value in zip(rows, [*values[1:], values[0]], strict=True):
                row[column] = value

    def _some_rows(self) -> list[Row]:
        blocks = range(-(-_count(self._source, self.table.name) // BLOCK_ROWS))
        starts = sorted(self._random.sample(blocks, min(BLOCKS, len(blocks))))
        reads = (f"NOT INDEXED LIMIT {BLOCK_ROWS} OFFSET {start * BLOCK_ROWS}" for start in starts)
        rows = [row for clause in reads for row in self._read(clause)]
        size = int(len(rows) * KEPT_SHARE) or len(rows)
        return [rows[at] for at in sorted(self._random.sample(range(len(rows)), size))]

    def _read(self, clause: str) -> list[Row]:
        found = self._source.execute(f"{self._select} {clause}")
        return [dict(zip(self._columns, row, strict=True)) for row in found]


def _add_referenced_rows(parts: Mapping[str, _Part]) -> None:
    """Where a chain of references is too long to follow, its last row refers to a row that is there."""
    added = {name: list(part.rows) for name, part in parts.items()}
    for _ in range(LONGEST_CHAIN):
        latest, added = added, {name: [] for name in parts}
        for key, rows in _references(parts, latest):
            wanted = list(dict.fromkeys(_values(row, key.columns) for row in rows))
            added[key.parent] += parts[key.parent].add_rows_with(key.parent_columns, wanted)
    for key, rows in _references(parts, added):
        for row, parent in zip(rows, parts[key.parent].rows, strict=False):
            row.update(zip(key.columns, _values(parent, key.parent_columns), strict=True))


def _replace_credentials(parts: Mapping[str, _Part], columns: Sequence[tuple[str, str]]) -> None:
    """A copy lies in the cache, which people share. Equal values stay equal, and keep their type."""
    numbers: dict[Cell, int] = {}
    for table, column in columns:
        for row in parts[table].rows:
            if cell := row.get(column):
                stand_in = numbers.setdefault(cell, len(numbers) + 1)
                row[column] = b"%d" % stand_in if isinstance(cell, bytes) else type(cell)(stand_in)


def _references(
    parts: Mapping[str, _Part], among: Mapping[str, Sequence[Row]]
) -> Iterator[tuple[ForeignKey, list[Row]]]:
    """Each foreign key, with those of the rows whose parent is not in the copy."""
    for name, part in parts.items():
        for key in part.table.foreign_keys if among[name] else ():
            if parent := parts.get(key.parent):
                present = {_values(row, key.parent_columns) for row in parent.rows}
                own = ((row, _values(row, key.columns)) for row in among[name])
                if rows := [row for row, values in own if None not in values and values not in present]:
                    yield key, rows


def _values(row: Row, columns: Sequence[str]) -> tuple[Cell, ...]:
    return tuple(map(row.get, columns))


def _key_columns(source: sqlite3.Connection, table: Table, tables: Sequence[Table]) -> set[str]:
    unique = source.execute(
        "SELECT part.name FROM pragma_index_list(?) AS list, pragma_index_info(list.name) AS part "
        'WHERE list."unique"',
        [table.name],
    )
    referring = (key for each in tables for key in each.foreign_keys if key.parent == table.name)
    return {
        *table.primary_key,
        *(column for (column,) in unique),
        *(column for key in table.foreign_keys for column in key.columns),
        *(column for key in referring for column in key.parent_columns),
    }


def _stored_columns(source: sqlite3.Connection, table: str) -> list[str]:
    """Without the generated ones."""
    return [name for (name,) in source.execute("SELECT name FROM pragma_table_info(?)", [table])]


def _shortened(column: str) -> str:
    return f"iif(length({column}) > {LONGEST_VALUE}, substr({column}, 1, {LONGEST_VALUE}), {column})"


def _count(source: sqlite3.Connection, table: str, most: int | None = None) -> int:
    rows = quoted(table) if most is None else f"(SELECT 1 FROM {quoted(table)} LIMIT {most})"
    with skipping_unusable():
        return int(source.execute(f"SELECT count(*) FROM {rows}").fetchone()[0])
    return 0


def _write(source: sqlite3.Connection, rows: Mapping[str, Sequence[Row]], copy: Path) -> None:
    """What cannot be made here, such as a table that needs an extension, is left out. Triggers always are."""
    listed = source.execute("SELECT type, name, sql FROM sqlite_master WHERE sql NOTNULL ORDER BY rowid")
    definitions = listed.fetchall()
    with closing(sqlite3.connect(":memory:")) as built:
        built.execute("PRAGMA ignore_check_constraints = ON")
        for name, sql in ((name, sql) for kind, name, sql in definitions if kind == "table" and name in rows):
            with skipping_unusable(), suppress(sqlite3.IntegrityError):
                built.execute(sql)
                for first in rows[name][:1]:
                    columns, slots = ", ".join(map(quoted, first)), ", ".join("?" * len(first))
                    insert = f"INSERT OR IGNORE INTO {quoted(name)} ({columns}) VALUES ({slots})"
                    built.executemany(insert, (tuple(row.values()) for row in rows[name]))
        for sql in (sql for kind, _, sql in definitions if kind in ("index", "view")):
            with skipping_unusable(), suppress(sqlite3.IntegrityError):
                built.execute(sql)
        built.commit()
        content = built.serialize() if rows else b""
    with replacing(copy) as scratch:
        scratch.write_bytes(content)
