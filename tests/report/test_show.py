import contextlib
import re

import pytest
from typer.testing import CliRunner

from rollmill.cli.app import app
from rollmill.core.errors import InputError
from rollmill.report import Results
from support.exported import exported
from support.repositories import FIX, needs_bubblewrap
from support.tiny_model import make_tokenizer


def show(config, *arguments):
    command = ["show", *arguments, "--results", config.output]
    return CliRunner().invoke(app, command, catch_exceptions=False, env={"COLUMNS": "120"}).output


def test_tasks_are_listed_and_one_opens_as_its_tree(worked):
    assert re.search(r"five +75.0% +What does item 5 cost", show(worked))
    tree = show(worked, "fi")
    assert "round0/dev ·" in tree
    assert len(re.findall(r"^\d planner", tree, re.MULTILINE)) == 4
    assert len(re.findall(r"── \d\.0\.\d fixer: correct, reward 1.00", tree)) == 4
    assert "planner: error, reward 0.00, value 1.00" in tree
    assert ".0.- fixer skipped" in tree
    assert show(worked, "five", "--tree", "round0/dev.greedy").count("planner") == 1


def test_a_group_shows_advantages_and_its_pairs_by_any_name(worked):
    found = Results(worked.output).sql("FROM pairs LIMIT 1").row(0, named=True)
    table = show(worked, found["group_id"])
    assert (table.count("+0.50"), table.count("-0.50"), table.count("indep")) == (2, 2, 4)
    assert table == show(worked, found["task_id"], "--group") == show(worked, found["chosen_id"], "--group")


def test_a_right_reply_that_was_cut_off_shows_the_exported_advantage(tmp_path):
    project, config, _ = exported(tmp_path, make_tokenizer(tmp_path / "model"), train=1)
    with contextlib.chdir(tmp_path):
        table = show(config, project.lines("export/round0/groups/planner.jsonl")[0]["group_id"])
    assert sorted(re.findall(r"correct +1.00 +(\S+)", table)) == ["+0.75", "-0.25"]


def test_a_models_text_stays_text_in_the_terminal_and_the_notebook(worked):
    text = show(worked, "five", "0")
    assert "CREATE TABLE item" in text and r"[bold red]x[/] \x1b[2J é" in text and "\x1b" not in text
    html = Results(worked.output).show("five", "0")._repr_html_()
    assert "&lt;img src=x" in html and "<img" not in html and "color:" in html


@needs_bubblewrap
def test_episodes_show_as_a_group_and_turn_by_turn(agents):
    group = show(agents, "calc")
    path = re.search(r"(\d) +correct +1.00 +\+0.71 +2 +\+1 -1 lines +submitted", group)[1]
    assert re.search(r"0.00 +-0.71 +1 +none", group)
    rollout = show(agents, "calc", path)
    authors = re.findall(r"^(Prompt|Model|Environment)\b", rollout, re.MULTILINE)
    assert authors[-4:] == ["Prompt", "Model", "Environment", "Model"]
    assert f"ran: {FIX}" in rollout and "+    return a + b" in rollout


@pytest.mark.parametrize(
    "arguments, complaint",
    [
        ({"name": "x' OR '1'='1\0\udcff"}, "No task, group or sample"),
        ({"name": "f"}, "Several task ids"),
        ({"name": "five", "path": "9"}, "paths start: 0, 0.0"),
        ({"name": "five", "tree": "round0/deb"}, "Did you mean 'round0/dev'"),
        ({"name": "five", "tree": "round0/train"}, "only in these trees: round0/dev"),
    ],
)
def test_a_wrong_name_gets_the_right_ones(worked, arguments, complaint):
    with pytest.raises(InputError, match=complaint):
        Results(worked.output).show(**arguments)


def test_an_excluded_task_gives_its_reason(worked):
    results = Results(worked.output)
    with pytest.raises(InputError, match="no such table: missing"):
        results.show(results.sql("FROM tasks WHERE excluded IS NOT NULL")["task_id"][0])
