"""The exports as a data set, and the reward after everything has moved."""

import runpy
import shutil
import sqlite3
from contextlib import closing

import duckdb
import pyarrow.parquet as pq
import pytest
from datasets import get_dataset_config_names, load_dataset
from huggingface_hub import DatasetCard

from rollmill import TaskRewarder, load_tasks
from rollmill.core.errors import InputError
from rollmill.exports import card
from rollmill.store.secrets import holds_credential
from support.chats import TEMPLATES
from support.exported import exported, right
from support.project import SHOP, Project, question
from support.task_files import write_jsonl
from support.tiny_model import make_tokenizer


def test_every_export_loads_by_its_name_and_no_earlier_one_does(tmp_path, monkeypatch):
    monkeypatch.setattr(card, "USUAL_CHUNK", 2000)
    stage = ["planner"]
    pairs = [
        {"name": "plans", "stage": "planner"},
        {"name": "none", "stage": "planner", "where": "margin > 1"},
    ]
    exports = {
        "sft": stage,
        "kto": stage,
        "gold_sft": stage,
        "tinker": True,
        "rendered": True,
        "mixed_only": True,
    }
    project, *_ = exported(tmp_path, make_tokenizer(tmp_path / "tiny"), pairs=pairs, exports=exports)
    folder = project.results / "export"

    def loaded(name):
        return load_dataset(str(folder), name, split="train", cache_dir=str(tmp_path / "datasets"))

    files = [path.relative_to(folder) for path in folder.rglob("*.jsonl") if path.stat().st_size]
    names = {"-".join(path.with_suffix("").parts): path for path in files}
    assert set(get_dataset_config_names(str(folder))) == names.keys() > {"round0-pairs-plans", "gold-planner"}
    for name, path in names.items():
        assert loaded(name).to_list() == project.lines(f"export/{path}"), name
    text = DatasetCard.load(folder / "README.md").text
    assert "|  | `round0/pairs/none.jsonl` | 0 | 4 by `where` |" in text
    assert all(
        each in text for each in ("train.jsonl", "temperature: 0.7", "name: model", "trainable_tasks: 3")
    )
    assert str(tmp_path) not in text and project.settings["models"]["m"]["url"] not in text

    project.settings |= {"pairs": [pairs[0] | {"max_per_group": 1}], "exports": {}}
    project.grow("pairs")
    assert len(loaded("round0-pairs-plans")) == 2
    assert not {"round0-sft-planner", "gold-planner"} & set(get_dataset_config_names(str(folder)))


def test_episodes_and_later_prompts_load_too(tmp_path):
    def agent(model, prompt, seed):
        call = '<tool_call>\n{"name": "run_sql", "arguments": {"query": "SELECT 7 AS probe"}}\n</tool_call>'
        return f"```sql\n{right(1 + seed % 2)}\n```" if "AS probe" in prompt else call

    shutil.copy(TEMPLATES / "qwen2_5.jinja", make_tokenizer(tmp_path / "tiny") / "chat_template.jinja")
    stages = [
        {"name": "agent", "model": "m", "prompt": "sql-agent", "max_turns": 2, "k": 4, "tools": True},
        {"name": "fixer", "model": "m", "prompt": "error-fixer"},
    ]
    settings = {
        "pairs": [{"name": "x", "stage": "agent"}],
        "exports": {"sft": ["agent"], "rl_prompts": ["fixer"]},
    }
    project, *_ = exported(tmp_path, tmp_path / "tiny", script=agent, train=1, stages=stages, **settings)
    for name in ("pairs-x", "pairs-rendered-x", "sft-agent", "groups-agent", "prompts-fixer"):
        rows = load_dataset(
            str(project.results / "export"), f"round0-{name}", cache_dir=str(tmp_path / "held")
        )
        assert rows["train"].to_list() == project.lines(f"export/round0/{name.replace('-', '/')}.jsonl"), name


def replaying(folder, stage=None, **settings):
    models = {"old": {"engine": "replay", "path": "replies.jsonl"}}
    stages = [{"name": "planner", "model": "old", "prompt": "planner"} | (stage or {})]
    project = Project(folder, models=models, stages=stages, **settings)
    project.write_questions("train", [question(1) | {"task_id": "t"}])
    write_jsonl(folder / "replies.jsonl", [{"task_id": "t", "reply": "?"}])
    return project


def rewards(results, reply, **place):
    """TRL's and verl's."""
    (row,) = pq.read_table(results / "export/rl/train.parquet")["reward_model"].to_pylist()
    compute_score = runpy.run_path(results / "export/rl/compute_score.py")["compute_score"]
    (reward,) = TaskRewarder(load_tasks(results, "train", **place), jobs=1)(
        completions=[reply], task_id=["t"]
    )
    return reward, compute_score("sql", reply, row["ground_truth"], **place)["score"]


def test_databases_are_found_in_their_new_place_and_graded_as_they_are(tmp_path, capsys):
    replaying(tmp_path / "old").grow("rl_prompts")
    new = (tmp_path / "old").rename(tmp_path / "new")
    results, databases = new / "results", new / "databases"
    with pytest.raises(InputError, match="new place as `databases`"):
        rewards(results, right(1))
    with pytest.raises(InputError, match=r"shop\.sqlite is not in"):
        load_tasks(results, databases=results)
    with pytest.raises(InputError, match="holds a password"):
        load_tasks(results, databases="postgresql://reader:pw@host")
    by_name = "SELECT price FROM item WHERE name = 'bolt'"
    assert rewards(results, by_name, databases=[results, databases]) == (1, 1)
    assert "byte for byte" not in capsys.readouterr().err

    with closing(
        sqlite3.connect(shutil.copy(databases / "shop/shop.sqlite", tmp_path / "other.db"))
    ) as other:
        other.executescript("UPDATE item SET name = 'pin' WHERE id = 1")
    assert rewards(results, by_name, databases=str(tmp_path / "other.db")) == (0, 0)
    assert "byte for byte" in capsys.readouterr().err


def test_duckdb_files_move_and_one_file_stands_for_one_database(tmp_path):
    project = replaying(tmp_path / "old")
    project.write_questions("dev", [question(2) | {"db_id": "a"}, question(3) | {"db_id": "b"}])
    for name in ("a", "b", "store"):
        with duckdb.connect(tmp_path / f"old/databases/{name}.duckdb") as connection:
            connection.execute(f"{SHOP} CREATE TABLE {name}(x INT)")
    project.write_questions("train", [question(1) | {"task_id": "t", "db_id": "store"}])
    write_jsonl(
        project.folder / "replies.jsonl",
        [{"question": question(n)["question"], "reply": "?"} for n in (1, 2, 3)],
    )
    project.settings["data"].append({"split": "dev", "path": "dev.jsonl", "databases": "databases"})
    project.grow("rl_prompts")
    new = (tmp_path / "old").rename(tmp_path / "new")
    assert rewards(new / "results", right(1), databases=new / "databases") == (1, 1)
    with pytest.raises(InputError, match="cannot stand for both"):
        load_tasks(new / "results", "dev", databases=new / "databases/a.duckdb")
    with pytest.raises(InputError, match="is no DuckDB file"):
        load_tasks(new / "results", databases=new / "databases/shop/shop.sqlite")


def test_a_server_can_have_another_url(tmp_path, postgres):
    old, new = postgres.create(SHOP), postgres.create(f"{SHOP} UPDATE item SET name = 'pin' WHERE id = 1;")
    project = replaying(tmp_path)
    project.settings["data"][0]["databases"] = postgres.url(old)
    project.grow("rl_prompts")
    by_name = "SELECT price FROM item WHERE name = 'bolt'"
    assert rewards(project.results, by_name, databases=postgres.url()) == (1, 1)
    assert rewards(project.results, by_name, databases=postgres.url(new)) == (0, 0)


OWN = """
from rollmill import Environment

class Own(Environment):
    def score(self, task, answer):
        from handed_marks.scale import WORTH
        return WORTH
"""


@pytest.fixture
def own(tmp_path):
    stage = {"prompt": "ask.jinja", "environment": "own"}
    place = f"{tmp_path}/old/code/own.py:Own"
    project = replaying(tmp_path / "old", stage, environments={"own": {"class": place}})
    (project.folder / "code/handed_marks").mkdir(parents=True)
    for name, text in {"ask.jinja": "{{ question }}", "code/own.py": OWN, "code/unused.py": ""}.items():
        (project.folder / name).write_text(text)
    (project.folder / "code/handed_marks/scale.py").write_text("WORTH = 0.25")
    return project


def test_an_environment_and_its_imports_travel_with_the_results(own, tmp_path, monkeypatch):
    own.grow("rl_prompts")
    assert {path.name for path in own.results.glob("environment_code/**/*.py")} == {"own.py", "scale.py"}
    (own.folder / "code/handed_marks/scale.py").write_text("WORTH = 0.5")
    monkeypatch.syspath_prepend(own.folder / "code")  # as for a script that lies there
    assert rewards(own.results, "?") == (0.25, 0.25)
    results = own.results.rename(tmp_path / "handed")
    shutil.rmtree(own.folder)
    assert rewards(results, "?") == (0.25, 0.25)


def test_a_file_with_a_credential_stays_behind_unless_the_project_moves_whole(own, tmp_path, capsys):
    (own.folder / "code/handed_marks/scale.py").write_text("WORTH = 0.75\nAPI_KEY = 's3cret-key'")
    own.grow("rl_prompts")
    assert "scale.py seems to hold a credential" in capsys.readouterr().err
    assert not any(b"s3cret" in path.read_bytes() for path in own.results.rglob("*") if path.is_file())
    assert rewards(own.folder.rename(tmp_path / "new") / "results", "?") == (0.75, 0.75)


def test_credentials_are_told_from_ordinary_code():
    secret = [
        'client = OpenAI(api_key="abcdefgh")',
        'os.environ.get("JUDGE_TOKEN", "k7Qp2xx91ab30")',
        'PASSWORD: str = "hunter22"',
        '{"Authorization": "Bearer abcd1234"}',
        "# postgres://me:pw@host/db",
        "use('sk-proj-A1b2C3d4E5f6G7h8')",
    ]
    plain = [
        'api_key = os.environ["API_KEY"]',
        'ANSWER_KEY = "answer"',
        'eos_token = "<|im_end|>"',
        'f"postgres://{user}:{password}@host"',
        "from huggingface_hub import hf_hub_download_file",
        '"http://localhost:8000/v1"',
    ]
    assert list(filter(holds_credential, secret + plain)) == secret
