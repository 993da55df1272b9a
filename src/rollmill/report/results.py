"""Reads a run's results, finished or not, for `rollmill show`, `rollmill sql`, scripts and notebooks."""

import csv
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

import duckdb
import msgspec
from rich.console import Console
from rich.text import Text

from rollmill.core.errors import InputError, suggest
from rollmill.core.plan import Plan, Round
from rollmill.core.progress import say
from rollmill.core.task import Task
from rollmill.report.catalog import (
    BULKY_VIEWS,
    Connection,
    add_bulky_view,
    distinct_names,
    literal,
    open_catalog,
    refuse_damage,
    write_catalog,
)
from rollmill.report.shown import ShownTask, read_prompts, read_rollouts
from rollmill.report.terminal import plain_table, printable
from rollmill.report.views import (
    View,
    exchanges_view,
    group_view,
    pair_list,
    pair_view,
    sample_view,
    task_list,
    task_view,
)
from rollmill.store.layout import Layout
from rollmill.store.runs import Run, awaited_files, read_run
from rollmill.store.secrets import revealed
from rollmill.store.tables import read_rows

if TYPE_CHECKING:
    import polars as pl

LISTED_TASKS = 20
# A user's query may sort or group long texts, which the report's own never do.
QUERY_THREADS, QUERY_MEMORY = 4, "1GB"
TABLE_ROWS = 200
CELL_CHARACTERS = 2000
# Wide enough that a table sent to a file or a pager is never squeezed.
PIPED_COLUMNS = 10_000
_json = msgspec.json.Encoder(decimal_format="number", enc_hook=str)


class Results:
    """Reads a results folder. It holds no file open between calls, so the workflow may run meanwhile."""

    def __init__(self, folder: str | Path = "results") -> None:
        path = Path(folder).expanduser()
        self.folder = path.parent if path.name == "results.duckdb" else path

    def sql(self, query: str) -> "pl.DataFrame":
        """The rows of a DuckDB query over the run's tables."""
        import polars as pl

        with ready_for(query, self.folder) as connection:
            relation = connection.sql(query)
            return pl.DataFrame(None if relation is None else relation.pl())

    def show(
        self,
        name: str | None = None,
        path: str | None = None,
        *,
        tree: str | None = None,
        group: bool = False,
    ) -> View:
        """A task's tree, the sample at `path` in it or, with `group`, that sample's group.

        `name` is a task's id or the start of one, or the id of a group, a sample or a pair. Without it,
        tasks are listed, and a pair set's name lists its pairs.
        `tree`, such as "round0/dev", defaults to the last that holds the name, a sampled one if there is any.
        """
        with open_tables(self.folder) as connection:
            trees = _trees(connection, tree)
            if (run := unfinished_run(self.folder)) and (
                view := _early(connection, run, self.folder, name, trees)
            ):
                return view
            if name is None:
                return _listing(connection, trees)
            if view := _pair_listing(connection, name, trees):
                return view
            found, task_id, kind = _find(connection, name, trees)
            (task,) = read_rollouts(connection, found, [task_id])
            ((scale, extra_draws),) = connection.execute(
                "SELECT config.exports.scale_advantages::BOOL, config.exports.extra_draws::BOOL FROM run"
            ).fetchall()
            if kind == "pair":
                pair = next(each for each in task.pairs if each.pair_id == name)
                prompts = read_prompts(connection, self.folder, found, [task_id])
                return pair_view(task, pair, prompts.get(task.samples[pair.chosen_id].group_id, []))
            if kind == "group":
                return group_view(task, name, scale=scale, extra_draws=extra_draws)
            if kind == "task" and path is None and not group:
                return task_view(task, scale=scale, extra_draws=extra_draws)
            sample = task.samples[name if kind == "sample" else _sample_at(task, str(path or 0))]
            if group:
                return group_view(task, sample.group_id, scale=scale, extra_draws=extra_draws)
            prompts = read_prompts(connection, self.folder, found, [task_id])
            return sample_view(task, sample, prompts.get(sample.group_id, []))


@contextmanager
def ready_for(query: str, folder: Path) -> Iterator[Connection]:
    """A connection with the views that the query names. In the block, DuckDB's errors become messages."""
    if any("\ud800" <= character <= "\udfff" for character in query):
        raise InputError("The query is not valid UTF-8.")
    with open_tables(folder, QUERY_THREADS) as connection:
        connection.execute(f"SET memory_limit = '{QUERY_MEMORY}'")
        try:
            if not duckdb.extract_statements(query):
                raise InputError("The query is empty.")
            for view in BULKY_VIEWS:
                if re.search(rf"\b{view}\b", query, re.IGNORECASE):
                    add_bulky_view(connection, folder, view)
            yield connection
        except duckdb.Error as error:
            refuse_damage(error, folder)
            raise InputError(f"{error}{_whereabouts(str(error))}") from None


def _whereabouts(complaint: str) -> str:
    missing = re.search(r'column (?:named )?"(\w+)"', complaint)
    homes = [view for view, held in BULKY_VIEWS.items() if missing and missing[1] in held.bulky]
    return f"\nThat column is in the table {homes[0]}." if homes else ""


def _trees(connection: Connection, wanted: str | None) -> list[str]:
    """In order of preference."""
    rows = connection.execute("SELECT tree FROM trees ORDER BY greedy, position DESC").fetchall()
    names = [name for (name,) in rows]
    if wanted is None:
        return names
    if not (matching := [name for name in names if wanted in _ways_to_name(name)]):
        raise InputError(f"There is no tree named '{wanted}'. {suggest(wanted, names)}")
    return matching


def _ways_to_name(tree: str) -> list[str]:
    """By itself or by its round, and with or without its seed."""
    own, _, split = tree.partition("/")
    return [name for round_ in (own, Round.named(own).pooled.name) for name in (round_, f"{round_}/{split}")]


def _early(connection: Connection, run: Run, folder: Path, name: str | None, trees: list[str]) -> View | None:
    """The list of tasks, or a task's exchanges, unless a finished tree has them."""
    from rollmill.rollout.dry_run import dry_run, files_at_hand

    named = f"starts_with(task_id, {literal(name or '')})"
    if connection.execute(f"FROM scores WHERE {named} AND tree IN {literal(trees)} LIMIT 1").fetchall():
        return None
    rows = connection.execute(
        "SELECT task_id, question, arg_min(tree, trees.position), count(*) OVER () "
        f"FROM tasks JOIN trees USING (split) "
        f"WHERE {named} AND excluded IS NULL AND tree IN {literal(trees)} "
        f"GROUP BY task_id, question ORDER BY task_id != {literal(name or '')}, "
        f"min(trees.position), min(tasks.position) LIMIT {LISTED_TASKS}"
    ).fetchall()
    if name is None and rows:
        return task_list(
            [(task_id, None, question) for task_id, question, *_ in rows], "this run", rows[0][3]
        )
    if not rows or (len(rows) > 1 and rows[0][0] != name):
        return None
    task_id = rows[0][0]
    (task,) = (each for each in read_rows(Layout(folder).tasks, Task) if each.task_id == task_id)
    directory = Path(run.directory) if Path(run.directory).is_dir() else Path.cwd()
    config = replace(run, settings=revealed(run.settings, directory)).config(folder.absolute())
    with chdir(directory):  # where the config's relative paths start
        grown = dry_run(config, Plan(config).tree(rows[0][2]), [task], files_at_hand(config))
    return exchanges_view(grown, most_prompts=None)


def _listing(connection: Connection, trees: list[str]) -> View:
    for tree in trees:
        rows = connection.execute(
            "SELECT task_id, accuracy, question, count(*) OVER () FROM scores JOIN tasks USING (task_id) "
            f"WHERE is_final AND tree = {literal(tree)} ORDER BY source, position LIMIT {LISTED_TASKS}"
        ).fetchall()
        if rows:
            return task_list([row[:3] for row in rows], tree, rows[0][3])
    raise InputError(f"No task ran in {', '.join(trees)}.")


def _pair_listing(connection: Connection, name: str, trees: list[str]) -> View | None:
    """None unless the name is a pair set's, and no task's."""
    wanted = literal(name)
    named = f"FROM pair_sets WHERE pair_set = {wanted} AND {wanted} NOT IN (SELECT task_id FROM tasks)"
    if not connection.execute(named).fetchall():
        return None
    for tree in trees:
        rows = connection.execute(
            "SELECT pair_id, margin, question, count(*) OVER () FROM pairs JOIN tasks USING (task_id) "
            f"WHERE pair_set = {wanted} AND tree = {literal(tree)} "
            f"ORDER BY source, position, pair_id LIMIT {LISTED_TASKS}"
        ).fetchall()
        if rows:
            return pair_list([row[:3] for row in rows], name, tree, rows[0][3])
    raise InputError(f"The set '{name}' has no pairs in {', '.join(trees)}.")


def _find(connection: Connection, name: str, trees: list[str]) -> tuple[str, str, str]:
    """The tree, the task and what kind of thing the name names."""
    wanted = literal(name)
    tasks = connection.execute(
        f"SELECT task_id, excluded FROM tasks WHERE starts_with(task_id, {wanted}) ORDER BY task_id LIMIT 4"
    ).fetchall()
    if len(tasks) > 1 and tasks[0][0] != name:
        raise InputError(f"Several task ids start with '{name}', such as {tasks[0][0]} and {tasks[1][0]}.")
    if tasks and tasks[0][1]:
        raise InputError(f"Task {tasks[0][0]} was excluded, so it has no rollouts. {tasks[0][1]}")
    if tasks:
        query = f"SELECT DISTINCT tree, task_id, 'task' FROM scores WHERE task_id = {literal(tasks[0][0])}"
    else:
        query = (
            f"SELECT DISTINCT tree, task_id, if(group_id = {wanted}, 'group', 'sample') "
            f"FROM credit WHERE {wanted} IN (group_id, sample_id) "
            f"UNION SELECT tree, task_id, 'pair' FROM pairs WHERE pair_id = {wanted}"
        )
    found = {row[0]: row for row in connection.execute(query).fetchall()}
    for tree in trees:
        if tree in found:
            return found[tree]
    if found:
        raise InputError(f"'{name}' is only in these trees: {', '.join(sorted(found))}.")
    if tasks:
        raise InputError(f"No stage takes the family of task {tasks[0][0]}, so it has no rollouts.")
    raise InputError(
        f"No task, group or sample is named '{name}', and no pair. `rollmill show` alone lists tasks."
    )


def _sample_at(task: ShownTask, path: str) -> str:
    sampled = {node.path: node.sample_id for node in task.nodes if node.sample_id}
    if path not in sampled:
        some = ", ".join(list(sampled)[:8])
        raise InputError(f"Task {task.task_id} has no sample at '{path}'. Its paths start: {some}.")
    return sampled[path]


def unfinished_run(output: Path) -> Run | None:
    """The latest run, if the catalog is missing or the run has tables that are to replace it."""
    layout = Layout(output)
    if not (run := read_run(layout)) or not layout.catalog.is_file():
        return run
    awaited = awaited_files(layout, run)
    return run if layout.catalog in awaited and layout.tasks not in awaited else None


@contextmanager
def open_tables(output: Path, threads: int = 1) -> Iterator[Connection]:
    """The catalog or, until it is built, a temporary one of the tables that are finished."""
    layout = Layout(output)
    if not (run := unfinished_run(output)):
        if (latest := read_run(layout)) and layout.tasks in awaited_files(layout, latest):
            say("The latest run has not prepared its tasks, so this reads the results of the one before.")
        with open_catalog(output, threads) as connection:
            yield connection
        return
    awaited = awaited_files(layout, run)

    def is_ready(path: Path) -> bool:
        return path not in awaited and path.is_file()

    if not is_ready(layout.tasks):
        raise InputError(
            f"The tasks of {output} are not prepared yet. `rollmill status` says how far the run is."
        )
    say("The run is not complete, so this reads the tables that exist so far.")
    with tempfile.TemporaryDirectory(prefix="rollmill-") as folder:
        path = Path(folder, layout.catalog.name)
        write_catalog(run.config(output), threads, output=path, is_ready=is_ready)
        with open_catalog(output, threads, path=path) as connection:
            yield connection


def print_tables(folder: Path) -> None:
    table = plain_table("Table", "rows", "columns", labels=3)
    table.columns[1].justify = "right"
    with open_tables(folder) as connection:
        for name, rows in connection.execute(
            "SELECT DISTINCT table_name, estimated_size "
            "FROM information_schema.tables LEFT JOIN duckdb_tables() USING (table_name) ORDER BY 1"
        ).fetchall():
            table.add_row(
                name, "" if rows is None else f"{rows:,}", ", ".join(connection.table(name).columns)
            )
    for name, view in BULKY_VIEWS.items():
        table.add_row(name, "", ", ".join(view.keys + view.bulky))
    Console(highlight=False).print(table)


def print_table(cursor: Connection) -> None:
    rows = cursor.fetchmany(TABLE_ROWS + 1)
    names = _names(cursor)
    table = plain_table(*map(printable, names), labels=len(names))
    for position, column in enumerate(table.columns):
        if any(type(row[position]) in (int, float, Decimal) for row in rows):
            column.justify = "right"
    for row in rows[:TABLE_ROWS]:
        table.add_row(*map(_cell, row))
    Console(width=None if sys.stdout.isatty() else PIPED_COLUMNS).print(table)
    if len(rows) > TABLE_ROWS:
        print(f"Only the first {TABLE_ROWS} rows are shown. --format csv prints all.", file=sys.stderr)


def print_csv(cursor: Connection) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(_names(cursor))
    writer.writerows([_flat(value) for value in row] for row in _rows(cursor))


def print_jsonl(cursor: Connection) -> None:
    names = distinct_names(cursor)
    for row in _rows(cursor):
        print(_json.encode(dict(zip(names, row, strict=True))).decode())


def _names(cursor: Connection) -> list[str]:
    return [column[0] for column in cursor.description]


def _rows(cursor: Connection) -> Iterator[tuple[Any, ...]]:
    while batch := cursor.fetchmany(1024):
        yield from batch


def _flat(value: object) -> object:
    return _json.encode(value).decode() if isinstance(value, list | dict | tuple | bool) else value


def _cell(value: object) -> Text:
    if value is None:
        return Text("NULL", "dim")
    text = f"{round(value, 6):.15g}" if isinstance(value, float) and abs(value) > 1e-4 else str(_flat(value))
    return Text(printable(text[:CELL_CHARACTERS]) + ("…" if len(text) > CELL_CHARACTERS else ""))
