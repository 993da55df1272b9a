"""The exported rows that a recipe trains on."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from rollmill.core.config import Config
from rollmill.core.config.references import require_known
from rollmill.core.config.training import Recipe
from rollmill.core.errors import InputError
from rollmill.core.task import TRAIN_SPLIT, Task
from rollmill.store.layout import Layout
from rollmill.store.tables import read_rows


def train_tasks(config: Config, key: str, recipe: Recipe) -> dict[str, Task]:
    """The train split's tasks that are in the recipe's families, by id."""
    stored = read_rows(Layout(config.output).tasks, Task, without=("schema", "ready_prompt"))
    tasks = [task for task in stored if task.split == TRAIN_SPLIT]
    for family in recipe.families or ():
        require_known(f"{key}.families", "family of train tasks", family, {task.family for task in tasks})
    return {task.task_id: task for task in tasks if task.family in (recipe.families or (task.family,))}


def exported_rows(path: Path, tasks: Mapping[str, Task]) -> Iterator[dict[str, Any]]:
    try:
        with path.open("rb") as lines:
            rows = (msgspec.json.decode(line, type=dict[str, Any]) for line in lines)
            yield from (row for row in rows if row["task_id"] in tasks)
    except (OSError, KeyError, msgspec.DecodeError) as error:
        raise InputError(f"{path} cannot be read ({error}). Delete it and run the workflow again.") from None
