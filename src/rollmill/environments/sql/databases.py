"""What identifies a database: its state within a process, its content in the cache."""

import functools
from collections.abc import Collection, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, cast

from msgspec.structs import replace

from rollmill.core.errors import InputError
from rollmill.core.ids import digest
from rollmill.core.progress import say
from rollmill.environments.sql.connection import Database, database_files, file_version
from rollmill.environments.sql.dialects import SQLITE, MissingDatabaseError, dialect_of, is_server
from rollmill.environments.sql.dialects.typed import TypedConnection
from rollmill.environments.sql.schema.structure import browsing
from rollmill.store.digests import remembered, remembered_digest

if TYPE_CHECKING:
    from rollmill.environments.sql.dialects.postgres import PostgreSQLConnection


def locate(path: str | None) -> Database:
    """As it is now."""
    dialect = dialect_of(path)
    if path and is_server(path):
        with browsing(path) as server:
            assert isinstance(server, TypedConnection)
            return Database(path, server.version, dialect.key, server.engine)
    if path is None or not Path(path).is_file():
        raise MissingDatabaseError(
            f"The database {path} does not exist. If it has moved, run the workflow again, "
            "or give the reward its new place as `databases`."
        )
    real = str(Path(path).resolve())
    if dialect == SQLITE:
        return Database(real, file_version(real))
    return Database(real, file_version(real), dialect.key, _duckdb_engine())


@functools.cache
def _duckdb_engine() -> str:
    return f"DuckDB {version('duckdb')}"


def structure_key(database: Database) -> Database:
    """For what is remembered of its tables. A server's version changes with every write to any database."""
    return replace(database, version="") if is_server(database.path) else database


def suite_files(path: str | None) -> list[str]:
    """The other databases of its folder. Hidden files are what macOS leaves in an archive."""
    if dialect_of(path) != SQLITE:
        return []
    own = Path(path or "")
    return sorted(str(each) for each in own.parent.glob("[!.]*.sqlite") if each != own and each.is_file())


def mention_unused_suites(paths: Iterable[str | None], setting: str) -> None:
    """Only a folder that is named after its database is taken for a suite, and not one of unlike ones."""
    own_folders = (
        path for path in dict.fromkeys(paths) if path and Path(path).parent.name == Path(path).stem
    )
    if unused := [file for path in own_folders for file in suite_files(path)]:
        say(
            f"Note: the databases' folders hold other .sqlite files ({len(unused):,}, such as {unused[0]}), "
            f"which are not graded on. To grade on the whole test suite, use {setting}."
        )


def content_digests(databases: Collection[Database], cache: Path | None) -> dict[Database, str]:
    """What results are cached under. A server's version stands in for its content, which is slow to read."""
    return {
        database: database.version if is_server(database.path) else content_digest(database, cache)
        for database in databases
    }


def content_digest(database: Database, cache: Path | None) -> str:
    if is_server(database.path):
        return _server_digest(database, cache)
    try:
        files = [remembered_digest(Path(file), cache) for file in database_files(database.path)]
    except OSError as error:
        raise InputError(f"The database {database.path} cannot be read: {error.strerror}.") from None
    return digest(*files) if database.dialect == SQLITE.key else digest(database.engine, *files)


@functools.lru_cache(256)
def _server_digest(database: Database, cache: Path | None) -> str:
    def read() -> str:
        with browsing(database.path) as server:
            return cast("PostgreSQLConnection", server).content_digest()

    return remembered(database.version, cache, read) if cache and cache.is_dir() else read()
