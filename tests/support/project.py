"""A working directory with a database, questions and a config, and ways to run the workflow in it."""

import contextlib
import json
import os
import sqlite3
import subprocess
import sys
from pathlib import Path

import polars as pl
import yaml

from rollmill.core.config import load_config
from rollmill.core.plan import Plan
from rollmill.dag.files import Dag
from rollmill.engines.fetching import write_model_files
from rollmill.exports.credit import write_credit
from rollmill.exports.pairs import write_pairs
from rollmill.exports.trajectories import write_trajectories
from rollmill.rollout.generate import generate
from rollmill.rollout.grade import grade
from rollmill.rollout.prepare import write_questions, write_tasks
from rollmill.rollout.stored import shards

CHECKOUT = Path(__file__).resolve().parents[2]
SHOP = """
CREATE TABLE item(id INTEGER PRIMARY KEY, name TEXT, price REAL);
INSERT INTO item VALUES (1, 'bolt', 2.5), (2, 'nut', 1.0), (3, 'gear', 9.0), (4, 'belt', 4.0);
INSERT INTO item VALUES (5, 'cog', 7.5);
"""


def question(number):
    """Item 1 to 5. The gold's alias is a marker that no prompt may hold."""
    return {
        "question": f"What does item {number} cost?",
        "sql": f"SELECT price AS golden FROM item WHERE id = {number}",
        "db_id": "shop",
    }


def served(server, name="model", **more):
    """The config of a model behind a scripted server, needing no tokenizer."""
    return {
        "engine": "server",
        "url": server.url,
        "served_name": name,
        "revision": "1",
        "chat_format": "qwen",
    } | more


class Project:
    """Change `settings` at will: every run writes it out as the config."""

    def __init__(self, folder, *, train=2, dev=0, **settings):
        self.folder = Path(folder)
        self.results = self.folder / "results"
        database = self.folder / "databases/shop/shop.sqlite"
        database.parent.mkdir(parents=True)
        with contextlib.closing(sqlite3.connect(database)) as connection:
            connection.executescript(SHOP)
        self.settings = {"data": []}
        for split, numbers in {"train": range(1, train + 1), "dev": range(5, 5 - dev, -1)}.items():
            if numbers:
                self.write_questions(split, map(question, numbers))
                self.settings["data"].append(
                    {"split": split, "path": f"{split}.jsonl", "databases": "databases"}
                )
        self.settings |= settings

    def write_questions(self, split, rows):
        (self.folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def write_config(self):
        path = self.folder / "experiment.yaml"
        path.write_text(yaml.safe_dump(json.loads(json.dumps(self.settings, default=str)), sort_keys=False))
        return path

    def snakemake_command(self, *arguments, cores=2):
        """Targets go first in `arguments`, as some of Snakemake's flags swallow the words after them."""
        snakefile = ["--snakefile", CHECKOUT / "Snakefile", "--configfile", self.write_config().name]
        return [sys.executable, "-m", "snakemake", *map(str, [*arguments, *snakefile, "--cores", cores])]

    def snakemake(self, *arguments, check=True, env=None):
        """The real Snakefile, at about a CPU second a job. The result's `stdout` holds stderr too."""
        return self.execute(self.snakemake_command(*arguments), check=check, env=env)

    def rollmill(self, *arguments, check=True, env=None):
        return self.execute([sys.executable, "-m", "rollmill", *map(str, arguments)], check=check, env=env)

    def execute(self, command, *, check=True, env=None):
        done = subprocess.run(
            command,
            cwd=self.folder,
            env=os.environ | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert not check or done.returncode == 0, done.stdout[-6000:]
        return done

    def grow(self):
        """Every job up to the pairs, in this process and without training. Returns the config."""
        with contextlib.chdir(self.folder):
            config = load_config(self.write_config())
            write_questions(config)
            write_tasks(config)
            for name in config.models:
                write_model_files(config, name)
            dag = Dag(config)
            jobs = dict.fromkeys(tuple(dag.stages_of({"stage": stage.name})) for stage in config.stages)
            for tree in Plan(config).trees:
                for shard in shards(config, tree):
                    for names in jobs:
                        generate(shard, names)
                        grade(shard, names)
                    write_credit(shard)
                    if tree.split == "train":
                        write_pairs(shard)
                write_trajectories(config, tree)
        return config.model_copy(update={"output": self.folder / config.output})

    def table(self, pattern):
        """Such as "round0/train/stages/planner/samples/*"."""
        return pl.read_parquet(sorted(self.results.glob(f"{pattern}.parquet")), glob=False)

    def lines(self, name):
        return [json.loads(line) for line in (self.results / name).read_text(encoding="utf-8").splitlines()]
