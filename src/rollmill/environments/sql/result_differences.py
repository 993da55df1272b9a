"""The mistakes that two results show by themselves, whatever the queries look like."""

import math
from collections import Counter
from itertools import chain, islice, product

from rollmill.environments.sql.messages import Cell, Execution, ResultRow, RuleName, decode_rows

MOST_ARRANGEMENTS = 24  # of columns that hold the same values


def explaining_differences(gold: Execution, answer: Execution, rule: RuleName) -> list[str]:
    """Empty unless the answer found the gold's rows, and only presents them in another way."""
    if not gold.row_count or not answer.row_count:
        return []
    if gold.rows is None or answer.rows is None:
        if gold.set_digest != answer.set_digest:
            return []
        return ["order_or_limit" if gold.row_count == answer.row_count else "duplicates"]
    wanted, given = decode_rows(gold.rows), decode_rows(answer.rows)
    if len(given[0]) > len(wanted[0]):
        return ["extra_columns"] if _narrowed(given, wanted) else []
    if len(given[0]) < len(wanted[0]):
        return ["missing_columns"] if _narrowed(wanted, given) else []
    if not (arranged := _narrowed(given, wanted)):
        return []
    if set(given) != set(wanted) and rule not in ("standard", "spider"):
        return ["column_order"]
    return ["order_or_limit" if Counter(arranged) == Counter(wanted) else "duplicates"]


def are_close(gold: Execution, answer: Execution) -> bool:
    """Whether they differ only as rounding, a division of integers or a factor of 100 would make them."""
    wanted, given = (list(chain.from_iterable(decode_rows(each.head))) for each in (gold, answer))
    return wanted != given and len(wanted) == len(given) and all(map(_is_close, wanted, given))


def _is_close(wanted: Cell, given: Cell) -> bool:
    if not (isinstance(wanted, int | float) and isinstance(given, int | float)):
        return wanted == given
    if isinstance(wanted, int) and isinstance(given, int):
        return wanted == given
    is_cut = (isinstance(wanted, int) or isinstance(given, int)) and abs(wanted - given) < 1
    return is_cut or any(math.isclose(wanted, given * factor, rel_tol=1e-3) for factor in (1, 100, 0.01))


def _narrowed(wide: list[ResultRow], narrow: list[ResultRow]) -> list[ResultRow] | None:
    """`wide`, cut to those of its columns that give the rows of `narrow`."""
    columns = list(zip(*wide, strict=True))
    held = [set(column) for column in columns]
    choices = [
        [at for at, values in enumerate(held) if values == wanted]
        for wanted in map(set, zip(*narrow, strict=True))
    ]
    for chosen in islice(product(*choices), MOST_ARRANGEMENTS):
        rows = list(zip(*(columns[at] for at in chosen), strict=True))
        if set(rows) == set(narrow):
            return rows
    return None
