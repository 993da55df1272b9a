"""Spends what is left of a run's budget on the wishes that promise the most for their cost."""

import asyncio
import math
from collections.abc import Sequence

from rollmill.core.config.stages import Budget, Stage
from rollmill.core.ids import number
from rollmill.rollout.tree import TaskTree
from rollmill.rollout.undecided import Wish

CHARACTERS_PER_TOKEN = 3  # where a server counts none
FEWEST_GRANTED, SHARE_GRANTED = 256, 0.25  # at once: enough to fill an engine, few enough to be choosy

_PLACE = ("task_id", "stage", "path", "parent", "group_id", "sample_id", "extra")

_Waiting = tuple[TaskTree, list[Wish], "asyncio.Future[list[Wish]]"]


class Purse:
    """Decides only when every tree has ended or is waiting, so that timing has no say."""

    def __init__(self, budget: Budget, trees: int) -> None:
        self._budget, self._growing = budget, trees
        self.limit, self.spent = budget.limit, 0
        self._spent_by_task: dict[str, int] = {}
        self._waiting: list[_Waiting] = []
        self.refused = 0  # wishes that were left when the budget ran out

    async def grant(self, tree: TaskTree, wishes: list[Wish]) -> list[Wish]:
        """Some of the wishes, or none once no more can be paid for."""
        lengths = (
            math.ceil(len(each.text) / CHARACTERS_PER_TOKEN)
            if each.completion_tokens is None
            else each.completion_tokens
            for each in tree.samples.values()
        )
        cost = sum(lengths) if self._budget.tokens else len(tree.samples)
        self.spent += cost - self._spent_by_task.get(tree.task.task_id, 0)
        self._spent_by_task[tree.task.task_id] = cost
        granted: asyncio.Future[list[Wish]] = asyncio.get_running_loop().create_future()
        if wishes:
            self._waiting.append((tree, wishes, granted))
        else:
            granted.set_result([])
            self._growing -= 1
        if len(self._waiting) == self._growing:
            self._decide()
        return await granted

    def _decide(self) -> None:
        priced = [
            (self._most(tree.stages, wish), wish) for tree, wishes, _ in self._waiting for wish in wishes
        ]
        priced.sort(key=lambda each: (-each[1].promise / each[0], _lot(each[1])))
        left, chosen = self.limit - self.spent, set[Wish]()
        for cost, wish in priced:
            if cost <= left and len(chosen) < max(FEWEST_GRANTED, SHARE_GRANTED * len(priced)):
                left -= cost * (wish not in chosen)
                chosen.add(wish)
        waiting, self._waiting = self._waiting, []
        self.refused = 0 if chosen else self.refused + len(priced)
        for tree, wishes, granted in waiting:
            if (own := [wish for wish in wishes if wish in chosen]) or not chosen:
                granted.set_result(own)
            else:
                self._waiting.append((tree, wishes, granted))

    def _most(self, stages: Sequence[Stage], wish: Wish) -> int:
        """What it can cost at most, so that the budget is never passed.

        Asking with a lower limit would let more be in flight. But a reply that met that limit would have to
        be drawn again, which favours short replies.
        """
        total = 0
        for node in wish.nodes:
            depth, count = node.path.count("."), 1
            for at, stage in enumerate(stages[depth : None if wish.with_sequels else depth + 1]):
                count *= stage.k if at and not stage.paired_with else 1
                tokens = stage.turn_limit * stage.max_tokens
                tokens = min(tokens, (stage.many_turn and stage.max_episode_tokens) or tokens)
                total += count * (tokens if self._budget.tokens else 1)
        return total


def _lot(wish: Wish) -> int:
    """Breaks ties. The fields are named, so that a new column of `Node` cannot change what is drawn."""
    return number([{name: getattr(node, name) for name in _PLACE} for node in wish.nodes], wish.with_sequels)
