"""The process that runs queries.

It reads a batch of requests and writes a reply to each, then None. The kernel ends it when a query has used
its CPU time, which stops even one long function call, and the pool reads the cause from the signal.
"""

import _thread
import gc
import os
import resource
import signal
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import TypeVar

import msgspec

from rollmill.environments.sql import rules
from rollmill.environments.sql.connection import ReadOnlyConnection, lenient_text
from rollmill.environments.sql.lexer import tokens
from rollmill.environments.sql.messages import (
    FRAME_HEADER_BYTES,
    Database,
    Execution,
    Limits,
    Query,
    QueryPair,
    ResultRow,
    Unreadable,
    WorkerReply,
    WorkerRequest,
    frame,
)
from rollmill.environments.sql.summary import summarise

Read = TypeVar("Read")

KEPT_CONNECTIONS = 16
CHUNK_ROWS = 1000
BATCH_S = 0.1  # after this long the rest of a batch goes back, for idle workers to share
INTERPRETER_MB = 64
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


def main(parent: int, encoded_limits: str) -> None:
    limits = msgspec.json.decode(encoded_limits, type=Limits)
    _thread.start_new_thread(_end_with, (parent,))
    _confine(limits)
    runner, decoder = Runner(limits), msgspec.msgpack.Decoder(list[WorkerRequest])
    requests, replies = sys.stdin.buffer, sys.stdout.buffer
    gc.freeze()
    gc.set_threshold(100_000)  # rows hold no cycles
    while header := requests.read(FRAME_HEADER_BYTES):
        started = time.monotonic()
        for request in decoder.decode(requests.read(int.from_bytes(header))):
            replies.flush()
            # A query that waits this long without computing is stuck on its disk.
            signal.setitimer(signal.ITIMER_REAL, 300 + 20 * limits.timeout_s)
            replies.write(frame(runner.answer(request)))
            if time.monotonic() - started > BATCH_S:
                break
        signal.setitimer(signal.ITIMER_REAL, 0)
        runner.gold_rows.cache_clear()
        replies.write(frame(None))
        replies.flush()


def _confine(limits: Limits) -> None:
    # Ignored and blocked signals are inherited from the parent.
    fatal = (signal.SIGPROF, signal.SIGALRM, signal.SIGPIPE)
    for number in fatal:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, fatal)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    with suppress(ValueError, OSError):  # a lower limit is in force, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, ((limits.memory_mb + INTERPRETER_MB) << 20,) * 2)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        with suppress(MemoryError):
            time.sleep(0.2)
    os._exit(0)
