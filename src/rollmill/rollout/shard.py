"""One job's share of a rollout set: the tables that earlier jobs wrote, its failed tasks, and its stop."""

import asyncio
import signal
from collections.abc import Coroutine, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import pyarrow as pa

from rollmill.core.config import Config
from rollmill.core.config.references import ancestors
from rollmill.core.config.stages import Stage
from rollmill.core.errors import MANY_FAULTS, FaultyTasksError, InfrastructureError, TaskFault
from rollmill.core.generation import ModelFiles
from rollmill.core.plan import Plan, RolloutSet, Round
from rollmill.core.progress import log, share_fault
from rollmill.core.records import Credit, Grade, Leaf, Node, Pair, PairYield, Prompt, Sample, TaskScore
from rollmill.core.task import Task
from rollmill.engines.fetching import fetch_model
from rollmill.engines.protocol import drop_requests
from rollmill.store.atomic import write_json
from rollmill.store.layout import Layout, PairTable, StageTable, TreeTable, faults_beside, remove_if_faulty
from rollmill.store.legacy import former_shard
from rollmill.store.tables import read_rows

StageRow = TypeVar("StageRow", Prompt, Node, Sample, Grade)


@dataclass(frozen=True)
class Shard:
    """One job's share of a tree. Every table of it lists its rows in the order of `tasks()`."""

    config: Config
    tree: RolloutSet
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
        """The runnable tasks by id, in the order in which they are sampled."""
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
        tasks = read_rows(self.layout.tasks, Task, where=self._holds)
        return {task.task_id: task for task in sorted(tasks, key=lambda task: task.sampling_order or 0)}

    def _holds(self, tasks: pa.RecordBatch) -> list[bool]:
        names = [
            name for name in ("task_id", "split", "excluded", "shard_place") if name in tasks.schema.names
        ]
        return [
            row["split"] == self.tree.split and not row["excluded"] and self._index_of(row) == self.index
            for row in tasks.select(names).to_pylist()
        ]

    def _index_of(self, row: dict[str, Any]) -> int:
        place, count = row.get("shard_place"), self.config.shards
        return former_shard(row["task_id"], count) if place is None else int(place * count)


def shards(config: Config, tree: RolloutSet) -> Iterator[Shard]:
    """One at a time, as each keeps its tasks in memory."""
    return (Shard(config, tree, index) for index in range(config.shards))


def model_files(config: Config, round_: Round, stage: str) -> ModelFiles:
    """The weights that the stage samples from in this round."""
    if not (plan := Plan(config)).trained_for(round_, stage):
        return fetched_files(config, config.stage(stage).model)
    record = Layout(config.output).model_for(plan, round_, stage)
    return msgspec.json.decode(record.read_bytes(), type=ModelFiles)


def fetched_files(config: Config, name: str) -> ModelFiles:
    """A model as it is configured, before any training."""
    if not config.models[name].has_files:
        return fetch_model(config.models[name], config.cache_folder)
    return msgspec.json.decode(Layout(config.output).fetched_model(name).read_bytes(), type=ModelFiles)


class Faults:
    """A task's own fault stops only that task. The run goes on with the others, and fails at its end.

    A table that lacks such tasks has a list of them beside it, which only the jobs of later stages read past.
    These are of one job, which writes `tables` of `stages`. Its `shard` lacks the tasks that failed before.
    """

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


def run_until_signalled(work: Coroutine[Any, Any, None]) -> None:
    """Turns signals into a cancellation, so engines stop and rows are kept. Only Ctrl-C drops requests."""

    async def main() -> None:
        task = asyncio.ensure_future(work)

        def stop(number: int) -> None:
            if number == signal.SIGINT:
                drop_requests()
            if not task.cancelling():
                task.cancel()

        hangs_up = signal.getsignal(signal.SIGHUP) == signal.SIG_DFL  # not under `nohup`
        for number in [signal.SIGTERM, signal.SIGINT] + [signal.SIGHUP] * hangs_up:
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
        await task

    try:
        asyncio.run(main())
    except asyncio.CancelledError:
        raise InfrastructureError(
            "Stopped from outside, as by Ctrl-C, a cancellation, a time limit or the end of its run."
        ) from None
    except ExceptionGroup as failures:
        first = first_of(failures)
        raise first from first.__cause__
