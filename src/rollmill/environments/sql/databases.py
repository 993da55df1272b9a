"""What identifies a database: its files' state within a process, its content in the cache."""

from collections.abc import Collection
from pathlib import Path

from rollmill.core.errors import InputError
from rollmill.core.ids import digest, file_digest
from rollmill.environments.sql.messages import Database

REMEMBERED_ABOVE_BYTES = 32_000_000


def locate(path: str | None) -> Database:
    if path is None or not Path(path).is_file():
        raise InputError(f"The database {path} does not exist. If it has moved, run the workflow again.")
    real = str(Path(path).resolve())  # SQLite looks for the log beside a link's target
    stats = [file.stat() for file in _files(real)]
    return Database(
        real, repr([(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats])
    )


def content_digests(databases: Collection[Database], cache: Path | None) -> dict[Database, str]:
    """A large file is read once, and again only after it has changed."""
    large = {
        database: digest(database.path, database.version)
        for database in databases
        if Path(database.path).stat().st_size > REMEMBERED_ABOVE_BYTES
    }
    known: dict[Database, str] = {}
    if cache and large:
        from rollmill.store.cache import RowCache

        with RowCache(cache, "executions", "database-digests", str) as shelf:
            stored = shelf.get(large.values())
            for database, key in large.items():
                if key not in stored:
                    known[database] = _read_digest(database)
                    shelf.put(key, known[database])
                else:
                    known[database] = stored[key]
    return {database: known.get(database) or _read_digest(database) for database in databases}


def _read_digest(database: Database) -> str:
    try:
        return digest(*map(file_digest, _files(database.path)))
    except OSError as error:
        raise InputError(f"The database {database.path} cannot be read: {error.strerror}.") from None


def _files(path: str) -> list[Path]:
    log = Path(f"{path}-wal")
    return [Path(path), log] if log.is_file() and log.stat().st_size else [Path(path)]
