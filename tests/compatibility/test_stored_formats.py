"""Results and caches that earlier releases wrote open whole, and their samples are reused."""

import json
import sqlite3
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import yaml
from compatibility.make_fixture import CONTEXT, pipeline_reply, teacher_reply

from rollmill import load_tasks
from rollmill.core import records
from rollmill.report import Results
from rollmill.report.figures import read_summary
from rollmill.store.tables import VERSION_KEY, read_rows
from support.chat_server import ChatServer
from support.project import Project
from support.scripted_server import ScriptedServer

SIZES = {"format-1": (3, 44), "0.4.0": (8, 68)}  # tasks of the train split, and samples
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


def unpacked(name, tmp_path):
    project = Project(tmp_path / "project", train=0)
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    project.settings = yaml.safe_load((project.folder / "experiment.yaml").read_text())
    return project


@pytest.fixture(params=SIZES)
def release(request):
    return request.param


@pytest.fixture
def stored(release, tmp_path):
    return unpacked(release, tmp_path)


def test_every_table_opens_with_all_its_rows_and_columns(stored, release):
    assert all(VERSION_KEY in pq.read_schema(path).metadata for path in stored.results.rglob("*.parquet"))
    for pattern, record in RECORDS.items():
        paths = list(stored.results.glob(f"round0/*/{pattern}/*.parquet"))
        assert paths, pattern
        for path in paths:
            assert len(list(read_rows(path, record))) == pq.read_metadata(path).num_rows
            assert set(pq.read_schema(path).names) <= set(record.__dataclass_fields__)
    assert len(load_tasks(stored.results, "train")) == SIZES[release][0]


def test_old_tasks_tell_the_rule_that_graded_them(stored):
    rules = {task.shown.rule for task in load_tasks(stored.results, "train")}
    assert rules - {""} == {stored.summary()["rule"]}


def test_the_catalog_answers(stored, release):
    results = Results(stored.results)
    assert results.sql("SELECT count(*) FROM samples").item() == SIZES[release][1]
    assert "What does item 1 cost?" in results.show(load_tasks(stored.results)[0].task_id)._repr_html_()


def test_an_old_catalog_has_the_newer_columns_and_views(stored):
    results = Results(stored.results)
    plain = results.sql(
        "FROM samples JOIN grades USING (tree, sample_id) WHERE NOT extra AND mistakes NOT NULL"
    )
    assert len(plain) == len(results.sql("FROM samples")) - len(results.sql("FROM samples WHERE extra")) > 0
    ran = results.sql("FROM scores WHERE is_final")
    assert len(results.sql("FROM cases WHERE kind = 'tasks'")) == len(ran)
    assert results.sql("FROM changes").is_empty()
    assert "agreed_answer" in results.sql("FROM disputed").columns


def test_the_cache_serves_a_new_run_with_the_same_outcome(stored):
    old_tasks = pq.read_table(stored.results / "tasks.parquet")
    before = stored.lines("round0/train/trajectories.jsonl")
    manifest = json.loads((stored.results / "export/round0/manifest.json").read_text())
    pairs = Results(stored.results).sql(
        "FROM pairs JOIN pair_sets USING (pair_set) WHERE signal = 'reward' ORDER BY position"
    )
    (stored.folder / "fixes.csv").write_text(f"pair_id,drop\n{pairs['pair_id'][0]},yes\n")
    stored.settings.setdefault("audit", {})["corrections"] = "fixes.csv"
    with (
        ScriptedServer(
            pipeline_reply, tokenizer=stored.folder / "tokenizer", context_length=CONTEXT
        ) as server,
        ChatServer(teacher_reply) as teacher,
    ):
        for model in stored.settings["models"].values():
            model["url"] = teacher.model()["url"] if model.get("api") == "chat" else server.url
        for pair_set in stored.settings["pairs"]:  # the changelog's way to draw no more than before
            pair_set |= {"confidence": 0} if pair_set.get("signal") == "value" else {}
        stored.settings.setdefault("schema_text", {})["matches"] = "inline"  # and to keep the prompts
        stored.grow()
    # An episode saw query results, so its key holds the SQLite version.
    same_sqlite = manifest["versions"]["sqlite"] == sqlite3.sqlite_version
    answered = {request["model"] for request in server.requests} if server.generations else set()
    assert answered == (set() if same_sqlite else {"agent"})
    assert not teacher.requests
    assert stored.table("round0/train/pair_yield/*/*")["dropped"].sum() == 1
    # A program may read any column that the earlier release's table had.
    tasks = pq.read_table(stored.results / "tasks.parquet")
    assert set(old_tasks.column_names) <= set(tasks.column_names)
    kept = ["task_id", "db_id", "evidence", "gold_sql", *{"gold_result"} & set(old_tasks.column_names)]
    assert tasks.select(kept).to_pylist() == old_tasks.select(kept).to_pylist()
    after = stored.lines("round0/train/trajectories.jsonl")
    for old, new in zip(before, after, strict=True):
        outcomes = [
            [(leaf["answer"], leaf["reward"]) for leaf in line["trajectories"]] for line in (old, new)
        ]
        assert outcomes[0] == outcomes[1]


def test_an_old_pair_has_an_id(stored):
    results = Results(stored.results)
    old = [
        pair
        for path in stored.results.glob("round0/train/pairs/*/*")
        for pair in read_rows(path, records.Pair)
    ]
    assert sorted(results.sql("FROM pairs")["pair_id"]) == sorted({pair.pair_id for pair in old}) != []
    assert "Rejected" in repr(results.show(old[0].pair_id))


def test_overflowed_rows_bills_and_choices_are_still_there(tmp_path):
    results = Results(unpacked("0.4.0", tmp_path).results)
    endings = dict(results.sql("SELECT finish_reason, count(*) FROM samples GROUP BY ALL").rows())
    assert (endings["context"], endings["length"], endings["submitted"]) == (6, 2, 2)
    assert results.sql("SELECT count(*) FROM grades WHERE choice = 1").item() == 4
    assert read_summary(tmp_path / "project/results").cost == pytest.approx(0.0031)
