"""The three layouts of schema text. Prompts and cache keys hold their output, so it must not drift."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from rollmill.environments.sql.schema.structure import Column, ForeignKey, Table, quoted
from rollmill.environments.sql.schema.values import Value

# The SQLite keywords that cannot stand as a bare name, or that mean something else there.
_RESERVED = frozenset(
    """
    add all alter and as autoincrement between case cast check collate commit constraint create cross
    current_date current_time current_timestamp default deferrable delete distinct drop else escape except
    exists foreign from full group having if in index inner insert intersect into is isnull join left
    limit natural not nothing notnull null on or order outer primary raise references returning right
    select set table then to transaction union unique update using values when where
    """.split()  # noqa: SIM905
)


class Notes(NamedTuple):
    """What is said about one column for one question."""

    description: str
    values: tuple[Value, ...]
    has_null: bool


Style = Callable[[Sequence[Table], Iterator[Notes]], str]
"""Takes one `Notes` for each column, in order."""


def create_table(tables: Sequence[Table], notes: Iterator[Notes]) -> str:
    statements = []
    for table in tables:
        entries = [(_definition(table, column), _comment(next(notes))) for column in table.columns]
        entries += [(constraint, "") for constraint in _composite_keys(table)]
        lines = [
            f"  {entry}{',' if position < len(entries) else ''}{comment}\n"
            for position, (entry, comment) in enumerate(entries, 1)
        ]
        statements.append(f"CREATE TABLE {_name(table.name)} (\n{''.join(lines)});")
    return "\n".join(statements)


def compact(tables: Sequence[Table], notes: Iterator[Notes]) -> str:
    lines = []
    for table in tables:
        columns = [_compact_column(table, column, next(notes)) for column in table.columns]
        lines.append(f"{_name(table.name)}({', '.join(columns)})")
    return "\n".join(lines)


def mats(tables: Sequence[Table], notes: Iterator[Notes]) -> str:
    lines = ["database schema:"]
    for table in tables:
        lines.append(f"table {_mats_name(table.name)} , columns = [")
        lines += [_mats_column(table, column, next(notes)) for column in table.columns]
        lines.append("]")
    keys = [
        f"{_mats_name(table.name)}.{_mats_name(own)} = {_mats_name(parent)}.{_mats_name(theirs)}"
        for table in tables
        for own, parent, theirs in _links(table)
    ]
    return "\n".join([*lines, "foreign keys:", *keys] if keys else [*lines, "foreign keys: None"])


STYLES: dict[str, Style] = {"create_table": create_table, "compact": compact, "mats": mats}


def _definition(table: Table, column: Column) -> str:
    text = f"{_name(column.name)} {column.type}" if column.type else _name(column.name)
    if table.primary_key == (column.name,):
        text += " PRIMARY KEY"
    for key in table.foreign_keys:
        if key.columns == (column.name,):
            text += f" {_reference(key)}"
    return text


def _composite_keys(table: Table) -> Iterator[str]:
    if len(table.primary_key) > 1:
        yield f"PRIMARY KEY ({_names(table.primary_key)})"
    for key in table.foreign_keys:
        if len(key.columns) > 1:
            yield f"FOREIGN KEY ({_names(key.columns)}) {_reference(key)}"


def _reference(key: ForeignKey) -> str:
    return f"REFERENCES {_name(key.parent)}({_names(key.parent_columns)})"


def _comment(notes: Notes) -> str:
    parts = [notes.description] if notes.description else []
    if notes.values:
        parts.append(f"e.g. {_literals(notes.values)}")
    return f" -- {'; '.join(parts)}" if parts else ""


def _compact_column(table: Table, column: Column, notes: Notes) -> str:
    parts = [_name(column.name)]
    if column.name in table.primary_key:
        parts.append("PK")
    parts += [
        f"-> {_name(parent)}.{_name(theirs)}" for own, parent, theirs in _links(table) if own == column.name
    ]
    if notes.values:
        parts.append(f"[{_literals(notes.values)}]")
    if notes.description:
        parts.append(f"/* {notes.description} */")
    return " ".join(parts)


def _mats_column(table: Table, column: Column, notes: Notes) -> str:
    parts = ["primary key"] if column.name in table.primary_key else []
    parts.append(f"type: {column.type.lower()}")
    if notes.description:
        parts.append(f"meaning: {notes.description}")
    if notes.has_null:
        parts.append("has None")
    if notes.values:
        parts.append(f"values: {' , '.join(map(str, notes.values))}")
    return f"  {_mats_name(table.name)}.{_mats_name(column.name)} | {' ; '.join(parts)}"


def _links(table: Table) -> Iterator[tuple[str, str, str]]:
    for key in table.foreign_keys:
        for own, theirs in zip(key.columns, key.parent_columns, strict=True):
            yield own, key.parent, theirs


def _literals(values: Sequence[Value]) -> str:
    return ", ".join(
        ["'" + each.replace("'", "''") + "'" if isinstance(each, str) else str(each) for each in values]
    )


def _names(names: Sequence[str]) -> str:
    return ", ".join(map(_name, names))


@functools.lru_cache(maxsize=4096)
def _name(name: str) -> str:
    return name if name.isidentifier() and name.lower() not in _RESERVED else quoted(name)


@functools.lru_cache(maxsize=4096)
def _mats_name(name: str) -> str:
    return f"`{name.lower()}`" if re.search(r"[ ()/-]", name) else name.lower()
