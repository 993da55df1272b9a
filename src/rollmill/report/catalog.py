"""Copies the tables of a run into one DuckDB file."""

from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import duckdb
import pyarrow as pa

from rollmill.core.config import Config
from rollmill.core.errors import InfrastructureError
from rollmill.core.plan import Plan, Tree
from rollmill.core.records import Credit, Grade, Leaf, Node, Pair, PairYield, Prompt, Sample
from rollmill.core.task import TRAIN_SPLIT, Task
from rollmill.report.duck import Connection, connect, literal, scan, statement
from rollmill.report.reader import VIEWS
from rollmill.rollout.stored import Shard, shards
from rollmill.store.atomic import replacing
from rollmill.store.layout import Layout
from rollmill.store.tables import open_table, schema_of
from rollmill.store.versions import FORMAT_VERSION

# A writer holds a whole row group in memory, and rows of text are wide.
ROW_GROUP_ROWS = 16_384

_RECORDS: dict[str, type] = {
    "prompts": Prompt,
    "samples": Sample,
    "grades": Grade,
    "nodes": Node,
    "leaves": Leaf,
    "credit": Credit,
    "pairs": Pair,
    "pair_yield": PairYield,
}
_BULKY = {view.table: view.bulky for view in VIEWS.values()}
_LABELS = "tree VARCHAR, round VARCHAR, arm VARCHAR, split VARCHAR, greedy BOOLEAN"
_OUTCOME = "CASE WHEN correct THEN 'correct' WHEN status = 'ok' THEN 'wrong' ELSE status END AS outcome"
_ADDED = {
    "grades": ", outcome VARCHAR",
    "nodes": ", weight DOUBLE, answer_id VARCHAR, correct BOOLEAN, draft_id VARCHAR, draft_correct BOOLEAN",
}
_SCORES = (
    "task_id VARCHAR, stage VARCHAR, is_first BOOLEAN, is_final BOOLEAN, accuracy DOUBLE, reward DOUBLE, "
    "oracle BOOLEAN, vote BOOLEAN, voted_id VARCHAR, draws BIGINT, correct_draws BIGINT"
)
_SCALARS = {"string": "VARCHAR", "int64": "BIGINT", "double": "DOUBLE", "bool": "BOOLEAN", "binary": "BLOB"}


def write_catalog(config: Config, threads: int = 1) -> None:
    path = Layout(config.output).catalog
    try:
        with replacing(path) as scratch, connect(threads) as connection:
            options = f"TYPE duckdb, ROW_GROUP_SIZE {ROW_GROUP_ROWS}, STORAGE_VERSION 'v1.2.0'"
            connection.execute(f"ATTACH {literal(scratch.absolute())} AS results ({options}); USE results")
            connection.execute("SET preserve_insertion_order = false; BEGIN")
            _describe_run(connection, config)
            _copy_tables(connection, config)
            connection.execute("COMMIT; CHECKPOINT results")
    except (duckdb.IOException, duckdb.OutOfMemoryException, duckdb.TransactionException) as error:
        raise InfrastructureError(f"Cannot build {path}: {error}") from error


def _describe_run(connection: Connection, config: Config) -> None:
    _create(
        connection,
        "run (format BIGINT, rollmill VARCHAR, rule VARCHAR, config JSON)",
        [(FORMAT_VERSION, version("rollmill"), config.grading.rule_label, config.model_dump_json())],
    )
    _create(
        connection,
        f"trees ({_LABELS}, position BIGINT, round_index BIGINT)",
        [(*_labels(tree).values(), at, tree.round.index) for at, tree in enumerate(Plan(config).trees)],
    )
    _create(
        connection,
        "stages (stage VARCHAR, position BIGINT, model VARCHAR, output VARCHAR, environment VARCHAR, "
        "k BIGINT, max_turns BIGINT)",
        [
            (s.name, at, s.model, s.output, s.environment, s.k, s.turn_limit)
            for at, s in enumerate(config.stages)
        ],
    )
    _create(
        connection,
        "pair_sets (pair_set VARCHAR, position BIGINT, stage VARCHAR, signal VARCHAR)",
        [(rules.name, at, rules.stage, rules.signal) for at, rules in enumerate(config.pairs)],
    )


def _copy_tables(connection: Connection, config: Config) -> None:
    tasks = Layout(config.output).tasks
    connection.execute(f"CREATE TABLE tasks ({_columns('tasks', Task)})")
    connection.execute(f"INSERT INTO tasks BY NAME SELECT {_source('tasks', [tasks])}")
    for table, kind in _RECORDS.items():
        connection.execute(
            f"CREATE TABLE {table} ({_LABELS}, {_columns(table, kind)}{_ADDED.get(table, '')})"
        )
    connection.execute(f"CREATE TABLE scores ({_LABELS}, {_SCORES})")

    listed = []
    for tree in Plan(config).trees:
        labels = ", ".join(f"{literal(value)} AS {name}" for name, value in _labels(tree).items())
        for table, stage, paths in _files(list(shards(config, tree))):
            stored = f"SELECT {labels}, {_source(table, paths)}"
            if table == "nodes":
                names = {"tree": literal(tree.name), "stage": literal(stage)}
                connection.execute(statement("nodes").format(stored=stored, **names))
            elif table == "grades":
                connection.execute(f"INSERT INTO grades BY NAME SELECT *, {_OUTCOME} FROM ({stored})")
            else:
                connection.execute(f"INSERT INTO {table} BY NAME {stored}")
            listed += [(tree.name, table, path.relative_to(config.output).as_posix()) for path in paths]
        connection.execute(statement("scores").format(tree=literal(tree.name), labels=labels))
    _create(connection, "files (tree VARCHAR, table_name VARCHAR, path VARCHAR)", listed)


def _files(parts: Sequence[Shard]) -> Iterator[tuple[str, str | None, list[Path]]]:
    """Named by the config, so stale files stay out. Nodes come stage by stage, after their grades."""
    config, tree = parts[0].config, parts[0].tree
    for table in ("prompts", "samples", "grades"):
        yield table, None, [part.stage_path(stage.name, table) for stage in config.stages for part in parts]
    for stage in config.stages:
        yield "nodes", stage.name, [part.stage_path(stage.name, "nodes") for part in parts]
    for whole in ("leaves", "credit"):
        yield whole, None, [part.tree_path(whole) for part in parts]
    for paired in ("pairs", "pair_yield") if config.pairs and tree.split == TRAIN_SPLIT else ():
        yield paired, None, [part.pair_path(rules.name, paired) for rules in config.pairs for part in parts]


def _source(table: str, paths: Sequence[Path]) -> str:
    for path in paths:
        open_table(path).close()  # names a file that is missing, torn or too new
    left_out = f"EXCLUDE ({', '.join(_BULKY[table])})" if table in _BULKY else ""
    return f"* {left_out} FROM {scan(paths)}"


def _labels(tree: Tree) -> Mapping[str, object]:
    round_ = tree.round
    return {
        "tree": tree.name,
        "round": round_.name,
        "arm": round_.arm,
        "split": tree.split,
        "greedy": tree.greedy,
    }


def _create(connection: Connection, definition: str, rows: Sequence[Sequence[object]]) -> None:
    connection.execute(f"CREATE TABLE {definition}")
    if rows:
        values = ", ".join(f"({', '.join(map(literal, row))})" for row in rows)
        connection.execute(f"INSERT INTO {definition.split()[0]} VALUES {values}")


def _columns(table: str, kind: type) -> str:
    return _declare([field for field in schema_of(kind) if field.name not in _BULKY.get(table, ())])


def _declare(fields: Sequence[pa.Field]) -> str:
    return ", ".join(f'"{field.name}" {_sql_type(field.type)}' for field in fields)


def _sql_type(kind: pa.DataType) -> str:
    if pa.types.is_list(kind):
        return f"{_sql_type(kind.value_type)}[]"
    return f"STRUCT({_declare(list(kind))})" if pa.types.is_struct(kind) else _SCALARS[str(kind)]
