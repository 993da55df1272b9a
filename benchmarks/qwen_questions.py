"""Any number of questions with a real model's queries, made from the 140 of `qwen_samples.jsonl`."""

import itertools
import json
import random
from pathlib import Path

from simulated_server import Queries

from rollmill.core.config import parse_config
from rollmill.rollout.prepare import questions_of, tasks_of


def write_questions(data: Path, count: int, path: Path) -> Queries:
    """Writes them with the schema text that other programs need, and returns the queries to serve."""
    samples = data / "qwen_samples.jsonl"
    drawn = {row["task_id"]: row["samples"] for row in map(json.loads, samples.read_text().splitlines())}
    settings = {
        "preset": "mats",
        "output": path.parent / "preparation",
        "data": [{"split": "train", "path": samples, "databases": data / "bird/dev_databases"}],
        "models": {
            "unused": {
                "engine": "server",
                "url": "http://localhost:1",
                "served_name": "unused",
                "revision": "1",
            }
        },
        "stages": [{"name": "planner", "model": "unused", "prompt": "planner"}],
    }
    config = parse_config(settings)
    tasks = [task for task in tasks_of(config, questions_of(config)) if not task.excluded]
    rows, queries = [], {}
    for number, task in zip(range(count), itertools.cycle(tasks)):
        # Without the comment, copies of a question would share their queries' cached results.
        question, comment = f"{task.question.strip()} [{number}]", f"SELECT /* {number} */"
        own = random.Random(number).sample(drawn[task.task_id], len(drawn[task.task_id]))
        gold, *queries[question] = (sql.replace("SELECT", comment, 1) for sql in (task.gold_sql, *own))
        shown = {"schema": task.schema, "question": question, "evidence": task.evidence}
        rows.append(shown | {"db_path": task.db_path, "sql": gold})
    path.write_text(json.dumps(rows))
    return queries
