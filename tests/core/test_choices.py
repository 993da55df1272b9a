"""Replies in the shapes that providers send."""

import json

import msgspec
import pytest

from rollmill.core.choices import Choice, read_choice
from rollmill.prompts.replies import ToolCall, parse_reply

SPELLINGS = {
    "stop": "stop STOP eos eos_token end_turn stop_sequence tool_calls tool_use function_call COMPLETE word",
    "length": "length MAX_TOKENS max_output_tokens model_length model_context_window_exceeded incomplete",
    "content_filter": "content_filter content_filter:PROHIBITED_CONTENT refusal sensitive SAFETY RECITATION "
    "guardrail_intervened ERROR_TOXIC",
    None: "abort error network_error insufficient_system_resource cancelled timeout",
}


@pytest.mark.parametrize(("meaning", "spellings"), SPELLINGS.items())
def test_each_spelling_of_a_finish_reason_is_known(meaning, spellings):
    for spelling in spellings.split():
        choice = read_choice({"text": "4", "finish_reason": spelling})
        assert (None if choice.failure else choice.finish_reason, choice.unknown_reason) == (meaning, None)


def test_a_reply_with_an_unknown_reason_is_kept_but_not_taken_to_be_whole():
    assert read_choice({"text": "4", "finish_reason": "OTHER"}) == Choice("4", "", "length", None, "OTHER")


@pytest.mark.parametrize(
    ("given", "text", "reason"),
    [
        ({"content": "4", "reasoning_content": "Hm."}, "<think>\nHm.\n</think>\n\n4", "stop"),
        ({"content": "4", "reasoning": "\nHm.\n"}, "<think>\nHm.\n</think>\n\n4", "stop"),
        ({"content": [{"thinking": [{"text": "Hm"}]}, {"text": "4"}]}, "<think>\nHm\n</think>\n\n4", "stop"),
        ({"content": None, "reasoning": "Hm", "finish_reason": "length"}, "<think>\nHm", "length"),
        ({"content": None, "reasoning_content": "40", "finish_reason": "stop"}, "40", "stop"),
        ({"content": "", "finish_reason": "length"}, "", "length"),
        (
            {"content": "4 E 5", "reasoning": "E", "finish_reason": "length"},
            "<think>\nE\n</think>\n\n4 ",
            "stop",
        ),
        ({"content": "Half a", "finish_reason": "content_filter"}, "", "content_filter"),
        ({"content": None, "refusal": "I cannot help."}, "", "content_filter"),
        ({"content": "é \ud83d", "finish_reason": "length"}, "é \ufffd", "length"),
        ({"content": [{"type": "text", "text": "4"}], "stop_reason": "max_tokens"}, "4", "length"),
        ({"text": "4", "finish_reason": "stop", "stop_reason": "error"}, "4", "stop"),
    ],
)
def test_a_message_becomes_one_text(given, text, reason):
    for shape in (given, given | {"message": given}):
        choice = read_choice(shape, stops=["E"])
        assert (choice.text, choice.finish_reason, choice.failure) == (text, reason, None)


TRICKY = {"text": "é </tool_call> <function=x>"}


@pytest.mark.parametrize(
    "message",
    [
        {"tool_calls": [{"function": {"name": "say", "arguments": json.dumps(TRICKY)}}]},
        {"function_call": {"name": "say", "arguments": TRICKY}},
        {"content": [{"type": "tool_use", "name": "say", "input": TRICKY}]},
    ],
)
def test_a_call_is_written_as_the_reply_parser_reads_it(message):
    assert parse_reply(read_choice({"message": message}).text).tool_calls == [ToolCall("say", TRICKY)]


@pytest.mark.parametrize(
    "given",
    [
        {"finish_reason": "function_call_filter: MALFORMED_FUNCTION_CALL", "message": {"role": "assistant"}},
        {"finish_reason": "error", "native_finish_reason": "MALFORMED_FUNCTION_CALL", "message": {}},
        {"tool_calls": [{"function": {"name": "say", "arguments": "{oops"}}]},
        {"tool_calls": [{"function": {"name": "say", "arguments": '{"text": "a", "text": "b"}'}}]},
        {"finish_reason": "UNEXPECTED_TOOL_CALL", "message": {"content": "It is 40."}},
        {"tool_calls": [{"function": {"name": "say", "arguments": '{"text": "\ud83d"}'}}]},
    ],
)
def test_a_malformed_call_is_the_models_mistake(given):
    choice = read_choice(given)
    reply = parse_reply(choice.text.encode().decode())
    assert (choice.failure, choice.finish_reason) == (None, "stop")
    assert reply.tries_a_call and not reply.tool_calls and not reply.prose


def test_what_holds_no_reply_is_no_outcome():
    assert "null" in read_choice({"message": {"content": None}}).failure
    assert "Upstream" in read_choice({"text": "", "error": {"message": "Upstream is down"}}).failure
    with pytest.raises(msgspec.ValidationError):
        read_choice({"text": ["4"]})
