import csv
import io
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import duckdb
import polars as pl
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from rollmill.cli.app import app
from rollmill.core.errors import InputError
from rollmill.core.plan import Plan
from rollmill.core.records import Grade, Sample
from rollmill.report import Results
from rollmill.report.catalog import write_catalog
from rollmill.report.summary import write_summary
from rollmill.rollout.shard import shards
from rollmill.rollout.tree import task_trees
from rollmill.store.tables import read_rows, write_rows
from support.project import CHECKOUT
from support.worked_run import MARKUP

EXAMPLES = re.findall(
    r"```sql\n(.*?)```", (CHECKOUT / "docs/evaluation.md").read_text(encoding="utf-8"), re.DOTALL
)


@pytest.fixture
def moved(worked, tmp_path):
    return worked.model_copy(update={"output": shutil.copytree(worked.output, tmp_path / "else*where")})


def sql(config, *arguments, **options):
    done = CliRunner().invoke(
        app, ["sql", *arguments, "-r", config.output], catch_exceptions=False, **options
    )
    return done.output


@pytest.mark.parametrize("query", EXAMPLES, ids=range(len(EXAMPLES)))
def test_every_documented_query_finds_rows(worked, arms, query):
    assert len(Results((arms if "round1" in query else worked).output).sql(query))


@pytest.mark.parametrize("table", ["prompts", "nodes", "samples", "grades", "leaves", "credit", "pairs"])
def test_plain_duckdb_finds_every_stored_row_in_the_file_alone(worked, tmp_path, table):
    stored = sum(
        len(pl.read_parquet(p.read_bytes())) for p in worked.output.glob(f"round0/**/{table}/**/*.parquet")
    )
    with duckdb.connect(
        shutil.copy(worked.output / "results.duckdb", tmp_path), read_only=True
    ) as connection:
        assert connection.execute(f"SELECT count(*) FROM {table} WHERE round = 'round0'").fetchone() == (
            stored,
        )


def test_a_frame_takes_repeated_names_and_statements_without_rows(worked):
    results = Results(worked.output)
    assert results.sql("CREATE TEMP TABLE t AS SELECT 1 AS n; FROM t AS a, t AS b").rows() == [(1, 1)]
    assert results.sql("SET threads = 1").is_empty()


def test_node_weights_agree_with_the_leaves(worked):
    differing = Results(worked.output).sql(
        "FROM leaves AS a LEFT JOIN nodes AS b USING (tree, task_id, path) "
        "WHERE (a.weight, a.final_id, a.correct) IS DISTINCT FROM (b.weight, b.answer_id, b.correct)"
    )
    assert differing.is_empty()


def test_bulky_columns_follow_a_moved_folder_and_say_when_they_were_left(moved):
    shutil.copytree(moved.output, moved.output.with_name("else-where"))  # the name as a glob would match this
    results = Results(moved.output)
    assert len(results.sql("FROM prompt_texts WHERE text LIKE '%item%'")) == len(results.sql("FROM prompts"))
    assert len(results.sql("SELECT token_ids FROM sample_tokens")) == len(results.sql("FROM samples"))
    assert "CREATE TABLE item" in results.sql("FROM task_texts WHERE task_id = 'five'")["schema"][0]
    shutil.rmtree(moved.output / "round0")
    assert "item 5" in repr(results.show("five", "0"))
    with pytest.raises(InputError, match="Copy the whole folder"):
        results.sql("FROM prompt_texts")


def test_stale_files_stay_out_and_a_torn_one_leaves_the_old_catalog(moved):
    results, samples = Results(moved.output), moved.output / "round0/dev/stages/planner/samples"
    before = len(results.sql("FROM samples"))
    for shard in "01":
        shutil.copy(samples / f"{shard}.parquet", samples / f"7{shard}.parquet")
    shutil.copytree(moved.output / "round0", moved.output / "round1")
    write_catalog(moved.model_copy(update={"pairs": ()}), threads=2)
    assert (len(results.sql("FROM samples")), len(results.sql("FROM pairs"))) == (before, 0)
    (samples / "0.parquet").write_bytes(b"torn")
    with pytest.raises(InputError, match=r"0\.parquet cannot be read"):
        write_catalog(moved)
    assert len(results.sql("FROM samples")) == before
    assert not list(moved.output.glob(".*"))


@pytest.mark.parametrize("shard", ["0", "*"])
def test_columns_that_older_tables_lack_get_their_defaults(worked, moved, summary_of, shard):
    newer = {"flags", "extra", "fragile", "mistakes", "candidates", "other_golds"}
    for path in [moved.output / "tasks.parquet", *moved.output.rglob(f"{shard}.parquet")]:
        table = pq.ParquetFile(path).read().replace_schema_metadata()  # without its checksum
        lacking = newer - {"flags"} if path.stem == "tasks" else newer
        pq.write_table(table.drop_columns(list(lacking & set(table.column_names))), path)
    write_catalog(moved)
    write_summary(moved)
    results = Results(moved.output)
    assert results.sql("FROM grades WHERE flags IS NULL OR mistakes IS NULL").is_empty()
    assert repr(results.show("five", "0"))
    before, after = (
        [stage["outcomes"] for tree in summary_of(each)["trees"] for stage in tree["stages"]]
        for each in (worked, moved)
    )
    assert before == after


def test_replies_that_are_longer_together_than_the_memory_limit_are_all_copied(moved, monkeypatch):
    monkeypatch.setattr("rollmill.report.catalog.WRITING_BYTES", 80_000_000)
    monkeypatch.setattr("rollmill.report.catalog.ROW_GROUP_BYTES", 8_000_000)
    paths = moved.output.glob("round0/dev/stages/planner/samples/*")
    path, sample = next((path, sample) for path in paths for sample in read_rows(path, Sample))
    write_rows(path, Sample, (replace(sample, text=f"{n:05}" * 50_000) for n in range(401)))
    write_catalog(moved)
    found = Results(moved.output).sql("SELECT text[:5]::INT AS n FROM samples WHERE length(text) = 250000")
    assert sorted(found["n"]) == list(range(401))


def flip_a_bit(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("table", "read"),
    [
        ("samples", write_catalog),
        ("standings", write_catalog),
        ("samples", lambda config: Results(config.output).sql("FROM sample_tokens")),
        ("prompts", lambda config: Results(config.output).show("five", "0")),
    ],
)
def test_a_flipped_bit_is_named_by_readers_that_go_through_duckdb(moved, table, read):
    for path in moved.output.glob(f"round0/**/{table}/0.parquet"):
        flip_a_bit(path, 30)
    with pytest.raises(InputError, match=rf"{table}/0\.parquet cannot be read"):
        read(moved)


def test_a_flipped_bit_in_any_block_of_the_catalog_is_named_or_changes_nothing(moved):
    path, results, named = moved.output / "results.duckdb", Results(moved.output), 0
    expected = repr(results.show("five")), results.sql("FROM samples").rows()
    for place in range(20_000, path.stat().st_size, 1 << 18):
        flip_a_bit(path, place)
        try:
            assert (repr(results.show("five")), results.sql("FROM samples").rows()) == expected
        except InputError as error:
            assert str(path) in str(error)
            named += 1
        flip_a_bit(path, place)
    assert named


def test_a_table_in_another_order_than_the_tasks_is_named(moved):
    tree = Plan(moved).trees[0]
    grades = {grade.task_id: grade for part in shards(moved, tree) for grade in part.grades("planner")}
    (shard,) = shards(moved.model_copy(update={"shards": 1}), tree)
    path = shard.stage_path("planner", "grades")
    write_rows(path, Grade, [grades[task_id] for task_id in reversed(shard.tasks())])
    with pytest.raises(InputError, match=f"{re.escape(str(path))}.*out of order"):
        next(task_trees(shard, moved.stages))


def test_a_newer_or_damaged_or_missing_catalog_is_named(moved):
    path = moved.output / "results.duckdb"
    with duckdb.connect(path) as connection:
        connection.execute("UPDATE run SET format = 99")
    with pytest.raises(InputError, match="Upgrade rollmill"):
        Results(moved.output).sql("FROM tasks")
    path.write_text("not a database")
    with pytest.raises(InputError, match="cannot be read"):
        Results(moved.output).sql("FROM tasks")
    with pytest.raises(InputError, match="--results"):
        Results(moved.output / "absent").show()


@pytest.mark.parametrize(
    "query, complaint",
    [
        ("DROP TABLE tasks", "read-only"),
        ("FROM sample", 'Did you mean "samples"'),
        ("SELECT token_ids FROM samples", "in the table sample_tokens"),
        (" -- nothing", "empty"),
        ("SELECT '\udcff'", "UTF-8"),
        ("SELECT question::INT FROM tasks", "Could not convert"),
    ],
)
def test_a_bad_query_gets_a_message(worked, query, complaint):
    with pytest.raises(InputError, match=complaint):
        Results(worked.output).sql(query)


def test_the_command_prints_text_as_text_in_each_format(worked):
    query = "SELECT family, 1.5 AS n, [1, NULL] AS n FROM tasks WHERE task_id = 'four'"
    assert json.loads(sql(worked, query, "--format", "jsonl")) == {
        "family": MARKUP,
        "n": 1.5,
        "n_2": [1, None],
    }
    rows = list(csv.reader(io.StringIO(sql(worked, "-", "--format", "csv", input=query))))
    assert rows == [["family", "n", "n"], [MARKUP, "1.5", "[1,null]"]]
    assert MARKUP.replace("\x1b", r"\x1b") in sql(worked, query)
    assert "first 200 rows" in sql(worked, "FROM range(300)")
    assert re.search(r"^tasks +5 +task_id", sql(worked), re.MULTILINE)


def test_what_the_snakefile_imports_loads_no_table_library():
    modules = "rollmill.dag.handlers, rollmill.report.terminal, rollmill.environments.sql.environment"
    check = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True, check=True)
    assert not {"duckdb", "pyarrow", "polars", "numpy"} & set(loaded.stdout.split())
