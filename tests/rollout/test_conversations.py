"""A stage's `messages`, on examples/chat: what the model is sent, and what trainers get."""

import csv
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from typer.testing import CliRunner

from rollmill.cli.app import app
from rollmill.core.config.stages import Stage
from rollmill.core.errors import ConfigError, FaultyTasksError, InputError
from rollmill.exports.check import TRAINERS, check_export
from rollmill.exports.tokens import IGNORED_LABEL
from rollmill.prompts.templates import StageTemplate
from rollmill.training.examples import Encoder
from support.chat_server import ChatServer
from support.chats import renderer_of, said, with_template
from support.project import CHECKOUT, Project, served
from support.scripted_server import ScriptedServer
from support.task_files import write_jsonl
from support.tiny_model import make_tiny_model


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


STOCK = [
    said("system", "You count stock."),
    said("user", "How many bolts?"),
    said("assistant", "", tool_calls=[call("count", item="bolt"), call("shelf", number=2)]),
    said("tool", "7", name="count"),
    said("tool", "full", name="shelf"),
]
ROOM = [said("user", "Hello."), said("assistant", "Room 7 is yours."), said("user", "Which room?")]
ROWS = [{"task_id": name, "history": each, "answer": 7} for name, each in (("stock", STOCK), ("room", ROOM))]


def alternate(*arguments):
    return f"It is {7 + arguments[-1] % 2}."


def chat_project(folder, model, rows=None, **stage):
    settings = yaml.safe_load((CHECKOUT / "examples/chat/config.yaml").read_text())
    project = Project(folder, train=0, **settings | {"models": {"small": model}})
    shutil.copytree(CHECKOUT / "examples/chat", folder, dirs_exist_ok=True)
    project.settings["stages"][0] |= stage
    if rows:
        write_jsonl(folder / "chats.jsonl", rows)
    return project


def sent_conversations(project):
    rows = project.table("round0/train/stages/reply/prompts/*").to_dicts()
    return [json.loads(row["messages_json"] or "null") or row["messages"] for row in rows]


def test_the_example_pairs_replies_to_its_conversations(tmp_path, server):
    server.reply = lambda model, prompt, seed: "Room 214." if seed % 2 else "No idea."
    project = chat_project(tmp_path, served(server))
    project.grow("all")
    hotel = json.loads((tmp_path / "chats.jsonl").read_text().splitlines()[0])["history"]
    (pair,) = project.lines("export/round0/pairs/reply.jsonl")
    assert (pair["prompt"], pair["chosen"]) == (hotel, [said("assistant", "Room 214.")])
    assert project.table("tasks")["question"][0] == "Sorry, which room was that?"


def test_turns_reach_every_export_unlearnt_and_are_read_back(tmp_path):
    folder = with_template(make_tiny_model(tmp_path / "model"), "qwen2_5")
    renderer = renderer_of(folder)
    with ScriptedServer(alternate, tokenizer=folder) as server:
        project = chat_project(tmp_path / "run", served(server, model=folder, chat_format=None), ROWS)
        project.settings["exports"] = {name: ["reply"] for name in ("sft", "kto", "groups")}
        project.grow("all")
        assert {each["prompt"] for each in server.requests} == {renderer.render(STOCK), renderer.render(ROOM)}
        export = project.results / "export"
        for name in ("round0/pairs/reply", "round0/sft/reply", "round0/kto/reply", "rl/train_prompts"):
            prompts = {row["task_id"]: row["prompt"] for row in project.lines(f"export/{name}.jsonl")}
            assert prompts == {"stock": STOCK, "room": ROOM}
        groups = project.lines("export/round0/groups/reply.jsonl")
        assert groups[0]["messages"][:-1] == STOCK
        trained = [
            Encoder(renderer).example(row).ids for row in project.lines("export/round0/sft/reply.jsonl")
        ]
        learnt = {
            renderer.decode([t for t in row["labels"] if t != IGNORED_LABEL]) for row in groups + trained
        }
        assert learnt == {"It is 7.<|im_end|>", "It is 8.<|im_end|>"}
        findings = check_export(export / "rl/train.parquet", TRAINERS["verl"], renderer)
        assert findings.longest == len(renderer.encode(renderer.render(STOCK)))
        shown = CliRunner().invoke(app, ["show", groups[0]["sample_id"], "--results", str(project.results)])
        assert '"arguments": {"item": "bolt"}' in shown.output and "<tool_response>" in shown.output

        pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "structs.parquet")
        with (tmp_path / "cells.csv").open("w") as file:
            cells = [(row["task_id"], json.dumps(row["history"]), 7) for row in ROWS]
            csv.writer(file).writerows([ROWS[0].keys(), *cells])
        shutil.copytree(export, export := tmp_path / "export")
        truth = "reward_model.ground_truth.target_json.answer"
        for path, fields, expected in (
            (tmp_path / "structs.parquet", {}, [STOCK, ROOM]),
            (tmp_path / "cells.csv", {}, [STOCK, ROOM]),
            (export / "rl/train.parquet", {"history": "prompt", "answer": truth}, [STOCK, ROOM]),
            (
                export / "round0/kto/reply.jsonl",
                {"history": "prompt", "answer": "score"},
                [STOCK] * 2 + [ROOM] * 2,
            ),
        ):
            project.settings["data"][0] |= {"path": path, "fields": fields}
            project.grow("rollouts")
            assert sent_conversations(project) == expected


def test_a_chat_api_gets_them_for_an_agent_a_later_stage_and_a_selector(tmp_path):
    def reply(body, seed):
        if body.get("tools") and not any(each.get("name") == "price" for each in body["messages"]):
            return {"tool_calls": [{"id": "x", "function": {"name": "price", "arguments": "{}"}}]}
        return "1" if "Candidate" in str(body) else alternate(seed)

    with ChatServer(reply) as server:
        project = chat_project(tmp_path, server.model(), ROWS, max_turns=3, system="Be brief.")
        with (tmp_path / "chat.py").open("a") as file:
            file.write(
                "\n    def tools(self, task):\n        return [price]\n\n\n"
                'def price() -> int:\n    "Of a bolt."\n    return 3\n'
            )
        (tmp_path / "again.jinja").write_text("Is it {{ draft.answer }}?")
        later = {"model": "small", "environment": "chat"}
        project.settings["stages"] += [
            later | {"name": "again", "messages": "history", "prompt": "again.jinja", "k": 2},
            later | {"name": "pick", "prompt": "selector", "output": "choice"},
        ]
        project.grow("all")
    bodies = [body["messages"] for body in server.served]
    agent = next(each for each in bodies if len(each) == len(STOCK) + 2)
    ids = [each["id"] for message in agent for each in message.get("tool_calls", ())]
    assert len(set(ids)) == 3 and ids == [each["tool_call_id"] for each in agent if each["role"] == "tool"]
    assert agent[0] == STOCK[0] and [said("system", "Be brief."), *ROOM] in bodies
    assert [*ROOM, said("user", "Is it 7?")] in bodies
    assert any("Assistant: Room 7 is yours.\n\nUser: Which room?" in each[0]["content"] for each in bodies)
    rows = [row for row in project.lines("export/round0/sft/reply.jsonl") if row["task_id"] == "stock"]
    assert [len(row["prompt"]) for row in rows] == [5, 7] and rows[0]["prompt"] == STOCK


def test_a_replay_never_guesses_between_conversations_that_end_alike(tmp_path):
    rows = [{"question": each, "answer": 7} for each in (ROOM, ROOM[2:], [said("user", "Which floor?")])]
    project = chat_project(tmp_path, {"engine": "replay", "path": "replies.jsonl"}, rows, messages="question")
    (tmp_path / "chat.py").write_text((tmp_path / "chat.py").read_text().replace("history", "question"))
    replies = [{"question": each, "replies": ["7", "8"]} for each in ("Which room?", "Which floor?")]
    write_jsonl(tmp_path / "replies.jsonl", replies)
    project.grow("all")
    (pair,) = project.lines("export/round0/pairs/reply.jsonl")
    assert pair["prompt"] == rows[2]["question"]


def test_faults_are_named_before_anything_is_sampled(tmp_path, server):
    project = chat_project(tmp_path, served(server), [ROWS[1], ROWS[0] | {"history": ROOM[:2]}])
    with pytest.raises(InputError, match=r"task 'stock' \(number 2 .* ends with the assistant's turn"):
        project.grow()
    write_jsonl(tmp_path / "chats.jsonl", ROWS[:1])
    with pytest.raises(FaultyTasksError, match=r"stock: .* leaves out 2 of this conversation's 2 tool calls"):
        project.grow()
    (tmp_path / "later.jinja").write_text("{{ history }} {{ draft }}")
    project.settings["stages"] += [
        {"name": "b", "model": "small", "environment": "chat", "prompt": "later.jinja"}
    ]
    with pytest.raises(InputError, match=r"later\.jinja .* give the stage `messages: history`"):
        project.grow()
    project.settings["stages"][0]["messages"] = "histroy"
    with pytest.raises(ConfigError, match=r"messages: 'histroy' .* Did you mean 'history'"):
        project.check()
    assert not server.requests


def sent(history):
    return StageTemplate(Stage(name="s", model="m", messages="history")).messages({"history": history})


def test_openais_spelling_gives_the_same_messages():
    calls = [{"name": "count", "arguments": '{"item": "bolt"}'}, call("shelf", number=2) | {"id": None}]
    asked = said("user", [{"type": "text", "text": "How many bolts?"}], tool_calls=[], name=None)
    assert sent([STOCK[0], asked, said("assistant", None, tool_calls=calls), *STOCK[3:]]) == STOCK


@pytest.mark.parametrize(
    ("history", "problem"),
    [
        ("Hello", "should be a list of messages"),
        ([], "it is empty"),
        ([{"from": "human", "value": "Hi"}], "message 1: it should be an object with `role`"),
        ([*ROOM, said("human", "Hi")], "message 4: no role is called 'human'"),
        ([said("user", None)], "no `content`"),
        ([said("user", [{"type": "image_url"}])], "Only text"),
        ([said("assistant", "", tool_calls=[{"name": "f", "arguments": "{a"}])], "should be a JSON object"),
    ],
)
def test_a_malformed_conversation_is_refused(history, problem):
    with pytest.raises(InputError, match=problem):
        sent(history)
