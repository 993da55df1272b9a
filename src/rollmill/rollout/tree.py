"""One task's rollouts in memory."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, TypeVar

from rollmill.core.config.stages import Stage
from rollmill.core.errors import InputError
from rollmill.core.records import Credit, Grade, Leaf, Node, Pair, Prompt, Sample
from rollmill.core.task import Task
from rollmill.rollout.stored import Shard

Row = TypeVar("Row", Prompt, Node, Sample, Grade, Credit, Leaf, Pair)


@dataclass
class TaskTree:
    task: Task
    stages: list[Stage] = field(default_factory=list)  # those grown so far, from the root down
    levels: list[dict[str, Node]] = field(default_factory=list)  # each stage's nodes by path
    samples: dict[str, Sample] = field(default_factory=dict)
    grades: dict[str, Grade] = field(default_factory=dict)

    def grow(
        self, stage: Stage, nodes: Iterable[Node], samples: Iterable[Sample], grades: Iterable[Grade]
    ) -> None:
        self.stages.append(stage)
        self.levels.append({node.path: node for node in nodes})
        self.samples.update((sample.sample_id, sample) for sample in samples)
        self.grades.update((grade.sample_id, grade) for grade in grades)

    def lineages(self) -> Iterator[list[Node]]:
        """Every way from the root to the deepest level: a node for each of `stages`."""
        for node in self.levels[-1].values() if self.levels else ():
            lineage = [node]
            for level in reversed(self.levels[:-1]):
                lineage.insert(0, level[lineage[0].parent or ""])
            yield lineage


class ByTask(Generic[Row]):
    """Hands out a stream of rows task by task, so that no table need fit in memory."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._runs: Iterator[tuple[str, Iterator[Row]]] = itertools.groupby(rows, attrgetter("task_id"))
        self._next: tuple[str, Iterator[Row]] | None = next(self._runs, None)
        self._passed: set[str] = set()

    def take(self, task_id: str) -> list[Row]:
        """Call this for every task of the shard, in order."""
        self._passed.add(task_id)
        if self._next is None or self._next[0] != task_id:
            return []
        rows = list(self._next[1])
        self._next = next(self._runs, None)
        if self._next and self._next[0] in self._passed:  # they would hold up every later row
            raise InputError(f"Rows of task {self._next[0]!r} come after those of {task_id!r}: out of order.")
        return rows


def task_trees(shard: Shard, stages: Sequence[Stage]) -> Iterator[TaskTree]:
    """Each task's tree over those of `stages` that apply to it, without token ids."""
    tables = [
        (
            stage,
            ByTask(shard.nodes(stage.name)),
            ByTask(shard.samples(stage.name, tokens=False)),
            ByTask(shard.grades(stage.name)),
        )
        for stage in stages
    ]
    for task_id, task in shard.tasks().items():
        tree = TaskTree(task)
        for stage, nodes, samples, grades in tables:
            rows = nodes.take(task_id), samples.take(task_id), grades.take(task_id)
            if stage.applies_to(task.environment, task.family):
                tree.grow(stage, *rows)
        yield tree
