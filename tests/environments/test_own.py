"""A user's environment, in a file of their own."""

import json
import pickle
import re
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
from rollmill.report import Results
from rollmill.report.statistics import Cluster, accuracy_interval
from rollmill.reward.verl import compute_score
from support.cast import by_seed, spent
from support.manual import blocks
from support.project import CHECKOUT, Project, question, served
from support.repositories import FIX, UNITTEST, fenced, make_task, needs_bubblewrap
from support.scripted_server import ScriptedServer
from support.tiny_model import make_tiny_model, make_tokenizer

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
    project.grow("all")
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
        project.check(environments={"maths": entry})


def test_a_template_cannot_name_the_target(project):
    (project.folder / "solve.jinja").write_text("{{ question }} {% if false %}{{ answer }}{% endif %}")
    with pytest.raises(ConfigError, match=r"unknown variable 'answer'. Templates never see the target"):
        rollmill.run(project.settings)


def test_a_stage_that_forgot_its_environment_is_told(project):
    del project.settings["stages"][0]["environment"]
    with pytest.raises(ConfigError, match="no stage has `environment: maths`"):
        project.check()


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
    with pytest.raises(InputError, match=r"line 2: no `question`.*`fields`"):
        read_tasks("other.jsonl", environment="maths.py:Maths")
    project.write_questions("other", [{"question": " ", "answer": "1"}])
    with pytest.raises(InputError, match="line 1: `question` holds no text"):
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
    assert TaskRewarder(tasks)(
        completions=[question(1)["sql"]] * 2, task_id=[task.task_id for task in tasks]
    ) == [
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


def test_a_critique_has_its_own_sections_and_decides_who_revises(project):
    def cast(model, prompt, seed):
        if "Review" not in prompt:
            return pupil(model, prompt, 0 if "Again" in prompt else seed)
        verdict = "incorrect" if "Review 3 " in prompt or "Review 5 " in prompt else "correct"
        return f"<units>Fine. Conclude: correct.</units><sum>Odd. Conclude: {verdict}.</sum>"

    (project.folder / "review.jinja").write_text("Review {{ draft.answer }} for {{ question }}")
    (project.folder / "again.jinja").write_text("Again: {{ question }} {{ critique.sections.sum }}")
    solver = project.settings["stages"][0]
    project.settings["stages"] += [
        solver
        | {"name": "critic", "prompt": "review.jinja", "output": "critique", "sections": ["units", "sum"]},
        solver | {"name": "again", "prompt": "again.jinja", "when": "critique.verdict == 'incorrect'"},
    ]
    del project.settings["data"][1]
    with ScriptedServer(cast) as server:
        project.settings["models"]["m"] = served(server)
        project.grow()
    prompts = project.table("*/train/stages/again/prompts/*")["text"]
    assert len(prompts) == 2 and all("? Odd. Conclude: incorrect." in text for text in prompts)
    assert project.table("*/train/stages/again/grades/*")["reward"].to_list() == [1] * 8


def test_a_session_gives_many_turns_which_are_played_again_after_an_edit(project, tmp_path):
    def play(number):
        project.write_questions("train", [{"question": "Guess my number.", "answer": number}])
        project.grow()
        (turns,) = project.table("*/train/stages/solver/samples/*")["turns"].to_list()
        return [turn["content"] for turn in turns], project.table("*/train/stages/*/grades/*")[
            "reward"
        ].item()

    (example,) = (block for block in blocks("docs/environments.md", "python") if "class Hints" in block)
    (source := project.folder / "own.py").write_text(example)
    project.settings["environments"]["maths"] = {"class": "own.py:Guess"}
    del project.settings["data"][1], project.settings["pairs"]
    project.settings["stages"][0] |= {"max_turns": 5, "k": 1}
    tokenizer = make_tokenizer(tmp_path / "tokenizer")
    with ScriptedServer(
        lambda _, prompt, seed: str(1 + prompt.count("Higher")), tokenizer=tokenizer
    ) as server:
        project.settings["models"]["m"] = served(server, model=str(tokenizer), chat_format=None)
        assert play(3) == (["1", "Higher.", "2", "Higher.", "3"], 1)
        assert play(2) == (["1", "Higher.", "2"], 1)
        source.write_text(source.read_text().replace("Higher.", "Higher!"))
        assert play(2) == (["1", "Higher!", "2"], 1)


def test_sql_and_a_users_environment_share_a_run_and_a_reward(project):
    project.write_questions("shop", [question(1)])
    project.settings["data"].append({"split": "train", "path": "shop.jsonl", "databases": "databases"})
    project.settings["stages"].append({"name": "planner", "model": "m", "prompt": "planner", "k": 2})
    project.settings["pairs"].append({"name": "planner", "stage": "planner"})
    with ScriptedServer(lambda *asked: (by_seed if "cost" in asked[1] else pupil)(*asked)) as server:
        project.settings["models"]["m"] = served(server)
        results = rollmill.run(parse_config(project.settings | {"fuse": True}))
    assert results.sql("SELECT DISTINCT accuracy FROM scores").rows() == [(0.5,)]
    assert [len(project.lines(f"export/round0/pairs/{name}.jsonl")) for name in ("solver", "planner")] == [
        4,
        1,
    ]
    tasks = load_tasks("results")
    replies = ["2", "5", question(1)["sql"]]
    assert TaskRewarder(tasks)(completions=replies, task_id=[task.task_id for task in tasks]) == [1, 0, 1]


def test_inputs_keep_their_types_and_may_have_any_name(project, server):
    with_class(project, 'inputs = ("n", "terms", "größe")\ndef score(self, task, answer):\n    return 1')
    rows = [{"n": 0, "terms": [1, 2.5], "Größe": "大", "right answer": 10**30}]
    project.write_questions("train", rows)
    del project.settings["data"][1]
    (project.folder / "solve.jinja").write_text("What is {{ n + 1 }} and {{ terms | sum }} {{ größe }}")
    project.grow()
    assert "What is 1 and 3.5 大" in server.requests[0]["prompt"]
    assert load_tasks("results")[0].target == {"right answer": 10**30}


def test_a_run_that_fails_raises_with_the_users_line(project):
    with_class(project, "def score(self, task, answer):\n    return task.target['missing']")
    project.settings["fuse"] = True
    with pytest.raises(RollmillError, match=r"Own.score failed on task '\w+', at .*own.py, line 4: KeyError"):
        rollmill.run(project.write_config())


@needs_bubblewrap
def test_a_critic_sees_a_bash_patch_and_nothing_of_its_reward(tmp_path):
    def cast(model, prompt, seed):
        if "Review this patch" in prompt:
            return f"Conclude: {'correct' if '+    return a + b' in prompt else 'incorrect'}."
        return fenced(FIX.replace("+", "*") if seed % 2 else FIX)

    task, tokenizer = make_task(tmp_path), make_tokenizer(tmp_path / "tokenizer")
    (tmp_path / "all.jinja").write_text("{{ draft | pprint }}")
    stage = {"model": "m", "environment": "bash"}
    stages = [
        stage | {"name": "agent", "prompt": "bash-agent", "k": 2, "max_turns": 1, "max_tokens": 99},
        stage | {"name": "critic", "prompt": "bash-critic", "output": "critique", "max_tokens": 99},
        stage | {"name": "nosy", "prompt": "all.jinja", "output": "critique", "max_tokens": 99},
    ]
    with ScriptedServer(cast, tokenizer=tokenizer) as server:
        model = served(server, model=str(tokenizer), chat_format=None)
        project = Project(tmp_path, train=1, models={"m": model}, stages=stages)
        project.write_questions(
            "train", [{"issue": task.question, "repo": task.repo, "test_command": UNITTEST}]
        )
        project.grow()
    assert sorted(project.table("*/train/stages/agent/grades/*")["reward"]) == [0, 1]
    assert sorted(project.table("*/train/stages/critic/grades/*")["verdict"]) == ["correct", "incorrect"]
    one, other = project.table("*/train/stages/nosy/prompts/*")["text"]
    alike = [re.sub(r"a [+*] b|index \S+", "", text) for text in (one, other)]
    assert one != other and alike[0] == alike[1]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [{"method": "dpo", "data": "solver"}, {"method": "grpo"}])
def test_a_warm_start_from_solutions_and_a_round_of_training(project, recipe):
    body = "def score(self, task, answer):\n    return answer == '1'\n"
    with_class(project, body + "def solution(self, task):\n    return str(task.position % 2)")
    (project.folder / "solve.jinja").write_text("Guess.")
    project.settings["stages"][0] |= {"k": 8, "max_tokens": 4}
    memorise = {"method": "sft", "weights": "full", "learning_rate": 0.01, "epochs": 50, "accumulation": 1}
    project.settings |= {
        "models": {"m": {"model": str(make_tiny_model(project.folder / "tiny"))}},
        "rounds": 2,
        "fuse": True,
        "warm_start": {"solver": memorise},
        "train": {"solver": recipe | {"weights": "full", "learning_rate": 1e-3, "epochs": 5}},
        "evaluation": {"greedy": False, "k": 64},
    }
    project.run()
    right = [
        project.table(f"{name}/test/stages/solver/grades/*")["correct"].sum()
        for name in ("base", "round0", "round1")
    ]
    assert right[0] < right[1] < right[2]


def test_paraphrases_leave_training_and_count_once(project):
    (example,) = (block for block in blocks("docs/environments.md", "python") if "def cluster" in block)
    (project.folder / "own.py").write_text(example)
    project.settings["environments"]["maths"] = {"class": "own.py:Reworded"}
    problems = {"train": "a c", "test": "bbc "}  # a blank is no cluster
    for split, ids in problems.items():
        rows = [
            {"question": f"What is {n} in {split}?", "answer": f"#### {2 * n}", "problem_id": each}
            for n, each in enumerate(ids)
        ]
        project.write_questions(split, rows)
    results = Results(project.grow("all").output)
    train = results.sql("SELECT flags, trainable FROM tasks WHERE split = 'train' ORDER BY position").rows()
    assert train == [([], True), ([], True), (["heldout_gold"], False)]
    (held_out,) = (tree for tree in project.summary()["trees"] if tree["split"] == "test")
    by_problem, by_task = ([Cluster(size / 4, size) for size in sizes] for sizes in ([2, 1, 1], [1] * 4))
    assert held_out["interval"] == pytest.approx(accuracy_interval(by_problem), abs=1e-4)
    assert held_out["interval"] != pytest.approx(accuracy_interval(by_task), abs=1e-4)
