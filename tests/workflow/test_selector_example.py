"""The selector's example through the real Snakefile: stage by stage, and fused with a round of training."""

import json
import re
import shutil

import pytest
import yaml

from support.project import CHECKOUT, Project, served
from support.scripted_server import ScriptedServer
from support.tiny_model import make_tiny_model


@pytest.fixture
def project(tmp_path):
    for folder in ("demo", "examples/selector"):
        shutil.copytree(CHECKOUT / folder, tmp_path / folder)
    example = yaml.safe_load((tmp_path / "examples/selector/config.yaml").read_text())
    return Project(tmp_path, **example | {"output": "results"})


def selector_figures(project):
    trees = json.loads((project.results / "summary.json").read_text())["trees"]
    return {tree["tree"]: tree["selectors"][0] for tree in trees}


def test_the_example_with_a_selector_that_knows_the_answers(project):
    golds = ("WHERE age > 5", "WHERE species", "WHERE city", "WHERE country", "WHERE price > 12")

    def knowing(model, prompt, seed):
        answers = re.findall(r"Candidate \d:\n(.*)", prompt)
        wrong = ("SELECT name FROM pets WHERE", "SELECT name FROM authors", "SELECT price")
        right = [any(gold in each for gold in golds) and not each.startswith(wrong) for each in answers]
        return str(right.index(max(right)) + 1)

    with ScriptedServer(knowing) as server:
        project.settings["models"]["small"] = served(server)
        project.run()
    dev = selector_figures(project)["round0/dev"]
    assert dev["vote"] < dev["accuracy"] == dev["oracle"] == 1
    assert project.lines("export/round0/pairs/selector.jsonl")
    assert project.lines("export/round0/sft/selector.jsonl")


@pytest.mark.slow
def test_a_round_of_training_teaches_a_selector_to_name_a_candidate(project):
    (project.folder / "short.jinja").write_text("{% for each in candidates %}{{ each.votes }} {% endfor %}")
    project.settings["models"]["small"] = {"model": str(make_tiny_model(project.folder / "tiny"))}
    project.settings["stages"][1] |= {"prompt": "short.jinja", "max_candidates": 4}
    recipe = {"method": "sft", "weights": "full", "learning_rate": 0.01, "epochs": 20, "accumulation": 1}
    project.settings |= {"fuse": True, "rounds": 2, "train": {"selector": recipe}}
    project.run()
    figures = selector_figures(project)
    assert figures.keys() == {"round0/train", "round0/dev", "round1/dev"}
    assert figures["round1/dev"]["fallbacks"] < figures["round0/dev"]["fallbacks"]
