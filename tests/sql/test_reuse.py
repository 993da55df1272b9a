"""A worker starts only when a query must run, so no worker means no SQL."""

import shutil
from contextlib import closing

import pytest

from rollmill.core.config.environments import Grading
from rollmill.environments.sql import grader
from rollmill.environments.sql.connection import Query
from rollmill.environments.sql.databases import content_digests, locate
from rollmill.environments.sql.executor import Executor
from rollmill.store import digests
from support.shop import ENDLESS, make_database, numbers, sql_task

GOLD = "SELECT id, kind FROM item"


def test_the_audits_gold_is_not_run_again(shop, environment, workers, tmp_path):
    auditor = environment(cache=tmp_path / "cache")
    (task,) = auditor.audit([sql_task(shop, GOLD)])
    auditor.close()
    assert environment(cache=tmp_path / "cache").grade([(task, GOLD)])[0].correct
    assert not workers()


def test_a_new_rule_or_location_runs_nothing(grade, shop, workers, tmp_path):
    answers = ["SELECT kind, id FROM item", "SELECT id FROM item", "SELECT nope", ENDLESS]
    settings = {"cache": tmp_path / "cache", "timeout_s": 0.1, "probes": 0}
    first = grade(GOLD, *answers, rule="bird", **settings)
    started = workers()
    moved = shutil.copy(shop, tmp_path / "moved.db")
    spider = grade(GOLD, *answers, rule="spider", database=moved, **settings)
    soft = grade(GOLD, *answers, rule="soft_f1", **settings)
    assert workers() == started
    assert [[outcome.reward for outcome in run] for run in (first, spider, soft)] == [
        [0, 0, 0, 0],
        [1, 0, 0, 0],
        [1, 2 / 3, 0, 0],
    ]
    assert [outcome.feedback for outcome in first] == [outcome.feedback for outcome in spider]


def test_new_limits_or_content_run_again(grade, shop, tmp_path):
    cache, count = tmp_path / "cache", "SELECT count(*) FROM item"
    assert grade("SELECT 4", GOLD, cache=cache, max_rows=2)[0].status == "too_large"
    assert grade("SELECT 4", GOLD, cache=cache)[0].status == "ok"
    assert grade("SELECT 4", count, cache=cache)[0].correct
    make_database(shop, "DELETE FROM item WHERE id = 1")
    assert not grade("SELECT 4", count, cache=cache)[0].correct


def test_a_file_that_is_edited_after_the_audit_is_graded_as_it_is_now(shop, environment, tmp_path):
    opened = environment(cache=tmp_path / "cache")
    (task,) = opened.audit([sql_task(shop, "SELECT count(*) FROM item")])
    make_database(shop, "DELETE FROM item WHERE id = 1")
    outcomes = opened.grade([(task, "SELECT count(id) FROM item"), (task, "SELECT 4")])
    assert [outcome.correct for outcome in outcomes] == [True, False]


def test_an_edit_between_the_gold_and_its_answer_is_no_zero_and_is_not_cached(shop, tmp_path):
    database, grading, gold = locate(str(shop)), Grading(), "SELECT count(*) FROM item"
    original, digests = shop.read_bytes(), content_digests([database], None)
    with closing(Executor(grading, cache=tmp_path / "cache", jobs=1)) as executor:
        executor.run([Query(database, gold)], digests)
        make_database(shop, "DELETE FROM item WHERE id = 1")
        attempt = grader.Attempt(database, gold, "SELECT count(id) FROM item")
        assert grader.grade(executor, grading, [attempt], digests)[0].correct
        shop.write_bytes(original)
        restored = attempt._replace(database=locate(str(shop)))
        (outcome,) = grader.grade(executor, grading, [restored], content_digests([restored.database], None))
        assert outcome.correct and "\n4\n" in outcome.preview


def test_a_query_runs_once_however_many_tasks_and_chunks_ask(shop, environment):
    tasks = [sql_task(shop, f"SELECT {number}") for number in range(grader.CHUNK_ITEMS + 1)]
    outcomes = environment().grade([(task, "SELECT typeof(random()), random()") for task in tasks])
    assert len({outcome.feedback for outcome in outcomes}) == 1


def test_an_unstable_result_keeps_its_feedback_but_is_compared_afresh(grade, tmp_path):
    coins = [f"SELECT random() > 0 AS coin_{number}" for number in range(64)]
    first, second = (grade("SELECT 1", *coins, cache=tmp_path / "cache") for _ in range(2))
    assert [outcome.feedback for outcome in first] == [outcome.feedback for outcome in second]
    assert [outcome.correct for outcome in first] != [outcome.correct for outcome in second]


def test_results_too_large_to_keep_are_graded_alike(grade, tmp_path):
    gold = numbers(4000, "i, printf('%0100d', i)")
    answers = [gold + " ORDER BY i DESC", numbers(4000, "printf('%0100d', i), i"), numbers(4000, "i, i")]
    rewards = {
        rule: [outcome.reward for outcome in grade(gold, *answers, rule=rule, cache=tmp_path / "cache")]
        for rule in ("bird", "spider", "soft_f1")
    }
    assert rewards == {"bird": [1, 0, 0], "spider": [1, 1, 0], "soft_f1": [0, 1, 0.5]}


def test_a_large_database_is_digested_again_only_after_it_changes(shop, environment, tmp_path, monkeypatch):
    def digest():
        return environment(cache=tmp_path / "cache").audit([sql_task(shop, GOLD)])[0].content_digest

    make_database(shop, "CREATE TABLE padding AS SELECT zeroblob(33000000)")
    first = digest()
    with monkeypatch.context() as patched:
        patched.setattr(digests, "file_digest", lambda path: pytest.fail(f"{path} was read again"))
        assert digest() == first
    make_database(shop, "UPDATE item SET price = 3.5 WHERE id = 1")
    assert digest() != first
