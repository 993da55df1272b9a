"""`rollmill doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from rollmill.cli.options import ConfigFile, config_path
from rollmill.core.errors import RollmillError

SHIPPED_PROFILE = Path("profiles/slurm")


def doctor(
    configfile: ConfigFile = None,
    cluster: Annotated[bool, typer.Option("--cluster", help="Jobs will run on SLURM, not here.")] = False,
    profile: Annotated[
        Path | None, typer.Option(help="Implies --cluster. By default profiles/slurm, if there is one.")
    ] = None,
) -> None:
    """Check this machine, and the paths, models and servers of a config. Exits 1 if a run would fail."""
    from rollmill.cli.checkup import Doubt, checks
    from rollmill.core.config import load_config

    path = config_path(configfile)
    config, failed = None, False
    try:
        config = load_config(path) if path else None
        _line("ok" if path else "-", "config", str(path or "none here. `rollmill init` writes one."))
    except RollmillError as error:
        _line("FAIL", "config", str(error))
        failed = True
    if cluster and profile is None and SHIPPED_PROFILE.is_dir():
        profile = SHIPPED_PROFILE
    for check in checks(config, on_cluster=cluster or profile is not None, profile=profile):
        try:
            found = check.run()
            _line("warn" if isinstance(found, Doubt) else "ok", check.name, found)
        except RollmillError as error:
            _line("FAIL" if check.needed else "-", check.name, str(error))
            failed |= check.needed
    raise typer.Exit(int(failed))


def _line(state: str, name: str, detail: str) -> None:
    colour = {"ok": typer.colors.GREEN, "warn": typer.colors.YELLOW, "FAIL": typer.colors.RED}.get(state)
    typer.echo(f"{typer.style(state.ljust(4), fg=colour)}  {name:<16} {detail}")
