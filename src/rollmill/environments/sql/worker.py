"""The process that runs queries.

The kernel ends it when a query has used its CPU time, which stops even one long function call, and the
executor reads the cause from the signal. A server keeps the time itself.
"""

import gc
import importlib
import os
import resource
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import msgspec

from rollmill.core.errors import RollmillError
from rollmill.environments.sql import rules
from rollmill.environments.sql.connection import (
    Execution,
    Limits,
    Query,
    QueryPair,
    ResultRow,
    Unreadable,
    WorkerReply,
    WorkerRequest,
)
from rollmill.environments.sql.dialects import (
    DIALECTS,
    POSTGRESQL,
    SQLITE,
    Connection,
    Dialect,
    FailedError,
    Read,
    Result,
)
from rollmill.environments.sql.rules import summarise
from rollmill.environments.workers import INTERPRETER_MB, Channel

KEPT_CONNECTIONS = 16
PATIENCE_S = 60  # with a database that is locked, restarting or being written


class _Rows(NamedTuple):
    rows: list[ResultRow]
    coarse: bool


class Runner:
    def __init__(self, dialect: Dialect, limits: Limits) -> None:
        self._dialect, self._limits = dialect, limits
        self._connections: dict[str, Connection] = {}  # by path, the latest last
        self._gold_rows = lru_cache(3)(self._rows)  # a gold and its tie queries
        self.is_spent = False  # a driver keeps memory that it once took, which the next query would lack
        self._closer: threading.Timer | None = None

    def answer(self, request: WorkerRequest) -> WorkerReply:
        """From one state of the data. If that ends meanwhile, it starts again."""
        path, deadline, pause = request.database.path, None, 0.0
        while True:
            reply, connection = self._try(request)
            if connection and connection.has_held():
                is_moved = isinstance(reply, Execution) and connection.version != request.database.version
                return msgspec.structs.replace(reply, moved=True) if is_moved else reply
            if connection:
                self._connections.pop(path).close()
                self._gold_rows.cache_clear()
            if not isinstance(reply, Unreadable):
                reply = Unreadable("it keeps changing while a query runs", damaged=False, passing=True)
            deadline = deadline or time.monotonic() + PATIENCE_S
            if time.monotonic() > deadline or not (reply.passing or (connection and not pause)):
                return reply
            time.sleep(pause)
            pause = min(2 * pause or 0.05, 2)

    def rest(self) -> None:
        self._gold_rows.cache_clear()
        for connection in self._connections.values():
            connection.rest()
        if self._dialect.idle_s:
            self._closer = threading.Timer(self._dialect.idle_s, self._release)
            self._closer.start()

    def wake(self) -> None:
        if self._closer:
            self._closer.cancel()
            self._closer.join()

    def _release(self) -> None:
        for connection in self._connections.values():
            connection.close()
        if self._dialect != POSTGRESQL:  # whose connections open again by themselves
            self._connections.clear()

    def _connection(self, path: str) -> Connection:
        if path != next(reversed(self._connections), None):
            self._gold_rows.cache_clear()
            if self._dialect != SQLITE:  # one at a time, as each has a share of the memory or of the server
                self._release()
            known = self._connections.pop(path, None)
            self._connections[path] = known or self._dialect.connect(path, self._limits)
            if len(self._connections) > KEPT_CONNECTIONS:
                self._connections.pop(next(iter(self._connections))).close()
        return self._connections[path]

    def _try(self, request: WorkerRequest) -> tuple[WorkerReply, Connection | None]:
        connection = None
        try:
            connection = self._connection(request.database.path)
            if isinstance(request, Query):
                return self._run(connection, request.sql, request.database.copy, self._summarise), connection
            return self._compare(connection, request), connection
        except FailedError as failure:
            return failure.reply, connection
        except RollmillError as error:
            return Unreadable(str(error).rstrip("."), damaged=False), None
        except MemoryError:
            self.is_spent = self._dialect != SQLITE  # the reply is built once the rows are released
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        reason = f"the query needs more than {self._limits.memory_mb:,} MB of memory"
        return Execution("too_large", reason) if connection else Unreadable(reason, damaged=False), connection

    def _compare(self, connection: Connection, request: QueryPair) -> WorkerReply:
        def rows_of_gold(sql: str) -> _Rows:
            return self._gold_rows(connection, connection.version, sql, request.database.copy)

        connection.begin()
        state = connection.version
        try:
            gold = rows_of_gold(request.gold_sql)
        except FailedError as failure:
            if isinstance(failure.reply, Unreadable) or failure.reply.status == "too_large":
                raise
            return Execution("gold_error", failure.reply.error)
        answer = self._rows(connection, state, request.sql, request.database.copy)
        try:
            tied = [rows_of_gold(sql).rows for sql in request.tie_queries]
        except FailedError as failure:
            if isinstance(failure.reply, Unreadable):
                raise
            tied = []
        signal.setitimer(signal.ITIMER_PROF, 0)
        coarse = gold.coarse or answer.coarse
        return rules.score_rows(request.rule, request.gold_sql, gold.rows, answer.rows, tied, coarse=coarse)

    def _rows(self, connection: Connection, version: str, sql: str, copy: int | None) -> _Rows:
        """`version` keeps the remembered rows of two states apart."""

        def read(result: Result) -> _Rows:
            return _Rows([row for rows in self._bounded(result) for row in rows], result.coarse)

        return self._run(connection, sql, copy, read)

    def _summarise(self, result: Result) -> Execution:
        return summarise(
            result.columns, self._bounded(result), unstable=result.unstable, coarse=result.coarse
        )

    def _bounded(self, result: Result) -> Iterator[list[ResultRow]]:
        count = 0
        for chunk in result.chunks:
            count += len(chunk)
            if count > self._limits.max_rows:
                raise FailedError(
                    Execution("too_large", f"the result has over {self._limits.max_rows:,} rows")
                )
            yield chunk

    def _run(
        self, connection: Connection, sql: str, copy: int | None, read: Callable[[Result], Read]
    ) -> Read:
        connection.begin()
        signal.setitimer(signal.ITIMER_PROF, self._limits.timeout_s)
        return connection.run(sql, copy, read)


def _limit_memory(dialect: Dialect, memory_mb: int) -> None:
    """On top of what the driver takes by itself, and without the addresses that its threads only reserve."""
    import psutil

    importlib.import_module(f"rollmill.environments.sql.dialects.{dialect.key}")
    taken = psutil.Process().memory_info()
    limit = getattr(taken, "data", taken.vms) + ((memory_mb + 2 * INTERPRETER_MB) << 20)
    with suppress(ValueError, OSError):  # a lower limit is in force, or the system has none
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def work(channel: Channel, settings: bytes) -> None:
    key, limits = msgspec.msgpack.decode(settings, type=tuple[str, Limits])
    if (dialect := DIALECTS[key]) != SQLITE:  # whose worker is started with its limit
        _limit_memory(dialect, limits.memory_mb)
    timers = (signal.SIGPROF, signal.SIGALRM)
    for number in timers:  # ignored and blocked signals are inherited from the parent
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, timers)
    runner, decoder = Runner(dialect, limits), msgspec.msgpack.Decoder(list[WorkerRequest])
    gc.freeze()
    gc.set_threshold(100_000)  # rows hold no cycles
    for batch in channel.batches():
        runner.wake()
        for offset, request in channel.turn(decoder.decode(batch)):
            channel.flush()  # a death is put down to the first request without a reply
            # A query that waits this long without computing is stuck on its disk.
            signal.setitimer(signal.ITIMER_REAL, 300 + 20 * limits.timeout_s)
            reply = runner.answer(request)
            signal.setitimer(signal.ITIMER_REAL, 0)
            channel.reply(offset, reply)
            if runner.is_spent:
                channel.flush()
                os._exit(0)
        runner.rest()
