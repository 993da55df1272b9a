"""Counts how a stage is faring while it is sampled, for whoever watches the run."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from rollmill.core.config import Config
from rollmill.core.config.stages import Stage
from rollmill.core.errors import RollmillError
from rollmill.core.records import Sample
from rollmill.core.task import Task
from rollmill.environments.judges import Judges
from rollmill.rollout.grade import StageGrader, count_right
from rollmill.rollout.tree import TaskTree

SPOT_CHECK_AFTER_S = 10.0
SPOT_CHECKED_TASKS = 200


class Tally:
    """A job that leaves grading to a later one checks some tasks itself, so that a bad prompt shows early."""

    def __init__(
        self, config: Config, stage: Stage, counts: Counter[str], judges: Judges, *, is_graded: bool
    ) -> None:
        self._config, self._stage, self._judges = config, stage, judges
        self._counts, self._started = counts, time.monotonic()
        # An episode's tests are too heavy to run on the side.
        is_checked = not is_graded and stage.output == "answer" and not stage.many_turn
        self._room = SPOT_CHECKED_TASKS * is_checked
        self._unchecked: list[tuple[Task, Sequence[Sample]]] = []
        self._grader: StageGrader | None = None
        self._checking: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *failure: object) -> None:
        if self._checking:
            self._checking.cancel()
        if self._grader:
            self._grader.close()

    def add(self, tree: TaskTree, samples: Sequence[Sample]) -> None:
        """As they arrive, since under a budget no tree may end until the job does."""
        self._counts["cut_off"] += sum(sample.finish_reason == "length" for sample in samples)
        first = [sample for sample in samples if not sample.extra]
        self._counts.update(
            count_right(tree.grades[s.sample_id] for s in first if s.sample_id in tree.grades)
        )
        if self._room and first and first[0].sample_id not in tree.grades:
            self._room -= 1
            self._unchecked.append((tree.task, first))
        is_idle = not self._checking or self._checking.done()
        if self._unchecked and is_idle and time.monotonic() - self._started >= SPOT_CHECK_AFTER_S:
            self._checking = asyncio.create_task(self._check())

    async def _check(self) -> None:
        with suppress(RollmillError):  # the grade job will meet the same fault, and report it
            self._grader = self._grader or StageGrader(self._config, self._stage, self._judges)
            while self._unchecked:
                self._counts.update(count_right(await self._grader.grade_soon(*self._unchecked.pop(0))))
