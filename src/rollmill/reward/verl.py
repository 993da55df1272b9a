"""The reward as verl calls it. Name this file in `reward.custom_reward_function.path`."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from rollmill.core.errors import InputError
from rollmill.core.soundness import floored
from rollmill.core.task import Task
from rollmill.environments.code_copy import located
from rollmill.environments.graders import Submission
from rollmill.environments.loader import Places, with_databases
from rollmill.prompts.replies import parse_reply
from rollmill.reward.rewarder import grade_replies
from rollmill.store.legacy import upgraded_task

_located = functools.cache(located)


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: str,
    extra_info: object = None,
    databases: Places | None = None,
    results: str | Path | None = None,
    **_: object,
) -> dict[str, float]:
    """verl trains on `score` and logs the rest. It needs the same keys for every reply.

    `databases` and `results` say where those are now, and come from verl's `reward_kwargs`.
    """
    (task,) = with_databases([_unpack(ground_truth)], databases, compares=False)
    if task.definition and results:
        task = replace(task, definition=_located(task.definition, task.environment, Path(results)))
    reply = parse_reply(solution_str, task.open_thought)
    (outcome,) = grade_replies([Submission(task, reply.content)])
    (score,) = floored([outcome.reward], [not (outcome.flags or reply.unfinished)])
    return {"score": score, "acc": float(outcome.correct), "executed": float(outcome.status == "ok")}


def _unpack(packed: str) -> Task:
    try:
        fields = msgspec.json.decode(packed, type=dict[str, Any])
        return msgspec.convert(upgraded_task(fields) | {"task_id": fields["task_id"]}, Task)
    except (msgspec.DecodeError, TypeError, KeyError) as error:
        raise InputError(
            f"This ground truth is not from rollmill's export/rl/train.parquet ({error}): {packed!r:.80}"
        ) from None
