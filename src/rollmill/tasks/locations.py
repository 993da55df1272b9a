"""Where a task's database or repository is. One that is absent gets the path where it was expected."""

import os
import re
import subprocess
import unicodedata
from collections.abc import Callable
from pathlib import Path

from rollmill.core.config.data import DataSource
from rollmill.core.errors import ConfigError
from rollmill.tasks.rows import DATABASE_COLUMNS, Row

DATABASE_SUFFIXES = (".sqlite", ".db", ".sqlite3")
_SWE_SMITH_ID = re.compile(r".+__.+\.[0-9a-f]{8}\..+")  # owner__name.commit.kind_of_bug


class Locator:
    """Resolves the rows of one task file, looking for each distinct name once."""

    def __init__(self, source: DataSource) -> None:
        for key, place in (("databases", source.databases), ("repos", source.repos)):
            if place is not None and not place.exists():
                raise ConfigError(f"data: `{key}` of {source.path} is {place}, which does not exist.")
        self._source = source
        self._databases: dict[tuple[str | None, str | None], tuple[str, str]] = {}
        self._repos: dict[str, str] = {}
        self._branches: dict[str, set[str]] = {}
        self._sole_id: str | None = None
        self._spellings: dict[str, set[str]] = {}
        for entry in source.databases.glob("*") if source.databases else ():
            name = entry.stem if entry.suffix in DATABASE_SUFFIXES else entry.name
            self._spellings.setdefault(_folded(name), set()).add(name)

    def database(self, row: Row) -> tuple[str, str]:
        """Its id and absolute path."""
        named = row.name(*DATABASE_COLUMNS), row.name("db_path")
        if named not in self._databases:
            db_id = named[0] and self._as_on_disk(named[0])
            path = self._find_database(row, db_id, named[1])
            self._databases[named] = db_id or path.stem, _absolute(path)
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

    def commit(self, row: Row) -> str | None:
        """SWE-smith keeps each bug on a branch named by `instance_id`. Other rows may name a commit."""
        commit, instance = row.name("base_commit"), row.name("instance_id")
        if instance and is_swe_smith(row) and not commit:
            return instance
        if instance and (is_swe_smith(row) or not commit):
            if (repo := self.repo(row)) not in self._branches:
                self._branches[repo] = _branch_names(repo)
            if instance in self._branches[repo]:
                return instance
        return commit

    def _as_on_disk(self, db_id: str) -> str:
        """Names that worked on Windows or macOS may differ from the files in case or Unicode form."""
        spellings = self._spellings.get(_folded(db_id), set())
        return next(iter(spellings)) if len(spellings) == 1 else db_id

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


def is_swe_smith(row: Row) -> bool:
    instance = row.name("instance_id")
    by_name = (row.name("repo") or "").startswith("swesmith/") or "swesmith" in (row.name("image_name") or "")
    return bool(instance and (by_name or _SWE_SMITH_ID.fullmatch(instance)))


def _branch_names(repo: str) -> set[str]:
    """Empty for a folder that git cannot read, which the audit reports."""
    folder = f"{repo}/.git" if os.path.exists(f"{repo}/.git") else repo  # noqa: PTH110, never raises
    command = ["git", f"--git-dir={folder}", "for-each-ref", "--format=%(refname)"]
    try:
        listed = subprocess.run([*command, "refs/heads", "refs/remotes"], capture_output=True).stdout
    except OSError:
        return set()
    return {re.sub(r"^refs/(heads|remotes/[^/]+)/", "", ref) for ref in os.fsdecode(listed).splitlines()}


def _named(root: Path, db_id: str) -> list[Path]:
    folders = (root / db_id, root)
    return [
        *(folder / f"{db_id}{suffix}" for folder in folders for suffix in DATABASE_SUFFIXES),
        root / db_id,
    ]


def _only_database(row: Row, root: Path) -> Path:
    found = [
        path
        for pattern in ("[!.]*", "[!.]*/[!.]*")
        for path in root.glob(pattern)
        if path.suffix in DATABASE_SUFFIXES
    ]
    if len(found) != 1:
        raise row.record.error(f"no `db_id` or `db_path` says which of the {len(found)} databases in {root}.")
    return found[0]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _first(places: list[Path], exists: Callable[[Path], bool]) -> Path:
    return next(filter(exists, places), places[0])


def _absolute(file: Path) -> str:
    """A linked database keeps its own name and folder, where its descriptions are."""
    return str(Path(os.path.realpath(file.parent), file.name))
