"""Runs queries, and scores answers against their golds.

Each distinct query runs once: its result is remembered, or in the row cache, or else made by a worker.
"""

import functools
import math
import signal
import sqlite3
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from rollmill.core.config.environments import Grading
from rollmill.core.errors import InfrastructureError
from rollmill.core.ids import digest
from rollmill.core.progress import say
from rollmill.core.records import Status
from rollmill.core.resources import requested_mb
from rollmill.environments.memo import Memo
from rollmill.environments.sql import rules
from rollmill.environments.sql.connection import (
    Database,
    Execution,
    Limits,
    Query,
    QueryPair,
    Score,
    Unreadable,
    WorkerReply,
    WorkerRequest,
)
from rollmill.environments.sql.dialects import DIALECTS, SQLITE
from rollmill.environments.workers import INTERPRETER_MB, Death, Pool, Program

Request = TypeVar("Request", Query, QueryPair)

SQLITE_VERSION = sqlite3.sqlite_version
MAX_SQL_CHARACTERS = 1_000_000
REMEMBERED_BYTES = 128_000_000
MOST_AT_ONCE = 64
WORKERS_SHARE = 0.8  # of a job's memory. The rest is for the process that they work for


class UnreadableDatabaseError(InfrastructureError):
    def __init__(self, database: Database, fault: Unreadable) -> None:
        super().__init__(f"The database {database.path} cannot be read: {fault.reason}.")
        self.reason, self.damaged = fault.reason, fault.damaged


class Executor:
    """Any thread may use it. On a file a timeout counts CPU time, so load does not cause one."""

    def __init__(self, grading: Grading, *, cache: Path | None, jobs: int) -> None:
        self._limits = Limits(
            float(grading.timeout_s), grading.max_rows, grading.max_cell_bytes, grading.memory_mb
        )
        job_mb = requested_mb()
        self.workers = max(min(jobs, _workers_that_fit(grading.memory_mb, job_mb)) if job_mb else jobs, 1)
        self._pools = {
            key: Pool[WorkerRequest, WorkerReply](
                _program(key, self._limits), min(self.workers, dialect.most_workers or self.workers)
            )
            for key, dialect in DIALECTS.items()
        }
        self._is_cached = bool(cache)
        self._memo = Memo(cache, "executions", "sqlite", Execution, REMEMBERED_BYTES)

    def run(
        self,
        queries: Iterable[Query],
        digests: Mapping[Database, str] | None = None,
        advance: Callable[[float], None] = lambda share: None,
    ) -> dict[Query, Execution]:
        """The row cache needs `digests`. `advance` hears of each finished share of the work."""
        wanted = dict.fromkeys(queries)
        found = {query: verdict for query in wanted if (verdict := _unfit(query.sql))}
        contents = digests if self._is_cached and digests else None
        keys = {
            query: digest(
                contents[query.database] if contents else query.database,
                query.sql,
                self._limits,
                query.database.engine,
            )
            for query in wanted
            if query not in found
        }
        with self._memo.reserving(set(keys.values()), stored=bool(contents)) as (known, keep):
            missing = list({key: query for query, key in keys.items() if key not in known}.values())
            with closing(self._ask(missing)) as replies:
                for query, execution in replies:
                    known[keys[query]] = execution
                    if not execution.moved:
                        keep(keys[query], execution)
                    advance(1 / len(missing))
        if not missing:
            advance(1)
        return found | {query: known[key] for query, key in keys.items()}

    def side_by_side(self, pairs: Sequence[QueryPair]) -> dict[QueryPair, Score | Execution]:
        return dict(self._ask(pairs))

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()
        self._memo.close()

    def _ask(self, requests: Sequence[Request]) -> Generator[tuple[Request, Any], None, None]:
        for key, pool in self._pools.items():
            own = [request for request in requests if request.database.dialect == key]
            with closing(pool.run(own)) as replies:
                for position, reply in replies:
                    if isinstance(reply, Unreadable):
                        raise UnreadableDatabaseError(own[position].database, reply)
                    yield own[position], reply


def _program(dialect: str, limits: Limits) -> Program:
    return Program(
        job="run SQL",
        main="rollmill.environments.sql.worker:work",
        settings=msgspec.msgpack.encode((dialect, limits)),
        encode=msgspec.msgpack.encode,
        reply=WorkerReply,
        batch_size=MOST_AT_ONCE,
        after_death=functools.partial(_after_death, limits),
        memory_mb=limits.memory_mb if dialect == SQLITE.key else None,  # the others need installed packages
    )


def _after_death(limits: Limits, death: Death) -> Execution | None:
    """Only the worker's own timer says something about the query. After any other death it runs again."""
    if death.status == -signal.SIGALRM:
        raise InfrastructureError(
            "A query waited minutes for its database. Check its disk or server, and run again."
        )
    if death.status == -signal.SIGPROF:
        return Execution("timeout", f"the query ran for more than {limits.timeout_s:g} s")
    return None


@functools.cache  # so that a job warns once
def _workers_that_fit(query_mb: int, job_mb: float) -> int:
    """Their number gives way, never the memory of each: that decides which queries are `too_large`."""
    needed_mb = math.ceil((query_mb + INTERPRETER_MB) / WORKERS_SHARE)
    if job_mb < needed_mb:
        say(
            f"Warning: one query may take {query_mb:,} MB (`grading.memory_mb`), too much for a job of "
            f"{job_mb:,.0f} MB. Raise its `mem_mb` in the profile to {needed_mb}."
        )
    return int(job_mb // needed_mb)


def _unfit(sql: str) -> Execution | None:
    """The verdict on text that cannot be sent to a worker."""
    if len(sql) > MAX_SQL_CHARACTERS:
        return Execution("too_large", f"the query is longer than {MAX_SQL_CHARACTERS:,} characters")
    try:
        sql.encode()
    except UnicodeEncodeError:
        return Execution("error", "the query is not valid Unicode")
    return None


class ScoredPair(NamedTuple):
    gold: Execution
    answer: Execution
    status: Status
    score: Score


def compare(
    executor: Executor,
    pairs: Iterable[QueryPair],
    digests: Mapping[Database, str],
    advance: Callable[[float], None] = lambda share: None,
) -> dict[QueryPair, ScoredPair]:
    """Runs answers beside their golds, and scores each pair under its rule."""
    sides = {pair: (Query(pair.database, pair.gold_sql), Query(pair.database, pair.sql)) for pair in pairs}
    ran = executor.run((query for both in sides.values() for query in both), digests, advance)
    ties = {
        pair: [Query(pair.database, sql) for sql in rules.tie_queries(pair, ran[gold], ran[answer])]
        for pair, (gold, answer) in sides.items()
        if ran[gold].status == ran[answer].status == "ok"
    }
    ran |= executor.run((query for queries in ties.values() for query in queries), digests)
    results: dict[QueryPair, Score | Execution | None] = {pair: ran[sides[pair][1]] for pair in sides}
    # An error may be that of a table which was renamed between the two.
    side_by_side = {
        pair: pair
        for pair, (gold, answer) in sides.items()
        if pair not in ties and ran[gold].status == "ok" and ran[answer].status == "error"
        if ran[gold].moved or ran[answer].moved
    }
    for pair, queries in ties.items():
        (gold, answer), tied = sides[pair], queries if all(ran[q].status == "ok" for q in queries) else []
        results[pair] = rules.score(pair.rule, pair.gold_sql, ran[gold], ran[answer], [ran[q] for q in tied])
        if results[pair] is None:
            side_by_side[replace(pair, tie_queries=tuple(query.sql for query in tied))] = pair
    results |= {
        side_by_side[sent]: result for sent, result in executor.side_by_side(list(side_by_side)).items()
    }
    return {
        pair: _comparison(ran[gold], ran[answer], results[pair]) for pair, (gold, answer) in sides.items()
    }


def _comparison(gold: Execution, answer: Execution, result: Score | Execution | None) -> ScoredPair:
    if isinstance(result, Score):
        return ScoredPair(gold, answer, "ok", result)
    assert result
    return ScoredPair(gold, answer, result.status if gold.status == "ok" else "gold_error", rules.WRONG)
