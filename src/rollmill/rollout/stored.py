"""Reads what earlier jobs wrote."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import msgspec
import pyarrow as pa

from rollmill.core.config import Config
from rollmill.core.config.stages import Stage
from rollmill.core.errors import FaultyTasksError
from rollmill.core.generation import ModelFiles
from rollmill.core.ids import shard_of
from rollmill.core.plan import Plan, Round, Tree
from rollmill.core.records import Credit, Grade, Leaf, Node, Pair, PairYield, Prompt, Sample, TaskScore
from rollmill.core.task import Task
from rollmill.engines.fetching import fetch_model
from rollmill.store.layout import Layout, PairTable, StageTable, TreeTable, faults_beside
from rollmill.store.tables import read_rows

StageRow = TypeVar("StageRow", Prompt, Node, Sample, Grade)


@dataclass(frozen=True)
class Shard:
    """One job's share of a tree. Every table of it lists its rows in the order of `tasks()`."""

    config: Config
    tree: Tree
    index: int
    without: frozenset[str] = frozenset()  # tasks that have failed in an earlier job

    @property
    def layout(self) -> Layout:
        return Layout(self.config.output)

    def label(self, stage: str) -> str:
        part = f" {self.index + 1}/{self.config.shards}" if self.config.shards > 1 else ""
        return f"{stage} on {self.tree.name}{part}"

    def stage(self, name: str) -> Stage:
        return Plan(self.config).stage(self.tree, name)

    def stage_path(self, stage: str, table: StageTable) -> Path:
        return self.layout.stage_table(self.tree.name, stage, table, self.index)

    def tree_path(self, table: TreeTable) -> Path:
        return self.layout.tree_table(self.tree.name, table, self.index)

    def pair_path(self, pair_set: str, table: PairTable) -> Path:
        return self.layout.pair_table(self.tree.name, pair_set, table, self.index)

    def tasks(self) -> dict[str, Task]:
        """The runnable tasks, by id."""
        return self._sound_tasks if self.without else self._tasks

    def faults(self, stage: str, table: StageTable) -> dict[str, str]:
        """The tasks that the table lacks, with their causes."""
        path = faults_beside(self.stage_path(stage, table))
        return msgspec.json.decode(path.read_bytes(), type=dict[str, str]) if path.exists() else {}

    def prompts(self, stage: str) -> Iterator[Prompt]:
        return self._rows(stage, "prompts", Prompt)

    def nodes(self, stage: str) -> Iterator[Node]:
        return self._rows(stage, "nodes", Node)

    def samples(self, stage: str, *, tokens: bool = True) -> Iterator[Sample]:
        """Without `tokens`, ids and log-probabilities stay on disk, which is several times quicker."""
        without = () if tokens else ("token_ids", "logprobs", "segments")
        return self._rows(stage, "samples", Sample, without)

    def grades(self, stage: str) -> Iterator[Grade]:
        return self._rows(stage, "grades", Grade)

    def leaves(self) -> Iterator[Leaf]:
        return read_rows(self.tree_path("leaves"), Leaf, task_order=self._tasks)

    def credit(self) -> Iterator[Credit]:
        return read_rows(self.tree_path("credit"), Credit, task_order=self._tasks)

    def scores(self) -> Iterator[TaskScore]:
        return read_rows(self.tree_path("scores"), TaskScore, task_order=self._tasks)

    def pairs(self, pair_set: str) -> Iterator[Pair]:
        return read_rows(self.pair_path(pair_set, "pairs"), Pair, task_order=self._tasks)

    def pair_yield(self, pair_set: str) -> Iterator[PairYield]:
        return read_rows(self.pair_path(pair_set, "pair_yield"), PairYield)

    def _rows(
        self, stage: str, table: StageTable, kind: type[StageRow], without: tuple[str, ...] = ()
    ) -> Iterator[StageRow]:
        if not self.without.issuperset(lacking := self.faults(stage, table)):
            for each in self.config.stages:
                lacking |= self.faults(each.name, "grades")
            raise FaultyTasksError(lacking)
        rows = read_rows(self.stage_path(stage, table), kind, without=without, task_order=self._tasks)
        return (row for row in rows if row.task_id not in self.without) if self.without else rows

    @cached_property
    def _sound_tasks(self) -> dict[str, Task]:
        return {task_id: task for task_id, task in self._tasks.items() if task_id not in self.without}

    @cached_property
    def _tasks(self) -> dict[str, Task]:
        return {task.task_id: task for task in read_rows(self.layout.tasks, Task, where=self._holds)}

    def _holds(self, tasks: pa.RecordBatch) -> list[bool]:
        columns = (tasks[name].to_pylist() for name in ("task_id", "split", "excluded"))
        return [
            split == self.tree.split and not excluded and shard_of(task_id, self.config.shards) == self.index
            for task_id, split, excluded in zip(*columns, strict=True)
        ]


def shards(config: Config, tree: Tree) -> Iterator[Shard]:
    """One at a time, as each keeps its tasks in memory."""
    return (Shard(config, tree, index) for index in range(config.shards))


def model_files(config: Config, round_: Round, stage: str) -> ModelFiles:
    """The weights that the stage samples from in this round."""
    plan, model = Plan(config), config.models[config.stage(stage).model]
    if not (model.has_files or plan.trained_for(round_, stage)):
        return fetch_model(model, config.cache_folder)
    record = Layout(config.output).model_for(plan, round_, stage)
    return msgspec.json.decode(record.read_bytes(), type=ModelFiles)
