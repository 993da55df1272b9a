"""Which of a file's tasks take part."""

import math
from collections.abc import Callable, Sequence

from rollmill.core.config.data import DataSource
from rollmill.core.ids import number
from rollmill.core.task import Task

Auditor = Callable[[Sequence[Task]], list[Task]]


def select_tasks(source: DataSource, tasks: Sequence[Task], seed: int, audit: Auditor) -> list[Task]:
    """Those that `limit` and `sample` choose, audited and in file order."""
    candidates = tasks[: source.limit]
    return _sample(candidates, source.sample, seed, audit) if source.sample else audit(candidates)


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
