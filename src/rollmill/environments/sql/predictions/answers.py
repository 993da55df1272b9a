"""A benchmark's own prediction file, lined up with its questions."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rollmill.core.errors import InputError
from rollmill.core.progress import say
from rollmill.core.task import Task
from rollmill.core.text import read_text
from rollmill.environments.sql.prose import starts_query
from rollmill.tasks.delimited import column_key
from rollmill.tasks.files import MAX_TEXT_BYTES, Record, read_records
from rollmill.tasks.words import question_key

PREDICTION_COLUMNS = ("pred_sql", "predicted_sql", "prediction")

_BIRD_SUFFIX = re.compile(r"[ \t]?-----\sbird\s-----(.*)", re.DOTALL)
_REMARKS = ("#", "//", "```")


class Answer(NamedTuple):
    where: str
    sql: str | None
    db_id: str | None = None  # the database that the file says it is for
    question: str = ""  # and the question, as `question_key` gives it


class _Object(list[tuple[str, Any]]):
    """A JSON object with its repeated keys kept: BIRD's mini-dev repeats question ids."""


def read_answers(path: Path, tasks: Sequence[Task]) -> list[str | None]:
    """One query, or None, for each task. A file that does not line up is an error, never a low score."""
    answers = _answers(path, tasks)
    if len(answers) != len(tasks):
        raise InputError(
            f"{path} has {len(answers):,} predictions, but {tasks[0].source} has {len(tasks):,} questions. "
            "Each question needs one, in the same order; in a text file, on one line."
        )
    asked = {question_key(task.question) for task in tasks} - {""}
    for answer, task in zip(answers, tasks, strict=True):
        if answer.question in asked and answer.question != question_key(task.question):
            raise InputError(
                f"{answer.where}: its `question` is in {task.source}, but is not question {task.position}. "
                "Put the predictions in the order of the questions."
            )
        elsewhere = answer.db_id and answer.db_id.casefold() != (task.db_id or "").casefold()
        if elsewhere and (answer.sql or "").strip():
            raise InputError(
                f"{answer.where}: the prediction is for {answer.db_id!r}, but question {task.position} of "
                f"{task.source} is about {task.db_id!r}. Are these the right questions, in the same order?"
            )
    return [answer.sql for answer in answers]


def answer_in(record: Record) -> Answer:
    fields = record.by_key()
    name = next((key for key in map(column_key, PREDICTION_COLUMNS) if key in fields), None)
    if name is None:
        raise record.error(
            f"no `pred_sql`. The row has: {', '.join(record.fields) or 'nothing'!a:.200}. "
            "A benchmark's own prediction file needs --data with its questions."
        )
    answer = _entry(record.where, fields[name])
    return answer._replace(
        db_id=answer.db_id or str(fields.get("dbid") or "").strip(),
        question=question_key(str(fields.get("question") or "")),
    )


def text_lines(path: Path) -> list[str]:
    """Not `splitlines`, which also cuts at characters that a string literal may hold."""
    if path.is_file() and path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is over the limit of 1 GiB for text. Split it, or save it as parquet.")
    return re.split(r"\r\n|\r|\n", read_text(path).rstrip("\x1a"))


def _answers(path: Path, tasks: Sequence[Task]) -> list[Answer]:
    if path.suffix.lower() in (".csv", ".parquet"):
        return _from_records(path)
    lines = text_lines(path)
    first = next((line for line in map(str.strip, lines) if line and not line.startswith(_REMARKS)), "")
    if first.startswith(("{", "[")):
        return _from_json(path, "\n".join(lines), len(tasks))
    cells = set(map(column_key, re.split(r'[,;|\t"]', first)))
    if cells.intersection(map(column_key, PREDICTION_COLUMNS)) and not starts_query(first):
        return _from_records(path)
    return _from_lines(path, lines, tasks)


def _from_records(path: Path) -> list[Answer]:
    return [answer_in(record) for record in read_records(path, expect=PREDICTION_COLUMNS)]


def _from_lines(path: Path, lines: list[str], tasks: Sequence[Task]) -> list[Answer]:
    """A blank line is a missing answer, unless the file has a full set of answers without it."""
    numbered = list(enumerate(lines if lines[-1] else lines[:-1], 1))
    while len(numbered) > len(tasks) and not numbered[-1][1].strip():
        numbered.pop()
    filled = [(number, line) for number, line in numbered if line.strip()]
    databases, answers = {(task.db_id or "").casefold() for task in tasks}, []
    for number, line in filled if len(filled) >= len(tasks) else numbered:
        answer = _entry(f"{path}, line {number}", line)
        sql, tab, last = line.rstrip().rpartition("\t")
        names_database = tab and last.casefold() in databases and not answer.db_id
        answers.append(Answer(answer.where, sql, last) if names_database else answer)
    return answers


def _from_json(path: Path, text: str, count: int) -> list[Answer]:
    try:
        content = json.loads(text, object_pairs_hook=_Object, strict=False)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return _from_records(path)
        raise InputError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}.") from None
    except (RecursionError, ValueError):
        raise InputError(
            f"{path}: its nesting or a number is beyond what Python's JSON reader allows."
        ) from None
    if isinstance(content, _Object):
        numbered = any(_position(key) >= 0 for key, _ in content)
        return _from_keys(path, content, count) if numbered else _from_records(path)
    if any(isinstance(item, _Object) for item in content):
        return _from_records(path)
    return [_entry(f"{path}, item {number}", item) for number, item in enumerate(content, 1)]


def _from_keys(path: Path, entries: _Object, count: int) -> list[Answer]:
    """By key where the keys are positions; else in the file's order, as BIRD's grader reads it."""
    if stray := [key for key, _ in entries if _position(key) < 0]:
        raise InputError(f"{path}: the key {stray[0]!r:.60} is not a question's number, as the others are.")
    answers = [_entry(f'{path}, key "{key}"', value) for key, value in entries]
    by_position = dict(zip((_position(key) for key, _ in entries), answers, strict=True))
    if len(by_position) < len(answers) or max(by_position) >= count:
        return answers
    if absent := [position for position in range(count) if position not in by_position]:
        say(
            f"Warning: {path} has no entry for {len(absent):,} of {count:,} questions, first for "
            f'"{absent[0]}". They count as no_sql.'
        )
    return [by_position.get(position, Answer(str(path), None)) for position in range(count)]


def _position(key: str) -> int:
    return int(key) if key.strip().isdecimal() and len(key) < 20 else -1


def _entry(where: str, value: object) -> Answer:
    """Scripts write 0, null or an error object where the model gave nothing."""
    if not isinstance(value, str):
        return Answer(where, None)
    suffix = _BIRD_SUFFIX.search(value)
    return Answer(where, value[: suffix.start()], suffix[1].strip()) if suffix else Answer(where, value)
