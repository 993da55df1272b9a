"""Choosing among the pairs of a tree that is already sampled, and ids that hold across runs."""

import itertools
import json
import shutil

import pytest

from rollmill.core.config import parse_config
from rollmill.core.errors import ConfigError, InputError
from rollmill.report import Results
from rollmill.rollout.pair_filter import check_filters
from rollmill.tasks.corrections import dropped_pairs
from support.cast import by_seed, spent
from support.project import Project, question, served
from support.scripted_server import ScriptedServer
from support.task_files import write_jsonl
from support.worlds import World, planted, summarised

RIGHT, NEAR, FAR = (
    f"SELECT {column} FROM item WHERE id = 1" for column in ("price", "-price", "name, id, 77")
)


def replayed(folder, replies=(RIGHT, NEAR, FAR), **rules):
    project = Project(
        folder,
        models={"old": {"engine": "replay", "path": "replies.jsonl"}},
        stages=[{"name": "planner", "model": "old", "prompt": "planner", "k": len(replies)}],
        pairs=[{"name": "set", "stage": "planner"} | rules],
    )
    project.write_questions("train", [question(1) | {"task_id": "t"}])
    write_jsonl(folder / "replies.jsonl", [{"task_id": "t", "reply": each} for each in replies])
    return project


def sampled(folder, server, **stage):
    return Project(
        folder,
        models={"m": served(server)},
        stages=[{"name": "planner", "model": "m", "prompt": "planner", "k": 2} | stage],
        pairs=[{"name": "set", "stage": "planner"}],
    )


def exported(project, name="set"):
    return project.lines(f"export/round0/pairs/{name}.jsonl")


def rejected(project):
    return [row["rejected"][0]["content"] for row in exported(project)]


def test_the_next_best_pair_takes_the_place_of_one_that_fails(tmp_path):
    project = replayed(tmp_path, max_per_group=1, rejected="hardest", where="similarity < 0.9")
    summary = summarised(project)
    assert rejected(project) == [FAR]
    assert any("`where` left out 1, and 1 next best took their place" in each for each in summary["notes"])
    for where, kept in {
        "rejected | length == chosen.length + 1 and '-price' in rejected": [NEAR],
        "margin > 1 or chosen.length / (rejected.length * 0) > 0": [],
    }.items():
        project.settings["pairs"][0]["where"] = where
        project.grow()
        assert rejected(project) == kept


@pytest.mark.parametrize(
    ("where", "complaint"),
    [
        ("margn > 0", "Did you mean 'margin'"),
        ("margin > 5 and chosen.lenght > 1", "Did you mean 'length'"),
        ("len(chosen) > 1", "chosen.length"),
        ("margin > 5 and chosen > 100", "chosen.length"),
        ("margin > 5 and (chosen | lenght) > 1", "lenght"),
        ("rejected.status == 'eror'", "Did you mean 'error'"),
        ("{{ margin > 0 }}", "not a Jinja expression"),
    ],
)
def test_a_typo_is_refused(tmp_path, where, complaint):
    with pytest.raises(ConfigError, match=rf"pairs\[0\]\.where.*{complaint}"):
        check_filters(parse_config(replayed(tmp_path, where=where).settings))


def test_a_dry_run_makes_that_check(tmp_path):
    with pytest.raises(ConfigError, match="margn"):
        replayed(tmp_path, where="margn > 0").check()


def test_a_filter_reruns_no_sampling_job_and_draws_no_more(tmp_path, server):
    project = sampled(tmp_path, server, max_k=8)
    project.run("pairs")
    assert spent(server) and len(exported(project)) == 4
    project.settings["pairs"][0]["where"] = "margin > 1"
    assert "generate" not in project.run("pairs", "--dry-run").stdout
    project.grow()
    assert (spent(server), exported(project)) == ({}, [])


def test_a_filter_on_sure_pairs_keeps_their_evidence(tmp_path):
    with ScriptedServer(World(critique=0.6)) as server:
        project = planted(tmp_path, server, 24)
        project.grow()
        first, *others = exported(project)
        assert spent(server) and len(others) > 2
        project.settings["pairs"][0]["where"] = f"chosen.text == {first['chosen'][0]['content']!r}"
        (figures,) = summarised(project)["trees"][0]["pair_sets"]
        assert spent(server) == {}
    assert exported(project) == [first]
    assert [figures[key] for key in ("pairs", "filtered", "withheld")] == [1, len(others), False]


def test_an_exported_row_with_a_drop_drops_that_pair_alone(tmp_path, server, capsys):
    project = sampled(tmp_path, server, k=4)
    project.run()
    spent(server)
    first, second, *others = rows = exported(project)
    results = Results(project.results)
    assert sorted(results.sql("FROM pairs")["pair_id"]) == sorted({row["pair_id"] for row in rows})
    assert first["pair_id"] in repr(results.show("set")) and first["pair_id"] in repr(
        results.show(first["task_id"])
    )
    won, lost = repr(results.show(first["pair_id"])).split("Chosen -")[1].split("Rejected -")
    assert first["chosen"][0]["content"].split("\n")[1] in won
    assert first["rejected"][0]["content"].split("\n")[1] in lost

    write_jsonl(tmp_path / "fixes.jsonl", [first | {"drop": "lucky"}, second | {"drop": False}, *others])
    project.settings["audit"] = {"corrections": "fixes.jsonl"}
    project.run()
    assert exported(project) == [second, *others]
    assert any("corrections dropped 1. That leaves 3." in each for each in project.summary()["notes"])

    write_jsonl(
        tmp_path / "fixes.jsonl",
        [{"pair_id": each, "drop": 1} for each in (second["pair_id"], f"pair-{0:016}")],
    )
    assert "lacks 1 of the 2 pairs to drop" in project.run().stdout
    assert (exported(project), spent(server)) == ([first, *others], {})


def test_a_selectors_pairs_are_dropped_one_by_one(tmp_path, server):
    project = replayed(tmp_path, stage="pick", max_per_group=4)
    project.settings["models"]["m"] = served(server)
    project.settings["stages"].append(
        {"name": "pick", "model": "m", "prompt": "selector", "output": "choice"}
    )
    project.grow()
    first, *others = exported(project)
    assert len({row["pair_id"] for row in others}) == 4
    (tmp_path / "fixes.csv").write_text(f"Pair ID,drop\n{first['pair_id']},yes\n")
    project.settings["audit"] = {"corrections": "fixes.csv"}
    project.grow()
    assert exported(project) == others


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("pair_id,drop\npair-12,yes\n", "line 2.*no pair's id"),
        ("task_id,chosen_id,drop\nt,a,yes\n", "rejected_id"),
        (f"pair_id,remove\npair-{0:016},yes\n", "column `drop`"),
        (f"pair_id,sql\npair-{0:016},SELECT 1\n", "no gold of its own"),
    ],
)
def test_a_row_that_names_a_pair_badly_is_refused(tmp_path, text, complaint):
    (tmp_path / "fixes.csv").write_text(text)
    with pytest.raises(InputError, match=complaint):
        dropped_pairs(tmp_path / "fixes.csv")


def test_runs_share_a_samples_id_only_where_they_share_the_sample(tmp_path):
    """The engine answers one request differently each time."""
    count, runs = itertools.count(), []
    with ScriptedServer(lambda *asked: f"Try {next(count)}.\n{by_seed(*asked)}") as server:
        project = sampled(tmp_path, server)
        usual = json.dumps(project.settings)
        for change in ({}, {"shards": 2}, {"seed": 1}, {"cache": "another"}):
            project.settings = json.loads(usual) | change
            shutil.rmtree(project.results / "round0", ignore_errors=True)
            project.grow()
            ids = project.table("round0/train/stages/*/samples/*")["sample_id"]
            runs.append({*ids, *(row["pair_id"] for row in exported(project))})
    assert runs[0] == runs[1]
    assert len(runs[0] | runs[2] | runs[3]) == 3 * (4 + 2)
