"""Opens a catalog, and reaches the bulky columns that stayed in the parquet files beside it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import duckdb

from rollmill.core.errors import InputError
from rollmill.report.duck import Connection, connect, literal, scan
from rollmill.store.layout import Layout
from rollmill.store.versions import refuse_newer


@dataclass(frozen=True)
class StoredView:
    """The columns of a table that are too bulky to copy into the catalog."""

    table: str
    keys: tuple[str, ...]
    bulky: tuple[str, ...]

    @property
    def columns(self) -> tuple[str, ...]:
        return self.keys + self.bulky


_GROUP = ("tree", "round", "arm", "split", "greedy", "task_id", "stage", "group_id")
VIEWS = {
    "prompt_texts": StoredView("prompts", _GROUP, ("messages", "text")),
    "sample_tokens": StoredView("samples", (*_GROUP, "sample_id"), ("token_ids", "logprobs", "segments")),
    "task_texts": StoredView("tasks", ("task_id",), ("schema", "ready_prompt")),
}


@contextmanager
def open_catalog(output: Path, threads: int = 1, *, path: Path | None = None) -> Iterator[Connection]:
    """`path` names a catalog that lies outside the results folder."""
    path = path or Layout(output).catalog
    if not path.is_file():
        raise InputError(
            f"{path} does not exist. If a run has only just started, try again in a moment. "
            "Otherwise name the results folder with --results, or build it: rollmill run report"
        )
    with connect(threads) as connection:
        try:
            connection.execute(f"ATTACH {literal(path.absolute())} AS results (TYPE duckdb, READ_ONLY)")
            ((found,),) = connection.execute("USE results; SELECT format FROM run").fetchall()
        except duckdb.Error as error:
            raise InputError(f"{path} cannot be read: {error}") from None
        refuse_newer(path, found)
        try:
            yield connection
        except duckdb.Error as error:
            refuse_damage(error, output)
            raise


def refuse_damage(error: duckdb.Error, output: Path) -> None:
    """DuckDB checks a block of the catalog when a query first needs it, and names no file."""
    if "Corrupt database file" in str(error):
        path = Layout(output).catalog
        raise InputError(f"{path} cannot be read ({error}). Delete it and run: rollmill run report") from None


def add_view(connection: Connection, output: Path, name: str) -> None:
    """Made afresh for each session, as a stored view's paths would break when the folder moves."""
    table, columns = VIEWS[name].table, ", ".join(VIEWS[name].columns)
    if table == "tasks":
        selects = [f"SELECT {columns} FROM {_present([Layout(output).tasks])}"]
    else:
        listed = connection.execute(
            f"SELECT tree, list(path) FROM files WHERE table_name = {literal(table)} GROUP BY tree"
        ).fetchall()
        selects = [
            f"SELECT {columns} "
            f"FROM {_present([output / path for path in paths])}, (FROM trees WHERE tree = {literal(tree)})"
            for tree, paths in listed
        ]
        if not selects:
            raise InputError(f"There are no {table} yet. `rollmill status` says how far the run is.")
    connection.execute(f"CREATE OR REPLACE TEMP VIEW {name} AS {' UNION ALL '.join(selects)}")


def stored_prompts(connection: Connection, output: Path, tree: str) -> str | None:
    """One tree's prompt files as a table expression, or None if the catalog was copied without them."""
    listed = connection.execute(
        f"SELECT path FROM files WHERE (tree, table_name) = ({literal(tree)}, 'prompts')"
    )
    paths = [output / path for (path,) in listed.fetchall()]
    return scan(paths) if all(path.is_file() for path in paths) else None


def _present(paths: list[Path]) -> str:
    for path in paths:
        if not path.is_file():
            raise InputError(f"{path} is missing, and only it holds these columns. Copy the whole folder.")
    return scan(paths)
