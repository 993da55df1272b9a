"""An episode's turns as the messages that a chat template and a trainer read."""

import functools
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import zip_longest

from rollmill.core.errors import ConfigError, InputError
from rollmill.core.generation import Turn
from rollmill.prompts.calls import EXAMPLE, CallReader, ToolCall, call_reader
from rollmill.prompts.renderer import Renderer
from rollmill.prompts.replies import parse_reply
from rollmill.prompts.tools import Json

_ASKED = [{"role": "user", "content": "?"}]
_PROSE = "rollmill0prose"
_PROBE = ToolCall(EXAMPLE.name, {"text": "two short\nlines"})
_DESCRIPTION = "A tool of rollmill"
_TOOLS = [
    {
        "name": EXAMPLE.name,
        "description": _DESCRIPTION,
        "parameters": {"type": "object", "properties": {"text": {"type": "string", "description": "Any."}}},
    }
]


def reader_for(renderer: Renderer, tools: Iterable[str]) -> CallReader:
    """Reads calls of these tools as this model writes them."""
    return call_reader(_example(renderer), tuple(tools))


def messages_of(turns: Sequence[Turn], renderer: Renderer, opened_by: str, *, with_tools: bool) -> list[Json]:
    """With tools, each reply is in its parts, unless the template leaves calls to its text."""
    messages: list[Json] = []
    held_back: dict[str | None, Json] = {}
    for turn in turns:
        if turn.role == "assistant":
            message = _assistant(turn, renderer, opened_by, with_tools=with_tools)
            if len(calls := message.get("tool_calls", ())) > 1 and not takes_several_calls(renderer):
                held_back = {
                    call["id"]: {"role": "assistant", "content": "", "tool_calls": [call]}
                    for call in calls[1:]
                }
                message = {**message, "tool_calls": calls[:1]}
            messages.append(message)
        elif turn.role == "tool":
            messages += [held_back.pop(turn.call_id)] if turn.call_id in held_back else []
            messages.append(
                {"role": "tool", "name": turn.name, "tool_call_id": turn.call_id, "content": turn.content}
            )
        else:
            messages.append({"role": turn.role, "content": turn.content})
    return messages


def _assistant(turn: Turn, renderer: Renderer, opened_by: str, *, with_tools: bool) -> Json:
    has_channels = renderer.has_channels
    if not (has_channels or (with_tools and _writes_calls(renderer))):
        return {"role": "assistant", "content": turn.content}
    names = [each.name for each in turn.calls or ()]
    reply = parse_reply(turn.content, opened_by, reader_for(renderer, names) if with_tools else call_reader())
    content, reasoning = reply.prose if turn.calls else reply.content, reply.reasoning
    if turn.calls and (
        has_channels or _puts_prose_last(renderer)
    ):  # it has one place for all that comes before a call
        content, reasoning = "", "\n".join(filter(None, (reasoning, content)))
    message: dict[str, object] = {
        "role": "assistant",
        "content": renderer.defuse(content) if has_channels else content,
    }
    if reasoning:
        message["thinking" if has_channels else "reasoning_content"] = reasoning
    if turn.calls:
        message["tool_calls"] = [
            _call(each.call_id, each.name, json.loads(each.arguments)) for each in turn.calls
        ]
    return message


def _call(call_id: str, name: str, arguments: object) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def was_misread(turns: Sequence[Turn], opened_by: str, reader: CallReader) -> bool:
    """Whether a stored episode took a call for its answer, or ran one that is not whole."""
    for turn, following in zip_longest(turns, turns[1:]):
        if turn.role == "assistant" and turn.finish_reason == "stop":
            reply = parse_reply(turn.content, opened_by, reader)
            if turn.calls:
                ran = [(call.name, json.loads(call.arguments).keys()) for call in turn.calls]
                if reply.tries_a_call and ran != [(c.name, c.arguments.keys()) for c in reply.tool_calls]:
                    return True
            elif following is None and reply.tries_a_call:
                return True
    return False


def takes_several_calls(renderer: Renderer) -> bool:
    """Llama 3's template refuses a second call in a message, and gpt-oss's leaves it out."""
    try:
        return not renderer.has_template or len(_round_trip(renderer, 2)) == 2
    except InputError:
        return False


def check_tool_calls(key: str, renderer: Renderer) -> None:
    """The template must show the tools, and write or describe a call in a form that can be read back."""
    if not renderer.has_template:
        return
    origin = renderer.template(with_tools=True).origin
    try:
        prompt = renderer.render(_ASKED, _TOOLS)
        if _DESCRIPTION not in prompt:
            problem = f"{origin} does not show them to the model"
        elif not _writes_calls(renderer) and call_reader().start(prompt) is None:
            _written(renderer, [_PROBE])  # which raises the cause, if there is one
            problem = f"{origin} does not show how the model writes a call"
        elif _writes_calls(renderer) and _round_trip(renderer, 1) != [_PROBE]:
            problem = f"{origin} writes calls in a form that rollmill cannot parse"
        else:
            return
    except InputError as error:
        problem = str(error)
    raise ConfigError(
        f"{key}: this stage calls tools. {problem}. Use another model, or a `chat_template` for tools."
    )


def _written(renderer: Renderer, calls: Sequence[ToolCall], prose: str = "") -> str:
    """A reply with these calls, as the template writes it."""
    made = [_call(f"call0000{number}", call.name, call.arguments) for number, call in enumerate(calls)]
    return renderer.continuation(
        _ASKED, [{"role": "assistant", "content": prose, "tool_calls": made}], _TOOLS
    )


def _content(renderer: Renderer, calls: Sequence[ToolCall]) -> str:
    return parse_reply(_written(renderer, calls)).content


def _round_trip(renderer: Renderer, count: int) -> list[ToolCall]:
    reader = reader_for(renderer, [_PROBE.name])
    return parse_reply(_content(renderer, [_PROBE] * count), "", reader).tool_calls


@functools.lru_cache(maxsize=32)
def _example(renderer: Renderer) -> str:
    with suppress(InputError):
        return _content(renderer, [EXAMPLE]) if renderer.has_template else ""
    return ""


def _writes_calls(renderer: Renderer) -> bool:
    """SmolLM3's template does not: it prints a message's text, in which the calls must stay."""
    return not renderer.has_template or EXAMPLE.name in _example(renderer)


@functools.lru_cache(maxsize=32)
def _puts_prose_last(renderer: Renderer) -> bool:
    """Gemma 4's template takes a message's content for what the model said after the calls' results."""
    with suppress(InputError):
        return (
            renderer.has_template and _PROSE in _written(renderer, [_PROBE], _PROSE).partition(_PROBE.name)[2]
        )
    return False
