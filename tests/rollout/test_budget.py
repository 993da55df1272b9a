"""What a budget in tokens sets aside for a sample that is still to be drawn."""

from support.exported import WRONG
from support.project import Project, served
from support.scripted_server import ScriptedServer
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
