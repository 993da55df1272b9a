"""`rollmill cache`."""

import re
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rollmill.cli.options import ConfigFile, config_path
from rollmill.core.errors import InputError

if TYPE_CHECKING:
    from rollmill.store.cache import Namespace


Folder = Annotated[Path | None, typer.Option("--cache", help="The cache. By default, the config's.")]

cache = typer.Typer(help="Show or prune the cache of rows, weights and images.")


@cache.callback(invoke_without_command=True)
def show_by_default(context: typer.Context, folder: Folder = None, configfile: ConfigFile = None) -> None:
    context.obj = (folder, configfile)
    if context.invoked_subcommand is None:
        show(context)


@cache.command()
def show(context: typer.Context, folder: Folder = None, configfile: ConfigFile = None) -> None:
    """List each namespace with its rows, size and last use."""
    from rollmill.store.cache import namespaces

    _print(namespaces(_locate(context, folder, configfile)[0]))


@cache.command()
def prune(
    context: typer.Context,
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAMESPACE]...", help="Namespaces to delete, or `images` for all images."),
    ] = None,
    older_than: Annotated[
        float | None,
        typer.Option(
            metavar="DAYS", min=0, help="Delete namespaces unused for this long, except linked weights."
        ),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would be deleted.")] = False,
    folder: Folder = None,
    configfile: ConfigFile = None,
) -> None:
    """Delete the namespaces named or long unused, and compact the rest. With no choice, no row is lost."""
    from rollmill.store.cache import namespaces, remove, tidy
    from rollmill.store.layout import results_near

    place, output = _locate(context, folder, configfile)
    found, results = namespaces(place), [output, *results_near(place, output)]
    cutoff = 0 if older_than is None else time.time() - older_than * 24 * 3600
    named, doomed = [each for name in names or () for each in _named(found, name)], []
    for namespace in (each for each in found if each in named or each.last_used < cutoff):
        if namespace.is_being_written:
            work = "unpacking" if namespace.is_image else "training"
            typer.echo(f"Kept {namespace.name}: a job is {work} there now.")
        elif namespace not in named and (reason := namespace.why_needed(results)):
            typer.echo(f"Kept {namespace.name}: {reason}. Name the namespace to delete it.")
        else:
            doomed.append(namespace)
    if doomed:
        _print(doomed)
    for namespace in () if dry_run else found:
        (remove if namespace in doomed else tidy)(namespace)
    typer.echo(f"{'Would delete' if dry_run else 'Deleted'} {len(doomed)} of {len(found)} namespaces.")


def _named(found: list["Namespace"], name: str) -> list["Namespace"]:
    if name.rstrip("/") == "images":  # unlike rows, they can all be had again
        return [namespace for namespace in found if namespace.is_image]
    matches = [namespace for namespace in found if namespace.name.startswith(name)]
    matches = [namespace for namespace in matches if namespace.name == name] or matches
    if len(matches) != 1:
        raise InputError(f"'{name}' matches {len(matches)} namespaces. Copy one name from `rollmill cache`.")
    return matches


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


def _print(namespaces: list["Namespace"]) -> None:
    from rich.console import Console
    from rich.filesize import decimal
    from rich.table import Column, Table

    numbers = (Column(name, justify="right", no_wrap=True) for name in ("rows", "size", "last used"))
    table = Table(Column("namespace", no_wrap=True), Column("of", overflow="fold"), *numbers, box=None)
    for namespace in namespaces:
        table.add_row(
            re.sub(r"(?<=/[0-9a-f]{10})[0-9a-f]{6}.*", "", namespace.name),  # the start of a hash is enough
            namespace.label,
            "-" if namespace.rows is None else f"{namespace.rows:,}",
            decimal(namespace.size),
            time.strftime("%Y-%m-%d", time.localtime(namespace.last_used)),
        )
    table.add_row("total", "", "", decimal(sum(namespace.size for namespace in namespaces)), style="bold")
    Console(markup=False, emoji=False).print(table)
