"""All that grading a task needs, as one string that can travel in a trainer's data set."""

from dataclasses import replace
from typing import Any

import msgspec

from rollmill.core.errors import InputError
from rollmill.core.task import Task

_BLANKS = {"split": "", "family": "", "question": ""}


def for_grading(task: Task) -> Task:
    """Without the text that only a prompt or a report needs. A user's `score` may read the question."""
    question = task.question if task.definition else ""
    unprompted = replace(task, question=question, evidence="", schema="", ready_prompt=None)
    return replace(unprompted, source="", reply_keys=[], gold_result=None, gold_columns_kept=None)


def pack(task: Task) -> str:
    fields = {name: value for name, value in msgspec.to_builtins(for_grading(task)).items() if value}
    return msgspec.json.encode(fields | {"grading": msgspec.Raw(task.grading or "{}")}).decode()


def unpack(packed: str) -> Task:
    try:
        fields = msgspec.json.decode(packed, type=dict[str, Any])
        grading = msgspec.json.encode(fields.get("grading", {})).decode()
        return msgspec.convert(_BLANKS | fields | {"grading": grading}, Task)
    except (msgspec.DecodeError, TypeError) as error:
        raise InputError(
            f"This ground truth is not from rollmill's export/rl/train.parquet ({error}): {packed!r:.80}"
        ) from None
