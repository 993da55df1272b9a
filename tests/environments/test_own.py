"""A user's environment, in a file of their own."""

import json
import pickle
import shutil
import subprocess
import sys
import textwrap

import pyarrow.parquet as pq
import pytest

import rollmill
from rollmill import Environment, TaskRewarder, load_tasks, read_tasks, run_in_sandbox
from rollmill.core.config import parse_config
from rollmill.core.errors import ConfigError, InputError, RollmillError, UserCodeError
from rollmill.dag.preflight import check_inputs
from rollmill.reward.verl import compute_score
from support.cast import spent
from support.exported import export
from support.project import CHECKOUT, Project, served
from support.repositories import needs_bubblewrap
from support.scripted_server import ScriptedServer

SUMS = [{"question": f"What is {n} + {n}?", "answer": f"Double it.\n#### {2 * n}"} for n in (1, 2, 3)]


def pupil(model, prompt, seed):
    """Of any four samples, two are right in different words, one is wrong and one has no number."""
    right = 2 * int(prompt.split("What is ")[1].split()[0])
    return [f"#### {right}", f"It is {right}.0", f"#### {right + 1}", "No idea."][seed % 4]


@pytest.fixture
def server():
    with ScriptedServer(pupil) as server:
        yield server


@pytest.fixture
def project(tmp_path, server, monkeypatch):
    for name in ("maths.py", "solve.jinja"):
        shutil.copy(CHECKOUT / "examples/gsm8k" / name, tmp_path)
    stage = {"name": "solver", "model": "m", "prompt": "solve.jinja", "environment": "maths", "k": 4}
    project = Project(tmp_path, train=0, models={"m": served(server)}, stages=[stage])
    for split, rows in {"train": SUMS[:2], "test": SUMS[2:]}.items():
        project.write_questions(split, rows)
        project.settings["data"].append({"split": split, "path": f"{split}.jsonl", "environment": "maths"})
    project.settings["environments"] = {"maths": {"class": "maths.py:Maths", "mark": "####"}}
    project.settings["pairs"] = [{"name": "solver", "stage": "solver"}]
    monkeypatch.chdir(tmp_path)
    return project


def with_class(project, body):
    (project.folder / "own.py").write_text(
        "import rollmill\nclass Own(rollmill.Environment):\n" + textwrap.indent(textwrap.dedent(body), "    ")
    )
    project.settings["environments"]["maths"] = {"class": "own.py:Own"}
    return project


def test_from_a_mapping_to_results_and_an_edit_regrades_without_sampling(project, server):
    results = rollmill.run(project.settings | {"fuse": True}, cores=2)
    scores = results.sql("SELECT accuracy, vote FROM scores WHERE split = 'test'").rows()
    assert scores == [(0.5, True)]
    assert len(project.lines("export/round0/pairs/solver.jsonl")) == 4
    assert "Double it" in (project.results / "report.html").read_text()
    assert "Double it" not in json.dumps(server.requests)
    assert spent(server) == {"model": 12}

    source = project.folder / "maths.py"
    source.write_text(source.read_text().replace("answer == self", "answer != self"))
    results = rollmill.run(project.settings | {"fuse": True}, cores=2)
    assert results.sql("SELECT avg(accuracy) FROM scores").item() == 0.25
    assert spent(server) == {}


def test_both_trainers_rewards_work_in_another_process_and_folder(project, tmp_path_factory):
    export(project)
    task = load_tasks("results")[0]
    assert (task.inputs, task.target) == ({"question": SUMS[0]["question"]}, {"answer": SUMS[0]["answer"]})
    program = (
        "import pickle, sys; print(pickle.load(sys.stdin.buffer)(None, ['2', '3', ''], sys.argv[1:] * 3))"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, task.task_id],
        input=pickle.dumps(TaskRewarder([task])),
        cwd=tmp_path_factory.mktemp("elsewhere"),
        capture_output=True,
    )
    assert done.stdout.strip() == b"[1.0, 0.0, 0.0]", done.stderr
    truth = pq.read_table("results/export/rl/train.parquet").to_pylist()[0]["reward_model"]["ground_truth"]
    assert [compute_score("", reply, truth)["score"] for reply in ("#### 2", "<think>2")] == [1, 0]


def test_a_later_stage_sees_the_answer_and_its_feedback(project):
    with_class(
        project,
        """
        def score_batch(self, tasks, answers):
            return [len(answer) > 7 for answer in answers]
        def feedback(self, task, answer):
            return f"{len(answer)} letters"
    """,
    )
    (project.folder / "again.jinja").write_text("{{ question }} {{ draft.answer }} has {{ draft.feedback }}")
    project.settings["stages"].append(
        project.settings["stages"][0] | {"name": "again", "prompt": "again.jinja"}
    )
    project.grow()
    assert any(
        "No idea. has 8 letters" in text for text in project.table("*/train/stages/again/prompts/*")["text"]
    )
    assert project.table("*/train/stages/solver/grades/*")["reward"].mean() == 0.5


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("return 1 / 0", r"Own.score failed on task '\w+', at .*own.py, line 4: ZeroDivisionError"),
        ("raise SystemExit(0)", r"own.py, line 4: SystemExit"),
        ("return float('nan')", r"task '\w+', at .*own.py, line 3: .*finite number, and it gave nan"),
        ("return '1'", "finite number, and it gave '1'"),
        ("pass", "finite number, and it gave None"),
        (
            "__import__('re').match('(a+)+$', 'a' * 99 + 'b')",
            r"task '\w+', at .*own.py, line 4: .* after 1 s",
        ),
        ("__import__('os')._exit(3)", r"task '\w+': its process ended with status 3"),
    ],
)
def test_a_fault_in_score_is_named_and_never_a_zero(project, body, complaint):
    with_class(project, f"def score(self, task, answer):\n    {body}")
    project.settings |= {"grading": {"timeout_s": 1}, "fuse": True}
    with pytest.raises(UserCodeError, match=complaint):
        project.grow()
    assert not list(project.results.glob("**/grades/*.parquet"))


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        ({"class": "maths.py"}, "name it as `file.py:Class`"),
        ({"class": "math.py:Maths"}, "math.py does not exist"),
        ({"class": "maths.py:Math"}, "no class 'Math'. Did you mean 'Maths'"),
        ({"class": "no_such_module:Maths"}, "cannot be loaded: ModuleNotFoundError"),
        ({"class": "pathlib:Path"}, "must subclass rollmill.Environment"),
        ({"class": "rollmill:Environment"}, "needs `score"),
        ({"class": "maths.py:Maths", "marc": "#"}, "unexpected keyword argument 'marc'"),
    ],
)
def test_a_wrong_entry_is_refused_before_any_job(project, entry, complaint):
    with pytest.raises(RollmillError, match=complaint):
        check_inputs(parse_config(project.settings | {"environments": {"maths": entry}}))


def test_a_template_cannot_name_the_target(project):
    (project.folder / "solve.jinja").write_text("{{ question }} {% if false %}{{ answer }}{% endif %}")
    with pytest.raises(ConfigError, match="unknown variable 'answer'. Templates never see the target"):
        rollmill.run(project.settings)


def test_a_stage_that_forgot_its_environment_is_told(project):
    del project.settings["stages"][0]["environment"]
    with pytest.raises(ConfigError, match="no stage has `environment: maths`"):
        parse_config(project.settings)


def test_rows_can_be_reshaped_and_audited_by_a_class_that_has_no_file(tmp_path, capsys):
    class Capitals(Environment):
        inputs = ("country",)

        def read(self, row):
            return {"country": row["pair"].split(":")[0], "city": row["pair"].split(":")[1], **row}

        def audit(self, tasks):
            from dataclasses import replace

            return [
                task if task.target["city"] else replace(task, excluded="no_city: blank") for task in tasks
            ]

        def score(self, task, answer):
            return answer == task.target["city"]

    (path := tmp_path / "pairs.csv").write_text("pair,country\nPeru:Lima,Peru\nNauru:,Nauru\n")
    (task,) = read_tasks(path, environment=Capitals)
    assert "1 of 2 tasks cannot run" in capsys.readouterr().err
    assert TaskRewarder([task])(completions=["Lima", "Cusco"], task_id=[task.task_id] * 2) == [1, 0]


def test_a_row_without_an_input_names_its_line_and_the_way_out(project):
    project.write_questions("other", [{"question": "Fine?", "answer": "1"}, {"problem": "?", "answer": "1"}])
    with pytest.raises(InputError, match="line 2: no `question`.*`fields`"):
        read_tasks("other.jsonl", environment="maths.py:Maths")
    project.write_questions("other", [{"problem": {"text": "?"}, "answer": "1"}])
    (task,) = read_tasks("other.jsonl", environment="maths.py:Maths", fields={"question": "problem.text"})
    assert task.inputs == {"question": "?"}


def test_a_question_that_is_also_held_out_is_not_trained_on(project):
    project.write_questions("test", SUMS[1:])
    project.grow()
    assert project.table("tasks")["trainable"].to_list() == [True, False, False, False]


def test_sql_tasks_need_no_run(tmp_path):
    Project(tmp_path)
    tasks = read_tasks(tmp_path / "train.jsonl", databases=tmp_path / "databases", grading={"rule": "spider"})
    assert "CREATE TABLE" in tasks[0].inputs["schema"] and "golden" not in str(tasks[0].inputs)
    assert TaskRewarder(tasks)(completions=["SELECT 2.5"] * 2, task_id=[task.task_id for task in tasks]) == [
        1,
        0,
    ]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["databases", "train.jsonl"]


@needs_bubblewrap
def test_model_written_code_runs_in_the_sandbox(tmp_path):
    code = f"import os; print(os.path.exists({str(tmp_path)!r}))"
    result = run_in_sandbox("python main.py", {"main.py": code})
    assert (result.succeeded, result.output) == (True, "False\n")
    assert run_in_sandbox("sleep 9", timeout_s=0.2).ending == "timeout"


def test_every_gsm8k_solution_scores_one_and_a_neighbours_rarely_does(shared_data):
    tasks = read_tasks(
        shared_data / "gsm8k/test.jsonl", environment=f"{CHECKOUT}/examples/gsm8k/maths.py:Maths"
    )
    solutions, ids = [task.target["answer"] for task in tasks], [task.task_id for task in tasks]
    reward = TaskRewarder(tasks)
    assert reward(completions=solutions, task_id=ids) == [1] * 1319
    assert sum(reward(completions=solutions[1:], task_id=ids[:-1])) < 40
