"""Stores a small project with its results and cache, once for each format version. Never redo one.

PYTHONPATH=tests python tests/compatibility/make_fixture.py
"""

import tarfile
import tempfile
from pathlib import Path

from rollmill.store.versions import FORMAT_VERSION
from support.cast import by_seed, pipeline, served
from support.project import Project, question
from support.scripted_server import ScriptedServer
from support.tiny_model import make_tokenizer


def anonymous(member):
    left_out = {".snakemake", "logs", "report.html"} & set(Path(member.name).parts)
    return None if left_out else member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        make_tokenizer(folder / "tokenizer")
        with ScriptedServer(by_seed, tokenizer=folder / "tokenizer") as server:
            project = Project(folder, dev=1, **pipeline(server))
            project.write_questions("train", [question(1), question(2), question(3) | {"family": "explore"}])
            project.settings["models"]["agent"] = served(server, "agent", model="./tokenizer")
            for stage in project.settings["stages"]:
                stage["families"] = ["sql"]
            agent = {"name": "agent", "model": "agent", "prompt": "sql-agent", "families": ["explore"]}
            project.settings["stages"].append(agent | {"k": 2, "max_turns": 2})
            project.snakemake()
        with tarfile.open(Path(__file__).with_name(f"format-{FORMAT_VERSION}.tar.xz"), "x:xz") as archive:
            archive.add(folder, "project", filter=anonymous)


if __name__ == "__main__":
    main()
