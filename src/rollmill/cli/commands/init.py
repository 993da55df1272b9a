"""`rollmill init` and `rollmill templates`: files for the user to edit."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

import typer

from rollmill.core.errors import InputError

SHARED_FILES = ("config.schema.json", "profiles/**/*", "envs/*")
EXAMPLES = {  # the files that go to the top of the folder, and those that keep their places
    "sql": ("config.yaml", ("demo/**/*",)),
    "agents": (
        "examples/agents/config.yaml",
        ("demo/**/*", "examples/agents/*.jsonl", "examples/agents/repos/**/*"),
    ),
    "environment": ("examples/sums/*", ()),
}
SCHEMA_LINE = b"# yaml-language-server: $schema=config.schema.json\n"
SNAKEFILE = """\
# Lets plain `snakemake` run rollmill's workflow in this folder. Your own rules can go below.
from rollmill.cli.workflow import workflow_folder


include: workflow_folder() / "Snakefile"


rule everything:
    default_target: True
    input:
        rules.all.input,
"""


def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path(),
    example: Annotated[
        Literal["sql", "agents", "environment"],
        typer.Option(help="Start from text-to-SQL, many-turn agents, or an environment of your own."),
    ] = "sql",
) -> None:
    """Write a config that runs, with its data, a Snakefile, the cluster profile and conda environments."""
    from rollmill.cli.workflow import workflow_folder

    root = workflow_folder()
    top, placed = EXAMPLES[example]
    files = {
        path.relative_to(root): path for pattern in (*SHARED_FILES, *placed) for path in root.glob(pattern)
    }
    files |= {Path(path.name): path for path in root.glob(top)}
    contents = {
        folder / name: path.read_bytes()
        for name, path in files.items()
        if path.is_file() and path.suffix != ".pyc"
    }
    config = folder / "config.yaml"
    contents[config] = SCHEMA_LINE + contents[config].removeprefix(SCHEMA_LINE)
    _write_new(contents | {folder / "Snakefile": SNAKEFILE.encode()})
    enter = "" if folder == Path() else f"cd {shlex.quote(str(folder))} && "
    typer.echo(f"Next: {enter}rollmill run")


def templates(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    mats: Annotated[bool, typer.Option("--mats", help="Those of the mats preset.")] = False,
) -> None:
    """Write the built-in prompt templates out for editing."""
    from rollmill.prompts.templates import builtin_templates

    chosen = [path for name, path in builtin_templates().items() if name.startswith("mats/") == mats]
    _write_new({folder / path.name: path.read_bytes() for path in chosen})


def _write_new(sources: Mapping[Path, bytes]) -> None:
    kept = [target for target in sources if target.exists()]
    for target in sources.keys() - kept:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(sources[target])
        except OSError as error:
            raise InputError(f"Cannot write {target}: {error.strerror}.") from None
    for target in kept:
        typer.echo(f"Kept your {target}.")
    typer.echo(f"Wrote {len(sources) - len(kept)} files.")
