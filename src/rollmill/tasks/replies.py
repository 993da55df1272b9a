"""Replies that were made elsewhere, and the tasks that they answer.

They come as plain rows, a driver's trees or OpenAI batch results.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

from rollmill.core.errors import InputError
from rollmill.core.ids import digest
from rollmill.core.names import column_key
from rollmill.core.progress import say
from rollmill.core.task import Task
from rollmill.tasks.files import Record, read_records
from rollmill.tasks.rows import ID_COLUMNS, QUESTION_COLUMNS, Row, is_blank, printed
from rollmill.tasks.selection import question_key

_LISTS = ("samples", "responses", "completions", "generations", "choices", "planners", "trajectories")
# A name of an earlier rank hides the later ones, as a raw reply does the query that was cut out of it.
_RANKS = (
    ("reply", "replies"),
    ("response", "completion", "generation", *_LISTS),
    ("pred_sql", "predicted_sql", "prediction", "predictions", "output", "outputs", "text"),
)
REPLY_COLUMNS = tuple(name for rank in _RANKS for name in rank)
_PLURALS = ("replies", "predictions", "outputs", *_LISTS)
_REASONING = ("reasoning", "reasoning_content", "thinking")
_FINISH = ("finish_reason", "finish_reasons", "stop_reason")
_WHOLE = ("stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls", "function_call")
_CUT_OFF = ("length", "max_tokens", "model_length")


@dataclass(frozen=True, slots=True)
class StoredReply:
    text: str = ""
    reasoning: str = ""
    finish_reason: Literal["stop", "length"] = "stop"
    fault: str | None = None  # why there is no reply, where the model is not to blame


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplyRow:
    """One row's replies, and how it names their task."""

    where: str
    number: int  # among the file's rows
    task_id: str | None
    may_be_numbered: bool  # a batch's ids must differ, so a task's requests are often numbered
    question: str | None
    db_id: str | None
    evidence: str | None
    replies: list[StoredReply]

    def keyed(self) -> dict[str, StoredReply]:
        """The usable replies, each under a key that changes with its content."""
        return {digest(self.number, at, each): each for at, each in enumerate(self.replies) if not each.fault}


def read_replies(path: Path) -> list[ReplyRow]:
    if not (rows := reply_rows(read_records(path, expect=(*REPLY_COLUMNS, "custom_id")))):
        raise InputError(f"{path} holds no replies.")
    return rows


def reply_rows(records: Iterable[Record]) -> list[ReplyRow]:
    return [_reply_row(Row(record), number) for number, record in enumerate(records)]


def reply_column(record: Record) -> str | None:
    """The field that holds a row's replies."""
    fields = record.by_key()
    present = [[name for name in rank if column_key(name) in fields] for rank in _RANKS]
    for names in filter(None, present):
        filled = [name for name in names if not is_blank(fields[column_key(name)])]
        if len(filled) > 1:
            raise record.error(
                f"`{filled[0]}` or `{filled[1]}` could be the reply. Name the right one `reply`."
            )
        return (filled or names)[0]
    return None


def _reply_row(row: Row, number: int) -> ReplyRow:
    question, path = row.text(*QUESTION_COLUMNS), row.name("db_path")
    return ReplyRow(
        where=row.record.where,
        number=number,
        # Beside a question, a mere `id` more likely counts the rows.
        task_id=row.name(*ID_COLUMNS, "custom_id", *(() if question else ("id",))),
        may_be_numbered=not row.filled(*ID_COLUMNS) and row.filled("custom_id"),
        question=question,
        db_id=row.name("db_id", "database", "db") or (path and PureWindowsPath(path).stem),
        evidence=row.text("evidence", "external_knowledge"),
        replies=list(_replies(row)),
    )


def _replies(row: Row) -> Iterator[StoredReply]:
    record, error = row.record, row.first(("error",))[1]
    column = reply_column(record)
    value = record.get(column) if column else None
    if isinstance(value, str) and column in _PLURALS and value.lstrip().startswith("["):
        value = printed(value.strip())  # a table's cell
    # Beside a reply, an `error` is more likely what its query gave.
    if error and (is_blank(value) or isinstance(value, dict)):
        yield StoredReply(fault=_described(error))
    elif column is None:
        is_request = row.filled("custom_id") and row.filled("body")
        raise record.error(row.absence(("reply",)) + " It is a batch's request, not its result." * is_request)
    elif isinstance(value, dict) and value.keys() & {"status_code", "body", "choices"}:
        yield from _of_response(row, value)
    elif column == "trajectories":
        yield from _of_tree(row, value)
    elif isinstance(value, list):
        yield from _of_list(row, column, value)
    else:
        yield _one(row, value, record.fields)


def _of_response(row: Row, response: dict[str, Any]) -> Iterator[StoredReply]:
    body, status = response.get("body", response), response.get("status_code") or 200
    body = body if isinstance(body, dict) else {}
    if body.get("error") or status not in (200, "200"):
        yield StoredReply(fault=f"status {status}: {_described(body.get('error') or body)}")
    elif not isinstance(choices := body.get("choices"), list):
        raise row.record.error("its response has no `choices`. Only chat and text completions are read.")
    else:
        yield from [_one(row, choice, {}) for choice in choices] or [StoredReply(fault="it has no choices")]


def _of_tree(row: Row, leaves: Any) -> list[StoredReply]:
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


def _of_list(row: Row, column: str, items: list[Any]) -> list[StoredReply]:
    if any(
        isinstance(item, dict) and item.get("role", "assistant") not in ("assistant", None) for item in items
    ):
        raise row.record.error(f"`{column}` is a conversation. Give the assistant's one reply alone.")
    beside: list[dict[str, Any]] = [{} for _ in items]
    for name, value in (row.first(_REASONING), row.first(_FINISH)):
        values = value if isinstance(value, list) else [value] * len(items)
        if len(values) != len(items):
            raise row.record.error(f"`{column}` has {len(items)} items, but `{name}` has {len(values)}.")
        for fields, each in zip(beside, values, strict=True):
            fields[name] = each
    replies = [_one(row, item, fields) for item, fields in zip(items, beside, strict=True)]
    # MATS keeps distinct plans, and then repeats each for every critique and fix below it.
    return list(dict.fromkeys(replies)) if column == "planners" else replies


def _one(row: Row, item: object, beside: dict[str, Any]) -> StoredReply:
    """`item` is a text, a message or a choice. `beside` may hold its reasoning and its finish reason."""
    own: dict[str, Any] = item if isinstance(item, dict) else {"text": item}
    message = own["message"] if isinstance(own.get("message"), dict) else own
    names = [name for name in ("content", "text", "reply") if name in message]
    if not (names or own.get("error") or message.get("role")):
        raise row.record.error(f"a reply is {item!r:.60}, which has no `text` or `content`.")
    text = next((message[name] for name in names if message[name] is not None), None)
    about = Row(replace(row.record, fields=beside | own | message))
    reasoning, finish = about.text(*_REASONING) or "", (about.name(*_FINISH) or "stop").lower()
    if isinstance(text, list) and all(isinstance(part, dict) and "type" in part for part in text):
        text = "".join(str(part.get("text", "")) for part in text if part["type"] in ("text", "output_text"))
    if isinstance(text, list | dict | bytes):
        raise row.record.error(f"a reply should be text, not {text!r:.60}.")
    if finish not in (*_WHOLE, *_CUT_OFF):
        return StoredReply(fault=f"it ended with the reason {finish!r:.60}")
    if is_blank(text) and (error := own.get("error")):
        return StoredReply(fault=_described(error))
    if not isinstance(text, str) and is_blank(text):
        text = message.get("refusal") or ""
        if not (text or reasoning or about.filled(*_FINISH)):
            return StoredReply(fault="the reply is null")
    return StoredReply(row.checked("reply", str(text)), reasoning, "length" if finish in _CUT_OFF else "stop")


def _described(error: object) -> str:
    if isinstance(error, dict):
        error = error.get("message") or error.get("error") or error.get("code") or error
    return "".join(letter if letter.isprintable() else " " for letter in str(error)[:300])


_NUMBERED = re.compile(r"(.+?)[-_#:/|.]+\d+")
_EXAMPLES = 3


@dataclass(frozen=True, slots=True)
class Unused:
    """A reply that is not graded, or a request that gave none."""

    where: str
    kind: Literal["no_task", "failed_request"]
    task_id: str | None
    reason: str


@dataclass
class Matches:
    rows: dict[str, list[ReplyRow]] = field(default_factory=dict)  # by task id, in the file's order
    unused: list[Unused] = field(default_factory=list)

    def report(self, path: Path) -> None:
        for kind, words in (("no_task", "replies with no task"), ("failed_request", "failed requests")):
            if own := [each for each in self.unused if each.kind == kind]:
                examples = list(dict.fromkeys(f"{each.where}: {each.reason}" for each in own))[:_EXAMPLES]
                say("\n  ".join([f"Warning: {path} has {words}, {len(own):,} in all:", *examples]))


class _NoTaskError(Exception):
    """Its message says why."""


def match_replies(rows: Iterable[ReplyRow], tasks: Sequence[Task]) -> Matches:
    """A file of which no row finds a task is an error, since it is surely the wrong one."""
    finder, matches = _Finder(tasks), Matches()
    for row in rows:
        try:
            task_id = finder.task_of(row).task_id
        except _NoTaskError as error:
            matches.unused += [Unused(row.where, "no_task", row.task_id, str(error))] * len(row.replies)
            continue
        matches.rows.setdefault(task_id, []).append(row)
        faults = (each.fault for each in row.replies if each.fault)
        matches.unused += [Unused(row.where, "failed_request", task_id, fault) for fault in faults]
    if matches.unused and not matches.rows:
        first = matches.unused[0]
        raise InputError(
            f"{first.where}: {first.reason}, and no other row finds its task either. Each needs a `task_id`, "
            f"such as {tasks[0].task_id!r}, or its task's `question`."
        )
    return matches


class _Finder:
    def __init__(self, tasks: Sequence[Task]) -> None:
        self._by_id = {task.task_id: task for task in tasks}
        self._by_question = defaultdict[str, list[Task]](list)
        for task in tasks:
            self._by_question[question_key(task.question)].append(task)
        self._dealt = Counter[str]()

    def task_of(self, row: ReplyRow) -> Task:
        asked = self._by_question.get(question_key(row.question), []) if row.question else []
        if task := self._named(row):
            if asked and question_key(task.question) != question_key(asked[0].question):
                raise _NoTaskError(
                    f"its id is {task.task_id!r}, but its question is that of {asked[0].task_id!r}"
                )
            if not _shares_database(row, task):
                raise _NoTaskError(
                    f"it is about {row.db_id!r}, but {task.task_id!r} is about {task.inputs['db_id']!r}"
                )
            return task
        if asked := [task for task in asked if _shares_database(row, task)]:
            return self._among(asked, row)
        if row.task_id:
            raise _NoTaskError(f"no task has the id {row.task_id!r:.80}")
        if not row.question:
            raise _NoTaskError("it names no task")
        raise _NoTaskError(f"no task asks {row.question!r:.80}" + f" of {row.db_id!r}" * bool(row.db_id))

    def _named(self, row: ReplyRow) -> Task | None:
        name = row.task_id or ""
        if name not in self._by_id and row.may_be_numbered and (numbered := _NUMBERED.fullmatch(name)):
            name = numbered[1]
        return self._by_id.get(name)

    def _among(self, asked: list[Task], row: ReplyRow) -> Task:
        """Tasks that ask exactly the same take their rows in turn."""
        asked = [task for task in asked if task.question == row.question] or asked
        if row.evidence:
            asked = [task for task in asked if _evidence(task) == row.evidence.strip()] or asked
        if len({_asked(task) for task in asked}) > 1:
            raise _NoTaskError(f"its question fits both {asked[0].task_id!r} and {asked[-1].task_id!r}")
        self._dealt[asked[0].task_id] += 1
        return asked[(self._dealt[asked[0].task_id] - 1) % len(asked)]


def _shares_database(row: ReplyRow, task: Task) -> bool:
    db_id = str(task.inputs.get("db_id") or "")
    names = {db_id, Path(task.metadata.get("db_path") or "").stem}
    return not (row.db_id and db_id) or row.db_id.casefold() in {name.casefold() for name in names}


def _evidence(task: Task) -> str:
    return str(task.inputs.get("evidence") or "").strip()


def _asked(task: Task) -> str:
    """Its inputs, but for the question, whose spelling may differ."""
    return repr({name: value for name, value in task.inputs.items() if name not in QUESTION_COLUMNS})
