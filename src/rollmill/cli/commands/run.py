"""`rollmill run`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand


class ForwardingCommand(TyperCommand):
    """Keeps a `--`, which Snakemake needs in order to tell targets from a flag's values."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.allow_extra_args = ctx.ignore_unknown_options = True
        end = args.index("--") if "--" in args else len(args)
        ctx.args = [*super().parse_args(ctx, args[:end]), *args[end:]]
        return list(ctx.args)


def run(
    context: typer.Context,
    configfile: Annotated[list[Path] | None, typer.Option(help="Use this in place of config.yaml.")] = None,
) -> None:
    """Run the workflow. Other flags and targets go to Snakemake.

    Targets: prepare, rollouts, pairs, rl_prompts, report and, by default, all.

    Often wanted: -n (list the jobs), --cores N, --forcerun RULE, --profile profiles/slurm.
    """
    from rollmill.cli.workflow import snakemake_command

    command = snakemake_command(context.args, [_readable_by_snakemake(path) for path in configfile or ()])
    os.execv(command[0], command)


def _readable_by_snakemake(path: Path) -> Path:
    """Snakemake reads only UTF-8, and names neither the line nor the cause of a YAML error."""
    from rollmill.core.config.loading import read_settings
    from rollmill.core.ids import digest
    from rollmill.core.text import read_text

    read_settings(path)
    content = read_text(path).encode()
    if content == path.read_bytes():
        return path
    copy = Path(".snakemake/rollmill") / f"{digest(content)}.yaml"
    copy.parent.mkdir(parents=True, exist_ok=True)
    copy.write_bytes(content)
    return copy.absolute()
