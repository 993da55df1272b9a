"""Assembles the commands and turns expected failures into one message."""

import importlib
import pkgutil

import typer

from rollmill.cli import commands
from rollmill.core.errors import exit_on_error

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def overview() -> None:
    """Sample a tree of rollouts, grade it by execution, and turn it into training data."""


for module in pkgutil.iter_modules(commands.__path__):
    importlib.import_module(f"{commands.__name__}.{module.name}").register(app)


def main() -> None:
    with exit_on_error():
        app()
