"""The commands that lead to a run, in the order of their use: init, doctor, estimate, try, run and status."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperCommand

from rollmill.cli.options import ConfigFile, config_path
from rollmill.core.errors import InputError, RollmillError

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
SHIPPED_PROFILE = Path("profiles/slurm")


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


def doctor(
    configfile: ConfigFile = None,
    cluster: Annotated[bool, typer.Option("--cluster", help="Jobs will run on SLURM, not here.")] = False,
    profile: Annotated[
        Path | None, typer.Option(help="Implies --cluster. By default profiles/slurm, if there is one.")
    ] = None,
) -> None:
    """Check this machine, and the paths, models and servers of a config. Exits 1 if a run would fail."""
    from rollmill.cli.doctor import Doubt, checks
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


def estimate(
    configfile: Annotated[Path, typer.Option(help="The configuration.")] = Path("config.yaml"),
) -> None:
    """Audit the tasks, and count each stage's generations, tokens, cost and cached share. Samples nothing."""
    from rich.console import Console
    from rich.table import Column, Table

    from rollmill.core.config import load_config
    from rollmill.core.resources import usable_cores
    from rollmill.dag.preflight import check_inputs
    from rollmill.environments.loader import Environments
    from rollmill.report.findings import bills, same_account
    from rollmill.report.wording import money
    from rollmill.rollout import estimate as costing

    config = load_config(configfile)
    check_inputs(config)
    costs = costing.estimate(config, jobs=min(8, usable_cores()))
    figures = ("generations", "cached", "new", "prompt tokens", "to compute")
    table = Table(
        Column("tree", no_wrap=True),
        "stage",
        *(Column(name, justify="right", overflow="fold") for name in figures),
        box=None,
        pad_edge=False,
        collapse_padding=True,
    )
    for cost in costs:
        bound, about = ("", "") if cost.exact else ("≤ ", "~ ")
        table.add_row(
            cost.tree,
            cost.stage,
            f"{bound}{cost.generations:,}",
            f"{cost.cached / cost.generations:.0%}" if cost.generations else "-",
            f"{bound}{cost.generations - cost.cached:,}",
            f"{about}{cost.prompt_tokens:,}",
            f"{about}{cost.computed_tokens:,}",
        )
    exact = all(cost.exact for cost in costs)
    new, tokens = sum(c.generations - c.cached for c in costs), sum(c.prompt_tokens for c in costs)
    totals = (f"{'' if exact else '≤ '}{new:,}", f"{tokens:,}", f"{sum(c.computed_tokens for c in costs):,}")
    table.add_row("total", "", "", "", *totals, style="bold")
    Console().print(table)
    if tokens:
        typer.echo(
            "`to compute` counts a start that a model's prompts share once, as a prefix cache does at best."
        )
    with Environments.of(config) as environments:
        for name in environments.asked(config.stages):
            cap = config.models[name].max_cost
            typer.echo(
                f"{name}: an environment asks it, as a judge or in episodes. That adds to the cost, and is "
                f"not counted here.{'' if cap is None else f' Its `max_cost` is {money(cap)}.'}"
            )
    for bill in bills(config):
        model = config.models[bill.model]
        own = [cost for cost in costs if same_account(model, config.models[config.stage(cost.stage).model])]
        if bill.cost is None:
            typer.echo(f"{bill.model}: give it a `price` to see its cost.")
            continue
        if not own:
            typer.echo(f"{bill.model}: it has cost {money(bill.cost)} so far.")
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
