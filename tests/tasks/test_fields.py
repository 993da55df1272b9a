import json
from pathlib import Path

import pandas as pd
import pytest

from rollmill.core.config import Config
from rollmill.core.config.data import DataSource
from rollmill.core.errors import InputError
from rollmill.dag.files import Dag
from rollmill.environments.reading import read_questions, references
from support.task_files import make_database

ROWS = [
    {"catalog": "pets", "Original": "Why?", "Paraphrase": "How come?", "label": {"text": "SELECT 1"}},
    {"catalog": "shop", "Original": "Who?", "Paraphrase": "Which one?", "label": {"text": "SELECT 2"}},
]
FIELDS = {"question": "Paraphrase", "db_id": "catalog", "sql": "label.text"}
WRITERS = {
    "json": lambda rows: json.dumps(rows).encode(),
    "wrapped": lambda rows: json.dumps({"data": rows}).encode(),
    "parquet": lambda rows: pd.DataFrame(rows).to_parquet(),
    "csv of printed objects": lambda rows: pd.DataFrame(rows).to_csv().encode(),
    "flattened csv": lambda rows: pd.json_normalize(rows).to_csv(index=False).encode(),
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("pets", "shop"):
        make_database(tmp_path / f"dbs/{name}/{name}.sqlite")


def source(fields, rows=ROWS, write=WRITERS["json"]):
    Path("tasks").write_bytes(write(rows))
    return DataSource(split="train", path="tasks", databases="dbs", fields=fields)


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_file_with_its_own_names_is_read_with_fields_and_names_them_without(write):
    mapped = [source(FIELDS, write=write)]
    assert [(task.db_id, task.question, task.gold_sql, task.excluded) for task in read_questions(mapped)] == [
        ("pets", "How come?", "SELECT 1", None),
        ("shop", "Which one?", "SELECT 2", None),
    ]
    assert [path.name for path in references(mapped)[0]] == ["pets.sqlite", "shop.sqlite"]
    for read in (read_questions, references):
        with pytest.raises(InputError, match="`fields`"):
            read([source({}, write=write)])


@pytest.mark.parametrize("left_out", FIELDS)
def test_any_main_field_that_is_left_unmapped_names_fields(left_out):
    with pytest.raises(InputError, match=rf"no `{left_out}`.*`fields`"):
        read_questions([source({ours: theirs for ours, theirs in FIELDS.items() if ours != left_out})])


def test_a_mapped_field_wins_over_its_usual_names_even_where_it_is_blank():
    usual = {"db_id": "pets", "question": "Why?", "sql": "SELECT 0", "query": "SELECT 0"}
    rows = [usual | {"fixed": ["SELECT 1"]}, usual | {"fixed": []}]
    tasks = read_questions([source({"gold_sql": "fixed.0", "family": "db_id"}, rows)])
    assert [(task.gold_sql, task.family, task.db_id) for task in tasks] == [
        ("SELECT 1", "pets", "pets"),
        (None, "pets", "pets"),
    ]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"sql": "label.txt"}, "line 1: `fields` takes `sql` from 'label.txt', which no row has.*label.text"),
        ({"sql": "label"}, "which is an object. Name one of its fields: 'label.text'"),
        ({"evidenc": "Original"}, "maps 'evidenc', which is no field.*Did you mean 'evidence'"),
        ({"Original": "evidence"}, "Our name goes first"),
        ({"query": "Original"}, "one field as 'sql' and as 'query'"),
    ],
)
def test_a_wrong_mapping_is_explained(wrong, message):
    with pytest.raises(InputError, match=message):
        read_questions([source(FIELDS | wrong)])


def test_another_mapping_reruns_prepare():
    entry = source(FIELDS).model_dump()

    def trigger(question):
        settings = {
            "data": [entry | {"fields": FIELDS | {"question": question}}],
            "models": {"m": {"engine": "transformers", "model": "owner/name"}},
            "stages": [{"name": "planner", "model": "m", "prompt": "planner"}],
        }
        return Dag(Config.model_validate(settings)).triggers.prepare()

    assert trigger("Original") == trigger("Original") != trigger("Paraphrase")
