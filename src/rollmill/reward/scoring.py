"""Grades replies on workers that belong to the process, so a reward object is plain data."""

import atexit
import os
from collections import defaultdict
from collections.abc import Sequence

import msgspec

from rollmill.core.config.grading import Grading
from rollmill.core.cores import usable_cores
from rollmill.core.errors import InputError
from rollmill.core.task import Task
from rollmill.environments.base import Outcome, Setup
from rollmill.environments.judges import Judge, Submission
from rollmill.environments.loader import Definition

MAX_DEFAULT_JOBS = 8

Settings = tuple[str, str | None, str | None]  # a task's environment, its definition and its grading

# Keyed by process id: a forked child starts its own workers and never touches its parent's pipes or locks.
_judges: dict[tuple[int, Settings, int | None], Judge] = {}


def grade_replies(replies: Sequence[tuple[Task, str]], jobs: int | None = None) -> list[Outcome]:
    """Grades replies without reasoning. A zero is always the reply's fault: anything else raises."""
    by_settings = defaultdict[Settings, list[int]](list)
    for position, (task, _) in enumerate(replies):
        by_settings[task.environment, task.definition, task.grading].append(position)
    outcomes: dict[int, Outcome] = {}
    for settings, positions in by_settings.items():
        judge, submissions = (
            _judge(settings, jobs),
            [Submission(*replies[position]) for position in positions],
        )
        for position, submission, (_, outcome) in zip(
            positions, submissions, judge(submissions), strict=True
        ):
            if outcome.status == "gold_error":
                task = submission.task
                ((_, gold),) = judge([Submission(task, None, task.gold_sql)])
                raise InputError(
                    f"The gold query of task '{task.task_id}' fails on {task.db_path}: {gold.error}."
                )
            outcomes[position] = outcome
    return [outcomes[position] for position in range(len(replies))]


def _judge(settings: Settings, jobs: int | None) -> Judge:
    key, (name, definition, grading) = (os.getpid(), settings, jobs), settings
    if key not in _judges:
        setup = Setup(
            # No model sees these previews, so the cheap kind will do.
            grading=Grading.model_validate_json(grading or "{}").model_copy(update={"preview": "table"}),
            jobs=jobs or min(usable_cores(), MAX_DEFAULT_JOBS),
            names_mistakes=False,
        )
        defined = msgspec.json.decode(definition, type=Definition).revealed(name) if definition else None
        _judges.setdefault(key, Judge(name, defined, setup))
    return _judges[key]


@atexit.register
def _stop_workers() -> None:
    for (owner, _, _), judge in list(_judges.items()):
        if owner == os.getpid():
            judge.close()
