"""`rollmill try`."""

from pathlib import Path
from typing import Annotated

import typer


def try_out(
    configfile: Annotated[Path, typer.Option(help="The configuration.")] = Path("config.yaml"),
    tasks: Annotated[int, typer.Option(help="How many tasks to take from each file.", min=1)] = 2,
    split: Annotated[str | None, typer.Option(help="By default, that of the first file.")] = None,
    every_prompt: Annotated[
        bool, typer.Option("--every-prompt", help="Print all of a stage's prompts, and not only its first.")
    ] = False,
) -> None:
    """Sample a few tasks, and print the exact prompts, replies and grades. A full run reuses the rows."""
    from rich.console import Console

    from rollmill.core.config import load_config
    from rollmill.core.progress import say
    from rollmill.core.resources import usable_cores
    from rollmill.dag.files import Dag
    from rollmill.dag.preflight import check_inputs, check_machine
    from rollmill.report.views import exchanges_view
    from rollmill.rollout import preview

    config = load_config(configfile)
    check_inputs(config)
    dag = Dag(preview.narrowed(config, tasks))
    check_machine(dag, sampling=dag.generate_jobs, trains=False, on_cluster=False)
    if config.warm_start:
        say("Note: this tries the models as they are before `warm_start`.")
    trees = preview.try_out(config, tasks, split or config.splits[0], min(8, usable_cores()))
    Console(highlight=False).print(exchanges_view(trees, None if every_prompt else 1), soft_wrap=True)
