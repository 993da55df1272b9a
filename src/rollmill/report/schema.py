"""The catalog's tables. A stored table's columns come from its record."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator

import pyarrow as pa

from rollmill.core.records import Credit, Grade, Leaf, Pair, PairYield, Prompt, Sample, Standing, TaskScore
from rollmill.core.task import Task
from rollmill.report.duck import literal, statement
from rollmill.report.reader import VIEWS
from rollmill.store.tables import schema_of

BULKY = {view.table: view.bulky for view in VIEWS.values()}

_LABELS = "tree VARCHAR, round VARCHAR, arm VARCHAR, split VARCHAR, greedy BOOLEAN"
_STORED: dict[str, tuple[type, str]] = {
    "prompts": (Prompt, ""),
    "samples": (Sample, ""),
    "grades": (Grade, "outcome VARCHAR"),
    "nodes": (Standing, ""),
    "scores": (TaskScore, ""),
    "leaves": (Leaf, ""),
    "credit": (Credit, ""),
    "pairs": (Pair, ""),
    "pair_yield": (PairYield, ""),
}
_OWN = {
    "run": "format BIGINT, rollmill VARCHAR, rule VARCHAR, config JSON",
    "trees": f"{_LABELS}, position BIGINT, round_index BIGINT",
    "stages": "stage VARCHAR, position BIGINT, model VARCHAR, output VARCHAR, environment VARCHAR, "
    "k BIGINT, max_turns BIGINT",
    "pair_sets": "pair_set VARCHAR, position BIGINT, stage VARCHAR, signal VARCHAR",
    "files": "tree VARCHAR, table_name VARCHAR, path VARCHAR",
}
_SCALARS = {"string": "VARCHAR", "int64": "BIGINT", "double": "DOUBLE", "bool": "BOOLEAN", "binary": "BLOB"}


def definitions() -> Iterator[str]:
    yield f"CREATE TABLE tasks ({_columns('tasks', Task)})"
    for table, (kind, added) in _STORED.items():
        yield f"CREATE TABLE {table} ({_LABELS}, {_columns(table, kind)}, {added})"
    for table, columns in _OWN.items():
        yield f"CREATE TABLE {table} ({columns})"
    yield from map(statement, ("disputed", "cases"))


def copied(table: str, stored: Collection[str]) -> str:
    """What to select from files with the `stored` columns. An older file's gaps get the record's defaults."""
    kind = Task if table == "tasks" else _STORED[table][0]
    selected = []
    for field in dataclasses.fields(kind):
        default = [] if field.default_factory is list else field.default
        sources = [f'"{field.name}"'] if field.name in stored else []
        sources += [] if default in (None, dataclasses.MISSING) else [literal(default)]
        if sources and field.name not in BULKY.get(table, ()):
            selected.append(f'coalesce({", ".join(sources)}) AS "{field.name}"')
    return ", ".join(selected)


def _columns(table: str, kind: type) -> str:
    return _declare(field for field in schema_of(kind) if field.name not in BULKY.get(table, ()))


def _declare(fields: Iterable[pa.Field]) -> str:
    return ", ".join(f'"{field.name}" {_sql_type(field.type)}' for field in fields)


def _sql_type(kind: pa.DataType) -> str:
    if pa.types.is_list(kind):
        return f"{_sql_type(kind.value_type)}[]"
    return f"STRUCT({_declare(kind)})" if pa.types.is_struct(kind) else _SCALARS[str(kind)]
