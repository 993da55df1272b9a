"""Rows that a context stopped are drawn again once it is raised, and only then."""

import shutil
from dataclasses import replace

import pytest

from rollmill.core.generation import Completion, Episode
from rollmill.core.ids import digest
from rollmill.store import segments
from rollmill.store.cache import RowCache
from support.fake_vllm import COMMAND, read_journal
from support.project import Project, question, served
from support.scripted_server import Reply, ScriptedServer
from support.tiny_model import make_tiny_model, make_tokenizer

SAMPLES = "round0/train/stages/planner/samples/0"
LONG_REPLY = "I ponder. " * 60 + "\n```sql\nSELECT 1\n```"
declaring = pytest.mark.parametrize("models", [["model"], None], ids=["declared", "undeclared"])
releases = pytest.mark.parametrize("release", ["this", "0.4", "0.2"])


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


def store_as(release, project, *, is_local=False):
    """Rewrites the cached rows as that release stored them."""
    cache = project.results / "cache"
    for kind, row_type in (("samples", Completion), ("episodes", Episode)):
        for folder in cache.glob(f"{kind}/*") if release != "this" else ():
            keys = [key for path in segments.segments(folder) for key in segments.read_keys(path)]
            rows = dict(RowCache(cache, kind, folder.name, row_type).get(keys))
            shutil.rmtree(folder)
            with RowCache(cache, kind, folder.name, row_type) as rewritten:
                for key, row in rows.items():
                    room = {"cramped": True, "context_length": row.context_length}
                    noted = room if release == "0.4" and row.context_length else None
                    if is_local and row.context_length:
                        key, noted = digest(key, row.context_length), None
                    rewritten.put(key, replace(row, context_length=None, room=noted))


@pytest.mark.parametrize("with_ids", [True, False], ids=["ids", "text"])
@releases
def test_a_reply_cut_short_follows_the_context(tmp_path, tokenizer, with_ids, release):
    tokenizer = tokenizer if with_ids else None
    with ScriptedServer(lambda *_: LONG_REPLY, models=["model"], tokenizer=tokenizer) as server:
        server.context_length = context_with_room(20, tmp_path, server, tokenizer)
        project = planner(tmp_path, server, tokenizer)
        project.grow()
        store_as(release, project)
        assert endings(project) == ["stop", "stop", "length", "length"]
        assert generated(project, server) == 0

        for raised_by, expected in ((100, "length"), (2000, "stop")):
            before = project.table(SAMPLES)["text"][3]
            server.context_length += raised_by
            assert generated(project, server) == 2
            assert endings(project) == ["stop", "stop", expected, expected]
            assert len(project.table(SAMPLES)["text"][3]) > len(before)
            assert generated(project, server) == 0
    project.grow()
    assert endings(project) == ["stop"] * 4


def test_the_config_states_the_context_of_a_server_that_does_not(tmp_path):
    with ScriptedServer(lambda *_: LONG_REPLY) as server:
        server.context_length = context_with_room(20, tmp_path, server)
        project = planner(tmp_path, server)
        project.grow()
        assert generated(project, server) == 0
        server.context_length += 2000
        project.settings["models"]["m"]["context_length"] = server.context_length
        assert (generated(project, server), endings(project)) == (2, ["stop"] * 4)


@declaring
@pytest.mark.parametrize("reply", [LONG_REPLY, Reply("A server's own cap", "length")], ids=["ours", "theirs"])
def test_a_reply_that_met_another_limit_stays(tmp_path, models, reply):
    with ScriptedServer(lambda *_: reply, models=models, context_length=5000) as server:
        project = planner(tmp_path, server, max_tokens=50)
        project.grow()
        server.context_length *= 2
        assert (endings(project), generated(project, server)) == (["length"] * 4, 0)


@releases
def test_an_episode_follows_the_context(tmp_path, tokenizer, release):
    stage = {"prompt": "sql-agent", "max_turns": 3}
    with ScriptedServer(lambda *_: "Hmm. " * 40, models=["model"], tokenizer=tokenizer) as server:
        context_with_room(0, tmp_path, server, tokenizer, **stage)
        server.context_length = max(len(request["prompt"]) for request in server.requests) - 50
        project = planner(tmp_path, server, tokenizer, **stage)
        project.grow()
        store_as(release, project)
        assert endings(project) == ["max_turns", "max_turns", "context", "context"]
        assert generated(project, server) == 0
        server.context_length += 2000
        assert generated(project, server) == 6
        assert endings(project) == ["max_turns"] * 4


def test_a_server_that_is_down_leaves_the_rows_as_they_are(tmp_path):
    with ScriptedServer(lambda *_: LONG_REPLY) as server:
        server.context_length = context_with_room(-5, tmp_path, server)
        project = planner(tmp_path, server)
        project.grow()
    shutil.rmtree(project.results / "round0")
    project.grow()
    assert endings(project) == ["stop", "stop", "context", "context"]


def test_a_plain_rerun_notices_a_raised_context_and_nothing_else(tmp_path):
    def run():
        return project.run(f"results/{SAMPLES}.parquet").stdout

    with ScriptedServer(lambda *_: LONG_REPLY, models=["model"]) as server:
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


@pytest.mark.parametrize("release", ["this", "0.4"])
def test_a_local_model_follows_its_context_length(tmp_path, monkeypatch, release):
    monkeypatch.setenv("ROLLMILL_LEASE_DIR", str(tmp_path / "leases"))
    journal, weights = tmp_path / "journal", make_tiny_model(tmp_path / "weights")
    model = {"engine": "vllm", "model": weights, "command": COMMAND, "gpus": 0, "context_length": 2000}
    stage = {"name": "planner", "model": "m", "prompt": "planner", "k": 2}
    project = Project(tmp_path, models={"m": model | {"args": ["--fake-journal", journal]}}, stages=[stage])
    project.write_questions("train", [question(1), question(2) | {"evidence": "long " * 2000}])

    def starts_and_samples():
        project.grow()
        return len(read_journal(journal, "start")), len(read_journal(journal, "choice"))

    assert (starts_and_samples(), endings(project)) == ((1, 2), ["stop", "stop", "context", "context"])
    store_as(release, project, is_local=True)
    shutil.rmtree(project.results / "round0")
    assert starts_and_samples() == (1, 2)
    project.settings["models"]["m"]["context_length"] = 20_000
    assert (starts_and_samples(), endings(project)) == ((2, 4), ["stop"] * 4)
