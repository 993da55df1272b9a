"""The process that runs queries.

The kernel ends it when a query has used its CPU time, which stops even one long function call, and the
executor reads the cause from the signal.
"""

import gc
import signal
import sqlite3
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import TypeVar

import msgspec

from rollmill.environments.sql import rules
from rollmill.environments.sql.connection import (
    Database,
    Execution,
    Limits,
    Query,
    QueryPair,
    ReadOnlyConnection,
    ResultRow,
    Unreadable,
    WorkerReply,
    WorkerRequest,
    lenient_text,
)
from rollmill.environments.sql.lexer import tokens
from rollmill.environments.sql.rules import summarise
from rollmill.environments.workers import Channel

Read = TypeVar("Read")

KEPT_CONNECTIONS = 16
CHUNK_ROWS = 1000
_DATABASE_FAULTS = frozenset(
    getattr(sqlite3, f"SQLITE_{name}")
    for name in ("BUSY", "CANTOPEN", "CORRUPT", "FULL", "IOERR", "LOCKED", "NOTADB", "PERM", "PROTOCOL")
)


class _FailedError(Exception):
    def __init__(self, reply: Execution | Unreadable) -> None:
        self.reply = reply


class Runner:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._connection = lru_cache(KEPT_CONNECTIONS)(self._connect)
        self.gold_rows = lru_cache(3)(self._rows)  # a gold and its tie queries

    def answer(self, request: WorkerRequest) -> WorkerReply:
        try:
            if isinstance(request, Query):
                return self._run(request.database, request.sql, self._summarise)
            return self._compare(request)
        except _FailedError as failure:
            return failure.reply
        except MemoryError:
            pass  # the reply is built once the rows are released
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        return Execution("too_large", f"the query needs more than {self._limits.memory_mb:,} MB of memory")

    def _compare(self, request: QueryPair) -> WorkerReply:
        gold = self.gold_rows(request.database, request.gold_sql)
        tied = [self.gold_rows(request.database, sql) for sql in request.tie_queries]
        rows = self._rows(request.database, request.sql)
        signal.setitimer(signal.ITIMER_PROF, 0)
        return rules.score_rows(request.rule, request.gold_sql, gold, rows, tied)

    def _rows(self, database: Database, sql: str) -> list[ResultRow]:
        return self._run(
            database, sql, lambda cursor, _: [row for rows in self._chunks(cursor) for row in rows]
        )

    def _summarise(self, cursor: sqlite3.Cursor, unstable: bool) -> Execution:
        columns = tuple(column[0] for column in cursor.description)
        return summarise(columns, self._chunks(cursor), unstable=unstable)

    def _chunks(self, cursor: sqlite3.Cursor) -> Iterator[list[ResultRow]]:
        count = 0
        while chunk := cursor.fetchmany(CHUNK_ROWS):
            count += len(chunk)
            if count > self._limits.max_rows:
                raise _FailedError(
                    Execution("too_large", f"the result has over {self._limits.max_rows:,} rows")
                )
            yield chunk

    def _connect(self, database: Database) -> ReadOnlyConnection:
        try:
            return ReadOnlyConnection(database.path, self._limits)
        except (sqlite3.Error, OSError) as error:
            raise _FailedError(_unreadable(error)) from None

    def _run(self, database: Database, sql: str, read: Callable[[sqlite3.Cursor, bool], Read]) -> Read:
        connection = self._connection(database)
        signal.setitimer(signal.ITIMER_PROF, self._limits.timeout_s)
        try:
            cursor = connection.execute(sql)
            try:
                if cursor.description is None:
                    raise _FailedError(
                        rules.REFUSED if any(t[0] != ";" for t in tokens(sql)) else rules.NO_SQL
                    )
                return read(cursor, connection.was_unstable(sql))
            finally:
                cursor.close()
        except (sqlite3.Error, sqlite3.Warning, ValueError) as error:
            if str(error).startswith("Could not decode") and connection.sqlite.text_factory is str:
                connection.sqlite.text_factory = lenient_text  # slower, so only where it is needed
                return self._run(database, sql, read)
            raise _FailedError(self._classify(error, connection.refused)) from None

    def _classify(self, error: Exception, refused: bool) -> Execution | Unreadable:
        code = _code(error)
        if refused or code == sqlite3.SQLITE_READONLY or str(error).endswith("may not be modified"):
            return rules.REFUSED
        if code in _DATABASE_FAULTS:
            return _unreadable(error)
        if code == sqlite3.SQLITE_TOOBIG:
            return Execution("too_large", f"a value is longer than {self._limits.max_cell_bytes:,} bytes")
        return Execution("error", str(error)[:2000])


def _unreadable(error: Exception) -> Unreadable:
    return Unreadable(str(error), damaged=_code(error) in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT))


def _code(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def work(channel: Channel, settings: bytes) -> None:
    limits = msgspec.msgpack.decode(settings, type=Limits)
    timers = (signal.SIGPROF, signal.SIGALRM)
    for number in timers:  # ignored and blocked signals are inherited from the parent
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, timers)
    runner, decoder = Runner(limits), msgspec.msgpack.Decoder(list[WorkerRequest])
    gc.freeze()
    gc.set_threshold(100_000)  # rows hold no cycles
    for batch in channel.batches():
        for offset, request in channel.turn(decoder.decode(batch)):
            channel.flush()  # a death is put down to the first request without a reply
            # A query that waits this long without computing is stuck on its disk.
            signal.setitimer(signal.ITIMER_REAL, 300 + 20 * limits.timeout_s)
            reply = runner.answer(request)
            signal.setitimer(signal.ITIMER_REAL, 0)
            channel.reply(offset, reply)
        runner.gold_rows.cache_clear()
