"""The loop that grows a task's tree, and the window in which a job runs many of them at once."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from rollmill.core.config.stages import Stage
from rollmill.core.records import Node, Prompt
from rollmill.rollout.grade import StageGrader
from rollmill.rollout.sampler import Sampler
from rollmill.rollout.tree import TaskTree

BYTES_IN_FLIGHT = 300_000_000
LOOK_EVERY_S = 0.25


@dataclass(frozen=True)
class Level:
    """What grows one stage. A job that leaves grading to a later job has no grader."""

    stage: Stage
    branch: Callable[[TaskTree], tuple[list[Node], list[Prompt]]]
    sampler: Sampler
    grader: StageGrader | None


async def grow(tree: TaskTree, levels: Sequence[Level]) -> None:
    for level in levels:
        if level.stage.applies_to(tree.task.environment, tree.task.family):
            nodes, prompts = level.branch(tree)
            tree.add_level(level.stage, nodes, prompts)
            samples = await level.sampler.fill(tree, prompts)
            if level.grader:
                tree.add_grades(await level.grader.grade_soon(tree.task, samples))


async def grow_all(
    trees: Iterable[TaskTree],
    levels: Sequence[Level],
    finish: Callable[[TaskTree], None],
    changed: asyncio.Event,
    tick: Callable[[], None],
) -> None:
    """Starts a tree whenever the engines could use more work, and hands finished ones on in their order.

    `changed` is set when a request ends. `tick` is called every so often, whatever happens.
    """
    window = _Window()
    waiting = iter(trees)
    following = next(waiting, None)
    async with asyncio.TaskGroup() as group:
        while following or window.growing:
            changed.clear()
            while tree := window.take_finished():
                finish(tree)
            if following and window.has_room and not any(level.sampler.is_backlogged for level in levels):
                growth = group.create_task(grow(following, levels))
                growth.add_done_callback(lambda _: changed.set())
                window.add(following, growth)
                following = next(waiting, None)
                await asyncio.sleep(0)
            elif window.growing:
                with suppress(TimeoutError):
                    async with asyncio.timeout(LOOK_EVERY_S):
                        await changed.wait()
            tick()


class _Window:
    """The trees in memory. One that is still growing is taken to become as large as the finished ones."""

    def __init__(self) -> None:
        self.growing: deque[tuple[TaskTree, asyncio.Task[None]]] = deque()
        self._bytes = self._usual_bytes = 0.0

    @property
    def has_room(self) -> bool:
        return not self.growing or max(self._bytes, len(self.growing) * self._usual_bytes) < BYTES_IN_FLIGHT

    def add(self, tree: TaskTree, growth: asyncio.Task[None]) -> None:
        tree.on_growth = self._count
        self.growing.append((tree, growth))

    def take_finished(self) -> TaskTree | None:
        if not self.growing or not (growth := self.growing[0][1]).done() or growth.exception():
            return None
        tree, _ = self.growing.popleft()
        self._bytes -= tree.size
        self._usual_bytes += (tree.size - self._usual_bytes) / 16
        return tree

    def _count(self, size: int) -> None:
        self._bytes += size
