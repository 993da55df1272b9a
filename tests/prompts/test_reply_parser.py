import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill import extract_sql
from rollmill.prompts.replies import Reply, ToolCall, open_thought, parse_reply
from support.chats import NESTED_TOOL, QUESTION, renderer_of, said, tool_use, with_template

CASES = [json.loads(line) for line in Path(__file__).with_name("replies.jsonl").read_text().splitlines()]
OPENING = ["deepseek_r1_distill", "qwen3_5_think", "qwen3_thinking_2507", "glm4_7", "olmo3_think"]
NOT_OPENING = ["qwen3", "qwen3_5_nothink", "deepseekv3_v5", "gemma4_v10", "gptoss", "llama3_1", "qwen2_5"]
SHOWING_THOUGHTS = [
    "qwen3",
    "qwen3_5_think",
    "glm4_7",
    "nemotron_3_nano",
    "gptoss",
    "muse_glimmer",
    "inkling",
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["case"])
def test_each_family_gives_its_answer(case):
    reply = parse_reply(case["reply"], open_thought(f"<|assistant|>{case['prompt_ends']}"))
    assert extract_sql(reply.content) == case["answer"]
    assert reply.unfinished == (case["finish_reason"] == "length")
    if not (case["prompt_ends"] and reply.unfinished):
        assert extract_sql(case["reply"]) == case["answer"]


@pytest.mark.parametrize("name", OPENING + NOT_OPENING)
def test_real_templates_show_whether_they_open_a_thought(tmp_path, name):
    prompt = renderer_of(with_template(tmp_path, name)).render([said("user", "What is <think>")])
    assert open_thought(prompt) == "<think>" * (name in OPENING)


@pytest.mark.parametrize("name", SHOWING_THOUGHTS)
def test_a_reply_as_its_own_template_writes_it_is_split_whole_or_cut_off(tmp_path, name):
    renderer, thought = renderer_of(with_template(tmp_path, name)), "Try\n```sql\nSELECT 0\n```\nbut no."
    message = said("assistant", "SELECT 1", reasoning_content=thought, thinking=thought)
    prompt = renderer.render(QUESTION)
    whole = renderer.render([*QUESTION, message], add_generation_prompt=False)
    text = whole.removeprefix(prompt)
    assert text != whole
    reply = parse_reply(text, open_thought(prompt))
    assert (reply.reasoning, reply.content.strip(), reply.unfinished) == (thought, "SELECT 1", False)
    cut = parse_reply(text[: text.index(" no.")], open_thought(prompt))
    assert (cut.content, cut.unfinished) == ("", True)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_coder", "qwen3_5_think", "gptoss"])
def test_tool_calls_are_read_as_real_templates_write_them(tmp_path, name):
    renderer, arguments = renderer_of(with_template(tmp_path, name)), {"command": 'SELECT "a"\nFROM t'}
    prompt = renderer.render(QUESTION, [NESTED_TOOL])
    whole = renderer.render(tool_use(arguments)[:2], [NESTED_TOOL], add_generation_prompt=False)
    reply = parse_reply(whole.removeprefix(prompt), open_thought(prompt))
    assert reply.tool_calls == [ToolCall("bash", arguments)]
    assert extract_sql(reply.content.replace("command", "sql")) == arguments["command"]


@pytest.mark.parametrize("text", ["<tool_call>{broken</tool_call>", "<tool_call>[1]", "<tool_call>" * 999])
def test_a_broken_call_is_no_call(text):
    assert Reply(text).tool_calls == []


@pytest.mark.parametrize(
    ("text", "opened_by", "reply"),
    [
        ("a</think>\nb<think>c", "", Reply("b", "a\nc", unfinished=True)),
        ("<think>a</think>b", "<think>", Reply("b", "<think>a")),
        ("End with `</think>`, then", "<think>", Reply("", "End with `</think>`, then", unfinished=True)),
        ("```sql\nSELECT 0\n</think>```sql\n1\n```", "", Reply("```sql\n1\n```", "```sql\nSELECT 0")),
        ("<answer>0</answer> or", "<think>", Reply("", "<answer>0</answer> or", unfinished=True)),
        ("SELECT 0 goes in <think>. So</think>", "", Reply("", "SELECT 0 goes in <think>. So")),
        ("Use </think> tags. SELECT 0", "<think>", Reply("", "Use </think> tags. SELECT 0", unfinished=True)),
        ("a</think>No <think> tags: SELECT 1", "<think>", Reply("No <think> tags: SELECT 1", "a")),
        ("<|begin_of_thought|>SELECT 0", "", Reply("", "SELECT 0", unfinished=True)),
        ("a<|end_of_thought|><|begin_of_solution|>b<|end_of_solution|>", "", Reply("b", "a")),
        ("<|channel|>final <|constrain|>sql<|message|>SELECT 1", "", Reply("SELECT 1")),
        ("analysisHm.assistantfinalSELECT 1", "", Reply("SELECT 1", "Hm.")),
        ("analysisHm, SELECT 0", "", Reply("", "Hm, SELECT 0", unfinished=True)),
        ("analysis: SELECT [think] FROM t\n", "", Reply("analysis: SELECT [think] FROM t\n")),
    ],
)
def test_awkward_marks(text, opened_by, reply):
    assert parse_reply(text, opened_by) == reply


@given(st.text(st.characters(exclude_characters="<[◁")))
def test_a_reply_without_marks_is_unchanged_or_wholly_a_thought(text):
    assert parse_reply(text) == Reply(text)
    assert parse_reply(text, "<think>") == Reply("", text.strip(), unfinished=True)


@pytest.mark.parametrize(
    "unit",
    [
        *("<think>", "</think>", "'<think>' ", "```</think>", '{"a":'),
        *("<function=f>", "<function=", "<function=f><parameter=p>"),
    ],
)
def test_a_long_degenerate_reply_is_read(unit):
    assert extract_sql(unit * 10_000) is None


@pytest.mark.parametrize(
    ("text", "command"),
    [
        (' to=functions.bash<|channel|>commentary <|constrain|>json<|message|>{"command": "ls"}', "ls"),
        (
            '<|channel|>commentary to=functions.bash <|constrain|>json<|message|>{"command": "ls"}<|call|>',
            "ls",
        ),
        (
            "<function=bash>\n<parameter=command>\ngrep </think> .\n</parameter>\n</function>",
            "grep </think> .",
        ),
        ("<function=bash>\n<parameter=command>\nls\n</parameter>\n</function><function=bash>", None),
        ('<|python_tag|>{"name": "bash", "parameters": {"command": "ls"}}', "ls"),
        ('{"name": "bash", "parameters": {"command": ls}}', None),
    ],
)
def test_calls_as_models_really_write_them(text, command):
    reply = parse_reply(text)
    assert reply.tries_a_call and not reply.prose
    assert reply.tool_calls == ([ToolCall("bash", {"command": command})] if command else [])
