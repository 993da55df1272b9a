"""`rollmill sql`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Format(StrEnum):
    table = "table"
    csv = "csv"
    jsonl = "jsonl"


def sql(
    query: Annotated[
        str | None, typer.Argument(help="DuckDB's SQL, or - to read it from stdin. None lists the tables.")
    ] = None,
    results: Annotated[Path, typer.Option("--results", "-r", help="The results folder.")] = Path("results"),
    form: Annotated[Format, typer.Option("--format", help="How rows are printed.")] = Format.table,
) -> None:
    """Query a run's tables."""
    from rollmill.report import rows
    from rollmill.report.results import Results, ready_for

    folder = Results(results).folder
    if query is None:
        rows.print_tables(folder)
        return
    printers = {Format.table: rows.print_table, Format.csv: rows.print_csv, Format.jsonl: rows.print_jsonl}
    text = sys.stdin.read() if query == "-" else query
    with ready_for(text, folder) as connection:
        printers[form](connection.execute(text))
