import contextlib
import json
import sqlite3

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill.core.config.data import DataSource
from rollmill.core.plan import Plan
from rollmill.dag.files import Dag
from rollmill.environments.sql.lexer import one_line
from rollmill.report import Results
from support.project import question
from support.worked_run import finish, planner_alone


def written(config, name="round0/dev"):
    """Both files, parsed the way the official graders do it."""
    tree = Plan(config).tree(name)
    bird, spider = Dag(config).prediction_files(tree)
    entries = {key: line.split("\t----- bird -----\t") for key, line in json.loads(bird.read_bytes()).items()}
    with spider.open(encoding="utf-8") as lines:
        return entries, [line.strip().split("\t")[0] for line in lines]


def rows(sql):
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        return connection.execute(sql).fetchall()


def test_every_position_is_kept_and_one_without_an_answer_fails(worked):
    bird, spider = written(worked)
    assert list(bird) == ["0", "1", "2", "3"]
    assert list(bird.values()) == [[line, "shop"] for line in spider]
    assert spider[1] == "SELECT price FROM item WHERE id = 5"
    assert spider[2].startswith("SELECT name")
    for excluded_or_past_the_limit in (spider[0], spider[3]):
        with pytest.raises(sqlite3.OperationalError, match="syntax error"):
            rows(excluded_or_past_the_limit)


def test_the_files_hold_the_very_answers_that_the_summary_scored_ties_included(tmp_path):
    questions = [question(1) | {"question": f"Question {n}?", "task_id": f"{n:02}"} for n in range(30)]
    replies = [
        "SELECT 2.5",
        "SELECT 7",
        "SELECT 2.50",
        "SELECT oops",
        "SELECT 3 + 4",
        "SELECT oops",
        "SELECT 9",
    ]
    _, config = planner_alone(
        tmp_path, lambda _, seed: replies[seed % 7], questions, stage={"k": 12}, shards=2
    )
    voted = Results(finish(config).output).sql(
        "SELECT answer FROM scores JOIN grades ON sample_id = voted_id ORDER BY scores.task_id"
    )
    assert written(config)[1] == voted["answer"].to_list()
    assert {"SELECT 2.5", "SELECT 7"} <= set(voted["answer"]) and "SELECT oops" not in set(voted["answer"])


def test_awkward_answers(tmp_path):
    replies = ["SELECT 1, -- it's é\n\t'a\nb'", "DROP TABLE item", "SELECT '\t----- bird -----\t'"]
    questions = [question(1) | {"question": f"Case {n}?"} for n in range(3)]
    _, config = planner_alone(
        tmp_path, lambda prompt, _: f"```sql\n{replies[int(prompt.split('Case ')[1][0])]}\n```", questions
    )
    bird, spider = written(config)
    assert bird["0"][0] == replies[0]
    assert rows(spider[0]) == [(1, "a\nb")]
    assert "DROP" not in bird["1"][0] + spider[1]
    assert bird["2"][1] == "shop" and rows(bird["2"][0]) == rows(replies[2])


def test_each_file_of_a_split_gets_its_own_and_train_gets_none(worked):
    sources = tuple(DataSource(split="dev", path=path) for path in ("bird/dev.json", "spider/dev.json"))
    train, dev, _ = Plan(worked).trees
    assert len(set(Dag(worked.model_copy(update={"data": sources})).prediction_files(dev))) == 4
    assert Dag(worked).prediction_files(train) == []


AWKWARD = st.lists(st.sampled_from([*"a '\"`[];\n\r\t\f\u2028é", "--", "/*", "*/"])).map("".join)
GAPS = st.one_of(
    st.sampled_from([" ", "\n", "\r\n\t"]),
    AWKWARD.map(lambda text: "--" + text.replace("\n", "") + "\n"),
    AWKWARD.map(lambda text: "/*" + text.replace("*", "") + "*/"),
)


@given(st.lists(st.tuples(GAPS, AWKWARD, st.sampled_from("'\""), GAPS, AWKWARD), min_size=1, max_size=3))
def test_one_line_returns_what_the_query_did(columns):
    def quoted(text, mark):
        return mark + text.replace(mark, mark * 2) + mark

    sql = "SELECT" + ",".join(
        f"{before}{quoted(text, mark)}{after}AS {quoted('x' + name, mark)}"
        for before, text, mark, after, name in columns
    )
    flat = one_line(sql)
    assert flat.splitlines() == [flat] and "\t" not in flat
    assert rows(flat) == rows(sql)


@given(AWKWARD)
def test_even_broken_sql_fits_one_line(sql):
    assert len(one_line(sql).splitlines()) <= 1


def test_real_predictions_keep_their_words(shared_data):
    for line in (shared_data / "verdicts/bird_dev.jsonl").read_text(encoding="utf-8").split("\n")[:-1]:
        sql = json.loads(line)["pred_sql"]
        if "--" not in sql and "/*" not in sql and sql.count("'") % 2 == 0:
            assert one_line(sql).split() == sql.split()
