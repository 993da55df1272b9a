"""Grading speed against the official way and against the floor, all measured in one run.

    python benchmarks/grading.py DATA [--jobs N] [--repeats N]

DATA holds spider/database, bird/dev_databases and verdicts/*_dev.jsonl (db_id, gold_sql, pred_sql).
The exit status is 1 if a verdict differs from the baseline's.
"""

import argparse
import json
import multiprocessing
import os
import random
import sqlite3
import sys
import time
from collections import defaultdict
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from urllib.parse import quote

from rollmill.core.config.environments import Grading
from rollmill.environments.base import Setup
from rollmill.environments.loader import make_environment
from rollmill.environments.sql.task import SqlTask

ANSWERS_PER_QUESTION = 16
ROLLOUT_QUESTIONS = 300


def connect(path):
    return sqlite3.connect(f"file:{quote(path)}?mode=ro", uri=True)


def official_verdict(pair):
    """Without the official grader's timeout thread, so the baseline is if anything too fast."""
    path, gold, prediction = pair
    with closing(connect(path)) as connection:
        try:
            return set(connection.execute(prediction).fetchall()) == set(connection.execute(gold).fetchall())
        except (sqlite3.Error, sqlite3.Warning):
            return False


kept_connection = cache(connect)


def run_once(query):
    path, sql = query
    with suppress(sqlite3.Error, sqlite3.Warning):
        kept_connection(path).execute(sql).fetchall()


def in_processes(function, items, jobs):
    with multiprocessing.get_context("fork").Pool(jobs) as pool:
        return pool.map(function, items, chunksize=32)


def baseline(pairs, jobs):
    return in_processes(official_verdict, pairs, jobs)


def floor(pairs, jobs):
    """Each distinct query once on a kept connection, with no limits and no comparison."""
    in_processes(run_once, list(dict.fromkeys((path, sql) for path, *both in pairs for sql in both)), jobs)


def rollmill(pairs, jobs):
    @cache
    def task(path, gold):
        return SqlTask(task_id="", split="dev", family="sql", question="", db_path=path, gold_sql=gold)

    setup = Setup(
        grading=Grading(rule="bird", probes=0), jobs=jobs, names_mistakes=False
    )  # the official work
    with closing(make_environment("sql", None, setup)) as environment:
        outcomes = environment.grade([(task(path, gold), sql) for path, gold, sql in pairs])
    return [outcome.correct for outcome in outcomes]


def timed(method, pairs, jobs):
    """The result, CPU seconds with those of child processes, and wall seconds."""
    cpu, wall = sum(os.times()[:4]), time.perf_counter()
    result = method(pairs, jobs)
    return result, sum(os.times()[:4]) - cpu, time.perf_counter() - wall


def measure(name, pairs, jobs, repeats):
    """The least CPU time of each method. They take turns, so that a noisy spell hits all three."""
    runs = defaultdict(list)
    for _ in range(repeats):
        for method in (baseline, floor, rollmill):
            runs[method].append(timed(method, pairs, jobs))
    best = {method: min(runs[method], key=lambda run: run[1]) for method in runs}
    # The official way calls a blank answer right when the gold is empty.
    verdicts = zip(pairs, best[baseline][0], best[rollmill][0], strict=True)
    if differing := [pair for pair, theirs, ours in verdicts if theirs != ours and pair[2].strip()]:
        sys.exit(f"{name}: {len(differing)} verdicts differ from the baseline's, first {differing[0]}")
    cells = " | ".join(f"{cpu:.2f} ({wall:.1f})" for _, cpu, wall in best.values())
    print(f"| {name} | {len(pairs):,} | {cells} |", flush=True)
    return [cpu for _, cpu, _ in best.values()]


def read_pairs(data, file):
    folder = data / ("spider/database" if file.name.startswith("spider") else "bird/dev_databases")
    with file.open() as lines:
        return [
            (str(folder / row["db_id"] / f"{row['db_id']}.sqlite"), row["gold_sql"], row["pred_sql"])
            for row in map(json.loads, lines)
        ]


def rollout_shaped(pairs, sources):
    """Each question's answers are drawn, with repeats, from up to `sources` real predictions for it."""
    answers, draw = defaultdict(list), random.Random(0)
    for path, gold, sql in pairs:
        answers[path, gold].append(sql)
    questions = sorted(draw.sample(list(answers), min(ROLLOUT_QUESTIONS, len(answers))))
    pools = {key: draw.sample(answers[key], min(sources, len(answers[key]))) for key in questions}
    return [(*key, sql) for key in questions for sql in draw.choices(pools[key], k=ANSWERS_PER_QUESTION)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=1)
    given = parser.parse_args()
    data = given.data.resolve()
    files = {file.stem: read_pairs(data, file) for file in sorted(data.glob("verdicts/*_dev.jsonl"))}
    if not files:
        parser.error(f"{data} holds no verdicts/*_dev.jsonl")

    print("| Work | Pairs | Baseline, CPU s (wall s) | Floor | rollmill |\n|---|---|---|---|---|")
    times = [measure(name, pairs, given.jobs, given.repeats) for name, pairs in files.items()]
    official, least, ours = map(sum, zip(*times, strict=True))
    ratios = {"baseline / rollmill": official / ours, "rollmill / floor": ours / least}
    everything = [pair for pairs in files.values() for pair in pairs]
    for sources in (4, ANSWERS_PER_QUESTION):
        pairs = rollout_shaped(everything, sources)
        name = f"rollouts, {len(set(pairs)) / ROLLOUT_QUESTIONS:.1f} distinct in {ANSWERS_PER_QUESTION}"
        official, least, ours = measure(name, pairs, given.jobs, given.repeats)
        ratios |= {
            f"{name}: baseline / rollmill": official / ours,
            f"{name}: baseline / floor": official / least,
        }
    for label, ratio in ratios.items():
        print(f"{label}: {ratio:.2f}")


if __name__ == "__main__":
    main()
