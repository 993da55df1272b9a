"""`rollmill compare`, on runs whose differences can be counted by hand."""

import json
import re
import shlex
import shutil
import tarfile

import pytest
from typer.testing import CliRunner

from rollmill.cli.app import app
from rollmill.core.config import Config
from rollmill.core.errors import InputError
from rollmill.report.compare import changed_settings, read_finished_run, stored_settings
from support.chat_server import ChatServer
from support.manual import blocks
from support.project import CHECKOUT, Project, question, served
from support.scripted_server import ScriptedServer
from support.worked_run import planner_alone

FIRST, SECOND = range(15), range(1, 30)  # as round0 and round1-collab of the fixture `arms`


def rollmill(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, env={"COLUMNS": "150"})


def rows_of(output):
    return [line.split() for line in output.splitlines()]


def numbers(wanted):
    return [
        {"task_id": f"n{n}", "question": f"Say number {n}.", "sql": f"SELECT {n}", "db_id": "shop"}
        for n in wanted
    ]


def run(folder, known, questions, **settings):
    def answer(prompt, seed):
        number = int(re.search(r"number (\d+)", prompt)[1])
        return f"SELECT {number if number in known else -1}"

    return planner_alone(folder, answer, questions, target="all", **settings)[1].output


@pytest.fixture(scope="module")
def a(tmp_path_factory):
    return run(tmp_path_factory.mktemp("a") / "it's here", FIRST, numbers(range(40)))


@pytest.fixture(scope="module")
def b(tmp_path_factory):
    stage = {"k": 2, "system": "Be brief."}
    return run(tmp_path_factory.mktemp("b"), SECOND, numbers(range(40)), stage=stage)


def test_two_folders_get_the_figures_that_two_rounds_get(a, b, arms, summary_of):
    result = rollmill("compare", a, b, "--format", "json")
    (found,) = json.loads(result.stdout)
    (rounds,) = [
        each
        for each in summary_of(arms)["comparisons"]
        if (each["round"], each["against"]) == ("round1-collab", "round0")
    ]
    alone = {"adjusted_p_value": pytest.approx(rounds["p_value"])}
    assert found == rounds | alone | {"kind": "runs", "round": "round0", "greedy": False}
    assert (found["difference"], found["improved"], found["worsened"]) == (14 / 40, 15, 1)
    assert result.stderr == ""
    (back,) = json.loads(rollmill("compare", b, a, "--format", "json").stdout)
    assert (back["difference"], back["finding"]) == (-14 / 40, "worse")


def test_the_text_gives_the_finding_the_settings_the_cost_and_the_tasks(a, b):
    text = rollmill("compare", a, b).stdout
    assert "round0/dev: B is better than A.\nAccuracy is 37.5% in A and 72.5% in B: +35.0 points" in text
    assert "With 40 tasks, the smallest difference it would reliably detect is 23." in text
    rows = rows_of(text)
    assert ["stages.planner.k", "1", "2"] in rows
    assert "The first prompt differs for 40 tasks." in text and "different models" not in text
    for label, folder, samples in (("A", a, "40"), ("B", b, "80")):
        (stage,) = json.loads((folder / "summary.json").read_text())["trees"][0]["stages"]
        tokens = [f"{stage[kind]:,}" for kind in ("prompt_tokens", "completion_tokens")]
        assert ["round0/dev", label, samples, *tokens] in rows
    assert "B did better on 15 tasks and worse on 1." in text and "5 more are not listed" in text
    assert ["n0", "100.0%", "0.0%", "Say", "number", "0."] in rows
    commands = [shlex.split(line)[1:] for line in text.splitlines() if line.startswith("  rollmill show")]
    in_a, in_b = (rollmill(*each).stdout for each in commands)
    assert "Say number 15." in in_a and "wrong result" in in_a
    assert "Say number 15." in in_b and "wrong result" not in in_b


def test_the_manual_s_query_lists_every_changed_task(a, b, tmp_path, monkeypatch):
    shutil.copytree(a, tmp_path / "before")
    shutil.copytree(b, tmp_path / "after")
    monkeypatch.chdir(tmp_path)
    (command,) = [each for each in blocks("docs/evaluation.md", "sh") if "ATTACH" in each]
    assert len(rollmill(*shlex.split(command.replace("\\\n", ""))[1:]).stdout.splitlines()) == 1 + 16


def test_other_rules_and_tasks_are_warned_of_beside_clean_json(a, tmp_path):
    questions = numbers([0, 1, 2, 3, 77])
    questions[1]["question"] = "Tell me number 1."
    questions[2]["sql"] = "SELECT 200"
    other = run(tmp_path, FIRST, questions, grading={"rule": "spider"}, evaluation={"greedy": True})
    result = rollmill("compare", a, other, "--format", "json")
    (found,) = json.loads(result.stdout)
    assert (found["tasks"], found["difference"]) == (4, -1 / 4)
    expected = [
        "grading.rule is standard in A and spider in B",
        "Only B has these trees, which are left out: round0/dev.greedy.",
        "A scored 40 and B 5. The comparison is on the 4 in both.",
        "The questions differ for 1 of 4 shared tasks, such as n1.",
        "The gold answers differ for 1 of 4 shared tasks, such as n2.",
    ]
    assert all(part in line for part, line in zip(expected, result.stderr.splitlines(), strict=True))


def test_an_environment_s_code_is_compared_by_content_and_a_priced_model_has_its_cost(tmp_path):
    code = "from rollmill import Environment\nclass Echo(Environment):\n    def score(self, task, answer):\n"

    def echo(name, score):
        project = Project(tmp_path / name, train=0, environments={"echo": {"class": f"{name}.py:Echo"}})
        (project.folder / f"{name}.py").write_text(f"{code}        return {score}\n")
        (project.folder / "ask.jinja").write_text("{{ question }}")
        project.write_questions("dev", [{"question": "Say yes."}])
        with ChatServer(lambda *_: "yes") as server:
            project.settings |= {
                "data": [{"split": "dev", "path": "dev.jsonl"}],
                "models": {
                    "big": server.model(revision=name, price={"input": 1_000_000, "output": 1_000_000})
                },
                "stages": [{"name": "say", "model": "big", "prompt": "ask.jinja", "environment": "echo"}],
            }
            return project.grow("all").output

    first, copy, edited = echo("first", 1), echo("copy", 1), echo("edited", 0)
    assert rollmill("compare", first, copy).stderr == ""
    result = rollmill("compare", first, edited)
    assert "The environment's code or options differ for 1 of 1 shared task" in result.stderr
    assert "These stages sampled from different models: say." in result.stdout
    cost = json.loads((edited / "summary.json").read_text())["cost"]
    assert cost > 1 and f"B: big has cost {cost:.2f}" in result.stdout


def test_what_cannot_be_compared_is_an_error_that_says_why(a, tmp_path):
    for other, message in (
        (tmp_path / "absent", "There is no folder .*absent"),
        (tmp_path, "has no results.duckdb"),
        (run(tmp_path / "t", FIRST, numbers([1]), split="train"), "no held-out tree.*round0/dev.*has none"),
        (run(tmp_path / "d", FIRST, numbers([99])), "no held-out task. In round0/dev.* scored 40 tasks"),
    ):
        with pytest.raises(InputError, match=message):
            rollmill("compare", a, other)


def test_a_folder_of_the_first_format_works_on_either_side(tmp_path):
    with tarfile.open(CHECKOUT / "tests/compatibility/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    old = tmp_path / "project/results"
    project = Project(tmp_path / "new", train=0)
    shutil.copy(old.parent / "dev.jsonl", project.folder)
    with ScriptedServer(lambda *_: question(5)["sql"]) as server:
        project.settings |= {
            "data": [{"split": "dev", "path": "dev.jsonl", "databases": "databases"}],
            "models": {"planner": served(server, "planner")},
            "stages": [{"name": "planner", "model": "planner", "prompt": "planner", "k": 2}],
            "grading": {"rule": "bird", "probes": 0},
        }
        new = project.grow("all").output
    for folders, points in (((old, new), "+50.0"), ((new, old), "\N{MINUS SIGN}50.0")):
        result = rollmill("compare", *folders)
        assert f"in B: {points} points" in result.stdout
        assert "stages.fixer" in result.stdout
        assert (
            "max_k" not in result.stdout and "grading." not in result.output
        )  # newer keys, at their defaults
        (warning,) = result.stderr.splitlines()
        assert "the code that graded them may differ" in warning


def test_a_run_of_an_earlier_release_keeps_the_defaults_that_it_had(tmp_path):
    with tarfile.open(CHECKOUT / "tests/compatibility/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    settings = read_finished_run(tmp_path / "project/results").settings
    assert settings["grading"]["probes"] == 0
    assert {each["confidence"] for each in settings["pairs"].values() if each["signal"] == "value"} == {0}


def settings_with(secret, number, order):
    chat = {
        "engine": "server",
        "api": "chat",
        "url": "http://localhost:1",
        "served_name": "m",
        "revision": "1",
    }
    body = {"auth": {"user": secret}, "pin": number, "max_tokens": number, "reasoning_effort": order[0]}
    recipe = {"method": "sft", "trl": {"hub_token": secret}}
    config = Config.model_validate(
        {
            "data": [{"split": split, "path": f"{split}.jsonl"} for split in ("train", "dev")],
            "models": {
                "chat": chat | {"extra_body": body | {secret[0]: {"nested": secret}}},
                "own": {"engine": "vllm", "model": "m", "args": ["--hf-token", secret]}
                | {"command": f"env KEY={secret} vllm serve"},
            },
            "stages": [{"name": name, "model": "own", "prompt": "planner"} for name in order],
            "environments": {"mine": {"class": f"pickled:{secret}", "judge": [secret]}},
            "sandbox": {"env": {"ANY": secret}},
            "rounds": 2,
            "arms": {"arm": {"low": recipe}},
            "train": {"low": recipe},
        }
    )
    return stored_settings(config.model_dump_json())


def test_settings_that_may_be_secret_are_named_without_their_values():
    one, other = (
        settings_with("first-s3cret", 11, ["low", "high"]),
        settings_with("other-s3cret", 22, ["high", "low"]),
    )
    changed = {key: values for key, *values in changed_settings(one, other)}
    assert "s3cret" not in str(changed)
    assert {key: values for key, values in changed.items() if values != ["(hidden)"] * 2} == {
        "order of stages": ["low, high", "high, low"],
        "models.chat.extra_body.max_tokens": ["11", "22"],
        "models.chat.extra_body.reasoning_effort": ["low", "high"],
        "models.chat.extra_body.f": ["(set)", "(not set)"],
        "models.chat.extra_body.o": ["(not set)", "(set)"],
    }
    assert {"sandbox.env.ANY", "models.own.args", "arms.arm.low.trl.hub_token"} < changed.keys()
