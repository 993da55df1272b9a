"""A working directory with a database, questions and a config, and ways to run the workflow in it."""

import contextlib
import io
import json
import os
import sqlite3
import subprocess
import sys
from pathlib import Path

import polars as pl
import yaml

from rollmill.core.config import load_config
from support.one_process import run_snakemake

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

    def snakemake_arguments(self, *arguments, cores=2):
        """Targets go first in `arguments`, as some of Snakemake's flags swallow the words after them."""
        snakefile = ["--snakefile", CHECKOUT / "Snakefile", "--configfile", self.write_config().name]
        return [*map(str, [*arguments, *snakefile, "--scheduler", "greedy", "--cores", cores])]

    def snakemake_command(self, *arguments, cores=2):
        return [sys.executable, "-m", "snakemake", *self.snakemake_arguments(*arguments, cores=cores)]

    def run(self, *arguments, check=True, env=None):
        """As `snakemake`, but within this process, which is several times quicker."""
        words, said = self.snakemake_arguments(*arguments), io.StringIO()
        with (
            contextlib.chdir(self.folder),
            contextlib.redirect_stdout(said),
            contextlib.redirect_stderr(said),
        ):
            status, _ = run_snakemake(words, env)
        assert not check or status == 0, said.getvalue()[-6000:]
        return subprocess.CompletedProcess(words, status, said.getvalue())

    def snakemake(self, *arguments, check=True, env=None):
        """With a process for each job, at about a CPU second each. The result's `stdout` holds stderr too."""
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

    def grow(self, *targets):
        """Runs every job of the targets afresh, by default up to the pairs. Returns the config.

        The jobs run in this process, so the exception that ended one is raised here.
        """
        arguments = self.snakemake_arguments(
            *targets or ("rollouts", "pairs"), "--forceall", "--drop-metadata", "--quiet", "all", cores=1
        )
        with contextlib.chdir(self.folder):
            status, error = run_snakemake(arguments)
            if status:
                raise error or AssertionError(f"Snakemake ended with status {status}")
            config = load_config(self.write_config())
        return config.model_copy(update={"output": self.folder / config.output})

    def check(self, **changes):
        """Raises what a dry run finds wrong with the settings, once they have these changes."""
        self.settings |= changes
        self.grow("all", "--dry-run")

    def table(self, pattern):
        """Such as "round0/train/stages/planner/samples/*"."""
        return pl.read_parquet(sorted(self.results.glob(f"{pattern}.parquet")), glob=False)

    def summary(self):
        return json.loads((self.results / "summary.json").read_text(encoding="utf-8"))

    def lines(self, name):
        return [json.loads(line) for line in (self.results / name).read_text(encoding="utf-8").splitlines()]
