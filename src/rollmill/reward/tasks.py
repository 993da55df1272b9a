"""The tasks of a finished `prepare`."""

from os import PathLike
from pathlib import Path

from rollmill.core.errors import InputError, suggest
from rollmill.core.task import TRAIN_SPLIT, Task
from rollmill.store.layout import Layout


def load_tasks(output: str | PathLike[str], split: str = TRAIN_SPLIT) -> list[Task]:
    """The split's tasks that can run, flagged ones included. Each carries the run's grading settings."""
    from rollmill.store.tables import read_rows

    path = Layout(Path(output).expanduser()).tasks
    splits, runnable = set(), []
    for task in read_rows(path, Task):
        splits.add(task.split)
        if task.split == split and not task.excluded:
            runnable.append(task)
    if split not in splits:
        raise InputError(f"{path} has no split '{split}'. {suggest(split, splits)}")
    return runnable
