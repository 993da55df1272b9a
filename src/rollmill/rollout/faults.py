"""A task's own fault stops only that task. The run goes on with the others, and fails at its end.

A table that lacks such tasks has a list of them beside it. Only the jobs of later stages read past that list.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from rollmill.core.config.references import ancestors
from rollmill.core.config.stages import Stage
from rollmill.core.errors import MANY_FAULTS, FaultyTasksError, TaskFault
from rollmill.core.progress import log, share_fault
from rollmill.rollout.stored import Shard
from rollmill.store.atomic import write_json
from rollmill.store.layout import StageTable, faults_beside, remove_if_faulty


class Faults:
    """Of one job, which writes `tables` of `stages`. Its `shard` lacks the tasks that failed before."""

    def __init__(self, shard: Shard, stages: Iterable[Stage], *tables: StageTable) -> None:
        stages = list(stages)
        self._outputs = [shard.stage_path(stage.name, table) for stage in stages for table in tables]
        for output in self._outputs:
            remove_if_faulty(output)
        # Every list takes in those before it, so the grades above say all that came before this stage.
        own = {stage.name for stage in stages}
        above = {each.name for stage in stages for each in ancestors(shard.config, stage)} - own
        lists = [shard.faults(name, "grades") for name in sorted(above)]
        lists += [shard.faults(name, "samples") for name in own if "samples" not in tables]
        self._earlier = {task: cause for each in lists for task, cause in each.items()}
        self.shard = replace(shard, without=frozenset(self._earlier))
        self.causes: dict[str, str] = {}
        self.tried = 0

    @contextmanager
    def trying(self, task_id: str) -> Iterator[None]:
        """Notes the task's own fault, and leaves the block."""
        try:
            yield
        except* TaskFault as faults:
            self.causes[task_id] = cause = str(first_of(faults))
            share_fault(task_id, cause)
            log(f"Task {task_id!r} is faulty: {cause}")

    def start_another(self) -> None:
        """Raises where the fault seems to be no task's own, like a typo in `score`."""
        if len(self.causes) >= MANY_FAULTS and 2 * len(self.causes) > self.tried:
            raise FaultyTasksError(self.causes, is_widespread=True)
        self.tried += 1

    def settle(self) -> None:
        """Call it before the tables appear, so that none can pass for whole."""
        if self.causes and len(self.causes) == len(self.shard.tasks()):
            raise FaultyTasksError(self._earlier | self.causes, is_widespread=True)
        for output in self._outputs if self._earlier or self.causes else ():
            write_json(faults_beside(output), self._earlier | self.causes)


def first_of(failure: BaseException) -> BaseException:
    while isinstance(failure, BaseExceptionGroup):
        failure = failure.exceptions[0]
    return failure
