"""A row's own conversation: checked, put in the shape that chat templates take, and shown as text."""

import json
from collections.abc import Sequence
from typing import Any

from rollmill.core.errors import InputError, suggest
from rollmill.core.generation import Message
from rollmill.prompts.tools import Json, is_flat, joined_parts, reasoning_of
from rollmill.tasks.rows import conversation_in, is_blank, printed

ROLES = ("system", "developer", "user", "assistant", "tool")
_EXAMPLE = '[{"role": "user", "content": "Hello"}]'


def read_messages(value: object) -> list[Json]:
    """The same from every kind of file: no null fields, content as text, and arguments as objects."""
    if is_blank(value):
        return []
    if not isinstance(given := printed(value.strip()) if isinstance(value, str) else value, list):
        raise InputError(f"it should be a list of messages, such as {_EXAMPLE}, and is {value!r:.60}.")
    messages: list[Json] = []
    for number, message in enumerate(given, 1):
        try:
            messages.append(_message(message))
        except InputError as error:
            raise InputError(f"message {number}: {error}") from None
    return messages


def _message(given: object) -> Json:
    if not isinstance(given, dict) or not isinstance(role := given.get("role"), str):
        raise InputError(f"it should be an object with `role` and `content`, and is {given!r:.60}.")
    if role not in ROLES:
        raise InputError(f"no role is called {role!r:.40}. {suggest(role, ROLES)}")
    message = {"role": role, "content": ""} | _filled(given)
    if calls := _decoded(message.get("tool_calls")):
        if role != "assistant" or not isinstance(calls, list):
            raise InputError("`tool_calls` should be a list, in a message of the assistant's.")
        message["tool_calls"] = list(map(_call, calls))
    else:
        message.pop("tool_calls", None)  # some templates take an empty list for a call
        if given.get("content") is None:
            raise InputError("it has no `content`.")
    if isinstance(parts := message["content"], list) and all(isinstance(each, dict) for each in parts):
        message["content"] = joined_parts(parts)
    if not isinstance(message["content"], str):
        raise InputError(f"its `content` should be text, and is {parts!r:.60}.")
    return message


def _call(given: object) -> Json:
    call = _filled(given) if isinstance(given, dict) else {}
    function = call if is_flat(call) else call["function"]
    if not isinstance(name := function.get("name"), str):
        raise InputError(f"a tool call needs its function's `name`, and is {given!r:.60}.")
    if not isinstance(arguments := _decoded(function.get("arguments")) or {}, dict):
        raise InputError(f"the `arguments` of {name} should be a JSON object, and are {arguments!r:.60}.")
    identity = {"id": call["id"]} if "id" in call else {}
    return identity | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _filled(fields: Json) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _decoded(value: object) -> object:
    return printed(value) if isinstance(value, str) else value


def is_plain(messages: Sequence[Json]) -> bool:
    return all(len(message) == 2 for message in messages)


def readable(message: Json) -> Message:
    """With its reasoning and its calls written into its text."""
    calls = (
        f"{call['function']['name']}({json.dumps(call['function']['arguments'], ensure_ascii=False)})"
        for call in message.get("tool_calls", ())
    )
    parts = [(thought := reasoning_of(message)) and f"<think>{thought}</think>", message["content"], *calls]
    return Message(role=message["role"], content="\n".join(filter(None, parts)))


def transcript(value: object) -> object:
    """A conversation as one text. Any other value stays as it is."""
    if conversation_in(value) is None:
        return value
    shown = map(readable, read_messages(value))
    return "\n\n".join(f"{each['role'].capitalize()}: {each['content']}" for each in shown)
