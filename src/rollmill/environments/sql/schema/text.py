"""The text that describes a task's database, in one of three layouts.

It depends on the question and evidence, never on the gold, and by default only in its last lines. Prompts and
cache keys hold it, so it must not drift.
"""

import bisect
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from rollmill.core.config.environments import SchemaText
from rollmill.core.progress import Progress, say
from rollmill.environments.sql.dialects import dialect_of, is_server
from rollmill.environments.sql.schema.descriptions import ColumnName, Description, Descriptions, column_name
from rollmill.environments.sql.schema.matches import Match, telling
from rollmill.environments.sql.schema.narrowing import Place, SchemaFilter
from rollmill.environments.sql.schema.structure import Column, ForeignKey, Spelled, Table, quoted, tables_in
from rollmill.environments.sql.schema.values import Found, Value, column_id, terms_of, value_search
from rollmill.environments.sql.schema.words import name_words, words
from rollmill.environments.sql.task import SqlTask

MATCH_TOKENS = 150  # estimated, for the values after the schema, which no two questions share
MATCH_SHARE = 0.25  # the most of `max_tokens` that is kept free for them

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
        statements += [f"-- {table.comment}"] if table.comment else []
        statements.append(f"CREATE TABLE {_name(table.name)} (\n{''.join(lines)});")
    return "\n".join(statements)


def compact(tables: Sequence[Table], notes: Iterator[Notes]) -> str:
    lines = []
    for table in tables:
        columns = [_compact_column(table, column, next(notes)) for column in table.columns]
        comment = f" -- {table.comment}" if table.comment else ""
        lines.append(f"{_name(table.name)}({', '.join(columns)}){comment}")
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


def _listed(matches: Sequence[Match]) -> str:
    values: dict[str, list[Value]] = defaultdict(list)
    for table, column, value in matches:
        values[f"{_name(table)}.{_name(column)}"].append(value)
    lines = [f"\n-- {name}: {_literals(own)}" for name, own in values.items()]
    return "\n\n-- Values that match the question:" + "".join(lines) if lines else ""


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


@functools.lru_cache(maxsize=4096, typed=True)
def _name(name: str) -> str:
    return name if name.isidentifier() and name.lower() not in _RESERVED else quoted(name)


@functools.lru_cache(maxsize=4096, typed=True)
def _mats_name(name: str) -> str:
    if isinstance(name, Spelled):
        return name
    return f"`{name.lower()}`" if re.search(r"[ ()/-]", name) else name.lower()


# Tokenizers join a space to the word or mark after it, but not to a digit or another space.
_PIECE = re.compile(r"[A-Z]?[a-z]{1,4}|[A-Z]{1,2}|[^ ]| (?=[\d ])")


def with_schema_text(
    tasks: Sequence[SqlTask], settings: SchemaText, cache: Path | None = None, jobs: int = 1
) -> list[SqlTask]:
    """Fills `schema` where a runnable SQL task was not given one, reading each database at most once."""
    positions: dict[str, list[int]] = defaultdict(list)
    for at, task in enumerate(tasks):
        if task.db_path and not task.schema and task.excluded is None:
            positions[task.db_path].append(at)
    if settings.max_columns and (given := sum(bool(task.schema) for task in tasks)):
        say(f"Warning: `max_columns` does not cut the schema text that {given:,} of the tasks bring along.")
    wanting = [tasks[at] for group in positions.values() for at in group]
    result, descriptions, schemas = list(tasks), Descriptions(), {path: tables_in(path) for path in positions}
    columns = sum(len(table.columns) for tables in schemas.values() for table in tables)
    progress = Progress("columns searched for values", columns)
    with value_search(
        wanting, settings.values, nulls=settings.style == "mats", cache=cache, jobs=jobs
    ) as search:
        for path, group in positions.items():
            tables, own = schemas[path], [tasks[at] for at in group]
            if settings.descriptions:
                described = _comments(tables) | ({} if is_server(path) else descriptions.of(Path(path)))
            else:
                described, tables = {}, [replace(table, comment="") for table in tables]
            shared, matches = search(path, tables, own, progress)
            writer = _Writer(tables, shared, described, settings)
            for at, task, matched in zip(group, own, matches, strict=True):
                shown = writer.shown(task, matched)
                written = replace(task, schema=writer.text(shown, task, matched))
                result[at] = _checked(written, tables, shown, settings)
    return result


def _comments(tables: Sequence[Table]) -> dict[ColumnName, Description]:
    return {
        column_name(table.name, column.name): Description(column.comment, column.comment)
        for table in tables
        for column in table.columns
        if column.comment
    }


def _checked(task: SqlTask, tables: Sequence[Table], shown: Sequence[Table], settings: SchemaText) -> SqlTask:
    if settings.max_tokens is not None and estimate_tokens(task.schema) > settings.max_tokens:
        task = replace(task, flags=[*task.flags, "schema_over_budget"])
    if settings.max_columns is None:
        return task
    from rollmill.environments.sql.schema.gold_columns import shows_a_gold  # which imports sqlglot

    kept = shown == tables or shows_a_gold(task.golds, tables, shown, dialect_of(task.db_path).key)
    flags = [*task.flags, "gold_column_dropped"] if kept is False else task.flags
    return replace(task, gold_columns_kept=kept, flags=flags)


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


class _Writer:
    """The schema texts of one database."""

    def __init__(
        self,
        tables: Sequence[Table],
        shared: Found,
        described: dict[ColumnName, Description],
        settings: SchemaText,
    ) -> None:
        self._tables, self._described, self._settings = tables, described, settings
        self._profiles = {
            (table.name, column.name): _profile(
                table, column, shared, described, is_mats=settings.style == "mats"
            )
            for table in tables
            for column in table.columns
        }
        self._whole_texts: dict[tuple[Notes, ...], str] = {}
        names = {word for each in self._profiles.values() for word in each.name_words | each.table_words}
        self._name_terms = {word.removesuffix("s") + ending for word in names for ending in ("", "s")}

    @functools.cached_property
    def _filter(self) -> SchemaFilter:
        return SchemaFilter(self._tables, self._described)

    def shown(self, task: SqlTask, matched: Found) -> Sequence[Table]:
        if (limit := self._settings.max_columns) is None or len(self._profiles) <= limit:
            return self._tables
        values = {place: matched.values.get(profile.id, ()) for place, profile in self._profiles.items()}
        return self._filter.narrowed(f"{task.question}\n{task.evidence}", values, limit)

    def text(self, shown: Sequence[Table], task: SqlTask, matched: Found) -> str:
        settings, terms = self._settings, terms_of(task)
        profiles = {(t.name, c.name): self._profiles[t.name, c.name] for t in shown for c in t.columns}

        def relatedness(place: Place) -> int:
            return profiles[place].relatedness(matched, terms)

        if settings.matches == "inline":
            notes = [profile.notes(matched, settings.values) for profile in profiles.values()]
            return self._fitted(shown, notes, map(relatedness, profiles), settings.max_tokens)
        if shown is self._tables:
            schema, used = self._shared_text
        else:
            usual = [profile.usual for profile in profiles.values()]
            schema = self._fitted(shown, usual, map(relatedness, profiles), self._budget_before_matches)
            used = estimate_tokens(schema)
        room = min(MATCH_TOKENS, settings.max_tokens - used) if settings.max_tokens else MATCH_TOKENS
        places = sorted(
            (p for p in profiles if profiles[p].id in matched.values), key=relatedness, reverse=True
        )
        found = (Match(*place, value) for place in places for value in matched.values[profiles[place].id])
        kept: list[Match] = []
        for match in telling(found, f"{task.question}\n{task.evidence}", self._name_terms):
            if estimate_tokens(_listed([*kept, match])) <= room:
                kept.append(match)
        return schema + _listed(kept)

    @functools.cached_property
    def _shared_text(self) -> tuple[str, int]:
        """With its tokens. No question chooses what a budget drops, so long descriptions go first."""
        notes = [profile.usual for profile in self._profiles.values()]
        brevity = (-len(each.description) for each in notes)
        text = self._fitted(self._tables, notes, brevity, self._budget_before_matches)
        return text, estimate_tokens(text)

    @property
    def _budget_before_matches(self) -> int | None:
        budget = self._settings.max_tokens
        return (
            budget - min(MATCH_TOKENS, int(budget * MATCH_SHARE))
            if budget and self._settings.values
            else budget
        )

    def _fitted(
        self, shown: Sequence[Table], notes: list[Notes], worth: Iterable[int], max_tokens: int | None
    ) -> str:
        def render(notes: list[Notes]) -> str:
            return STYLES[self._settings.style](shown, iter(notes))

        if max_tokens is not None:
            return fit_to_budget(notes, list(worth), render, max_tokens)
        if shown is not self._tables:
            return render(notes)
        if (key := tuple(notes)) not in self._whole_texts:
            self._whole_texts[key] = render(notes)
        return self._whole_texts[key]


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
    notes: Sequence[Notes], worth: Sequence[int], render: Callable[[list[Notes]], str], max_tokens: int
) -> str:
    """Drops as little as it can: values, then descriptions, each from the column of least worth up.

    Tables, columns and keys always stay, so the result can still be over the budget.
    """
    order = sorted(range(len(notes)), key=lambda at: (worth[at], -at))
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
