"""Grades replies on workers that belong to the process, so a reward object is plain data."""

import atexit
import os
from collections import defaultdict
from collections.abc import Sequence

from rollmill.core.config.grading import Grading
from rollmill.core.cores import usable_cores
from rollmill.core.errors import InputError
from rollmill.core.task import Task
from rollmill.environments.protocol import Outcome
from rollmill.environments.sql.environment import SqlEnvironment

MAX_DEFAULT_JOBS = 8

# Keyed by process id: a forked child starts its own workers and never touches its parent's pipes or locks.
_environments: dict[tuple[int, str | None, int | None], SqlEnvironment] = {}


def grade_replies(replies: Sequence[tuple[Task, str]], jobs: int | None = None) -> list[Outcome]:
    """Grades replies without reasoning. A zero is always the reply's fault: anything else raises."""
    by_settings = defaultdict[str | None, list[int]](list)
    for position, (task, _) in enumerate(replies):
        by_settings[task.grading].append(position)
    outcomes: dict[int, Outcome] = {}
    for settings, positions in by_settings.items():
        environment = _environment(settings, jobs)
        attempts = [
            (replies[position][0], environment.extract(replies[position][1])) for position in positions
        ]
        outcomes.update(zip(positions, environment.grade(attempts), strict=True))
        for position, (task, _) in zip(positions, attempts, strict=True):
            if outcomes[position].status == "gold_error":
                (gold,) = environment.grade([(task, task.gold_sql)])
                raise InputError(
                    f"The gold query of task '{task.task_id}' fails on {task.db_path}: {gold.error}."
                )
    return [outcomes[position] for position in range(len(replies))]


def _environment(settings: str | None, jobs: int | None) -> SqlEnvironment:
    key = os.getpid(), settings, jobs
    if key not in _environments:
        # No model sees these previews, so the cheap kind will do.
        grading = Grading.model_validate_json(settings or "{}").model_copy(update={"preview": "table"})
        _environments.setdefault(
            key, SqlEnvironment(grading, jobs=jobs or min(usable_cores(), MAX_DEFAULT_JOBS))
        )
    return _environments[key]


@atexit.register
def _stop_workers() -> None:
    for (owner, _, _), environment in list(_environments.items()):
        if owner == os.getpid():
            environment.close()
