"""Replies made elsewhere, from their file to the exports."""

import json
import shutil

import pytest

from rollmill.core.choices import Choice
from rollmill.core.config import load_config
from rollmill.core.errors import ConfigError, InputError
from rollmill.core.plan import Plan
from rollmill.dag.files import Dag
from rollmill.prompts.replies import parse_reply
from rollmill.rollout.estimate import estimate
from rollmill.rollout.generate import generate
from rollmill.rollout.replay import as_sampled
from rollmill.rollout.shard import shards
from support.cast import spent
from support.project import CHECKOUT, Project, question, served
from support.task_files import write_jsonl
from support.tiny_model import make_tokenizer
from support.worlds import summarised


def right(item, mark=0):
    return f"SELECT price AS c{mark} FROM item WHERE id = {item}"


def wrong(mark=0):
    return f"SELECT name AS c{mark} FROM item"


def write_replies(project, replies):
    rows = [{"task_id": f"t{item}", "reply": text} for item, texts in replies.items() for text in texts]
    (project.folder / "replies.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def replaying(folder, replies, *, dev=0, **stage):
    project = Project(
        folder,
        dev=dev,
        models={"old": {"engine": "replay", "path": "replies.jsonl"}},
        stages=[{"name": "planner", "model": "old", "prompt": "planner", "k": 4} | stage],
        pairs=[{"name": "planner", "stage": "planner"}],
    )
    project.write_questions("train", [question(n) | {"task_id": f"t{n}"} for n in range(1, 5)])
    write_replies(project, replies)
    return project


def texts(project, stage="planner"):
    return project.table(f"round0/train/stages/{stage}/samples/*")["text"].to_list()


def test_the_example_runs_and_runs_again_after_an_edit(tmp_path):
    project = Project(tmp_path)
    for folder in ("demo", "examples/replay"):
        shutil.copytree(CHECKOUT / folder, tmp_path / folder)
    command = ("run", "--configfile", "examples/replay/config.yaml", "--cores", 1)
    said = project.rollmill(*command).stdout
    summary = json.loads((project.results / "replay/summary.json").read_text())
    assert summary["trees"][0]["scores"]["accuracy"] == pytest.approx((1 / 2 + 1 + 1 / 4) / 3)
    assert summary["audit"][0]["excluded"] == {"no_reply": 1}
    assert "line 5: no task has the id 'bookshop-9'" in said
    assert len(project.lines("replay/export/round0/pairs/planner.jsonl")) == 3
    best = project.lines("replay/export/round0/sft/planner.jsonl")[1]["completion"][0]["content"]
    assert best.startswith("<think>\nPrices are in books.\n</think>\n\nSELECT price")

    replies = tmp_path / "examples/replay/replies.jsonl"
    replies.write_text(replies.read_text().replace("bookshop-9", "bookshop-4"))
    project.rollmill("run", "rollouts", *command[1:])
    assert (
        project.lines("replay/round0/train/trajectories.jsonl")[3]["trajectories"][0]["answer"] == "SELECT 9"
    )
    assert not (project.results / "replay/unused_replies.jsonl").exists()


def test_a_batch_is_graded_as_live_replies_are_in_the_order_of_its_ids(tmp_path):
    def result(number, reason, *blocks):
        message = {"type": "message", "role": "assistant", "content": blocks, "stop_reason": reason}
        return {"custom_id": f"t1-{number}", "result": {"type": "succeeded", "message": message}}

    project = replaying(tmp_path, {})
    project.settings["exports"] = {"sft": ["planner"]}
    thought = {"type": "thinking", "thinking": "Look it up.", "signature": "x"}
    rows = [
        result(10, "end_turn", {"type": "text", "text": wrong()}),
        result(3, "refusal", {"type": "text", "text": right(1)}),
        result(2, "max_tokens", {"type": "text", "text": right(1)}),
        result(1, "tool_use", thought, {"type": "tool_use", "name": "run", "input": {"sql": right(1)}}),
    ]
    write_jsonl(tmp_path / "replies.jsonl", rows)
    project.grow()
    folder = "round0/train/stages/planner"
    samples = project.table(f"{folder}/samples/*").join(project.table(f"{folder}/grades/*"), on="sample_id")
    assert samples.sort("index").select("finish_reason", "status", "correct").rows() == [
        ("stop", "ok", True),
        ("length", "ok", True),
        ("content_filter", "content_filter", False),
        ("stop", "ok", False),
    ]
    (row,) = project.lines("export/round0/sft/planner.jsonl")
    assert "Look it up." in row["completion"][0]["content"]


def test_a_change_of_fields_reads_the_file_again(tmp_path):
    project = replaying(tmp_path, {})
    write_jsonl(tmp_path / "replies.jsonl", [{"task_id": "t1", "output": right(1), "predict": wrong()}])
    for column, text in (("output", right(1)), ("predict", wrong())):
        project.settings["models"]["old"]["fields"] = {"reply": column}
        project.run("rollouts")
        assert texts(project) == [text]


def test_uneven_groups_weigh_the_same(tmp_path):
    replies = {
        1: [right(1), wrong()],
        2: [wrong(), wrong(), wrong(1), right(2), right(2, 1)],
        3: [right(3)] * 3,
        9: ["a", "b"],
    }
    project = replaying(tmp_path, replies, dev=1)
    project.settings["models"]["old"]["model"] = str(make_tokenizer(tmp_path / "tokenizer"))
    summary = summarised(project)
    scores = summary["trees"][0]["scores"]
    assert scores["pass_at_k"] == pytest.approx({"1": (1 / 2 + 1 / 4 + 1) / 3, "2": (1 + 1 / 2 + 1) / 3})
    assert scores["accuracy"] == scores["pass_at_k"]["1"]
    assert [each["excluded"] for each in summary["audit"]] == [{"no_reply": 1}] * 2
    assert "left out 2 samples with no task" in summary["notes"][0]
    unused = [(row["where"], row["task_id"]) for row in project.lines("unused_replies.jsonl")]
    assert unused == [("replies.jsonl, line 11", "t9"), ("replies.jsonl, line 12", "t9")]
    weights = project.table("round0/train/leaves/*")["weight"].to_list()
    assert weights == pytest.approx([1 / 2] * 2 + [1 / 4] * 4 + [1 / 3] * 3)
    pairs = project.lines("export/round0/pairs/planner.jsonl")
    assert [row["chosen"][0]["content"] for row in pairs] == [right(1), right(2), right(2)]
    groups = project.lines("export/round0/groups/planner.jsonl")
    assert [row["advantage"] for row in groups] == [0.5, -0.5, -0.25, -0.25, -0.25, 0.75, 0, 0, 0]


@pytest.mark.parametrize("fuse", [False, True])
def test_max_k_stops_at_its_pairs_or_at_the_last_reply(tmp_path, fuse):
    first = [wrong(), wrong(1), right(1), right(1), f"Like so:\n{right(1)}", wrong(2)]
    replies = {1: first, 2: [wrong(), wrong(1), wrong(2)], 3: [right(3)]}
    project = replaying(tmp_path, replies, k=2, max_k=8)
    project.settings["fuse"] = fuse
    project.grow()
    assert texts(project) == [*first[:5], *replies[2], *replies[3]]
    assert project.table("round0/train/scores/*")["accuracy"].to_list() == [0, 0, 1]


@pytest.mark.parametrize("fuse", [False, True])
def test_a_live_stage_follows_and_samples_only_what_an_edit_changed(tmp_path, server, fuse):
    project = replaying(tmp_path, {1: [right(1), wrong()], 2: [wrong()]}, temperature=0)
    project.settings["models"]["fixer"] = served(server, "fixer")
    project.settings["stages"].append({"name": "fixer", "model": "fixer", "prompt": "fixer", "k": 2})
    project.settings["fuse"] = fuse
    project.grow()
    assert spent(server) == {"fixer": 6}
    assert project.table("round0/train/leaves/*")["weight"].to_list() == [0.25] * 4 + [0.5] * 2
    write_replies(project, {1: [wrong(), wrong(7)], 2: [wrong()]})
    project.grow()
    assert texts(project) == [wrong(), wrong(7), wrong()]
    assert spent(server) == {"fixer": 2}
    shutil.copy(project.results / "round0/train/trajectories.jsonl", tmp_path / "replies.jsonl")
    project.grow()
    assert (texts(project), spent(server)) == ([wrong(), wrong(7), wrong()], {})


def test_sample_chooses_among_tasks_with_replies_and_estimate_counts_them(tmp_path, monkeypatch):
    project = replaying(tmp_path, {2: [right(2)] * 3, 4: [wrong()]})
    project.settings["data"][0]["sample"] = 2
    monkeypatch.chdir(tmp_path)
    (cost,) = estimate(load_config(project.write_config()))
    assert (cost.generations, cost.cached) == (4, 4)


def test_an_edit_during_a_run_stops_it(tmp_path, monkeypatch):
    project = replaying(tmp_path, {1: [right(1)]})
    config = project.grow()
    monkeypatch.chdir(tmp_path)
    before = Dag(config).triggers.prepare()
    write_replies(project, {1: [wrong()]})
    assert Dag(config).triggers.prepare() != before
    with pytest.raises(InputError, match="has changed since this run read it"):
        generate(next(shards(config, Plan(config).trees[0])), ["planner"])


STAGE = {"name": "planner", "model": "old", "prompt": "planner"}


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"stages": [STAGE, STAGE | {"name": "fixer"}]}, r"stages\[1\].model: only a first stage"),
        ({"stages": [STAGE | {"max_turns": 3}]}, "many turns cannot be replayed"),
        ({"models": {"old": {"engine": "replay"}}}, "models.old.path: a `replay` needs its file"),
        ({"models": {"old": {"path": "replies.jsonl"}}}, "set `engine: replay`"),
        (
            {"models": {"old": {"engine": "replay", "path": "gone.jsonl"}}},
            "models.old.path: there is no file",
        ),
        ({"warm_start": {"planner": {"method": "sft"}}}, "a `replay` cannot load new weights"),
        ({"exports": {"groups": ["planner"]}}, "Name the tokenizer in models.old.model"),
        ({"exports": {"rendered": True}}, "it needs a chat template"),
    ],
)
def test_what_cannot_be_replayed_is_refused_with_the_reason(tmp_path, change, complaint):
    project = replaying(tmp_path, {1: [right(1)]})
    with pytest.raises(ConfigError, match=complaint):
        project.check(**change)


@pytest.mark.parametrize("opened", ["", "<think>", "[THINK]"])
@pytest.mark.parametrize(
    ("reply", "content", "reasoning"),
    [
        (Choice("A"), "A", ""),
        (Choice("A", "hm"), "A", "hm"),
        (Choice("", "hm", "length"), "", "hm"),
        (Choice("hm{closer}A"), "A", "hm"),
        (Choice("{opener}hm{closer}A", "hm"), "A", "hm"),
    ],
)
def test_reasoning_is_kept_apart_whether_or_not_the_prompt_opens_it(opened, reply, content, reasoning):
    opener, closer = ("[THINK]", "[/THINK]") if opened == "[THINK]" else ("<think>", "</think>")
    given = Choice(reply.content.format(opener=opener, closer=closer), reply.reasoning, reply.finish_reason)
    parsed = parse_reply(as_sampled(given, opened), opened)
    assert (parsed.content, parsed.reasoning, parsed.unfinished) == (content, reasoning, not content)


def test_real_samples_give_their_known_scores_and_real_pairs(tmp_path, shared_data):
    path = shared_data / "qwen_samples.jsonl"
    project = replaying(tmp_path, {}, k=35)
    project.settings["models"]["old"]["path"] = path
    project.settings["data"] = [
        {"split": "train", "path": path, "databases": shared_data / "bird/dev_databases"}
    ]
    project.settings["schema_text"] = {"values": 0}
    scores = summarised(project)["trees"][0]["scores"]
    assert (scores["tasks"], scores["pass_at_k"]["1"]) == (140, pytest.approx(0.551, abs=0.005))
    assert scores["oracle"] == pytest.approx(0.843, abs=0.01)
    samples = {row["task_id"]: row["samples"] for row in map(json.loads, path.read_text().splitlines())}
    pairs = project.lines("export/round0/pairs/planner.jsonl")
    assert len(pairs) > 100
    for row in pairs:
        assert (row["chosen_score"], row["rejected_score"]) == (1, 0)
        assert {row[side][0]["content"] for side in ("chosen", "rejected")} <= set(samples[row["task_id"]])
