"""All that grading a task needs, as one string that can travel in a trainer's data set."""

import msgspec

from rollmill.core.config.grading import Grading
from rollmill.core.errors import InputError
from rollmill.core.task import Task


class _GroundTruth(msgspec.Struct):
    task_id: str
    db_path: str | None
    gold_sql: str | None
    grading: dict[str, object]
    open_thought: str = ""


def pack(task: Task, grading: Grading) -> str:
    truth = _GroundTruth(
        task.task_id, task.db_path, task.gold_sql, grading.model_dump(mode="json"), task.open_thought
    )
    return msgspec.json.encode(truth).decode()


def unpack(packed: str) -> Task:
    """A task that can be graded, and no more: it has no question."""
    try:
        truth = msgspec.json.decode(packed, type=_GroundTruth)
    except (msgspec.DecodeError, TypeError) as error:
        raise InputError(
            f"This ground truth is not from rollmill's export/rl/train.parquet ({error}): {packed!r:.80}"
        ) from None
    return Task(
        task_id=truth.task_id,
        split="",
        family="",
        question="",
        db_path=truth.db_path,
        gold_sql=truth.gold_sql,
        grading=msgspec.json.encode(truth.grading).decode(),
        open_thought=truth.open_thought,
    )
