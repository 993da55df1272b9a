"""`rollmill estimate`."""

from pathlib import Path
from typing import Annotated

import typer


def estimate(
    configfile: Annotated[Path, typer.Option(help="The configuration.")] = Path("config.yaml"),
) -> None:
    """Audit the tasks, and count each stage's generations, tokens, cost and cached share. Samples nothing."""
    from rich.console import Console
    from rich.table import Column, Table

    from rollmill.core.config import load_config
    from rollmill.core.resources import usable_cores
    from rollmill.dag.preflight import check_inputs
    from rollmill.report.findings import bills, same_account
    from rollmill.report.wording import money
    from rollmill.rollout import estimate as costing

    config = load_config(configfile)
    check_inputs(config)
    costs = costing.estimate(config, jobs=min(8, usable_cores()))
    figures = (Column(name, justify="right") for name in ("generations", "cached", "new", "prompt tokens"))
    table = Table("tree", "stage", *figures, box=None)
    for cost in costs:
        bound, about = ("", "") if cost.exact else ("≤ ", "~ ")
        table.add_row(
            cost.tree,
            cost.stage,
            f"{bound}{cost.generations:,}",
            f"{cost.cached / cost.generations:.0%}" if cost.generations else "-",
            f"{bound}{cost.generations - cost.cached:,}",
            f"{about}{cost.prompt_tokens:,}",
        )
    exact = all(cost.exact for cost in costs)
    new, tokens = sum(c.generations - c.cached for c in costs), sum(c.prompt_tokens for c in costs)
    table.add_row("total", "", "", "", f"{'' if exact else '≤ '}{new:,}", f"{tokens:,}", style="bold")
    Console().print(table)
    for bill in bills(config):
        model = config.models[bill.model]
        own = [cost for cost in costs if same_account(model, config.models[config.stage(cost.stage).model])]
        if bill.cost is None:
            typer.echo(f"{bill.model}: give it a `price` to see its cost.")
            continue
        low, high = sum(c.least_money or 0 for c in own), sum(c.most_money or 0 for c in own)
        extra = sum(cost.extra_money for cost in own)
        more = f"Extra draws can add about {money(extra)}. " if extra else ""
        limit = "" if model.max_cost is None else f", and `max_cost` is {money(model.max_cost)}"
        typer.echo(
            f"{bill.model}: the new generations cost from about {money(low)}, for the prompts alone, to "
            f"about {money(high)}, if every reply fills `max_tokens`. {more}"
            f"It has cost {money(bill.cost)} so far{limit}."
        )
    if adaptive := [cost for cost in costs if cost.most > cost.generations]:
        least, most = sum(cost.generations for cost in costs), sum(cost.most for cost in costs)
        typer.echo(
            f"With extra draws, the run takes from {least:,} generations, as above, to at most {most:,}:"
        )
        for cost in adaptive:
            typer.echo(f"  {cost.tree} {cost.stage}: {cost.generations:,} to {cost.most:,}")
        if budget := config.budget:
            unit = "tokens" if budget.tokens else "samples"
            typer.echo(f"The budget ends each round's extra draws at {budget.limit:,} {unit}.")
    if not exact:
        typer.echo(
            "≤ assumes that all unsampled replies differ and every `when` holds.\n"
            "~ leaves out the text of unsampled replies."
        )
