import asyncio

import pytest

from rollmill import read_tasks
from rollmill.environments.sql.schema.credentials import credential_columns
from rollmill.environments.sql.schema.structure import read_tables, reading
from support.shop import make_database, sql_task
from support.task_files import write_jsonl

SECRETS = ("hunter2", "q7wz81kd", "424242")
USERS = """
CREATE TABLE users(id INTEGER PRIMARY KEY, name TEXT, passwordHash TEXT, api_token TEXT UNIQUE, pin INT);
CREATE TABLE calls(caller TEXT REFERENCES users(api_token), path TEXT);
CREATE VIEW logins AS SELECT name, 'is ' || passwordHash AS word FROM users;
INSERT INTO users VALUES (1, 'Ann', 'hunter2', 'q7wz81kd-a', 424242), (2, 'Bo', NULL, 'q7wz81kd-b', 424242);
INSERT INTO calls VALUES ('q7wz81kd-a', '/home');
"""


@pytest.fixture
def users(tmp_path):
    return make_database(tmp_path / "users.sqlite", USERS)


def leaked(text):
    return [secret for secret in SECRETS if secret in text.lower()]


def credentials(path):
    with reading(str(path)) as connection:
        return credential_columns(connection, read_tables(connection))


@pytest.mark.parametrize(
    ("name", "value", "hidden"),
    [
        *(
            (name, "x", True)
            for name in ("password", "PASSWD", "user_pwd", "APIKey", "apikey", "Client Secret")
        ),
        *((name, "x", True) for name in ("refreshToken", "secret_key", "aws_access_key_id", "password2")),
        *((name, "a81f0c2e9b", True) for name in ("key", "stripe_key", "user_pass", "salt", "session_id")),
        *((name, "a81f0c2e9b", True) for name in ("dbpass", "SMTPPASS", "adminpwd", "rootpw")),
        ("compass", "northwest", False),
        ("note", "postgresql://ann:pw@host/db", True),
        ("config", '{"api_key": "abc"}', True),
        *(
            (name, "a81f0c2e9b", False)
            for name in ("keyword", "Secretary_Vote", "author", "passenger", "monkey")
        ),
        *(
            (name, "2020-01-01", False)
            for name in ("password_changed_at", "token_type", "shipping", "api_id")
        ),
        ("key", "C major", False),
        ("ProductKey", 123456789, False),
        ("prompt_tokens", 120, False),
    ],
)
def test_which_columns_look_like_credentials(tmp_path, name, value, hidden):
    script = f'CREATE TABLE t("{name}"); INSERT INTO t VALUES ({value!r});'
    assert bool(credentials(make_database(tmp_path / "t.db", script))) is hidden


@pytest.mark.parametrize(("setting", "hidden"), [("smtp_password", True), ("theme", False)])
def test_a_table_of_settings_is_judged_by_its_rows(tmp_path, setting, hidden):
    script = f"CREATE TABLE settings(name, value); INSERT INTO settings VALUES ('{setting}', 'x');"
    assert credentials(make_database(tmp_path / "t.db", script)) == (
        {("settings", "value")} if hidden else set()
    )


@pytest.mark.parametrize("style", ["create_table", "compact", "mats"])
def test_a_task_shows_no_credential_even_if_its_question_matches_one(users, tmp_path, style):
    row = {"question": "Is hunter2 or q7wz81kd Ann's?", "sql": "SELECT * FROM users"}
    path = write_jsonl(tmp_path / "tasks.jsonl", [row])
    (task,) = read_tasks(path, databases=users, schema_text={"style": style})
    assert leaked(task.schema + task.shown.gold_result) == []
    assert all("Ann" in text and "api_token" in text for text in (task.schema, task.shown.gold_result))


@pytest.mark.parametrize("preview", ["table", "pandas"])
@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM users",
        "; SELECT name, upper(substr(api_token, 1, 8)) AS name, pin AS n FROM users",
        "SELECT name, group_concat(passwordHash) FROM users WHERE passwordHash NOTNULL",
        "SELECT * FROM logins",
        "SELECT name, caller FROM users, calls",
        "SELECT name, name FROM users UNION ALL SELECT name, api_token FROM users",
    ],
)
def test_no_preview_shows_a_credential_or_hides_its_neighbours(users, environment, sql, preview):
    opened, task = environment(preview=preview), sql_task(users, sql)
    (outcome,), (run_sql,) = opened.grade([(task, sql)]), opened.tools(task)
    assert outcome.correct
    for shown in (outcome.feedback, outcome.preview, asyncio.run(run_sql(sql))):
        assert leaked(shown) == [] and "Ann" in shown and "<hidden>" in shown


def test_credentials_are_graded_and_counted_as_they_are(users, environment, tmp_path):
    gold = "SELECT api_token FROM users WHERE passwordHash = 'hunter2'"
    answers = [
        f"{gold} LIMIT 5",
        gold.replace("= 'hunter2'", "ISNULL"),
        "SELECT count(api_token) n FROM users",
    ]
    outcomes = environment(tmp_path / "cache").grade([(sql_task(users, gold), sql) for sql in answers])
    assert [outcome.reward for outcome in outcomes] == [1, 0, 0]
    assert outcomes[2].preview == "n\n2\n(1 row)"
    copies = list(tmp_path.glob("cache/probes/*/*.sqlite"))
    assert copies and not any(leaked(copy.read_text("latin-1")) for copy in copies)
