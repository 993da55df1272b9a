import itertools
import json
import sqlite3
from contextlib import closing

import pytest

from rollmill.core.config.environments import SchemaText
from rollmill.core.errors import InputError
from rollmill.environments.sql.connection import connect_read_only
from rollmill.environments.sql.schema import structure
from rollmill.environments.sql.schema.descriptions import Descriptions
from rollmill.environments.sql.schema.text import MATCH_TOKENS, estimate_tokens, with_schema_text
from rollmill.environments.sql.task import SqlTask
from support.task_files import make_database

SCHOOLS = """
CREATE TABLE Schools (CDS TEXT PRIMARY KEY, City TEXT, "Free Meal (K-12)" REAL);
INSERT INTO Schools VALUES ('01', 'York', 1.5), ('02', 'O''Fallon', NULL), ('03', 'New York', 2),
  ('04', 'Lake of the Woods', 3), ('05', 'San José', 4);
CREATE TABLE scores (id INTEGER PRIMARY KEY AUTOINCREMENT, cds TEXT REFERENCES schools, "order" INT);
INSERT INTO scores VALUES (1, '01', 7);
"""
HEADER = "original_column_name,column_name,column_description,data_format,value_description\n"
LISTED = "\n\n-- Values that match the question:\n-- "


@pytest.fixture
def schools(tmp_path):
    path = make_database(tmp_path / "databases/schools/schools.sqlite", SCHOOLS)
    entry = {
        "db_id": "schools",
        "table_names_original": ["Schools"],
        "column_names_original": [[-1, "*"], [0, "CDS"], [0, "Free Meal (K-12)"]],
        "column_names": [[-1, "*"], [0, "school code"], [0, "free meal k 12"]],
    }
    (tmp_path / "tables.json").write_text(json.dumps([entry]))
    (path.parent / "database_description").mkdir()
    return path


def ask(path, question="Why?", **fields):
    return SqlTask(
        task_id=question, split="dev", family="sql", question=question, db_path=str(path), **fields
    )


def schema(path, question="Why?", **settings):
    return with_schema_text([ask(path, question)], SchemaText(**settings))[0].schema


def test_create_table(schools):
    assert schema(schools) == (
        "CREATE TABLE Schools (\n"
        "  CDS TEXT PRIMARY KEY, -- school code; e.g. '01', '02'\n"
        "  City TEXT, -- e.g. 'York', 'O''Fallon'\n"
        '  "Free Meal (K-12)" REAL -- e.g. 1.5, 2.0\n'
        ");\n"
        "CREATE TABLE scores (\n"
        "  id INTEGER PRIMARY KEY,\n"
        "  cds TEXT REFERENCES Schools(CDS), -- e.g. '01'\n"
        '  "order" INT -- e.g. 7\n'
        ");"
    )


def test_mats(schools):
    assert schema(schools, style="mats") == (
        "database schema:\n"
        "table schools , columns = [\n"
        "  schools.cds | primary key ; type: text ; meaning: school code ; values: 01 , 02\n"
        "  schools.city | type: text ; values: York , O'Fallon\n"
        "  schools.`free meal (k-12)` | type: real ; has None ; values: 1.5 , 2.0\n"
        "]\n"
        "table scores , columns = [\n"
        "  scores.id | primary key ; type: integer ; values: 1\n"
        "  scores.cds | type: text ; values: 01\n"
        "  scores.order | type: int ; values: 7\n"
        "]\n"
        "foreign keys:\n"
        "scores.cds = schools.cds"
    )


def test_mats_without_foreign_keys(tmp_path):
    assert schema(make_database(tmp_path / "pets.db"), style="mats").endswith("]\nforeign keys: None")


def test_compact(schools):
    assert schema(schools, style="compact", values=1) == (
        "Schools(CDS PK ['01'] /* school code */, City ['York'], \"Free Meal (K-12)\" [1.5])\n"
        "scores(id PK, cds -> Schools.CDS ['01'], \"order\" [7])"
    )


def test_a_composite_key_without_columns_resolves_and_a_dangling_one_is_left_out(tmp_path):
    script = """CREATE TABLE p (a, b, PRIMARY KEY (b, a));
        CREATE TABLE c (x, y, z REFERENCES nowhere(id), w REFERENCES p(nope),
        FOREIGN KEY (X, Y) REFERENCES P);"""
    text = schema(make_database(tmp_path / "keys.db", script))
    assert "PRIMARY KEY (b, a)" in text
    assert "  z,\n  w,\n  FOREIGN KEY (x, y) REFERENCES p(b, a)\n" in text


@pytest.mark.parametrize(
    ("question", "values"),
    [
        ("Which schools are in new york?", "'New York', 'York'"),
        ("What is the code of the school in York?", "'York', 'New York'"),
        ("Is one in San Jose?", "'San José', 'York'"),
        ("Which are near lakes?", "'Lake of the Woods', 'York'"),
    ],
)
def test_inline_values_are_the_best_matches_and_then_the_first(schools, question, values):
    inline = schema(schools).replace("'York', 'O''Fallon'", values)
    assert schema(schools, question, matches="inline") == inline


@pytest.mark.parametrize("style", ["create_table", "compact"])
@pytest.mark.parametrize(
    ("question", "listed"),
    [
        ("Is one in San Jose?", "Schools.City: 'San José'"),
        ("Which are near lakes?", "Schools.City: 'Lake of the Woods'"),
        ("Is O'Fallon larger than new york?", "Schools.City: 'O''Fallon', 'New York'"),
        ("Which scores has 01?", "scores.cds: '01'\n-- Schools.CDS: '01'"),
    ],
)
def test_matching_values_follow_a_schema_that_no_question_changes(schools, style, question, listed):
    assert schema(schools, question, style=style) == f"{schema(schools, style=style)}{LISTED}{listed}"


def test_mats_keeps_its_layout_unless_told_otherwise(schools):
    usual = schema(schools, style="mats")
    assert schema(schools, "San Jose?", style="mats") == usual.replace("York , O'Fallon", "San José , York")
    assert schema(schools, "San Jose?", style="mats", matches="after").startswith(usual + LISTED)


@pytest.mark.parametrize(
    ("question", "listed"),
    [
        ("Who teaches at Smothers?", ["Smothers Elementary School"]),
        ("Which school is largest?", []),
        ("Which are in Central Africa?", ["Central Africa", "Africa"]),
        ("Which are in Africa?", ["Africa", "Central Africa"]),
    ],
)
def test_a_value_named_in_part_needs_a_word_that_nothing_else_explains(tmp_path, question, listed):
    script = """CREATE TABLE schools (name, bank, region, continent); INSERT INTO schools
        VALUES ('Smothers Elementary School', 'Central Savings', 'Central Africa', 'Africa');"""
    _, _, after = schema(make_database(tmp_path / "t.db", script), question).partition(LISTED)
    assert after.split("'")[1::2] == listed


def test_the_list_is_short_and_a_value_in_many_columns_crowds_out_no_other(tmp_path):
    script = f"""CREATE TABLE t ({", ".join(f"county{n}" for n in range(40))}, sex);
        INSERT INTO t VALUES ({"'Alameda', " * 40}'F');"""
    _, _, after = schema(make_database(tmp_path / "t.db", script), "Who is F in Alameda?").partition(LISTED)
    assert "t.sex: 'F'" in after and "t.county0: 'Alameda'" in after
    assert estimate_tokens(LISTED + after) <= MATCH_TOKENS


def test_text_depends_on_neither_the_gold_nor_the_other_tasks_and_a_given_one_is_kept(schools):
    tasks = [ask(schools, "New York?", gold_sql="SELECT 'San José'"), ask(schools, "Lake Woods?")]
    *built, given = with_schema_text([*tasks, ask(schools, schema="mine")], SchemaText())
    assert [task.schema for task in built] == [schema(schools, task.question) for task in tasks]
    assert given.schema == "mine"


@pytest.fixture
def scans(monkeypatch):
    """Counts the reads of a column since it was last called."""
    statements = []

    def traced(path):
        connection = connect_read_only(path)
        connection.set_trace_callback(statements.append)
        return connection

    def count():
        found = sum("NOT INDEXED" in statement for statement in statements)
        statements.clear()
        return found

    monkeypatch.setattr(structure, "connect_read_only", traced)
    return count


def test_more_questions_run_no_more_queries(schools, scans):
    schema(schools)
    for_one = scans()
    with_schema_text([ask(schools, f"York {n}?") for n in range(50)], SchemaText())
    assert scans() == for_one > 0


def test_a_database_is_scanned_again_only_for_what_shapes_its_values(schools, scans, tmp_path):
    def scanned(*questions, content="first", evidence="", **settings):
        tasks = [ask(schools, each, content_digest=content, evidence=evidence) for each in questions]
        expected = with_schema_text(tasks, SchemaText(**settings))
        scans()
        assert with_schema_text(tasks, SchemaText(**settings), tmp_path / "cache") == expected
        return scans() > 0

    assert scanned("New York?", "Lake Woods?")
    assert not scanned("Lake Woods?", "New York?")
    assert not scanned("New York?", style="compact", descriptions=False, max_tokens=60)
    assert scanned("New York?", "San Jose?")
    assert scanned("New York?", evidence="or the Woods")
    assert scanned("New York?", values=3)
    assert scanned("New York?", style="mats") and not scanned("Lake Woods?", style="mats")
    make_database(schools, "UPDATE Schools SET City = 'New Haven' WHERE CDS = '03'")
    assert scanned("New York?", content="second")
    assert scanned("New York?", content=None) and scanned("New York?", content=None)


def test_odd_tables_and_cells(tmp_path):
    script = f"""CREATE TABLE "a""b" (v, twice GENERATED ALWAYS AS (2));
        INSERT INTO "a""b" (v)
        VALUES (x'00'), (''), ('{"x" * 51}'), ('two\nlines'), (CAST(x'E9' AS TEXT)), ('ok');
        CREATE VIEW broken AS SELECT * FROM gone;
        CREATE VIEW endless AS WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n FROM r) SELECT n FROM r;
        CREATE VIRTUAL TABLE notes USING fts5(body);"""
    text = schema(make_database(tmp_path / "odd.db", script), style="compact")
    assert text == '"a""b"(v [\'ok\'], twice [2])\nendless(n)\nnotes(body)'


def test_a_damaged_database_is_named(tmp_path):
    (path := tmp_path / "bad.db").write_text("not a database, and long enough to have a header" * 3)
    with pytest.raises(InputError, match=r"bad\.db cannot be read: file is not a database"):
        schema(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_description_files_with_their_oddities(schools, encoding):
    rows = ' city ,City,"the town\nor café",text,"commonsense evidence:\n• as posted",extra\n'
    rows += "absent,,x\n\nshort\n"
    (schools.parent / "database_description/SCHOOLS.csv").write_text(HEADER + rows, encoding, newline="\r\n")
    assert "City TEXT, -- the town or café; • as posted; e.g." in schema(schools)
    assert "town" not in schema(schools, descriptions=False)


@pytest.mark.parametrize(("note", "shown"), [("• open — all day", "• open — all day"), ("Zürich", "Z rich")])
def test_a_description_that_is_not_utf8_loads_and_only_lost_letters_are_reported(
    schools, capsys, note, shown
):
    (schools.parent / "database_description/Schools.csv").write_text(f"{HEADER}City,,{note},,\n", "cp1252")
    assert shown in schema(schools)
    assert ("Schools.csv, line 2 is not UTF-8" in capsys.readouterr().err) == note.isalpha()


@pytest.mark.parametrize("separator", ",;\t")
def test_a_description_file_may_have_a_title_and_any_separator(schools, separator):
    text = f"Our columns\n\n{HEADER}City,,the town,,\n".replace(",", separator)
    (schools.parent / "database_description/Schools.csv").write_text(text)
    assert "City TEXT, -- the town;" in schema(schools)


def test_a_description_file_without_its_header_is_named(schools):
    (schools.parent / "database_description/Schools.csv").write_text("City,a town\n")
    with pytest.raises(InputError, match=r"Schools\.csv, line 1: no `original_column_name`"):
        schema(schools)


def test_a_budget_leaves_all_questions_one_schema_and_room_for_their_values(schools):
    rows = f"City,,{'a long story ' * 20},,\n"
    (schools.parent / "database_description/Schools.csv").write_text(HEADER + rows)
    asked, states = [ask(schools), ask(schools, "Which city is San Jose?")], []
    for budget in range(300, 0, -3):
        plain, matching = with_schema_text(asked, SchemaText(max_tokens=budget))
        assert matching.schema.partition(LISTED)[0] == plain.schema
        assert (estimate_tokens(matching.schema) > budget) == (matching.flags == ["schema_over_budget"])
        states.append([text for text in ("e.g.", "story", "San José", "CDS") if text in matching.schema])
    assert [state for state, _ in itertools.groupby(states)] == [
        ["e.g.", "story", "San José", "CDS"][dropped:] for dropped in range(4)
    ]


def test_an_inline_budget_drops_values_then_descriptions_and_the_least_related_first(schools):
    (schools.parent / "database_description/Schools.csv").write_text(HEADER + "City,,the town,,\n")
    parts = {
        "other value": "e.g. 7",
        "matched value": "'New York'",
        "other": "school code",
        "related": "the town",
    }
    question, states = "Which city is New York?", []
    for budget in range(estimate_tokens(schema(schools, question, matches="inline")), 0, -1):
        (task,) = with_schema_text([ask(schools, question)], SchemaText(max_tokens=budget, matches="inline"))
        assert (estimate_tokens(task.schema) > budget) == (task.flags == ["schema_over_budget"])
        states.append(tuple(name for name, text in parts.items() if text in task.schema))
    assert list(dict.fromkeys(states)) == [tuple(parts)[dropped:] for dropped in range(5)]
    assert task.schema == schema(schools, values=0, descriptions=False)


def test_every_benchmark_schema_is_valid_sql_that_the_estimate_covers(shared_data):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))
    for task in with_schema_text([ask(path) for path in shared_data.glob("*/*/*/*.sqlite")], SchemaText()):
        with closing(sqlite3.connect(":memory:")) as connection:
            connection.executescript(task.schema)
        assert len(tokenizer.encode(task.schema).ids) <= estimate_tokens(task.schema)


def test_every_bird_description_file_is_read(shared_data):
    for folder in (shared_data / "bird/dev_databases").iterdir():
        described = Descriptions().of(folder / f"{folder.name}.sqlite")
        tables = {path.stem.casefold() for path in folder.glob("database_description/*.csv")}
        assert {table for table, _ in described} >= tables != set()
        assert all(each.full.isprintable() and "  " not in each.full for each in described.values())
