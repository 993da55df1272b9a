"""What differs between database engines. Each has a module here with a subclass of `Connection`."""

import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple, TypeVar

from rollmill.core.errors import InputError
from rollmill.environments.sql.connection import Execution, Limits, ResultRow, Unreadable

Read = TypeVar("Read")

CHUNK_ROWS = 1000
SERVER_PREFIX = "postgresql://"
_DUCKDB_MARK = slice(8, 12)


class Result(NamedTuple):
    columns: tuple[str, ...]
    chunks: Iterator[list[ResultRow]]  # of `CHUNK_ROWS` each, but for the last
    unstable: bool
    coarse: bool = False


class FailedError(Exception):
    def __init__(self, reply: Execution | Unreadable) -> None:
        self.reply = reply


class MissingDatabaseError(InputError):
    pass


class Connection(ABC):
    """On it a query can read one database, and do nothing else. Whatever fails raises `FailedError`."""

    version: str  # of the data that the latest query read

    @abstractmethod
    def run(self, sql: str, copy: int | None, read: Callable[[Result], Read]) -> Read:
        """`copy` is that of the query's `Database`."""

    @abstractmethod
    def has_held(self) -> bool:
        """Whether it has shown one state throughout. If not, its latest results are void."""

    @abstractmethod
    def close(self) -> None: ...

    def begin(self) -> None:  # noqa: B027
        """Does what must come before a query, but is no part of its time."""

    def rest(self) -> None:  # noqa: B027
        """No further query is waiting."""


class Dialect(NamedTuple):
    name: str  # as prompts give it
    key: str  # sqlglot's name for it, and its module's
    idle_s: float | None = None  # after which a worker lets go of a connection, as others may wait for it
    most_workers: int | None = None

    def connect(self, path: str, limits: Limits | None) -> Connection:
        """Without limits, it is for rollmill's own queries."""
        try:
            module = importlib.import_module(f"{__name__}.{self.key}")
        except ImportError as error:
            if self != POSTGRESQL:
                raise
            raise InputError(
                f"PostgreSQL needs psycopg ({error}). `pip install 'rollmill[postgres]'` adds it."
            ) from None
        connection: Connection = getattr(module, f"{self.name}Connection")(path, limits)
        return connection


SQLITE, DUCKDB, POSTGRESQL = (
    Dialect("SQLite", "sqlite"),
    Dialect("DuckDB", "duckdb", idle_s=1.0),
    Dialect("PostgreSQL", "postgres", idle_s=0.25, most_workers=8),
)
DIALECTS = {each.key: each for each in (SQLITE, DUCKDB, POSTGRESQL)}


def is_server(path: object) -> bool:
    return str(path).startswith(SERVER_PREFIX)


def dialect_of(path: str | None) -> Dialect:
    """A file is known by its content, since `.db` is used for both kinds."""
    if is_server(path):
        return POSTGRESQL
    if path and os.path.isfile(path):  # noqa: PTH113, never raises
        with suppress(OSError), open(path, "rb") as file:  # noqa: PTH123
            return DUCKDB if file.read(_DUCKDB_MARK.stop)[_DUCKDB_MARK] == b"DUCK" else SQLITE
    return SQLITE
