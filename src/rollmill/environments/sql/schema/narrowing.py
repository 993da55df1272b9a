"""Cutting a database down to its most relevant columns, with the keys that join them."""

import heapq
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace

from rollmill.environments.sql.schema.descriptions import ColumnName, Description
from rollmill.environments.sql.schema.joins import Place, joins_of
from rollmill.environments.sql.schema.relevance import MatchedValues, Relevance
from rollmill.environments.sql.schema.structure import Table


class SchemaFilter:
    """Of one database. It is handed a question's text and never its task, so it cannot see the gold."""

    def __init__(self, tables: Sequence[Table], described: Mapping[ColumnName, Description]) -> None:
        self._tables, self._joins = tables, joins_of(tables)
        self._relevance = Relevance(tables, self._joins, described)
        self._primary_keys = {
            table.name: frozenset((table.name, name) for name in table.primary_key) for table in tables
        }

    def narrowed(self, question: str, values: MatchedValues, max_columns: int) -> list[Table]:
        return _only(self._tables, self._choose(self._relevance.scores(question, values), max_columns))

    def _choose(self, scores: Mapping[Place, float], max_columns: int) -> set[Place]:
        """From the best down, each column that still fits together with its table's key and its joins."""
        ranked = sorted(scores, key=scores.__getitem__, reverse=True)
        kept: set[Place] = set()
        shown: set[str] = set()
        keys = self._primary_keys
        for table, column in ranked:
            if len(wanted := {(table, column), *keys[table], *kept}) <= max_columns:
                kept = wanted
                if len(kept) == max_columns:
                    break
                if table not in shown:
                    shown = {name for name, _ in kept}
                    keys = self._primary_keys | self._paths_from(shown, scores)
        return kept or set(ranked[:max_columns])  # a limit too small for any table's key

    def _paths_from(self, shown: Set[str], scores: Mapping[Place, float]) -> dict[str, frozenset[Place]]:
        """The keys that join each table to those shown, by the fewest joins and then the most relevant."""
        queue = [(0, 0.0, table, list[Place]()) for table in sorted(shown)]
        paths: dict[str, frozenset[Place]] = {}
        while queue:
            steps, cost, table, keys = heapq.heappop(queue)
            if table in paths:
                continue
            paths[table] = self._primary_keys[table].union(keys)
            for neighbour, columns in self._joins[table]:
                if neighbour not in paths:
                    further = cost - min(scores[place] for place in columns)
                    heapq.heappush(queue, (steps + 1, further, neighbour, sorted(paths[table] | columns)))
        return paths


def _only(tables: Sequence[Table], kept: Set[Place]) -> list[Table]:
    """A key is declared only if all its columns are shown, on both sides."""

    def shows(table: str, columns: Sequence[str]) -> bool:
        return all((table, name) in kept for name in columns)

    return [
        replace(
            table,
            columns=columns,
            primary_key=table.primary_key if shows(table.name, table.primary_key) else (),
            foreign_keys=tuple(
                key
                for key in table.foreign_keys
                if shows(table.name, key.columns) and shows(key.parent, key.parent_columns)
            ),
        )
        for table in tables
        if (columns := tuple(column for column in table.columns if (table.name, column.name) in kept))
    ]
