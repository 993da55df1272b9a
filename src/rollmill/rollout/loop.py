"""The loop that grows a task's tree, and how a job runs many of them at once."""

import asyncio
import pickle
import tempfile
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from io import BufferedRandom
from pathlib import Path
from typing import Protocol

from rollmill.core.config.stages import Stage
from rollmill.core.records import Node, Prompt, Sample
from rollmill.engines.protocol import announcing_wait
from rollmill.rollout.extra_draws import Allocator, SampleRequest
from rollmill.rollout.grade import StageGrader
from rollmill.rollout.render import Branch
from rollmill.rollout.shard import Faults
from rollmill.rollout.tournament import grade_choices
from rollmill.rollout.tree import TaskTree
from rollmill.store.atomic import writing_in

LOOK_EVERY_S = 0.25
CANARIES, TO_PASS = 8, 4  # trees at once, until so many have come through a user's code
GROWING_BYTES, FINISHED_BYTES = 300_000_000, 50_000_000
TOKEN_BYTES = 17  # its text, its id and its log-probability


class Source(Protocol):
    """Where a stage's samples come from."""

    @property
    def is_backlogged(self) -> bool: ...

    async def fill(self, tree: TaskTree, prompts: Sequence[Prompt]) -> list[Sample]:
        """Adds the samples that the tree lacks, and returns those that are to be graded."""


@dataclass(frozen=True)
class Level:
    """What grows one stage. Unless its grades are read, only canaries are graded."""

    stage: Stage
    branch: Branch
    source: Source
    grader: StageGrader | None
    is_graded: bool = True
    count: Callable[[TaskTree, Sequence[Sample]], None] = lambda tree, samples: None


class Canaries:
    """Holds a job to a few trees until some are sound, so that a typo in a user's code buys little."""

    def __init__(self, *, are_needed: bool = False) -> None:
        self._unproven, self._to_pass = 0, TO_PASS * are_needed

    @property
    def has_room(self) -> bool:
        return self._to_pass <= 0 or self._unproven < CANARIES

    @contextmanager
    def checking(self, levels: Sequence[Level]) -> Iterator[Sequence[Level]]:
        self._unproven += 1
        try:
            yield [replace(level, is_graded=True) for level in levels] if self._to_pass > 0 else levels
            self._to_pass -= bool(levels)
        finally:
            self._unproven -= 1


async def grow(
    tree: TaskTree,
    levels: Sequence[Level],
    more: Callable[[TaskTree], Awaitable[Sequence[SampleRequest]]],
    canaries: Canaries,
) -> None:
    """The first `k` of every stage, then the samples that `more` asks for, then a selector's matches."""
    levels = [level for level in levels if level.stage.applies_to(tree.task.environment, tree.task.family)]
    branching = [level for level in levels if not level.stage.selects]
    with canaries.checking(branching) as checked:
        await _descend(tree, checked, None, [])
    while requests := await more(tree):
        await _descend(tree, branching, [], requests)
    for level in (each for each in levels if each.stage.selects):
        while (matches := level.branch(tree, None))[0]:
            nodes, prompts = matches
            nodes, samples = await _fill(tree, level, nodes, prompts)
            drawn = {sample.sample_id for sample in samples}
            tree.add_grades(grade_choices(tree, (node for node in nodes if node.sample_id in drawn)))
            level.count(tree, samples)


async def _descend(
    tree: TaskTree, levels: Sequence[Level], parents: Sequence[Node] | None, requests: Sequence[SampleRequest]
) -> None:
    """Gives each stage its first `k` below the new nodes above it, and the requested extra samples."""
    for level in levels:
        nodes, prompts = level.branch(tree, parents)
        requested = [
            (node, request)
            for request in requests
            for node in request.nodes
            if node.stage == level.stage.name
        ]
        parents = [*nodes, *dict.fromkeys(node for node, request in requested if request.with_descendants)]
        parents, samples = await _fill(tree, level, parents, prompts, [node for node, _ in requested])
        if level.grader and level.is_graded:
            tree.add_grades(await level.grader.grade_soon(tree.task, samples))
        level.count(tree, samples)


async def _fill(
    tree: TaskTree, level: Level, nodes: Sequence[Node], prompts: Sequence[Prompt], extra: Sequence[Node] = ()
) -> tuple[list[Node], list[Sample]]:
    """Adds the nodes with their samples, and the samples of the `extra` ones."""
    tree.add_nodes(level.stage, nodes, prompts)
    extras = [replace(tree.prompts[node.group_id or ""], indices=[node.index]) for node in extra]
    samples = await level.source.fill(tree, [*prompts, *extras])
    tree.add_nodes(level.stage, filled := tree.filled(nodes))
    return filled, samples


async def grow_all(
    trees: Iterable[TaskTree],
    levels: Sequence[Level],
    allocator: Allocator,
    finish: Callable[[TaskTree], None],
    changed: asyncio.Event,
    tick: Callable[[], None],
    faults: Faults,
    canaries: Canaries,
) -> None:
    """Starts a tree whenever the engines could use more work, and hands the sound ones on in their order.

    `changed` is set when a request ends. `tick` is called every so often, whatever happens.
    Under a budget the trees wait for each other, which lifts the bound on memory.
    """
    window = Window([level.stage for level in levels], faults.shard.config.output)
    waiting = iter(trees)
    following = next(waiting, None)

    async def attempt(tree: TaskTree, position: int) -> None:
        with faults.trying(tree.task.task_id):
            await grow(tree, levels, allocator.grant, canaries)
        allocator.end(tree)
        window.set_aside(tree, position)
        changed.set()

    with closing(window):
        async with asyncio.TaskGroup() as group, announcing_wait():
            while following or not window.is_empty:
                changed.clear()
                # One at a time, so that the engines are served while a long queue is written.
                if (tree := window.take_next()) and tree.task.task_id not in faults.causes:
                    finish(tree)
                if (
                    following
                    and canaries.has_room
                    and (allocator.budget or window.has_room)
                    and not any(level.source.is_backlogged for level in levels)
                ):
                    faults.start_another()
                    group.create_task(attempt(following, window.add(following)))
                    following = next(waiting, None)
                elif not tree:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(LOOK_EVERY_S):
                            await changed.wait()
                await asyncio.sleep(0)
                tick()


class Window:
    """The trees that are started and not yet written, within a bound on memory.

    They leave in the order in which they came. Those that finish behind a slow one wait in `folder`.
    """

    def __init__(self, stages: Sequence[Stage], folder: Path) -> None:
        self._stages, self._folder = stages, folder
        self._started = self._ended = self._taken = 0
        self._growing_bytes = self._finished_bytes = 0
        self._usual_bytes = 0.0
        self._finished: dict[int, TaskTree] = {}
        self._on_disk: dict[int, BufferedRandom] = {}

    @property
    def is_empty(self) -> bool:
        return self._taken == self._started

    @property
    def has_room(self) -> bool:
        """A growing tree is taken to become as large as the finished ones."""
        expected = (self._started - self._ended) * self._usual_bytes
        return max(self._growing_bytes, expected) < GROWING_BYTES

    def add(self, tree: TaskTree) -> int:
        """Returns its position."""
        if not self._ended:
            self._usual_bytes = max(self._usual_bytes, self._with_longest_replies(tree))
        tree.on_growth = self._count
        self._count(tree.size)
        self._started += 1
        return self._started - 1

    def set_aside(self, tree: TaskTree, position: int) -> None:
        """The tree has finished."""
        tree.on_growth = None
        self._count(-tree.size)
        self._ended += 1
        self._usual_bytes += (tree.size - self._usual_bytes) / min(self._ended + 1, 16)
        self._finished[position] = tree
        self._finished_bytes += tree.size
        if self._finished_bytes > FINISHED_BYTES:
            self._spill()

    def take_next(self) -> TaskTree | None:
        """None while it is still growing."""
        if tree := self._finished.pop(self._taken, None):
            self._finished_bytes -= tree.size
        elif file := self._on_disk.pop(self._taken, None):
            tree = pickle.load(file)
            if not file.peek(1):
                file.close()
        self._taken += tree is not None
        return tree

    def close(self) -> None:
        for file in set(self._on_disk.values()):
            with suppress(OSError):  # a full disk refuses the last bytes again
                file.close()

    def _spill(self) -> None:
        """The file has no name, so even a killed job leaves nothing behind."""
        with writing_in(self._folder):
            file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            for position in sorted(self._finished):
                pickle.dump(self._finished.pop(position), file)
                self._on_disk[position] = file
            file.seek(0)
        self._finished_bytes = 0

    def _with_longest_replies(self, tree: TaskTree) -> int:
        size, samples = tree.size, len(tree.levels[-1]) if tree.levels else 1
        for stage in (each for each in self._stages if not each.selects):
            samples *= 1 if stage.paired_with else stage.k
            size += samples * stage.max_tokens * TOKEN_BYTES
        return size

    def _count(self, size: int) -> None:
        self._growing_bytes += size
