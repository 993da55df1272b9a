"""One task's rollouts in memory."""

import itertools
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Generic, TypeVar

import msgspec

from rollmill.core.config.stages import Stage
from rollmill.core.errors import InputError
from rollmill.core.generation import Segment
from rollmill.core.records import Credit, Grade, Leaf, Node, Pair, Prompt, Sample, TaskScore, slot
from rollmill.core.task import Task
from rollmill.rollout.shard import Shard

OfTask = TypeVar("OfTask", Prompt, Node, Sample, Grade, Credit, Leaf, Pair, TaskScore)

ROW_BYTES = 600  # what a small record takes in memory
_packed_tokens = msgspec.msgpack.Decoder(tuple[list[int] | None, list[float] | None, list[Segment] | None])


@dataclass
class TaskTree:
    task: Task
    stages: list[Stage] = field(default_factory=list)  # those grown so far, from the root down
    levels: list[dict[str, Node]] = field(default_factory=list)  # each stage's nodes by path
    prompts: dict[str, Prompt] = field(default_factory=dict)  # by group, of the stages that this job grows
    samples: dict[str, Sample] = field(default_factory=dict)  # without their tokens
    slots: dict[str, str] = field(default_factory=dict)  # the id of the sample in each
    grades: dict[str, Grade] = field(default_factory=dict)
    selector: Stage | None = None  # it joins every branch, and so is no level
    matches: dict[str, Node] = field(default_factory=dict)  # its nodes by path, as they were played
    size: int = 0  # roughly, in bytes
    on_growth: Callable[[int], None] | None = None
    _tokens: dict[str, bytes] = field(default_factory=dict)

    def add_nodes(self, stage: Stage, nodes: Iterable[Node], prompts: Sequence[Prompt] = ()) -> None:
        """A stage that is new to the tree becomes its deepest level."""
        if stage.selects:
            self.selector, level = stage, self.matches
        else:
            if stage.name not in (names := [each.name for each in self.stages]):
                self.stages.append(stage)
                self.levels.append({})
            level = self.levels[[*names, stage.name].index(stage.name)]
        before, new = len(level), [each for each in prompts if each.group_id not in self.prompts]
        level.update((node.path, node) for node in nodes)
        self.prompts.update((prompt.group_id, prompt) for prompt in new)
        self._grown(ROW_BYTES * (len(level) - before) + sum(2 * sys.getsizeof(each.text) for each in new))

    def add_sample(self, sample: Sample) -> None:
        """Tokens are packed until they are written, since as lists they take ten times the memory or more."""
        tokens = b""
        if sample.token_ids is not None or sample.segments is not None:
            tokens = msgspec.msgpack.encode((sample.token_ids, sample.logprobs, sample.segments))
            tokens = self._tokens[sample.sample_id] = (
                zlib.compress(tokens, 1) if sample.turns is not None else tokens
            )
            sample = replace(sample, token_ids=None, logprobs=None, segments=None)
        self.samples[sample.sample_id], self.slots[sample.slot] = sample, sample.sample_id
        texts = [sample.text, *(turn.content for turn in sample.turns or ())]
        self._grown(2 * ROW_BYTES + len(tokens) + sum(map(sys.getsizeof, texts)))

    def filled(self, nodes: Iterable[Node]) -> list[Node]:
        """The nodes, with their samples' ids in place of the slots."""
        return [replace(e, sample_id=self.slots.get(e.sample_id or "", e.sample_id)) for e in nodes]

    def add_grades(self, grades: Iterable[Grade]) -> None:
        self.grades.update((grade.sample_id, grade) for grade in grades)

    def nodes_of(self, stage: str) -> list[Node]:
        levels = (*self.levels, self.matches)
        return [node for level in levels for node in level.values() if node.stage == stage]

    def samples_of(self, stage: str) -> list[Sample]:
        """In the order of their prompts and indices, whichever came first."""
        order = {group_id: position for position, group_id in enumerate(self.prompts)}
        own = (sample for sample in self.samples.values() if sample.stage == stage)
        return sorted(own, key=lambda sample: (order[sample.group_id], sample.index))

    def with_tokens(self, sample: Sample) -> Sample:
        if (packed := self._tokens.get(sample.sample_id)) is None:
            return sample
        packed = packed if sample.turns is None else zlib.decompress(packed)
        token_ids, logprobs, segments = _packed_tokens.decode(packed)
        return replace(sample, token_ids=token_ids, logprobs=logprobs, segments=segments)

    def _grown(self, size: int) -> None:
        self.size += size
        if self.on_growth:
            self.on_growth(size)

    def lineage(self, node: Node) -> list[Node]:
        """The way from the root to the node: one for each stage."""
        lineage = [node]
        for level in reversed(self.levels[: node.path.count(".")]):
            lineage.insert(0, level[lineage[0].parent or ""])
        return lineage


def extra_node(sibling: Node, index: int) -> Node:
    """The node of an extra sample in the same group, below the same parent."""
    assert sibling.group_id
    return Node(
        task_id=sibling.task_id,
        stage=sibling.stage,
        path=f"{sibling.parent}.{index}" if sibling.parent else str(index),
        parent=sibling.parent,
        group_id=sibling.group_id,
        sample_id=slot(sibling.group_id, index),
        extra=True,
    )


class ByTask(Generic[OfTask]):
    """Hands out a stream of rows task by task, so that no table need fit in memory."""

    def __init__(self, rows: Iterable[OfTask]) -> None:
        self._runs: Iterator[tuple[str, Iterator[OfTask]]] = itertools.groupby(rows, attrgetter("task_id"))
        self._next: tuple[str, Iterator[OfTask]] | None = next(self._runs, None)
        self._passed: set[str] = set()

    def take(self, task_id: str) -> list[OfTask]:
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
            own_nodes, own_samples, own_grades = (
                nodes.take(task_id),
                samples.take(task_id),
                grades.take(task_id),
            )
            if stage.applies_to(task.environment, task.family):
                tree.add_nodes(stage, own_nodes)
                for sample in own_samples:
                    tree.add_sample(sample)
                tree.add_grades(own_grades)
        yield tree
