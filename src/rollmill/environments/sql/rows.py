"""A text-to-SQL row as a task. A database that is absent gets the path where it was expected."""

import itertools
import json
import os
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rollmill.core.config.data import DataSource
from rollmill.core.errors import ConfigError
from rollmill.environments.sql.benchmarks import rule_of_question
from rollmill.environments.sql.databases import suite_files
from rollmill.environments.sql.golds import MAX_GOLDS, alternatives
from rollmill.environments.sql.other_engines import refusal
from rollmill.environments.sql.prompt_files import local_prompt_files
from rollmill.environments.sql.read_only import database_files
from rollmill.environments.sql.schema.descriptions import description_files
from rollmill.environments.sql.task import SqlTask
from rollmill.tasks.files import column_key
from rollmill.tasks.rows import QUESTION_COLUMNS, Row, is_blank, printed, suggesting_fields

DATABASE_SUFFIXES = (".sqlite", ".db", ".sqlite3")
DATABASE_COLUMNS = ("db_id", "database", "db")
GOLD_COLUMNS = ("sql", "gold_sql", "query")
SYNONYMS = (
    QUESTION_COLUMNS,
    GOLD_COLUMNS,
    DATABASE_COLUMNS,
    ("db_path",),
    ("evidence", "external_knowledge"),
    ("schema", "schema_sequence"),
)
_NEEDED = (QUESTION_COLUMNS, GOLD_COLUMNS, (*DATABASE_COLUMNS, "db_path"))


def read_task(locator: "Locator", row: Row) -> SqlTask:
    with suggesting_fields(row, _NEEDED):
        question, gold = row.required("question"), gold_fields(row)
        db_id, db_path = locator.database(row)
    name, schema = row.first(("schema_sequence", "schema"))  # an object is shown as Python prints it
    return SqlTask(
        **row.labels(),
        question=question,
        evidence=row.text("evidence", "external_knowledge") or "",
        schema=row.checked(name, str(schema)) if schema else "",
        db_id=db_id,
        db_path=db_path,
        **gold,
        grading=json.dumps({"rule": rule_of_question(row.record, db_path)}),  # the audit adds the rest
        excluded=None if gold["gold_sql"] else f"no_gold: {row.record.where} has a blank query",
    )


def gold_fields(row: Row) -> dict[str, Any]:
    """`gold_sql` is None where the column is there but blank."""
    golds = gold_queries(row)
    return {"gold_sql": next(iter(golds), None), "other_golds": golds[1:]}


def gold_queries(row: Row, columns: tuple[str, ...] = GOLD_COLUMNS) -> list[str]:
    keys = list(map(column_key, columns))
    found = [
        (keys.index(key), name, value)
        for name, value in row.record.fields.items()
        if (key := column_key(name)) in keys and not _is_parse_tree(value)
    ]
    if not found:
        raise row.record.error(row.absence(columns))
    for _, name, value in sorted(found):
        listed = (
            printed(value.strip()) if isinstance(value, str) and value.lstrip().startswith("[") else value
        )
        if texts := [
            each for each in (listed if isinstance(listed, list) else [value]) if not is_blank(each)
        ]:
            if not all(isinstance(text, str) for text in texts):
                raise row.record.error(
                    f"`{name}` should be the text of a query, or a list of them, not {value!r:.60}."
                )
            golds = (each for text in texts for each in alternatives(row.checked(name, text)))
            if len(kept := list(itertools.islice(golds, MAX_GOLDS + 1))) > MAX_GOLDS:
                raise row.record.error(f"`{name}` stands for over {MAX_GOLDS} queries, which is the limit.")
            return list(dict.fromkeys(kept))
    return []


def watched_files(source: DataSource, rows: Sequence[Row], *, suite: bool) -> Iterator[Path]:
    locator, databases = Locator(source), set()
    for row in rows:
        with suggesting_fields(row, _NEEDED):
            databases.add(locator.database(row)[1])
    for database in map(Path, filter(os.path.isfile, databases)):
        yield from (*map(Path, database_files(database)), *description_files(database))
        yield from map(Path, suite_files(str(database)) if suite else ())
    yield from local_prompt_files(source.prompts) if source.prompts else ()


def _is_parse_tree(value: Any) -> bool:
    """Spider's `sql` field, also once it has been printed into a CSV cell."""
    return isinstance(value, dict) or (isinstance(value, str) and value.startswith("{"))


class Locator:
    """Resolves the rows of one task file, looking for each distinct name once."""

    def __init__(self, source: DataSource) -> None:
        if (place := source.databases) and not place.exists():
            reason = refusal(place) or f"is {place}, which does not exist."
            raise ConfigError(f"data: `databases` of {source.path} {reason}")
        self._source = source
        self._databases: dict[tuple[str | None, str | None], tuple[str, str]] = {}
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
            if reason := refusal(path):
                raise row.record.error(f"its database {reason}")
            self._databases[named] = db_id or path.stem, _absolute(path)
        return self._databases[named]

    def _as_on_disk(self, db_id: str) -> str:
        """Names that worked on Windows or macOS may differ from the files in case or Unicode form."""
        spellings = self._spellings.get(_folded(db_id), set())
        return next(iter(spellings)) if len(spellings) == 1 else db_id

    def _find_database(self, row: Row, db_id: str | None, db_path: str | None) -> Path:
        root = self._source.databases
        places = row.places(db_path) if db_path else []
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
        return next(filter(os.path.isfile, places), places[0])

    def _require_one_database(self, row: Row, name: str | None) -> None:
        self._sole_id = self._sole_id or name
        if name and name != self._sole_id:
            raise row.record.error(
                f"the rows name both {self._sole_id!r} and {name!r}, but `databases` is the one file "
                f"{self._source.databases}. Set it to the folder that holds them all."
            )


def _named(root: Path, db_id: str) -> list[Path]:
    folders = (root / db_id, root)
    return [
        *(folder / f"{db_id}{suffix}" for folder in folders for suffix in DATABASE_SUFFIXES),
        root / db_id,
        *(folder / f"{db_id}.duckdb" for folder in folders),  # to be refused by name
    ]


def _only_database(row: Row, root: Path) -> Path:
    found = [
        path
        for pattern in ("[!.]*", "[!.]*/[!.]*")
        for path in root.glob(pattern)
        if path.suffix in DATABASE_SUFFIXES
    ] or list(root.glob("*.duckdb"))
    if len(found) != 1:
        raise row.record.error(f"no `db_id` or `db_path` says which of the {len(found)} databases in {root}.")
    return found[0]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _absolute(file: Path) -> str:
    """A linked database keeps its own name and folder, where its descriptions are."""
    return str(Path(os.path.realpath(file.parent), file.name))
