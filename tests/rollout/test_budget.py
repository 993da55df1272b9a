"""What a budget in tokens sets aside for a sample that is still to be drawn."""

from support.exported import WRONG
from support.project import Project, question, served
from support.scripted_server import Reply, ScriptedServer
from support.tiny_model import make_tokenizer


def test_an_episode_reserves_no_more_than_it_may_write(tmp_path):
    tokenizer = make_tokenizer(tmp_path / "tokenizer")
    stage = {"name": "agent", "model": "m", "prompt": "sql-agent", "k": 2, "max_k": 32}
    with ScriptedServer(lambda *_: WRONG, tokenizer=tokenizer) as server:
        project = Project(
            tmp_path,
            models={"m": served(server, model=tokenizer, chat_format=None)},
            stages=[stage | {"max_turns": 25, "max_episode_tokens": 50}],
            pairs=[{"name": "set", "stage": "agent"}],
            budget={"tokens": 500},
        )
        project.grow()
    assert 450 < project.table("round0/train/stages/agent/samples/*")["completion_tokens"].sum() <= 500


def test_a_generous_max_tokens_does_not_leave_the_server_idle(tmp_path):
    reply = Reply(WRONG, token_ids=[0] * 10, latency_s=0.2)
    stage = {"name": "s", "model": "m", "prompt": "planner", "k": 2, "max_k": 32, "max_tokens": 1000}
    limit = 20 * 2 * 10 + 1500  # beyond the first draws, room for only one reply of `max_tokens`
    with ScriptedServer(lambda *_: reply) as server:
        project = Project(
            tmp_path,
            models={"m": served(server)},
            stages=[stage],
            pairs=[{"name": "set", "stage": "s"}],
            budget={"tokens": limit},
        )
        project.write_questions("train", (question(1) | {"question": f"Is it {n}?"} for n in range(20)))
        project.grow()
    extra = sorted(server.busy)[20 * 2 :]
    assert max(sum(start <= at < end for start, end in extra) for at, _ in extra) > 1
    assert project.table("round0/train/stages/s/samples/*")["completion_tokens"].sum() <= limit
