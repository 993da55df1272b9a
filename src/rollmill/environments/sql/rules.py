"""The ways of comparing two results, and the summary that they compare."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain

import msgspec

from rollmill.core.ids import digest
from rollmill.environments.sql import standard
from rollmill.environments.sql.connection import (
    Cell,
    Execution,
    QueryPair,
    ResultRow,
    RuleName,
    Score,
    decode_rows,
)
from rollmill.environments.sql.lexer import tokens
from rollmill.environments.sql.standard import SearchTooLongError, match_in_any_order, match_in_order

RIGHT, WRONG = Score(1.0, True), Score(0.0, False)
NO_SQL = Execution("no_sql", "no SQL query was found")
REFUSED = Execution(
    "refused", "only a SELECT may run (to list columns, use pragma_table_info('name') as a table)"
)

_CURRENT_YEAR = re.compile(r"YEAR\s*\(\s*CURDATE\s*\(\s*\)\s*\)\s*", re.IGNORECASE)


def spider_text(sql: str, *, drop_distinct: bool) -> str:
    """What Spider's grader runs in place of `sql`."""
    sql = sql.replace("> =", ">=").replace("< =", "<=").replace("! =", "!=")
    return _CURRENT_YEAR.sub("2020", _without_distinct(sql) if drop_distinct else sql)


def _without_distinct(sql: str) -> str:
    """That grader also loses whatever follows the first statement."""
    pieces, start, end = [], 0, len(sql)
    for token in tokens(sql):
        if token[0].lower() == "distinct":
            pieces.append(sql[start : token.start()])
            start = token.end()
        elif token[0] == ";":
            end = token.end()
            break
    return "".join(pieces) + sql[start:end]


def tie_queries(pair: QueryPair, gold: Execution, answer: Execution) -> tuple[str, ...]:
    """The further queries whose results the verdict needs, as `tied`."""
    is_settled = gold.list_digest == answer.list_digest or _shape(gold) != _shape(answer)
    if pair.rule != "standard" or (is_settled and not (gold.moved or answer.moved)):
        return ()
    return standard.tie_queries(pair.gold_sql, *_shape(gold), pair.database.dialect)


def _shape(result: Execution) -> tuple[int, int]:
    return len(result.columns), result.row_count


def score(
    rule: RuleName, gold_sql: str, gold: Execution, answer: Execution, tied: Sequence[Execution] = ()
) -> Score | Execution | None:
    """Scores from what was kept of two results. None means that both must be run again, side by side."""
    if gold is answer:
        return RIGHT
    if gold.unstable or answer.unstable:
        return None  # they may have been run on different days
    if any(each.moved for each in (gold, answer, *tied)):
        return None
    if gold.list_digest == answer.list_digest:
        return RIGHT
    if rule == "bird":
        return RIGHT if gold.set_digest == answer.set_digest else WRONG
    if rule in ("spider", "standard") and _shape(gold) != _shape(answer):
        return WRONG
    if any(each.rows is None for each in (gold, answer, *tied)):
        return None
    wanted, given, *others = (decode_rows(each.rows or b"") for each in (gold, answer, *tied))
    return score_rows(rule, gold_sql, wanted, given, others, coarse=gold.coarse or answer.coarse)


def score_rows(
    rule: RuleName,
    gold_sql: str,
    gold: list[ResultRow],
    answer: list[ResultRow],
    tied: Sequence[list[ResultRow]] = (),
    *,
    coarse: bool = False,
) -> Score | Execution:
    try:
        if rule == "standard":
            return RIGHT if standard.matches(gold_sql, gold, answer, tied, coarse=coarse) else WRONG
        if rule == "spider":
            return RIGHT if spider_match(gold, answer, ordered=_is_ordered(rule, gold_sql)) else WRONG
    except SearchTooLongError:
        return Execution("too_large", "the result has too many alike columns to match")
    correct = set(gold) == set(answer)
    partial = soft_f1(gold, answer, official=rule == "official_soft_f1") if rule != "bird" else correct
    return Score(float(partial), correct)


def result_digest(rule: RuleName, gold_sql: str, result: Execution) -> str | None:
    """Equal only for results that the rule cannot tell apart, so that one answer may stand for another."""
    if rule not in ("spider", "standard") or result.row_count < 2:
        return result.set_digest
    if result.rows is None:
        return result.list_digest
    rows = [repr(whole_floats_as_integers(row)) for row in decode_rows(result.rows)]
    return digest(rows if _is_ordered(rule, gold_sql) else sorted(rows))


def _is_ordered(rule: RuleName, gold_sql: str) -> bool:
    return "order by" in gold_sql.lower() if rule == "spider" else standard.ordering(gold_sql) is not None


def spider_match(gold: list[ResultRow], answer: list[ResultRow], *, ordered: bool) -> bool:
    """Equal lists, or multisets, of rows under some order of the columns."""
    if not gold or len(gold) != len(answer) or len(gold[0]) != len(answer[0]):
        return not gold and not answer
    if len(gold[0]) > 1:
        collect = list if ordered else set
        if collect(map(_sorted_as_text, gold)) != collect(map(_sorted_as_text, answer)):
            return False
    return match_in_order(gold, answer) if ordered else match_in_any_order(gold, answer)


def _sorted_as_text(row: ResultRow) -> ResultRow:
    """The official grader's first check. It tells (1, 10) from (1.0, 10), and so must we."""
    return tuple(sorted(row, key=lambda cell: f"{cell!s}{type(cell)}"))


def soft_f1(gold: list[ResultRow], answer: list[ResultRow], *, official: bool = False) -> float:
    """BIRD's partial credit: distinct rows are paired by position, and their values compared as sets.

    The official figure counts a right value as often as it is repeated, which a trained model would exploit.
    """
    gold, answer = list(dict.fromkeys(gold)), list(dict.fromkeys(answer))
    if not gold or not answer:
        return float(gold == answer)
    shared = extra = missing = 0
    for gold_row, row in zip(gold, answer, strict=False):
        wanted, given = set(gold_row), set(row)
        found = (
            sum(cell in wanted for cell in row) if official else (Counter(row) & Counter(gold_row)).total()
        )
        shared, extra = shared + found, extra + len(row) - found
        missing += sum(cell not in given for cell in gold_row)
    unpaired = abs(len(gold) - len(answer)) * len(gold[0])
    return 2 * shared / (2 * shared + extra + missing + unpaired)


# Reduces a result of any size to an `Execution` of bounded size.

KEPT_RESULT_BYTES = 256_000
HEAD_ROWS, TAIL_ROWS = 5, 2
SHOWN_CELL_LENGTH = 300

_encode = msgspec.msgpack.Encoder().encode


def summarise(
    columns: tuple[str, ...], chunks: Iterable[list[ResultRow]], *, unstable: bool, coarse: bool = False
) -> Execution:
    """Holds only the distinct rows, encoded, which is a fraction of what the rows themselves would take."""
    distinct: set[bytes] = set()
    in_order = hashlib.sha256()
    kept: list[ResultRow] = []
    head: list[ResultRow] = []
    tail: list[ResultRow] = []
    count = size = 0
    for chunk in chunks:
        encoded = _encode(chunk)
        in_order.update(encoded)
        count, size = count + len(chunk), size + len(encoded)
        if size <= KEPT_RESULT_BYTES:
            kept += chunk
        head = head or chunk[:HEAD_ROWS]
        tail = (tail + chunk[-TAIL_ROWS:])[-TAIL_ROWS:]
        # One of these bytes opens every encoded float and boolean, so most results skip the search for one.
        is_mixed = any(mark in encoded for mark in b"\xcb\xc2\xc3") and not {float, bool}.isdisjoint(
            map(type, chain.from_iterable(chunk))
        )
        distinct.update(map(_encode, map(whole_floats_as_integers, set(chunk)) if is_mixed else chunk))
    return Execution(
        "ok",
        columns=columns,
        row_count=count,
        rows=_encode(kept) if size <= KEPT_RESULT_BYTES else None,
        head=_encode(_shortened(head)),
        tail=_encode(_shortened(tail) if size > KEPT_RESULT_BYTES else []),
        set_digest=hashlib.sha256(b"".join(sorted(distinct))).hexdigest()[:32],
        list_digest=in_order.hexdigest()[:32],
        only_null=len(distinct) == 1 and all(cell is None for cell in head[0]),
        unstable=unstable,
        coarse=coarse,
    )


def whole_floats_as_integers(row: ResultRow) -> list[Cell]:
    """9 and 9.0 are equal, as are 1 and true, so they must be encoded alike."""
    return [
        int(cell)
        if type(cell) is bool or (type(cell) is float and cell.is_integer() and -(2**63) <= cell < 2**63)
        else cell
        for cell in row
    ]


def _shortened(rows: list[ResultRow]) -> list[list[Cell]]:
    return [
        [cell[:SHOWN_CELL_LENGTH] if isinstance(cell, str | bytes) else cell for cell in row] for row in rows
    ]
