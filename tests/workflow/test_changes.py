"""Changes between runs that stop part of the way, which Snakemake's own checks would lose."""

import json
import os

import pytest

from support.cast import by_seed, pipeline, spent
from support.project import Project, question
from support.scripted_server import ScriptedServer

SAMPLES = "results/round0/train/stages/planner/samples/0.parquet"


@pytest.fixture
def project(tmp_path):
    with ScriptedServer(by_seed) as server:
        project = Project(tmp_path, **pipeline(server))
        del project.settings["stages"][1:], project.settings["pairs"][1:]
        project.server = server
        yield project


@pytest.mark.slow
def test_a_setting_survives_a_run_that_stopped_before_the_job_that_reads_it(project):
    project.run(SAMPLES)
    spent(project.server)
    project.settings["data"][0]["limit"] = 1
    project.settings["models"]["planner"]["chat_format"] = "llama3"
    project.run("prepare")
    project.run(SAMPLES)
    (request,) = project.server.requests
    assert request["prompt"].startswith("<|begin_of_text|>")


def test_a_task_file_replaced_by_an_older_one_is_read(project):
    project.run("results/questions.parquet")
    project.write_questions("train", [question(3)])
    os.utime(project.folder / "train.jsonl", (1e9, 1e9))
    project.run("results/questions.parquet")
    assert project.table("questions")["question"].to_list() == [question(3)["question"]]


def test_a_corrected_encoding_reads_the_file_again(project):
    (project.folder / "train.jsonl").write_text(
        json.dumps(question(1) | {"question": "Łódź?"}, ensure_ascii=False), "cp1250"
    )
    for encoding, read in (("cp1252", "£ódŸ?"), ("cp1250", "Łódź?")):
        project.settings["data"][0]["encoding"] = encoding
        project.run("results/questions.parquet")
        assert project.table("questions")["question"].to_list() == [read]


@pytest.mark.slow
def test_what_is_held_out_later_leaves_the_exports(project):
    project.run("pairs")
    assert len(project.lines("export/round0/pairs/planner-indep.jsonl")) == 2
    project.write_questions("dev", [question(1)])
    project.settings["data"].append({"split": "dev", "path": "dev.jsonl", "databases": "databases"})
    project.run("results/round0/train/trajectories.jsonl")
    project.run("pairs")
    (pair,) = project.lines("export/round0/pairs/planner-indep.jsonl")
    assert "item 2" in pair["prompt"][0]["content"]

    project.settings["data"][0]["split"] = "test"
    (project.results / "export/round0/notes.txt").write_text("mine")
    project.run("results/questions.parquet")
    assert [path.name for path in project.results.glob("export/**/*.*")] == ["notes.txt"]
