"""The baseline: a thread pool over questions, one blocking request a node, and grading in pandas.

Usage: thread_pool_driver.py QUESTIONS URL THREADS OUTPUT
"""

import json
import re
import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pandas as pd
import requests

K, K_VAL, K_FIX = 4, 2, 2
QUERY_LIMIT_S = 1.0


def sample(url: str, model: str, prompt: str, n: int, seed: int) -> list[str]:
    chat = f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
    body = {"model": model, "prompt": chat, "n": n, "seed": seed, "temperature": 0.7, "max_tokens": 1024}
    response = requests.post(f"{url}/v1/completions", json=body, timeout=600, proxies={"http": ""})
    return [choice["text"] for choice in response.json()["choices"]]


def execute(database: str, sql: str) -> pd.DataFrame | str:
    with closing(sqlite3.connect(f"file:{database}?mode=ro", uri=True)) as connection:
        connection.text_factory = lambda raw: raw.decode(errors="replace")
        deadline = time.thread_time() + QUERY_LIMIT_S
        connection.set_progress_handler(lambda: time.thread_time() > deadline, 100_000)
        try:
            return pd.read_sql_query(sql, connection)
        except (pd.errors.DatabaseError, sqlite3.Error, TypeError) as error:  # the last for an empty query
            return str(error)


def same(gold: pd.DataFrame | str, result: pd.DataFrame | str) -> bool:
    if isinstance(gold, str) or isinstance(result, str):
        return False
    return set(map(tuple, gold.to_numpy())) == set(map(tuple, result.to_numpy()))


def sql_in(reply: str) -> str:
    return (re.findall(r"```sql\n(.*?)```", reply, re.DOTALL) or [reply])[-1].strip()


def roll_out(url: str, number: int, task: dict[str, str]) -> dict[str, object]:
    gold = execute(task["db_path"], task["sql"])
    evidence = task["evidence"] or "None"
    opening = f"{task['schema']}\n\nQuestion: {task['question']}\nExternal knowledge: {evidence}"
    leaves = []
    for plan in sample(url, "planner", f"{opening}\n\nPlanning:", K, number * K):
        result = execute(task["db_path"], sql_in(plan))
        feedback = result if isinstance(result, str) else result.to_string(max_rows=5, max_cols=10)[:300]
        draft = f"{opening}\n\nSQL query: {sql_in(plan)}\n\nExecution response:\n{feedback}"
        plan_correct = same(gold, result)
        for critique in sample(url, "validator", f"{draft}\n\nFeedback:", K_VAL, number * K):
            for fix in sample(url, "fixer", f"{draft}\n\n{critique}\n\nFinal SQL:", K_FIX, number * K):
                correct = same(gold, execute(task["db_path"], sql_in(fix)))
                leaves.append([plan, plan_correct, critique, fix, correct])
    return {"question": task["question"], "trajectories": leaves}


def main(questions: str, url: str, threads: str, output: str) -> None:
    tasks = json.loads(Path(questions).read_text())
    with ThreadPoolExecutor(int(threads)) as pool, Path(output).open("w") as file:
        for line in pool.map(lambda numbered: roll_out(url, *numbered), enumerate(tasks)):
            file.write(json.dumps(line) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
