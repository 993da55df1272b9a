import json

import pytest

from support.shop import ENDLESS, make_database, numbers, sql_task

FLAGS = {
    "SELECT name FROM item": [],
    "SELECT name FROM item WHERE id = 99": ["empty_gold"],
    "SELECT max(price), NULL FROM item WHERE id = 99": ["null_gold"],
    "SELECT note FROM item": [],
    "SELECT count(*) FROM item WHERE id = 99": ["zero_gold"],
    "SELECT count(*), total(price), max(id) FROM item WHERE id = 99": ["zero_gold"],
    "SELECT printf('%.2f%%', 0), '' FROM item": ["zero_gold"],
    "SELECT count(*), 'kit' FROM item WHERE id = 99": [],
    "SELECT id / 4 FROM item": [],
    numbers(200_000, "0"): ["zero_gold"],
    numbers(200_000, "i / 200000"): [],
    "SELECT name FROM item ORDER BY price DESC LIMIT 1": ["tie_at_limit"],
    "select * from item order by price desc -- dearest\nlimit 1, 1;": ["tie_at_limit"],
    "SELECT name FROM item ORDER BY price DESC LIMIT 2": [],
    "SELECT price FROM item ORDER BY price DESC LIMIT 1": [],
    "SELECT name FROM item LIMIT 2": ["tie_at_limit"],
    "SELECT name FROM (SELECT max(price, 0), name FROM item ORDER BY price DESC LIMIT 1)": ["tie_at_limit"],
    "SELECT 1, 'a' UNION SELECT 1, 'b' ORDER BY 1 LIMIT 1": ["tie_at_limit"],
    "SELECT 'no limit 1' FROM item WHERE EXISTS (SELECT id FROM item LIMIT 1)": [],
    "SELECT name FROM item ORDER BY RANDOM() LIMIT 1": ["unstable_gold"],
    "SELECT strftime('%Y', 'NOW') - 1990": ["unstable_gold"],
    "SELECT CURRENT_TIMESTAMP": ["unstable_gold"],
    "SELECT date()": ["unstable_gold"],
    "SELECT day FROM today": ["unstable_gold"],
    "SELECT 'now', 'random()'": [],
    "SELECT date('2020-01-01')": [],
}


def test_gold_is_flagged_for_what_it_returns(shop, environment):
    make_database(shop, "CREATE VIEW today AS SELECT date('now') AS day")
    audited = environment().audit([sql_task(shop, gold) for gold in FLAGS])
    assert {task.gold_sql: task.excluded or task.flags for task in audited} == FLAGS


def test_tasks_that_cannot_run_are_listed_with_the_reason(shop, environment, tmp_path):
    (tmp_path / "page.db").write_text("<html>Not found</html>" * 9)
    tasks = [
        sql_task(tmp_path / "gone.db", "SELECT 1"),
        sql_task(tmp_path / "page.db", "SELECT 1"),
        sql_task(shop, "SELECT * FROM absent"),
        sql_task(shop, "DELETE FROM item"),
        sql_task(shop, ENDLESS),
        sql_task(shop, "SELECT * FROM item"),
        sql_task(shop, None),
        sql_task(shop, "SELECT 1", excluded="earlier: reason"),
        sql_task(shop, "SELECT 1", flags=["repeated_question"]),
    ]
    *excluded, fine = environment(timeout_s=0.1, max_rows=3).audit(tasks)
    assert [task.excluded.partition(":")[0] for task in excluded] == [
        "missing_database",
        "unreadable_database",
        "gold_error",
        "gold_error",
        "gold_timeout",
        "gold_too_large",
        "no_gold",
        "earlier",
    ]
    assert excluded[2].excluded == "gold_error: no such table: absent"
    assert (fine.excluded, fine.flags, len(fine.content_digest)) == (None, ["repeated_question"], 32)
    assert not (tmp_path / "gone.db").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "questions", "databases"),
    [
        ("spider_dev", "spider/dev.json", "spider/database"),
        ("spider_train", "spider/train_spider.json", "spider/database"),
        ("bird_dev", "bird/dev.json", "bird/dev_databases"),
        ("bird_mini_dev", "bird/mini_dev_sqlite.json", "bird/dev_databases"),
    ],
)
def test_the_benchmarks_known_oddities_are_found(shared_data, environment, name, questions, databases):
    known = json.loads((shared_data / "verdicts/gold_oddities.json").read_text())[name]
    tasks = environment().audit(
        [
            sql_task(
                shared_data / databases / row["db_id"] / f"{row['db_id']}.sqlite",
                row.get("SQL") or row["query"],
            )
            for row in json.loads((shared_data / questions).read_text())
        ]
    )
    for oddity, flag in [
        ("empty", "empty_gold"),
        ("only_null", "null_gold"),
        ("tie_at_limit", "tie_at_limit"),
    ]:
        assert [position for position in known.get(oddity, []) if flag not in tasks[position].flags] == []
    failing = {position for oddity in known if oddity.startswith("error") for position in known[oddity]}
    assert {i for i, task in enumerate(tasks) if (task.excluded or "").startswith("gold_")} == failing
    assert sum(not task.excluded for task in tasks) == known["with_database"] - len(failing)
