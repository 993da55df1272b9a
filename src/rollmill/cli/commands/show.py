"""`rollmill show`."""

from pathlib import Path
from typing import Annotated

import typer

from rollmill.cli.options import ResultsFolder


def show(
    name: Annotated[
        str | None,
        typer.Argument(help="A task's id or its start, a group's id or a sample's. None lists tasks."),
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
    """Show a task's tree, a group with its advantages, or one rollout turn by turn."""
    from rich.console import Console

    from rollmill.report import Results

    Console(highlight=False).print(Results(results).show(name, path, tree=tree, group=group))
