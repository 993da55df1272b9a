"""GRPO's reward: the grade that the workflow would give the same reply."""

from collections.abc import Callable, Mapping
from typing import Any

from rollmill.core.errors import InfrastructureError
from rollmill.core.task import Task
from rollmill.environments.protocol import Environment

Reward = Callable[..., list[float]]


def execution_reward(environment: Environment, tasks: Mapping[str, Task], stop: tuple[str, ...]) -> Reward:
    def execution(completions: list[str], task_id: list[str], **_: Any) -> list[float]:
        attempts = [
            (tasks[each], environment.extract(_before_stop(reply, stop)))
            for each, reply in zip(task_id, completions, strict=True)
        ]
        outcomes = environment.grade(attempts)
        for each, outcome in zip(task_id, outcomes, strict=True):
            if outcome.status == "gold_error":
                raise InfrastructureError(
                    f"The gold query of task {each} passed the audit but fails now ({outcome.error}). "
                    "Check its database and `grading.timeout_s`, then run again to resume."
                )
        return [outcome.reward for outcome in outcomes]

    return execution


def _before_stop(reply: str, stop: tuple[str, ...]) -> str:
    return reply[: min((reply.index(each) for each in stop if each in reply), default=len(reply))]
