"""Tool specs and messages, in the shape that an OpenAI-compatible server hands to a chat template."""

import json
from collections.abc import Mapping
from typing import Any

from rollmill.core.errors import InputError

Json = Mapping[str, Any]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def is_flat(spec: Json) -> bool:
    """True of a tool or a tool call whose fields are not nested under `function`."""
    return not isinstance(spec.get("function"), Mapping)


def served_tool(tool: Json) -> dict[str, Any]:
    """Nested, with keys in the server's order and a missing description or schema spelt as null."""
    function = tool if is_flat(tool) else tool["function"]
    if not isinstance(function.get("name"), str):
        raise InputError(f"A tool needs a `name`. This one has only: {', '.join(function) or 'nothing'}.")
    fields = {key: function.get(key) for key in ("name", "description", "parameters")}
    if function.get("strict") is not None:
        fields["strict"] = function["strict"]
    return {"type": "function", "function": fields}


def served_message(message: Json, *, keep_parts: bool) -> Json:
    """`keep_parts` is for templates that read content as a list of parts themselves."""
    if len(message) == 2 and isinstance(message.get("content"), str):
        return message
    served = {key: value for key, value in message.items() if value is not None}
    content = served.get("content", "")
    served["content"] = content if isinstance(content, str) or keep_parts else joined_parts(content)
    if calls := served.pop("tool_calls", None):
        served["tool_calls"] = [_served_call(call) for call in calls]
    if (reasoning := reasoning_of(message)) is not None:
        served |= dict.fromkeys(REASONING_FIELDS, reasoning)
    return served


def reasoning_of(message: Json) -> str | None:
    return next((message[field] for field in REASONING_FIELDS if message.get(field) is not None), None)


def joined_parts(parts: list[Json]) -> str:
    for part in parts:
        if not isinstance(part.get("text"), str):
            raise InputError(f"Only text can be rendered, not a content part of type {part.get('type')!r}.")
    return "\n".join(part["text"] for part in parts)


def _served_call(call: Json) -> dict[str, Any]:
    function = call if is_flat(call) else call["function"]
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            raise InputError(f"The arguments of a call to {function.get('name')!r} are not JSON.") from None
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function.get("name"), "arguments": arguments}}
