"""`rollmill sql`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from rollmill.cli.options import ResultsFolder


def sql(
    query: Annotated[
        str | None, typer.Argument(help="DuckDB's SQL, or - to read it from stdin. None lists the tables.")
    ] = None,
    results: ResultsFolder = Path("results"),
    form: Annotated[
        Literal["table", "csv", "jsonl"], typer.Option("--format", help="How rows are printed.")
    ] = "table",
) -> None:
    """Query a run's tables."""
    from rollmill.report.results import Results, print_csv, print_jsonl, print_table, print_tables, ready_for

    folder = Results(results).folder
    if query is None:
        print_tables(folder)
        return
    printers = {"table": print_table, "csv": print_csv, "jsonl": print_jsonl}
    text = sys.stdin.read() if query == "-" else query
    with ready_for(text, folder) as connection:
        printers[form](connection.execute(text))
