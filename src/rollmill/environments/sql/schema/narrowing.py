"""Cuts a database down to the columns that a question's words point to, with the keys that join them."""

import heapq
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from rollmill.environments.sql.schema.descriptions import ColumnName, Description, column_name
from rollmill.environments.sql.schema.structure import Column, ForeignKey, Table
from rollmill.environments.sql.schema.values import Value
from rollmill.environments.sql.schema.words import spelling, stems, words

Place = tuple[str, str]  # a table and a column, as the database spells them
MatchedValues = Mapping[Place, Sequence[Value]]  # those that share a word with the question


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


class Join(NamedTuple):
    neighbour: str
    columns: frozenset[Place]  # of both sides


Joins = Mapping[str, Sequence[Join]]  # by table, whichever side holds the foreign key


def joins_of(tables: Sequence[Table]) -> Joins:
    """A table's join to itself connects nothing, and is left out."""
    joins: dict[str, list[Join]] = {table.name: [] for table in tables}
    declared = [(table.name, key) for table in tables for key in table.foreign_keys]
    for child, key in (*declared, *_implied_keys(tables)):
        if child != key.parent:
            own = {(child, name) for name in key.columns}
            columns = frozenset(own | {(key.parent, name) for name in key.parent_columns})
            joins[child].append(Join(key.parent, columns))
            joins[key.parent].append(Join(child, columns))
    return joins


def _implied_keys(tables: Sequence[Table]) -> Iterator[tuple[str, ForeignKey]]:
    """Many databases declare no foreign keys, and only name a column after another table's primary key."""
    primary = [(table.name, table.primary_key[0]) for table in tables if len(table.primary_key) == 1]
    uses = Counter(spelling(key) for _, key in primary)
    parents = {spelling(table) + spelling(key): (table, key) for table, key in primary}
    parents |= {spelling(key): (table, key) for table, key in primary if uses[spelling(key)] == 1}
    parents.pop("id", None)
    for table in tables:
        declared = {name for key in table.foreign_keys for name in key.columns}
        for column in table.columns:
            if column.name not in declared and (name := spelling(column.name)) in parents:
                parent, key = parents[name]
                yield table.name, ForeignKey((column.name,), parent, (key,))


# Every signal lies between 0 and 1. `benchmarks/schema_filter.py --signals` shows what each one adds.
WEIGHTS = {
    # What the question says of the column itself.
    "name": 4,
    "description": 1,
    "value": 3,
    # What it says of the column's table.
    "table_name": 1,
    "table": 2,
    "neighbour": 2,
    "join": 4,
    # What questions need without saying so.
    "date": 2,
    "proper_name": 2,
    "early": 1,
}

_MAX_NAME_WORDS = 8
_DATE_COLUMN = re.compile(r"date|time|year|birth|dob", re.IGNORECASE)
_DATE_QUESTION = re.compile(
    r"\b(?:(?:19|20)\d\d|when|year|month|day|date|age|old|young|born|recent|latest|earliest)", re.IGNORECASE
)
_NAME_COLUMN = re.compile(r"name|title", re.IGNORECASE)
_PROPER_NAME = re.compile(r"[a-z\d,] ['\"]?(?=([A-Z][a-z]\w*))")  # a capital that begins no sentence

_Signals = dict[str, float]


@dataclass(frozen=True, slots=True)
class _Question:
    stems: frozenset[str]
    words: frozenset[str]
    phrases: frozenset[str]  # the `spelling` of each run of its words
    is_about_dates: bool
    proper_names: frozenset[str]

    @classmethod
    def of(cls, text: str) -> Self:
        said = words(text)
        runs = (said[at : at + 1 + more] for at in range(len(said)) for more in range(_MAX_NAME_WORDS))
        return cls(
            stems=stems(text),
            words=frozenset(said),
            phrases=frozenset(spelling("".join(run)) for run in runs),
            is_about_dates=bool(_DATE_QUESTION.search(text)),
            proper_names=frozenset(words(" ".join(_PROPER_NAME.findall(text)))),
        )

    def quotes(self, value: Value) -> bool:
        return self.words.issuperset(words(str(value)))

    def has_unplaced_name(self, values: MatchedValues) -> bool:
        """A name that was found among the values needs no guess at its column."""
        quoted = (value for own in values.values() for value in own if self.quotes(value))
        return bool(self.proper_names.difference(*(words(str(value)) for value in quoted)))


@dataclass(frozen=True, slots=True)
class _Candidate:
    spelling: str
    name: frozenset[str]  # stems, with those of its name in plain words
    description: frozenset[str]  # the stems that only its description has
    holds_dates: bool
    holds_names: bool
    position: int

    @classmethod
    def of(cls, column: Column, position: int, description: Description) -> Self:
        name = stems(column.name) | stems(description.meaning)
        return cls(
            spelling=spelling(column.name),
            name=name,
            description=stems(description.full) - name,
            holds_dates=bool(_DATE_COLUMN.search(f"{column.name} {column.type}")),
            holds_names=bool(_NAME_COLUMN.search(column.name)),
            position=position,
        )


class Relevance:
    """Of one database's columns."""

    def __init__(
        self, tables: Sequence[Table], joins: Joins, described: Mapping[ColumnName, Description]
    ) -> None:
        self._joins = joins
        self._join_columns = {place for own in joins.values() for join in own for place in join.columns}
        self._table_stems = {table.name: stems(table.name) for table in tables}
        self._candidates = {
            (table.name, column.name): _Candidate.of(
                column, at, described.get(column_name(table.name, column.name), Description())
            )
            for table in tables
            for at, column in enumerate(table.columns)
        }
        uses = Counter(stem for each in self._candidates.values() for stem in each.name | each.description)
        self._rarity = {stem: 1 / math.sqrt(count) for stem, count in uses.items()}
        self._namesakes = Counter(each.spelling for each in self._candidates.values())

    def scores(self, text: str, values: MatchedValues) -> dict[Place, float]:
        """In the database's order, which settles ties."""
        return {place: _weighed(signals) for place, signals in self._signals(_Question.of(text), values)}

    def _signals(self, question: _Question, values: MatchedValues) -> Iterator[tuple[Place, _Signals]]:
        mentions = {
            place: self._mention(question, candidate, values.get(place, ()))
            for place, candidate in self._candidates.items()
        }
        named = {
            table: len(own & question.stems) / (len(own) or 1) for table, own in self._table_stems.items()
        }
        interest = self._interest_in_tables(named, mentions)
        nearby = {
            table: max((interest[join.neighbour] for join in joins), default=0)
            for table, joins in self._joins.items()
        }
        joining = self._interest_in_joins(interest)
        has_unplaced_name = question.has_unplaced_name(values)
        for place, candidate in self._candidates.items():
            table = place[0]
            surroundings = {
                "table_name": named[table],
                "table": interest[table],
                "neighbour": nearby[table],
                "join": joining.get(place, 0),
                "date": candidate.holds_dates and question.is_about_dates,
                "proper_name": candidate.holds_names and has_unplaced_name,
                "early": 1 / math.sqrt(1 + candidate.position),
            }
            yield place, mentions[place] | surroundings

    def _mention(self, question: _Question, candidate: _Candidate, values: Sequence[Value]) -> _Signals:
        rarities = [self._rarity[stem] for stem in candidate.name & question.stems]
        if candidate.spelling in question.phrases:  # which also finds `firstname` in "first name"
            rarities.append(1 / math.sqrt(self._namesakes[candidate.spelling]))
        return {
            "name": max(rarities, default=0),
            # `fsum` does not depend on the order of a set, which differs between processes.
            "description": min(1, math.fsum(self._rarity[s] for s in candidate.description & question.stems)),
            "value": any(map(question.quotes, values)),
        }

    def _interest_in_tables(
        self, named: Mapping[str, float], mentions: Mapping[Place, _Signals]
    ) -> dict[str, float]:
        """By its name and its best column, as a share of the best table's. A key speaks of another table."""
        best = dict.fromkeys(named, 0.0)
        for place, signals in mentions.items():
            if place not in self._join_columns:
                best[place[0]] = max(best[place[0]], _weighed(signals))
        totals = {table: WEIGHTS["name"] * named[table] + best[table] for table in named}
        highest = max(totals.values()) or 1
        return {table: total / highest for table, total in totals.items()}

    def _interest_in_joins(self, interest: Mapping[str, float]) -> dict[Place, float]:
        """A join matters as much as the lesser of its two tables."""
        joining: dict[Place, float] = {}
        for table, joins in self._joins.items():
            for neighbour, columns in joins:
                for place in columns:
                    joining[place] = max(joining.get(place, 0), min(interest[table], interest[neighbour]))
        return joining


def _weighed(signals: _Signals) -> float:
    return sum(WEIGHTS[name] * strength for name, strength in signals.items())
