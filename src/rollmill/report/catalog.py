"""Copies the tables of a run into one DuckDB file."""

from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import duckdb
import msgspec

from rollmill.core.config import Config
from rollmill.core.config.grading import rules_in_use
from rollmill.core.errors import InfrastructureError
from rollmill.core.plan import Plan, Tree
from rollmill.core.task import TRAIN_SPLIT
from rollmill.report import schema
from rollmill.report.duck import Connection, connect, literal, scan, streaming
from rollmill.rollout.stored import shards
from rollmill.store.atomic import replacing
from rollmill.store.layout import Layout, StageTable
from rollmill.store.secrets import hidden
from rollmill.store.versions import FORMAT_VERSION

# A writer holds a whole row group in memory, and rows of text are wide. DuckDB allows no fewer.
ROW_GROUP_ROWS = 2048
_OUTCOME = "CASE WHEN correct THEN 'correct' WHEN status = 'ok' THEN 'wrong' ELSE status END AS outcome"


def write_catalog(
    config: Config,
    threads: int = 1,
    *,
    tasks: Path | None = None,
    output: Path | None = None,
    is_ready: Callable[[Path], bool] = lambda path: True,
) -> None:
    """A table that is not ready is left out."""
    layout = Layout(config.output)
    tasks, output = tasks or layout.tasks, output or layout.catalog
    try:
        with replacing(output) as scratch, connect(threads) as connection, streaming(connection):
            # The system's temporary folder may itself be memory. DuckDB makes and removes this one.
            connection.execute(f"SET temp_directory = {literal(f'{output.absolute()}.tmp')}")
            options = f"TYPE duckdb, ROW_GROUP_SIZE {ROW_GROUP_ROWS}, STORAGE_VERSION 'v1.2.0'"
            connection.execute(f"ATTACH {literal(scratch.absolute())} AS results ({options}); USE results")
            # Trying every codec on each column costs more than the rest of the copy.
            connection.execute("SET force_compression = 'zstd'; SET preserve_insertion_order = false")
            connection.execute(";".join(["BEGIN", *schema.definitions()]))
            connection.execute(f"INSERT INTO tasks BY NAME {_rows(connection, 'tasks', [tasks])}")
            _describe_run(connection, config)
            for tree in Plan(config).trees:
                _copy_tree(connection, config, tree, is_ready)
            connection.execute("COMMIT; CHECKPOINT results")
            # Left by a killed session on the old file, DuckDB would replay it onto the new one.
            Path(f"{output}.wal").unlink(missing_ok=True)
    except (duckdb.IOException, duckdb.OutOfMemoryException, duckdb.TransactionException) as error:
        raise InfrastructureError(f"Cannot build {output}: {error}") from error


def _describe_run(connection: Connection, config: Config) -> None:
    used = connection.sql("SELECT DISTINCT grading FROM tasks WHERE environment = 'sql' AND excluded IS NULL")
    rules = rules_in_use(grading for (grading,) in used.fetchall())
    settings = msgspec.json.encode(hidden(config.model_dump(mode="json"))).decode()
    run = (FORMAT_VERSION, version("rollmill"), rules, settings)
    trees = [(*_labels(tree).values(), at, tree.round.index) for at, tree in enumerate(Plan(config).trees)]
    stages = [
        (stage.name, at, stage.model, stage.output, stage.environment, stage.k, stage.turn_limit)
        for at, stage in enumerate(config.stages)
    ]
    pair_sets = [(each.name, at, each.stage, each.signal) for at, each in enumerate(config.pairs)]
    _insert(connection, "run", [run])
    _insert(connection, "trees", trees)
    _insert(connection, "stages", stages)
    _insert(connection, "pair_sets", pair_sets)


def _copy_tree(connection: Connection, config: Config, tree: Tree, is_ready: Callable[[Path], bool]) -> None:
    """The config names every file, so those of an earlier config stay out."""
    parts = list(shards(config, tree))
    labels = ", ".join(f"{literal(value)} AS {name}" for name, value in _labels(tree).items())

    def of_stages(table: StageTable, *names: str) -> list[Path]:
        return [part.stage_path(name, table) for name in names for part in parts]

    everything = [stage.name for stage in config.stages]
    files: dict[str, list[Path]] = {
        table: of_stages(table, *everything) for table in ("prompts", "samples", "grades")
    }
    files["nodes"] = [part.tree_path("standings") for part in parts]
    for whole in ("leaves", "credit", "scores"):
        files[whole] = [part.tree_path(whole) for part in parts]
    for paired in ("pairs", "pair_yield") if config.pairs and tree.split == TRAIN_SPLIT else ():
        files[paired] = [part.pair_path(rules.name, paired) for rules in config.pairs for part in parts]

    for table, wanted in files.items():
        if not (paths := list(filter(is_ready, wanted))):
            continue
        _insert(connection, "files", [(tree.name, table, path.relative_to(config.output)) for path in paths])
        columns = f"{labels}, *, {_OUTCOME}" if table == "grades" else f"{labels}, *"
        rows = _rows(connection, table, paths)
        connection.execute(f"INSERT INTO {table} BY NAME SELECT {columns} FROM ({rows})")


def _rows(connection: Connection, table: str, paths: Sequence[Path]) -> str:
    source = scan(paths)
    return f"SELECT {schema.copied(table, connection.sql(f'FROM {source}').columns)} FROM {source}"


def _labels(tree: Tree) -> Mapping[str, object]:
    round_ = tree.round
    return {
        "tree": tree.name,
        "round": round_.name,
        "arm": round_.arm,
        "split": tree.split,
        "greedy": tree.greedy,
    }


def _insert(connection: Connection, table: str, rows: Sequence[Sequence[object]]) -> None:
    if rows:
        values = ", ".join(f"({', '.join(map(literal, row))})" for row in rows)
        connection.execute(f"INSERT INTO {table} VALUES {values}")
