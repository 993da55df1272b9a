"""What DuckDB and PostgreSQL share: typed values, a catalog with schemas, and a check of names."""

import datetime
import json
import math
import re
import sqlite3
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from functools import cached_property
from operator import length_hint
from types import NoneType
from typing import Any

from rollmill.environments.sql.connection import Cell, Execution, Limits, ResultRow
from rollmill.environments.sql.dialects import Connection, FailedError, Read, Result
from rollmill.environments.sql.dialects.guard import Guard, Named, Reach
from rollmill.environments.sql.dialects.overlay import Overlay
from rollmill.environments.sql.lexer import tokens
from rollmill.environments.sql.rules import NO_SQL
from rollmill.environments.sql.schema.structure import Column, Kind, Table

REFUSED = Execution("refused", "only a SELECT may run (to list columns, use information_schema.columns)")
OWN_TABLES_ONLY = "a query may only read this database's own tables"
NESTED_DIGITS = 10  # of a number in an array or in JSON, which is compared as text

_KINDS: dict[Kind, str] = {
    "integer": r"u?(tiny|small|big|huge)?int(eger)?",
    "decimal": r"(numeric|decimal)(\(.*\))?",
    "float": r"real|float|double( precision)?",
    "text": r"(text|citext|varchar|character( varying)?)(\(\d+\))?",
    "date": r"date",
    "timestamp": r"timestamp[\w ()]*",
    "boolean": r"boolean",
    "uuid": r"uuid",
    "binary": r"bytea|blob",
}


class TypedConnection(Connection):
    engine: str  # with its version
    limits: Limits | None
    catalog = ""  # see `Overlay`

    @abstractmethod
    def rows(self, sql: str) -> list[tuple[Any, ...]]:
        """Runs a query of rollmill's own."""

    @abstractmethod
    def scan(self, sql: str) -> list[tuple[Any, ...]]:
        """As `rows`, but a table that cannot be queried has none."""

    @abstractmethod
    def read_tables(self) -> list[Table]:
        """Those that a query may read."""

    @abstractmethod
    def read_names(self) -> Iterable[Named]: ...

    @abstractmethod
    def _execute(self, sql: str, read: Callable[[Result], Read], reach: Reach) -> Read: ...

    _OPENERS = frozenset({"select", "with", "values", "table", "("})

    @cached_property
    def guard(self) -> Guard:
        return Guard(self.read_names())

    @cached_property
    def overlay(self) -> Overlay:
        return Overlay(self.read_tables(), self.catalog)

    def begin(self) -> None:
        assert self.guard

    def run(self, sql: str, copy: int | None, read: Callable[[Result], Read]) -> Read:
        first = next((token[0].lower() for token in tokens(sql) if token[0] != ";"), None)
        if first is None:
            raise FailedError(NO_SQL)
        if "\0" in sql:
            raise FailedError(Execution("error", "the query contains a null character"))
        if first not in self._OPENERS:
            raise FailedError(REFUSED)
        reach = self.guard.reach(sql)
        if reach.forbidden:
            raise FailedError(Execution("refused", f"{OWN_TABLES_ONLY}, so it cannot use {reach.forbidden}"))
        if copy is not None:
            sql = self.overlay.applied(sql, copy)
            if any(map(self.overlay.is_needed_by, reach.sealed)) or self.guard.reach(sql).forbidden:
                raise FailedError(Execution("error", "the query would read past the copy"))
        return self._execute(sql, read, reach)

    def _cells(self, rows: Sequence[tuple[Any, ...]]) -> list[ResultRow]:
        assert self.limits
        columns, most = [], self.limits.max_cell_bytes
        for values in zip(*rows, strict=True):
            types = set(map(type, values)) - {NoneType}
            is_plain = types == {str} or (
                types == {int} and max(map(abs, filter(None, values)), default=0) < 2**63
            )
            columns.append(cells := values if is_plain else tuple(map(cell_of, values)))
            if not types <= {int, float} and max(map(length_hint, cells)) > most:
                raise FailedError(Execution("too_large", f"a value is longer than {most:,} bytes"))
        return list(zip(*columns, strict=True))

    def first_values(self, table: Table, column: Column, rows: int, longest: int, count: int) -> list[str]:
        """The distinct values of its first rows as text, in storage order."""
        cells = f"SELECT CAST({column.name} AS text) AS cell FROM {table.name} LIMIT {rows}"
        found = self.scan(
            f"SELECT cell FROM (SELECT cell, row_number() OVER () AS n FROM ({cells}) AS cells) AS numbered "
            f"WHERE length(cell) <= {longest} AND trim(cell) <> '' "
            f"GROUP BY cell ORDER BY min(n) LIMIT {count}"
        )
        return [cell for (cell,) in found]


Browsed = sqlite3.Connection | TypedConnection


def kind_of(type_name: str) -> Kind:
    return next((kind for kind, form in _KINDS.items() if re.fullmatch(form, type_name.lower())), "other")


def one_line(comment: str | None) -> str:
    return " ".join((comment or "").split())


def cell_of(value: Any) -> Cell:
    """Values that a person would call equal become equal, whichever type the engine gave them."""
    if value is None or isinstance(value, str | bytes):
        return value
    if isinstance(value, int):
        return value if -(2**63) <= value < 2**63 else str(value)
    if isinstance(value, float):
        return "NaN" if math.isnan(value) else value
    if isinstance(value, Decimal):
        is_whole = value.is_finite() and value.adjusted() < 100 and value == value.to_integral_value()
        return cell_of(int(value) if is_whole else float(value))
    if isinstance(value, datetime.datetime):
        return moment(value.replace(tzinfo=None).isoformat(" "))
    if isinstance(value, list | tuple | dict):
        return (
            json.dumps(_nested(value), ensure_ascii=False, sort_keys=True).encode(errors="replace").decode()
        )
    return str(value)


def moment(text: str) -> str:
    """Midnight is its date, as `date_trunc` gives one for the other."""
    return text.removesuffix(" 00:00:00")


def _nested(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _nested(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_nested, value))
    cell = cell_of(value)
    if isinstance(cell, float) and math.isfinite(cell):
        digits = max(NESTED_DIGITS, len(f"{abs(cell):.0f}") + 4)  # so that a large sum keeps its cents
        rounded = float(f"{cell:.{digits}g}")
        return int(rounded) if rounded.is_integer() else rounded
    return cell.hex() if isinstance(cell, bytes) else cell
