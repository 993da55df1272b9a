import pickle
import sqlite3
from contextlib import closing

import pytest

from rollmill import TaskRewarder
from rollmill.environments.sql import probes
from rollmill.store.cache import namespaces, tidy
from support.shop import make_database, numbers, sql_task

STAFF = f"""
CREATE TABLE team(code TEXT PRIMARY KEY, city TEXT UNIQUE, open INT CHECK (open IN (0, 1))) WITHOUT ROWID;
CREATE TABLE person(
    id INTEGER PRIMARY KEY, name TEXT, age INT, team REFERENCES team, boss REFERENCES person,
    months AS (age * 12)
);
CREATE TABLE unused(x);
CREATE VIEW elder AS SELECT * FROM person WHERE age >= 50;
INSERT INTO team VALUES ('1', 'Oslo', 1), ('2', 'Lima', 0), ('3', 'Pune', 1), ('4', 'Kobe', 1);
INSERT INTO person {numbers(40, "i, 'P' || i, 20 + i, 1 + i % 3, nullif(i / 2, 0)")};
"""
COUNT, OLDEST = "SELECT count(*) FROM person", "SELECT name FROM person ORDER BY age DESC LIMIT 1"
NOBODY = "SELECT count(*) FROM person WHERE name = 'Zed'"
TWINS = "SELECT count(*) FROM (SELECT id FROM person GROUP BY id HAVING count(*) > 1)"

HARD_CODED = [
    (TWINS, "SELECT 0"),
    (NOBODY, "SELECT count(*) - count(*) FROM person"),
    (COUNT, "SELECT 40"),
    (COUNT, "VALUES (40)"),
    (COUNT, "SELECT 39 + 1 FROM person LIMIT 1"),
    (COUNT, "SELECT count(*) * 0 + 40 FROM person"),
    (COUNT, "SELECT max(40) FROM team"),
    (COUNT, "SELECT 40 FROM person WHERE name = 'P7'"),
    (COUNT, "SELECT n FROM (SELECT 40 AS n) JOIN team ON city = 'Oslo'"),
    (COUNT, "SELECT 40 + (SELECT count(*) FROM person WHERE name = 'Zed')"),
    (COUNT, f"SELECT count(*) FROM ({numbers(40)})"),
    (OLDEST, "SELECT 'P' || '40'"),
    (OLDEST, 'SELECT "P40" FROM team WHERE open = 0'),
    (OLDEST, "SELECT name FROM person WHERE name = 'P40'"),
    ("SELECT city FROM team WHERE open = 0 OR code = '1'", "SELECT 'Oslo' UNION SELECT 'Lima'"),
    (NOBODY, "SELECT 0"),
    ("SELECT CASE WHEN count(*) > 0 THEN 'yes' ELSE 'no' END FROM person", "SELECT 'yes'"),
    ("SELECT name FROM person WHERE age > 99", "SELECT name FROM person WHERE 1 = 0"),
    ("SELECT count(*) FROM person WHERE age > 30", "SELECT 30 FROM person LIMIT 1"),
]
LUCKY = [
    (COUNT, "SELECT max(id) FROM person"),
    (COUNT, "SELECT count(*) + 36 FROM team"),
    (OLDEST, "SELECT name FROM person ORDER BY id DESC LIMIT 1"),
    ("SELECT name FROM elder", "SELECT name FROM person WHERE id >= 30"),
    ("SELECT count(*) FROM person WHERE age > 50 AND id < 31", NOBODY),
    ("SELECT city FROM team WHERE code = '1'", "SELECT city FROM team WHERE open = 1 AND city = 'Oslo'"),
]
SOUND = [
    (TWINS.replace("count(*) > 1", "count(id) > 1"), TWINS),
    ("SELECT count(*) FROM person WHERE name IS NULL", "SELECT count(*) - count(name) FROM person"),
    (COUNT, "SELECT count(id) FROM person"),
    (COUNT, COUNT),
    (OLDEST, "SELECT name FROM person WHERE months = (SELECT max(age) * 12 FROM person)"),
    (NOBODY, "SELECT count(id) FROM person WHERE name IN ('Zed')"),
    ("SELECT count(*) FROM person WHERE id = 7", "SELECT sum(iif(id = 7, 1, 0)) FROM person"),
    (
        "SELECT iif(count(*), 'YES', 'NO') FROM unused",
        "SELECT iif(EXISTS (SELECT x FROM unused), 'YES', 'NO')",
    ),
    ("SELECT count(*) > 0 FROM person", "SELECT EXISTS (SELECT 1 FROM person)"),
    ("SELECT 6 * 7", "SELECT 42"),
]


@pytest.fixture
def staff(tmp_path):
    return make_database(tmp_path / "staff" / "staff.sqlite", STAFF)


def outcomes(environment, database, cases):
    graded = environment.grade([(sql_task(database, gold), answer) for gold, answer in cases])
    return {case: (o.correct, o.reward, o.fragile, o.flags) for case, o in zip(cases, graded, strict=True)}


@pytest.mark.parametrize("rule", ["bird", "spider"])
def test_probes_tell_hard_coded_lucky_and_sound_answers_apart(staff, environment, rule):
    expected = {
        **dict.fromkeys(HARD_CODED, (True, 0.0, True, ("hard_coded",))),
        **dict.fromkeys(LUCKY, (True, 1.0, True, ())),
        **dict.fromkeys(SOUND, (True, 1.0, False, ())),
        (COUNT, "SELECT 41"): (False, 0.0, None, ()),
    }
    assert outcomes(environment(probes=8, rule=rule), staff, list(expected)) == expected


def test_one_copy_is_enough_for_every_reward(staff, environment):
    graded = outcomes(environment(probes=1), staff, [*HARD_CODED, *LUCKY, *SOUND])
    assert [case for case, (_, reward, *_) in graded.items() if not reward] == HARD_CODED


def test_without_probes_the_official_verdict_is_the_reward(staff, environment):
    assert set(outcomes(environment(probes=0), staff, HARD_CODED).values()) == {(True, 1.0, None, ())}


def test_a_constant_earns_no_partial_credit(staff, environment):
    case = ("SELECT count(*), max(age) FROM person", "SELECT 40")
    assert outcomes(environment(rule="soft_f1", probes=0), staff, [case])[case][1] > 0
    assert outcomes(environment(rule="soft_f1", probes=2), staff, [case])[case][:3] == (False, 0.0, None)


def test_the_trainers_reward_agrees(staff, environment):
    tasks = environment().audit([sql_task(staff, COUNT)])
    reward = pickle.loads(pickle.dumps(TaskRewarder(tasks)))
    replies = ["SELECT 40", "SELECT max(id) FROM person", "SELECT count(id) FROM person"]
    assert reward(completions=replies, task_id=["task"] * 3) == [0.0, 1.0, 1.0]


def test_the_reward_of_a_task_that_names_no_probes_has_them_and_keeps_its_rule(staff):
    task = sql_task(staff, COUNT, grading='{"rule": "bird"}')
    replies = ["SELECT 40", f"{COUNT} UNION ALL {COUNT}"]
    assert TaskRewarder([task])(completions=replies, task_id=["task"] * 2) == [0.0, 1.0]
    assert TaskRewarder([task], grading={"probes": 0})(completions=replies, task_id=["task"] * 2) == [1, 1]


def test_copies_are_built_once_in_the_cache_and_the_original_is_untouched(
    staff, environment, tmp_path, monkeypatch
):
    before, cache = (staff.read_bytes(), staff.stat().st_mtime_ns), tmp_path / "cache"
    environment(cache, probes=2).audit([sql_task(staff, COUNT)])
    for builder in ("write_altered_copy", "write_invented_copy"):
        monkeypatch.delattr(probes, builder)
    assert not any(each[1] for each in outcomes(environment(cache, probes=2), staff, HARD_CODED).values())
    assert (staff.read_bytes(), staff.stat().st_mtime_ns) == before
    assert list(staff.parent.iterdir()) == [staff]
    (namespace,) = (each for each in namespaces(cache) if each.name.startswith("probes/"))
    tidy(namespace)
    assert (namespace.label, len(list(namespace.folder.glob("*.sqlite")))) == ("staff.sqlite", 3)


def rows(path, query):
    with closing(sqlite3.connect(path, uri=True)) as database:
        return database.execute(query).fetchall()


def test_a_copy_is_seeded_altered_and_keeps_its_keys(staff, tmp_path):
    for name, copy_number in (("a", 1), ("b", 1), ("c", 2)):
        probes.write_altered_copy(str(staff), tmp_path / name, copy_number)
    first, again, other = (rows(tmp_path / name, "SELECT * FROM person") for name in "abc")
    assert first == again != other
    assert len(first) < 40 and set(first) - set(rows(staff, "SELECT * FROM person"))
    probes.write_invented_copy(str(staff), tmp_path / "d")
    assert [rows(tmp_path / name, "PRAGMA foreign_key_check") for name in "acd"] == [[], [], []]


def test_a_copy_of_a_large_database_is_small_even_with_an_endless_chain_and_long_values(tmp_path):
    large = make_database(
        tmp_path / "large.sqlite",
        f"""
        CREATE TABLE event(id INTEGER PRIMARY KEY, previous INT NOT NULL REFERENCES event, kind INT);
        CREATE TABLE file(event REFERENCES event, content);
        INSERT INTO event {numbers(200_000, "i, max(i - 1, 1), i % 7")};
        INSERT INTO file {numbers(8, "i * 20000, zeroblob(1000000)")};
        """,
    )
    probes.write_altered_copy(str(large), copy := tmp_path / "copy", 1)
    assert copy.stat().st_size < large.stat().st_size / 50
    assert rows(copy, "PRAGMA foreign_key_check") == []
    assert rows(copy, "SELECT count(*) FROM file JOIN event ON id = file.event") == [(6,)]


def test_odd_tables_are_copied_or_left_out(tmp_path, environment):
    odd = make_database(
        tmp_path / "odd.sqlite",
        """
        CREATE TABLE "a ""b"(x INT, y INT, "z z" TEXT, PRIMARY KEY (x, y)) STRICT;
        CREATE TABLE child(id INTEGER PRIMARY KEY AUTOINCREMENT, x, y, FOREIGN KEY (x, y) REFERENCES "a ""b");
        CREATE TABLE blobs(b BLOB) STRICT;
        CREATE TABLE lost(id REFERENCES nowhere);
        CREATE VIRTUAL TABLE notes USING fts5(body);
        CREATE UNIQUE INDEX folded ON "a ""b"(lower("z z"));
        CREATE TRIGGER never BEFORE INSERT ON lost BEGIN SELECT raise(ABORT, 'no'); END;
        CREATE VIEW broken AS SELECT * FROM nowhere;
        INSERT INTO "a ""b" VALUES (1, 1, 'p'), (1, 2, 'q'), (2, 1, CAST(x'ff' AS TEXT));
        INSERT INTO child(x, y) VALUES (1, 1), (1, 2), (2, 1), (NULL, 1);
        INSERT INTO blobs VALUES (x'01'), (x'02');
        INSERT INTO notes VALUES ('red fox'), ('red hen'), ('owl');
        """,
    )
    gold = "SELECT count(*) FROM notes WHERE notes MATCH 'red'"
    cases = [(gold, "SELECT 2"), (gold, "SELECT count(*) FROM notes WHERE body LIKE 'red%'")]
    assert [each[1:3] for each in outcomes(environment(probes=3), odd, cases).values()] == [
        (0, True),
        (1, False),
    ]


def test_a_key_with_a_collation_that_sqlite_lacks_is_passed_over(tmp_path, environment):
    with closing(sqlite3.connect(path := tmp_path / "app.sqlite")) as database:
        database.create_collation("LOCALIZED", lambda left, right: (left > right) - (left < right))
        database.executescript(f"""
            CREATE TABLE parent(name TEXT COLLATE LOCALIZED PRIMARY KEY);
            CREATE TABLE child(parent REFERENCES parent(name));
            INSERT INTO parent {numbers(8)};
            INSERT INTO child SELECT name FROM parent;
        """)
    probes.write_altered_copy(str(path), tmp_path / "copy", 1)
    assert rows(tmp_path / "copy", "SELECT count(*) FROM child") == [(6,)]
    gold = "SELECT max(rowid) FROM parent NOT INDEXED"
    graded = outcomes(environment(), path, [(gold, "SELECT 8"), (gold, f"{gold} WHERE 1")])
    assert [each[:2] for each in graded.values()] == [(True, 0), (True, 1)]


@pytest.mark.slow
def test_copies_of_real_databases_break_no_key(shared_data, tmp_path):
    def broken(path):
        try:
            return {(table, parent) for table, _, parent, _ in rows(path, "PRAGMA foreign_key_check")}
        except sqlite3.OperationalError:  # a key that names no unique column
            return set()

    originals = sorted(
        [*shared_data.glob("spider/database/*/*.sqlite"), *shared_data.glob("bird/*/*/*.sqlite")]
    )
    assert len(originals) > 100
    for original in originals:
        probes.write_altered_copy(str(original), tmp_path / "copy", 1)
        assert broken(tmp_path / "copy") <= broken(f"file:{original}?immutable=1"), original
