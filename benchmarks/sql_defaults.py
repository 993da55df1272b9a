"""What each rule rewards on Spider dev, and what the audit keeps out of training.

    python benchmarks/sql_defaults.py DATA

DATA is as for grading.py.
"""

import json
import random
import re
import sys
from dataclasses import replace
from pathlib import Path

from rollmill import TaskRewarder, read_tasks
from rollmill.environments.sql.audit import Overlap
from rollmill.environments.sql.standard import ordering

RULES = ("bird", "spider", "standard")


def rewards(tasks, answers, **grading):
    reward = TaskRewarder(tasks, grading=grading, jobs=1)
    return reward(completions=[f"```sql\n{sql}\n```" for sql in answers], task_id=[t.task_id for t in tasks])


def reversed_order(sql):
    """For a query that ends with one sort key."""
    last = re.search(r"order by ([^,]*?)( asc| desc)?\s*;?\s*$", sql, re.IGNORECASE)
    if ordering(sql) and last and "limit" not in last[1].lower():
        return sql[: last.end(1)] + ("" if (last[2] or "").lower() == " desc" else " DESC")
    return None


def main(data):
    tasks = read_tasks(
        data / "spider/dev.json", databases=data / "spider/database", schema_text={"values": 0}
    )
    print(f"{len(tasks)} tasks, under the rules", {json.loads(task.grading)["rule"] for task in tasks})

    ordered = [task for task in tasks if reversed_order(task.gold_sql)]
    for rule in RULES:
        won = sum(rewards(ordered, [reversed_order(task.gold_sql) for task in ordered], rule=rule))
        print(f"Reversed orders rewarded under {rule}: {won:.0f} of {len(ordered)}")

    at = {task.position: task for task in tasks}
    rows = list(map(json.loads, (data / "verdicts/spider_dev.jsonl").read_text().splitlines()))
    denied = [row for row in rows if row["spider_exec"] and not row["bird_ex"]]
    for rule in RULES:
        won = sum(rewards([at[r["index"]] for r in denied], [r["pred_sql"] for r in denied], rule=rule))
        print(f"Right for Spider's grader alone, rewarded under {rule}: {won:.0f} of {len(denied)}")

    for probes in (0, 3):
        paid = rewards(tasks, ["SELECT 0"] * len(tasks), probes=probes)
        won = [task for task, reward in zip(tasks, paid, strict=True) if reward]
        print(f"SELECT 0 with {probes} probes: {len(won)} tasks, {sum(t.trainable for t in won)} trainable")

    held = set(random.Random(0).sample(sorted(at), len(at) // 5))
    split = [replace(task, split="dev" if task.position in held else "train") for task in tasks]
    overlap = Overlap(split, split)
    train = [task for task in split if task.split == "train"]
    kept = [task for task in train if "heldout_gold" not in overlap.flags(task)]
    for name, taught in (("all train tasks", train), ("those without heldout_gold", kept)):
        golds = {(task.db_id, "".join(task.gold_sql.lower().split())) for task in taught}
        seen = sum((at[each].db_id, "".join(at[each].gold_sql.lower().split())) in golds for each in held)
        print(f"Held-out golds among {name} ({len(taught)}): {seen} of {len(held)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
