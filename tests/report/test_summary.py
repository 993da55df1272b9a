"""The figures against a tree worked out on paper. On dev, the four drafts of each task go so:

five: right, passed | right, rejected, broken | error, rejected, repaired (twice, sharing samples)
four: right, passed | wrong, passed (twice, with one result) | no SQL, no verdict
"""

import json

import pytest

from rollmill.core.errors import InputError
from rollmill.report.terminal import print_summary
from support.cast import pipeline
from support.project import Project, question, served
from support.repositories import needs_bubblewrap
from support.scripted_server import Reply, ScriptedServer
from support.worked_run import MARKUP, finish, planner_alone, rounds


def tree_of(summary, name):
    return next(tree for tree in summary["trees"] if tree["tree"] == name)


def test_final_scores_and_both_denominators(worked, summary_of):
    summary = summary_of(worked)
    dev = tree_of(summary, "round0/dev")
    assert dev["scores"] == {
        "tasks": 2,
        "accuracy": (3 / 4 + 1 / 4) / 2,
        "reward": 0.5,
        "vote": 0.5,
        "oracle": 1,
        "pass_at_k": pytest.approx({"1": 3 / 8, "2": (5 / 6 + 1 / 2) / 2, "4": 1}),
    }
    assert dev["accuracy_of_all"] == pytest.approx(1 / 3)
    audit = summary["audit"][1]
    assert (audit["split"], audit["tasks"], audit["runnable"], audit["excluded"]) == (
        "dev",
        3,
        2,
        {"gold_error": 1},
    )


def test_stages_carry_a_skipped_draft_forward_and_count_what_they_did(worked, summary_of):
    planner, validator, fixer = tree_of(summary_of(worked), "round0/dev")["stages"]
    assert (planner["scores"]["accuracy"], validator["scores"], fixer["scores"]["accuracy"]) == (
        3 / 8,
        None,
        0.5,
    )
    assert planner["outcomes"] == {"correct": 3, "wrong": 2, "error": 2, "no_sql": 1}
    assert (planner["drafts"], fixer["scores"]["pass_at_k"]) == (None, {})
    assert (validator["nodes"], validator["samples"]) == (8, 7)
    assert (fixer["nodes"], fixer["skipped"], fixer["samples"]) == (11, 5, 4)
    counts = [
        {name: n for name, n in stage["drafts"].items() if n is not None} for stage in (validator, fixer)
    ]
    assert counts == [
        {"right": 3, "wrong": 5, "false_alarms": 1, "misses": 2, "no_verdict": 1},
        {"right": 2, "wrong": 4, "repaired": 4, "broken": 2},
    ]


def test_breakdowns(worked, summary_of):
    by = tree_of(summary_of(worked), "round0/dev")["by"]
    assert {trait: {name: s["accuracy"] for name, s in slices.items()} for trait, slices in by.items()} == {
        "family": {"prices": 0.75, MARKUP: 0.25},
        "difficulty": {"simple": 0.75, "hard": 0.25},
        "database": {"shop": 0.5},
    }


def test_pair_sets_add_up_over_shards(worked, summary_of):
    """Item 1 has two good drafts and two bad. By value, its error beats the right draft that was broken."""
    sets = tree_of(summary_of(worked), "round0/train")["pair_sets"]
    keys = ("pair_set", "pairs", "groups", "groups_without_signal", "inverted")
    assert [[each[key] for key in keys] for each in sets] == [["indep", 4, 2, 1, 0], ["collab", 4, 2, 1, 1]]


def test_rounds_are_compared_with_the_one_before_and_arms_with_each_other(arms, summary_of):
    summary = summary_of(arms)
    keys = ("round", "against", "difference", "improved", "worsened", "finding")
    assert [[each[key] for key in keys] for each in summary["comparisons"]] == [
        ["round0", "base", 10 / 40, 10, 0, "better"],
        ["round1-indep", "round0", 2 / 40, 4, 2, "cannot_tell"],
        ["round1-collab", "round0", 14 / 40, 15, 1, "better"],
        ["round1-collab", "round1-indep", 12 / 40, 12, 0, "better"],
    ]
    headline = summary["headline"]
    assert (headline["finding"], headline["title"]) == ("mixed", "Round 1 (collab) helped.")
    assert "Arm collab beat indep" in headline["details"][2]


def test_paraphrases_count_once_and_a_later_round_is_also_compared_with_the_first(tmp_path, summary_of):
    solved = {"round0": (), "round1": range(3), "round2": ()}
    summary = summary_of(rounds(tmp_path, solved, tasks=5, paraphrases=8))
    first, _, overall = summary["comparisons"]
    assert (first["tasks"], first["clusters"], first["improved"], first["finding"]) == (
        40,
        5,
        24,
        "cannot_tell",
    )
    assert (overall["kind"], overall["against"], overall["difference"]) == ("first", "round0", 0)
    assert summary["headline"]["title"] == "This run cannot tell whether round 2 helped."


def test_pass_at_k_uses_one_temperature_and_train_alone_is_called_so(tmp_path, summary_of):
    stage = {"k": 6, "temperature": [0, 0.9]}
    _, config = planner_alone(tmp_path, lambda *_: "SELECT 2.5", [question(1)], split="train", stage=stage)
    summary = summary_of(finish(config))
    assert list(summary["trees"][0]["scores"]["pass_at_k"]) == ["1", "2", "3"]
    assert summary["headline"]["finding"] == "no_held_out"


def test_a_run_in_which_nothing_can_run_still_reports(tmp_path, summary_of, capsys):
    _, config = planner_alone(tmp_path, lambda *_: "", [question(1) | {"db_id": "absent"}])
    assert summary_of(finish(config))["headline"]["finding"] == "nothing_ran"
    assert "absent" in (config.output / "report.html").read_text(encoding="utf-8")
    print_summary(config.output)
    assert "dev: 1 of 1 task excluded (1 missing_database)." in capsys.readouterr().out


@needs_bubblewrap
def test_families_with_their_own_stages(agents, summary_of):
    (dev,) = summary_of(agents)["trees"]
    families = {
        name: (s["accuracy"], s["vote"], list(s["pass_at_k"])) for name, s in dev["by"]["family"].items()
    }
    assert families == {"sql": (1, 1, ["1", "2", "3"]), "bash": (0.5, None, ["1", "2"])}
    assert (dev["scores"]["accuracy"], dev["scores"]["vote"]) == (0.75, None)
    assert all(stage["completion_tokens"] > 0 == stage["uncounted"] for stage in dev["stages"])


def test_the_closing_summary_needs_only_its_file(worked, tmp_path, capsys):
    (tmp_path / "summary.json").write_bytes((worked.output / "summary.json").read_bytes())
    print_summary(tmp_path)
    text = capsys.readouterr().out
    rows = [line.split() for line in text.splitlines()]
    assert ["round0/dev", "2", "37.5%", "50.0%", "50.0%", "100.0%"] in rows
    assert ["collab", "round0", "4", "2"] in [row[:4] for row in rows]
    assert "dev: 1 of 3 tasks excluded (1 gold_error)." in text
    assert "round0/dev scores 50.0% of the 2 that ran and 33.3% of all 3." in text
    assert str(tmp_path / "report.html") in text
    assert "[bold red]" in text and "\x1b[2J" not in text


@pytest.mark.parametrize("content, advice", [("{", "run report"), (json.dumps({"format": 99}), "Upgrade")])
def test_an_unreadable_summary_is_named(tmp_path, content, advice):
    (tmp_path / "summary.json").write_text(content)
    with pytest.raises(InputError, match=advice):
        print_summary(tmp_path)


def test_a_family_that_no_stage_takes_is_not_counted_as_wrong(tmp_path):
    with ScriptedServer(lambda *_: "SELECT 2.5") as server:
        stage = {"name": "planner", "model": "m", "prompt": "planner", "families": ["sampled"]}
        project = Project(tmp_path, models={"m": served(server)}, stages=[stage])
        project.write_questions("train", [question(1) | {"family": "sampled"}, question(2)])
        project.grow("all")
    assert json.loads((project.results / "summary.json").read_text())["trees"][0]["accuracy_of_all"] == 1


@pytest.mark.parametrize(
    ("reply", "advice"),
    [
        (Reply("SELECT 1"), []),
        (Reply("SELECT 2"), ["No final answer was right"]),
        (Reply("Let me see", "length"), ["No final answer was right", "were cut off"]),
    ],
)
def test_a_run_that_teaches_nothing_says_what_to_try(tmp_path, summary_of, reply, advice):
    asked = [{"question": "Say one.", "sql": "SELECT 1", "db_id": "shop"}]
    _, config = planner_alone(tmp_path, lambda *_: reply, asked, target="all")
    notes = summary_of(config)["notes"]
    assert all(words in note for words, note in zip(advice, notes, strict=True))


@pytest.mark.parametrize(("fixes", "warned"), [(1, True), (2, False)])
def test_a_set_of_only_cross_prompt_pairs_is_pointed_out(tmp_path, capsys, server, fixes, warned):
    project = Project(tmp_path, train=2, **pipeline(server, k=(1, 4, fixes)))
    project.settings["pairs"] = [{"name": "fixer", "stage": "fixer", "within": "draft"}]
    project.grow("all")
    assert ("is cross-prompt" in capsys.readouterr().out) == warned
