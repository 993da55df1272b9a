"""The layouts in which people keep replies, and how each row finds its task."""

import json

import pytest

from rollmill.core.errors import InputError
from rollmill.environments.sql.task import SqlTask
from rollmill.tasks.replies import StoredReply, match_replies, read_replies

A, B = StoredReply("a"), StoredReply("b")


def task(task_id, question, db_id="shop", **more):
    return SqlTask(task_id=task_id, split="train", family="sql", question=question, db_id=db_id, **more)


TASKS = [
    task("t-1", "One?"),
    task("t-2", "Two?"),
    task("t-3", "Two?", "zoo"),
    task("t-4", "Twice?"),
    task("t-5", "Twice?"),
    task("t-6", "Hinted?", evidence="x"),
    task("t-7", "Hinted?", evidence="y"),
]


@pytest.fixture
def read(tmp_path):
    def read(*rows):
        path = tmp_path / "replies"
        path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
        return read_replies(path)

    return read


def batch(*choices, status=200, **body):
    response = {"status_code": status, "request_id": "r", "body": body or {"choices": list(choices)}}
    return {"id": "batch_req_1", "custom_id": "t-1#0", "response": response, "error": None}


def chat(content, finish="stop", **more):
    return {"message": {"role": "assistant", "content": content, **more}, "finish_reason": finish}


def leaf(sample_id, text, **more):
    return {"steps": [{"sample_id": sample_id, "text": text, **more}, {"sample_id": "z", "text": "a fix"}]}


@pytest.mark.parametrize(
    ("row", "replies"),
    [
        ({"reply": "a", "pred_sql": "x", "error": "no such table"}, [A]),
        ({"reply": ""}, [StoredReply("")]),
        ({"reply": 144}, [StoredReply("144")]),
        ({"Response": "a", "reasoning": "hm", "finish_reason": "length"}, [StoredReply("a", "hm", "length")]),
        ({"samples": ["a", "a", {"text": "b"}], "sql": "gold"}, [A, A, B]),
        (
            {"replies": ["a", "b"], "finish_reasons": ["stop", "MAX_TOKENS"]},
            [A, StoredReply("b", "", "length")],
        ),
        ({"completion": [{"role": "assistant", "content": [{"type": "text", "text": "a"}]}]}, [A]),
        ({"planners": ["a", "a", "b", "b"], "predict_sqls": ["x"] * 4}, [A, B]),
        ({"trajectories": [leaf("0", "a"), leaf("0", "a"), leaf("1", "a"), leaf("2", "b")]}, [A, A, B]),
        (batch(chat("a"), chat("b", reasoning_content="hm")), [A, StoredReply("b", "hm")]),
        (batch({"text": "a", "finish_reason": "stop", "stop_reason": 151645}), [A]),
        (batch(chat(None, "length", reasoning="hm")), [StoredReply("", "hm", "length")]),
        (batch(chat("a"), status="200"), [A]),
        (batch(chat(None, refusal="a")), [A]),
        (
            batch(chat(None, "content_filter")),
            [StoredReply(fault="it ended with the reason 'content_filter'")],
        ),
        (batch(status=429, error={"message": "Slow down"}), [StoredReply(fault="status 429: Slow down")]),
        (
            {"response": None, "error": {"code": "batch_expired", "message": "Late"}},
            [StoredReply(fault="Late")],
        ),
        (
            {"response": {"status_code": 400, "body": None}, "error": "Too long"},
            [StoredReply(fault="Too long")],
        ),
        ({"reply": "", "error": "timeout"}, [StoredReply(fault="timeout")]),
        ({"replies": ["a", None]}, [A, StoredReply(fault="the reply is null")]),
    ],
)
def test_each_layout_gives_its_replies(read, row, replies):
    assert read(row)[0].replies == replies


def test_a_table_may_hold_a_list_in_a_cell(read):
    assert read("SqlTask ID;Samples", "t-1;['a', 'b']")[0].replies == [A, B]


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ("", "holds no replies"),
        ({"task_id": "t-1", "answer": "a"}, "line 1: no `reply`. The row has: 'task_id, answer'"),
        ({"response": "a", "completion": "b"}, "could be the reply"),
        ({"custom_id": "t-1", "body": {"messages": []}}, "a batch's request, not its result"),
        (batch(output=[]), "no `choices`"),
        ({"replies": ["a"], "finish_reason": ["stop", "stop"]}, "has 1 items, but `finish_reason` has 2"),
        ({"reply": [{"role": "user", "content": "?"}]}, "is a conversation"),
        ({"replies": [{"sql": "a"}]}, "has no `text` or `content`"),
        ({"trajectories": [{"plan": "a"}]}, "are not rollmill's"),
        ({"trajectories": [leaf("0", "a", turns=[])]}, "many turns"),
        ({"reply": "\ud83d"}, "half of a character"),
        ({"task_id": "gone", "reply": "a"}, "no other row finds its task either"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(read, row, complaint):
    with pytest.raises(InputError, match=complaint):
        match_replies(read(row), TASKS)


@pytest.mark.parametrize(
    ("names", "found"),
    [
        ({"task_id": "t-2"}, "t-2"),
        ({"id": "t-2"}, "t-2"),
        ({"custom_id": "t-2"}, "t-2"),
        ({"custom_id": "t-2-11"}, "t-2"),
        ({"question": " two ", "db_id": "Zoo", "id": "t-1"}, "t-3"),
        ({"question": "Two?", "db_path": "C:\\data\\zoo\\zoo.sqlite", "task_id": "of another split"}, "t-3"),
        ({"question": "Hinted?", "evidence": "y"}, "t-7"),
        ({"task_id": "t-2-11"}, "no task has the id 't-2-11'"),
        ({"question": "Two?"}, "its question fits both 't-2' and 't-3'"),
        ({"question": "One?", "db_id": "zoo"}, "no task asks 'One?' of 'zoo'"),
        ({"task_id": "t-2", "question": "One?"}, "its id is 't-2', but its question is that of 't-1'"),
        ({"task_id": "t-2", "db_id": "zoo"}, "it is about 'zoo', but 't-2' is about 'shop'"),
        ({}, "it names no task"),
    ],
)
def test_a_row_finds_its_task_or_is_listed(read, names, found):
    matches = match_replies(read({"task_id": "t-1", "reply": "a"}, names | {"reply": "b"}), TASKS)
    assert [*matches.rows, *(each.reason for each in matches.unused)] == ["t-1", found]


def test_tasks_that_ask_the_same_take_rows_in_turn(read):
    matches = match_replies(read(*({"question": "Twice?", "reply": text} for text in "abc")), TASKS)
    dealt = {name: [row.replies[0].text for row in rows] for name, rows in matches.rows.items()}
    assert dealt == {"t-4": ["a", "c"], "t-5": ["b"]}
