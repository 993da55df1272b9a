import pickle
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psutil
import pytest

from rollmill.core.errors import InfrastructureError, InputError
from support.shop import ENDLESS, make_database, numbers, sql_task
from support.waiting import wait_until

COUNT = "SELECT count(*) FROM item"


def statuses(outcomes):
    return [outcome.status for outcome in outcomes]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_wrong_rows_an_error_a_timeout_and_no_sql_stay_apart(grade):
    outcomes = grade(COUNT, "SELECT 5", "SELECT nope", ENDLESS, None, "-- later", COUNT, timeout_s=0.2)
    assert statuses(outcomes) == ["ok", "error", "timeout", "no_sql", "no_sql", "ok"]
    assert [outcome.reward for outcome in outcomes] == [0, 0, 0, 0, 0, 1]
    assert outcomes[1].feedback == "Error: no such column: nope"
    assert {(outcome.rule, outcome.sqlite_version) for outcome in outcomes} == {
        ("standard", sqlite3.sqlite_version)
    }


def test_one_long_function_call_is_stopped_and_its_worker_replaced(shop, environment, workers):
    one_call = "SELECT instr(hex(zeroblob(4000000)), hex(zeroblob(2000000)) || '1')"
    attempts = [(sql_task(shop, COUNT), answer) for answer in (one_call, "SELECT 4")]
    assert statuses(environment(timeout_s=0.3).grade(attempts)) == ["timeout", "ok"]
    assert len(workers()) == 1


def test_time_spent_suspended_is_not_a_timeout(shop, environment, workers):
    grader = environment(timeout_s=1)
    grader.grade([(sql_task(shop, COUNT), COUNT)])
    (worker,) = workers()
    idle = worker.cpu_times().user
    with ThreadPoolExecutor() as threads:
        graded = threads.submit(grader.grade, [(sql_task(shop, COUNT), numbers(600_000, "count(*)"))])
        while not graded.done() and worker.cpu_times().user <= idle + 0.01:
            time.sleep(0.002)
        worker.suspend()
        time.sleep(1.1)
        worker.resume()
        assert statuses(graded.result()) == ["ok"]


def test_nothing_a_model_writes_changes_a_file_or_a_later_query(grade, tmp_path):
    before = files_in(tmp_path)
    writes = [
        "DROP TABLE item",
        "DROP TABLE IF EXISTS absent",
        "DELETE FROM item RETURNING id",
        "WITH x AS (SELECT 1) UPDATE item SET name = 'x'",
        "INSERT INTO item(id) SELECT 9",
        "UPDATE sqlite_master SET sql = ''",
        "CREATE TEMP TABLE item(id)",
        "CREATE TEMP VIEW item AS SELECT 1",
        f"ATTACH '{tmp_path}/new.db' AS other",
        f"VACUUM INTO '{tmp_path}/copy.db'",
        f"VACUUM INTO (SELECT '{tmp_path}/copy.db')",
        "VACUUM",
        "ANALYZE",
        "BEGIN",
        "PRAGMA case_sensitive_like = ON",
        "PRAGMA reverse_unordered_selects = ON",
        "SELECT load_extension('absent')",
    ]
    *refused, later = grade("SELECT 1", *writes, "SELECT id FROM item WHERE name LIKE 'BOLT'")
    assert dict(zip(writes, statuses(refused), strict=True)) == dict.fromkeys(writes, "refused")
    assert later.correct
    assert files_in(tmp_path) == before


def test_virtual_tables_and_schema_functions_can_be_read(grade, tmp_path):
    script = "CREATE VIRTUAL TABLE doc USING fts5(body); INSERT INTO doc VALUES ('red fox');"
    reads = [
        "SELECT count(*) FROM doc WHERE doc MATCH 'fox'",
        "SELECT count(*) FROM pragma_table_info('doc')",
        "SELECT value FROM json_tree('1')",
    ]
    outcomes = grade("SELECT 1", *reads, database=make_database(tmp_path / "text.db", script))
    assert [outcome.error or outcome.correct for outcome in outcomes] == [True] * 3


@pytest.mark.parametrize(
    ("limit", "sql", "named"),
    [
        ({"max_rows": 2500}, numbers(2501), "2,500 rows"),
        ({"max_cell_bytes": 1000}, "SELECT zeroblob(1001)", "1,000 bytes"),
        ({"memory_mb": 32}, numbers(1000, "i, zeroblob(1000000)"), "32 MB"),
        ({"memory_mb": 32}, numbers(1000, "hex(zeroblob(500000)) || i") + " ORDER BY 1", "32 MB"),
        ({}, "SELECT 1" + " " * 1_000_000, "1,000,000 characters"),
    ],
    ids=["rows", "cell", "result memory", "sorter memory", "text"],
)
def test_a_limit_is_named_and_the_next_query_runs(grade, limit, sql, named):
    over, within = grade(numbers(2500), sql, numbers(2500, "i + 0"), **limit)
    assert (over.status, within.correct) == ("too_large", True)
    assert named in over.error


def test_text_that_sqlite_cannot_take_is_an_error(grade):
    broken = ["SELECT '\0'", "SELECT '\ud83d'", "SELECT " + "(" * 5000 + "1" + ")" * 5000, "SELECT ?"]
    assert statuses(grade(COUNT, *broken)) == ["error"] * 4


@pytest.mark.parametrize("state", ["closed", "live writer", "copied with its log"])
def test_a_wal_database_is_read_whole_and_left_as_it_was(grade, shop, tmp_path, state):
    with closing(sqlite3.connect(shop, isolation_level=None)) as writer:
        writer.executescript("PRAGMA journal_mode = WAL; INSERT INTO item(id) VALUES (5);")
        if state == "closed":
            writer.close()
        folder = tmp_path / "copy"
        if state == "live writer":
            folder = shop.parent
        else:
            shutil.copytree(shop.parent, folder, ignore=shutil.ignore_patterns("*-shm"))
        # Reading the files here would drop the writer's locks.
        before = {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in folder.iterdir()}
        folder.chmod(0o555)
        try:
            assert grade("SELECT 5", COUNT, database=folder / shop.name)[0].correct
        finally:
            folder.chmod(0o755)
        assert {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in folder.iterdir()} == before


def test_a_replaced_database_is_read_again(shop, environment, tmp_path):
    grader, attempt = environment(), [(sql_task(shop, "SELECT 4"), COUNT)]
    assert grader.grade(attempt)[0].correct
    make_database(tmp_path / "other.db", "CREATE TABLE item(id)").replace(shop)
    assert not grader.grade(attempt)[0].correct


def test_a_missing_or_damaged_database_raises(grade, shop):
    with pytest.raises(InputError, match="does not exist"):
        grade(COUNT, None, database=shop.with_name("gone.sqlite"))
    shop.write_text("version https://git-lfs.github.com/spec/v1\n" * 9)
    with pytest.raises(InfrastructureError, match="not a database"):
        grade(COUNT, COUNT)


def test_workers_killed_from_outside_cost_no_answer(shop, environment, workers):
    grader = environment(jobs=3)
    grader.grade([(sql_task(shop, COUNT), f"SELECT {number} + 5") for number in range(30)])
    assert len([worker.kill() for worker in workers()]) == 3
    assert grader.grade([(sql_task(shop, COUNT), "SELECT 4")])[0].correct


def test_workers_that_keep_dying_raise_and_nothing_is_cached_for_the_query(grade, workers, tmp_path):
    slow = numbers(3_000_000, "count(*)")
    with ThreadPoolExecutor() as threads:
        graded = threads.submit(grade, "SELECT 3000000", slow, cache=tmp_path / "cache")
        while not graded.done():
            for worker in workers():
                with suppress(psutil.NoSuchProcess):
                    worker.kill()
            time.sleep(0.002)
    with pytest.raises(InfrastructureError, match="died 3 times"):
        graded.result()
    assert grade("SELECT 3000000", slow, cache=tmp_path / "cache")[0].correct


def test_threads_share_a_bounded_pool_that_close_ends(shop, environment, workers):
    grader = environment(jobs=2)

    def rewards(number):
        task = sql_task(shop, f"SELECT {number}")
        return [outcome.reward for outcome in grader.grade([(task, f"SELECT {n}.0") for n in range(12)])]

    with ThreadPoolExecutor(6) as threads:
        assert [row.index(1) for row in threads.map(rewards, range(12))] == list(range(12))
    assert len(workers()) <= 2
    grader.close()
    assert not workers()


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_busy_worker_does_not_outlive_a_script_without_a_main_guard(shop, tmp_path, ending):
    script = tmp_path / "train.py"
    script.write_text(
        "import pickle, signal\nfrom rollmill import TaskRewarder\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"reward = TaskRewarder([pickle.loads({pickle.dumps(sql_task(shop, COUNT))!r})], jobs=1)\n"
        f"reward(completions=[{ENDLESS!r}], task_id=['task'])\n"
    )
    with subprocess.Popen([sys.executable, script], stderr=subprocess.DEVNULL) as parent:
        children = psutil.Process(parent.pid).children
        wait_until(lambda: any(child.cpu_times().user > 0.2 for child in children()))
        (worker,) = children()
        parent.send_signal(ending)
    spent = 0.0
    with suppress(psutil.NoSuchProcess):
        while worker.status() != psutil.STATUS_ZOMBIE:
            spent = worker.cpu_times().user
            time.sleep(0.01)
    assert spent < 15  # it was not its own 30 s limit that ended it
