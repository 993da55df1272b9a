"""Runs answers that scored on altered copies of their database, to see whether they were only lucky.

A copy is a small database with the original's tables and other rows. The original is only read. A copy
depends on the original's content and its own number alone, so the workflow and the reward agree.
SQLite's copies are files, which are built here. The other dialects' are in dialects/overlay.py.
"""

import functools
import os
import random
import shutil
import sqlite3
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace
from sqlglot import exp

from rollmill.core.ids import digest, number
from rollmill.environments.sql.connection import Cell, Database, Execution, QueryPair, ResultRow, decode_rows
from rollmill.environments.sql.databases import locate
from rollmill.environments.sql.dialects import SQLITE
from rollmill.environments.sql.dialects.overlay import FIRST_INVENTED_VALUE, INVENTED, INVENTED_ROWS
from rollmill.environments.sql.executor import Executor, ScoredPair, compare
from rollmill.environments.sql.schema.credentials import credential_columns
from rollmill.environments.sql.schema.structure import (
    ForeignKey,
    Table,
    quoted,
    read_tables,
    reading,
    skipping_unusable,
)
from rollmill.environments.sql.syntax import parse
from rollmill.store.atomic import replacing, write_text
from rollmill.store.cache import LABEL_FILE

RECIPE = 2  # in the key of every stored copy and of its results. Raise it when a copy would differ
BLOCKS, BLOCK_ROWS = 10, 400  # of a large table. Neighbouring rows tend to belong together
KEPT_SHARE = 0.75
LONGEST_VALUE = 1000
LONGEST_CHAIN = 16  # of references, as from an employee up through the managers

Row = dict[str, Cell]


class Finding(NamedTuple):
    fragile: bool | None  # None for a wrong answer, and where the gold ran on no copy
    hard_coded: bool


class Probes:
    """Any thread may use it. Without a cache, the copies last until it is closed."""

    def __init__(self, count: int, cache: Path | None) -> None:
        self._numbers, self._cache = range(1, count + 1), cache
        self._building, self._closing = threading.Lock(), ExitStack()

    def build(self, digests: Mapping[Database, str]) -> None:
        for database, content in digests.items():
            for copy_number in (INVENTED, *self._numbers):
                self._copy(database, content, copy_number)

    def examine(
        self, executor: Executor, scored: Mapping[QueryPair, ScoredPair], digests: Mapping[Database, str]
    ) -> dict[QueryPair, Finding]:
        seen = {pair: list[ScoredPair]() for pair in scored if pair.sql != pair.gold_sql}

        def could_be_hard_coded(pair: QueryPair) -> bool:
            return not any(shows_something_new(scored[pair].answer, each.answer) for each in seen[pair])

        for copy_number in self._numbers:
            unsettled = [pair for pair, own in seen.items() if not _differs(own) or could_be_hard_coded(pair)]
            for pair, comparison in self._on_copy(executor, unsettled, digests, copy_number).items():
                seen[pair].append(comparison)
        suspects = list(filter(could_be_hard_coded, seen))
        on_invented = self._on_copy(executor, suspects, digests, INVENTED)
        hard_coded = {
            pair for pair in suspects if pair not in on_invented and _spells_out(pair, scored[pair])
        }
        hard_coded |= {
            pair
            for pair, invented in on_invented.items()
            if not shows_something_new(scored[pair].answer, invented.answer)
            and is_hard_coded(pair, scored[pair], [*seen[pair], invented])
        }
        findings = {}
        for pair, comparison in scored.items():
            fragile = pair in hard_coded or (pair in seen and _differs(seen[pair]))
            findings[pair] = Finding(fragile if comparison.score.correct else None, pair in hard_coded)
        return findings

    def close(self) -> None:
        self._closing.close()

    def _on_copy(
        self, executor: Executor, pairs: list[QueryPair], digests: Mapping[Database, str], copy_number: int
    ) -> dict[QueryPair, ScoredPair]:
        originals = dict.fromkeys(pair.database for pair in pairs)
        copies = {each: self._copy(each, digests.get(each), copy_number) for each in originals}
        keys = {
            copies[each]: digest(digests[each], RECIPE, copy_number) for each in copies if each in digests
        }
        moved = {pair: replace(pair, database=copies[pair.database]) for pair in pairs}
        compared = compare(executor, moved.values(), keys)
        # An overlay has no keys, so a sound query that groups by one can fail on it. That shows nothing.
        return {
            pair: compared[there]
            for pair, there in moved.items()
            if there.database.copy is None or compared[there].answer.status == "ok"
        }

    def _copy(self, database: Database, content: str | None, copy_number: int) -> Database:
        if database.dialect != SQLITE.key:
            return replace(database, copy=copy_number)
        with self._building:
            folder = self._folder / digest(content or database, RECIPE)
            path = folder / f"{copy_number}.sqlite"
            if not path.is_file():
                write_text(folder / LABEL_FILE, Path(database.path).name)
                if copy_number == INVENTED:
                    write_invented_copy(database.path, path)
                else:
                    write_altered_copy(database.path, path, copy_number)
        return locate(str(path))

    @functools.cached_property
    def _folder(self) -> Path:
        if self._cache:
            return self._cache / "probes"
        folder = tempfile.mkdtemp(prefix="rollmill-probes-")
        self._closing.callback(weakref.finalize(self, _remove, folder, os.getpid()))
        return Path(folder)


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # a trainer's forked child must not take the copies from its parent
        shutil.rmtree(folder, ignore_errors=True)


def _differs(comparisons: list[ScoredPair]) -> bool | None:
    verdicts = [each.score.correct for each in comparisons if each.status != "gold_error"]
    return not all(verdicts) if verdicts else None


# Telling a hard-coded answer.

_CONDITIONS = (exp.Predicate, exp.Where, exp.Having, exp.Case, exp.If, exp.Nullif)
_COUNTING = (exp.Star, exp.Count, exp.Sum, exp.Window, exp.Exists)
_MATCHING_ROWS = (exp.Join, exp.Except, exp.Intersect)


def is_hard_coded(pair: QueryPair, original: ScoredPair, copies: Sequence[ScoredPair]) -> bool:
    """Whether an answer carries its result in its text. `copies` holds the same pair on other data.

    A reward is at stake, so a doubt goes to the answer. The rules are in docs/grading.md.
    """
    if not (answers := [each.answer for each in copies if each.answer.status == "ok"]):
        return False
    gold, query = (parse(sql, pair.database.dialect) for sql in (pair.gold_sql, pair.sql))
    # It reads a table that could not be copied, or groups by a key that an overlay lacks.
    if gold_fails := all(each.gold.status == "error" for each in copies):
        reads_nothing = query is not None and not query.find(exp.Table)
        if reads_nothing or pair.database.dialect == SQLITE.key:
            return reads_nothing
    gold_varies = any(each.gold.set_digest not in (None, original.gold.set_digest) for each in copies)
    # An honest query that finds nothing also keeps its result: 0, NULL, or a label that the gold has too.
    telling: set[Cell] = {cell for row in _rows(original.answer) for cell in row if cell}
    telling = telling - _literals(gold) if gold_varies or gold_fails else set()
    if all(answer.set_digest == original.answer.set_digest for answer in answers):
        gold_depends = gold_varies or (gold is not None and _tests_the_data(gold))
        return bool(telling) or (gold_depends and query is not None and not _tests_the_data(query))
    return bool(telling) and query is not None and _selects_only(query, _echoed_columns(query, telling))


def _spells_out(pair: QueryPair, original: ScoredPair) -> bool:
    """For an answer that cannot run on an overlay, so that only its text can tell."""
    gold, query = (parse(sql, pair.database.dialect) for sql in (pair.gold_sql, pair.sql))
    if query is None or query.find(exp.Anonymous):  # a user's function may read a table
        return False
    telling: set[Cell] = {cell for row in _rows(original.answer) for cell in row if cell}
    telling -= _literals(gold)
    return bool(telling & _literals(query)) and _selects_only(query, _echoed_columns(query, telling))


def shows_something_new(original: Execution, elsewhere: Execution) -> bool:
    """Whether it gives a row that it did not give before, NULL aside, which no hard-coded answer does."""
    if elsewhere.status != "ok" or elsewhere.set_digest == original.set_digest:
        return False
    new = _rows(elsewhere) - _rows(original)
    return original.rows is None or any(cell is not None for row in new for cell in row)


def _rows(execution: Execution) -> set[ResultRow]:
    return set(decode_rows(execution.rows or execution.head))


def _literals(query: exp.Expr | None) -> set[Cell]:
    """Each as text and as a number, since SQLite converts. Double quotes may hold text."""
    found: set[Cell] = set()
    for node in query.walk(prune=lambda each: isinstance(each, exp.Limit)) if query else ():
        if isinstance(node, exp.Literal) or (isinstance(node, exp.Identifier) and node.quoted):
            found |= {node.name, *_as_numbers(node.name)}
    return found


def _as_numbers(text: str) -> tuple[float, ...]:
    try:
        return float(text), -float(text)
    except ValueError:
        return ()


def _tests_the_data(query: exp.Query) -> bool:
    return (
        bool(query.find(*_MATCHING_ROWS))
        or any(each.find(exp.Column, exp.AggFunc, exp.Table) for each in query.find_all(*_CONDITIONS))
        or any(each.args.get("group") and each.args.get("having") for each in query.find_all(exp.Select))
        or any(map(_compares_aggregates, query.find_all(exp.Binary)))
    )


def _compares_aggregates(node: exp.Binary) -> bool:
    """As `count(*) - count(email)` does, which counts NULLs without a condition."""
    left, right = node.left.find(exp.AggFunc), node.right.find(exp.AggFunc)
    return left is not None and right is not None and left != right


def _echoed_columns(query: exp.Query, values: set[Cell]) -> set[str]:
    """The names that the query itself ties to these values, as `40 AS n` and `name = 'Ito'` do.

    Beside a filter on something else, such a condition asks a real question: is that one's label '+'?
    """
    names = {value.lower() for value in values if isinstance(value, str)}  # text in double quotes
    names |= {each.alias.lower() for each in query.find_all(exp.Alias) if _is_among(each.this, values)}
    names |= {
        name.lower()
        for each in query.find_all(exp.Values)
        if values & _literals(each)
        for name in each.alias_column_names
    }
    filters = [each for each in query.find_all(exp.Predicate) if each.find(exp.Column) and _literals(each)]
    if all(
        isinstance(each, exp.EQ | exp.In | exp.Like | exp.ILike) and values & _literals(each)
        for each in filters
    ):
        names |= {column.name.lower() for each in filters for column in each.find_all(exp.Column)}
    return names


def _is_among(node: exp.Expr, values: set[Cell]) -> bool:
    return not node.find(exp.Query, exp.Func) and bool(values & _literals(node))


def _selects_only(query: exp.Query, echoed: set[str]) -> bool:
    """Whether its output is made of constants and of those columns."""
    if isinstance(query, exp.SetOperation):
        return _selects_only(query.left, echoed) and _selects_only(query.right, echoed)
    return not any(each.find(*_COUNTING) for each in query.selects) and all(
        column.name.lower() in echoed for each in query.selects for column in each.find_all(exp.Column)
    )


# Building the copies.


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
