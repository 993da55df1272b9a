import json
from contextlib import suppress

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollmill.core.errors import InputError
from rollmill.prompts.parity.comparison import extension_difference
from rollmill.prompts.parity.trace import read_conversations
from support.chats import DIALOGUE, FLAT_TOOL, QUESTION, renderer_of, said, with_template


def read(tmp_path, content):
    (tmp_path / "trace.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_conversations(tmp_path / "trace.jsonl")


def test_jsonl_as_people_save_it(tmp_path):
    rows = [{"messages": QUESTION}, {"messages": DIALOGUE, "tools": json.dumps([FLAT_TOOL])}]
    first, second = read(tmp_path, "\r\n\r\n".join(map(json.dumps, rows)).encode("utf-16"))
    assert (first.messages, first.tools) == (QUESTION, None)
    assert (second.label, second.tools) == ("line 3", [FLAT_TOOL])


@pytest.mark.parametrize(
    ("content", "count"),
    [
        (json.dumps(DIALOGUE, indent=1), 1),
        ("\n".join(map(json.dumps, DIALOGUE)), 1),
        (json.dumps({"history": DIALOGUE, "trajectory": [{"action": "ls"}]}), 1),
        (json.dumps({"instance_id": "a", "messages": json.dumps(DIALOGUE)}), 1),
        (json.dumps({"turns": DIALOGUE}), 1),
        (json.dumps([DIALOGUE, DIALOGUE]), 2),
        (f"{json.dumps(DIALOGUE)}\n" * 2, 2),
        (json.dumps({"data": [{"messages": DIALOGUE}] * 2}), 2),
        (pd.DataFrame({"messages": [json.dumps(DIALOGUE)] * 2, "tools": ""}).to_csv(), 2),
        (pd.DataFrame({"messages": [json.dumps(DIALOGUE)] * 2}).to_parquet(), 2),
    ],
    ids=range(10),
)
def test_traces_in_the_shapes_that_agents_save(tmp_path, content, count):
    assert [(each.messages, each.tools) for each in read(tmp_path, content)] == [(DIALOGUE, None)] * count


def test_each_branch_of_a_verifiers_trace_is_a_conversation(tmp_path):
    replies = [said("assistant", "One."), said("assistant", "Two.")]
    nodes = [{"message": QUESTION[0], "parent": None}, *({"message": each, "parent": 0} for each in replies)]
    unlinked = [{"message": message} for message in DIALOGUE]
    episode = {"traces": [{"nodes": nodes, "tools": [FLAT_TOOL]}, {"nodes": unlinked}]}
    found = read(tmp_path, json.dumps(episode, indent=2))
    assert [each.messages for each in found] == [[*QUESTION, replies[0]], [*QUESTION, replies[1]], DIALOGUE]
    assert [each.tools for each in found] == [[FLAT_TOOL], [FLAT_TOOL], None]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no conversation"),
        ('\n{"messages": [', "line 2: not valid JSON"),
        ('{"prompt": "hi"}', "expected `messages`"),
        ('{"messages": [{"content": "hi"}]}', "missing required field `role`"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "Only text"),
        ('{"messages": [{"role": "user", "content": "\\ud800"}]}', "surrogates"),
        ('{"messages": [{"role": "user"}], "tools": [{}]}', "needs a `name`"),
        ('{"nodes": [{"message": {"role": "user"}, "parent": 0}]}', "not an earlier node"),
        ("[" * 200 + "]" * 200, "limit of 100 levels"),
        ("[" * 100_000, "nested deeper"),
    ],
    ids=range(10),
)
def test_a_bad_trace_is_explained(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_any_trace_is_rendered_or_refused(tmp_path):
    renderer = renderer_of(with_template(tmp_path / "model", "qwen3"))
    keys = st.sampled_from(["name", "function", "arguments", "text", "type", "id", "parameters"])
    junk = st.recursive(
        st.sampled_from([None, 0, True, "", "{", "</think>", "ls"]),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=3),
        max_leaves=4,
    )
    call = st.fixed_dictionaries({"name": st.just("sh")}, optional={"arguments": junk, "id": junk})
    message = st.fixed_dictionaries(
        {"role": st.sampled_from(["system", "user", "assistant", "tool"])},
        optional={
            "content": st.text(max_size=4) | junk,
            "thinking": junk,
            "tool_calls": st.lists(call) | junk,
        },
    )

    @settings(max_examples=200)
    @given(st.lists(message, max_size=4), st.none() | st.lists(call, max_size=1) | junk)
    def survives(messages, tools):
        with suppress(InputError):
            (conversation,) = read(tmp_path, json.dumps({"messages": messages, "tools": tools}))
            assert conversation.messages == messages
            extension_difference(renderer, conversation)

    survives()
