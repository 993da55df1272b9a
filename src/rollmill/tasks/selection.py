"""From every question of the task files to the rows of `tasks.parquet`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from rollmill.core.config import Config
from rollmill.core.config.data import DataSource
from rollmill.core.ids import number
from rollmill.core.task import TRAIN_SPLIT, Task
from rollmill.tasks.overlap import Overlap
from rollmill.tasks.ready_prompts import ReadyPrompts
from rollmill.tasks.schema_text import with_schema_text

Auditor = Callable[[Sequence[Task]], list[Task]]


def select_tasks(config: Config, questions: Sequence[Task], audit: Auditor) -> list[Task]:
    """The chosen tasks in file order, audited, flagged and ready to be rendered."""
    chosen = []
    for source in config.data:
        own = [task for task in questions if (task.source, task.split) == (str(source.path), source.split)]
        check = _checker(source, own, audit)
        candidates = own[: source.limit]
        chosen += (
            _sample(candidates, source.sample, config.seed, check) if source.sample else check(candidates)
        )
    overlap, untrainable = Overlap(questions), set(config.audit.untrainable)
    tasks = []
    for task in with_schema_text(chosen, config.schema_text, config.cache_folder):
        flags = [*task.flags, *overlap.flags(task)]
        trainable = task.split == TRAIN_SPLIT and task.excluded is None and untrainable.isdisjoint(flags)
        tasks.append(replace(task, flags=flags, trainable=trainable))
    return tasks


def _checker(source: DataSource, questions: Sequence[Task], audit: Auditor) -> Auditor:
    """Everything that can exclude a task. A missing database is a better reason than a missing prompt."""
    if source.prompts is None:
        return audit
    prompts = ReadyPrompts(source, source.prompts, questions)
    return lambda tasks: [prompts.attach(task) for task in audit(tasks)]


def _sample(tasks: Sequence[Task], size: int, seed: int, check: Auditor) -> list[Task]:
    """The `size` runnable tasks with the lowest hashes, and the excluded ones passed over on the way."""
    queue = sorted(tasks, key=lambda task: number("sample", seed, task.task_id))
    taken: list[Task] = []
    runnable = 0
    while runnable < size and len(taken) < len(queue):
        # Enough to finish at the rate seen so far, and some more, because every batch starts workers.
        expected = (size - runnable) * (len(taken) + 1) / (runnable + 1)
        batch = math.ceil(1.25 * expected) + 8 if taken else size
        for task in check(queue[len(taken) : len(taken) + batch]):
            if runnable < size:
                taken.append(task)
                runnable += task.excluded is None
    return sorted(taken, key=lambda task: task.position)
