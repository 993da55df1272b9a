"""Scripted planners, validators and fixers for the shop of `support.project`."""

import re
from collections import Counter

from support.project import served

# With `confidence: 0` the tree has a fixed size, and each stage has jobs of its own.
PAIR_SETS = [
    {"name": "planner-indep", "stage": "planner", "signal": "reward"},
    {"name": "planner-collab", "stage": "planner", "signal": "value", "confidence": 0},
    {"name": "validator-collab", "stage": "validator", "signal": "value", "confidence": 0},
    {"name": "fixer", "stage": "fixer", "signal": "reward"},
]


def fenced(sql, prose=""):
    return f"{prose}\n```sql\n{sql}\n```".lstrip()


def by_seed(model, prompt, seed):
    """Every reply differs from every other, and answers with an even seed are right."""
    if model.startswith("validator"):
        return f"Remark {seed}. Conclude: {'incorrect' if seed % 2 else 'correct'}."
    item = re.search(r"item (\d+) cost", prompt)[1]
    return fenced(f"SELECT {'name' if seed % 2 else 'price'} AS c{seed} FROM item WHERE id = {item}")


def in_turn(script):
    """`script(model, prompt)` lists a prompt's replies, which are handed out in order of sample index."""
    asked = Counter()

    def reply(model, prompt, seed):
        replies = script(model, prompt)
        asked[model, prompt] += 1
        return replies[(asked[model, prompt] - 1) % len(replies)]

    return reply


def pipeline(server, k=(2, 2, 2)):
    """The settings of the three usual stages, each served under its own name."""
    names = ("planner", "validator", "fixer")
    stages = [{"name": n, "model": n, "prompt": n, "k": each} for n, each in zip(names, k, strict=True)]
    stages[1]["output"] = "critique"
    return {
        "models": {name: served(server, name) for name in names},
        "stages": stages,
        "pairs": [dict(pair_set) for pair_set in PAIR_SETS],
    }


def spent(server):
    """The generations asked of each served model since the last call."""
    counts = Counter()
    for request in server.requests:
        counts[request["model"]] += request["n"]
    server.requests.clear()
    return dict(counts)
