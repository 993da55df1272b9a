"""Where a task's database or repository is. One that is absent gets the path where it was expected."""

import os
from collections.abc import Callable
from pathlib import Path

from rollmill.core.config.data import DataSource
from rollmill.core.errors import ConfigError
from rollmill.tasks.rows import Row

DATABASE_SUFFIXES = (".sqlite", ".db", ".sqlite3")


class Locator:
    """Resolves the rows of one task file, looking for each distinct name once."""

    def __init__(self, source: DataSource) -> None:
        for key, place in (("databases", source.databases), ("repos", source.repos)):
            if place is not None and not place.exists():
                raise ConfigError(f"data: `{key}` of {source.path} is {place}, which does not exist.")
        self._source = source
        self._databases: dict[tuple[str | None, str | None], tuple[str, str]] = {}
        self._repos: dict[str, str] = {}
        self._sole_id: str | None = None

    def database(self, row: Row) -> tuple[str, str]:
        """Its id and absolute path."""
        named = row.name("db_id", "database", "db"), row.name("db_path")
        if named not in self._databases:
            path = self._find_database(row, *named)
            self._databases[named] = named[0] or path.stem, _absolute(path)
        return self._databases[named]

    def repo(self, row: Row) -> str:
        name = row.name("repo") or row.required("repo")
        if name not in self._repos:
            places = self._relative(name)
            if clones := self._source.repos:
                short = name.rpartition("/")[2]
                places = [clones / name, clones / name.replace("/", "__"), clones / short, *places]
                if clones.resolve().name in (short, name.replace("/", "__")) and (clones / ".git").exists():
                    places.insert(0, clones)  # before django/django, the package inside the clone
            self._repos[name] = os.path.realpath(_first(places, os.path.isdir))
        return self._repos[name]

    def _find_database(self, row: Row, db_id: str | None, db_path: str | None) -> Path:
        root = self._source.databases
        places = self._relative(db_path) if db_path else []
        if root is None:
            if not places:
                raise row.record.error(
                    "no `db_path`, and the file's entry in `data` has no `databases`. "
                    "Set that to a SQLite file or a folder of them."
                )
        elif root.is_file():
            if not any(map(os.path.isfile, places)):
                self._require_one_database(row, db_id or (places[-1].stem if places else None))
                return root
        elif db_path:
            places += [root / db_path, *_named(root, db_id or places[-1].stem)]
        elif db_id:
            places = _named(root, db_id)
        else:
            return _only_database(row, root)
        return _first(places, os.path.isfile)

    def _require_one_database(self, row: Row, name: str | None) -> None:
        self._sole_id = self._sole_id or name
        if name and name != self._sole_id:
            raise row.record.error(
                f"the rows name both {self._sole_id!r} and {name!r}, but `databases` is the one file "
                f"{self._source.databases}. Set it to the folder that holds them all."
            )

    def _relative(self, written: str) -> list[Path]:
        spellings = dict.fromkeys([written, written.replace("\\", "/")])
        paths = [Path(os.path.expanduser(spelling)) for spelling in spellings]  # noqa: PTH111, never raises
        return [folder / path for path in paths for folder in (Path(), self._source.path.parent)]


def _named(root: Path, db_id: str) -> list[Path]:
    folders = (root / db_id, root)
    return [
        *(folder / f"{db_id}{suffix}" for folder in folders for suffix in DATABASE_SUFFIXES),
        root / db_id,
    ]


def _only_database(row: Row, root: Path) -> Path:
    found = [
        path for pattern in ("*", "*/*") for path in root.glob(pattern) if path.suffix in DATABASE_SUFFIXES
    ]
    if len(found) != 1:
        raise row.record.error(f"no `db_id` or `db_path` says which of the {len(found)} databases in {root}.")
    return found[0]


def _first(places: list[Path], exists: Callable[[Path], bool]) -> Path:
    return next(filter(exists, places), places[0])


def _absolute(file: Path) -> str:
    """A linked database keeps its own name and folder, where its descriptions are."""
    return str(Path(os.path.realpath(file.parent), file.name))
