"""`rollmill compare`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer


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
        print(msgspec.json.format(msgspec.json.encode(list(map(runs.comparison, runs.trees)))).decode())
    else:
        print_two_runs(runs)
    for warning in runs.warnings():
        print(f"Warning: {printable(warning)}", file=sys.stderr)
