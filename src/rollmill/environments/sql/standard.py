"""The `standard` rule: the gold's rows, in any order that its outermost ORDER BY allows.

To learn which rows tie, the gold is run with its ties broken one way and the other. So SQLite itself says
what is equal, whatever the sort keys, their collation, and whether they are selected.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

from rollmill.environments.sql.column_matching import match_in_any_order, match_in_order
from rollmill.environments.sql.lexer import tokens
from rollmill.environments.sql.messages import Cell, ResultRow

ROWS_PAST_LIMIT = 1000  # that are searched for ties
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
    limit = words.index("limit") if "limit" in words else len(words)
    match words[limit + 1 :]:
        case [*_, "offset", skipped] | [skipped, ",", *_] if skipped.isdecimal():
            offset: int | None = int(skipped)
        case clause:
            offset = None if "offset" in clause or "," in clause else 0
    return Ordering(sql[: ends[limit - 1]], offset)


def tie_queries(sql: str, width: int, rows: int) -> tuple[str, ...]:
    """The query with its ties in rising and in falling order, from its first row to beyond its LIMIT."""
    if (order := ordering(sql)) is None or order.offset is None:
        return ()
    return tuple(
        order.head
        + "".join(f", {position + 1} COLLATE BINARY {direction}" for position in range(width))
        + f" LIMIT {order.offset + rows + ROWS_PAST_LIMIT}"
        for direction in ("ASC", "DESC")
    )


def matches(
    gold_sql: str, gold: list[ResultRow], answer: list[ResultRow], tied: Sequence[list[ResultRow]]
) -> bool:
    """`tied` holds the results of `tie_queries`. Without them, no rows count as tied."""
    if not gold or len(gold) != len(answer) or len(gold[0]) != len(answer[0]):
        return not gold and not answer
    gold, answer, *tied = _without_rounding_error([gold, answer, *tied])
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


def _without_rounding_error(tables: list[list[ResultRow]]) -> list[list[ResultRow]]:
    """Numbers that are as good as equal become one and the same, so that rows can be hashed."""
    cells = set(chain.from_iterable(chain.from_iterable(tables)))
    same: dict[Cell, Cell] = {}
    for low, high in pairwise(sorted(cell for cell in cells if isinstance(cell, int | float))):
        if _are_close(low, high):
            same[high] = same.get(low, low)
    return [[tuple(map(same.get, row, row)) for row in rows] for rows in tables] if same else tables


def _are_close(low: float, high: float) -> bool:
    """Nine digits alone would lose a second of a timestamp, or a cent of a large sum."""
    if isinstance(low, int) and isinstance(high, int):
        return False
    return math.isclose(low, high, rel_tol=1e-9 if high - low < 1e-4 else 1e-13, abs_tol=1e-12)
