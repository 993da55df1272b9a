"""Which tables join, and on which columns."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from rollmill.environments.sql.schema.structure import ForeignKey, Table
from rollmill.environments.sql.schema.words import spelling

Place = tuple[str, str]  # a table and a column, as the database spells them


class Join(NamedTuple):
    neighbour: str
    columns: frozenset[Place]  # of both sides


Joins = Mapping[str, Sequence[Join]]  # by table, whichever side holds the foreign key


def joins_of(tables: Sequence[Table]) -> Joins:
    """A table's join to itself connects nothing, and is left out."""
    joins: dict[str, list[Join]] = {table.name: [] for table in tables}
    declared = [(table.name, key) for table in tables for key in table.foreign_keys]
    for child, key in (*declared, *_implied_keys(tables)):
        if child != key.parent:
            own = {(child, name) for name in key.columns}
            columns = frozenset(own | {(key.parent, name) for name in key.parent_columns})
            joins[child].append(Join(key.parent, columns))
            joins[key.parent].append(Join(child, columns))
    return joins


def _implied_keys(tables: Sequence[Table]) -> Iterator[tuple[str, ForeignKey]]:
    """Many databases declare no foreign keys, and only name a column after another table's primary key."""
    primary = [(table.name, table.primary_key[0]) for table in tables if len(table.primary_key) == 1]
    uses = Counter(spelling(key) for _, key in primary)
    parents = {spelling(table) + spelling(key): (table, key) for table, key in primary}
    parents |= {spelling(key): (table, key) for table, key in primary if uses[spelling(key)] == 1}
    parents.pop("id", None)
    for table in tables:
        declared = {name for key in table.foreign_keys for name in key.columns}
        for column in table.columns:
            if column.name not in declared and (name := spelling(column.name)) in parents:
                parent, key = parents[name]
                yield table.name, ForeignKey((column.name,), parent, (key,))
