"""Options and `sandbox.env` may hold keys, so nothing that a run writes holds them."""

import re
import shutil
from pathlib import Path

import duckdb
import pyarrow.parquet as pq
import pytest

import rollmill
from rollmill import Environment, TaskRewarder, load_tasks, read_tasks
from rollmill.core.config import parse_config
from rollmill.core.config.environments import Sandbox
from rollmill.core.errors import InputError
from rollmill.core.task import Task, pack
from rollmill.environments.bash.sandbox import CommandResult
from rollmill.environments.bash.session import describe
from rollmill.environments.loader import place_of
from rollmill.reward import rewarder
from rollmill.reward.verl import compute_score
from rollmill.store.secrets import hidden, keep_secrets, private_folder, revealed
from rollmill.store.tables import write_rows
from support.chat_server import ChatServer
from support.project import Project

OWN = """
from rollmill import Environment

class Own(Environment):
    def __init__(self, key, judge):
        self.worth = len(key) + judge["pin"] % 10

    def score(self, task, answer):
        return (self.worth + len(self.setup.sandbox.env["TOKEN"])) * (answer == "7")
"""
OPTIONS = {"class": "own.py:Own", "key": "s3cret-key", "judge": {"pin": 73737371, "s3cret-name": 1}}
WORTH = 10 + 1 + 12


@pytest.fixture
def project(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    Path("own.py").write_text(OWN)
    Path("solve.jinja").write_text("{{ question }}")
    stage = {"name": "solver", "model": "m", "prompt": "solve.jinja", "environment": "own"}
    with ChatServer(lambda *_: "7") as server:
        models = {"m": server.model(extra_body={"user": "s3cret-user"})}
        project = Project(tmp_path, train=1, models=models, stages=[stage], fuse=True)
        project.settings |= {
            "environments": {"own": dict(OPTIONS)},
            "sandbox": {"env": {"TOKEN": "s3cret-token"}},
        }
        yield project


def leaks(folder):
    def text_of(path):
        if path.suffix == ".parquet":
            return repr(pq.read_table(path).to_pylist())
        if path.suffix == ".duckdb":
            with duckdb.connect(path, read_only=True) as db:
                return repr([db.sql(f"FROM {name}").fetchall() for name in ("run", "tasks")])
        return path.read_text(errors="replace")

    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return [str(path) for path in files if re.search("s3cret|73737371|pickled:", text_of(path))]


def rewards():
    """TRL's and verl's, as a new process would get them."""
    rewarder._stop_workers()
    rewarder._graders.clear()
    (task,) = load_tasks("results")
    (row,) = pq.read_table("results/export/rl/train.parquet").to_pylist()
    verl = compute_score("", "7", row["reward_model"]["ground_truth"])["score"]
    return [*TaskRewarder([task])(completions=["7"], task_id=[task.task_id]), verl]


def test_no_file_of_a_run_holds_a_secret_and_a_changed_option_grades_again(project):
    tried = Path("results/try/tasks.parquet")  # as 0.4 wrote it
    write_rows(tried, Task, read_tasks("train.jsonl", environment=OPTIONS))
    assert leaks(".") == [str(tried)]
    rollmill.run(project.settings)
    assert leaks(".") == []
    assert rewards() == [WORTH] * 2
    assert private_folder().stat().st_mode & 0o077 == 0

    project.settings["environments"]["own"]["key"] += "s"
    assert rollmill.run(project.settings).sql("SELECT reward FROM grades").item() == WORTH + 1
    assert rewards() == [WORTH + 1] * 2


def test_the_reward_is_that_of_the_run_or_an_error(project):
    project.grow("all")
    original = Path("experiment.yaml").read_text()
    Path("experiment.yaml").write_text(original.replace("s3cret-key", "another"))
    assert rewards() == [WORTH] * 2
    shutil.rmtree(private_folder())  # as on another machine
    with pytest.raises(InputError, match=r"environments\.own\.key: results do not hold this value"):
        rewards()
    Path("experiment.yaml").write_text(original)
    assert rewards() == [WORTH] * 2


def test_tasks_that_hold_their_options_score_as_they_are(project):
    (task,) = read_tasks("train.jsonl", environment=OPTIONS, sandbox=project.settings["sandbox"])
    assert "s3cret-key" in (truth := pack(task))  # as in the RL prompts of 0.4
    assert compute_score("", "7", truth)["score"] == WORTH
    assert not private_folder().exists()


def test_a_pickled_instance_is_a_secret_too(project):
    class Own(Environment):
        def score(self, task, answer):
            return len(self.key)

    (own := Own()).key = "s3cret-key"
    project.settings["environments"]["own"] = {"class": place_of(own)}
    project.grow("all")
    assert leaks("results") == []
    assert rewards() == [10, 10]


def test_a_config_without_its_secrets_is_valid_and_can_be_restored(project):
    project.settings["models"]["m"] = {"engine": "vllm", "model": "m", "args": "--hf-token s3cret"}
    project.settings["data"].append({"split": "dev", "path": "dev.jsonl"})
    project.settings |= {
        "rounds": 2,
        "warm_start": {"solver": {"method": "sft", "trl": {"hub_token": "s3cret", "warmup_steps": 5}}},
        "train": {"solver": {"method": "sft", "command": "sh -c 'KEY=s3cret train {model} {data} {output}'"}},
    }
    settings = parse_config(project.settings).model_dump(mode="json", by_alias=True, exclude_unset=True)
    keep_secrets(settings)
    assert "s3cret" not in parse_config(shared := hidden(settings)).model_dump_json()
    assert hidden(shared) == shared
    assert revealed(shared, Path("elsewhere")) == settings


def test_an_agent_that_prints_its_variables_sees_no_credential():
    plain = {"SETTINGS": "shop.settings", "PATH": "/opt/toolchain-2024/bin", "USE_AUTH": "1"}
    secret = {"API_KEY": "s3cret", "DATABASE": "postgres://me:pw@host/db", "LICENCE": "k7Qp2-xx91-ab30-zzz"}
    printed = "\n".join(f"{name}={value}" for name, value in (plain | secret).items())
    seen = describe(CommandResult("exited", 0, printed, 0), Sandbox(env=plain | secret), 1)
    assert [name for name, value in (plain | secret).items() if f"{name}={value}" in seen] == list(plain)
