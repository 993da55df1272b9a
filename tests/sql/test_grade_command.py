import json
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from rollmill.cli.app import app
from rollmill.core.errors import InputError
from rollmill.environments.sql.predictions.reading import read_answers
from rollmill.environments.sql.syntax import spider_hardness
from support.shop import ENDLESS, sql_task

QUESTIONS = [
    {"db_id": "shop", "question": "Café?", "SQL": "SELECT 'caf' || char(233)", "difficulty": "simple"},
    {"db_id": "shop", "question": "Two?", "SQL": "SELECT 2", "difficulty": "simple"},
    {"db_id": "shop", "question": "Three?", "SQL": "SELECT 3", "difficulty": "[bold]odd"},
    {"db_id": "gone", "question": "Four?", "SQL": "SELECT 4", "difficulty": "simple"},
]
LINES = "SELECT 'café'\n\nSELECT\t3\nSELECT 4\n"
BIRD = ["SELECT 'café'\t----- bird -----\tshop", 0, "SELECT\n3\t----- bird -----\tshop", "SELECT 4"]
SHUFFLED = "\n".join(json.dumps(QUESTIONS[at] | {"pred_sql": "SELECT 2"}) for at in (1, 0, 2, 3))
WITH_QUESTIONS = [[row["question"], sql or None] for row, sql in zip(QUESTIONS, BIRD, strict=True)]


def as_rows(ids, values=BIRD):
    return "\n".join(json.dumps({"task_id": i, "pred_sql": v}) for i, v in zip(ids, values, strict=True))


def as_json(keys, values=BIRD):
    return json.dumps(dict(zip(keys, values, strict=True)), ensure_ascii=False, indent=1)


@pytest.fixture
def run(shop, tmp_path):
    (tmp_path / "dev.json").write_text(json.dumps(QUESTIONS))
    for name, ids in (("named.json", "abcd"), ("numbered.json", "3210")):
        rows = [row | {"task_id": task_id} for row, task_id in zip(QUESTIONS, ids, strict=True)]
        (tmp_path / name).write_text(json.dumps(rows))
    for name in ("gold.sql", "gold.txt"):
        (tmp_path / name).write_text("".join(f"{row['SQL']}\t{row['db_id']}\n" for row in QUESTIONS))

    def run_on(content, *options, data=None):
        file, out = tmp_path / "predictions", tmp_path / "new" / "graded.jsonl"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        arguments = [file, "--databases", shop.parents[1], "--out", out, "--jobs", 1, *options]
        arguments += ["--data", tmp_path / data] if data else []
        result = CliRunner().invoke(app, ["grade", *map(str, arguments)], catch_exceptions=False)
        return list(map(json.loads, out.read_text().splitlines())), " ".join(result.output.split())

    return run_on


def test_pairs_keep_their_order_and_fields(run):
    answers = ["SELECT 1", "SELECT 2", "oops", ENDLESS, "DROP TABLE item", None, "SELECT '\ud83d'"]
    pairs = [
        {"db_id": "shop", "gold_sql": "SELECT 1", "pred_sql": sql, "mine": [n]}
        for n, sql in enumerate(answers)
    ]
    pairs.append({"db_id": "shop", "gold_sql": "SELECT nope", "pred_sql": "SELECT 1"})
    rows, printed = run("\n".join(map(json.dumps, pairs)), "--timeout", 0.1)
    assert [{key: row[key] for key in pair} for row, pair in zip(rows, pairs, strict=True)] == pairs
    assert " ".join(row["status"] for row in rows) == "ok ok error timeout refused no_sql error gold_error"
    assert [row["correct"] for row in rows] == [True] + [False] * 7
    assert rows[-1]["excluded"] == "gold_error: no such column: nope"
    assert "overall 1 12.50% of 8 14.29% of 7" in printed


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.replace("\n", "\r\n").encode("utf-16"),
        LINES.encode("utf-8-sig") + b"\n\n",
        "SELECT 'café'\tshop\n\tshop\n\nSELECT 3\tshop\nSELECT 4\tgone",
        "SELECT 'café'\tShop\n\nSELECT 3\t----- bird -----\tSHOP\nSELECT 4\n",
        "question\tprediction\nCafé?\tSELECT 'café'\ntwo\t\nReworded?\tSELECT 3\nFour?\tSELECT 4\n",
        as_json("0123"),
        as_json("3210", BIRD[::-1]).encode("utf-16"),
        as_json(["1471", "5", "90", "12"]),
        as_json("023", [BIRD[0], *BIRD[2:]]),
        json.dumps(BIRD),
        "// run 3\n" + as_json("0123"),
        '{"7": "SELECT \'café\'", "7": null, "8": "SELECT 3", "9": "SELECT 4"}',
        json.dumps(WITH_QUESTIONS),
        "\n".join(map(json.dumps, WITH_QUESTIONS)),
        as_json("0123", WITH_QUESTIONS),
        json.dumps([[sql or None] for sql in BIRD]),
        "\n".join(json.dumps({"pred_sql": sql}) for sql in BIRD),
        "id,Pred SQL\n0,SELECT 'café'\n1,\n2,SELECT 3\n3,SELECT 4\n",
    ],
    ids=lambda content: ascii(content[:24]),
)
def test_prediction_files_as_people_save_them(run, content):
    rows, printed = run(content, data="dev.json")
    assert [(row["status"], row["correct"]) for row in rows] == [
        ("ok", True),
        ("no_sql", False),
        ("ok", True),
        ("gold_error", False),
    ]
    assert "simple 1 33.33% of 3 50.00% of 2 [bold]odd 1 100.00% of 1" in printed
    assert "Excluded: 1 missing_database" in printed


@pytest.mark.parametrize(
    ("content", "data"),
    [
        (as_json("dcba", BIRD[::-1]), "named.json"),
        (as_json("dca", [BIRD[3], BIRD[2], BIRD[0]]), "named.json"),
        (as_json("dcba", [{"sql": sql} for sql in BIRD[::-1]]), "named.json"),
        (as_rows("dcba", BIRD[::-1]), "named.json"),
        ("id,prediction\nc,SELECT 3\nd,SELECT 4\na,SELECT 'café'\nb,\n", "named.json"),
        (as_rows([0, 1, 2, 3], BIRD[::-1]), "numbered.json"),
        (as_json("0123"), "numbered.json"),
        (as_json("0123"), "named.json"),
        (as_rows("wxyz"), "dev.json"),
    ],
    ids=range(9),
)
def test_predictions_go_by_task_id_in_any_order_where_they_name_one(run, content, data):
    rows, _ = run(content, data=data)
    assert [(row["pred_sql"] and row["pred_sql"][-1]) or None for row in rows] == ["'", None, "3", "4"]
    assert [row["correct"] for row in rows] == [True, False, True, False]


@pytest.mark.parametrize("name", ["gold.sql", "gold.txt"])
def test_the_gold_file_can_stand_for_the_questions(run, name):
    rows, printed = run(LINES, "--rule", "soft_f1", data=name)
    assert [row["reward"] for row in rows] == [1, 0, 1, 0]
    assert "soft F1" in printed


@pytest.mark.parametrize(
    ("content", "data", "message"),
    [
        ("SELECT 1\nSELECT 2\n", "dev.json", "has 2 predictions, but .*dev.json has 4 questions"),
        ("", "dev.json", "has 0 predictions"),
        ("{oops\n" * 4, "dev.json", "one of the columns pred_sql, predicted_sql, prediction\\. If"),
        (as_json("1230"), "dev.json", "key \"3\": the prediction is for 'shop', but question 3"),
        (SHUFFLED, "dev.json", "line 1: its `question` is in .*dev.json, but is not question 0"),
        (as_json("0123")[:-2], "dev.json", "not valid JSON: .* line 5"),
        (as_json("012x"), "dev.json", "'x' is no `task_id` of .*dev.json"),
        ("[" * 1_000_000, "dev.json", "nested deeper"),
        (json.dumps([*BIRD[:3], ["SELECT 4", "SELECT 5"]]), "dev.json", "item 4: .* not one query's text"),
        (as_json("0123", [*BIRD[:3], {"error": "timeout"}]), "dev.json", 'key "3": .*Write null'),
        (json.dumps([*BIRD[:3], 4]), "dev.json", "the prediction is 4, not"),
        ('{"db_id": "shop", "gold_sql": "SELECT 1", "pred_sql": [1]}', None, "line 1: the prediction is"),
        (json.dumps(WITH_QUESTIONS[::-1]), "dev.json", "its `question` is in .* but is not question 0"),
        ('{"a": "SELECT 1", "a": "SELECT 2"}', "named.json", "a second prediction for task 'a'"),
        (as_json("abcx"), "named.json", "'x' is no `task_id`"),
        (as_rows("abcx"), "named.json", "line 4: 'x' is no `task_id`"),
        (as_json("0123", ["SELECT 1"] * 4), "numbered.json", "could be positions or the task ids"),
        (as_json("0123"), None, "needs --data"),
        (LINES, None, "needs --data"),
        ('{"db_id": "shop", "pred_sql": "SELECT 1"}', None, "line 1: no .*`gold_sql`"),
        ('{"db_id": "gone", "gold_sql": "SELECT 1", "pred_sql": ""}', None, "Check --databases"),
        ("\n", None, "holds no predictions"),
    ],
    ids=range(22),
)
def test_a_file_that_does_not_fit_is_refused_with_the_cause(run, content, data, message):
    with pytest.raises(InputError, match=message):
        run(content, data=data)


def test_bad_options_are_named_and_no_input_is_overwritten(run, tmp_path):
    for options, message in [
        (["--timeout", 0], "--timeout"),
        (["--drop-distinct"], "--drop-distinct: applies only to the spider rule"),
        (["--out", tmp_path / "dev.json"], "would be overwritten"),
        (["--out", tmp_path], "not a regular file"),
    ]:
        with pytest.raises(InputError, match=message):
            run(LINES, *options, data="dev.json")


PIECES = [
    "{",
    "}",
    "[",
    "]",
    '"0"',
    '"1"',
    ":",
    ",",
    "0",
    "\n",
    "\t",
    "pred_sql",
    '"',
    "----- bird -----",
    "²",
]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.binary(max_size=30) | st.lists(st.sampled_from(PIECES), max_size=12).map(lambda p: "".join(p).encode())
)
def test_any_file_gives_answers_or_a_message(tmp_path, content):
    path = tmp_path / "predictions"
    path.write_bytes(content)
    try:
        assert len(read_answers(path, [sql_task("shop.db", "SELECT 1")] * 2)) == 2
    except InputError as error:
        assert str(path) in str(error)


def test_spider_dev_has_its_published_number_of_questions_at_each_level(shared_data):
    levels = Counter(
        spider_hardness(row["query"]) for row in json.loads((shared_data / "spider/dev.json").read_text())
    )
    assert levels == {"easy": 248, "medium": 446, "hard": 174, "extra": 166}


RAW = ["<think>SELECT 0</think>\n```sql\nSELECT 'café'\n```", "I cannot tell.", "Try: SELECT 3", "SELECT 4"]


@pytest.mark.parametrize(
    ("content", "data"),
    [
        (json.dumps(RAW), "gold.sql"),
        (as_json("abcd", RAW), "named.json"),
        (as_rows("abcd", RAW), "named.json"),
        (json.dumps([{"reply": text} for text in RAW]), "dev.json"),
        (json.dumps([{"task_id": "abcd"[at], "response": RAW[at]} for at in (3, 2, 0)]), "named.json"),
        (json.dumps([row | {"reply": text} for row, text in zip(QUESTIONS, RAW, strict=True)]), None),
    ],
)
def test_extract_finds_the_query_in_each_reply(run, content, data):
    rows, _ = run(content, "--extract", data=data)
    assert [row["pred_sql"] for row in rows] == ["SELECT 'café'", None, "SELECT 3", "SELECT 4"]
    assert [row["status"] for row in rows] == ["ok", "no_sql", "ok", "gold_error"]
    assert rows[0]["reply"] == RAW[0]


def test_extract_grades_every_choice_and_excludes_a_failed_request(run):
    choices = [{"message": {"content": f"```sql\nSELECT {n}\n```"}} for n in (2, 5)]
    batch = [
        {"custom_id": "b-0", "response": {"status_code": 200, "body": {"choices": choices}}, "error": None},
        {"custom_id": "a-0", "response": None, "error": {"message": "Expired"}},
    ]
    rows, printed = run(json.dumps(batch), "--extract", data="named.json")
    assert [(row["index"], row["correct"]) for row in rows[:3]] == [(0, False), (1, True), (1, False)]
    assert rows[0]["excluded"] == "failed_request: Expired"
    assert "overall 1 20.00% of 5 33.33% of 3" in printed
    with pytest.raises(InputError, match="needs --data"):
        run(json.dumps(batch), "--extract")
    with pytest.raises(InputError, match="cannot be lined up"):
        run(json.dumps(batch), "--extract", data="gold.sql")


def test_a_list_of_raw_replies_needs_extract_and_gives_a_line_each(run):
    content = json.dumps(QUESTIONS[1] | {"samples": ["SELECT 2", "SELECT 3"]})
    rows, _ = run(content, "--extract")
    assert [(row["correct"], "samples" in row) for row in rows] == [(True, False), (False, False)]
    with pytest.raises(InputError, match="add --extract"):
        run(content)
