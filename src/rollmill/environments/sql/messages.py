"""What passes between the pool and its workers. `Execution` is also the cached record."""

from typing import Literal

import msgspec

Cell = int | float | str | bytes | None
ResultRow = tuple[Cell, ...]
RuleName = Literal["standard", "bird", "spider", "soft_f1", "official_soft_f1"]


class Limits(msgspec.Struct, frozen=True):
    timeout_s: float
    max_rows: int
    max_cell_bytes: int
    memory_mb: int


class Database(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    path: str
    version: str  # changes when the file does


class Query(msgspec.Struct, frozen=True, array_like=True, tag=True):
    database: Database
    sql: str


class QueryPair(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """Runs both queries and scores them on the spot, for results that cannot be kept."""

    database: Database
    gold_sql: str
    sql: str
    rule: RuleName
    tie_queries: tuple[str, ...] = ()  # of the gold, for the standard rule


class Execution(msgspec.Struct, frozen=True, omit_defaults=True, tag=True, gc=False):
    """What running a query showed. Nothing in it depends on the rule."""

    status: Literal["ok", "error", "timeout", "too_large", "refused", "no_sql"]
    error: str | None = None
    columns: tuple[str, ...] = ()
    row_count: int = 0
    rows: bytes | None = None  # MessagePack; None for a large result
    head: bytes = b"\x90"  # the first rows and the last, with long values cut
    tail: bytes = b"\x90"
    set_digest: str | None = None  # equal for equal sets of rows
    list_digest: str | None = None  # equal for the same rows in the same order, value types included
    only_null: bool = False
    unstable: bool = False  # it read the clock or drew a random number


class Score(msgspec.Struct, frozen=True, tag=True):
    reward: float
    correct: bool


class Unreadable(msgspec.Struct, frozen=True, tag=True):
    """The database failed, not the query."""

    reason: str
    damaged: bool  # the fault is in the file, so trying again will not help


WorkerRequest = Query | QueryPair
WorkerReply = Execution | Score | Unreadable


def decode_rows(encoded: bytes) -> list[ResultRow]:
    return list(map(tuple, msgspec.msgpack.decode(encoded)))
