"""How likely a question is to need each column, from words alone."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from rollmill.environments.sql.schema.descriptions import ColumnName, Description, column_name
from rollmill.environments.sql.schema.joins import Joins, Place
from rollmill.environments.sql.schema.structure import Column, Table
from rollmill.environments.sql.schema.values import Value
from rollmill.environments.sql.schema.words import spelling, stems, words

MatchedValues = Mapping[Place, Sequence[Value]]  # those that share a word with the question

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
