"""The text that describes a task's database. It depends on the question and evidence, never on the gold."""

import bisect
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rollmill.core.config.data import SchemaText
from rollmill.core.progress import Progress
from rollmill.core.task import Task
from rollmill.environments.sql.schema.descriptions import ColumnName, Description, Descriptions, column_name
from rollmill.environments.sql.schema.structure import Column, Table, read_tables, reading
from rollmill.environments.sql.schema.styles import STYLES, Notes
from rollmill.environments.sql.schema.value_search import Found, Search, column_id, terms_of, value_search
from rollmill.environments.sql.schema.values import Value
from rollmill.environments.sql.schema.words import name_words, words

# Tokenizers join a space to the word or mark after it, but not to a digit or another space.
_PIECE = re.compile(r"[A-Z]?[a-z]{1,4}|[A-Z]{1,2}|[^ ]| (?=[\d ])")


def with_schema_text(tasks: Sequence[Task], settings: SchemaText, cache: Path | None = None) -> list[Task]:
    """Fills `schema` where a runnable SQL task was not given one, reading each database at most once."""
    positions: dict[str, list[int]] = defaultdict(list)
    for at, task in enumerate(tasks):
        if task.db_path and not task.schema and task.excluded is None:
            positions[task.db_path].append(at)
    wanting = [tasks[at] for group in positions.values() for at in group]
    result, descriptions, progress = list(tasks), Descriptions(), Progress("schema text", len(wanting))
    with value_search(wanting, settings.values, nulls=settings.style == "mats", cache=cache) as search:
        for path, group in positions.items():
            described = descriptions.of(Path(path)) if settings.descriptions else {}
            texts = _texts(path, [tasks[at] for at in group], search, described, settings)
            for at, text in zip(group, texts, strict=True):
                over = settings.max_tokens is not None and estimate_tokens(text) > settings.max_tokens
                flags = [*tasks[at].flags, "schema_over_budget"] if over else tasks[at].flags
                result[at] = replace(tasks[at], schema=text, flags=flags)
            progress.advance(len(group))
    return result


@dataclass(frozen=True, slots=True)
class _Profile:
    """One column, before any question is asked of it."""

    id: str
    usual: Notes
    name_words: set[str]
    table_words: set[str]
    description_words: set[str]

    def notes(self, matched: Found, count: int) -> Notes:
        if (best := matched.values.get(self.id)) is None:
            return self.usual
        return self.usual._replace(values=tuple(dict.fromkeys(best + self.usual.values))[:count])

    def relatedness(self, matched: Found, terms: frozenset[str]) -> int:
        return (
            6 * (self.id in matched.values)
            + 4 * min(2, len(terms & self.name_words))
            + 2 * bool(terms & self.table_words)
            + min(3, len(terms & self.description_words))
        )


def _texts(
    path: str,
    tasks: Sequence[Task],
    search: Search,
    described: dict[ColumnName, Description],
    settings: SchemaText,
) -> Iterator[str]:
    with reading(path) as connection:
        tables = read_tables(connection)
        shared, matches = search(connection, tables, tasks)
    profiles = [
        _profile(table, column, shared, described, is_mats=settings.style == "mats")
        for table in tables
        for column in table.columns
    ]
    rendered: dict[tuple[Notes, ...], str] = {}

    def render(notes: list[Notes]) -> str:
        return STYLES[settings.style](tables, iter(notes))

    for task, matched in zip(tasks, matches, strict=True):
        notes = [profile.notes(matched, settings.values) for profile in profiles]
        if settings.max_tokens is not None:
            terms = terms_of(task)
            relatedness = [profile.relatedness(matched, terms) for profile in profiles]
            yield fit_to_budget(notes, relatedness, render, settings.max_tokens)
            continue
        if (key := tuple(notes)) not in rendered:
            rendered[key] = render(notes)
        yield rendered[key]


def _profile(
    table: Table, column: Column, shared: Found, described: dict[ColumnName, Description], *, is_mats: bool
) -> _Profile:
    name = column_id(table, column)
    description = described.get(column_name(table.name, column.name), Description())
    first = shared.values.get(name, ())
    if not is_mats and _is_serial_number(table, column, first):
        first = ()
    return _Profile(
        id=name,
        usual=Notes(description.meaning if is_mats else description.full, first, name in shared.with_null),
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


def estimate_tokens(text: str) -> int:
    """Errs high: one for every four letters of a word, two capitals, digit, mark or non-ASCII byte."""
    lines = text.split("\n")
    return sum(map(_line_tokens, lines)) + len(lines) - 1


def fit_to_budget(
    notes: Sequence[Notes], relatedness: Sequence[int], render: Callable[[list[Notes]], str], max_tokens: int
) -> str:
    """Drops as little as it can: values, then descriptions, each from the least related column up.

    Tables, columns and keys always stay, so the result can still be over the budget.
    """
    order = sorted(range(len(notes)), key=lambda at: (relatedness[at], -at))
    with_values = [at for at in order if notes[at].values]
    described = [at for at in order if notes[at].description]

    @functools.cache
    def after(drops: int) -> str:
        kept = list(notes)
        for at in with_values[:drops]:
            kept[at] = Notes(kept[at].description, (), kept[at].has_null)
        for at in described[: max(0, drops - len(with_values))]:
            kept[at] = Notes("", (), kept[at].has_null)
        return render(kept)

    def fits(drops: int) -> bool:
        return estimate_tokens(after(drops)) <= max_tokens

    return after(
        0 if fits(0) else bisect.bisect_left(range(len(with_values) + len(described)), True, key=fits)
    )


@functools.lru_cache(maxsize=8192)
def _line_tokens(line: str) -> int:
    return len(_PIECE.findall(line)) + len(line.encode()) - len(line)
