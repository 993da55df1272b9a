"""The `standard` rule: the gold's rows, in any order that its outermost ORDER BY allows.

To learn which rows tie, the gold is run with its ties broken one way and the other. So the engine itself says
what is equal, whatever the sort keys, their collation, and whether they are selected.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

from rollmill.environments.sql.connection import Cell, ResultRow
from rollmill.environments.sql.lexer import tokens

ROWS_PAST_LIMIT = 1000  # that are searched for ties
COARSE_TOLERANCE = 1e-6  # where a result holds 4-byte floats
MOST_ARRANGEMENTS = 24  # of columns that fit the same tied rows


class Ordering(NamedTuple):
    head: str  # the query up to the end of its sort keys
    offset: int | None  # None if it is no plain number


@lru_cache(2048)
def ordering(sql: str) -> Ordering | None:
    """None for a query whose rows may come in any order."""
    depth, words, ends = 0, list[str](), list[int]()
    for token in tokens(sql):
        if token[0] == ";":
            break
        depth += (token[0] == "(") - (token[0] == ")")
        if not depth:
            words.append(token[0].lower())
            ends.append(token.end())
    if ("order", "by") not in pairwise(words):
        return None
    limit = next((at for at, pair in enumerate(pairwise(words)) if _opens_limit(*pair)), len(words))
    match words[limit:]:
        case [*_, "offset", skipped] | ["offset", skipped, *_] | [_, skipped, ",", *_] if skipped.isdecimal():
            offset: int | None = int(skipped)
        case clause:
            offset = None if "offset" in clause or "," in clause else 0
    return Ordering(sql[: ends[limit - 1]], offset)


def _opens_limit(word: str, following: str) -> bool:
    """In SQLite, a column may be called `offset` or `fetch`."""
    is_fetch = word == "fetch" and following in ("first", "next")
    return word == "limit" or is_fetch or (word == "offset" and following.isdecimal())


def tie_queries(sql: str, width: int, rows: int, dialect: str = "sqlite") -> tuple[str, ...]:
    """The query with its ties in rising and in falling order, from its first row to beyond its LIMIT."""
    if (order := ordering(sql)) is None or order.offset is None:
        return ()
    collation = " COLLATE BINARY" if dialect == "sqlite" else ""  # elsewhere it would make a constant
    return tuple(
        order.head
        + "".join(f", {position + 1}{collation} {direction}" for position in range(width))
        + f" LIMIT {order.offset + rows + ROWS_PAST_LIMIT}"
        for direction in ("ASC", "DESC")
    )


def matches(
    gold_sql: str,
    gold: list[ResultRow],
    answer: list[ResultRow],
    tied: Sequence[list[ResultRow]],
    *,
    coarse: bool = False,
) -> bool:
    """`tied` holds the results of `tie_queries`. Without them, no rows count as tied."""
    if not gold or len(gold) != len(answer) or len(gold[0]) != len(answer[0]):
        return not gold and not answer
    gold, answer, *tied = _without_rounding_error([gold, answer, *tied], coarse)
    if (order := ordering(gold_sql)) is None:
        return match_in_any_order(gold, answer)
    if (in_order := match_in_order(gold, answer)) or not tied:
        return in_order
    ranks, pool = _ranked(*tied)
    if len(ranks := ranks[order.offset :][: len(gold)]) < len(gold):
        return False
    # Each rank is a value that no cell equals, so that its column can only be matched with itself.
    labels: list[Any] = [(rank,) for rank in ranks]
    if match_in_any_order(
        *([(label, *row) for label, row in zip(labels, rows, strict=True)] for rows in (gold, answer))
    ):
        return True
    wanted = set(ranks)
    pool = [(rank, row) for rank, row in pool if rank in wanted]
    return len(pool) > len(gold) and _is_drawn_from(pool, list(zip(ranks, answer, strict=True)))


def _ranked(
    rising: list[ResultRow], falling: list[ResultRow]
) -> tuple[list[int], list[tuple[int, ResultRow]]]:
    """The rank at each position, and each row with its rank. A tie ends where both have had the same rows."""
    ranks, rank, apart = list[int](), 0, Counter[ResultRow]()
    for up, down in zip(rising, falling, strict=False):
        ranks.append(rank)
        for row, change in ((up, 1), (down, -1)):
            apart[row] += change
            if not apart[row]:
                del apart[row]
        rank += not apart
    first, second = (Counter(zip(ranks, rows, strict=False)) for rows in (rising, falling))
    return ranks, list((first | second).elements())


def _is_drawn_from(pool: list[tuple[int, ResultRow]], answer: list[tuple[int, ResultRow]]) -> bool:
    """Under some order of its columns. This is for a LIMIT that cuts through a tie."""
    width = len(answer[0][1])

    def extended(orders: list[tuple[int, ...]], size: int) -> Iterator[tuple[int, ...]]:
        offered = Counter((rank, *row[:size]) for rank, row in pool)
        for order in ((*start, at) for start in orders for at in range(width) if at not in start):
            taken = Counter((rank, *(row[at] for at in order)) for rank, row in answer)
            if all(count <= offered[row] for row, count in taken.items()):
                yield order

    orders: list[tuple[int, ...]] = [()]
    for size in range(1, width + 1):
        orders = list(islice(extended(orders, size), MOST_ARRANGEMENTS))
    return bool(orders)


def _without_rounding_error(tables: list[list[ResultRow]], coarse: bool) -> list[list[ResultRow]]:
    """Numbers that are as good as equal become one and the same, so that rows can be hashed."""
    cells = set(chain.from_iterable(chain.from_iterable(tables)))
    same: dict[Cell, Cell] = {}
    for low, high in pairwise(sorted(cell for cell in cells if isinstance(cell, int | float))):
        if _are_close(low, high, coarse):
            same[high] = same.get(low, low)
    return [[tuple(map(same.get, row, row)) for row in rows] for rows in tables] if same else tables


def _are_close(low: float, high: float, coarse: bool) -> bool:
    """Nine digits alone would lose a second of a timestamp, or a cent of a large sum."""
    if isinstance(low, int) and isinstance(high, int):
        return False
    if coarse:
        return math.isclose(low, high, rel_tol=COARSE_TOLERANCE, abs_tol=1e-12)
    return math.isclose(low, high, rel_tol=1e-9 if high - low < 1e-4 else 1e-13, abs_tol=1e-12)


# Whether two tables of one shape are equal under some order of columns, without trying every order.

ResultColumn = ResultRow

# The problem is as hard as graph isomorphism, so tables can be built to defeat any search.
SPARE_CELL_VISITS = 5_000_000


class SearchTooLongError(Exception):
    pass


def match_in_order(gold: list[ResultRow], answer: list[ResultRow]) -> bool:
    return _columns(gold) == _columns(answer)


def match_in_any_order(gold: list[ResultRow], answer: list[ResultRow]) -> bool:
    if Counter(gold) == Counter(answer):
        return True
    wanted, offered = _by_content(gold), _by_content(answer)
    if {kind: len(group) for kind, group in wanted.items()} != {
        k: len(group) for k, group in offered.items()
    }:
        return False
    # Columns with the fewest candidates go first, as they tell rows apart at no cost.
    steps = [
        (column, offered[kind])
        for kind in sorted(wanted, key=lambda k: len(wanted[k]))
        for column in wanted[kind]
    ]
    return _Search(steps, len(gold)).succeeds()


def _columns(rows: list[ResultRow]) -> Counter[ResultColumn]:
    return Counter(zip(*rows, strict=True))


def _by_content(rows: list[ResultRow]) -> dict[object, list[ResultColumn]]:
    """Distinct columns, grouped by what no reordering changes: their values and their number of copies."""
    groups = defaultdict[object, list[ResultColumn]](list)
    for column, copies in _columns(rows).items():
        groups[copies, frozenset(Counter(column).items())].append(column)
    return groups


class _Search:
    """Pairs columns one by one. Rows equal so far share a label, and the two tables' labels must agree."""

    def __init__(self, steps: list[tuple[ResultColumn, list[ResultColumn]]], rows: int) -> None:
        self._steps, self._rows = steps, rows
        self._used: set[int] = set()
        self._visits_left = SPARE_CELL_VISITS + rows * sum(len(candidates) for _, candidates in steps)

    def succeeds(self) -> bool:
        stack = [self._pairings(0, [0] * self._rows, [0] * self._rows)]
        while stack:
            if (labels := next(stack[-1], None)) is None:
                stack.pop()
            elif len(stack) == len(self._steps):
                return True
            else:
                stack.append(self._pairings(len(stack), *labels))
        return False

    def _pairings(
        self, step: int, gold: list[int], answer: list[int]
    ) -> Iterator[tuple[list[int], list[int]]]:
        column, candidates = self._steps[step]
        labels: dict[object, int] = {}
        refined_gold = [labels.setdefault(pair, len(labels)) for pair in zip(gold, column, strict=True)]
        expected = sorted(refined_gold)
        for candidate in candidates:
            if id(candidate) in self._used:
                continue
            self._visits_left -= self._rows
            if self._visits_left < 0:
                raise SearchTooLongError
            refined = [labels.get(pair, -1) for pair in zip(answer, candidate, strict=True)]
            if sorted(refined) == expected:
                self._used.add(id(candidate))
                yield refined_gold, refined
                self._used.remove(id(candidate))
