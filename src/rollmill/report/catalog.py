"""The catalog: one DuckDB file with every table of a run. How it is written, opened and queried."""

import dataclasses
import glob
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import msgspec
import pyarrow as pa

from rollmill.core.config import Config
from rollmill.core.config.environments import BUILT_IN
from rollmill.core.errors import InfrastructureError, InputError
from rollmill.core.plan import Plan, RolloutSet
from rollmill.core.records import Credit, Grade, Leaf, NodeResult, Pair, PairYield, Prompt, Sample, TaskScore
from rollmill.core.task import TRAIN_SPLIT, Task
from rollmill.environments.reading import stored_task_type, write_task_table
from rollmill.rollout.shard import shards
from rollmill.store.atomic import replacing
from rollmill.store.layout import Layout, StageTable
from rollmill.store.legacy import upgraded_task
from rollmill.store.secrets import hidden
from rollmill.store.tables import FORMAT_VERSION, open_table, refuse_newer, schema_of

Connection = duckdb.DuckDBPyConnection

# DuckDB spills to disk past these. They leave room under 800 MB for what it does not count.
WRITING_BYTES, READING_BYTES = 300_000_000, 400_000_000
# Not all of a join can spill, so past two million nodes a reader gets more, rather than fail.
NODE_BYTES = 200
# A writer holds a whole row group in memory, and rows of text are wide. DuckDB allows no fewer.
ROW_GROUP_ROWS = 2048
# Where even so few would be larger than this, a checkpoint ends the group early.
ROW_GROUP_BYTES = 32_000_000

# A stored table's columns come from its record.
_RECORDS: dict[str, type] = {
    "tasks": stored_task_type(),
    "prompts": Prompt,
    "samples": Sample,
    "grades": Grade,
    "nodes": NodeResult,
    "scores": TaskScore,
    "leaves": Leaf,
    "credit": Credit,
    "pairs": Pair,
    "pair_yield": PairYield,
}
_LABELS = {"tree": "VARCHAR", "round": "VARCHAR", "arm": "VARCHAR", "split": "VARCHAR", "greedy": "BOOLEAN"}
_OUTCOME = "CASE WHEN correct THEN 'correct' WHEN status = 'ok' THEN 'wrong' ELSE status END AS outcome"
# As `records.pair_id` makes it.
_PAIR_ID = "'pair-' || md5(array_to_string([pair_set, chosen_id, rejected_id] || candidates, ' '))[:16]"
_CONFIG_TABLES = {
    "run": "format BIGINT, rollmill VARCHAR, rule VARCHAR, config JSON",
    "trees": "tree VARCHAR, round VARCHAR, arm VARCHAR, split VARCHAR, greedy BOOLEAN, position BIGINT, "
    "round_index BIGINT",
    "stages": "stage VARCHAR, position BIGINT, model VARCHAR, output VARCHAR, environment VARCHAR, "
    "k BIGINT, max_turns BIGINT",
    "pair_sets": "pair_set VARCHAR, position BIGINT, stage VARCHAR, signal VARCHAR",
    "files": "tree VARCHAR, table_name VARCHAR, path VARCHAR",
}
_PARTS = ("inputs_json", "target_json", "metadata_json")
_EMPTY: dict[object, object] = {list: [], dict: {}}  # by a field's default factory
_VIEWS = ("reward_scale", "changes", "disputed", "cases")
_SCALARS = {"string": "VARCHAR", "int64": "BIGINT", "double": "DOUBLE", "bool": "BOOLEAN", "binary": "BLOB"}


class BulkyView(NamedTuple):
    """The columns of a table that are too bulky to copy, and stay in the parquet files."""

    table: str
    keys: tuple[str, ...]
    bulky: tuple[str, ...]


_GROUP = (*_LABELS, "task_id", "stage", "group_id")
BULKY_VIEWS = {
    "prompt_texts": BulkyView("prompts", _GROUP, ("messages", "text")),
    "sample_tokens": BulkyView("samples", (*_GROUP, "sample_id"), ("token_ids", "logprobs", "segments")),
    "task_texts": BulkyView("tasks", ("task_id",), ("schema", "ready_prompt")),
}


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
        with replacing(output) as scratch, _connect(threads) as connection:
            connection.execute(f"SET memory_limit = '{WRITING_BYTES}B'")
            # The system's temporary folder may itself be memory. DuckDB makes and removes this one.
            connection.execute(f"SET temp_directory = {literal(f'{output.absolute()}.tmp')}")
            options = f"TYPE duckdb, ROW_GROUP_SIZE {ROW_GROUP_ROWS}, STORAGE_VERSION 'v1.2.0'"
            connection.execute(f"ATTACH {literal(scratch.absolute())} AS results ({options}); USE results")
            # Trying every codec on each column costs more than the rest of the copy.
            connection.execute("SET force_compression = 'zstd'; SET preserve_insertion_order = false")
            connection.execute("SET max_vacuum_tasks = 0")  # it would join short row groups again
            connection.execute(";".join(["BEGIN", *_definitions()]))
            source = _task_rows(connection, scan([tasks]))
            connection.execute(f"INSERT INTO tasks {_completed(connection, 'tasks', source)}")
            _describe_run(connection, config)
            for tree in Plan(config).trees:
                _copy_tree(connection, config, tree, is_ready)
            connection.execute("COMMIT; CHECKPOINT results")
            # Left by a killed session on the old file, DuckDB would replay it onto the new one.
            Path(f"{output}.wal").unlink(missing_ok=True)
    except (duckdb.IOException, duckdb.OutOfMemoryException, duckdb.TransactionException) as error:
        raise InfrastructureError(f"Cannot build {output}: {error}") from error


def _definitions() -> Iterator[str]:
    for table in _RECORDS:
        yield f"CREATE TABLE {table} ({_declared(_columns(table))})"
    for table, columns in _CONFIG_TABLES.items():
        yield f"CREATE TABLE {table} ({columns})"
    for view in _VIEWS:
        yield f"CREATE VIEW {view} AS {statement(view)}"


def _describe_run(connection: Connection, config: Config) -> None:
    used = connection.sql("SELECT DISTINCT shown.rule FROM tasks WHERE excluded IS NULL").fetchall()
    rules = ", ".join(sorted(rule for (rule,) in used if rule))
    settings = msgspec.json.encode(hidden(config.model_dump(mode="json"))).decode()
    trees = [(*_labels(tree), at, tree.round.index) for at, tree in enumerate(Plan(config).trees)]
    stages = [
        (stage.name, at, stage.model, stage.output, stage.environment, stage.k, stage.turn_limit)
        for at, stage in enumerate(config.stages)
    ]
    pair_sets = [(each.name, at, each.stage, each.signal) for at, each in enumerate(config.pairs)]
    _insert(connection, "run", [(FORMAT_VERSION, version("rollmill"), rules, settings)])
    _insert(connection, "trees", trees)
    _insert(connection, "stages", stages)
    _insert(connection, "pair_sets", pair_sets)


def _copy_tree(
    connection: Connection, config: Config, tree: RolloutSet, is_ready: Callable[[Path], bool]
) -> None:
    """The config names every file, so those of an earlier config stay out."""
    parts = list(shards(config, tree))
    of_stages: tuple[StageTable, ...] = ("prompts", "samples", "grades")
    stored: dict[str, list[Path]] = {
        table: [part.stage_path(stage.name, table) for stage in config.stages for part in parts]
        for table in of_stages
    }
    stored["nodes"] = [part.tree_path("standings") for part in parts]
    for whole in ("leaves", "credit", "scores"):
        stored[whole] = [part.tree_path(whole) for part in parts]
    for paired in ("pairs", "pair_yield") if config.pairs and tree.split == TRAIN_SPLIT else ():
        stored[paired] = [part.pair_path(rules.name, paired) for rules in config.pairs for part in parts]

    labels = ", ".join(
        f"{literal(value)} AS {name}" for name, value in zip(_LABELS, _labels(tree), strict=True)
    )
    for table, wanted in stored.items():
        if paths := list(filter(is_ready, wanted)):
            _insert(connection, "files", [(tree.name, table, p.relative_to(config.output)) for p in paths])
            _copy_files(connection, table, paths, f"{labels}, {_OUTCOME}" if table == "grades" else labels)


def _copy_files(connection: Connection, table: str, paths: Sequence[Path], added: str) -> None:
    """A file of long texts is copied in slices, so that neither this nor a reader holds many at once."""

    def copy(rows: str) -> None:
        source = f"(SELECT {added}, * FROM {rows})"
        connection.execute(f"INSERT INTO {table} {_completed(connection, table, source)}")

    narrow, columns = [], _columns(table)
    for path in paths:
        groups = list(_row_groups(path, columns))
        if all(size * ROW_GROUP_ROWS <= ROW_GROUP_BYTES * rows for rows, size in groups):
            narrow.append(path)
            continue
        start = end = held = 0
        for number, (rows, size) in enumerate(groups, 1):
            end, held = end + rows, held + size
            if held >= ROW_GROUP_BYTES or number == len(groups):
                copy(f"{_parquet([path])} WHERE file_row_number >= {start} AND file_row_number < {end}")
                connection.execute("COMMIT; CHECKPOINT results; BEGIN")
                start, held = end, 0
    if narrow:
        copy(_parquet(narrow))


def _row_groups(path: Path, columns: Collection[str]) -> Iterator[tuple[int, int]]:
    """The rows of each, and the bytes that these columns take in it."""
    with open_table(path) as file:
        leaves = [at for at, leaf in enumerate(file.schema) if leaf.path.partition(".")[0] in columns]
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            yield group.num_rows, sum(group.column(at).total_uncompressed_size for at in leaves)


def _labels(tree: RolloutSet) -> tuple[object, ...]:
    return tree.name, tree.round.name, tree.round.arm, tree.split, tree.greedy


def _insert(connection: Connection, table: str, rows: Sequence[Sequence[object]]) -> None:
    if rows:
        values = ", ".join(f"({', '.join(map(literal, row))})" for row in rows)
        connection.execute(f"INSERT INTO {table} VALUES {values}")


@contextmanager
def open_catalog(output: Path, threads: int = 1, *, path: Path | None = None) -> Iterator[Connection]:
    """It has today's columns, whichever release wrote it. `path` names one outside the results folder."""
    path = path or Layout(output).catalog
    if not path.is_file():
        raise InputError(
            f"{path} does not exist. If a run has only just started, try again in a moment. "
            "Otherwise name the results folder with --results, or build it: rollmill run report"
        )
    with _connect(threads) as connection:
        try:
            connection.execute(f"ATTACH {literal(path.absolute())} AS results (TYPE duckdb, READ_ONLY)")
            ((found,),) = connection.execute("USE results; SELECT format FROM run").fetchall()
            refuse_newer(path, found)
            ((nodes,),) = connection.execute("SELECT count(*) FROM nodes").fetchall()
            connection.execute(f"SET memory_limit = '{max(READING_BYTES, NODE_BYTES * nodes)}B'")
            _bring_up_to_date(connection)
        except duckdb.Error as error:
            raise InputError(f"{path} cannot be read: {error}") from None
        try:
            yield connection
        except duckdb.Error as error:
            refuse_damage(error, output)
            raise


def _bring_up_to_date(connection: Connection) -> None:
    """A temporary view hides the older table or view of the same name."""
    older = [table for table in _RECORDS if _columns(table).keys() - connection.table(table).columns]
    for table in older:
        source = _task_rows(connection, "results.main.tasks") if table == "tasks" else f"results.main.{table}"
        connection.execute(f"CREATE TEMP VIEW {table} AS {_completed(connection, table, source)}")
    stored = connection.sql("SELECT view_name FROM duckdb_views WHERE database_name = 'results'").fetchall()
    for view in _VIEWS if older or len(stored) < len(_VIEWS) else ():
        connection.execute(f"CREATE TEMP VIEW {view} AS {statement(view)}")


def _task_rows(connection: Connection, source: str) -> str:
    """The tasks of any release. A built-in one has a column for each field, in place of its JSON objects."""
    if not {"shown", "gold_result"} <= set(connection.sql(f"FROM {source}").columns):
        # The session's own folder, which lasts as long as the views on it.
        ((folder,),) = connection.sql("SELECT getvariable('scratch')").fetchall()
        names = distinct_names(cursor := connection.execute(f"FROM {source}"))
        former = (dict(zip(names, row, strict=True)) for row in iter(cursor.fetchone, None))
        rows = (msgspec.convert(upgraded_task(row), Task) for row in former)
        write_task_table(path := Path(tempfile.mkdtemp(dir=folder), "tasks.parquet"), rows)
        source = scan([path])
    parts = (f"if(environment IN {literal(list(BUILT_IN))}, NULL, {part}) AS {part}" for part in _PARTS)
    return f"(SELECT * REPLACE ({', '.join(parts)}) FROM {source})"


def _completed(connection: Connection, table: str, source: str) -> str:
    """A query for the table's columns. What an earlier release did not store gets the record's default."""
    present = connection.sql(f"FROM {source}").columns
    defaults: dict[str, object] = {
        field.name: _EMPTY.get(field.default_factory, field.default)
        for field in dataclasses.fields(_RECORDS[table])
        if field.name not in _PARTS
    }
    selected = []
    for name, kind in _columns(table).items():
        default = None if defaults.get(name) is dataclasses.MISSING else defaults.get(name)
        stored = f'"{name}"' if name in present else "NULL"
        value = stored if default is None else f"coalesce({stored}, {literal(default)})"
        selected.append(f'{value}::{kind} AS "{name}"')
    query = f"SELECT {', '.join(selected)} FROM {source}"
    return f"SELECT * REPLACE ({_PAIR_ID} AS pair_id) FROM ({query})" if table == "pairs" else query


def _columns(table: str) -> dict[str, str]:
    """With their types."""
    bulky = [name for view in BULKY_VIEWS.values() if view.table == table for name in view.bulky]
    own = {field.name: _sql_type(field.type) for field in schema_of(_RECORDS[table])}
    if table != "tasks":
        own = _LABELS | own | ({"outcome": "VARCHAR"} if table == "grades" else {})
    return {name: kind for name, kind in own.items() if name not in bulky}


def _sql_type(kind: pa.DataType) -> str:
    if pa.types.is_map(kind):
        return f"MAP({_sql_type(kind.key_type)}, {_sql_type(kind.item_type)})"
    if pa.types.is_list(kind):
        return f"{_sql_type(kind.value_type)}[]"
    if pa.types.is_struct(kind):
        return f"STRUCT({_declared({field.name: _sql_type(field.type) for field in kind})})"
    return _SCALARS[str(kind)]


def _declared(columns: Mapping[str, str]) -> str:
    return ", ".join(f'"{name}" {kind}' for name, kind in columns.items())


def refuse_damage(error: duckdb.Error, output: Path) -> None:
    """DuckDB checks a block of the catalog when a query first needs it, and names no file."""
    if "Corrupt database file" in str(error):
        path = Layout(output).catalog
        raise InputError(f"{path} cannot be read ({error}). Delete it and run: rollmill run report") from None


def add_bulky_view(connection: Connection, output: Path, name: str) -> None:
    """Made afresh for each session, as a stored view's paths would break when the folder moves."""

    def whole(paths: list[Path]) -> str:
        if lost := next((path for path in paths if not path.is_file()), None):
            raise InputError(f"{lost} is missing, and only it holds these columns. Copy the whole folder.")
        return scan(paths)

    table, keys, bulky = BULKY_VIEWS[name]
    if table == "tasks":
        sources = [_task_rows(connection, whole([Layout(output).tasks]))]
    else:
        sources = [
            f"{whole(paths)}, (FROM trees WHERE tree = {literal(tree)})"
            for tree, paths in stored_files(connection, output, table).items()
        ]
    if not sources:
        raise InputError(f"There are no {table} yet. `rollmill status` says how far the run is.")
    selects = (f"SELECT {', '.join(keys + bulky)} FROM {source}" for source in sources)
    connection.execute(f"CREATE OR REPLACE TEMP VIEW {name} AS {' UNION ALL '.join(selects)}")


def stored_files(connection: Connection, output: Path, table: str) -> dict[str, list[Path]]:
    """By tree, the files that the table was copied from."""
    query = f"SELECT tree, list(path) FROM files WHERE table_name = {literal(table)} GROUP BY tree"
    return {tree: [output / path for path in paths] for tree, paths in connection.execute(query).fetchall()}


@contextmanager
def _connect(threads: int) -> Iterator[Connection]:
    """An empty session that spills to a folder of its own and downloads nothing."""
    with tempfile.TemporaryDirectory(prefix="rollmill-") as spill:
        settings: dict[str, Any] = {
            "threads": threads,
            "temp_directory": spill,
            "autoinstall_known_extensions": False,
        }
        with duckdb.connect(config=settings) as connection:
            connection.execute("SET enable_progress_bar = false; SET python_enable_replacements = false")
            connection.execute(f"SET VARIABLE scratch = {literal(spill)}")
            yield connection


def literal(value: object) -> str:
    if value is None:
        return "NULL"
    if isinstance(value, int | float):
        return str(value)
    if value == {}:
        return "MAP {}"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    text = str(value).encode(errors="replace").decode()  # an argument may hold bytes that are not UTF-8
    return " || chr(0) || ".join("'" + part.replace("'", "''") + "'" for part in text.split("\0"))


def scan(paths: Sequence[Path]) -> str:
    for path in paths:
        open_table(path).close()  # DuckDB would read a damaged or newer file without a word
    return _parquet(paths)


def _parquet(paths: Iterable[Path]) -> str:
    """Exactly these files, whatever their folders are called."""
    patterns = [glob.escape(str(path.absolute())) for path in paths]
    return f"read_parquet({literal(patterns)}, hive_partitioning = false, union_by_name = true)"


def statement(name: str) -> str:
    return files("rollmill.report").joinpath("sql", f"{name}.sql").read_text(encoding="utf-8")


def distinct_names(cursor: Connection) -> list[str]:
    """The result's column names. A join may repeat one, which then gets its position as a suffix."""
    names: list[str] = []
    for name, *_ in cursor.description:
        while name in names:
            name += f"_{len(names)}"
        names.append(name)
    return names


def records(connection: Connection, query: str) -> list[dict[str, Any]]:
    cursor = connection.execute(query)
    names = distinct_names(cursor)
    return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]
