"""What the released manual shows still works, whatever today's manual says."""

import runpy
import shlex
import sys
from pathlib import Path

import pytest
import typer
import yaml
from snakemake.cli import get_argument_parser

import rollmill
from rollmill.cli.app import app
from rollmill.core.config import parse_config
from rollmill.report import Results
from support.cast import by_seed, pipeline
from support.chats import with_template
from support.project import Project, served
from support.scripted_server import ScriptedServer

MANUAL = yaml.safe_load(Path(__file__).with_name("manual-0.4.0.yaml").read_text(encoding="utf-8"))


def write_files(folder):
    for name, text in MANUAL["files"].items():
        (folder / name).write_text(text)


@pytest.mark.parametrize("name", MANUAL["configs"])
def test_example_configs_parse(name):
    parse_config(MANUAL["configs"][name])


@pytest.mark.parametrize("name", MANUAL["fragments"])
def test_config_fragments_parse_over_the_demo(name):
    demo, given = MANUAL["configs"]["config.yaml"], MANUAL["fragments"][name]
    named = {stage["model"]: demo["models"]["small"] for stage in given.get("stages", demo["stages"])}
    pairs = {"pairs": []} if "stages" in given else {}
    rounds = {"rounds": 2} if given.keys() & {"train", "arms"} else {}
    parse_config(demo | pairs | rounds | given | {"models": named | given.get("models", {})})


@pytest.mark.parametrize("line", MANUAL["commands"])
def test_command_lines_parse(line):
    command, words = typer.main.get_command(app), shlex.split(line)[1:]
    if words[0] == "run":
        get_argument_parser().parse_args(words[1:])
        return
    while words and hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    _, left_over, _ = command.make_parser(typer.Context(command)).parse_args(words)
    assert left_over == []


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run of the three usual stages and a selector, two of them with the manual's own templates."""
    folder = tmp_path_factory.mktemp("released")
    write_files(folder)
    with ScriptedServer(lambda model, *rest: "1" if model == "selector" else by_seed(model, *rest)) as server:
        project = Project(folder, **pipeline(server) | {"fuse": True})
        project.settings["grading"] = {"probes": 0}  # the changelog's way to reward the tutorial's constant
        project.settings["stages"][2]["prompt"] = "fixer.jinja"
        project.settings["models"]["selector"] = served(server, "selector")
        project.settings["stages"].append(
            {"name": "selector", "model": "selector", "prompt": "selector.jinja", "output": "choice"}
        )
        project.rollmill("run", "--configfile", project.write_config())
    return project


@pytest.mark.parametrize("query", MANUAL["queries"], ids=range(len(MANUAL["queries"])))
def test_queries_run(finished, query):
    assert Results(finished.results).sql(query).columns


def test_programs_read_a_run(finished, monkeypatch):
    monkeypatch.chdir(finished.folder)
    task_id = runpy.run_path("tutorial.py")["tasks"][0].task_id  # it asserts its own reward
    assert len(runpy.run_path("query.py")["frame"]) == 1
    shown = Results("results").show(task_id, "1.0", tree="round0/train")
    assert "What does item 1 cost?" in shown._repr_html_()
    assert rollmill.extract_sql("Try this.\n```sql\nSELECT 1\n```") == "SELECT 1"


@pytest.mark.slow
def test_own_environments_run_from_python(tmp_path):
    project = Project(tmp_path, train=0)
    write_files(tmp_path)
    program = "def solve():\n    return 7\n"
    (tmp_path / "programs.jsonl").write_text('{"question": "Return 7.", "output": "7"}\n')
    call = '<tool_call>\n{"name": "multiply", "arguments": {"a": 6, "b": 7}}\n</tool_call>'
    scripts = {
        "maths": lambda prompt: "It is 7.",
        "guess": lambda prompt: "7" if "Higher." in prompt else "5",
        "tools": lambda prompt: "42" if "<tool_response>" in prompt else call,
        "python": lambda prompt: program,
    }
    classes = {
        "maths": "maths.py:Maths",
        "guess": "guess.py:Guess",
        "tools": "with_tools.py:Sums",
        "python": "in_sandbox.py:Python",
    }
    tokenizer = with_template(tmp_path / "tokenizer", "qwen2_5")
    with ScriptedServer(lambda model, prompt, seed: scripts[model](prompt), tokenizer=tokenizer) as server:
        for name in classes:
            path = "programs.jsonl" if name == "python" else "sums.jsonl"
            (tmp_path / f"{name}.jsonl").write_text((tmp_path / path).read_text())
            project.settings["data"].append({"split": "train", "path": f"{name}.jsonl", "environment": name})
        project.settings |= {
            "environments": {name: {"class": place} for name, place in classes.items()},
            "models": {name: served(server, name, model=tokenizer, chat_format=None) for name in classes},
            "stages": [
                {"name": name, "model": name, "prompt": "solve.jinja", "environment": name}
                | ({"max_turns": 2} if name in ("guess", "tools") else {})
                for name in classes
            ],
            "fuse": True,
        }
        project.write_config().rename(tmp_path / "config.yaml")
        project.execute([sys.executable, "from_python.py"])
    solved = Results(project.results).sql(
        "SELECT stage, count(DISTINCT task_id) FROM grades WHERE correct GROUP BY ALL"
    )
    assert dict(solved.rows()) == dict.fromkeys(classes, 1)
