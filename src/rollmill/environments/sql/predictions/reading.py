"""The rows to grade, from a file of pairs or from a benchmark's predictions lined up with its questions."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from rollmill.core.choices import Choice
from rollmill.core.config.data import DataSource
from rollmill.core.config.environments import Rule, stored_grading
from rollmill.core.errors import InputError
from rollmill.core.names import column_key
from rollmill.core.progress import say
from rollmill.environments.reading import read_questions
from rollmill.environments.sql.extraction import extract_sql, starts_query
from rollmill.environments.sql.rows import (
    GOLD_COLUMNS,
    Locator,
    gold_queries,
    rule_of_database,
    rule_of_question,
)
from rollmill.environments.sql.task import SqlTask
from rollmill.tasks.files import HEADER_WITHIN_LINES, Record, read_lines, read_records
from rollmill.tasks.matching import match_replies
from rollmill.tasks.replies import REPLY_COLUMNS, reply_column, reply_rows
from rollmill.tasks.rows import ID_COLUMNS, Row
from rollmill.tasks.selection import question_key

_NEEDS_DATA = "A benchmark's own prediction file needs --data with its questions."


@dataclass(frozen=True, slots=True)
class Prediction:
    fields: dict[str, Any]  # written out again, with the verdict
    db_path: str | None
    golds: Sequence[str]
    sql: str | None
    difficulty: str | None
    rule: Rule | None  # of its file
    fault: str | None = None  # why no reply came, where the model is not to blame


def read_pairs(path: Path, databases: Path | str, *, extract: bool = False) -> list[Prediction]:
    """With `extract`, each of a row's raw replies is a prediction."""
    locator, predictions = Locator(DataSource(split="graded", path=path, databases=databases)), []
    expect = (*(REPLY_COLUMNS if extract else PREDICTION_COLUMNS), "gold_sql", "db_id")
    for record in read_records(path, expect=expect, bare=ALONE, is_plain=_starts_with_query):
        if ALONE in record.fields:
            raise InputError(f"{path} holds queries alone, so it needs --data with their questions.")
        row, sql = Row(record), None if extract else answer_in(record, _NEEDS_DATA).sql
        if extract and row.filled("custom_id") and not row.filled(*GOLD_COLUMNS):
            raise InputError(f"{path} holds a batch's results, so it needs --data with their questions.")
        # Beside `gold_sql`, a column called `sql` or `query` is something else.
        golds = gold_queries(row, ("gold_sql",) if "goldsql" in record.by_key() else GOLD_COLUMNS)
        database = locator.database(row)[1]
        is_task = row.filled("question") and "goldsql" not in record.by_key()
        rule = rule_of_question(record, database) if is_task else rule_of_database(database)
        given = Prediction(record.fields, database, golds, sql, row.name("difficulty"), rule)
        predictions += _extracted(given, reply_rows([record])[0].replies) if extract else [given]
    if not predictions:
        raise InputError(f"{path} holds no predictions.")
    return predictions


def _starts_with_query(lines: list[str]) -> bool:
    """Not "Select predictions" above a header."""
    return starts_query(lines[0]) and not any(map(is_header, lines[:HEADER_WITHIN_LINES]))


def read_benchmark(
    path: Path, questions: Path, databases: Path | str, *, extract: bool = False, is_spider: bool = False
) -> list[Prediction]:
    source = DataSource(split="graded", path=questions, databases=databases)
    tasks = _gold_file_tasks(source) or list(map(SqlTask.of, read_questions([source])))
    rules = [stored_grading(task.grading).rule or rule_of_database(task.db_path or "") for task in tasks]
    if is_spider or set(rules) == {"spider"}:
        from rollmill.environments.sql.syntax import with_hardness  # which imports sqlglot

        tasks = with_hardness(tasks)
    predictions = []
    answers = [None] * len(tasks) if extract else read_answers(path, tasks)
    for task, sql, rule in zip(tasks, answers, rules, strict=True):
        fields = {
            "index": task.position,
            "db_id": task.db_id,
            "question": task.question or None,
            "difficulty": task.difficulty,
            "gold_sql": task.golds if task.other_golds else task.gold_sql,
            "pred_sql": sql,
        }
        predictions.append(Prediction(fields, task.db_path, task.golds, sql, task.difficulty, rule))
    if not extract:
        return predictions
    replies = zip(predictions, _replies_to(tasks, path), strict=True)
    return [each for blank, own in replies for each in _extracted(blank, own or [Choice()])]


def _extracted(blank: Prediction, replies: Sequence[Choice]) -> list[Prediction]:
    """A row's list of replies is left out of its lines, or each would repeat them all."""
    column = column_key(reply_column(Record(Path(), 0, blank.fields)) or "") if len(replies) > 1 else None
    fields = {name: value for name, value in blank.fields.items() if column_key(name) != column}
    queries = [extract_sql(each.content) for each in replies]
    return [
        replace(blank, fields=fields | {"reply": each.content, "pred_sql": sql}, sql=sql, fault=each.failure)
        for each, sql in zip(replies, queries, strict=True)
    ]


def _replies_to(tasks: Sequence[SqlTask], path: Path) -> list[list[Choice]]:
    records = answer_records(path, (*REPLY_COLUMNS, "custom_id"))
    if set(map(reply_column, records)) <= {None, *PREDICTION_COLUMNS}:  # a benchmark's own layout
        return [[Choice(text or "")] for text in read_answers(path, tasks, records)]
    rows = reply_rows(records)
    if not (tasks[0].question and any(row.task_id or row.question for row in rows)):
        if len(rows) != len(tasks) or any(row.may_be_numbered for row in rows):
            raise InputError(
                f"The {len(rows):,} rows of {path} cannot be lined up with the {len(tasks):,} questions of "
                f"{tasks[0].source}. Give both a `task_id`, or give one row a question, in the same order."
            )
        return [row.replies for row in rows]
    matches = match_replies(rows, tasks)
    matches.report(path)
    replies = [[each for row in matches.rows.get(task.task_id, ()) for each in row.replies] for task in tasks]
    if absent := [task for task, own in zip(tasks, replies, strict=True) if not own]:
        say(
            f"Warning: {path} has no reply for {len(absent):,} of {len(tasks):,} questions, first for "
            f'"{absent[0].task_id}". They count as no_sql.'
        )
    return replies


def _gold_file_tasks(source: DataSource) -> list[SqlTask]:
    """Empty unless it is the official graders' file: on each line a query, a tab and a database."""
    lines = [(at, text) for at, line in enumerate(read_lines(source.path), 1) if (text := line.strip())]
    if not lines or not (source.path.suffix.lower() == ".sql" or _is_gold_line(lines[0][1])):
        return []
    locator, tasks = Locator(source), list[SqlTask]()
    for at, text in lines:
        gold, tab, name = text.rpartition("\t")
        record = Record(source.path, at, {"db_id": name})
        if not tab:
            raise record.error("expected a query, a tab and a database's name.")
        db_id, db_path = locator.database(Row(record))
        where: dict[str, Any] = {
            "task_id": record.where,  # no prediction's key, which a number could be taken for
            "source": str(source.path),
            "position": len(tasks),
            "db_id": db_id,
            "db_path": db_path,
        }
        tasks.append(SqlTask(split=source.split, family="sql", question="", gold_sql=gold, **where))
    return tasks


def _is_gold_line(line: str) -> bool:
    return "\t" in line and starts_query(line)


PREDICTION_COLUMNS = ("pred_sql", "predicted_sql", "prediction")
ALONE = "(a value by itself)"  # the field of a line, or of a JSON value that is no object

_BIRD_SUFFIX = re.compile(r"[ \t]?-----\sbird\s-----(.*)", re.DOTALL)
_REMARKS = ("#", "//", "```")


class PredictedQuery(NamedTuple):
    where: str
    sql: str | None
    db_id: str | None = None  # the database that the file says it is for
    question: str = ""  # and the question, as `question_key` gives it
    key: str | None = None  # and the task's id or position


def read_answers(
    path: Path, tasks: Sequence[SqlTask], records: list[Record] | None = None
) -> list[str | None]:
    """One query, or None, for each task. A file that does not line up is an error, never a low score.

    `records` are the file's, if it has been read already.
    """
    asked = {question_key(task.question) for task in tasks} - {""}
    answers = _answers(path, answer_records(path) if records is None else records, tasks, asked)
    if len(answers) != len(tasks):
        raise InputError(
            f"{path} has {len(answers):,} predictions, but {tasks[0].source} has {len(tasks):,} questions. "
            "Each question needs one, in the same order; in a text file, on one line."
        )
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


def answer_in(record: Record, advice: str = "", asked: Collection[str] = ()) -> PredictedQuery:
    fields = record.by_key()
    name = next((key for key in map(column_key, (*PREDICTION_COLUMNS, ALONE)) if key in fields), None)
    if name is None:
        has = f"{', '.join(record.fields) or 'nothing'!a:.200}"
        advice = "For raw replies, add --extract." if reply_column(record) else advice
        raise record.error(f"no `pred_sql`. The row has: {has}. {advice}".rstrip())
    return _field(f"{record.where}, item {record.item}" if record.item else record.where, fields, name, asked)


def is_header(line: str, columns: Sequence[str] = PREDICTION_COLUMNS) -> bool:
    cells = set(map(column_key, re.split(r'[,;|\t"]', line)))
    return not cells.isdisjoint(map(column_key, columns)) and not starts_query(line)


def answer_records(path: Path, columns: Sequence[str] = PREDICTION_COLUMNS) -> list[Record]:
    def is_plain(lines: list[str]) -> bool:
        first = next((line for line in map(str.strip, lines) if line and not line.startswith(_REMARKS)), "")
        is_table = path.name.lower().removesuffix(".gz").endswith((".csv", ".parquet")) or is_header(
            first, columns
        )
        return not (is_table or first.startswith(("{", "[")))

    return read_records(path, expect=columns, bare=ALONE, is_plain=is_plain)


def _answers(
    path: Path, records: list[Record], tasks: Sequence[SqlTask], asked: Collection[str]
) -> list[PredictedQuery]:
    if all(ALONE in record.fields and not record.item for record in records):
        return _from_lines([answer_in(record) for record in records], tasks)
    if len(records) == 1 and _is_keyed(records[0]):
        entries = [
            _entry(f'{path}, key "{k}"', v, asked)._replace(key=k.strip()) for k, v in records[0].pairs()
        ]
        return _from_keys(path, entries, tasks)
    answers = [answer_in(record, asked=asked) for record in _with_whole_lists(records)]
    keys = [_id_of(record) for record in records]
    ids = {task.task_id for task in tasks}
    # Numbers of which only some are ids count the rows.
    if ids.issuperset(keys) or any(key in ids and _position(key) < 0 for key in keys):
        return _by_id(path, [a._replace(key=key) for a, key in zip(answers, keys, strict=True)], tasks)
    return answers


def _is_keyed(record: Record) -> bool:
    names = record.by_key().keys()
    return not record.item and bool(names) and names.isdisjoint(map(column_key, PREDICTION_COLUMNS))


def _id_of(record: Record) -> str:
    names = (*ID_COLUMNS, "id")
    return (Row(record).name(*names) or "") if isinstance(record.get(*names), str | float | int) else ""


def _with_whole_lists(records: list[Record]) -> list[Record]:
    """Where each line is a list, such as a question and its query, the list is one prediction."""
    if sum(record.item == 1 for record in records) < 2 or not all(ALONE in r.fields for r in records):
        return records
    lists: list[Record] = []
    for record in records:
        if record.item < 2:
            lists.append(Record(record.path, record.line, {ALONE: []}))
        lists[-1].fields[ALONE].append(record.fields[ALONE])
    return lists


def _from_lines(lines: list[PredictedQuery], tasks: Sequence[SqlTask]) -> list[PredictedQuery]:
    """A blank line is a missing answer, unless the file has a full set of answers without it."""

    def is_filled(line: PredictedQuery) -> bool:
        return bool((line.sql or "").strip() or line.db_id)

    while len(lines) > len(tasks) and not is_filled(lines[-1]):
        lines.pop()
    filled = list(filter(is_filled, lines))
    databases, answers = {(task.db_id or "").casefold() for task in tasks}, []
    for answer in filled if len(filled) >= len(tasks) else lines:
        sql, tab, last = (answer.sql or "").rstrip().rpartition("\t")
        names_database = tab and last.casefold() in databases and not answer.db_id
        answers.append(PredictedQuery(answer.where, sql, last) if names_database else answer)
    return answers


def _from_keys(path: Path, answers: list[PredictedQuery], tasks: Sequence[SqlTask]) -> list[PredictedQuery]:
    """By task id, else by position, else in the file's order, as BIRD's grader reads it."""
    positions = [_position(answer.key or "") for answer in answers]
    are_ids = {task.task_id for task in tasks}.issuperset(answer.key for answer in answers)
    are_positions = len(set(positions)) == len(answers) and 0 <= min(positions) <= max(positions) < len(tasks)
    if are_positions and any(answer.db_id for answer in answers):  # BIRD's format
        are_ids = False
    if are_ids and are_positions and any(tasks[at].task_id != str(at) for at in positions):
        raise InputError(
            f"{path}: its keys could be positions or the task ids of {tasks[0].source}, which differ. "
            "Write rows with `task_id` and `pred_sql`, or a list in the order of the questions."
        )
    if are_ids or min(positions) < 0:
        return _by_id(path, answers, tasks)
    if not are_positions:
        return answers
    return _placed(path, dict(zip(map(str, positions), answers, strict=True)), [*map(str, range(len(tasks)))])


def _by_id(path: Path, answers: list[PredictedQuery], tasks: Sequence[SqlTask]) -> list[PredictedQuery]:
    ids, by_id = dict.fromkeys(task.task_id for task in tasks), dict[str, PredictedQuery]()
    for answer in sorted(answers, key=lambda each: _position(each.key or "")):  # blame a word before a number
        if answer.key is None or answer.key not in ids:
            raise InputError(
                f"{answer.where}: {answer.key!r:.60} is no `task_id` of {tasks[0].source}. "
                "Key them all by task id or all by position, or give rows with `pred_sql`."
            )
        if by_id.setdefault(answer.key, answer) is not answer:
            raise InputError(f"{answer.where}: a second prediction for task {answer.key!r:.60}. Keep one.")
    return _placed(path, by_id, list(ids))


def _placed(path: Path, answers: dict[str, PredictedQuery], keys: list[str]) -> list[PredictedQuery]:
    if absent := [key for key in keys if key not in answers]:
        say(
            f"Warning: {path} has no entry for {len(absent):,} of {len(keys):,} questions, first for "
            f'"{absent[0]}". They count as no_sql.'
        )
    return [answers.get(key, PredictedQuery(str(path), None)) for key in keys]


def _position(key: str) -> int:
    return int(key) if key.isdecimal() and len(key) < 20 else -1


def _field(where: str, fields: dict[str, object], key: str, asked: Collection[str]) -> PredictedQuery:
    """The prediction under `key`, with what the other fields say that it is for."""
    question = question_key(str(fields.get("question") or ""))
    answer = _entry(where, fields[key], asked or {question} - {""})
    return answer._replace(
        db_id=answer.db_id or str(fields.get("dbid") or "").strip(), question=answer.question or question
    )


def _entry(where: str, value: object, asked: Collection[str]) -> PredictedQuery:
    match value:
        case str():
            suffix = _BIRD_SUFFIX.search(value)
            return (
                PredictedQuery(where, value[: suffix.start()], suffix[1].strip())
                if suffix
                else PredictedQuery(where, value)
            )
        case None | int() | float() if (
            not value or value != value
        ):  # how scripts and pandas write "no answer"
            return PredictedQuery(where, None)
        case [str() | None as only]:
            return _entry(where, only, asked)
        # Two candidate queries must not pass for a question and its query.
        case [str(question), str() | None as sql] if question_key(question) in asked or (
            _BIRD_SUFFIX.search(sql or "") and not _BIRD_SUFFIX.search(question)
        ):
            return _entry(where, sql, asked)._replace(question=question_key(question))
        case dict():
            fields = {column_key(str(name)): item for name, item in value.items()}
            names = PREDICTION_COLUMNS if "goldsql" in fields else (*PREDICTION_COLUMNS, "sql", "query")
            for key in map(column_key, names):
                if key in fields and not isinstance(fields[key], dict):
                    return _field(where, fields, key, asked)
    raise InputError(
        f"{where}: the prediction is {value!r:.80}, not one query's text. Write null where there is none."
    )
