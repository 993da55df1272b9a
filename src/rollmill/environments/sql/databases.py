"""What identifies a database: its files' state within a process, its content in the cache."""

from collections.abc import Collection, Iterable
from pathlib import Path

from rollmill.core.errors import InputError
from rollmill.core.ids import digest
from rollmill.core.progress import say
from rollmill.environments.sql.connection import Database, database_files
from rollmill.store.digests import remembered_digest


def locate(path: str | None) -> Database:
    if path is None or not Path(path).is_file():
        raise InputError(f"The database {path} does not exist. If it has moved, run the workflow again.")
    real = str(Path(path).resolve())
    stats = [Path(file).stat() for file in database_files(real)]
    return Database(
        real, repr([(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats])
    )


def suite_files(path: str | None) -> list[str]:
    """The other databases of its folder. Hidden files are what macOS leaves in an archive."""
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
    return {database: _content_digest(database, cache) for database in databases}


def _content_digest(database: Database, cache: Path | None) -> str:
    try:
        return digest(*(remembered_digest(Path(file), cache) for file in database_files(database.path)))
    except OSError as error:
        raise InputError(f"The database {database.path} cannot be read: {error.strerror}.") from None
