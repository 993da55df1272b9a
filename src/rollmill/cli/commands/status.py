"""`rollmill status`."""

from pathlib import Path
from typing import Annotated

import typer

from rollmill.cli.options import ConfigFile, config_path


def status(
    configfile: ConfigFile = None,
    results: Annotated[
        Path | None, typer.Option("--results", "-r", help="The results folder, in place of a config.")
    ] = None,
) -> None:
    """Say how far the latest run is. It works from any shell or node that sees the results folder."""
    from rollmill.core.config import load_config
    from rollmill.report.status import Status
    from rollmill.store.layout import Layout
    from rollmill.store.runs import read_run, read_states

    path = None if results else config_path(configfile)
    layout = Layout(results or (load_config(path).output if path else Path("results")))
    if not (run := read_run(layout)):
        old = f"{layout.root} has a report, but no record of a run."
        typer.echo(old if layout.report.exists() else f"No run has started in {layout.root}.")
        return
    found = Status(run, read_states(layout, run))
    lines = [*found.stages(), *found.other_jobs()]
    width = max((len(line.label) for line in lines), default=0)
    typer.echo("\n".join([found.headline, *(line.text(width) for line in lines), *found.causes()]))
