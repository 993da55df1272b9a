"""The layouts in which people keep replies, and how each row finds its task."""

import json

import pytest

from rollmill.core.choices import Choice
from rollmill.core.config.models import Model
from rollmill.core.errors import InputError
from rollmill.environments.sql.task import SqlTask
from rollmill.tasks.matching import match_replies
from rollmill.tasks.replies import read_replies

A, B = Choice("a"), Choice("b")
CUT, REFUSED = Choice("a", "", "length"), Choice(finish_reason="content_filter")
CALL = '\n<tool_call>\n{"name": "run", "arguments": {"sql": "a"}}\n</tool_call>'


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
    def read(*rows, **fields):
        path = tmp_path / "replies"
        path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
        return read_replies(Model(engine="replay", path=path, fields=fields or None))

    return read


def batch(*choices, status=200, **body):
    response = {"status_code": status, "request_id": "r", "body": body or {"choices": list(choices)}}
    return {"id": "batch_req_1", "custom_id": "t-1#0", "response": response, "error": None}


def chat(content, finish="stop", **more):
    return {"message": {"role": "assistant", "content": content, **more}, "finish_reason": finish}


def claude(reason):
    blocks = [{"type": "thinking", "thinking": "hm", "signature": "x"}, {"type": "text", "text": "a"}]
    message = {"type": "message", "role": "assistant", "content": blocks, "stop_reason": reason}
    return {"custom_id": "t-1", "result": {"type": "succeeded", "message": message}}


ERROR = {"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}
ERRORED = {"custom_id": "t-1", "result": {"type": "errored", "error": ERROR}}
SUMMARY = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]}
SAID = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "a"}]}


def leaf(sample_id, text, **more):
    return {"steps": [{"sample_id": sample_id, "text": text, **more}, {"sample_id": "z", "text": "a fix"}]}


@pytest.mark.parametrize(
    ("row", "replies"),
    [
        ({"reply": "a", "pred_sql": "x", "error": "no such table"}, [A]),
        ({"reply": ""}, [Choice("")]),
        ({"reply": 144}, [Choice("144")]),
        ({"Response": "a", "reasoning": "hm", "finish_reason": "length"}, [Choice("a", "hm", "length")]),
        ({"samples": ["a", "a", {"text": "b"}], "sql": "gold"}, [A, A, B]),
        (
            {"replies": ["a", "b"], "finish_reasons": ["stop", "MAX_TOKENS"]},
            [A, Choice("b", "", "length")],
        ),
        ({"completion": [{"role": "assistant", "content": [{"type": "text", "text": "a"}]}]}, [A]),
        ({"planners": ["a", "a", "b", "b"], "predict_sqls": ["x"] * 4}, [A, B]),
        ({"trajectories": [leaf("0", "a"), leaf("0", "a"), leaf("1", "a"), leaf("2", "b")]}, [A, A, B]),
        (batch(chat("a"), chat("b", reasoning_content="hm")), [A, Choice("b", "hm")]),
        (batch({"text": "a", "finish_reason": "stop", "stop_reason": 151645}), [A]),
        (batch(chat(None, "length", reasoning="hm")), [Choice("", "hm", "length")]),
        (batch(chat("a"), status="200"), [A]),
        (batch(chat(None, refusal="a"), chat("a", "content_filter")), [REFUSED] * 2),
        (batch(status=400, error={"code": "content_filter"}), [REFUSED]),
        (batch(chat("a", "abort")), [Choice(failure="it ended with the reason 'abort'")]),
        (
            batch(chat(None, tool_calls=[{"function": {"name": "run", "arguments": '{"sql": "a"}'}}])),
            [Choice(CALL)],
        ),
        (batch(output=[SUMMARY, SAID]), [Choice("a", "hm")]),
        (
            batch(output=[{"type": "function_call", "name": "run", "arguments": '{"sql": "a"}'}]),
            [Choice(CALL)],
        ),
        (batch(output=[SAID], incomplete_details={"reason": "max_output_tokens"}), [CUT]),
        ({"response": {"object": "response", "status": "completed", "output": [SAID]}}, [A]),
        (claude("max_tokens"), [Choice("a", "hm", "length")]),
        (claude("refusal"), [REFUSED]),
        (ERRORED, [Choice(failure="Busy")]),
        ({"custom_id": "t-1", "result": {"type": "expired"}}, [Choice(failure="the request was expired")]),
        ({"reply": claude("")["result"]["message"]["content"]}, [Choice("a", "hm")]),
        ({"response": "a", "done": True, "done_reason": "length"}, [CUT]),
        ({"text": "a", "meta_info": {"finish_reason": {"type": "length", "length": 9}}}, [CUT]),
        ({"reply": "a", "truncated": True}, [CUT]),
        ({"reply": "a\ud83d"}, [Choice("a\ufffd")]),
        ({"output": "a", "answer": "x", "expected_output": "x", "output_tokens": 1, "model": "x"}, [A]),
        ({"response": "a", "prediction": "a", "pred_sql": "a;", "text": "Why?"}, [A]),
        (batch(status=429, error={"message": "Slow down"}), [Choice(failure="status 429: Slow down")]),
        (
            {"response": None, "error": {"code": "batch_expired", "message": "Late"}},
            [Choice(failure="Late")],
        ),
        (
            {"response": {"status_code": 400, "body": None}, "error": "Too long"},
            [Choice(failure="Too long")],
        ),
        ({"reply": "", "error": "timeout"}, [Choice(failure="timeout")]),
        ({"replies": ["a", None]}, [A, Choice(failure="the reply is null")]),
    ],
)
def test_each_layout_gives_its_replies(read, row, replies):
    assert read(row)[0].replies == replies


def test_settings_and_counts_beside_a_reply_are_no_part_of_it(read):
    beside = [{"thinking": True}, {"reasoning": {"effort": "low"}}, {"reasoning": "high"}]
    beside += [{"n_generations": 8}, {"tokens_generated": 57}]
    assert [row.replies for row in read(*({"response": "a"} | each for each in beside))] == [[A]] * 5
    assert read("task_id,reply,thinking", "t-1,a,False")[0].replies == [A]


def test_a_table_may_hold_a_list_in_a_cell(read):
    assert read("SqlTask ID;Samples", "t-1;['a', 'b']")[0].replies == [A, B]


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ("", "holds no replies"),
        ({"task_id": "t-1", "answer": "a"}, "line 1: no `reply`. The row has: 'task_id, answer'"),
        ({"response": "a", "completion": "b"}, "could be the reply"),
        ({"custom_id": "t-1", "body": {"messages": []}}, "a batch's request, not its result"),
        ({"output": "gold", "predict": "b"}, "`output` or `predict` could be the reply"),
        ({"text": "Why?", "generated_code": "b"}, "`text` or `generated_code` could be the reply"),
        ({"Response": "gold", "GPT4 Output": "b"}, "`Response` or `GPT4 Output` could be the reply"),
        ({"resps": [[["-2.0", "False"]], [["-0.2", "True"]]]}, "should be text"),
        ({"reply": "a", "finish_reason": True}, "its finish reason is True"),
        (batch(candidates=[]), "neither `choices` nor an `output`"),
        (batch(output=["a"]), "not that of OpenAI's Responses API"),
        ({"replies": ["a"], "finish_reason": ["stop", "stop"]}, "has 1 items, but `finish_reason` has 2"),
        ({"reply": [{"role": "user", "content": "?"}]}, "is a conversation"),
        ({"replies": [{"sql": "a"}]}, "has no `text` or `content`"),
        ({"trajectories": [{"plan": "a"}]}, "are not rollmill's"),
        ({"trajectories": [leaf("0", "a", turns=[])]}, "many turns"),
        ({"task_id": "gone", "reply": "a"}, "no other row finds its task either"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(read, row, complaint):
    with pytest.raises(InputError, match=complaint):
        match_replies(read(row), TASKS)


@pytest.mark.parametrize(
    ("names", "outcome"),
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
def test_a_row_finds_its_task_or_is_listed(read, names, outcome):
    matches = match_replies(read({"task_id": "t-1", "reply": "a"}, names | {"reply": "b"}), TASKS)
    assert [*matches.rows, *(each.reason for each in matches.unused)] == ["t-1", outcome]


def test_tasks_that_ask_the_same_take_rows_in_turn(read):
    matches = match_replies(read(*({"question": "Twice?", "reply": text} for text in "abc")), TASKS)
    dealt = {name: [row.replies[0].content for row in rows] for name, rows in matches.rows.items()}
    assert dealt == {"t-4": ["a", "c"], "t-5": ["b"]}


def found(rows, tasks=TASKS):
    matches = match_replies(rows, tasks)
    replies = {name: [each for row in own for each in row.replies] for name, own in matches.rows.items()}
    return replies, [each.reason for each in matches.unused]


def test_numbered_requests_are_put_in_order(read):
    rows = read(*({"custom_id": f"t-1#{number}", "reply": number} for number in (10, 2, 0)))
    assert found(rows)[0] == {"t-1": [Choice("0"), Choice("2"), Choice("10")]}


@pytest.mark.parametrize(
    ("row", "fields", "replies"),
    [
        ({"id": 7, "key": "t-1", "output": "x", "predict": "a"}, {"task_id": "key", "reply": "predict"}, [A]),
        ({"task_id": "t-1", "reply": "a", "why": {"it": "LIMIT"}}, {"finish_reason": "why.it"}, [CUT]),
        (batch(chat("a", "length")), {"reply": "response.body.choices.0.message.content"}, [CUT]),
        (batch(chat("a")), {"task_id": "custom_id"}, [A]),
        (claude("end_turn"), {"reply": "result.message.content"}, [Choice("a", "hm")]),
        ("Key;Said\nt-1;a", {"task_id": "key", "reply": "said"}, [A]),
    ],
)
def test_fields_name_a_files_own_columns(read, row, fields, replies):
    assert found(read(row, **fields)) == ({"t-1": replies}, [])


def test_a_field_that_no_row_has_is_refused(read):
    with pytest.raises(InputError, match=r"takes `reply` from 'out\.txt', which no row has.*out\.text"):
        read({"out": {"text": "a"}}, reply="out.txt")


@pytest.mark.parametrize("fields", [{}, {"reply": "resps"}, {"reply": "resps.0"}])
def test_lm_evals_samples_count_once_however_many_filters_log_them(read, fields):
    row = {
        "doc_id": 0,
        "doc": {"text": "One?"},
        "target": "x",
        "resps": [["a", "b"]],
        "filtered_resps": ["x"],
    }
    rows = read(row | {"filter": "strict"}, row | {"filter": "flexible"}, question="doc.text", **fields)
    assert found(rows) == ({"t-1": [A, B]}, [])


def test_verls_dump_holds_the_question_within_a_prompt(read):
    tasks = [
        task("short", "What is 2 + 2"),
        task("long", "Ann has 2. What is 2 + 2"),
        task("far", "How far is it?"),
    ]
    asked = [
        "What is  2 + 2",
        "Ann has 2. What is 2 + 2",
        "What is 2 + 25",
        "How far is it? 3\nWhat is 2 + 2",
    ]
    prompts = [f"system\nBe brief.\nuser\n{each} Think first.\nassistant\n" for each in asked]
    rows = [{"input": each, "output": "a", "gts": "4", "score": 0.0, "step": 1} for each in prompts]
    replies, (unasked, two) = found(read(*rows, question="input"), tasks)
    assert replies == {"short": [A], "long": [A]}
    assert unasked.startswith("no task asks")
    assert two == "its prompt holds the questions of both 'far' and 'short'"


def test_an_unknown_finish_reason_is_named(read, capsys):
    match_replies(read({"task_id": "t-1", "reply": "a", "finish_reason": "pause_turn"}), TASKS).report("file")
    assert "1 replies count as cut off, as their finish reason is 'pause_turn'" in capsys.readouterr().err
