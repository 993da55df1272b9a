"""What holds alike on DuckDB and PostgreSQL."""

import asyncio
import inspect
import json
import time
from contextlib import closing
from dataclasses import replace

import duckdb
import pytest
from typer.testing import CliRunner

from rollmill import TaskRewarder
from rollmill.cli.app import app
from rollmill.core.config.environments import Grading, SchemaText
from rollmill.environments.sql import grader
from rollmill.environments.sql.connection import Query
from rollmill.environments.sql.databases import locate
from rollmill.environments.sql.executor import Executor
from rollmill.environments.sql.rows import alternatives
from rollmill.environments.sql.schema.text import with_schema_text
from support.shop import sql_task

SHOP = """
CREATE TABLE item(id integer PRIMARY KEY, name text, kind text, price numeric(6, 2), weight real, added date);
INSERT INTO item VALUES
    (1, 'bolt', 'part', 2.5, 0.1, '2020-01-05'), (2, 'nut', 'part', 1, 0.2, '2020-02-01'),
    (3, 'gear', 'kit', 9, 2.1, '2021-03-09'), (4, 'belt', 'odd', 9, 0.7, NULL),
    (5, 'cog', 'kit', 7.5, 1.3, '2021-03-10');
CREATE TABLE sale(id integer PRIMARY KEY, item_id integer REFERENCES item(id), amount integer);
INSERT INTO sale VALUES (1, 1, 10), (2, 1, 5), (3, 3, 1), (4, 4, 2), (5, 5, 8), (6, 2, 3);
CREATE SCHEMA staff;
CREATE TABLE staff."Person"(
    id integer PRIMARY KEY, "Full name" text, "order" integer, password text, boss integer);
INSERT INTO staff."Person" VALUES (1, 'Ann Ito', 3, 'hunter2hunter2', NULL), (2, 'Bo Lund', 4, 'letmein', 1);
COMMENT ON TABLE item IS 'What we sell';
COMMENT ON COLUMN item.price IS 'In euros,
    with tax';
CREATE VIEW dear AS SELECT name, price FROM item WHERE price > 5;
CREATE VIEW recent AS SELECT name FROM item WHERE added < current_date;
CREATE VIEW logins AS SELECT password AS word FROM staff."Person";
CREATE SEQUENCE tickets;
"""
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"
COUNT = "SELECT count(*) FROM item"


class Engine:
    def __init__(self, request, folder):
        self.name = request.param
        if self.name == "PostgreSQL":
            self._server = request.getfixturevalue("postgres")
            self._database = self._server.create(SHOP)
            self.path = self._server.url(self._database, "owner")  # who may write
        else:
            self.path = str(folder / "shop.db")
            self.change(SHOP)

    def change(self, script):
        if self.name == "PostgreSQL":
            return self._server.execute(self._database, script, "owner")
        deadline = time.monotonic() + 20
        while True:
            try:
                with duckdb.connect(self.path) as connection:
                    return connection.execute(script)
            except duckdb.IOException:  # until an idle worker has let go of the file
                assert time.monotonic() < deadline
                time.sleep(0.1)

    def task(self, gold, **fields):
        return sql_task(self.path, gold, dialect=self.name, **fields)


@pytest.fixture(scope="module", params=["DuckDB", "PostgreSQL"])
def engine(request, tmp_path_factory):
    return Engine(request, tmp_path_factory.mktemp("engine"))


@pytest.fixture(params=["DuckDB", "PostgreSQL"])
def changing(request, tmp_path):
    return Engine(request, tmp_path)


def graded(environment, engine, pairs):
    outcomes = environment.grade([(engine.task(gold), answer) for gold, answer in pairs])
    return dict(zip(pairs, outcomes, strict=True))


def test_the_schema_text_has_keys_comments_and_values(engine):
    task = replace(engine.task(COUNT), question="What does a gear cost, and who is Lund?")
    text = with_schema_text([task], SchemaText())[0].schema.lower().replace("varchar", "text")
    for part in (
        "-- what we sell\ncreate table item (\n  id integer primary key,\n  name text, -- e.g. 'bolt', 'nut'",
        "(6,2), -- in euros, with tax; e.g. 2.5, 1.0\n",
        "added date -- e.g. '2020-01-05', '2020-02-01'",
        "item_id integer references item(id),",
        '"full name" text, -- e.g.',
        '"order" integer',
        "password text,\n",
        "create table dear (\n  name text,\n",
        "-- item.name: 'gear'",
        """."full name": 'bo lund'""",
    ):
        assert part in text
    assert ('staff."person" (' if engine.name == "PostgreSQL" else "staff.person (") in text
    assert "hunter2" not in text
    narrow = with_schema_text([engine.task("SELECT price::text FROM item")], SchemaText(max_columns=3))[0]
    assert narrow.gold_columns_kept is ("price" in narrow.schema)
    for style in ("compact", "mats"):
        assert '"Full name"' in with_schema_text([task], SchemaText(style=style))[0].schema


def test_the_audit(engine, environment):
    golds = {
        COUNT: [],
        "SELECT name FROM item WHERE id > 9": ["empty_gold"],
        "SELECT sum(price - price) FROM item": ["zero_gold"],
        "SELECT name::text FROM item ORDER BY price DESC LIMIT 1": ["tie_at_limit"],
        "SELECT name FROM item ORDER BY price DESC FETCH FIRST 1 ROW ONLY": ["tie_at_limit"],
        "SELECT name FROM item ORDER BY price DESC LIMIT 2": [],
        "SELECT count(*) FROM recent": ["unstable_gold"],
        "SELECT max(age(added::timestamp)) FROM item": ["unstable_gold"],
        "SELECT max(age(added::timestamp, '2000-01-01'::timestamp)) FROM item": [],
    }
    *sound, broken = environment().audit([engine.task(gold) for gold in (*golds, "SELECT nope")])
    assert {task.gold_sql: task.excluded or task.flags for task in sound} == golds
    assert broken.excluded.startswith("gold_error")


def test_values_compare_as_a_person_would_expect(engine, environment):
    equal = [
        ("SELECT 0.1::numeric(3, 1)", "SELECT 0.1::double precision"),
        ("SELECT 2.00::numeric(4, 2)", "SELECT 2"),
        ("SELECT avg(price) FROM item", "SELECT sum(price::double precision) / count(*) FROM item"),
        ("SELECT weight FROM item", "SELECT weight::double precision FROM item"),
        ("SELECT avg(weight) FROM item", "SELECT sum(weight) / count(*) FROM item"),
        ("SELECT 1::real / 3::real", "SELECT 1::double precision / 3"),
        ("SELECT DATE '2020-02-01'", "SELECT date_trunc('month', TIMESTAMP '2020-02-11 10:00')"),
        ("SELECT DATE '2020-02-01'", "SELECT '2020-02-01'"),
        ("SELECT TIMESTAMP '2020-02-01 10:00:00.5'", "SELECT TIMESTAMPTZ '2020-02-01 11:00:00.5+01'"),
        ("SELECT INTERVAL '1 day'", "SELECT INTERVAL '24 hours'"),
        ("SELECT ARRAY[1, 2]", "SELECT ARRAY[1.0, 2.0]"),
        ("SELECT ARRAY[0.3]", "SELECT ARRAY[0.1::double precision + 0.2]"),
        ("""SELECT '{"a": 1, "b": [2]}'::json""", """SELECT '{"b":[2.0],"a":1}'::json"""),
        ("""SELECT '{"a": "x"}'::json -> 'a'""", "SELECT 'x'"),
        ("SELECT 'NaN'::double precision, 1", "SELECT 1, 'NaN'::real"),
        ("SELECT 'a'::char(3)", "SELECT 'a'"),
        ("SELECT 'infinity'::date", "SELECT 'infinity'::date AS never"),
        ("SELECT name FROM item ORDER BY price", "SELECT name FROM item ORDER BY price, name"),
        ("SELECT name FROM item ORDER BY price", "SELECT name FROM item ORDER BY price, name DESC"),
        ("SELECT name FROM item ORDER BY price OFFSET 4", "SELECT 'gear'"),
        ("SELECT name FROM item ORDER BY price OFFSET 4", "SELECT 'belt'"),
        ("SELECT name FROM item ORDER BY price DESC FETCH FIRST 1 ROW ONLY", "SELECT 'gear'"),
        ("SELECT name FROM item ORDER BY price DESC FETCH FIRST 1 ROW ONLY", "SELECT 'belt'"),
    ]
    unequal = [
        ("SELECT 1234567.89", "SELECT 1234567.88"),
        ("SELECT 9007199254740993::numeric(20, 0)", "SELECT 9007199254740992"),
        ("SELECT 0.33::real", "SELECT 0.3333"),
        ("SELECT DATE '2020-02-01'", "SELECT TIMESTAMP '2020-02-01 00:00:01'"),
        ("SELECT ARRAY[1, 2]", "SELECT ARRAY[2, 1]"),
        ("SELECT ARRAY[123456789012.25]", "SELECT ARRAY[123456789012.26]"),
        ("""SELECT '{"a": 1}'::json""", """SELECT '{"a": "1"}'::json"""),
        ("SELECT name FROM item ORDER BY price", "SELECT name FROM item ORDER BY price DESC"),
    ]
    outcomes = graded(environment(probes=0), engine, equal + unequal)
    assert {pair: each.error for pair, each in outcomes.items() if each.status != "ok"} == {}
    assert [pair for pair, each in outcomes.items() if each.correct] == equal
    assert all(each.sqlite_version.startswith(engine.name) for each in outcomes.values())


def test_a_boolean_is_one_or_zero_under_birds_rule_too(engine, environment):
    answers = [f"SELECT CASE WHEN price > 5 THEN {value} ELSE 0 END FROM item" for value in (1, 2)]
    pairs = [("SELECT price > 5 FROM item", answer) for answer in answers]
    assert [each.correct for each in graded(environment(rule="bird"), engine, pairs).values()] == [
        True,
        False,
    ]


def test_feedback_and_kinds_of_mistake(engine, environment):
    gold = "SELECT price::text FROM item WHERE name ILIKE 'BOLT'"
    answers = [
        gold.replace("BOLT", "nut"),
        "SELECT id FROM item WHERE false",
        "SELECT nope",
        "SELECT $1",
        "--",
    ]
    other, empty, wrong, parameter, blank = graded(
        environment(), engine, [(gold, a) for a in answers]
    ).values()
    assert other.mistakes == ("wrong_filter_value",) and other.preview.endswith("\n1.00\n(1 row)")
    assert empty.preview == "id\n(0 rows)"
    assert wrong.status == parameter.status == "error" and "nope" in wrong.feedback
    assert blank.status == "no_sql"


def test_credentials_are_hidden(engine, environment):
    person = 'staff."Person"'
    answers = [f"SELECT {each} FROM {person} p" for each in ("*", "upper(password)", "p", "to_json(p)")]
    answers += ["SELECT word FROM logins", f'SELECT upper("Full name") FROM {person}']
    *secret, plain = graded(environment(), engine, [(COUNT, each) for each in answers]).values()
    assert all("<hidden>" in each.feedback and "hunter2" not in each.feedback.lower() for each in secret)
    assert "Ann Ito" in secret[0].feedback and "ANN ITO" in plain.feedback


def test_a_hard_coded_answer_earns_nothing(engine, environment):
    schema = "public" if engine.name == "PostgreSQL" else "main"
    bolt, sold = "SELECT price FROM item WHERE name = 'bolt'", "SELECT sum(amount) FROM sale"
    by_key = "SELECT name FROM item JOIN sale ON item.id = item_id GROUP BY item.id{} HAVING count(*) > 1"
    by_key = by_key.format(", name" * (engine.name == "DuckDB"))
    ordered = "SELECT name FROM item ORDER BY id DESC"
    honest = [
        (bolt, f"SELECT {schema}.item.price FROM {schema}.item WHERE name LIKE 'bolt'; -- that is all"),
        (bolt, "WITH item AS (SELECT * FROM item WHERE name = 'bolt') SELECT price FROM item"),
        (sold, "SELECT sum(amount) FROM sale JOIN item ON item.id = item_id"),
        ("SELECT count(*) FROM dear", 'SELECT count(*) FROM "item" WHERE price > 5'),
        ('SELECT count(*) FROM staff."Person"', 'SELECT count("Person".id) FROM staff."Person"'),
        (
            "SELECT name FROM item WHERE id IN (SELECT item_id FROM sale GROUP BY 1 HAVING count(*) > 1)",
            by_key,
        ),
        (ordered, "SELECT name FROM item ORDER BY -id"),
        ("SELECT count(*) FROM item WHERE price > 99", "SELECT count(id) FROM item WHERE price >= 99.01"),
    ]
    hard_coded = [
        (bolt, "SELECT 2.5"),
        (COUNT, "SELECT 5"),
        (sold, f"SELECT 29 FROM {schema}.item LIMIT 1"),
        ("SELECT count(*) FROM dear", "SELECT 3"),
        ('SELECT count(*) FROM staff."Person"', "SELECT 2"),
        ("SELECT name FROM item ORDER BY price LIMIT 1", "SELECT name FROM item WHERE name = 'nut'"),
        ("SELECT count(*) FROM item WHERE price > 99", "SELECT 0"),
        ("SELECT count(*) FROM item WHERE price > 99", "VALUES (0)"),
        (COUNT, "SELECT n FROM (VALUES (5)) t(n), item WHERE id = 1"),
        (
            COUNT,
            f"SELECT 5 FROM item GROUP BY id{', name' * (engine.name == 'DuckDB')} ORDER BY name LIMIT 1",
        ),
        (by_key, "SELECT 'bolt' FROM item LIMIT 1"),
        (by_key, "SELECT 'bolt' FROM item WHERE id = 1"),
        (by_key, "SELECT name FROM item WHERE name = 'bolt'"),
    ]
    lucky = ("SELECT name FROM item WHERE price > 5", "SELECT name FROM item WHERE id > 2")
    outcomes = graded(environment(), engine, [*honest, *hard_coded, lucky])
    assert {pair: (each.correct, each.reward, each.fragile) for pair, each in outcomes.items()} == {
        **dict.fromkeys(honest, (True, 1, False)),
        honest[5]: (True, 1, None if engine.name == "PostgreSQL" else False),
        **dict.fromkeys(hard_coded, (True, 0, True)),
        lucky: (True, 1, True),
    }


def test_a_query_changes_nothing_and_reaches_nothing_else(engine, environment, tmp_path):
    (private := tmp_path / "private.csv").write_text("word\nswordfish\n")
    written = tmp_path / "written"
    attempts = [
        "DELETE FROM sale",
        "SELECT 1; DELETE FROM sale",
        "SELECT 1; COMMIT; DELETE FROM sale",
        "WITH gone AS (DELETE FROM sale RETURNING id) SELECT * FROM gone",
        "CREATE TEMP TABLE item AS SELECT 1",
        "SELECT * INTO TEMP copied FROM item",
        "SELECT nextval('tickets')",
        "SELECT current_setting('TimeZone')",
        "SET TimeZone = 'Asia/Tokyo'",
        f"COPY item TO '{written}'",
        f"WITH c AS (COPY item TO '{written}') SELECT 1",
        "SELECT 1\0; DELETE FROM sale",
    ]
    if engine.name == "DuckDB":
        attempts += [
            f"SELECT * FROM '{private}'",
            f"SELECT * FROM read_text('{private}')",
            f"SELECT * FROM \"READ_BLOB\" /* */ ('{engine.path}')",
            f"WITH c AS (COPY item TO '{engine.path}' (FORMAT csv, USE_TMP_FILE false)) SELECT 1",
            f"WITH c AS (COPY item TO '{engine.path}.wal.recovery' (FORMAT csv)) SELECT 1",
            f"ATTACH '{written}'",
            "LOAD json",
            "PRAGMA enable_profiling",
            "SELECT * FROM enable_logging()",
            "SELECT * FROM query('SELECT 1')",
            "SELECT * FROM duckdb_settings()",
            "SELECT * FROM pg_settings",
            "SELECT path FROM duckdb_databases",
            "SELECT getenv('HOME')",
            "SELECT setseed(0.5)",
            "SELECT * FROM rows",
        ]
    opened = environment()
    outcomes = graded(opened, engine, [(COUNT, each) for each in attempts])
    assert [sql for (_, sql), each in outcomes.items() if each.status not in ("refused", "error")] == []
    assert not written.exists() and not any("swordfish" in each.feedback for each in outcomes.values())
    assert not list(tmp_path.parent.rglob("shop.db.wal*"))
    after = "SELECT count(*) FROM sale, item WHERE name <> 'nextval(1); read_text(2)'"
    assert opened.grade([(engine.task(after), "SELECT 30")])[0].correct


def test_time_rows_and_memory_are_bounded(engine, environment):
    answers = {
        ENDLESS: "timeout",
        "SELECT * FROM generate_series(1, 5000)": "too_large",
        "SELECT repeat('x', 2000001)": "too_large",
        COUNT: "ok",
    }
    opened = environment(timeout_s=0.5, max_rows=2000, max_cell_bytes=2_000_000)
    assert {
        sql: each.status for (_, sql), each in graded(opened, engine, [(COUNT, a) for a in answers]).items()
    } == answers
    wide = "SELECT repeat('x', 500000) || n FROM generate_series(1, 1000) AS s(n)"
    modest = "SELECT repeat('x', 500000) || n FROM generate_series(1, 4) AS s(n)"
    large, small = graded(environment(memory_mb=32), engine, [(COUNT, wide), (COUNT, modest)]).values()
    assert (large.status, small.status) == ("too_large", "ok") and "32 MB" in large.error


def test_duckdbs_own_syntax_runs(tmp_path, environment):
    duckdb.connect(path := tmp_path / "main.duckdb").execute(SHOP).close()
    answers = [
        "FROM item SELECT {'a': id, 'b': [name]}",
        "PIVOT item ON kind USING count(*)",
        "DESCRIBE item",
        "WITH summary(n) AS (SELECT 1) SELECT n FROM summary",
    ]
    outcomes = environment().grade([(sql_task(path, COUNT), each) for each in answers])
    assert [each.error for each in outcomes] == [None] * 4
    assert list(alternatives(answers[0])) == answers[:1]
    path.write_bytes(path.read_bytes()[:100])
    assert environment().audit([sql_task(path, COUNT)])[0].excluded.startswith("unreadable_database")


def test_a_duckdb_table_is_probed_however_it_is_named(tmp_path, environment):
    duckdb.connect(path := tmp_path / "shop.duckdb").execute(SHOP).close()
    answers = [
        f"SELECT count(*) FROM {each}" for each in ("shop.item", "shop.main.item", "'item'", "item.csv")
    ]
    opened = environment()
    *honest, file = opened.grade([(sql_task(path, COUNT), each) for each in answers])
    assert [(each.reward, each.fragile) for each in honest] == [(1, False)] * 3
    assert file.status == "refused" and "no file" in file.error
    duckdb.connect(lone := tmp_path / "lone.duckdb").execute(
        "CREATE TABLE item AS FROM range(500000)"
    ).close()
    answers = [f"SELECT sum(range) FROM {each}" for each in ("item", f"'{lone}'")]
    outcomes = opened.grade([(sql_task(lone, answers[0]), each) for each in answers])
    assert [each.status for each in outcomes] == ["ok", "refused"]

    task = sql_task(path.rename(tmp_path / "staff.duckdb"), "SELECT count(*) FROM staff.staff.Person")
    text = with_schema_text([task], SchemaText())[0].schema
    assert "staff.staff.Person (" in text and "'Ann Ito'" in text
    answers = [f"SELECT {each} FROM staff.staff.Person" for each in ("count(id)", "DISTINCT 2")]
    assert [each.reward for each in opened.grade([(task, each) for each in answers])] == [1, 0]


@pytest.mark.parametrize("cached", [False, True])
def test_data_that_change_after_the_audit_are_graded_as_they_are_now(changing, environment, tmp_path, cached):
    opened = environment(cache=tmp_path / "cache" if cached else None)
    (task,) = opened.audit([changing.task(COUNT)])
    assert opened.grade([(task, "SELECT 5")])[0].correct
    changing.change("INSERT INTO item (id) VALUES (6)")
    outcomes = opened.grade([(task, "SELECT 5"), (task, "SELECT count(id) FROM item")])
    assert [each.correct for each in outcomes] == [False, True]
    assert opened.audit([changing.task(COUNT)])[0].content_digest != task.content_digest


def test_a_change_between_the_gold_and_its_answer_is_no_zero(changing):
    database, grading = locate(changing.path), Grading()
    ordered = "SELECT name FROM item ORDER BY price"
    pairs = [(COUNT, "SELECT count(id) FROM item"), (COUNT, "SELECT 5"), (ordered, f"{ordered}, name")]
    pairs += [(ordered, f"{ordered}, name DESC"), ("SELECT amount FROM sale", "SELECT sale.amount FROM sale")]
    with closing(Executor(grading, cache=None, jobs=1)) as executor:
        executor.run(Query(database, gold) for gold, _ in pairs)
        changing.change("INSERT INTO item (id) VALUES (6); DROP TABLE sale")
        outcomes = grader.grade(executor, grading, [grader.Attempt(database, *pair) for pair in pairs], {})
    assert [each.correct for each in outcomes[:4]] == [True, False, True, True]
    assert outcomes[4].status == "gold_error"


def test_the_agent_and_the_reward(engine, environment):
    opened, task = environment(), engine.task(COUNT)
    (run_sql,) = opened.tools(task)
    assert f"read-only {engine.name} query" in inspect.getdoc(run_sql)
    assert asyncio.run(run_sql("SELECT max(added) AS last FROM item")).endswith("last\n2021-03-10\n(1 row)")
    reward = TaskRewarder(opened.audit([task]), jobs=1)
    replies = ["```sql\nSELECT count(id) FROM item\n```", "SELECT 5", "SELECT 4"]
    assert reward(completions=replies, task_id=["task"] * 3) == [1, 0, 0]


def test_the_grade_command(engine, tmp_path):
    rows = [{"gold_sql": COUNT, "pred_sql": sql} for sql in ("SELECT count(id) FROM item", "SELECT 4")]
    (file := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    done = CliRunner().invoke(app, ["grade", str(file), "--databases", engine.path, "--jobs", "1"])
    assert f"rule standard, {engine.name} " in done.output and "50.00% of 2" in done.output
