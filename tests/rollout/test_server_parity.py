"""The parity check as a generate job runs it."""

import pytest
from aiohttp import web

from rollmill.core.errors import ConfigError
from support.cast import by_seed, served
from support.project import Project
from support.scripted_server import ScriptedServer
from support.tiny_model import make_tokenizer


def project_on(folder, server):
    model = served(server, model=str(folder / "tokenizer"), chat_format=None)
    return Project(folder, models={"m": model}, stages=[{"name": "s", "model": "m", "prompt": "planner"}])


def test_another_template_on_the_server_stops_the_job_before_any_sample(tmp_path):
    make_tokenizer(tmp_path / "tokenizer")
    with ScriptedServer(by_seed, tokenizer=tmp_path / "tokenizer", chat_template="{{ messages }}") as server:
        with pytest.raises(ConfigError, match="parity failed"):
            project_on(tmp_path, server).grow()
        assert server.generations == 0


def test_a_server_that_refuses_to_tokenise_is_sampled_with_a_warning(tmp_path, capsys):
    class Gateway(ScriptedServer):
        async def _tokenize(self, request):
            return web.Response(status=403)

    make_tokenizer(tmp_path / "tokenizer")
    with Gateway(by_seed, tokenizer=tmp_path / "tokenizer") as server:
        project_on(tmp_path, server).grow()
    assert server.generations == 2
    assert "parity with the server was not checked" in capsys.readouterr().err
