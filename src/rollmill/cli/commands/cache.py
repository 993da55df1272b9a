"""`rollmill cache`."""

import re
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rollmill.cli.options import ConfigFile, config_path
from rollmill.core.errors import InputError

if TYPE_CHECKING:
    from rollmill.store.upkeep import CacheFolder

Folder = Annotated[Path | None, typer.Option("--cache", help="The cache. By default, the config's.")]

cache = typer.Typer(help="Show or prune the row cache.")


@cache.callback(invoke_without_command=True)
def show_by_default(context: typer.Context, folder: Folder = None, configfile: ConfigFile = None) -> None:
    context.obj = (folder, configfile)
    if context.invoked_subcommand is None:
        show(context)


@cache.command()
def show(context: typer.Context, folder: Folder = None, configfile: ConfigFile = None) -> None:
    """List each shelf with its rows, size and last use."""
    from rollmill.store.upkeep import shelves

    _print(shelves(_locate(context, folder, configfile)[0]))


@cache.command()
def prune(
    context: typer.Context,
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[SHELF]...", help="Shelves to delete.")
    ] = None,
    older_than: Annotated[
        float | None,
        typer.Option(
            metavar="DAYS", min=0, help="Delete shelves unused for this long, except linked weights."
        ),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would be deleted.")] = False,
    folder: Folder = None,
    configfile: ConfigFile = None,
) -> None:
    """Delete the shelves named or long unused, and compact the rest. With no choice, no row is lost."""
    from rollmill.store import upkeep
    from rollmill.store.layout import results_near

    place, output = _locate(context, folder, configfile)
    found, results = upkeep.shelves(place), [output, *results_near(place, output)]
    cutoff = 0 if older_than is None else time.time() - older_than * 24 * 3600
    named, doomed = [_named(found, name) for name in names or ()], []
    for shelf in (each for each in found if each in named or each.last_used < cutoff):
        if shelf.in_training:
            typer.echo(f"Kept {shelf.name}: a job is training there now.")
        elif shelf not in named and (reason := shelf.why_needed(results)):
            typer.echo(f"Kept {shelf.name}: {reason}. Name the shelf to delete it.")
        else:
            doomed.append(shelf)
    if doomed:
        _print(doomed)
    for shelf in () if dry_run else found:
        (upkeep.remove if shelf in doomed else upkeep.tidy)(shelf)
    typer.echo(f"{'Would delete' if dry_run else 'Deleted'} {len(doomed)} of {len(found)} shelves.")


def _named(found: list["CacheFolder"], name: str) -> "CacheFolder":
    matches = [shelf for shelf in found if shelf.name.startswith(name)]
    matches = [shelf for shelf in matches if shelf.name == name] or matches
    if len(matches) != 1:
        raise InputError(f"'{name}' matches {len(matches)} shelves. Copy one name from `rollmill cache`.")
    return matches[0]


def _locate(context: typer.Context, folder: Path | None, configfile: Path | None) -> tuple[Path, Path]:
    """The cache, and a results folder that is likely to use it."""
    from rollmill.core.config import load_config

    outer_folder, outer_configfile = context.obj
    if folder := folder or outer_folder:
        return folder, Path("results")
    if not (configfile := config_path(configfile or outer_configfile)):
        return Path("results/cache"), Path("results")
    config = load_config(configfile)
    return config.cache_folder, config.output


def _print(shelves: list["CacheFolder"]) -> None:
    from rich.console import Console
    from rich.filesize import decimal
    from rich.table import Column, Table

    numbers = (Column(name, justify="right", no_wrap=True) for name in ("rows", "size", "last used"))
    table = Table(Column("shelf", no_wrap=True), Column("of", overflow="fold"), *numbers, box=None)
    for shelf in shelves:
        table.add_row(
            re.sub(r"(?<=/[0-9a-f]{10})[0-9a-f]{6}.*", "", shelf.name),  # the start of a hash is enough
            shelf.label,
            "-" if shelf.rows is None else f"{shelf.rows:,}",
            decimal(shelf.size),
            time.strftime("%Y-%m-%d", time.localtime(shelf.last_used)),
        )
    table.add_row("total", "", "", decimal(sum(shelf.size for shelf in shelves)), style="bold")
    Console(markup=False, emoji=False).print(table)
