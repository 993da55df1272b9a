"""An episode's turns as the messages that a chat template and a trainer read."""

import json
from collections.abc import Sequence

from rollmill.core.errors import ConfigError, InputError
from rollmill.core.generation import Turn
from rollmill.prompts.renderer import Renderer
from rollmill.prompts.replies import ToolCall, open_thought, parse_reply
from rollmill.prompts.tools import Json, served_tool

_PROBE = {"text": 'two "short"\nlines'}
_PROBE_SPEC = {
    "name": "probe",
    "description": "A tool of rollmill's.",
    "parameters": {"type": "object", "properties": {"text": {"type": "string", "description": "Any."}}},
}


def messages_of(turns: Sequence[Turn], renderer: Renderer, opened_by: str, *, with_tools: bool) -> list[Json]:
    """With tools, each reply is in its parts, as the template must write the calls itself."""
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
    if not (with_tools or has_channels):
        return {"role": "assistant", "content": turn.content}
    reply = parse_reply(turn.content, opened_by)
    content, reasoning = reply.prose if turn.calls else reply.content, reply.reasoning
    if has_channels and turn.calls:  # it has one place for all that comes before a call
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


def takes_several_calls(renderer: Renderer) -> bool:
    """Llama 3's template refuses a second call in a message, and gpt-oss's leaves it out."""
    try:
        return not renderer.has_template or len(_round_trip(renderer, 2)) == 2
    except InputError:
        return False


def check_tool_calls(key: str, renderer: Renderer) -> None:
    """The template must show the tools, and write a call in a form that `parse_reply` reads."""
    if not renderer.has_template:
        return
    origin, fix = (
        renderer.template(with_tools=True).origin,
        "Use another model, or a `chat_template` that does.",
    )
    try:
        shows = "rollmill's" in renderer.render([{"role": "user", "content": "?"}], [_PROBE_SPEC]).replace(
            "\\u0027", "'"
        )
        calls = _round_trip(renderer, 1)
    except InputError as error:
        raise ConfigError(f"{key}: this stage calls tools, and {error}. {fix}") from None
    if not shows:
        raise ConfigError(f"{key}: this stage calls tools. {origin} does not show them to the model. {fix}")
    if calls != [ToolCall("probe", _PROBE)]:
        raise ConfigError(
            f"{key}: this stage calls tools. {origin} writes calls in a form that rollmill cannot parse. It "
            "reads those of Qwen 2.5 to 3.5, Llama 3 and gpt-oss."
        )


def _round_trip(renderer: Renderer, count: int) -> list[ToolCall]:
    asked, tools = [{"role": "user", "content": "?"}], [served_tool(_PROBE_SPEC)]
    calls = [_call(f"call0000{number}", "probe", _PROBE) for number in range(count)]
    text = renderer.continuation(asked, [{"role": "assistant", "content": "", "tool_calls": calls}], tools)
    return parse_reply(text, open_thought(renderer.render(asked, tools))).tool_calls
