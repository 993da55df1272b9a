"""The text that describes a task's database. It depends on the question and evidence, never on the gold."""

import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rollmill.core.config.data import SchemaText
from rollmill.core.progress import Progress
from rollmill.core.task import Task
from rollmill.tasks.budget import estimate_tokens, fit
from rollmill.tasks.descriptions import ColumnName, Description, Descriptions, column_name
from rollmill.tasks.structure import Column, Table, read_tables, reading
from rollmill.tasks.styles import STYLES, Notes
from rollmill.tasks.values import Value, find_examples, has_null
from rollmill.tasks.words import name_words, search_terms, words


def with_schema_text(tasks: Sequence[Task], settings: SchemaText) -> list[Task]:
    """Fills `schema` where a runnable SQL task was not given one, reading each database once."""
    positions: dict[str, list[int]] = defaultdict(list)
    for at, task in enumerate(tasks):
        if task.db_path and not task.schema and task.excluded is None:
            positions[task.db_path].append(at)
    result, descriptions = list(tasks), Descriptions()
    progress = Progress("schema text", sum(map(len, positions.values())))
    for path, group in positions.items():
        described = descriptions.of(Path(path)) if settings.descriptions else {}
        questions = [search_terms(f"{tasks[at].question}\n{tasks[at].evidence}") for at in group]
        for at, text in zip(group, _texts(path, questions, described, settings), strict=True):
            over = settings.max_tokens is not None and estimate_tokens(text) > settings.max_tokens
            flags = [*tasks[at].flags, "schema_over_budget"] if over else tasks[at].flags
            result[at] = replace(tasks[at], schema=text, flags=flags)
        progress.advance(len(group))
    return result


@dataclass(frozen=True, slots=True)
class _Profile:
    """One column, as each of a database's questions sees it."""

    usual: Notes
    matched: dict[int, Notes]  # by position of the question
    name_words: set[str]
    table_words: set[str]
    description_words: set[str]

    def relatedness(self, position: int, terms: frozenset[str]) -> int:
        return (
            6 * (position in self.matched)
            + 4 * min(2, len(terms & self.name_words))
            + 2 * bool(terms & self.table_words)
            + min(3, len(terms & self.description_words))
        )


def _texts(
    path: str,
    questions: Sequence[frozenset[str]],
    described: dict[ColumnName, Description],
    settings: SchemaText,
) -> list[str]:
    with reading(path) as connection:
        tables = read_tables(connection)
        profiles = [
            _profile(connection, table, column, questions, described, settings)
            for table in tables
            for column in table.columns
        ]
    rendered: dict[tuple[Notes, ...], str] = {}

    def render(notes: list[Notes]) -> str:
        return STYLES[settings.style](tables, iter(notes))

    texts = []
    for position, terms in enumerate(questions):
        notes = [profile.matched.get(position, profile.usual) for profile in profiles]
        if settings.max_tokens is not None:
            relatedness = [profile.relatedness(position, terms) for profile in profiles]
            texts.append(fit(notes, relatedness, render, settings.max_tokens))
            continue
        if (key := tuple(notes)) not in rendered:
            rendered[key] = render(notes)
        texts.append(rendered[key])
    return texts


def _profile(
    connection: sqlite3.Connection,
    table: Table,
    column: Column,
    questions: Sequence[frozenset[str]],
    described: dict[ColumnName, Description],
    settings: SchemaText,
) -> _Profile:
    is_mats = settings.style == "mats"
    description = described.get(column_name(table.name, column.name), Description())
    text = description.meaning if is_mats else description.full
    nullable = is_mats and has_null(connection, table, column)
    examples = find_examples(connection, table, column, questions, settings.values)
    first = () if not is_mats and _is_serial_number(table, column, examples.first) else examples.first
    return _Profile(
        usual=Notes(text, first, nullable),
        matched={
            position: Notes(text, tuple(dict.fromkeys(best + first))[: settings.values], nullable)
            for position, best in examples.matches.items()
        },
        name_words=name_words(column.name),
        table_words=name_words(table.name),
        description_words=set(words(description.full)),
    )


def _is_serial_number(table: Table, column: Column, values: Sequence[Value]) -> bool:
    """Examples of a key that only numbers the rows cost tokens and tell nothing."""
    is_key = table.primary_key == (column.name,) or any(
        column.name in key.columns for key in table.foreign_keys
    )
    return is_key and all(isinstance(value, int) for value in values)
