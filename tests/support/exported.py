"""A small tree with known rewards, grown against a scripted server and exported."""

import re

from support.project import Project, served
from support.scripted_server import Reply, ScriptedServer

WRONG = "SELECT 0"


def right(item, comment=""):
    return f"SELECT price FROM item WHERE id = {item}{comment}"


def item_in(text):
    return int(re.search(r"What does item (\d) cost", text)[1])


def planner(model, prompt, seed):
    """Of any four samples, item 2 gets all wrong. The others get one right but cut off, and one right."""
    item = item_in(prompt)
    replies = [Reply(right(item, " -- so"), "length"), right(item), WRONG, ""]
    return WRONG if item == 2 else replies[seed % 4]


def exported(folder, tokenizer, *, model=None, stage=None, script=planner, minimal=False, **settings):
    """The project, its config, and the prompts that the server was to answer."""
    with ScriptedServer(script, tokenizer=tokenizer, minimal=minimal) as server:
        defaults = {
            "train": 3,
            "dev": 1,
            "models": {"m": served(server, model=tokenizer, **{"chat_format": None} | (model or {}))},
            "stages": [{"name": "planner", "model": "m", "prompt": "planner", "k": 4} | (stage or {})],
            "pairs": [{"name": "plans", "stage": "planner"}],
        }
        project = Project(folder, **defaults | settings)
        return (
            project,
            project.grow("all"),
            [each["prompt"] for each in server.requests if each["max_tokens"] > 1],
        )
