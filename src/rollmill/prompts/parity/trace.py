"""Conversations to check: rows of `messages` and `tools`, lists of messages, or verifiers' trace files."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from rollmill.core.errors import InputError
from rollmill.prompts.renderer import Renderer
from rollmill.prompts.tools import TEMPLATE_KWARGS, Json, joined_parts, served_tool
from rollmill.tasks.files import Record, read_records
from rollmill.tasks.rows import printed

MAX_DEPTH = 100

_MESSAGE_COLUMNS = ("messages", "history", "conversation", "conversations", "trajectory")


@dataclass(frozen=True)
class Conversation:
    label: str  # where it came from
    messages: list[Json]
    tools: list[Json] | None = None
    template_kwargs: Json | None = None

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
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    traces: list[_Trace] | None = None
    nodes: list[_Node] | None = None


def read_conversations(path: Path) -> list[Conversation]:
    conversations = []
    for label, row in _rows(path):
        try:
            conversations += [_checked(each) for each in _conversations(label, row)]
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise InputError(f"{path}, {label}: {error}") from None
    if not conversations:
        raise InputError(f"{path} holds no conversation.")
    return conversations


def _rows(path: Path) -> list[tuple[str, dict[str, Any]]]:
    """Messages that stand by themselves are one conversation, up to the start of the next array."""
    rows: list[tuple[str, dict[str, Any]]] = []
    loose: list[dict[str, Any]] = []
    for record in read_records(
        path, expect=(*_MESSAGE_COLUMNS, "traces", "nodes", "role", "prompt"), bare="messages"
    ):
        label, row = f"{record.unit} {record.line}", _row(record)
        if "role" not in record.fields or row["messages"] or row["traces"] or row["nodes"]:
            rows.append((f"{label}, item {record.item}" if record.item else label, row))
            loose = []
        elif loose and record.item != 1:
            loose.append(record.fields)
        else:
            rows.append((label, {"messages": (loose := [record.fields])}))
    return rows


def _row(record: Record) -> dict[str, Any]:
    row = {name: record.get(name) for name in ("tools", TEMPLATE_KWARGS, "traces", "nodes")}
    prompt, reply = record.get("prompt"), record.get("completion", "chosen", "chosen_turns")
    if isinstance(prompt, list) and record.get("messages") is None:  # a trainer's row
        return row | {"messages": prompt + (reply if isinstance(reply, list) else [])}
    return row | {"messages": record.get(*_MESSAGE_COLUMNS[: 1 if row["traces"] or row["nodes"] else None])}


def _conversations(label: str, given: dict[str, Any]) -> Iterator[Conversation]:
    # Tables and Hugging Face data sets keep lists as JSON text.
    given = {
        name: printed(value) or None if isinstance(value, str) else value for name, value in given.items()
    }
    _require_plain(given)
    row = msgspec.convert(given, _Row)
    tools = row.tools or []
    if row.messages:
        yield Conversation(label, [*row.messages], [*tools] or None, row.chat_template_kwargs)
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
