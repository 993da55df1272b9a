"""The example's adapter against the whole of the real collection."""

import json
import os
import runpy
import sys
from contextlib import redirect_stdout

import pytest

from rollmill import TaskRewarder, read_tasks
from support.project import CHECKOUT

FOLDER = os.environ.get("ROLLMILL_REASONING_GYM")  # as filled by `pip install --target FOLDER reasoning-gym`
pytestmark = [pytest.mark.opt_in, pytest.mark.skipif(not FOLDER, reason="ROLLMILL_REASONING_GYM is not set")]

ADAPTER = CHECKOUT / "examples/reasoning_gym/gym.py"
EXAMPLE_ANSWERS = ("possible_answer", "example_answer", "example_correct_answer")


def own_answer(task):
    metadata = task.target["metadata"]
    answers = [task.target["answer"], *map(metadata.get, EXAMPLE_ANSWERS)]
    answer = next((each for each in answers if each is not None), None)
    return json.dumps(answer) if isinstance(answer, dict) else answer


def test_each_data_sets_own_answer_scores_one_and_nonsense_does_not(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, FOLDER])
    monkeypatch.setattr(sys, "argv", ["gym.py", "2", "1"])
    with (path := tmp_path / "train.jsonl").open("w") as file, redirect_stdout(file):
        runpy.run_path(str(ADAPTER), run_name="__main__")
    tasks = read_tasks(path, environment={"class": f"{ADAPTER}:Gym", "trust_replies": True})
    families, reward = {task.family for task in tasks}, TaskRewarder(tasks, jobs=1)
    assert len(families) >= 105
    assert len(families - {task.family for task in read_tasks(path, environment=f"{ADAPTER}:Gym")}) == 9

    def right(answer_to):
        replies = [f"<answer>{answer_to(task)}</answer>" for task in tasks]
        return [score >= 1 for score in reward(completions=replies, task_id=[task.task_id for task in tasks])]

    failed = {task.family for task, is_right in zip(tasks, right(own_answer), strict=True) if not is_right}
    assert failed == {task.family for task in tasks if own_answer(task) is None} == {"boxnet", "rush_hour"}
    for nonsense in ("no idea", "", "{}", "null", "[[1]]"):
        assert not any(right(lambda task, nonsense=nonsense: nonsense))
