"""`rollmill init` and `rollmill templates`: files for the user to edit."""

import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from rollmill.core.errors import InputError

STARTER_FILES = ("config.yaml", "demo/**/*", "profiles/**/*", "envs/*")


def init(folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path()) -> None:
    """Write a starter config, the demo data and the cluster profile."""
    from rollmill.cli.workflow import workflow_folder

    root = workflow_folder()
    found = [path for pattern in STARTER_FILES for path in root.glob(pattern) if path.is_file()]
    _copy_new({folder / path.relative_to(root): path for path in found})
    enter = "" if folder == Path() else f"cd {shlex.quote(str(folder))} && "
    typer.echo(f"Next: {enter}rollmill run")


def templates(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    mats: Annotated[bool, typer.Option("--mats", help="Those of the mats preset.")] = False,
) -> None:
    """Write the built-in prompt templates out for editing."""
    from rollmill.prompts.templates import builtin_templates

    chosen = [path for name, path in builtin_templates().items() if name.startswith("mats/") == mats]
    _copy_new({folder / path.name: path for path in chosen})


def _copy_new(sources: Mapping[Path, Path]) -> None:
    kept = [target for target in sources if target.exists()]
    for target in sources.keys() - kept:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(sources[target], target)
        except OSError as error:
            raise InputError(f"Cannot write {target}: {error.strerror}.") from None
    for target in kept:
        typer.echo(f"Kept your {target}.")
    typer.echo(f"Wrote {len(sources) - len(kept)} files.")
