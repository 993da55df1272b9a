"""The kinds of mistake, from queries that really run."""

import sqlite3
from contextlib import closing

import pytest

from rollmill.environments.sql.mistakes import find_mistakes
from rollmill.environments.sql.rules import summarise
from rollmill.environments.sql.task import EXPLANATIONS
from support.shop import numbers, sql_task

SCRIPT = """
CREATE TABLE author(id, name, country);
INSERT INTO author VALUES (1, 'Ann', 'France'), (2, 'Bo', 'France'), (3, 'Cy', 'Peru'), (4, 'Di', 'Chad');
CREATE TABLE editor(id, name, country);
INSERT INTO editor VALUES (1, 'Ed', 'France'), (2, 'Flo', 'Peru');
CREATE TABLE book(id, author_id, title, price);
INSERT INTO book VALUES (1, 1, 'Ash', 10), (2, 1, 'Bay', 25), (3, 3, 'Cod', 25), (4, 2, 'Dew', 7);
"""
COLUMNS = {
    "author": {"id", "name", "country"},
    "editor": {"id", "name", "country"},
    "book": {"id", "author_id", "title", "price"},
}
NAMES = frozenset((table, column) for table, columns in COLUMNS.items() for column in columns)
FRENCH = "SELECT name FROM author WHERE country = 'France'"
JOINED = "FROM book AS T1 JOIN author AS T2 ON T1.author_id = T2.id"
PERUVIAN = f"SELECT T1.title {JOINED} WHERE T2.country = 'Peru'"
DEAREST = "SELECT title FROM book ORDER BY price DESC LIMIT 1"
SHARE = "SELECT {} FROM book"
CASES = [
    ("wrong_table", FRENCH, "SELECT name FROM editor WHERE country = 'France'"),
    # The condition that stands in for the missing table is no second mistake.
    ("missing_join", PERUVIAN, "SELECT title FROM book WHERE author_id = 'Peru'"),
    ("wrong_join", PERUVIAN, "SELECT title FROM book b, author a WHERE b.price = a.id AND country = 'Peru'"),
    ("wrong_join", f"SELECT name {JOINED}", "SELECT name FROM author a LEFT JOIN book ON author_id = a.id"),
    ("wrong_filter_value", FRENCH, "SELECT name FROM author WHERE country = 'france'"),
    ("wrong_condition", FRENCH, "SELECT name FROM author"),
    ("wrong_condition", FRENCH, "SELECT name FROM author WHERE NOT country = 'France'"),
    ("wrong_condition", FRENCH, "SELECT name FROM author WHERE name = 'France'"),
    ("wrong_condition", f"{FRENCH} AND id > 1", f"{FRENCH} OR id > 1"),
    ("wrong_aggregate", "SELECT avg(price) FROM book", "SELECT sum(price) FROM book"),
    ("wrong_aggregate", "SELECT count(*) FROM book GROUP BY price", "SELECT count(*) FROM book GROUP BY id"),
    ("wrong_calculation", SHARE.format("sum(price) * 1.0 / count(*)"), SHARE.format("sum(price) / count(*)")),
    ("wrong_columns", FRENCH, "SELECT id FROM author WHERE country = 'France'"),
    ("missing_columns", "SELECT name, id FROM author", "SELECT name FROM author"),
    # The result shows that the other condition does no harm.
    ("extra_columns", FRENCH, "SELECT * FROM author WHERE id < 3"),
    ("column_order", "SELECT name, id FROM author", "SELECT id, name FROM author"),
    ("order_or_limit", "SELECT name FROM author ORDER BY id", "SELECT name FROM author ORDER BY id DESC"),
    ("order_or_limit", DEAREST, "SELECT title FROM book ORDER BY price LIMIT 1"),
    ("order_or_limit", DEAREST, "SELECT title FROM book WHERE price = (SELECT max(price) FROM book)"),
    ("duplicates", "SELECT DISTINCT country FROM author", "SELECT country FROM author"),
    ("duplicates", "SELECT count(DISTINCT country) FROM author", "SELECT count(country) FROM author"),
    ("other_mistake", "SELECT 1", "SELECT 2"),
    ("wrong_filter_value extra_columns", FRENCH, "SELECT name, id FROM author WHERE country = 'Peru'"),
]


def mistakes(gold, sql):
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(SCRIPT)

        def run(query):
            cursor = connection.execute(query)
            columns, rows = tuple(each[0] for each in cursor.description), cursor.fetchall()
            return summarise(columns, [rows] if rows else [], unstable=False)

        return " ".join(find_mistakes(gold, sql, run(gold), run(sql), NAMES))


@pytest.mark.parametrize(("kinds", "gold", "sql"), CASES)
def test_the_cause_is_named_and_explained(kinds, gold, sql):
    assert mistakes(gold, sql) == kinds
    assert set(kinds.split()) <= EXPLANATIONS.keys()


@pytest.mark.parametrize(
    "sql",
    [
        'select `B`.[TITLE] from AUTHOR a join "Book" b on a.ID = b.author_id where "country" = "Chad"',
        "SELECT title FROM book, author WHERE 'Chad' = country AND author.id = author_id",
        "SELECT title FROM book WHERE author_id IN (SELECT id FROM author WHERE country IN ('Chad'))",
        "WITH a(k, c) AS (SELECT id, country FROM author) "
        "SELECT t FROM (SELECT title AS t, * FROM book) JOIN a ON k = author_id WHERE c LIKE '%Chad%'",
    ],
)
def test_style_is_no_mistake(sql):
    assert mistakes(PERUVIAN, sql) == "wrong_filter_value"


def test_a_double_quoted_string_is_a_value_and_an_alias_or_number_is_its_column():
    gold = 'SELECT id, name FROM author WHERE country = "France" ORDER BY name LIMIT 1'
    for key in ("2", "called"):
        sql = f"SELECT id, name AS called FROM author WHERE country = 'Peru' ORDER BY {key} LIMIT 1"
        assert mistakes(gold, sql) == "wrong_filter_value"


def test_results_too_large_to_keep_are_still_compared():
    assert mistakes(numbers(100_000, "DISTINCT i / 2"), numbers(100_000, "i / 2")) == "duplicates"


def test_a_query_that_is_not_parsed_is_left_unanalysed():
    endless = f"SELECT name FROM author WHERE id IN ({'1, ' * 10_000} 2)"
    assert mistakes(FRENCH, endless) == mistakes(endless, FRENCH) == ""


@pytest.mark.parametrize(
    "sql",
    [
        numbers(3),
        "SELECT max(1, 2), count(), sum(NULL), x'00', 1e999, -1, true",
        "SELECT * FROM (VALUES (1)) UNION SELECT 2 ORDER BY 1 LIMIT 1, 2",
        "SELECT value FROM json_each('[1]') WHERE value IN () OR value NOT BETWEEN 2 AND 3",
        "WITH t(a) AS (VALUES (1)) SELECT a, t.* FROM t WHERE a IN t",
        "SELECT name FROM (author JOIN book USING (id)) NATURAL JOIN (SELECT 1)",
        "SELECT rank() OVER (ORDER BY 1), sum(id) FILTER (WHERE id) OVER w FROM book WINDOW w AS ()",
        "SELECT id AS id, 'a' AS b FROM book WHERE (id, b) = (1, 'a') GROUP BY 1 COLLATE nocase",
        "SELECT group_concat(DISTINCT name), sum(CASE id WHEN 1 THEN 1 END), sum(iif(id, 1, 0)) FROM author",
    ],
)
def test_unusual_queries_get_a_kind(sql):
    assert mistakes(PERUVIAN, sql)
    assert mistakes(sql, PERUVIAN)


def test_only_a_wrong_answer_that_ran_is_graded_with_kinds(environment, shop):
    task = sql_task(shop, "SELECT name FROM item WHERE kind = 'part'")
    answers = [task.gold_sql, "SELECT name FROM item WHERE kind = 'Part'", "SELECT nope FROM item", None]
    outcomes = environment().grade([(task, answer) for answer in answers])
    assert [tuple(each.mistakes) for each in outcomes] == [(), ("wrong_filter_value",), (), ()]
