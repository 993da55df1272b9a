"""Scores with named parts, and what counts as correct."""

from contextlib import closing

import msgspec
import numpy as np
import pytest

from rollmill import Environment, read_tasks
from rollmill.core import progress
from rollmill.core.errors import UserCodeError
from rollmill.core.task import Task
from rollmill.environments.base import Setup
from rollmill.environments.graders import Grader, Submission
from rollmill.environments.loader import Definition
from support.project import CHECKOUT

TASK = Task(task_id="t", split="train", environment="own")


class Echo(Environment):
    def score(self, task, answer):
        return answer


class Batched(Environment):
    def score_batch(self, tasks, answers):
        return answers


@pytest.mark.parametrize("environment", [Echo, Batched])
def test_a_score_is_a_number_or_a_dict(environment):
    scores = [1, {"reward": 0.5}, {"reward": 0.7, "correct": np.True_, "style": np.float32(0.25)}]
    scores += [{"reward": 7, "correct": 0}, None]
    outcomes = environment().grade([(TASK, score) for score in scores])
    assert [(each.reward, each.correct, each.correct_assumed, dict(each.parts)) for each in outcomes] == [
        (1, True, True, {}),
        (0.5, False, True, {}),
        (0.7, True, False, {"style": 0.25}),
        (7, False, False, {}),
        (0, False, False, {}),
    ]


@pytest.mark.parametrize(
    ("score", "complaint"),
    [
        ({"score": 1}, r"include 'reward', and it gave \['score'\]"),
        ({"reward": 1, 2: 1}, "keys must be texts"),
        ({"reward": None}, "'reward' must be a finite number, and it gave None"),
        ({"reward": 1, "correct": 0.5}, "'correct' must be True or False, and it gave 0.5"),
        ({"reward": 1, "correct": "no"}, "'correct' must be True or False"),
        ({"reward": 1, "why": "Good."}, "'why' must be a finite number, and it gave 'Good.'"),
        ({"reward": 1, "style": float("nan")}, "'style' must be a finite number"),
    ],
)
def test_a_bad_dict_is_named(score, complaint):
    with pytest.raises(UserCodeError, match=complaint):
        Echo().grade([(TASK, score)])


def test_a_job_tells_how_far_grading_has_come(tmp_path, monkeypatch):
    (tmp_path / "rows.jsonl").write_text('{"question": "?", "answer": 7}')
    (task,) = read_tasks(tmp_path / "rows.jsonl", environment=f"{CHECKOUT}/examples/sums/maths.py:Maths")
    definition = msgspec.json.decode(task.definition, type=Definition)
    monkeypatch.setattr(progress, "share_position", (seen := []).append)
    with closing(Grader(task.environment, definition, Setup(cache=tmp_path / "cache"))) as grader:
        grader([Submission(task, reply) for reply in "123"])
    assert [each.done for each in seen if each.total == 3] == [0, 1, 2, 3]
