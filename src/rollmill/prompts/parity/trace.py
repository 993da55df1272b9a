"""Conversations to check: JSONL rows of `messages` and `tools`, or verifiers' trace files."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from rollmill.core.errors import InputError
from rollmill.core.text import read_text
from rollmill.prompts.renderer import Renderer
from rollmill.prompts.tools import Json, joined_parts, served_tool

MAX_FILE_BYTES = 1 << 30
MAX_DEPTH = 100

_NOT_BLANK = re.compile(r"\S")


@dataclass(frozen=True)
class Conversation:
    label: str  # where it came from
    messages: list[Json]
    tools: list[Json] | None = None

    @property
    def awaits_reply(self) -> bool:
        return bool(self.messages[-1]["role"] != "assistant")

    def render(self, renderer: Renderer) -> str:
        return renderer.render(self.messages, self.tools, add_generation_prompt=self.awaits_reply)

    def encode(self, renderer: Renderer) -> list[int]:
        return renderer.encode(self.render(renderer))


class _Function(msgspec.Struct):
    name: str


class _Call(msgspec.Struct):
    name: str | None = None
    function: _Function | None = None


class _Message(msgspec.Struct):
    role: str
    content: str | list[dict[str, Any]] | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None


class _Node(msgspec.Struct):
    message: dict[str, Any]
    parent: int | None = None
    tools: list[dict[str, Any]] | None = None


class _Trace(msgspec.Struct):
    nodes: list[_Node]
    tools: list[dict[str, Any]] | None = None


class _Row(msgspec.Struct):
    messages: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | str | None = None  # Hugging Face data sets keep them as JSON text
    traces: list[_Trace] | None = None
    nodes: list[_Node] | None = None


def read_conversations(path: Path) -> list[Conversation]:
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES >> 30} GiB. Check its first lines.")
    conversations = []
    for label, row in _rows(path):
        try:
            conversations += [_checked(each) for each in _conversations(label, row)]
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise InputError(f"{path}, {label}: {error}") from None
    if not conversations:
        raise InputError(f"{path} holds no conversation.")
    return conversations


def _rows(path: Path) -> Iterator[tuple[str, object]]:
    """JSON values one after another, so that an indented document is read as well as JSONL."""
    text, decoder, end, line = read_text(path), json.JSONDecoder(), 0, 1
    while found := _NOT_BLANK.search(text, end):
        line += text.count("\n", end, found.start())
        try:
            value, end = decoder.raw_decode(text, found.start())
        except (ValueError, RecursionError) as error:
            problem = "it nests too deeply" if isinstance(error, RecursionError) else error
            raise InputError(f"{path}, line {line}: not valid JSON: {problem}.") from None
        if isinstance(value, list):
            yield from ((f"line {line}, item {number}", row) for number, row in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", found.start(), end)


def _conversations(label: str, given: object) -> Iterator[Conversation]:
    _require_plain(given)
    row = msgspec.convert(given, _Row)
    listed = json.loads(row.tools) if isinstance(row.tools, str) else row.tools
    _require_plain(listed)
    tools = msgspec.convert(listed or [], list[dict[str, Any]])
    if row.messages:
        yield Conversation(label, [*row.messages], [*tools] or None)
    elif row.traces is not None or row.nodes:
        for number, trace in enumerate(row.traces or [_Trace(row.nodes or [])], 1):
            branches = list(_branches(trace.nodes))
            for position, nodes in enumerate(branches, 1):
                name = f"{label}, trace {number}" + (f", branch {position}" if len(branches) > 1 else "")
                own_tools = nodes[0].tools or trace.tools or tools
                yield Conversation(name, [node.message for node in nodes], [*own_tools] or None)
    else:
        raise InputError("expected `messages`, a list that is not empty, or verifiers' `traces`.")


def _branches(nodes: list[_Node]) -> Iterator[list[_Node]]:
    """Each path from a root to a leaf. Nodes that name no parents at all are one conversation."""
    parents = {node.parent for node in nodes} - {None}
    if nodes and not parents:
        yield nodes
        return
    for position, node in enumerate(nodes):
        if node.parent is not None and not 0 <= node.parent < position:
            raise InputError(f"the parent of node {position} is not an earlier node.")
        if position not in parents:
            branch = [node]
            while (parent := branch[-1].parent) is not None:
                branch.append(nodes[parent])
            yield branch[::-1]


def _checked(conversation: Conversation) -> Conversation:
    for message in msgspec.convert(conversation.messages, list[_Message]):
        if isinstance(message.content, list):
            joined_parts(message.content)
        if any(call.name is None and call.function is None for call in message.tool_calls or ()):
            raise InputError("a tool call needs a `name`.")
    for tool in conversation.tools or ():
        served_tool(tool)
    return conversation


def _require_plain(value: object, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"it nests deeper than the limit of {MAX_DEPTH} levels.")
    if isinstance(value, str):
        value.encode()  # half of a surrogate pair is valid JSON, but no text
    elif isinstance(value, dict | list):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            _require_plain(item, depth + 1)
