"""The reward as TRL's GRPOTrainer calls it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rollmill.core.config.grading import Grading
from rollmill.core.errors import InputError
from rollmill.core.task import Task
from rollmill.reward.scoring import grade_replies

Completion = str | Mapping[str, Any] | Sequence[Mapping[str, Any]]


class TaskRewarder:
    """Scores completions as the workflow does. It can be pickled, forked and called from any thread.

    Each task is graded under the settings of the run that it came from, unless `grading` replaces them.
    `jobs` is the number of queries run at once: by default one a core, up to 8.
    """

    def __init__(
        self, tasks: Iterable[Task], *, grading: Mapping[str, Any] | None = None, jobs: int | None = None
    ) -> None:
        self.__name__ = "execution_reward"  # trainers log a reward under its function's name
        self._jobs = jobs
        self._tasks: dict[str, Task] = {}
        for task in tasks:
            graded = replace(task, question="", evidence="", schema="", ready_prompt=None)  # small to pickle
            if grading:
                settings = Grading.model_validate_json(task.grading or "{}").model_dump() | dict(grading)
                graded = replace(graded, grading=Grading.model_validate(settings).model_dump_json())
            known = self._tasks.setdefault(task.task_id, graded)
            if (known.db_path, known.gold_sql, known.grading) != (
                task.db_path,
                task.gold_sql,
                graded.grading,
            ):
                raise InputError(f"Two tasks have the id '{task.task_id}' but are graded differently.")

    def __call__(
        self,
        prompts: object = None,
        completions: Sequence[Completion] | None = None,
        task_id: Sequence[str] | None = None,
        **other_columns: object,
    ) -> list[float]:
        if completions is None or task_id is None or isinstance(completions, str) or isinstance(task_id, str):
            raise InputError(
                "The reward needs the lists `completions` and `task_id`. Keep the data set's task_id column "
                "(in TRL, leave remove_unused_columns off)."
            )
        if len(completions) != len(task_id):
            raise InputError(f"The reward got {len(completions)} completions but {len(task_id)} task ids.")
        replies = [
            (self._task(str(one)), _text(reply)) for one, reply in zip(task_id, completions, strict=True)
        ]
        return [outcome.reward for outcome in grade_replies(replies, self._jobs)]

    def _task(self, task_id: str) -> Task:
        if (task := self._tasks.get(task_id)) is None:
            raise InputError(
                f"Unknown task '{task_id}': it is not among this reward's {len(self._tasks):,} tasks. "
                "Load the tasks from the run and split that the prompts came from."
            )
        if task.environment != "sql":
            raise InputError(f"Task '{task_id}' is a {task.environment} task, which one reply cannot answer.")
        if task.excluded:
            raise InputError(f"Task '{task_id}' cannot be graded ({task.excluded}).")
        return task


def _text(completion: Completion) -> str:
    """A string as it is, or the last thing that the assistant said."""
    if isinstance(completion, str):
        return completion
    messages = [completion] if isinstance(completion, Mapping) else completion
    if not isinstance(messages, Iterable) or not all(isinstance(message, Mapping) for message in messages):
        raise InputError(f"A completion must be text or a list of messages, not {completion!r:.80}.")
    said = [message.get("content") for message in messages if message.get("role", "assistant") == "assistant"]
    content = (said[-1] if said else None) or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
