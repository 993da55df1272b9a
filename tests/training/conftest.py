import json
from pathlib import Path

import pytest

from rollmill.core.config import load_config
from rollmill.core.plan import Round
from rollmill.engines.fetching import fetch_model
from rollmill.exports.paths import training_file
from rollmill.rollout.prepare import write_tasks
from rollmill.rollout.shard import model_files
from rollmill.store.atomic import write_json, write_jsonl
from rollmill.store.layout import Layout
from rollmill.training.job import train_stage
from support.project import Project
from support.tiny_model import make_tiny_model


class Bench(Project):
    """A project up to its training job, whose exported rows the test writes."""

    def __init__(self, folder):
        super().__init__(
            folder,
            train=4,
            dev=1,
            models={"tiny": {"model": str(make_tiny_model(folder / "tiny"))}},
            stages=[{"name": "planner", "model": "tiny", "prompt": "ask.jinja", "k": 2, "max_tokens": 12}],
            pairs=[{"name": "indep", "stage": "planner"}],
            rounds=2,
        )
        (folder / "ask.jinja").write_text("{{ question }}")
        self.base = folder / "tiny"
        self.replies = [("SELECT name", "ls && cat")] * 4  # good and bad, by task

    def stage_job(self, recipe, round_=None):
        """Writes what the job reads, and returns its arguments."""
        round_ = round_ or Round(1)
        self.settings["train"] = {"planner": recipe}
        config = load_config(self.write_config())
        layout = Layout(config.output)
        if not layout.tasks.exists():
            write_tasks(config)
        write_json(layout.fetched_model("tiny"), fetch_model(config.models["tiny"], config.cache_folder))
        write_jsonl(training_file(config, round_, "planner"), self.rows(recipe["method"]))
        return config, round_, "planner"

    def train(self, recipe, round_=None):
        """Returns the folder of the weights."""
        job = self.stage_job(recipe, round_)
        train_stage(*job, threads=1)
        return Path(model_files(*job).folder)

    def rows(self, method):
        tasks = self.table("tasks").filter(split="train").rows(named=True)
        for task, (good, bad) in zip(tasks, self.replies, strict=False):
            sides = {"sft": {"completion": good}, "grpo": {}}.get(method, {"chosen": good, "rejected": bad})
            yield {
                "task_id": task["task_id"],
                "prompt": [{"role": "user", "content": task["question"]}],
                **{side: [{"role": "assistant", "content": text}] for side, text in sides.items()},
            }

    @staticmethod
    def record(folder):
        return json.loads((folder / "training.json").read_bytes())


@pytest.fixture
def bench(tmp_path, monkeypatch):
    folder = tmp_path / "entraînement {data} $(touch pwned); 1"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("ROLLMILL_LEASE_DIR", str(tmp_path / "leases"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return Bench(folder)
