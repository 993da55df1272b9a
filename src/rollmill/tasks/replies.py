"""Replies that were made elsewhere: plain rows, a driver's trees, a harness's dump or a batch's results.

This finds each reply in its row. `core.choices` reads it, as it does a live one.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PureWindowsPath
from typing import Any

import msgspec

from rollmill.core.choices import Choice, ending_of, read_choice
from rollmill.core.config.models import Model
from rollmill.core.errors import InputError
from rollmill.core.ids import digest
from rollmill.core.names import column_key
from rollmill.tasks.files import Record, read_records
from rollmill.tasks.rows import ID_COLUMNS, QUESTION_COLUMNS, Row, columns_of, is_blank, printed, renamed

# These leave no doubt, whatever else a row holds.
_CERTAIN = ("reply", "replies", "trajectories", "planners", "resps")
_LISTS = ("samples", "responses", "completions", "generations", "choices")
_RAW = ("response", "completion", "generation", *_LISTS)
_QUERIES = ("pred_sql", "predicted_sql")
# Data sets also keep their gold or their question under some of these.
_VAGUE = (*_QUERIES, "prediction", "predictions", "output", "outputs", "text")
REPLY_COLUMNS = (*_CERTAIN, *_RAW, *_VAGUE)
_PLURALS = (*_CERTAIN[1:], *_LISTS, "predictions", "outputs")
# Such as `generated_code` and `gpt4_response`, but not `gold_response` or `completion_tokens`.
_LIKE_A_REPLY = re.compile(
    r"(?!gold|expected|ref|target|true|groundtruth|correct|is|has|exec)"
    r"(?!num|n(?:gen|comp|resp|pred|out)|max|total|token|len|time)"  # these count or time the replies
    r"(?:.*(?:pred(?:ict(?:ed|ion)?)?|generat(?:ed|ion)|response|completion|output|reply|hypothesis)s?"
    r"(?:text|code|sql|query|answer|solution|raw)?|(?:model|llm)(?:answer|solution|sql))s?"
)
_REASONING = ("reasoning", "reasoning_content", "thinking")
_SETTINGS = ("true", "false", "on", "off", "none", "low", "medium", "high")
_FINISH = ("finish_reason", "finish_reasons", "done_reason", "stop_type", "stop_reason")
_DETAILS = ("meta_info", "details", "metadata", "response_metadata")  # where some keep the finish reason
_MEANINGS = {
    "taskid": (*ID_COLUMNS, "custom_id", "id"),
    "question": QUESTION_COLUMNS,
    "reply": ("reply",),
    "finishreason": _FINISH,
}


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplyRow:
    """One row's replies, and how it names their task."""

    where: str
    number: int  # among the file's rows
    task_id: str | None
    may_be_numbered: bool  # a batch's ids must differ, so a task's requests are often numbered
    question: str | None
    may_be_a_prompt: bool  # the field that was named as the question may hold a template around it
    db_id: str | None
    evidence: str | None
    replies: list[Choice]

    def keyed(self) -> dict[str, Choice]:
        """The usable replies, each under a key that changes with its content."""
        return {
            digest(self.number, at, each): each for at, each in enumerate(self.replies) if not each.failure
        }


def read_replies(model: Model) -> list[ReplyRow]:
    assert model.path
    names = {str(ours): theirs for ours, theirs in (model.fields or {}).items()}
    records = read_records(model.path, expect=(*REPLY_COLUMNS, "custom_id", *columns_of(names)))
    if not records:
        raise InputError(f"{model.path} holds no replies.")
    return reply_rows(records, names)


def reply_rows(records: Iterable[Record], names: Mapping[str, str] | None = None) -> list[ReplyRow]:
    """`names` are a replay's `fields`."""
    given, names = list(_without_other_filters(records)), names or {}
    rows = renamed(given, names, _MEANINGS, as_text=False) if names else given
    return [_reply_row(Row(record), number, names) for number, record in enumerate(rows)]


def _without_other_filters(records: Iterable[Record]) -> Iterator[Record]:
    """lm-eval logs the same replies again for each of a task's filters."""
    first: dict[str, object] = {}
    for record in records:
        fields = record.fields
        document, name = repr((fields.get("doc_id"), fields.get("doc_hash"))), fields.get("filter")
        if "resps" not in fields or first.setdefault(document, name) == name:
            yield record


def reply_column(record: Record) -> str | None:
    """The field that holds a row's replies."""
    row, spelled = Row(record), {column_key(name): name for name in record.fields}
    for rank in (_CERTAIN, _RAW, _VAGUE):
        if names := [name for name in rank if column_key(name) in spelled]:
            break
    else:
        return None
    column, value = row.first(tuple(names))
    rivals = [spelled[column_key(name)] for name in names if name != column and row.filled(name)]
    if rank is not _CERTAIN:
        hidden = [column, *(_QUERIES if rank is _RAW else ())]  # a query was cut out of the raw reply
        rivals += [
            name
            for key, name in spelled.items()
            if _LIKE_A_REPLY.fullmatch(key)
            and key not in map(column_key, hidden)
            and _says_more(record.fields[name], value if rank is _RAW else None)
        ]
    if rivals:
        own = spelled[column_key(column)]
        raise record.error(
            f"`{own}` or `{rivals[0]}` could be the reply. Name the right one `reply`, or in a replay set "
            f"`fields: {{reply: {own}}}` or `fields: {{reply: {rivals[0]}}}`."
        )
    return column


def _says_more(other: object, reply: object) -> bool:
    """Whether `other` is no mere part of the reply, such as the answer that was found in it."""
    if isinstance(other, list):
        return any(_says_more(each, reply) for each in other)
    if isinstance(other, bool) or not isinstance(other, str | int | float) or is_blank(other):
        return False
    texts = reply if isinstance(reply, list) else [] if reply is None else [reply]
    return not any(str(other).strip() in str(text) for text in texts)


def _reply_row(row: Row, number: int, names: Mapping[str, str]) -> ReplyRow:
    question, path = row.text(*QUESTION_COLUMNS), row.name("db_path")
    return ReplyRow(
        where=row.record.where,
        number=number,
        # Beside a question, a mere `id` more likely counts the rows.
        task_id=row.name(*ID_COLUMNS, "custom_id", *(() if question else ("id",))),
        may_be_numbered=names.get("task_id") == "custom_id"
        or (not row.filled(*ID_COLUMNS) and row.filled("custom_id")),
        question=question,
        may_be_a_prompt="question" in names,
        db_id=row.name("db_id", "database", "db") or (path and PureWindowsPath(path).stem),
        evidence=row.text("evidence", "external_knowledge"),
        replies=_replies(row, names),
    )


def _replies(row: Row, names: Mapping[str, str]) -> list[Choice]:
    record, error = row.record, row.first(("error",))[1]
    if row.filled("custom_id") and isinstance(result := record.get("result"), dict) and "type" in result:
        if result["type"] == "succeeded":  # Anthropic's batch
            return [_one(row, result.get("message"), {})]
        return [_failed(result.get("error") or f"the request was {result['type']}")]
    column = names.get("reply") or reply_column(record)
    value = record.get("reply" if "reply" in names else column) if column else None
    if isinstance(value, str) and column in _PLURALS and value.lstrip().startswith("["):
        value = printed(value.strip())  # a table's cell
    # Beside a reply, an `error` is more likely what its query gave.
    if error and (is_blank(value) or isinstance(value, dict)):
        return [_failed(error)]
    if column is None:
        is_request = row.filled("custom_id") and row.filled("body", "params")
        advice = (
            "It is a batch's request, not its result." if is_request else "A replay's `fields` can name it."
        )
        raise record.error(f"{row.absence(('reply',))} {advice}")
    if isinstance(value, dict) and value.keys() & {"status_code", "body", "choices", "output"}:
        return _of_response(row, value)
    if column == "trajectories":
        return _of_tree(row, value)
    if column == "resps" and isinstance(value, list) and len(value) == 1:  # a list for each request
        value = value[0]
    reason = _finish_reason(row) if "finish_reason" in names else _nearest_reason(row, column)
    if isinstance(reason, bool):  # `done` and `was_cut` would mean opposite things
        raise record.error(
            f"its finish reason is {reason}, where a text such as `stop` or `length` is needed."
        )
    beside = {"reasoning": row.first(_REASONING)[1], "finish_reason": reason}
    if isinstance(value, list) and (column in _PLURALS or not _are_blocks(value)):
        return _of_list(row, column, value, beside)
    return [_one(row, value, beside)]


def _are_blocks(items: Sequence[object]) -> bool:
    """The parts of one message."""
    return bool(items) and all(
        isinstance(each, dict) and "type" in each and "role" not in each for each in items
    )


def _nearest_reason(row: Row, path: str) -> Any:
    """A reply that `fields` takes from deep in a row has its finish reason in some object around it."""
    while path := path.rpartition(".")[0]:
        if (reason := _finish_reason(_within(row, row.at(path)))) is not None:
            return reason
    return _finish_reason(row)


def _finish_reason(row: Row) -> Any:
    holders = [row, *(_within(row, each) for name in _DETAILS if (each := row.first((name,))[1]))]
    reason = next((each.first(_FINISH)[1] for each in holders if each.filled(*_FINISH)), None)
    if reason is None and str(row.first(("truncated", "is_truncated"))[1]).lower() == "true":
        return "length"
    return reason.get("type") if isinstance(reason, dict) else reason  # SGLang's is an object


def _within(row: Row, value: object) -> Row:
    return Row(replace(row.record, fields=value if isinstance(value, dict) else {}))


def _of_response(row: Row, response: dict[str, Any]) -> list[Choice]:
    body, status = response.get("body", response), response.get("status_code") or 200
    body = body if isinstance(body, dict) else {}
    if body.get("error") or status not in (200, "200"):
        return [_failed(body.get("error") or body, f"status {status}: ")]
    if isinstance(choices := body.get("choices"), list):
        return [_one(row, choice, {}) for choice in choices] or [Choice(failure="it has no choices")]
    if not isinstance(body.get("output"), list):
        raise row.record.error("its response has neither `choices` nor an `output`, as OpenAI's APIs give.")
    try:
        return [_one(row, _as_message(body), {})]
    except (AttributeError, TypeError):
        raise row.record.error("its `output` is not that of OpenAI's Responses API.") from None


def _as_message(response: dict[str, Any]) -> dict[str, Any]:
    """From the items of OpenAI's Responses API."""
    blocks, calls = list[object](), []
    for item in response["output"]:
        if item.get("type") == "message":
            blocks += item.get("content") or []
        elif item.get("type") == "reasoning":
            thoughts = (part.get("text") for part in item.get("content") or item.get("summary") or ())
            blocks.append({"thinking": "\n\n".join(thoughts)})
        elif item.get("type") == "function_call":
            calls.append(item)
    reason = (response.get("incomplete_details") or {}).get("reason") or response.get("status")
    reason = f"aborted while {reason}" if reason in ("queued", "in_progress") else reason
    return {"content": blocks, "tool_calls": calls, "finish_reason": reason}


def _of_tree(row: Row, leaves: Any) -> list[Choice]:
    """The first stage of rollmill's own trajectories, each of whose samples begins several leaves."""
    try:
        steps = {leaf["steps"][0]["sample_id"]: leaf["steps"][0] for leaf in leaves}
    except (LookupError, TypeError):
        raise row.record.error(
            "its `trajectories` are not rollmill's, with `steps`. Write rows with `task_id` and `reply`."
        ) from None
    if any("turns" in step for step in steps.values()):
        raise row.record.error("it holds episodes of many turns, which cannot be replayed.")
    return [_one(row, step, {}) for step in steps.values()]


def _of_list(row: Row, column: str, items: list[Any], beside: dict[str, Any]) -> list[Choice]:
    if any(
        isinstance(item, dict) and item.get("role", "assistant") not in ("assistant", None) for item in items
    ):
        raise row.record.error(f"`{column}` is a conversation. Give the assistant's one reply alone.")
    shares: list[dict[str, Any]] = [{} for _ in items]
    for name, value in beside.items():
        value = printed(value) if row.record.in_cells and str(value).startswith("[") else value
        values = value if isinstance(value, list) else [value] * len(items)
        if len(values) != len(items):
            raise row.record.error(f"`{column}` has {len(items)} items, but `{name}` has {len(values)}.")
        for fields, each in zip(shares, values, strict=True):
            fields[name] = each
    replies = [_one(row, item, fields) for item, fields in zip(items, shares, strict=True)]
    # MATS keeps distinct plans, and then repeats each for every critique and fix below it.
    return list(dict.fromkeys(replies)) if column == "planners" else replies


def _one(row: Row, item: object, beside: dict[str, Any]) -> Choice:
    """`item` is a text, a message, its blocks or a choice. It may lack what is `beside` it in the row."""
    own: dict[str, Any] = item if isinstance(item, dict) else {"content": item}
    if not own.keys() & {"message", "content", "text", "reply", "role", "error"}:
        raise row.record.error(f"a reply is {item!r:.60}, which has no `text` or `content`.")
    text = own.get("content", own.get("reply"))
    if isinstance(text, int | float):  # as a table or pandas holds a bare number, or no reply
        text = None if is_blank(text) else str(text)
    reason = (_finish_reason(_within(row, own)) if own is item else None) or beside.get("finish_reason")
    reasoning = own.get("reasoning") or beside.get("reasoning")
    given = own | {
        "content": text,
        "reasoning": reasoning if _is_thought(reasoning) else None,
        # vLLM's `stop_reason` may be the id of a stop token.
        "finish_reason": reason if isinstance(reason, str) and not is_blank(reason) else None,
    }
    try:
        return read_choice(given)
    except msgspec.ValidationError as error:
        raise row.record.error(f"a reply should be text or a message, not {item!r:.60}: {error}.") from None


def _is_thought(value: object) -> bool:
    """A column such as `thinking` may instead record how the model was set."""
    return isinstance(value, str) and not is_blank(value) and value.lower() not in _SETTINGS


def _failed(error: object, prefix: str = "") -> Choice:
    """Some providers answer with an error where others give a finish reason."""
    while isinstance(error, dict) and isinstance(error.get("error"), dict):
        error = error["error"]
    if isinstance(error, dict):
        if ending_of(code := str(error.get("code"))) in ("content_filter", "broken_call"):
            return read_choice({"finish_reason": code})
        error = error.get("message") or error.get("error") or error.get("code") or error
    return Choice(failure=prefix + "".join(c if c.isprintable() else " " for c in str(error)[:300]))
