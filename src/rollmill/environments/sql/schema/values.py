"""Example values that match each question, from one pass over each column for all questions together."""

import heapq
import math
import re
import sqlite3
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rollmill.environments.sql.schema.structure import Column, Table, quoted, skipping_unusable
from rollmill.environments.sql.schema.words import words

MAX_VALUE_CHARACTERS = 50
MAX_ROWS = 10_000_000
MAX_DISTINCT_VALUES = 1_000_000

_K1, _B = 1.2, 0.75  # BM25's usual constants
_NUMERIC_TYPE = re.compile("INT|REAL|FLOA|DOUB", re.IGNORECASE)
_UNSHOWABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ufffd]")

Value = str | int | float


@dataclass(frozen=True, slots=True)
class Examples:
    """One column's values. What a question gets does not depend on the other questions."""

    first: tuple[Value, ...]
    matches: dict[int, tuple[Value, ...]]  # by position of the question, best first


class _Postings(NamedTuple):
    positions: Sequence[int]  # of the values that hold a term
    weights: Sequence[float]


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
            if _NUMERIC_TYPE.search(column.type):
                return Examples(tuple(_distinct_values(connection, table, column, count)), {})
            values = _distinct_values(connection, table, column, MAX_DISTINCT_VALUES)
            return Examples(tuple(values[:count]), _best_matches(values, questions, count))
    return Examples((), {})


def has_null(connection: sqlite3.Connection, table: Table, column: Column) -> bool:
    if not table.is_view:
        with skipping_unusable():
            query = f"SELECT 1 FROM {_cells(table, column)} WHERE cell IS NULL LIMIT 1"
            return connection.execute(query).fetchone() is not None
    return False


def _cells(table: Table, column: Column) -> str:
    """In storage order, whichever indexes exist. The table's name keeps a bad column from being a string."""
    cell = f"{quoted(table.name)}.{quoted(column.name)} COLLATE BINARY"
    return f"(SELECT {cell} AS cell FROM {quoted(table.name)} NOT INDEXED LIMIT {MAX_ROWS})"


def _distinct_values(connection: sqlite3.Connection, table: Table, column: Column, limit: int) -> list[Value]:
    """Those that fit on a line and can be typed back as they are shown."""
    rows = connection.execute(
        f"SELECT DISTINCT cell FROM {_cells(table, column)} WHERE typeof(cell) IN ('integer', 'real') "
        f"OR typeof(cell) = 'text' AND length(cell) <= {MAX_VALUE_CHARACTERS} AND trim(cell) != '' LIMIT ?",
        [limit],
    )
    return [cell for (cell,) in rows if not isinstance(cell, str) or not _UNSHOWABLE.search(cell)]


def _best_matches(
    values: list[Value], questions: Sequence[frozenset[str]], count: int
) -> dict[int, tuple[Value, ...]]:
    postings = _term_weights(values, frozenset().union(*questions))
    known = frozenset(postings)
    ranked: dict[frozenset[str], tuple[Value, ...]] = {}
    matches = {}
    for position, terms in enumerate(questions):
        if shared := terms & known:
            if shared not in ranked:
                scores: dict[int, float] = defaultdict(float)
                for term in sorted(shared):  # a sum of floats depends on its order
                    for at, weight in zip(*postings[term], strict=True):
                        scores[at] -= weight
                best = heapq.nsmallest(count, zip(scores.values(), scores, strict=True))
                ranked[shared] = tuple(values[at] for _, at in best)
            matches[position] = ranked[shared]
    return matches


def _term_weights(values: list[Value], vocabulary: frozenset[str]) -> dict[str, _Postings]:
    """BM25 weights of the terms that some question uses. Arrays keep a large column's index small."""
    holders: dict[str, array[int]] = defaultdict(lambda: array("i"))  # a position for each occurrence
    lengths = array("i")
    for at, value in enumerate(values):
        found = words(value) if isinstance(value, str) else []
        lengths.append(len(found))
        for term in filter(vocabulary.__contains__, found):
            holders[term].append(at)
    per_word = _K1 * _B * len(values) / max(1, sum(lengths))
    postings = {}
    for term, positions in holders.items():
        counts = Counter(positions)
        rarity = math.log(1 + (len(values) - len(counts) + 0.5) / (len(counts) + 0.5))
        weights = (rarity * n / (n + _K1 * (1 - _B) + per_word * lengths[at]) for at, n in counts.items())
        postings[term] = _Postings(array("i", counts), array("d", weights))
    return postings
