"""The loop that grows a task's tree, and how a job runs many of them at once."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Protocol

from rollmill.core.config.stages import Stage
from rollmill.core.errors import TaskFault
from rollmill.core.records import Node, Sample
from rollmill.engines.in_flight import announcing_wait
from rollmill.rollout.faults import Faults
from rollmill.rollout.grade import StageGrader
from rollmill.rollout.knockout import grade_choices
from rollmill.rollout.render import Branch, knockout_rounds
from rollmill.rollout.sampler import Sampler
from rollmill.rollout.tree import TaskTree
from rollmill.rollout.undecided import Wish
from rollmill.rollout.window import Window

LOOK_EVERY_S = 0.25
ON_TRIAL, TO_PASS = 8, 4  # trees at once, until so many have come through a user's code


class Undecided(Protocol):
    async def __call__(self, tree: TaskTree) -> list[Wish]: ...

    async def withdraw(self, tree: TaskTree) -> None:
        """The tree has failed, so nobody should wait for its wishes."""


@dataclass(frozen=True)
class Level:
    """What grows one stage. A job that leaves grading to a later job grades only trees on trial."""

    stage: Stage
    branch: Branch
    sampler: Sampler
    grader: StageGrader | None
    count: Callable[[TaskTree, Sequence[Sample]], None] = lambda tree, samples: None
    trial_grader: StageGrader | None = None


class Trial:
    """Holds a job to a few trees until some are sound, so that a typo in a user's code buys little."""

    def __init__(self, *, is_needed: bool) -> None:
        self.unproven, self._to_pass = 0, TO_PASS * is_needed

    @property
    def is_over(self) -> bool:
        return self._to_pass <= 0

    @property
    def has_room(self) -> bool:
        return self.is_over or self.unproven < ON_TRIAL

    @contextmanager
    def of(self, levels: Sequence[Level]) -> Iterator[Sequence[Level]]:
        self.unproven += 1
        try:
            yield levels if self.is_over else [replace(e, grader=e.grader or e.trial_grader) for e in levels]
            self._to_pass -= bool(levels)
        finally:
            self.unproven -= 1


async def grow(tree: TaskTree, levels: Sequence[Level], undecided: Undecided, trial: Trial) -> None:
    levels = [level for level in levels if level.stage.applies_to(tree.task.environment, tree.task.family)]
    branching = [level for level in levels if not level.stage.selects]
    try:
        with trial.of(branching) as checked:
            await _descend(tree, checked, None, [])
        while wishes := await undecided(tree):
            await _descend(tree, branching, [], wishes)
    except* TaskFault:
        await undecided.withdraw(tree)
        raise
    for level in (each for each in levels if each.stage.selects):
        for nodes, prompts in knockout_rounds(tree, level.stage, level.branch):
            samples = await level.sampler.fill(tree, prompts)
            tree.add_grades(grade_choices(tree, nodes))
            level.count(tree, samples)


async def _descend(
    tree: TaskTree, levels: Sequence[Level], parents: Sequence[Node] | None, wishes: Sequence[Wish]
) -> None:
    """Gives each stage its first `k` below the new nodes above it, and the extra samples that are wished."""
    for level in levels:
        nodes, prompts = level.branch(tree, parents)
        wished = [(node, wish) for wish in wishes for node in wish.nodes if node.stage == level.stage.name]
        parents = [*nodes, *dict.fromkeys(node for node, wish in wished if wish.with_sequels)]
        tree.add_nodes(level.stage, parents, prompts)
        extras = [replace(tree.prompts[node.group_id or ""], indices=[node.index]) for node, _ in wished]
        samples = await level.sampler.fill(tree, [*prompts, *extras])
        if level.grader:
            tree.add_grades(await level.grader.grade_soon(tree.task, samples))
        level.count(tree, samples)


async def grow_all(
    trees: Iterable[TaskTree],
    levels: Sequence[Level],
    undecided: Undecided,
    finish: Callable[[TaskTree], None],
    changed: asyncio.Event,
    tick: Callable[[], None],
    faults: Faults,
    trial: Trial,
    *,
    all_at_once: bool = False,
) -> None:
    """Starts a tree whenever the engines could use more work, and hands the sound ones on in their order.

    `changed` is set when a request ends. `tick` is called every so often, whatever happens.
    `all_at_once` is for trees that wait for each other, and lifts the bound on memory.
    """
    window = Window([level.stage for level in levels], faults.shard.config.output)
    waiting = iter(trees)
    following = next(waiting, None)

    async def attempt(tree: TaskTree, position: int) -> None:
        with faults.trying(tree.task.task_id):
            await grow(tree, levels, undecided, trial)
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
                    and trial.has_room
                    and (all_at_once or window.has_room)
                    and not any(level.sampler.is_backlogged for level in levels)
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
