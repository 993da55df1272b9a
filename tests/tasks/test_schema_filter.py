"""`schema_text.max_columns`. The schema text is run through SQLite to see what it shows."""

import json
import sqlite3
from contextlib import closing

import pytest

from rollmill import load_tasks
from rollmill.core.config.environments import SchemaText
from rollmill.environments.sql.schema.gold_columns import named_in
from rollmill.environments.sql.schema.structure import read_tables, reading
from rollmill.environments.sql.schema.text import estimate_tokens, with_schema_text
from rollmill.environments.sql.task import SqlTask
from support.cast import by_seed, pipeline
from support.project import Project, question
from support.scripted_server import ScriptedServer
from support.task_files import make_database

SPARE = ", ".join(f"x{number} INT" for number in range(12))
LIBRARY = f"""
CREATE TABLE depots (
  id INTEGER PRIMARY KEY, {SPARE}, capacity INT, a7 REAL, postalcode TEXT, postalarea TEXT
);
CREATE TABLE authors (id INTEGER PRIMARY KEY, {SPARE}, country TEXT, surname TEXT, born DATE);
CREATE TABLE books (id INTEGER PRIMARY KEY, {SPARE}, pages INT, genre TEXT);
CREATE TABLE credits (
  {SPARE}, writer INT REFERENCES authors, work INT REFERENCES books, PRIMARY KEY (writer, work)
);
INSERT INTO authors (id, country, surname) VALUES (1, 'Norway', 'Ibsen'), (2, 'Peru', 'Vallejo');
INSERT INTO books (id, pages, genre) VALUES (1, 90, 'drama');
"""
WIDTH = 62


@pytest.fixture
def library(tmp_path):
    return make_database(tmp_path / "library/library.sqlite", LIBRARY)


def ask(path, text, gold="SELECT 1", **fields):
    return SqlTask(
        task_id=text, split="dev", family="sql", question=text, db_path=str(path), gold_sql=gold, **fields
    )


def narrowed(task, limit, **settings):
    return with_schema_text([task], SchemaText(max_columns=limit, **settings))[0]


def shown(task, limit):
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript(narrowed(task, limit).schema)
        return {f"{table.name}.{each.name}" for table in read_tables(connection) for each in table.columns}


def test_the_limit_is_filled_and_never_passed_and_no_key_points_at_nothing(library):
    task = ask(library, "How many pages have the books of authors from Peru?")
    for limit in range(1, WIDTH + 1):
        columns = shown(task, limit)
        assert limit - 3 <= len(columns) <= limit
        for parent in ("authors", "books"):
            assert f"{parent}.id" in columns or f"REFERENCES {parent}" not in narrowed(task, limit).schema


@pytest.mark.parametrize("style", ["create_table", "compact", "mats"])
def test_every_style_is_cut_but_a_database_that_fits_is_not(library, style):
    task = ask(library, "What is the largest capacity?")
    assert narrowed(task, WIDTH, style=style).schema == narrowed(task, None, style=style).schema
    cut = narrowed(task, 2, style=style).schema
    assert "capacity" in cut
    assert "authors" not in cut
    assert "x0" not in cut


@pytest.mark.parametrize(
    ("text", "evidence", "needed"),
    [
        ("Sum the capacities.", "", "depots.capacity"),
        ("Which is largest?", "largest refers to MAX(pages)", "books.pages"),
        ("count those from peru", "", "authors.country"),
        ("List each postal area.", "", "depots.postalarea"),
        ("What is the mean humidity?", "", "depots.a7"),
        ("Who is the youngest?", "", "authors.born"),
        ("Is there an author called Hamsun?", "", "authors.surname"),
    ],
)
def test_what_points_to_a_column(library, text, evidence, needed):
    (notes := library.parent / "database_description").mkdir()
    (notes / "depots.csv").write_text("original_column_name,column_description\na7,humidity of the air\n")
    assert shown(ask(library, text, evidence=evidence), 2) == {needed, f"{needed.partition('.')[0]}.id"}


def test_a_name_found_among_the_values_is_not_looked_for_in_other_columns(tmp_path):
    script = """
    CREATE TABLE authors (id INTEGER PRIMARY KEY, name TEXT, country TEXT);
    CREATE TABLE books (id INTEGER PRIMARY KEY, title TEXT, price REAL, author_id INT REFERENCES authors);
    INSERT INTO authors VALUES (1, 'Vallejo', 'Peru');
    """
    task = ask(make_database(tmp_path / "shop.db", script), "What is the mean price of books from Peru?")
    assert shown(task, 5) == {"authors.id", "authors.country", "books.id", "books.price", "books.author_id"}


def test_a_table_that_only_joins_two_others_comes_with_them(library):
    task = ask(library, "Give each surname and genre.")
    keys = {"authors.id", "books.id", "credits.writer", "credits.work"}
    assert shown(task, 6) == {"authors.surname", "books.genre", *keys}
    assert "PRIMARY KEY (writer, work)" in narrowed(task, 6).schema
    assert not {"authors.surname", "books.genre"} <= shown(task, 5)


def test_a_join_that_is_not_declared_is_found_by_its_name(tmp_path):
    script = f"""
    CREATE TABLE teams (id INTEGER PRIMARY KEY, {SPARE}, city TEXT);
    CREATE TABLE players (id INTEGER PRIMARY KEY, {SPARE}, height INT, team_id INT);
    """
    task = ask(make_database(tmp_path / "league.db", script), "Give the mean height by city.")
    assert shown(task, 5) == {"teams.id", "teams.city", "players.id", "players.height", "players.team_id"}
    assert "REFERENCES" not in narrowed(task, 5).schema


def test_a_limit_below_every_key_still_shows_a_column(tmp_path):
    path = make_database(tmp_path / "grid.db", "CREATE TABLE grid (a, b, depth, PRIMARY KEY (a, b))")
    assert shown(ask(path, "What depth?"), 1) == {"grid.depth"}


@pytest.mark.parametrize("matches", ["after", "inline"])
def test_the_token_budget_applies_to_what_is_left(library, matches):
    task = ask(library, "count those from peru")
    cut = narrowed(task, 2, matches=matches).schema
    assert narrowed(task, 2, matches=matches, max_tokens=estimate_tokens(cut)).schema == cut
    shorter = narrowed(task, 2, matches=matches, max_tokens=estimate_tokens(cut) - 1).schema
    assert shorter.count("Peru") == cut.count("Peru") - 1


def test_no_value_of_a_column_that_is_left_out_is_listed(tmp_path):
    path = make_database(tmp_path / "t.db", "CREATE TABLE t(a, b); INSERT INTO t VALUES ('Peru', 'Chile');")
    cut = narrowed(ask(path, "Peru or Chile?"), 1).schema
    assert cut.endswith("t.a: 'Peru'") and "Chile" not in cut


def test_the_text_depends_on_neither_the_gold_nor_the_other_tasks(library):
    golds = ["SELECT capacity FROM depots", "SELECT genre FROM books", "SELECT FROM WHERE (", None]
    tasks = [ask(library, "What is the capacity?", gold) for gold in golds]
    _, *cut = with_schema_text([ask(library, "Who is from Peru?"), *tasks], SchemaText(max_columns=4))
    assert {task.schema for task in cut} == {narrowed(tasks[0], 4).schema}
    assert [task.gold_columns_kept for task in cut] == [True, False, None, None]
    assert [task.flags for task in cut] == [[], ["gold_column_dropped"], [], []]


def test_one_of_several_golds_is_enough(library):
    golds = {"gold": "SELECT genre FROM books", "other_golds": ["SELECT capacity FROM depots"]}
    assert narrowed(ask(library, "What is the capacity?", **golds), 2).gold_columns_kept


def test_a_supplied_schema_stays_whole_with_a_warning(library, capsys):
    task = ask(library, "Why?", schema="t(a, b, c)")
    assert narrowed(task, 2) == task
    assert "does not cut the schema text that 1 of the tasks" in capsys.readouterr().err


def test_unset_it_checks_nothing_and_is_in_no_digest(library):
    assert narrowed(ask(library, "Why?"), None).gold_columns_kept is None
    assert "max_columns" not in SchemaText().model_dump()
    assert SchemaText(max_columns=3).model_dump()["max_columns"] == 3


@pytest.mark.parametrize(
    ("gold", "needs"),
    [
        ("SELECT count(*), B.* FROM Books AS b", "books."),
        ('SELECT "Pages" FROM books WHERE genre = "country"', "books. books.pages books.genre"),
        ("SELECT max(id) AS pages FROM books ORDER BY pages", "books. books.id"),
        (
            "SELECT 1 FROM books WHERE EXISTS (SELECT 1 FROM credits WHERE work = id)",
            "books. books.id credits. credits.work",
        ),
        ("WITH books AS (SELECT * FROM authors) SELECT born FROM books", "authors. authors.born"),
        ("SELECT 1 FROM books JOIN authors USING (id)", "books. books.id authors. authors.id"),
        (
            "SELECT t.id FROM books t UNION SELECT t.born FROM authors t",
            "books. books.id authors. authors.born",
        ),
    ],
)
def test_the_columns_of_a_gold(library, gold, needs):
    with reading(str(library)) as connection:
        connection.execute(gold)
        assert set(map(".".join, named_in(gold, read_tables(connection)))) == set(needs.split())


def test_a_run_prompts_with_the_cut_text_and_counts_what_it_kept(tmp_path):
    with ScriptedServer(by_seed) as server:
        project = Project(tmp_path, **pipeline(server), schema_text={"max_columns": 2}, fuse=True)
        del project.settings["stages"][1:], project.settings["pairs"][1:]
        needs_three = question(2) | {"sql": "SELECT price FROM item WHERE id = 2 AND name = 'nut'"}
        project.write_questions("train", [row | {"evidence": "price"} for row in (question(1), needs_three)])
        said = " ".join(project.run().stdout.split())
        assert len(server.requests) == 2
        assert all("price REAL" in r["prompt"] and "name TEXT" not in r["prompt"] for r in server.requests)
    assert "every gold column kept 1 " in said
    assert "keeps every gold column for 1 of 2 tasks" in said
    (audit,) = json.loads((project.results / "summary.json").read_text())["audit"]
    assert (audit["gold_columns_kept"], audit["gold_columns_checked"], audit["trainable"]) == (1, 2, 2)
    assert audit["flagged"] == {"gold_column_dropped": 1}
    page = " ".join((project.results / "report.html").read_text().split())
    assert "keeps every gold column for 1 of 2 tasks" in page

    project.settings["schema_text"]["max_columns"] = 3
    project.run("prepare")
    assert [task.gold_columns_kept for task in load_tasks(project.results)] == [True, True]
