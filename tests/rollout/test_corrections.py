"""A file of corrected golds and dropped tasks, and probes, on a tree that is already sampled."""

import json

import pytest

from rollmill.core.errors import InputError
from support.cast import pipeline, spent
from support.project import Project, question
from support.task_files import write_jsonl


@pytest.fixture
def project(tmp_path, server):
    project = Project(tmp_path, **pipeline(server))
    project.write_questions("train", [question(n) | {"task_id": f"t{n}"} for n in range(1, 6)])
    project.settings["data"][0]["sample"] = 3
    project.grow()
    spent(server)
    return project


def correct(project, text):
    (project.folder / "fixes.csv").write_text(text)
    project.settings["audit"] = {"corrections": "fixes.csv"}
    project.grow()


def right_answers(project):
    grades = project.table("round0/train/stages/planner/grades/*")
    return {task: any(own["correct"]) for (task,), own in grades.group_by("task_id")}


def test_corrections_regrade_and_drop_without_sampling(project, server, capsys):
    changed, dropped, kept = before = sorted(right_answers(project))
    assert all(right_answers(project).values())
    unchosen = min({f"t{n}" for n in range(1, 6)} - set(before))
    correct(
        project,
        f"task_id,sql,drop\n{changed},SELECT 'other',no\n{dropped},,unclear\n{kept},,\n{unchosen},,yes\n",
    )
    assert spent(server) == {}
    assert right_answers(project) == {changed: False, kept: True}
    tasks = {row["task_id"]: row for row in project.table("tasks").to_dicts()}
    assert tasks[changed]["flags"] == ["corrected_gold"]
    assert tasks[changed]["shown"]["golds"] == ["SELECT 'other'"]
    assert tasks[dropped]["excluded"].startswith("dropped: unclear")
    said = capsys.readouterr().err
    assert "1 corrected, 1 dropped, 1 not among" in said and "1 of its rows give neither" in said


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("task_id,drop\nt9,yes\n", "line 2: no task has the id 't9'"),
        ("task_id,sql\nt1,SELECT 1\nt1,SELECT 2\n", "line 3: task 't1' is also corrected by .*line 2"),
    ],
)
def test_a_row_that_cannot_be_applied_stops_the_run(project, text, message):
    with pytest.raises(InputError, match=message):
        correct(project, text)


SUMS = """
from rollmill import Environment

class Sums(Environment):
    def score(self, task, answer):
        return float(answer == repr(task.target["answer"]))
"""


def own_project(folder, rows, replies):
    (folder / "sums.py").write_text(SUMS)
    (folder / "ask.jinja").write_text("{{ question }}")
    write_jsonl(folder / "replies.jsonl", [{"task_id": n, "reply": text} for n, text in enumerate(replies)])
    project = Project(
        folder,
        environments={"sums": {"class": "sums.py:Sums"}},
        models={"old": {"engine": "replay", "path": "replies.jsonl"}},
        stages=[{"name": "planner", "model": "old", "prompt": "ask.jinja", "environment": "sums", "k": 1}],
    )
    project.write_questions(
        "train", [{"task_id": n, "question": f"{n}?"} | row for n, row in enumerate(rows)]
    )
    return project


def test_a_cell_takes_the_type_of_the_target_that_it_corrects(tmp_path, capsys):
    before = [1.5, "7", [1], False, None, 45, 45, 23]
    cells = ["2", "007", '"[1, 2]"', "TRUE", "3", "40.0", "0.5", "23"]
    after = [2.0, "007", [1, 2], True, 3, 40, 0.5, 23]
    project = own_project(tmp_path, [{"answer": each} for each in before], map(repr, after))
    correct(project, "Task ID,Answer,drop\n" + "".join(f"{n},{cell},\n" for n, cell in enumerate(cells)))
    assert right_answers(project) == dict.fromkeys("01234567", True)
    assert "7 corrected" in capsys.readouterr().err
    with pytest.raises(InputError, match="line 2: `answer` is '1,5', which is not of the same type as 45"):
        correct(project, "task_id;answer\n5;1,5\n")
    with pytest.raises(InputError, match=r"12\.000, whose point could mark thousands"):
        correct(project, "task_id;answer\n5;12.000\n")


def test_messages_never_reach_a_model_as_python_prints_them(tmp_path):
    project = own_project(tmp_path, [{"prompt": [{"role": "user", "content": "Why?"}], "answer": 1}], ["1"])
    project.settings["data"][0]["fields"] = {"question": "prompt"}
    with pytest.raises(InputError, match=r"a list of messages .* `messages: question`"):
        project.grow()


def test_probes_sample_nothing(project, server):
    project.settings["grading"] = {"probes": 2, "suite": True}
    project.grow()
    assert spent(server) == {}
    assert project.table("round0/train/stages/planner/grades/*")["fragile"].drop_nulls().len() > 0


@pytest.mark.parametrize("seed", range(4))
def test_pairs_choose_the_sound_answer_and_reject_the_hard_coded_one(tmp_path, seed):
    sound, constant = "SELECT name FROM item ORDER BY -price LIMIT 1", "SELECT 'gear'"
    lucky = [f"SELECT name AS c{n} FROM item WHERE id = 3" for n in range(4)]
    project = Project(
        tmp_path,
        seed=seed,
        grading={"probes": 3},
        models={"old": {"engine": "replay", "path": "replies.jsonl"}},
        stages=[{"name": "planner", "model": "old", "prompt": "planner", "k": 6}],
        pairs=[{"name": "plain", "stage": "planner", "signal": "reward"}],
    )
    gold = "SELECT name FROM item ORDER BY price DESC LIMIT 1"
    project.write_questions("train", [question(1) | {"task_id": "t", "sql": gold}])
    rows = (json.dumps({"task_id": "t", "reply": each}) for each in [constant, *lucky, sound])
    (tmp_path / "replies.jsonl").write_text("\n".join(rows))
    project.grow()
    answers = dict(project.table("round0/train/stages/planner/grades/*").select("sample_id", "answer").rows())
    (pair,) = project.table("round0/train/pairs/plain/*").to_dicts()
    assert (answers[pair["chosen_id"]], answers[pair["rejected_id"]]) == (sound, constant)
