"""CPU time and peak memory of the report job on a made-up run of 4 x 2 x 2 samples a task.

    python benchmarks/report.py --tasks 7000
    python benchmarks/report.py --tasks 200 --reply-characters 250000

The yardstick is DuckDB rewriting the same stored tables, whole, as one parquet file each.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from rollmill.core.config import parse_config
from rollmill.core.plan import Plan
from rollmill.environments.reading import write_task_table
from rollmill.store.layout import Layout

TASKS_A_SHARD = 2000
STAGES = {"planner": 4, "validator": 2, "fixer": 2}
WORDS = "the table join column filter where count each name must order by group key value row select from"


def configured(output, tasks):
    model = {"engine": "server", "url": "http://127.0.0.1:1", "served_name": "m", "revision": "1"}
    return parse_config(
        {
            "output": output,
            "shards": -(-tasks // TASKS_A_SHARD),
            "data": [{"split": "train", "path": "train.json"}],
            "models": {"m": model | {"chat_format": "qwen"}},
            "stages": [
                {"name": name, "model": "m", "prompt": name, "k": k}
                | ({"output": "critique"} if name == "validator" else {})
                for name, k in STAGES.items()
            ],
        }
    )


def make_up(config, tasks, characters):
    """Prompts have about 3,000 characters. No two nodes share a sample."""
    import duckdb
    import pyarrow.parquet as pq

    from rollmill.core.task import Shown
    from rollmill.environments.sql.task import SqlTask
    from rollmill.rollout.shard import shards
    from rollmill.store.tables import BATCH_BYTES, BATCH_ROWS

    def task(n):
        fields = {"split": "train", "family": "sql", "db_id": f"db{n % 150}", "gold_sql": f"SELECT {n // 2}"}
        shown = Shown(answer_name="SQL", subject=fields["db_id"], golds=[fields["gold_sql"]])
        fields |= {"question": f"Question {n}?", "schema": "x" * 2400, "cluster": str(n // 2)}
        return SqlTask(task_id=f"{n:016}", shown=shown, **fields)

    write_task_table(Layout(config.output).tasks, map(task, range(tasks)))
    duck, words = duckdb.connect(config={"threads": 1}), WORDS.split()
    duck.execute(
        "CREATE TABLE prose AS "
        f"SELECT i, string_agg({words}[1 + (hash(i, j) % {len(words)})::INT], ' ') AS line "
        "FROM range(20000) a(i), range(110) b(j) GROUP BY i"
    )
    replies = min(20_000, 50_000_000 // characters)
    duck.execute(
        f"CREATE TABLE replies AS SELECT i AS reply, left(string_agg(line, ' '), {characters}) AS said "
        f"FROM range({replies}) a(i), range({characters // 500 + 1}) b(j), "
        "(SELECT i AS n, line FROM prose) WHERE n = hash(i, j) % 20000 GROUP BY i"
    )

    def save(path, query):
        path.parent.mkdir(parents=True, exist_ok=True)
        rows = min(BATCH_ROWS, BATCH_BYTES // characters) if path.parent.name == "samples" else BATCH_ROWS
        pq.write_table(duck.sql(query).to_arrow_table(), path, rows, compression="zstd")

    for shard in shards(config, Plan(config).trees[0]):
        numbers = f"range({shard.index}, {tasks}, {config.shards}) t(n)"
        duck.execute(
            f"CREATE OR REPLACE TABLE level AS SELECT format('{{:016}}', n) AS task_id, "
            f"NULL::TEXT AS path FROM {numbers}"
        )
        credit = []
        for stage, k in STAGES.items():
            duck.execute(f"""
                CREATE OR REPLACE TABLE level AS
                SELECT task_id, '{stage}' AS stage, level.path AS parent,
                    concat_ws('.', level.path, j) AS path,
                    left(md5(concat(task_id, '/', level.path)), 20) AS group_id, j AS index,
                    group_id || '-' || j AS sample_id, (hash(sample_id) % 20000)::INT AS i
                FROM (SELECT task_id, path FROM level) AS level, range({k}) r(j) ORDER BY task_id, path;
                CREATE OR REPLACE TABLE {stage} AS
                SELECT task_id, stage, group_id, sample_id, path, parent, false AS extra,
                    sample_id AS answer_id, []::TEXT[] AS candidates,
                    i % 3 = 0 AS correct, if(parent IS NULL, NULL, i % 2 = 0) AS draft_correct
                FROM level
            """)
            credit.append(f"FROM {stage}")
            for table, query in stage_tables(stage != "validator", replies).items():
                save(shard.stage_path(stage, table), query)
        nodes = " UNION ALL ".join(credit)
        save(shard.tree_path("standings"), nodes)
        save(
            shard.tree_path("credit"),
            f"SELECT task_id, stage, group_id, sample_id, 0.5 AS value FROM ({nodes})",
        )
        save(
            shard.tree_path("scores"),
            "SELECT task_id, stage, stage = 'planner' AS is_first, NOT is_first AS is_final, "
            "avg(correct::INT) AS accuracy, accuracy AS reward, bool_or(correct) AS oracle, "
            "accuracy > 0.4 AS vote, 4 AS draws, 1 AS correct_draws "
            f"FROM ({nodes}) WHERE stage != 'validator' GROUP BY task_id, stage",
        )
        save(
            shard.tree_path("leaves"),
            "SELECT task_id, path, sample_id AS final_id, 1 / 16 AS weight FROM level",
        )


def stage_tables(answers, replies):
    keys, worded = "task_id, stage, group_id", "FROM level JOIN prose USING (i)"
    prompt = "repeat(md5(task_id) || ' INTEGER, -- a column\n', 45) || line"
    graded = (
        "left(line, 150) AS answer, 'ok' AS status, i % 3 = 0 AS correct, correct::INT::DOUBLE AS reward, "
        "md5((i % 3)::TEXT) AS result_digest, right(line, 120) AS preview, preview AS feedback"
    )
    verdict = (
        "if(i % 2, 'correct', 'incorrect') AS verdict, NULL::TEXT AS status, NULL::BOOL AS correct, "
        "NULL::DOUBLE AS reward, NULL::TEXT AS result_digest"
    )
    return {
        "nodes": f"SELECT {keys}, path, parent, sample_id FROM level",
        "prompts": f"SELECT {keys}, {prompt} AS text, [{{'role': 'user', 'content': text}}] AS messages "
        f"{worded} WHERE index = 0",
        "samples": f"SELECT {keys}, sample_id, index, 0.7::DOUBLE AS temperature, "
        "'m' AS model, md5(sample_id) AS cache_key, said || sample_id AS text, 'stop' AS finish_reason, "
        "false AS extra, "
        "750 AS prompt_tokens, length(said) // 4 AS completion_tokens, "
        f"[i] AS token_ids, [0.0::DOUBLE] AS logprobs, NULL::INT[] AS segments "
        f"FROM level JOIN replies ON reply = i % {replies}",
        "grades": f"SELECT {keys}, sample_id, {graded if answers else verdict} {worded}",
    }


def run_step(step, config, options):
    if step == "make up":
        make_up(config, options.tasks, options.reply_characters)
    elif step == "yardstick":
        import duckdb

        duck = duckdb.connect(config={"threads": 1})
        for table in ("prompts", "nodes", "samples", "grades"):
            stored = duck.read_parquet(f"{config.output}/*/*/stages/*/{table}/*.parquet", union_by_name=True)
            stored.write_parquet(f"{config.output}/yardstick", compression="zstd", row_group_size=16384)
    else:
        from rollmill.report.catalog import write_catalog
        from rollmill.report.page import write_report
        from rollmill.report.summary import write_summary

        write_catalog(config, threads=4)
        write_summary(config)
        write_report(config)


def measure(step, output):
    """CPU seconds and peak megabytes of a fresh process, imports included."""
    command = [sys.executable, __file__, *sys.argv[1:], "--step", step, "--output", output]
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    if status:
        raise SystemExit(f"{step} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=7000)
    parser.add_argument("--reply-characters", type=int, default=600)
    parser.add_argument("--step", help=argparse.SUPPRESS)
    parser.add_argument("--output", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        run_step(options.step, configured(options.output, options.tasks), options)
        return
    with tempfile.TemporaryDirectory() as output:
        measure("make up", output)
        yardstick, _ = measure("yardstick", output)
        print(f"{options.tasks:,} tasks, {28 * options.tasks:,} samples; yardstick {yardstick:.1f} CPU s")
        seconds, peak = measure("report", output)
        layout = Layout(Path(output))
        catalog, page = (path.stat().st_size / 1e6 for path in (layout.catalog, layout.report))
        print(f"report: {seconds:.1f} CPU s ({seconds / yardstick:.2f}x), peak {peak:.0f} MB")
        print(f"The catalog takes {catalog:.1f} MB, and the page {page:.1f} MB.")


if __name__ == "__main__":
    main()
