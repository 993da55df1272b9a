"""Assembles the commands and turns expected failures into one message."""

import typer

from rollmill.cli import cache, checking, reading, rollouts, running
from rollmill.core.errors import exit_on_error

app = typer.Typer(
    help="Sample a tree of rollouts, grade it by execution, and turn it into training data.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(running.init)
app.command()(running.doctor)
app.command()(running.estimate)
app.command("try")(running.try_out)
app.command(cls=running.ForwardingCommand)(running.run)
app.command()(running.status)
app.command()(rollouts.rollouts)
app.command()(reading.show)
app.command()(reading.sql)
app.command()(reading.compare)
app.command()(checking.grade)
app.command()(checking.parity)
app.command()(checking.check_export)
app.command()(running.templates)
app.add_typer(cache.cache, name="cache")


def main() -> None:
    with exit_on_error():
        app()
