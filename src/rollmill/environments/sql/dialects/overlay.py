"""A probe's copy where nothing can be written: common table expressions, named as the tables.

They go in front of the query, and hide the real tables from it. Only a table's schema is cut from its text.
"""

import re
from collections import Counter
from collections.abc import Sequence

from rollmill.core.ids import number
from rollmill.environments.sql.lexer import tokens
from rollmill.environments.sql.schema.structure import Column, Table, bare, quoted

INVENTED = 0  # the altered copies are numbered from 1
INVENTED_ROWS, FIRST_INVENTED_VALUE = 23, 70_001
SEARCHED_ROWS, KEPT_ROWS = 100_000, 4000
SHUFFLES = 3  # that the columns of a table share

_INVENTIONS = {
    "integer": "i",
    "decimal": "CAST(i AS decimal(18, 2))",
    "float": "CAST(i AS double precision)",
    "text": "CAST(i AS text)",
    "date": "DATE '2000-01-01' + i",
    "timestamp": "CAST(DATE '2000-01-01' + i AS {type})",
    "boolean": "i % 2 = 0",
    "uuid": "CAST(md5(CAST(i AS text)) AS uuid)",
}


class Overlay:
    def __init__(self, tables: Sequence[Table], catalog: str = "") -> None:
        """`catalog` is the database's name, where a query may put that in place of the default schema."""
        self._tables = {table.name: table for table in tables}
        self._by_place = {(table.schema.lower(), bare(table.name).lower()): table for table in tables}
        namesakes = Counter(name for _, name in self._by_place)
        # A table that needs its schema keeps that in its label, if the name alone means another.
        self._labels = {
            table.name: f"{table.schema}.{bare(table.name)}"
            if namesakes[bare(table.name).lower()] > 1 and table.is_qualified
            else bare(table.name)
            for table in tables
        }
        if catalog and all(schema != catalog.lower() for schema, _ in self._by_place):
            self._by_place |= {
                (catalog.lower(), bare(each.name).lower()): each for each in tables if not each.is_qualified
            }
        self._by_label = {label.lower(): self._tables[name] for name, label in self._labels.items()}
        self._keys = {
            (name, column)
            for table in tables
            for key in table.foreign_keys
            for name, columns in ((table.name, key.columns), (key.parent, key.parent_columns))
            for column in columns
        } | {(table.name, column) for table in tables for column in (*table.primary_key, *table.unique)}
        self._circular = self._in_circles()

    def is_needed_by(self, sql: str) -> bool:
        return bool(self._unqualified(sql)[1])

    def applied(self, sql: str, copy: int) -> str:
        text, named = self._unqualified(sql)
        definitions: dict[str, str] = {}
        for table in named:
            self._define(table, copy, definitions, ())
        if not definitions:
            return sql
        return f"WITH {', '.join(definitions.values())} SELECT * FROM (\n{text}\n) AS probed"

    def _unqualified(self, sql: str) -> tuple[str, list[Table]]:
        """The statement, and the tables that it may read."""
        found = [token for token in tokens(sql.replace("[", "(").replace("]", ")")) if token[0] != ";"]
        names = [_name_in(token) for token in found]
        pieces, named, done = [], [], found[0].start() if found else 0
        for at, token in enumerate(found):
            is_after_dot = at > 1 and found[at - 1][0] == "."
            if is_after_dot and (table := self._by_place.get((names[at - 2], names[at]))):
                start = found[at - 4 if at > 3 and found[at - 3][0] == "." else at - 2].start()
                pieces += [sql[done:start], quoted(self._labels[table.name])]
                done = token.end()
                named.append(table)
            elif table := self._by_label.get(names[at]):
                named.append(table)
        return "".join(pieces) + sql[done : found[-1].end() if found else 0], named

    def _define(self, table: Table, copy: int, definitions: dict[str, str], above: tuple[str, ...]) -> None:
        """After all that it depends on."""
        if table.name in definitions or table.name in above:
            return
        if table.is_view:
            body, needed = self._unqualified(table.definition)
        elif copy == INVENTED:
            body, needed = _invented(table), []
        else:
            body, needed = self._altered(table, copy)
        for each in needed:
            self._define(each, copy, definitions, (*above, table.name))
        columns = f" ({_listed(table.columns)})"
        definitions[table.name] = f"{quoted(self._labels[table.name])}{columns} AS MATERIALIZED ({body}\n)"

    def _altered(self, table: Table, copy: int) -> tuple[str, list[Table]]:
        """A row in four is gone, with those that refer to it, and about half trade their other values."""
        seed = number("probe", str(table.name)) % 1000 + copy
        first = f"SELECT {_listed(table.columns)} FROM {_source(table)}"
        conditions, parents = [f"(rollmill_row + {seed}) % 4 <> 0 OR rollmill_rows = 1"], []
        for key in table.foreign_keys:
            if key.parent not in self._circular and table.name not in self._circular:
                parents.append(self._tables[key.parent])
                kept = f"SELECT {', '.join(key.parent_columns)} FROM {quoted(self._labels[key.parent])}"
                blank = "".join(f"{column} IS NULL OR " for column in key.columns)
                conditions.append(f"{blank}({', '.join(key.columns)}) IN ({kept})")
        numbered = "SELECT *, row_number() OVER () AS rollmill_row, count(*) OVER () AS rollmill_rows"
        rows = f"{numbered} FROM ({first}) AS head"
        if table.name not in self._circular:
            rows = (
                f"SELECT * FROM ({numbered} FROM ({first} LIMIT {SEARCHED_ROWS}) AS head) AS numbered "
                f"WHERE ({') AND ('.join(conditions)}) ORDER BY rollmill_row LIMIT {KEPT_ROWS}"
            )
        moves = [f"(rollmill_row * {2 + at} + {seed * (at + 1)}) % 7 < 4" for at in range(SHUFFLES)]
        cells = [
            name
            if (table.name, name) in self._keys
            else f"CASE WHEN NOT {moves[at % SHUFFLES]} THEN {name} "
            f"WHEN lead(rollmill_row) OVER w{at % SHUFFLES} IS NULL "
            f"THEN first_value({name}) OVER w{at % SHUFFLES} ELSE lead({name}) OVER w{at % SHUFFLES} END"
            for at, name in enumerate(column.name for column in table.columns)
        ]
        windows = (f"w{at} AS (PARTITION BY {move} ORDER BY rollmill_row)" for at, move in enumerate(moves))
        traded = f"SELECT {', '.join(cells)} FROM ({rows}) AS kept WINDOW {', '.join(windows)}"
        return f"{traded} ORDER BY rollmill_row", parents

    def _in_circles(self) -> set[str]:
        """The tables that refer to themselves, and all that those refer to. They keep every row."""
        above = {}
        for name in self._tables:
            found = above[name] = [key.parent for key in self._tables[name].foreign_keys]
            for parent in found:
                found += {key.parent for key in self._tables[parent].foreign_keys}.difference(found)
        return {each for name, found in above.items() if name in found for each in found}


def _invented(table: Table) -> str:
    """It shares no value and no row count with the original. Row i of every table joins row i of any."""
    cells = (
        _INVENTIONS.get(each.kind, "CAST(NULL AS {type})").format(type=each.type) for each in table.columns
    )
    count = f"SELECT count(*) FROM (SELECT 1 FROM {_source(table)} LIMIT {INVENTED_ROWS + 1}) AS head"
    return (
        f"SELECT {', '.join(cells)} FROM (SELECT CAST(n + {FIRST_INVENTED_VALUE} AS integer) AS i "
        f"FROM generate_series(0, {INVENTED_ROWS}) AS series(n) "
        f"WHERE n < {INVENTED_ROWS} OR ({count}) = {INVENTED_ROWS}) AS invented"
    )


def _source(table: Table) -> str:
    return table.name if table.is_qualified else f"{quoted(table.schema)}.{table.name}"


def _listed(columns: Sequence[Column]) -> str:
    return ", ".join(column.name for column in columns)


def _name_in(token: re.Match[str]) -> str:
    """DuckDB also takes a table's name as a string."""
    text = token[0].lower()
    return text[1:-1].replace(text[0] * 2, text[0]) if text[0] in "\"'" else text
