"""What columns mean, from BIRD's description files and from Spider's and BIRD's `tables.json`."""

import csv
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollmill.core.errors import InputError
from rollmill.core.names import column_key
from rollmill.core.progress import say
from rollmill.core.text import read_text
from rollmill.tasks.files import NoHeaderError, find_header

_WAY_OUT = "Repair it, or set `schema_text: {descriptions: false}`."
_BOILERPLATE = re.compile(r"common\s?sense (?:evidence|reasoning)\s?:?", re.IGNORECASE)
# BIRD's own files hold these bytes, which are the same quotes, bullet and dashes in all of Windows-125x.
_BIRDS_MARKS = {0xDC00 + byte: bytes([byte]).decode("cp1252") for byte in range(0x91, 0x98)}

ColumnName = tuple[str, str]  # table and column, as `column_name` gives them


@dataclass(frozen=True, slots=True)
class Description:
    meaning: str = ""  # the name in plain words
    full: str = ""  # that, and whatever else is known, on one line


def column_name(table: str, column: str) -> ColumnName:
    """Description files pad names and change their case."""
    return table.strip().casefold(), column.strip().casefold()


def description_files(database: Path) -> list[Path]:
    return [*_catalogues(database), *_table_files(database)]


class Descriptions:
    """Reads each `tables.json` once, however many databases it covers."""

    def __init__(self) -> None:
        self._catalogues: dict[Path, dict[str, Any]] = {}

    def of(self, database: Path) -> dict[ColumnName, Description]:
        meanings = self._meanings(database)
        notes = {name: cells for path in _table_files(database) for name, cells in _table_notes(path)}
        described = {}
        for name in meanings.keys() | notes.keys():
            parts = _informative(name[1], [meanings.get(name, ""), *notes.get(name, [])])
            short = [meanings[name]] if name in meanings else notes[name][:2]
            described[name] = Description(next(iter(_informative(name[1], short)), ""), "; ".join(parts))
        return described

    def _meanings(self, database: Path) -> dict[ColumnName, str]:
        for path in _catalogues(database):
            if path not in self._catalogues:
                self._catalogues[path] = _read_catalogue(path)
            if entry := self._catalogues[path].get(database.stem):
                return _catalogue_meanings(path, entry)
        return {}


def _catalogues(database: Path) -> list[Path]:
    """From the database's folder up to the one that holds the folder of databases, nearest first."""
    folders = database.parents[: 3 if database.parent.name == database.stem else 2]
    names = ("tables.json", "dev_tables.json", "train_tables.json", "test_tables.json")
    return [folder / name for folder in folders for name in names if (folder / name).is_file()]


def _table_files(database: Path) -> list[Path]:
    files = (database.parent / "database_description").glob("[!.]*")
    return sorted(path for path in files if path.suffix.lower() == ".csv")


def _read_catalogue(path: Path) -> dict[str, Any]:
    """A file of the same name but another shape is someone else's, and describes nothing."""
    try:
        entries = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}. {_WAY_OUT}") from None
    if not isinstance(entries, list):
        return {}
    return {str(entry.get("db_id")): entry for entry in entries if isinstance(entry, dict)}


def _catalogue_meanings(path: Path, entry: dict[str, Any]) -> dict[ColumnName, str]:
    try:
        tables = entry["table_names_original"]
        pairs = list(zip(entry["column_names_original"], entry["column_names"], strict=True))
        # A few Spider entries order the two lists differently, which would give columns each other's meaning.
        if any(original[0] != plain[0] for original, plain in pairs):
            return {}
        return {column_name(tables[at], name): plain.strip() for (at, name), (_, plain) in pairs if at >= 0}
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{path}: the entry of {entry['db_id']} is malformed ({error!r}). {_WAY_OUT}"
        ) from None


def _table_notes(path: Path) -> Iterator[tuple[ColumnName, list[str]]]:
    """Each column's plain name, description and value description."""
    text = read_text(path, errors="surrogateescape").translate(_BIRDS_MARKS)
    if lost := re.search("[\udc80-\udcff]", text):  # no grade rests on a description, so the run goes on
        line = text.count("\n", 0, lost.start()) + 1
        say(f"Warning: {path}, line {line} is not UTF-8, so prompts lack some characters. Save it as UTF-8.")
    if not text.strip(",\r\n"):
        return
    lines = list(io.StringIO(text, newline=None))
    try:
        start, dialect, names = find_header(path, lines, ["original_column_name"])
        rows = list(csv.reader(lines[start + 1 :], delimiter=dialect.delimiter))
    except NoHeaderError:
        raise InputError(f"{path}, line 1: no `original_column_name` in the header. {_WAY_OUT}") from None
    except csv.Error as error:
        raise InputError(f"{path}: not valid CSV: {error}. {_WAY_OUT}") from None
    header = list(map(column_key, names))
    for row in (row for row in rows if "".join(row).strip()):  # BIRD's rows may be wider than their header
        cells = dict(zip(header, row, strict=False))
        notes = [cells.get(key, "") for key in ("columnname", "columndescription", "valuedescription")]
        yield column_name(path.stem, cells.get("originalcolumnname", "")), notes


def _informative(column: str, texts: list[str]) -> list[str]:
    """The texts on one line each, less those that only respell the column's name or an earlier text."""
    seen, kept = {"", _letters(column)}, []
    for text in texts:
        printable = "".join(letter if letter.isprintable() else " " for letter in text)
        line = " ".join(_BOILERPLATE.sub(" ", printable).split())
        if (letters := _letters(line)) not in seen:
            seen.add(letters)
            kept.append(line)
    return kept


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text).casefold()
