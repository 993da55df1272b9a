"""Rows that a server's context stopped are drawn again once it is raised, and only then."""

import shutil
from dataclasses import replace

import pytest

from rollmill.rollout.shelves import ServerShelf, Shelf
from support.project import Project, question, served
from support.scripted_server import Reply, ScriptedServer
from support.tiny_model import make_tokenizer

SAMPLES = "round0/train/stages/planner/samples/0"
LONG_REPLY = "I ponder. " * 60 + "\n```sql\nSELECT 1\n```"
declaring = pytest.mark.parametrize("models", [["model"], None], ids=["declared", "undeclared"])


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return make_tokenizer(tmp_path_factory.mktemp("tokenizer"))


def planner(folder, server, tokenizer=None, **stage):
    """Its second question is the longer."""
    model = served(server, **({"model": str(tokenizer), "chat_format": None} if tokenizer else {}))
    stage = {"name": "planner", "model": "m", "prompt": "planner", "k": 2, "max_tokens": 1000} | stage
    project = Project(folder, models={"m": model}, stages=[stage])
    project.write_questions("train", [question(1), question(2) | {"evidence": "long " * 400}])
    return project


def context_with_room(tokens, folder, server, tokenizer=None, **stage):
    """A context that leaves this many tokens after the longer question's prompt."""
    project = planner(folder / "measured", server, tokenizer, **stage)
    project.grow()
    server.generations = 0
    return project.table(SAMPLES)["prompt_tokens"].max() + tokens


def endings(project):
    return project.table(SAMPLES)["finish_reason"].to_list()


def generated(project, server):
    before = server.generations
    project.grow()
    return server.generations - before


def store_as_the_first_release_did(patch):
    async def put(self, engine, draw, row, follow_up):
        if getattr(row, "finish_reason", None) != "context":
            await Shelf.put(self, engine, draw, replace(row, room=None), follow_up)
        return replace(row, room=None)

    patch.setattr(ServerShelf, "put", put)


@declaring
@pytest.mark.parametrize("with_ids", [True, False], ids=["ids", "text"])
@pytest.mark.parametrize("old_cache", [False, True], ids=["new", "old"])
def test_a_reply_cut_short_follows_the_context(tmp_path, tokenizer, monkeypatch, models, with_ids, old_cache):
    tokenizer = tokenizer if with_ids else None
    with ScriptedServer(lambda *_: LONG_REPLY, models=models, tokenizer=tokenizer) as server:
        server.context_length = context_with_room(20, tmp_path, server, tokenizer)
        project = planner(tmp_path, server, tokenizer)
        with monkeypatch.context() as patch:
            if old_cache:
                store_as_the_first_release_did(patch)
            project.grow()
        assert endings(project) == ["stop", "stop", "length", "length"]
        assert generated(project, server) == 0

        for raised_by, expected in ((100, "length"), (2000, "stop")):
            before = project.table(SAMPLES)["text"][3]
            server.context_length += raised_by
            assert generated(project, server) in (2, 3)  # the third is one token, to find the room
            assert endings(project) == ["stop", "stop", expected, expected]
            assert len(project.table(SAMPLES)["text"][3]) > len(before)
            assert generated(project, server) == 0
    project.grow()
    assert endings(project) == ["stop"] * 4


@declaring
@pytest.mark.parametrize("reply", [LONG_REPLY, Reply("A server's own cap", "length")], ids=["ours", "theirs"])
def test_a_reply_that_met_another_limit_stays(tmp_path, models, reply):
    with ScriptedServer(lambda *_: reply, models=models, context_length=5000) as server:
        project = planner(tmp_path, server, max_tokens=50)
        project.grow()
        server.context_length *= 2
        assert (endings(project), generated(project, server)) == (["length"] * 4, 0)


@declaring
@pytest.mark.parametrize("old_cache", [False, True], ids=["new", "old"])
def test_an_episode_follows_the_context(tmp_path, tokenizer, monkeypatch, models, old_cache):
    stage = {"prompt": "sql-agent", "max_turns": 3}
    with ScriptedServer(lambda *_: "Hmm. " * 40, models=models, tokenizer=tokenizer) as server:
        context_with_room(0, tmp_path, server, tokenizer, **stage)
        server.context_length = max(len(request["prompt"]) for request in server.requests) - 50
        project = planner(tmp_path, server, tokenizer, **stage)
        with monkeypatch.context() as patch:
            if old_cache:
                store_as_the_first_release_did(patch)
            project.grow()
        assert endings(project) == ["max_turns", "max_turns", "context", "context"]
        assert generated(project, server) == 0
        server.context_length += 2000
        assert generated(project, server) in (6, 7)
        assert endings(project) == ["max_turns"] * 4


def test_a_server_that_is_down_leaves_the_rows_as_they_are(tmp_path):
    with ScriptedServer(lambda *_: LONG_REPLY) as server:
        server.context_length = context_with_room(-5, tmp_path, server)
        project = planner(tmp_path, server)
        project.grow()
    shutil.rmtree(project.results / "round0")
    project.grow()
    assert endings(project) == ["stop", "stop", "context", "context"]


@pytest.mark.parametrize("models", [["model"], pytest.param(None, marks=pytest.mark.slow)])
def test_a_plain_rerun_notices_a_raised_context_and_nothing_else(tmp_path, models):
    def run():
        return project.snakemake(f"results/{SAMPLES}.parquet").stdout

    with ScriptedServer(lambda *_: LONG_REPLY, models=models) as server:
        server.context_length = context_with_room(-5, tmp_path, server)
        project = planner(tmp_path, server)
        assert "Raise it and run again" in run()
        assert "Nothing to be done" in run()
    assert "Nothing to be done" in run()
    with server:
        server.context_length += 2000
        assert "2 rows reused, 2 new" in run()
        assert endings(project) == ["stop"] * 4
        assert "Nothing to be done" in run()
