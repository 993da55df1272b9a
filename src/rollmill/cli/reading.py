"""The commands that read a results folder: show, sql and compare."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from rollmill.cli.options import ResultsFolder


def show(
    name: Annotated[
        str | None,
        typer.Argument(
            help="A task's id or its start, the id of a group, a sample or a pair, or a pair set's name. "
            "None lists tasks."
        ),
    ] = None,
    path: Annotated[
        str | None, typer.Argument(help="A place in the task's tree, such as 2 or 2.0.1.")
    ] = None,
    group: Annotated[bool, typer.Option("--group", help="Show the sample's whole group.")] = False,
    tree: Annotated[
        str | None, typer.Option(help="Such as round0 or round1/dev.greedy.", show_default="the latest")
    ] = None,
    results: ResultsFolder = Path("results"),
) -> None:
    """Show a task's tree, a group with its advantages, a pair, or one rollout turn by turn."""
    from rich.console import Console

    from rollmill.report import Results

    Console(highlight=False).print(Results(results).show(name, path, tree=tree, group=group))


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


def compare(
    a: Annotated[Path, typer.Argument(help="The results folder to compare against.")],
    b: Annotated[Path, typer.Argument(help="The other results folder. Differences are B minus A.")],
    form: Annotated[
        Literal["text", "json"], typer.Option("--format", help="`json` prints only the comparisons.")
    ] = "text",
) -> None:
    """Compare two runs on the held-out tasks that they share."""
    import msgspec

    from rollmill.report import Results
    from rollmill.report.compare import TwoRuns, print_two_runs, read_finished_run
    from rollmill.report.terminal import printable

    runs = TwoRuns(read_finished_run(Results(a).folder), read_finished_run(Results(b).folder))
    if form == "json":
        print(msgspec.json.format(msgspec.json.encode(runs.comparisons)).decode())
    else:
        print_two_runs(runs)
    for warning in runs.warnings():
        print(f"Warning: {printable(warning)}", file=sys.stderr)
