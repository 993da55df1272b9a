"""Rewards with parts, and rewards that do not say what is correct, from the run to the page."""

import json

import pyarrow.parquet as pq
import pytest

import rollmill
from rollmill.report.terminal import print_summary
from rollmill.reward.verl import compute_score
from support.project import Project, served
from support.scripted_server import ScriptedServer

CLASS = """
import rollmill
class Marks(rollmill.Environment):
    def score(self, task, answer):
        marks = int(answer)
        return {}
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """One task gets the marks 0, 1, 4 and 9, and the other 0, 1, 2 and 3."""

    def pupil(model, prompt, seed):
        return str((seed % 4) ** (2 if "easy" in prompt else 1))

    def run(score):
        with ScriptedServer(pupil) as server:
            stage = {"name": "first", "model": "m", "prompt": "ask.jinja", "environment": "marks", "k": 4}
            project = Project(tmp_path, train=0, models={"m": served(server)}, stages=[stage], fuse=True)
            project.write_questions("train", [{"question": each, "n": 1} for each in ("easy", "hard")])
            project.settings |= {
                "data": [{"split": "train", "path": "train.jsonl", "environment": "marks"}],
                "environments": {"marks": {"class": "marks.py:Marks"}},
                "pairs": [],
                "exports": {"kto": ["first"], "sft": ["first"]},
            }
            (tmp_path / "ask.jinja").write_text("{{ question }}")
            (tmp_path / "marks.py").write_text(CLASS.format(score))
            project.run()
        capsys.readouterr()
        print_summary(project.results)
        return (
            project,
            " ".join(capsys.readouterr().out.split()),
            (project.results / "report.html").read_text(),
        )

    monkeypatch.chdir(tmp_path)
    return run


def replies(project, kind, **wanted):
    rows = project.lines(f"export/round0/{kind}/first.jsonl")
    return {row["completion"][0]["content"] for row in rows if wanted.items() <= row.items()}


def test_parts_and_the_verdict_reach_the_tables_the_summary_the_page_and_the_trainers(run):
    project, said, page = run('{"reward": marks / 10, "correct": marks >= 3, "<style>": marks}')
    results = rollmill.report.Results(project.results)
    assert results.sql("SELECT avg(parts['<style>']) FROM grades").item() == 2.5
    summary = json.loads((project.results / "summary.json").read_text())
    assert summary["trees"][0]["stages"][0]["parts"] == {"<style>": 2.5}
    assert "Accuracy on train is 37.5%" in said and "reward 0.250 <style> 2.500" in said
    assert "<th>&lt;style&gt;</th>" in page and "<td>2.500</td>" in page
    assert replies(project, "sft") >= {"9", "3"} and replies(project, "kto", label=True) == {"9", "4", "3"}

    task = rollmill.load_tasks(project.results)[0]
    assert rollmill.TaskRewarder([task])(None, ["4", ""], [task.task_id] * 2) == [0.4, 0]
    truth = pq.read_table("results/export/rl/train.parquet").to_pylist()[0]["reward_model"]["ground_truth"]
    assert compute_score("", "4", truth) == {"score": 0.4, "acc": 1, "executed": 1}
    assert compute_score("", "", truth) == {"score": 0, "acc": 0, "executed": 0}


@pytest.mark.parametrize(
    ("score", "mean", "rows"), [("marks", "2.500", {"9"}), ("marks / 10", "0.250", set())]
)
def test_a_plain_number_on_another_scale_gives_no_accuracy_and_no_doubtful_rows(run, score, mean, rows):
    project, said, page = run(score)
    for text in (said, page):
        assert f"The mean reward on train is {mean}." in text and "does not say what is correct" in text
    assert "ccuracy" not in said and "Accuracy by round" not in page
    assert replies(project, "sft") == replies(project, "kto", label=True) == rows


def test_partial_credit_keeps_its_accuracy_and_says_what_that_counts(run):
    project, said, _ = run("marks / 9")
    assert "Accuracy on train is 12.5%" in said and "5 answers earned a part" in said
    assert replies(project, "sft") == {"9"}
