"""Stores a small project with its results and cache, as this release writes them. Never redo one.

PYTHONPATH=tests python tests/compatibility/make_fixture.py
"""

import json
import random
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

from support.cast import by_seed, pipeline, served
from support.chat_server import ChatServer
from support.project import Project, question
from support.scripted_server import ScriptedServer
from support.tiny_model import make_tokenizer

CONTEXT = 2500
ENVIRONMENT = '''from rollmill import Environment


def double(number: int) -> int:
    """Doubles a number."""
    return 2 * number


class Doubles(Environment):
    def __init__(self, points=1.0):
        self.points = points

    def tools(self, task):
        return [double]

    def score(self, task, answer):
        return self.points * (answer.strip() == str(task.target["twice"]))
'''


def pipeline_reply(model, prompt, seed):
    if model == "selector":
        return "I take 1."
    if model == "planner" and "ponder" in prompt:
        return "I ponder. " * 600
    return by_seed(model, prompt, random.Random(seed).randrange(1000) if model == "fixer" else seed)


def teacher_reply(body, seed):
    last = body["messages"][-1]
    if last["role"] == "tool":
        return last["content"]
    number = int(last["content"]) + seed % 2
    if "tools" not in body:
        return str(2 * number)
    call = {"name": "double", "arguments": json.dumps({"number": number})}
    return {"content": None, "tool_calls": [{"id": "call", "type": "function", "function": call}]}


def add_sql(project, server):
    """One prompt is longer than the context, and one leaves too little room for its reply."""
    overflowing = [question(4) | {"evidence": "long " * CONTEXT}, question(4) | {"evidence": "ponder " * 200}]
    project.write_questions(
        "train", [question(1), question(2), question(3) | {"family": "explore"}, *overflowing]
    )
    models, stages = project.settings["models"], project.settings["stages"]
    models["planner"] |= {"model": "./tokenizer"}
    models["agent"] = served(server, "agent", model="./tokenizer")
    models["selector"] = served(server, "selector")
    stages[0]["max_tokens"] = 2000
    stages.append({"name": "selector", "model": "selector", "prompt": "selector", "output": "choice"})
    for stage in stages:
        stage["families"] = ["sql"]
    agent = {"name": "agent", "model": "agent", "prompt": "sql-agent", "families": ["explore"]}
    stages.append(agent | {"k": 2, "max_turns": 2})
    project.settings["pairs"].append({"name": "selector", "stage": "selector"})


def add_own_environment(project, teacher):
    (project.folder / "doubles.py").write_text(ENVIRONMENT)
    (project.folder / "ask.jinja").write_text("{{ question }}")
    rows = [
        {"question": str(n), "twice": 2 * n, "family": f} for n, f in enumerate(["told", "told", "used"], 3)
    ]
    project.write_questions("doubles", rows)
    settings = project.settings
    settings["environments"] = {"doubles": {"class": "doubles.py:Doubles", "points": 0.5}}
    settings["data"].append({"split": "train", "path": "doubles.jsonl", "environment": "doubles"})
    settings["models"]["teacher"] = teacher.model(price={"input": 2.5, "output": 10})
    stage = {"model": "teacher", "prompt": "ask.jinja", "environment": "doubles", "k": 2}
    settings["stages"].append(stage | {"name": "told", "families": ["told"]})
    settings["stages"].append(stage | {"name": "used", "families": ["used"], "max_turns": 3})
    settings["pairs"] += [{"name": name, "stage": name} for name in ("told", "used")]


def anonymous(member):
    left_out = {".snakemake", "__pycache__", "logs", "report.html"} & set(Path(member.name).parts)
    return None if left_out else member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenizer = make_tokenizer(folder / "tokenizer")
        with (
            ScriptedServer(pipeline_reply, tokenizer=tokenizer, context_length=CONTEXT) as server,
            ChatServer(teacher_reply) as teacher,
        ):
            project = Project(folder, dev=1, fuse=True, **pipeline(server))
            add_sql(project, server)
            add_own_environment(project, teacher)
            print(project.snakemake().stdout)
        with tarfile.open(Path(__file__).with_name(f"{version('rollmill')}.tar.xz"), "x:xz") as archive:
            archive.add(folder, "project", filter=anonymous)


if __name__ == "__main__":
    main()
