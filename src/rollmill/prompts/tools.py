"""Tool specs and messages, in the shape that an OpenAI-compatible server hands to a chat template."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rollmill.core.errors import InputError

Json = Mapping[str, Any]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
TEMPLATE_KWARGS = "chat_template_kwargs"  # as TRL names the column, and vLLM the field
EARLIER_THOUGHT = "earlier_thought"  # reasoning in an exported row that only rollmill shows to a template


def is_flat(spec: Json) -> bool:
    """True of a tool or a tool call whose fields are not nested under `function`."""
    return not isinstance(spec.get("function"), Mapping)


def served_tool(tool: Json) -> dict[str, Any]:
    """Nested, with keys in the server's order and a missing description or schema spelt as null."""
    function = tool if is_flat(tool) else tool["function"]
    if not isinstance(function.get("name"), str):
        raise InputError(f"A tool needs a `name`. This one has only: {', '.join(function) or 'nothing'}.")
    fields = {key: function.get(key) for key in ("name", "description", "parameters")}
    fields |= {key: function[key] for key in ("strict", "defer_loading") if function.get(key) is not None}
    return {"type": "function", "function": fields}


def tool_names(tools: Sequence[Json]) -> list[str]:
    return [served_tool(tool)["function"]["name"] for tool in tools]


def served_message(message: Json, *, keep_parts: bool) -> Json:
    """`keep_parts` is for templates that read content as a list of parts themselves."""
    if len(message) == 2 and isinstance(message.get("content"), str):
        return message
    served = {key: value for key, value in message.items() if value is not None}
    content = served.get("content", "")
    served["content"] = content if isinstance(content, str) or keep_parts else joined_parts(content)
    if served.pop("tool_calls", None):
        served["tool_calls"] = served_calls(message)
    if (reasoning := reasoning_of(message)) is not None:
        served |= dict.fromkeys(REASONING_FIELDS, reasoning)
    return served


def in_parts(message: Json) -> Json:
    """vLLM hands text over as a list of one part if the template can read that. Trainers do not."""
    content = message.get("content")
    if message["role"] == "tool" or not (content and isinstance(content, str)):
        return message
    return {**message, "content": [{"type": "text", "text": content}]}


def served_calls(message: Json) -> list[dict[str, Any]]:
    """Nested, with their arguments as objects."""
    return [_served_call(call) for call in message.get("tool_calls") or ()]


def with_call_ids(messages: Sequence[Json]) -> Iterator[Json]:
    """A chat API wants an id for each call, and each result to name it. Data sets often have none."""
    used, waiting = set[str](), list[tuple[str | None, str]]()  # each call's given id, and its own
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = []
            for given in (call.get("id") for call in calls):
                used.add(own := given if given and given not in used else f"call{len(used):05}")
                waiting.append((given, own))
            named = [{**call, "id": own} for call, (_, own) in zip(calls, waiting, strict=True)]
            yield {**message, "tool_calls": named}
        elif message["role"] == "tool" and waiting:
            answered = next((each for each in waiting if each[0] == message.get("tool_call_id")), waiting[0])
            waiting.remove(answered)
            yield {**message, "tool_call_id": answered[1]}
        else:
            yield message


def reasoning_of(message: Json) -> str | None:
    fields = (*REASONING_FIELDS, EARLIER_THOUGHT)
    return next((message[field] for field in fields if message.get(field) is not None), None)


def joined_parts(parts: Sequence[Json]) -> str:
    for part in parts:
        if not isinstance(part.get("text"), str):
            raise InputError(f"Only text can be rendered, not a content part of type {part.get('type')!r}.")
    return "\n".join(part["text"] for part in parts)


def _served_call(call: Json) -> dict[str, Any]:
    function = call if is_flat(call) else call["function"]
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        arguments = {}  # models write broken arguments, and vLLM carries on with none
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function.get("name"), "arguments": arguments}}
