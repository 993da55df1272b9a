"""CPU time and memory of reading tasks and building schema text, and the error of the token estimate.

python benchmarks/task_preparation.py SPIDER_FOLDER BIRD_FOLDER
"""

import argparse
import json
import random
import resource
import sqlite3
import statistics
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from rollmill.core.config import parse_config
from rollmill.core.config.environments import SchemaText
from rollmill.environments.reading import read_questions, references
from rollmill.environments.sql.schema.text import STYLES, estimate_tokens, with_schema_text
from rollmill.environments.sql.task import SqlTask
from rollmill.rollout.prepare import tasks_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def timed(function, *arguments):
    started = time.process_time()
    return function(*arguments), time.process_time() - started


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def config_for(output, *data):
    models = {"small": {"engine": "transformers", "model": MODEL}}
    stages = [{"name": "planner", "model": "small", "prompt": "planner"}]
    return parse_config({"output": output, "data": data, "models": models, "stages": stages})


def exclude_missing(tasks):
    """Stands in for the gold check, which belongs to the grader's benchmark."""
    absent = {path for path in {task.db_path for task in tasks} if not Path(path).is_file()}
    return [
        replace(task, excluded="missing_database")
        if task.db_path in absent
        else replace(task, content_digest=task.db_path)
        for task in tasks
    ]


def growth(spider, scratch):
    rows, seconds = json.loads((spider / "train_spider.json").read_text()), []
    for copies in (1, 10):
        grown = [
            row | {"question": f"{row['question']} ({n})", "query": row["query"] + " " * n}
            for n in range(copies)
            for row in rows
        ]
        (path := scratch / "train.json").write_text(json.dumps(grown))
        config = config_for(
            scratch / f"results-{copies}",
            {"split": "train", "path": path, "databases": spider / "database"},
            {"split": "dev", "path": spider / "dev.json", "databases": spider / "database"},
        )
        _, listing = timed(references, config.data)
        questions, reading = timed(read_questions, config.data)
        with mock.patch(
            "rollmill.environments.sql.environment.audit", lambda _, __, tasks, ___: exclude_missing(tasks)
        ):
            _, selecting = timed(tasks_of, config, questions)
        seconds.append(reading + selecting)
        print(
            f"{len(grown):,} questions: list files {listing:.1f} s, read {reading:.1f} s, "
            f"flags and schema text {selecting:.1f} s, peak {peak_mb()} MB"
        )
    print(f"ten times the questions: {seconds[1] / seconds[0]:.1f}x the time")


def large_table(scratch):
    rng = random.Random(0)
    vocabulary = [f"w{n}" for n in range(20_000)]
    with closing(sqlite3.connect(path := scratch / "large.db")) as connection, connection:
        connection.execute("CREATE TABLE posts (title TEXT, tag TEXT, score INTEGER)")
        rows = ((" ".join(rng.choices(vocabulary, k=4)), vocabulary[n % 50], n) for n in range(1_000_000))
        connection.executemany("INSERT INTO posts VALUES (?, ?, ?)", rows)
    texts = [" ".join(rng.choices(vocabulary, k=8)) for _ in range(200)]
    tasks = [
        SqlTask(
            task_id=text, split="dev", family="sql", question=text, db_path=str(path), content_digest="large"
        )
        for text in texts
    ]
    one, many = (
        timed(with_schema_text, tasks[:count], SchemaText(), scratch / f"cache-{count}")[1]
        for count in (1, 200)
    )
    again = timed(with_schema_text, tasks, SchemaText(), scratch / "cache-200")[1]
    print(
        f"a million rows: 1 question {one:.1f} s, 200 {many:.1f} s ({many / one:.1f}x), "
        f"those again {again:.2f} s ({again / many:.3f}x), peak {peak_mb()} MB"
    )


def estimate_error(spider, bird):
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    paths = [*spider.glob("database/*/*.sqlite"), *bird.glob("dev_databases/*/*.sqlite")]
    tasks = [
        SqlTask(task_id=path.stem, split="dev", family="sql", question="", db_path=str(path))
        for path in paths
    ]
    for style in STYLES:
        texts = [task.schema for task in with_schema_text(tasks, SchemaText(style=style))]
        real = [len(tokenizer.encode(text).ids) for text in texts]
        ratios = [estimate_tokens(text) / count for text, count in zip(texts, real, strict=True)]
        print(
            f"{style}, {len(texts)} databases: median {statistics.median(real):.0f} tokens; estimate / real: "
            f"min {min(ratios):.2f}, median {statistics.median(ratios):.2f}, max {max(ratios):.2f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spider", type=Path)
    parser.add_argument("bird", type=Path)
    folders = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        large_table(Path(scratch))
        growth(folders.spider, Path(scratch))
    estimate_error(folders.spider, folders.bird)
