"""Assembles the commands and turns expected failures into one message."""

import typer

from rollmill.cli.commands import (
    cache,
    check_export,
    compare,
    doctor,
    estimate,
    grade,
    init,
    parity,
    rollouts,
    run,
    show,
    sql,
    status,
    try_out,
)
from rollmill.core.errors import exit_on_error

app = typer.Typer(
    help="Sample a tree of rollouts, grade it by execution, and turn it into training data.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(init.init)
app.command()(doctor.doctor)
app.command()(estimate.estimate)
app.command("try")(try_out.try_out)
app.command(cls=run.ForwardingCommand)(run.run)
app.command()(status.status)
app.command()(rollouts.rollouts)
app.command()(show.show)
app.command()(sql.sql)
app.command()(compare.compare)
app.command()(grade.grade)
app.command()(parity.parity)
app.command()(check_export.check_export)
app.command()(init.templates)
app.add_typer(cache.cache, name="cache")


def main() -> None:
    with exit_on_error():
        app()
