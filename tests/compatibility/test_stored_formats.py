"""Results and caches that earlier releases wrote open whole, and their samples are reused."""

import json
import sqlite3
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import yaml

from rollmill import load_tasks
from rollmill.core import records
from rollmill.report import Results
from rollmill.store.tables import read_rows
from rollmill.store.versions import FORMAT_VERSION, VERSION_KEY
from support.cast import by_seed, spent
from support.project import Project
from support.scripted_server import ScriptedServer

RECORDS = {
    "stages/*/prompts": records.Prompt,
    "stages/*/nodes": records.Node,
    "stages/*/samples": records.Sample,
    "stages/*/grades": records.Grade,
    "leaves": records.Leaf,
    "credit": records.Credit,
    "pairs/*": records.Pair,
    "pair_yield/*": records.PairYield,
}


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path):
    project = Project(tmp_path / "project", train=0)
    with tarfile.open(Path(__file__).with_name(f"format-{request.param}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    project.settings = yaml.safe_load((project.folder / "experiment.yaml").read_text())
    return project


def test_every_table_opens_with_all_its_rows_and_columns(stored):
    assert all(VERSION_KEY in pq.read_schema(path).metadata for path in stored.results.rglob("*.parquet"))
    for pattern, record in RECORDS.items():
        paths = list(stored.results.glob(f"round0/*/{pattern}/*.parquet"))
        assert paths, pattern
        for path in paths:
            assert len(list(read_rows(path, record))) == pq.read_metadata(path).num_rows
            assert set(pq.read_schema(path).names) <= set(record.__dataclass_fields__)
    assert len(load_tasks(stored.results, "train")) == 3


def test_the_catalog_answers(stored):
    results = Results(stored.results)
    assert results.sql("SELECT count(*) FROM samples").item() == 3 * (2 + 4 + 8) + 2
    assert "What does item 1 cost?" in results.show(load_tasks(stored.results)[0].task_id)._repr_html_()


def test_the_cache_serves_a_new_run_with_the_same_outcome(stored):
    before = stored.lines("round0/train/trajectories.jsonl")
    manifest = json.loads((stored.results / "export/round0/manifest.json").read_text())
    with ScriptedServer(by_seed, tokenizer=stored.folder / "tokenizer") as server:
        for model in stored.settings["models"].values():
            model["url"] = server.url
        stored.grow()
    # An episode saw query results, so its key holds the SQLite version.
    same_sqlite = manifest["versions"]["sqlite"] == sqlite3.sqlite_version
    assert spent(server).keys() == (set() if same_sqlite else {"agent"})
    after = stored.lines("round0/train/trajectories.jsonl")
    for old, new in zip(before, after, strict=True):
        outcomes = [
            [(leaf["answer"], leaf["reward"]) for leaf in line["trajectories"]] for line in (old, new)
        ]
        assert outcomes[0] == outcomes[1]
