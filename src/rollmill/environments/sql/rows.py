"""A text-to-SQL row as a task: its gold queries, its database, and the rule of its benchmark.

A database that is absent gets the path where it was expected.
"""

import functools
import itertools
import json
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode

from rollmill.core.config.data import URL, DataSource
from rollmill.core.config.environments import Rule
from rollmill.core.errors import ConfigError
from rollmill.core.names import column_key
from rollmill.environments.sql.connection import database_files
from rollmill.environments.sql.databases import suite_files
from rollmill.environments.sql.dialects import SERVER_PREFIX, dialect_of, is_server
from rollmill.environments.sql.schema.descriptions import description_files
from rollmill.environments.sql.schema.structure import names_in
from rollmill.environments.sql.task import SqlTask
from rollmill.tasks.files import Record
from rollmill.tasks.rows import QUESTION_COLUMNS, Row, is_blank, printed, suggesting_fields

DATABASE_SUFFIXES = (".sqlite", ".db", ".sqlite3", ".duckdb", ".ddb")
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
        evidence=row.text("evidence", "external_knowledge", *["instructions"] * _is_defogs(row)) or "",
        dialect=locator.dialect_name(db_path),
        schema=row.checked(name, str(schema)) if schema else "",
        db_id=db_id,
        db_path=db_path,
        **gold,
        grading=json.dumps({"rule": rule_of_question(row.record, db_path)}),  # the audit adds the rest
        excluded=None if gold["gold_sql"] else f"no_gold: {row.record.where} has a blank query",
    )


def _is_defogs(row: Row) -> bool:
    return "query_category" in row.record.fields and "db_name" in row.record.fields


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


def database_paths(source: DataSource, rows: Sequence[Row]) -> set[str]:
    locator, databases = Locator(source), set()
    for row in rows:
        with suggesting_fields(row, _NEEDED):
            databases.add(locator.database(row)[1])
    return databases


def watched_files(source: DataSource, rows: Sequence[Row], *, suite: bool) -> Iterator[Path]:
    for database in map(Path, filter(os.path.isfile, database_paths(source, rows))):
        yield from (*map(Path, database_files(database)), *description_files(database))
        yield from map(Path, suite_files(str(database)) if suite else ())


def _is_parse_tree(value: Any) -> bool:
    """Spider's `sql` field, also once it has been printed into a CSV cell."""
    return isinstance(value, dict) or (isinstance(value, str) and value.startswith("{"))


class Locator:
    """Resolves the rows of one task file, looking for each distinct name once."""

    def __init__(self, source: DataSource) -> None:
        place = source.databases
        self._root = place if isinstance(place, Path) else None
        self._server = place if isinstance(place, str) else None
        if self._root and not self._root.exists():
            raise ConfigError(f"data: `databases` of {source.path} is {place}, which does not exist.")
        self.dialect_name = functools.cache(lambda path: dialect_of(path).name)
        self._databases: dict[tuple[str | None, str | None], tuple[str, str]] = {}
        self._sole_id: str | None = None
        self._spellings: dict[str, set[str]] = {}
        for entry in self._root.glob("*") if self._root else ():
            name = entry.stem if entry.suffix in DATABASE_SUFFIXES else entry.name
            self._spellings.setdefault(_folded(name), set()).add(name)

    def database(self, row: Row) -> tuple[str, str]:
        """Its id and absolute path or URL."""
        further = ["db_name"] if self._server or _is_defogs(row) else []
        named = row.name(*DATABASE_COLUMNS, *further), row.name("db_path")
        if named not in self._databases:
            if any(URL.search(name or "") for name in named):
                raise row.record.error("its database is a URL. Name the server in `databases` instead.")
            if self._server:
                if not (found := on_server(self._server, named[0]))[0]:
                    raise row.record.error(
                        f"no `db_id` says which database of {self._server}. Add one, or end the URL in /name."
                    )
                return self._databases.setdefault(named, found)
            db_id = named[0] and self._as_on_disk(named[0])
            path = self._find_database(row, db_id, named[1])
            self._databases[named] = db_id or path.stem, _absolute(path)
        return self._databases[named]

    def _as_on_disk(self, db_id: str) -> str:
        """Names that worked on Windows or macOS may differ from the files in case or Unicode form."""
        spellings = self._spellings.get(_folded(db_id), set())
        return next(iter(spellings)) if len(spellings) == 1 else db_id

    def _find_database(self, row: Row, db_id: str | None, db_path: str | None) -> Path:
        root = self._root
        places = row.places(db_path) if db_path else []
        if root is None:
            if not places:
                raise row.record.error(
                    "no `db_path`, and the file's entry in `data` has no `databases`. "
                    "Set that to a SQLite or DuckDB file, a folder of them, or a PostgreSQL URL."
                )
        elif root.is_file():
            if not any(map(os.path.isfile, places)):
                self._require_one_database(row, db_id or (places[-1].stem if places else None))
                return root
        elif db_path:
            places += [root / db_path, *named_paths(root, db_id or places[-1].stem)]
        elif db_id:
            places = named_paths(root, db_id)
        else:
            return _only_database(row, root)
        return next(filter(os.path.isfile, places), places[0])

    def _require_one_database(self, row: Row, name: str | None) -> None:
        self._sole_id = self._sole_id or name
        if name and name != self._sole_id:
            raise row.record.error(
                f"the rows name both {self._sole_id!r} and {name!r}, but `databases` is the one file "
                f"{self._root}. Set it to the folder that holds them all."
            )


def on_server(url: str, db_id: str | None) -> tuple[str, str]:
    """The database's id, which is empty if neither names one, and its URL."""
    address, _, query = url.removeprefix(SERVER_PREFIX).partition("?")
    host, _, name = address.partition("/")
    options = dict(parse_qsl(query))
    name = options.pop("dbname", "") or unquote(name.rstrip("/")) or db_id or ""
    rest = f"?{urlencode(options, quote_via=quote)}" if options else ""
    return db_id or name, f"{SERVER_PREFIX}{host}/{quote(name, safe='')}{rest}"


def named_paths(root: Path, db_id: str) -> list[Path]:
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


def _absolute(file: Path) -> str:
    """A linked database keeps its own name and folder, where its descriptions are."""
    return str(Path(os.path.realpath(file.parent), file.name))


# One task's gold queries, where its file gives several in one text.

MAX_GOLDS = 255  # every choice of eight columns


def alternatives(text: str) -> Iterable[str]:
    """`a; b` is either query. `{x, y}` is any choice of those columns, and `{}` repeats the last choice."""
    if "{" not in text and ";" not in text.rstrip("; \t\r\n"):
        return [text]
    statements = list(_statements(text))
    if len(statements) < 2 and all(isinstance(piece, str) for pieces in statements for piece in pieces):
        return [text]
    return itertools.chain.from_iterable(map(_choices, statements))


def _statements(text: str) -> Iterator[list[str | list[str]]]:
    """Each as pieces of text and, for each pair of braces, the list of its columns."""
    from rollmill.environments.sql.syntax import marks

    pieces: list[str | list[str]] = []
    columns: list[str] | None = None
    opened, start, depth, is_blank = 0, 0, 0, True
    for mark, at in [*marks(text), (";", len(text))]:
        depth += (mark == "(") - (mark == ")")
        if mark == "{" and columns is None:
            pieces.append(text[start:at])
            columns, opened, start, depth = [], at, at + 1, 0
        elif columns is not None and depth == 0 and mark == ":":  # DuckDB's {'a': 1} is no choice
            start, columns = opened, None
        elif columns is not None and depth == 0 and mark in (",", "}"):
            columns += filter(None, [text[start:at].strip()])
            start = at + 1
            if mark == "}":
                pieces.append(columns)
                columns = None
        elif mark == ";":
            if columns is not None:  # never closed, which the engine will report
                yield [text]
                return
            if not is_blank:
                yield [*pieces, text[start:at]]
            pieces, start = [], at + 1
        is_blank = mark == ";"


def _choices(pieces: list[str | list[str]]) -> Iterator[str]:
    lists = [piece for piece in pieces if isinstance(piece, list) and piece]
    for chosen in itertools.product(*map(_subsets, lists)):
        remaining, latest, parts = iter(chosen), "{}", []
        for piece in pieces:
            if isinstance(piece, list) and piece:
                latest = next(remaining)
            parts.append(piece if isinstance(piece, str) else latest)
        yield "".join(parts).strip()


def _subsets(columns: list[str]) -> list[str]:
    """The fullest first, as that query is the one that is shown and taught."""
    sizes = range(len(columns), 0, -1)
    subsets = (", ".join(subset) for size in sizes for subset in itertools.combinations(columns, size))
    return list(itertools.islice(subsets, MAX_GOLDS + 1))  # enough to be refused


# Tells a row of BIRD's or Spider's files from anyone else's, so that it gets its benchmark's rule.

_BIRD_FIELDS = frozenset({"db_id", "question", "evidence", "SQL"})


def rule_of_question(record: Record, db_path: str) -> Rule:
    """A copy that has lost some fields is known by one that is left, together with its database."""
    fields = record.by_key()
    if "querytoks" in fields or isinstance(fields.get("sql"), dict):
        return "spider"
    if record.fields.keys() >= _BIRD_FIELDS:
        return "bird"
    rule = rule_of_database(db_path)
    return rule if {"bird": "evidence", "spider": "query"}.get(rule) in fields else "standard"


def rule_of_database(db_path: str) -> Rule:
    """For a file of queries without questions. Both benchmarks have a formula_1."""
    path = Path(db_path)
    if is_server(db_path) or not (namesakes := _benchmark_databases().get(path.stem)):
        return "standard"
    is_there = os.path.isfile(path)  # noqa: PTH113, never raises
    names = _names_as_of(db_path, path.stat().st_mtime_ns) if is_there else None
    # One that cannot be read yet goes by its name alone.
    fitting = {rule for rule, rarest in namesakes.items() if not names or names.issuperset(rarest)}
    if "bird" in fitting and ("spider" not in fitting or path.with_name("database_description").is_dir()):
        return "bird"
    return "spider" if "spider" in fitting else "standard"


@functools.cache
def _benchmark_databases() -> dict[str, dict[str, list[str]]]:
    """A user may well have a `singer.sqlite` too, but not with the same tables and columns."""
    found = defaultdict[str, dict[str, list[str]]](dict)
    for line in Path(__file__).with_name("benchmark_databases.txt").read_text().splitlines()[1:]:
        rule, name, *rarest = line.split()
        found[name][rule] = rarest
    return found


@functools.lru_cache(256)
def _names_as_of(db_path: str, modified: int) -> frozenset[str]:
    return names_in(db_path)
