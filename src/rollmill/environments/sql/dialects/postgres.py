"""A database on a PostgreSQL server.

The queries of a batch share one read-only transaction, and so one snapshot, and it is always rolled back.
"""

import math
import random
import re
import select
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import psycopg
from psycopg import pq
from psycopg.abc import Buffer
from psycopg.adapt import Loader, Transformer
from psycopg.pq.abc import PGresult

from rollmill.core.errors import ConfigError, InfrastructureError
from rollmill.core.ids import digest
from rollmill.environments.sql.connection import Execution, Limits, ResultRow, Unreadable
from rollmill.environments.sql.dialects import CHUNK_ROWS, FailedError, MissingDatabaseError, Read, Result
from rollmill.environments.sql.dialects.guard import Named, Reach
from rollmill.environments.sql.dialects.typed import REFUSED, TypedConnection, kind_of, moment, one_line
from rollmill.environments.sql.schema.structure import Column, ForeignKey, Spelled, Table

OLDEST_SERVER = 14  # the first that ends a query whose client has gone
MOST_CONNECTIONS = 24  # of one role over all jobs, unless it has a limit of its own
RESTART_S = 60  # for which a server that has answered before is waited for
SAFE_ROLE = (
    f"CREATE ROLE rollmill_reader LOGIN PASSWORD 'choose one' CONNECTION LIMIT {MOST_CONNECTIONS};\n"
    "GRANT pg_read_all_data TO rollmill_reader;"
)

_SETTINGS = """
SET default_transaction_read_only = on; SET standard_conforming_strings = on; SET statement_timeout = 0;
SET client_connection_check_interval = 250; SET idle_in_transaction_session_timeout = 0;
SET DateStyle = ISO; SET IntervalStyle = postgres; SET extra_float_digits = 1;
SET synchronize_seqscans = off; SET max_parallel_workers_per_gather = 0; SET jit = off;
SET client_min_messages = error
"""
_ADMISSION = f"""
SELECT (SELECT min(rolname) FROM pg_roles WHERE pg_has_role(session_user, oid, 'MEMBER') AND (
        rolsuper OR rolreplication OR rolname IN
        ('pg_read_server_files', 'pg_write_server_files', 'pg_execute_server_program', 'pg_signal_backend'))),
    rolconnlimit > 0 OR {MOST_CONNECTIONS} >= (
        SELECT count(*) FROM pg_stat_get_activity(NULL)
        WHERE application_name = 'rollmill' AND usesysid = pg_roles.oid)
FROM pg_roles WHERE rolname = session_user
"""
# Any commit on the server changes the snapshot, so equal versions mean equal data.
_VERSION = """
SELECT pg_current_snapshot()::text, extract(epoch FROM pg_postmaster_start_time())::text, current_database(),
    current_user, current_setting('TimeZone'), current_setting('DateStyle'), current_schemas(false)::text
"""
_IS_USERS = "n.nspname <> 'information_schema' AND n.nspname NOT LIKE 'pg\\_%'"
_FUNCTIONS = f"""
SELECT proname, CASE WHEN {_IS_USERS} AND lanname IN ('sql', 'plpgsql') AND NOT prosecdef
        THEN coalesce(pg_get_function_sqlbody(p.oid), prosrc) END,
    NOT 1 BETWEEN pronargs - pronargdefaults AND pronargs
FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace JOIN pg_language l ON l.oid = prolang
WHERE CASE WHEN {_IS_USERS} THEN prosecdef OR provolatile <> 'i' OR lanname NOT IN ('c', 'internal')
        ELSE provolatile = 'v' OR proname ~ '^pg_|^txid_|_to_xml|^current_setting' END
    AND NOT 'internal'::regtype = ANY (proargtypes) AND prorettype <> 'trigger'::regtype
    AND NOT (lanname IN ('c', 'internal') AND NOT prosecdef AND proname IN (
        'random', 'random_normal', 'gen_random_uuid', 'clock_timestamp', 'timeofday', 'unaccent', 'pg_typeof',
        'pg_size_pretty', 'pg_column_size', 'pg_get_constraintdef', 'pg_table_is_visible'))
ORDER BY 1, 2
"""
_RELATIONS = f"""
WITH RECURSIVE remote(oid) AS (
    SELECT ftrelid FROM pg_foreign_table
    UNION SELECT inhparent FROM pg_inherits JOIN remote ON inhrelid = oid)
SELECT relname, CASE WHEN {_IS_USERS} AND relkind = 'v' THEN pg_get_viewdef(c.oid) END,
    CASE WHEN pg_table_is_visible(c.oid) THEN '' ELSE nspname END
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE relkind IN ('r', 'v', 'p', 'f') AND CASE
    WHEN {_IS_USERS} THEN relkind = 'v' OR c.oid IN (SELECT oid FROM remote)
    WHEN nspname = 'information_schema' THEN relname LIKE '%user\\_mapping%' OR relname LIKE '%foreign\\_%'
    ELSE relname NOT IN ('pg_tables', 'pg_views', 'pg_matviews', 'pg_indexes', 'pg_class', 'pg_namespace',
        'pg_attribute', 'pg_constraint', 'pg_type', 'pg_enum', 'pg_description') END
ORDER BY 1, 3
"""
_PARTITIONS = """
SELECT relname, pg_partition_root(oid)::text FROM pg_class WHERE relispartition AND relkind IN ('r', 'p')
ORDER BY 1, 2
"""
_REAL_COLUMNS = f"""
SELECT DISTINCT attname
FROM pg_attribute JOIN pg_class c ON c.oid = attrelid JOIN pg_namespace n ON n.oid = relnamespace
WHERE atttypid = 'real'::regtype AND {_IS_USERS} ORDER BY 1
"""
_TABLES = f"""
SELECT c.oid, c.oid::regclass::text, nspname, obj_description(c.oid, 'pg_class'),
    CASE WHEN relkind IN ('v', 'm') THEN pg_get_viewdef(c.oid) END, relkind = 'v', relispartition
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE relkind IN ('r', 'p', 'v', 'm') AND {_IS_USERS} AND has_schema_privilege(n.oid, 'USAGE')
    AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'e')
ORDER BY NOT pg_table_is_visible(c.oid), nspname, relname
"""
_COLUMNS = """
SELECT attrelid, attnum, quote_ident(attname), format_type(atttypid, atttypmod), description,
    format_type(CASE typtype WHEN 'd' THEN typbasetype ELSE atttypid END, NULL)
FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
    LEFT JOIN pg_description ON (objoid, classoid, objsubid) = (attrelid, 'pg_class'::regclass, attnum)
WHERE attrelid = ANY ('{{{}}}') AND attnum > 0 AND NOT attisdropped
    AND has_column_privilege(attrelid, attnum, 'SELECT')
ORDER BY attnum
"""
_KEYS = """
SELECT conrelid, contype::text, conkey, confrelid, confkey FROM pg_constraint WHERE contype IN ('p', 'f')
UNION SELECT indrelid, 'u', indkey::int2[], 0, NULL FROM pg_index WHERE indisunique ORDER BY 1, 2, 3, 4
"""
_CROWDED = re.compile("too many (clients|connections)|connection slots are reserved")
_RESTARTING = re.compile("the database system is|closed the connection|terminating connection")
_UNREACHABLE = re.compile("Is the server running|timeout expired|Connection refused")
_OUT_OF_MEMORY = re.compile("out of memory|cannot allocate memory")
# The classes and codes of errors that say nothing about the query. The first kind may soon be over.
_PASSING, _LASTING = ("57", "40", "55P03", "53300"), ("53", "58", "XX001", "XX002")
_REAL = psycopg.postgres.types["float4"].oid
_ROWS = (pq.ExecStatus.TUPLES_CHUNK, pq.ExecStatus.TUPLES_OK)

_answered: set[str] = set()


class PostgreSQLConnection(TypedConnection):
    def __init__(self, url: str, limits: Limits | None) -> None:
        self._url, self.limits, self.version = url, limits, ""
        self._server: psycopg.Connection[Any] | None = None
        self._is_lost = False
        self._begin()

    def has_held(self) -> bool:
        return not self._is_lost

    def rest(self) -> None:
        if self._server and self._server.pgconn.transaction_status != pq.TransactionStatus.IDLE:
            try:
                self._server.execute("ROLLBACK")
            except psycopg.Error:
                self.close()

    def close(self) -> None:
        """It connects again when it is next used, and keeps what it knows of an unchanged catalog."""
        if self._server:
            self._server.close()
        self._server = None

    def begin(self) -> None:
        self._begin()
        super().begin()

    def rows(self, sql: str) -> list[tuple[Any, ...]]:
        server = self._begin()
        try:
            cursor = server.execute(f"SET LOCAL statement_timeout = 0; {sql}; ROLLBACK TO SAVEPOINT start")
            cursor.nextset()
            return cursor.fetchall()
        except psycopg.Error as error:
            raise FailedError(self._fault(error) or Unreadable(str(error), damaged=False)) from error

    def scan(self, sql: str) -> list[tuple[Any, ...]]:
        try:
            return self.rows(sql)
        except FailedError:
            if self._is_lost:
                raise
            return []

    def content_digest(self) -> str:
        """Reads every row on the server, whatever their order."""
        tables = self.read_tables()
        sums = [
            self.scan(
                f"SELECT count(*), sum(hashtextextended(ROW({', '.join(each.name for each in table.columns)})"
                f"::text, 0))::text FROM {table.name}"
            )
            for table in tables
        ]
        zone = self.rows("SELECT current_setting('TimeZone')")
        return digest(self.engine, repr(tables), repr(list(self.read_names())), sums, zone)

    def read_names(self) -> Iterable[Named]:
        for name, body, needs_brackets in self.rows(_FUNCTIONS):  # `(x).f` also calls f(x)
            yield Named(name, body, is_call=needs_brackets, is_routine=True)
        for name, body, schema in self.rows(_RELATIONS):
            yield Named(name, body, schema=schema)
        for name, table in self.rows(_PARTITIONS):
            yield Named(name, table, is_partition=True)
        for (name,) in self.rows(_REAL_COLUMNS):
            yield Named(name, "", is_coarse=True)

    def read_tables(self) -> list[Table]:
        listed = [row for row in self.rows(_TABLES) if not self.guard.reach(row[1]).forbidden]
        columns = defaultdict[int, dict[int, Column]](dict)
        for table, at, name, declared, comment, base in self.rows(
            _COLUMNS.format(",".join(str(row[0]) for row in listed))
        ):
            columns[table][at] = Column(Spelled(name), declared, one_line(comment), kind_of(base))
        tables = {
            table: Table(
                Spelled(name),
                tuple(columns[table].values()),
                primary_key=(),
                is_view=is_view,
                schema=schema,
                comment=one_line(comment),
                definition=definition or "",
            )
            for table, name, schema, comment, definition, is_view, is_partition in listed
            if columns[table] and not is_partition
        }

        def named(table: int, numbers: list[int] | None) -> tuple[str, ...]:
            is_known = table in tables and columns[table].keys() >= set(numbers or ())
            return tuple(columns[table][at].name for at in numbers or ()) if is_known else ()

        for table, kind, numbers, parent, parent_numbers in self.rows(_KEYS):
            if not (own := named(table, numbers)):
                continue
            if kind == "p":
                tables[table] = replace(tables[table], primary_key=own)
            elif kind == "u":
                tables[table] = replace(tables[table], unique=(*tables[table].unique, *own))
            elif theirs := named(parent, parent_numbers):
                keys = (*tables[table].foreign_keys, ForeignKey(own, tables[parent].name, theirs))
                tables[table] = replace(tables[table], foreign_keys=keys)
        return list(tables.values())

    def _begin(self) -> psycopg.Connection[Any]:
        if self._server and self._server.pgconn.transaction_status != pq.TransactionStatus.IDLE:
            return self._server
        self._server = server = self._server or _connect(self._url, is_patient=bool(self.limits))
        self.engine = f"PostgreSQL {server.info.server_version // 10000}.{server.info.server_version % 100}"
        limit_ms = min(math.ceil(self.limits.timeout_s * 1000), 2**31 - 1) if self.limits else 0
        # A wait for a lock must end first, as it is not the query's fault.
        lock_ms = min(limit_ms // 2 or 1, 5000) if self.limits else RESTART_S * 1000
        try:
            cursor = server.execute(
                f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {_VERSION}; SET LOCAL lock_timeout = "
                f"{lock_ms}; SET LOCAL statement_timeout = {limit_ms}; SAVEPOINT start"
            )
        except psycopg.Error as error:
            self._is_lost = True
            raise FailedError(Unreadable(str(error), damaged=False, passing=True)) from None
        cursor.nextset()
        if (version := digest(cursor.fetchone())) != self.version:
            self.version = version
            for known in ("guard", "overlay"):
                vars(self).pop(known, None)
        return server

    def _execute(self, sql: str, read: Callable[[Result], Read], reach: Reach) -> Read:
        assert self._server and self.limits
        server, started = self._server, time.monotonic()
        try:
            results = _results(server.pgconn, sql)
            first = next(results)
            columns = range(first.nfields)
            if not columns:
                raise FailedError(Execution("error", "the query selects no column"))
            names = tuple((first.fname(at) or b"").decode() for at in columns)
            coarse = reach.coarse or _REAL in map(first.ftype, columns)
            return read(Result(names, self._chunks(chain([first], results)), reach.unstable, coarse))
        except psycopg.Error as error:
            state, message = error.sqlstate or "", error.diag.message_primary or str(error)
            if state == "53200" or (not state and _OUT_OF_MEMORY.search(message)):
                self.close()
                raise MemoryError from None
            if state == "57014" and time.monotonic() - started >= self.limits.timeout_s:
                reply = Execution("timeout", f"the query ran for more than {self.limits.timeout_s:g} s")
            elif state.startswith(("54", "53400")):
                reply = Execution("too_large", message)
            elif fault := self._fault(error):
                raise FailedError(fault) from None
            else:
                hint = f". {error.diag.message_hint}" if error.diag.message_hint else ""
                reply = REFUSED if state == "25006" else Execution("error", f"{message}{hint}"[:2000])
            self._recover()
            raise FailedError(reply) from None
        except (ValueError, ArithmeticError, RecursionError) as error:
            raise FailedError(Execution("error", f"a value cannot be read: {error}"[:2000])) from None
        finally:
            if self._server and server.pgconn.transaction_status == pq.TransactionStatus.ACTIVE:
                with suppress(psycopg.Error):
                    server.cancel_safe(timeout=5)
                self.close()  # a cancellation that arrives late must not meet the next query

    def _chunks(self, results: Iterable[PGresult]) -> Iterator[list[ResultRow]]:
        loader = Transformer(self._server)
        for result in results:
            if result.ntuples:
                loader.set_pgresult(result)
                yield self._cells(loader.load_rows(0, result.ntuples, tuple))

    def _fault(self, error: psycopg.Error) -> Unreadable | None:
        """None if the query is to blame, and then the transaction can go on."""
        assert self._server
        state = error.sqlstate or ""
        is_passing = self._server.pgconn.status != pq.ConnStatus.OK or state.startswith(_PASSING)
        if is_passing or state.startswith(_LASTING):
            self._is_lost = True
            return Unreadable(" ".join(str(error).split()), damaged=False, passing=is_passing)
        self._recover()
        return None

    def _recover(self) -> None:
        if self._server and self._server.pgconn.transaction_status == pq.TransactionStatus.INERROR:
            try:
                self._server.execute("ROLLBACK TO SAVEPOINT start")
            except psycopg.Error:
                self._is_lost = True


def _results(server: pq.abc.PGconn, sql: str) -> Iterator[PGresult]:
    """By the extended protocol, which takes one statement. `stream` loses an empty result's columns."""
    server.send_query_params(sql.encode(), None)
    server.set_chunked_rows_mode(CHUNK_ROWS)
    while server.flush():
        select.select([], [server.socket], [])
    failure = None
    while True:
        while server.is_busy():
            select.select([server.socket], [], [])
            server.consume_input()
        if (result := server.get_result()) is None:
            break
        if result.status in _ROWS:
            yield result
        else:
            failure = failure or psycopg.errors.error_from_result(result)
    if failure:
        raise failure


class _Moment(Loader):
    """As text in the server's time zone, since Python's dates have no infinity and no year before 1."""

    def load(self, data: Buffer) -> str:
        return moment(re.sub(r"(?<=:\d\d)(\.\d+)?[+-][\d:]+", r"\1", str(data, "ascii")))


class _Unpadded(Loader):
    def load(self, data: Buffer) -> str:
        return str(data, "utf-8").rstrip(" ")


def _connect(url: str, *, is_patient: bool) -> psycopg.Connection[Any]:
    """Waits for a free connection, and for a restart. The errors of libpq never hold a password."""
    deadline, pause = time.monotonic() + RESTART_S, 0.05
    while True:
        try:
            if server := _admitted(url):
                _answered.add(url)
                return server
            deadline = time.monotonic() + RESTART_S
        except psycopg.Error as error:
            reason = " ".join(str(error).split())
            if re.search('database ".*" does not exist', reason):
                raise MissingDatabaseError(f"The database {url} does not exist.") from None
            is_known = is_patient or url in _answered
            is_away = _RESTARTING.search(reason) or (is_known and _UNREACHABLE.search(reason))
            if _CROWDED.search(reason):
                deadline = time.monotonic() + RESTART_S
            elif not is_away or time.monotonic() > deadline:
                advice = " Put the password in ~/.pgpass or in PGPASSWORD." * ("password" in reason)
                raise InfrastructureError(f"Cannot connect to {url}: {reason.rstrip('.')}.{advice}") from None
        time.sleep(pause * random.uniform(0.5, 1.5))
        pause = min(2 * pause, 0.5)


def _admitted(url: str) -> psycopg.Connection[Any] | None:
    """None while the role's other jobs hold all the connections that it may have."""
    server = psycopg.connect(
        url,
        autocommit=True,
        prepare_threshold=None,
        application_name="rollmill",
        client_encoding="UTF8",
        connect_timeout=20,
        keepalives_idle=30,
    )
    try:
        if server.info.server_version < OLDEST_SERVER * 10000:
            raise ConfigError(f"databases: {url} needs PostgreSQL {OLDEST_SERVER} or newer.")
        power, has_room = server.execute(f"{_SETTINGS}; {_ADMISSION}").set_result(-1).fetchall()[0]
        if power:
            raise ConfigError(
                f"databases: the role {server.info.user} can reach the server's files, programs or other "
                f"sessions, so a model's queries must not run under it. As an administrator, run these two "
                f"lines, and put rollmill_reader in the URL:\n{SAFE_ROLE}"
            )
    except BaseException:
        server.close()
        raise
    if not has_room:
        server.close()
        return None
    for name in ("date", "timestamp", "timestamptz", "time", "timetz"):
        server.adapters.register_loader(name, _Moment)
    server.adapters.register_loader("bpchar", _Unpadded)
    return server
