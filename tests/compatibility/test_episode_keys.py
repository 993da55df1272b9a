"""Episodes that the stored fixtures lack keep the cache keys under which 0.4.0 filed them."""

from rollmill.store.segments import read_keys
from support.chat_server import ChatServer
from support.project import Project


def test_a_built_in_episode_with_tools_has_the_key_that_0_4_gave_it(tmp_path, monkeypatch):
    """The key is what this same test gave under 0.4.0."""
    with ChatServer(lambda *_: "```sql\nSELECT 1\n```") as server:
        stage = {"name": "agent", "model": "m", "prompt": "sql-agent", "max_turns": 3, "tools": True}
        project = Project(tmp_path, train=1, models={"m": server.model()}, stages=[stage])
        # The key holds the versions of SQLite that run and that wrote the file, which vary by machine.
        monkeypatch.setattr("rollmill.environments.sql.environment.SQLITE_VERSION", "3.40.0")
        with (tmp_path / "databases/shop/shop.sqlite").open("r+b") as database:
            database.seek(96)
            database.write((3_040_000).to_bytes(4))
        project.grow()
    assert [tool["function"]["name"] for tool in server.served[0]["tools"]] == ["run_sql"]
    (segment,) = project.results.glob("cache/episodes/*/*.parquet")
    assert segment.parent.name == "cf60dd5ed44766f0be5527318a2ef1f6"
    assert read_keys(segment) == ["a7e1dba1462a21a3e9884512ad1b1dbf"]
