import pytest

from support.roles import frozen, project_for
from support.scripted_server import ScriptedServer


@pytest.fixture
def server():
    with ScriptedServer(frozen) as server:
        yield server


@pytest.fixture
def project(tmp_path, monkeypatch, server):
    """Makes the project of a role."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return lambda role: project_for(role, tmp_path, server)
