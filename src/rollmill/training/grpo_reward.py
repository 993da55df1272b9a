"""GRPO's reward: `TaskRewarder`, on replies that end where an engine would have ended them."""

from collections.abc import Callable, Iterable
from typing import Any

from rollmill.core.task import Task
from rollmill.reward import TaskRewarder

Reward = Callable[..., list[float]]


def execution_reward(tasks: Iterable[Task], stop: tuple[str, ...], jobs: int) -> Reward:
    rewarder = TaskRewarder(tasks, jobs=jobs)

    def execution(completions: list[str], task_id: list[str], **_: Any) -> list[float]:
        return rewarder(completions=[_before_stop(reply, stop) for reply in completions], task_id=task_id)

    return execution


def _before_stop(reply: str, stop: tuple[str, ...]) -> str:
    return reply[: min((reply.index(each) for each in stop if each in reply), default=len(reply))]
