"""What the docs tell a user to do, done."""

import shlex
import sys

import pytest
import yaml

from support.cast import by_seed, pipeline, served
from support.manual import blocks
from support.project import SHOP, Project
from support.real_model import INSTRUCT, small_real_model
from support.scripted_server import ScriptedServer

TUTORIAL = "docs/tutorial.md"


@pytest.mark.slow
@pytest.mark.parametrize("on_server", [False, True], ids=["sqlite", "postgresql"])
def test_the_tutorial_with_a_scripted_model(tmp_path, request, on_server):
    project = Project(tmp_path, train=0)
    (tmp_path / "databases/shop/shop.sqlite").rename(tmp_path / "shop.db")
    (tmp_path / "questions.csv").write_text(blocks(TUTORIAL, "csv")[0])
    settings = yaml.safe_load(blocks(TUTORIAL, "yaml")[0])
    if on_server:
        postgres = request.getfixturevalue("postgres")
        settings["data"][0]["databases"] = postgres.url(postgres.create(SHOP))
    lines = [line for block in blocks(TUTORIAL, "sh") for line in block.splitlines()]
    with ScriptedServer(
        lambda model, prompt, seed: f"SELECT price FROM item WHERE id = {1 + seed % 2}"
    ) as server:
        (tmp_path / "config.yaml").write_text(
            yaml.safe_dump(settings | {"models": {"small": served(server)}})
        )
        outputs = [project.rollmill(*shlex.split(line)[1:]) for line in lines if line.startswith("rollmill")]
    assert "What does a bolt cost?" in outputs[-1].stdout
    (pair,) = project.lines("export/round0/pairs/planner.jsonl")
    assert pair["chosen"][0]["content"] == "SELECT price FROM item WHERE id = 1"
    project.execute([sys.executable, "-c", blocks(TUTORIAL, "python")[0]])
    if on_server:
        stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
        said = [each.stdout.encode() for each in outputs]
        assert not any(postgres.password.encode() in each for each in stored + said)


@pytest.mark.slow
def test_your_own_environment_with_the_real_model(tmp_path):
    page, project = "docs/environments.md", Project(tmp_path, train=0)
    model = small_real_model(tmp_path / "model")
    own, train, *_, from_python = (each.replace(INSTRUCT, model) for each in blocks(page, "python"))
    (tmp_path / "maths.py").write_text(own)
    for name, language in {"sums.jsonl": "json", "solve.jinja": "jinja", "config.yaml": "yaml"}.items():
        (tmp_path / name).write_text(blocks(page, language)[0].replace(INSTRUCT, model))
    project.rollmill(*shlex.split(blocks(page, "sh")[0])[1:])
    assert project.lines("export/round0/pairs/solver.jsonl")
    assert "12 times 12" in (project.results / "report.html").read_text()
    assert "rewards/execution_reward/mean" in project.execute([sys.executable, "-c", train]).stdout
    project.execute([sys.executable, "-c", from_python])


@pytest.mark.slow
def test_another_workflow_uses_ours_as_a_module(tmp_path):
    with ScriptedServer(by_seed) as server:
        project = Project(tmp_path, **pipeline(server) | {"pairs": []})
        del project.settings["stages"][1:]
        (tmp_path / "outer.yaml").write_text(yaml.safe_dump({"rollmill": project.settings, "own": "key"}))
        (tmp_path / "Snakefile").write_text(blocks("docs/architecture.md", "snakemake")[0])
        project.execute(
            [sys.executable, "-m", "snakemake", "rollmill_all", "--configfile", "outer.yaml", "-c2"]
        )
    assert len(project.lines("round0/train/trajectories.jsonl")) == 2
    assert (project.results / "report.html").exists()


@pytest.mark.slow
def test_snakemakes_own_report_holds_ours(tmp_path):
    with ScriptedServer(by_seed) as server:
        project = Project(tmp_path, **pipeline(server) | {"pairs": []})
        del project.settings["stages"][1:]
        project.run("report")
    project.snakemake("report", "--report", "bundle.zip")
    assert b"/report.html" in (tmp_path / "bundle.zip").read_bytes().replace(b"bundle/report.html", b"")
