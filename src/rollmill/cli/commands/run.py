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
    show_snakemake: Annotated[
        bool, typer.Option("--show-snakemake", help="Print all that Snakemake and the jobs say.")
    ] = False,
) -> None:
    """Run the workflow. Other flags and targets go to Snakemake.

    Targets: prepare, rollouts, pairs, rl_prompts, report and, by default, all.

    Often wanted: -n (list the jobs), --cores N, --forcerun RULE, --profile profiles/slurm.
    """
    from rollmill.cli.workflow import readable_config, snakemake_command, with_display

    command = snakemake_command(context.args, [readable_config(path) for path in configfile or ()])
    os.execve(command[0], command, os.environ if show_snakemake else with_display())
