"""The tables of a run that has not built its catalog yet."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rollmill.core.errors import InputError
from rollmill.core.progress import say
from rollmill.report.catalog import write_catalog
from rollmill.report.duck import Connection
from rollmill.report.reader import open_catalog
from rollmill.store.layout import Layout
from rollmill.store.runs import Run, awaited_files, read_run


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
