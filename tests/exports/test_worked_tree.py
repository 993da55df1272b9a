"""Credit and pairs against a tree worked out on paper.

plan                   critique            fixes           value
0  right   A           0 keep   1          right right     0.5
                       1 change 0          wrong wrong
1  wrong   B           0 spot   1          right right     0.75
                       1 miss   0.5        right wrong
2  wrong   B again     the same samples as plan 1          0.75
3  no SQL              0, 1 the same text  wrong error     0
"""

import polars as pl
import pytest

from support.cast import fenced, in_turn, pipeline, spent
from support.project import Project
from support.scripted_server import ScriptedServer

A, B = "SELECT price FROM item WHERE id = 1", "SELECT price FROM item WHERE id = 2"
PLANS = [fenced(A), fenced(B, "First idea."), fenced(B, "Second idea."), "I do not know."]
KEEP, CHANGE = "keep. Conclude: correct.", "change. Conclude: incorrect."
SPOT, MISS, LOST = "spot. Conclude: incorrect.", "miss. Conclude: correct.", "lost."
RIGHT, RIGHT_TOO = fenced(f"{A} + 0"), fenced(f"{A} * 1")
WRONG, WRONG_TOO, BROKEN = fenced("SELECT 1"), fenced("SELECT 2"), fenced("SELECT nope FROM item")
FIXES = {
    KEEP: [RIGHT, RIGHT_TOO],
    CHANGE: [WRONG, WRONG_TOO],
    SPOT: [RIGHT, RIGHT_TOO],
    MISS: [RIGHT, WRONG],
    LOST: [WRONG, BROKEN],
}


def script(model, prompt):
    if model == "planner":
        return PLANS
    if model == "validator":
        return [KEEP, CHANGE] if A in prompt else [SPOT, MISS] if B in prompt else [LOST]
    return next(fixes for critique, fixes in FIXES.items() if critique in prompt)


@pytest.fixture
def project(tmp_path):
    with ScriptedServer(in_turn(script)) as server:
        project = Project(tmp_path, train=1, **pipeline(server, k=(4, 2, 2)))
        project.server = server
        yield project


def texts(project):
    return dict(project.table("round0/train/stages/*/samples/*").select("sample_id", "text").rows())


def pairs(project, name):
    text, table = texts(project), project.table(f"round0/train/pairs/{name}/*")
    return [(text[p["chosen_id"]], text[p["rejected_id"]], p["margin"]) for p in table.rows(named=True)]


def test_identical_prompts_are_sampled_once(project):
    project.grow()
    assert spent(project.server) == {"planner": 4, "validator": 6, "fixer": 10}
    assert project.table("round0/train/leaves/*").height == 16


def test_rewards_and_values(project):
    project.grow()
    credit = project.table("round0/train/credit/*")
    scores = {stage: rows.select("reward", "value").rows() for (stage,), rows in credit.group_by("stage")}
    assert scores["planner"] == [(1, 0.5), (0, 0.75), (0, 0.75), (0, 0)]
    assert scores["validator"] == [(None, value) for value in (1, 0, 1, 0.5, 0, 0)]
    assert scores["fixer"] == [(reward, reward) for reward in (1, 1, 0, 0, 1, 1, 1, 0, 0, 0)]
    grades = project.table("round0/train/stages/planner/grades/*")
    assert grades["status"].to_list() == ["ok", "ok", "ok", "no_sql"]


def test_the_four_pair_sets(project):
    project.grow()
    independent = pairs(project, "planner-indep")
    assert [(chosen, margin) for chosen, _, margin in independent] == [(PLANS[0], 1)] * 2
    assert len({rejected for _, rejected, _ in independent}) == 2
    collaborative = pairs(project, "planner-collab")
    assert [pair[1:] for pair in collaborative] == [(PLANS[3], 0.75), (PLANS[0], 0.25)]
    assert {pair[0] for pair in collaborative} == {PLANS[1], PLANS[2]}
    assert pairs(project, "validator-collab") == [(KEEP, CHANGE, 1), (SPOT, MISS, 0.5)]
    assert pairs(project, "fixer") == [(RIGHT, WRONG, 1)]


def test_a_pair_names_the_leaves_of_every_node_that_shares_its_samples(project):
    project.grow()
    pair = project.table("round0/train/pairs/validator-collab/*").row(1, named=True)
    assert pair["chosen_leaves"] == ["1.0.0", "1.0.1", "2.0.0", "2.0.1"]
    assert pair["rejected_leaves"] == ["1.1.0", "1.1.1", "2.1.0", "2.1.1"]


def test_yield_counts(project):
    project.grow()
    counts = project.table("round0/train/pair_yield/*/*").sort("pair_set")
    columns = ("pair_set", "groups", "groups_without_signal", "pairs", "single_leaf", "inverted")
    assert counts.select(columns).rows() == [
        ("fixer", 5, 4, 1, 1, 0),
        ("planner-collab", 1, 0, 2, 1, 1),
        ("planner-indep", 1, 0, 2, 2, 0),
        ("validator-collab", 3, 1, 2, 1, 0),
    ]


def test_one_fix_a_critique_pairs_only_within_a_draft(project):
    project.settings["stages"][2]["k"] = 1
    project.settings["pairs"].append({"name": "across", "stage": "fixer", "within": "draft"})
    project.grow()
    assert pairs(project, "fixer") == []
    assert pairs(project, "across") == [(RIGHT, WRONG, 1)]
    assert project.table("round0/train/pairs/across/*")["cross_prompt"].to_list() == [True]


def test_a_skipped_fixer_carries_the_draft_forward_and_values_average_level_by_level(project):
    project.settings["stages"][2]["when"] = "critique.verdict == 'incorrect'"
    project.grow()
    credit = project.table("round0/train/credit/*").filter(pl.col("stage") == "planner")
    # Plan 0 has one leaf below `keep` and two below `change`: a half, not a third.
    assert credit["value"].to_list() == [0.5, 0.5, 0.5, 0]
    (line,) = project.lines("round0/train/trajectories.jsonl")
    kept = line["trajectories"][0]
    assert (kept["path"], kept["answer"], kept["reward"]) == ("0.0.-", A, 1)
    assert [step["stage"] for step in kept["steps"]] == ["planner", "validator"]


def test_an_untrainable_task_is_sampled_but_makes_no_pair(project):
    tied = {"question": "Any item?", "sql": "SELECT price FROM item ORDER BY id > 0 LIMIT 1", "db_id": "shop"}
    project.write_questions("train", [tied])
    project.grow()
    assert "tie_at_limit" in project.table("tasks")["flags"][0]
    assert set(project.table("round0/train/leaves/*")["reward"]) == {0, 1}
    assert project.table("round0/train/pairs/*/*").is_empty()
