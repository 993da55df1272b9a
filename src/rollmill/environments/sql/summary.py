"""Reduces a result of any size to an `Execution` of bounded size."""

import hashlib
from collections.abc import Iterable
from itertools import chain

import msgspec

from rollmill.environments.sql.messages import Cell, Execution, ResultRow

KEPT_RESULT_BYTES = 256_000
HEAD_ROWS, TAIL_ROWS = 5, 2
SHOWN_CELL_LENGTH = 300

_encode = msgspec.msgpack.Encoder().encode


def summarise(columns: tuple[str, ...], chunks: Iterable[list[ResultRow]], *, unstable: bool) -> Execution:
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
        # 0xcb opens every encoded float, so most results skip the search for one.
        has_floats = 0xCB in encoded and float in set(map(type, chain.from_iterable(chunk)))
        distinct.update(map(_encode, map(whole_floats_as_integers, set(chunk)) if has_floats else chunk))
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
    )


def whole_floats_as_integers(row: ResultRow) -> list[Cell]:
    """9 and 9.0 are equal, so they must be encoded alike."""
    return [
        int(cell) if type(cell) is float and cell.is_integer() and -(2**63) <= cell < 2**63 else cell
        for cell in row
    ]


def _shortened(rows: list[ResultRow]) -> list[list[Cell]]:
    return [
        [cell[:SHOWN_CELL_LENGTH] if isinstance(cell, str | bytes) else cell for cell in row] for row in rows
    ]
