"""What only a server brings: roles, sessions, restarts and passwords."""

import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollmill.core.config.data import DataSource
from rollmill.core.config.environments import SchemaText
from rollmill.core.errors import ConfigError, InfrastructureError, InputError
from rollmill.environments.reading import read_questions
from rollmill.environments.sql.dialects import POSTGRESQL
from rollmill.environments.sql.dialects.postgres import MOST_CONNECTIONS
from rollmill.environments.sql.schema.text import with_schema_text
from support.project import SHOP, Project, served
from support.scripted_server import ScriptedServer
from support.shop import sql_task
from support.waiting import wait_until

COUNT = "SELECT count(*) FROM item"
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"
SLOW = "SELECT count(*) / 2000000 FROM item, generate_series(1, 2000000)"


@pytest.fixture
def name(postgres):
    return postgres.create(SHOP)


def running(postgres, name, part):
    sessions = "SELECT query, pid FROM pg_stat_activity WHERE state = 'active' AND usename <> 'admin'"
    return [pid for sql, pid in postgres.execute(name, f"{sessions} AND datname = '{name}'") if part in sql]


def test_functions_and_views_reach_no_other_session(postgres, name, environment):
    postgres.execute(
        name,
        """
        CREATE EXTENSION dblink; CREATE EXTENSION tablefunc; CREATE EXTENSION citext;
        CREATE FOREIGN DATA WRAPPER nowhere; CREATE SERVER far FOREIGN DATA WRAPPER nowhere;
        CREATE SCHEMA remote; CREATE FOREIGN TABLE remote.item(id integer) SERVER far;
        CREATE VIEW sessions AS SELECT query FROM pg_stat_activity;
        CREATE VIEW "über sicht" AS SELECT * FROM sessions;
        CREATE FUNCTION as_admin() RETURNS text SECURITY DEFINER LANGUAGE sql AS 'SELECT current_user';
        CREATE FUNCTION run(q text) RETURNS int LANGUAGE plpgsql AS 'BEGIN EXECUTE q; RETURN 1; END';
        CREATE FUNCTION hold() RETURNS bool LANGUAGE sql AS 'SELECT pg_try_advisory_lock(1)';
        CREATE FUNCTION twice(x real) RETURNS real LANGUAGE sql AS 'SELECT x + x';
        CREATE FUNCTION items() RETURNS bigint LANGUAGE sql AS 'SELECT count(*) FROM item';
        GRANT SELECT ON sessions, "über sicht" TO PUBLIC;
        """,
    )
    with postgres.connect(name, "owner") as neighbour:
        pid = neighbour.info.backend_pid
        refused = [
            f"SELECT pg_terminate_backend({pid})",
            f"SELECT ({pid}).pg_terminate_backend",
            f'SELECT pg_catalog."pg_cancel_backend" /* a /* b */ */ ({pid})',
            f'SELECT U&"pg\\005fterminate_backend"({pid})',
            f"SELECT E'\\'', pg_terminate_backend({pid}) --'",
            f"SELECT $a$'$a$, pg_terminate_backend({pid}) --'",
            f"SELECT 1 --\r, pg_terminate_backend({pid})",
            f"SELECT query_to_xml('SELECT pg_terminate' || '_backend({pid})', true, true, '')",
            "SELECT set_config('statement_timeout', '0', false)",
            "SELECT pg_advisory_lock(1)",
            "SELECT pg_notify('a', 'b')",
            "NOTIFY a",
            "SELECT pg_logical_emit_message(false, 'a', 'b')",
            "SELECT txid_current()",
            "SELECT lo_create(0)",
            "SELECT * FROM pg_largeobject",
            "SELECT * FROM pg_authid",
            "SELECT query FROM pg_stat_activity",
            "SELECT pg_stat_get_backend_activity(1)",
            "SELECT * FROM information_schema.user_mapping_options",
            "SELECT table_to_xml('pg_stat' || '_activity', true, true, '')",
            "SELECT * FROM ts_stat('SELECT 1')",
            "SELECT * FROM crosstab('SELECT 1') AS t(a text)",
            "SELECT dblink_get_connections()",
            "SELECT * FROM remote.item",
            'TABLE "über sicht"',
            "SELECT as_admin()",
            "SELECT run('SELECT 1')",
            "SELECT hold()",
            "SELECT * FROM item FOR UPDATE",
            "DO 'BEGIN END'",
        ]
        allowed = [
            "SELECT twice(price), name::citext = 'BOLT', random(), pg_typeof(id) FROM item",
            "SELECT column_name FROM information_schema.columns WHERE table_name = 'item'",
            "SELECT tablename FROM pg_tables WHERE tablename <> 'pg_locks' -- or pg_sleep(1)",
            "SELECT count(*) FROM item TABLESAMPLE SYSTEM (50) WHERE name ~ '^\\w+$'",
            "SELECT items()",
        ]
        task = sql_task(postgres.url(name, "owner"), COUNT)
        outcomes = environment().grade([(task, sql) for sql in refused + allowed])
        statuses = dict(zip(refused + allowed, (each.status for each in outcomes), strict=True))
        assert statuses == dict.fromkeys(refused, "refused") | dict.fromkeys(allowed, "ok")
        assert (
            outcomes[-1].reward == 1
        )  # no copy can hide the table from it, so it is not taken for a constant
        assert neighbour.execute("SELECT pg_try_advisory_lock(1)").fetchall() == [(True,)]


def test_schemas_partitions_and_circular_keys(postgres, environment):
    script = """
    CREATE TABLE visit(year int, "Guest" text, token text, at timestamptz) PARTITION BY LIST (year);
    CREATE TABLE visit_new PARTITION OF visit FOR VALUES IN (2025);
    INSERT INTO visit SELECT 2025, 'guest ' || n, 'secret' || n, '2025-01-02 03:04Z'
        FROM generate_series(1, 7) n;
    CREATE SCHEMA "Old"; CREATE TABLE "Old".visit AS SELECT generate_series(1, 9) AS id;
    CREATE TABLE part(id int PRIMARY KEY, whole int REFERENCES part, tags text[], spec json);
    INSERT INTO part SELECT n, 1, '{a}', '{}' FROM generate_series(1, 8) n;
    """
    url, opened = postgres.url(postgres.create(script)), environment()
    (task,) = with_schema_text([sql_task(url, "SELECT 1")], SchemaText())
    assert re.findall("CREATE TABLE (.*) ", task.schema) == ["part", "visit", '"Old".visit']
    assert "whole integer REFERENCES part(id)" in task.schema and "tags text[], -- e.g. '{a}'" in task.schema
    pairs = {
        ("SELECT count(*) FROM visit WHERE year = 2025", "SELECT count(*) FROM visit_new"): (1, None),
        ('SELECT count(*) FROM "Old".visit', 'SELECT count(v.id) FROM "Old".visit v'): (1, False),
        ('SELECT count(*) FROM "Old".visit', "SELECT 9"): (0, True),
        ('SELECT count(*) FROM "Old".visit', "SELECT count(*) + 2 FROM visit"): (1, True),
        ("SELECT count(*) FROM part", "SELECT count(*) FROM part a JOIN part b ON a.whole = b.id"): (
            1,
            False,
        ),
        ("SELECT count(*) FROM part", "SELECT 8"): (0, True),
    }
    outcomes = opened.grade([(sql_task(url, gold), answer) for gold, answer in pairs])
    assert [(each.reward, each.fragile) for each in outcomes] == list(pairs.values())
    (shown,) = opened.grade([(task, "SELECT * FROM visit_new")])
    assert "2025 | guest 1 | <hidden> | 2025-01-02 03:04:00" in shown.preview


def test_verdicts_hold_while_the_data_are_being_written(postgres, name, environment):
    task, done = sql_task(postgres.url(name), "SELECT sum(price) FROM item"), threading.Event()

    def write():
        with postgres.connect(name) as writer:
            while not done.wait(0.005):
                writer.execute("UPDATE item SET price = price + 1")

    opened = environment(jobs=2)
    with ThreadPoolExecutor() as threads:
        writing = threads.submit(write)
        try:
            answers = [
                f"SELECT sum(price) + {number % 2} AS total_{number} FROM item" for number in range(20)
            ]
            rounds = [opened.grade([(task, each) for each in answers[at::2]]) for at in (0, 1, 0)]
        finally:
            done.set()
        writing.result()
    assert [{each.reward for each in outcomes} for outcomes in rounds] == [{1}, {0}, {1}]


@pytest.mark.parametrize("power", ["SUPERUSER", "IN ROLE admin", "NOINHERIT IN ROLE pg_read_server_files"])
def test_an_unsafe_role_is_refused_with_two_lines_that_work(postgres, name, environment, power):
    postgres.role(f"mighty_{name}", power)
    with pytest.raises(ConfigError, match="two lines") as refusal:
        environment().audit([sql_task(postgres.url(name, f"mighty_{name}"), COUNT)])
    _, *lines = str(refusal.value).replace("choose one", postgres.password).splitlines()
    for line in lines:
        postgres.execute(name, line.replace("rollmill_reader", f"safe_{name}"))
    task = sql_task(postgres.url(name, f"safe_{name}"), COUNT)
    assert len(lines) == 2 and environment().grade([(task, "SELECT count(id) FROM item")])[0].reward == 1


def test_a_query_that_is_given_up_ends_on_the_server(postgres, name, environment):
    task, opened = sql_task(postgres.url(name), COUNT), environment(max_rows=10, timeout_s=600)
    assert opened.grade([(task, ENDLESS.replace("count(*)", "i"))])[0].status == "too_large"
    wait_until(lambda: not running(postgres, name, "RECURSIVE"))
    with ThreadPoolExecutor() as threads:
        graded = threads.submit(opened.grade, [(task, ENDLESS)])
        wait_until(lambda: running(postgres, name, "RECURSIVE"))
        opened.close()
        assert isinstance(graded.exception(), InfrastructureError)
    wait_until(lambda: not running(postgres, name, "RECURSIVE"))


@pytest.mark.parametrize("fault", ["pg_terminate_backend", "pg_cancel_backend", "restart"])
def test_a_lost_connection_is_no_zero(postgres, name, environment, fault):
    with ThreadPoolExecutor() as threads:
        graded = threads.submit(environment(probes=0).grade, [(sql_task(postgres.url(name), COUNT), SLOW)])
        wait_until(lambda: running(postgres, name, SLOW))
        if fault == "restart":
            postgres.control("restart")
        else:
            ended = f"SELECT {fault}(pid) FROM pg_stat_activity WHERE query = '{SLOW}'"
            assert postgres.execute(name, ended) == [(True,)]
        assert graded.result()[0].reward == 1


def test_a_wait_for_a_lock_is_no_timeout(postgres, name, environment):
    opened, task = environment(timeout_s=0.3, probes=0), sql_task(postgres.url(name), "SELECT 5")
    opened.grade([(task, "SELECT 5")])
    with ThreadPoolExecutor() as threads, postgres.connect(name) as admin:
        with admin.transaction():
            admin.execute("LOCK item")
            graded = threads.submit(opened.grade, [(task, COUNT)])
            time.sleep(1)
        assert graded.result()[0].reward == 1


@pytest.mark.parametrize("limit", [-1, 2])
def test_a_role_holds_few_connections_and_the_rest_wait(postgres, name, environment, limit):
    postgres.role(role := f"shared_{name}", f"CONNECTION LIMIT {limit} IN ROLE pg_read_all_data")
    url = postgres.url(name, role)
    others = [POSTGRESQL.connect(url, None) for _ in range(MOST_CONNECTIONS if limit < 0 else limit)]
    with ThreadPoolExecutor() as threads:
        graded = threads.submit(
            environment(jobs=2).grade, [(sql_task(url, COUNT), "SELECT count(id) FROM item")]
        )
        time.sleep(1)
        was_waiting = not graded.done()
        others.pop().close()
        assert graded.result()[0].reward == 1 and was_waiting
    for each in others:
        each.close()
    wait_until(lambda: not postgres.execute(name, f"SELECT 1 FROM pg_stat_activity WHERE usename = '{role}'"))


def test_a_missing_database_excludes_its_task_and_a_wrong_password_stops(postgres, environment, monkeypatch):
    assert environment().audit([sql_task(postgres.url("none"), COUNT)])[0].excluded.startswith("missing_data")
    monkeypatch.setenv("PGPASSWORD", "not-the-one")
    with pytest.raises(InfrastructureError, match="pgpass") as failure:
        environment().audit([sql_task(postgres.url("postgres"), COUNT)])
    assert "not-the-one" not in str(failure.value)


def test_without_the_driver_the_extra_is_named(postgres, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, "rollmill.environments.sql.dialects.postgres")
    with pytest.raises(InputError, match=re.escape("rollmill[postgres]")):
        POSTGRESQL.connect(postgres.url("postgres"), None)


@pytest.mark.parametrize(
    ("given", "db_id", "found"),
    [
        ("postgresql://me@db:5", "a b?host=x", "postgresql://me@db:5/a%20b%3Fhost%3Dx"),
        ("postgres://me@db/shop?sslmode=require", "other", "postgresql://me@db/shop?sslmode=require"),
        ("postgresql+psycopg://db/", "shop", "postgresql://db/shop"),
        ("postgresql://?host=/run&dbname=shop", "", "postgresql:///shop?host=%2Frun"),
    ],
)
def test_a_tasks_url(tmp_path, given, db_id, found):
    (file := tmp_path / "tasks.csv").write_text(f"question,sql,db_id\nWhy?,SELECT 1,{db_id}\n")
    (task,) = read_questions([DataSource(split="train", path=file, databases=given)])
    assert (task.db_path, task.inputs["dialect"]) == (found, "PostgreSQL")


@pytest.mark.parametrize("url", ["me:s3cret@{}/shop", "me:s3/c?ret@{}", "me@{}/shop?password=s3cret"])
def test_a_password_in_the_url_is_refused_and_not_repeated(postgres, tmp_path, server, url):
    project = Project(
        tmp_path, models={"m": served(server)}, stages=[{"name": "a", "model": "m", "prompt": "planner"}]
    )
    project.settings["data"][0]["databases"] = "postgresql://" + url.format(f"127.0.0.1:{postgres.port}")
    done = project.run(check=False)
    assert done.returncode and "PGPASSWORD" in done.stdout and "s3" not in done.stdout
    holders = [path.name for path in tmp_path.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]
    assert set(holders) <= {"experiment.yaml"}


def test_a_rerun_regrades_after_a_change_and_only_then(postgres, name, tmp_path):
    prompts = []

    def reply(model, prompt, seed):
        prompts.append(prompt)
        return "SELECT min(price) FROM item WHERE price > 2"

    with ScriptedServer(reply) as server:
        stage = {"name": "planner", "model": "m", "prompt": "planner", "k": 1}
        project = Project(tmp_path, train=1, models={"m": served(server)}, stages=[stage])
        project.settings["schema_text"] = {"values": 0}
        project.settings["data"][0]["databases"] = postgres.url(name)

        def verdicts():
            said = project.run("rollouts").stdout
            return project.table("round0/train/stages/planner/grades/*")["correct"].to_list(), said

        assert verdicts()[0] == [True]
        postgres.create(SHOP)
        assert "Nothing to be done" in verdicts()[1]
        postgres.execute(name, "UPDATE item SET price = 2.1 WHERE id = 2")
        assert verdicts()[0] == [False]
    assert ["Write one PostgreSQL query" in each for each in prompts if "item 1" in each] == [True]


def test_every_defog_gold_and_alternative_scores_one(postgres, shared_data, environment):
    for dump in (shared_data / "defog/databases").glob("*.sql"):
        postgres.create(dump.read_text(), dump.stem)
    source = DataSource(split="train", path=shared_data / "defog/questions.csv", databases=postgres.url())
    opened = environment()
    tasks = opened.audit(read_questions([source]))
    assert len(tasks) == 190 and [task.excluded for task in tasks if task.excluded] == []
    assert any(task.evidence for task in tasks)
    # In brackets it is another text, which must be run, compared and probed.
    attempts = [(task, f"({gold.rstrip('; ')}\n)") for task in tasks for gold in task.golds]
    outcomes = opened.grade(attempts)
    assert [sql for (_, sql), each in zip(attempts, outcomes, strict=True) if each.reward != 1] == []
