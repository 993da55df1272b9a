"""The rows to grade, from a file of pairs or from predictions and their questions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rollmill.core.config.data import DataSource
from rollmill.core.config.grading import Rule, stored_grading
from rollmill.core.errors import InputError
from rollmill.core.progress import say
from rollmill.core.task import Task
from rollmill.environments.reading import read_questions
from rollmill.environments.sql.benchmarks import rule_of_database, rule_of_question
from rollmill.environments.sql.extraction import extract_sql
from rollmill.environments.sql.predictions.answers import (
    ALONE,
    PREDICTION_COLUMNS,
    answer_in,
    answer_records,
    is_header,
    read_answers,
)
from rollmill.environments.sql.prose import starts_query
from rollmill.environments.sql.rows import GOLD_COLUMNS, Locator, gold_queries
from rollmill.tasks.files import HEADER_WITHIN_LINES, Record, column_key, read_records
from rollmill.tasks.matching import match_replies
from rollmill.tasks.replies import REPLY_COLUMNS, Reply, reply_column, reply_rows
from rollmill.tasks.rows import Row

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


def read_pairs(path: Path, databases: Path, *, extract: bool = False) -> list[Prediction]:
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
    path: Path, questions: Path, databases: Path, *, extract: bool = False, is_spider: bool = False
) -> list[Prediction]:
    source = DataSource(split="graded", path=questions, databases=databases)
    tasks = _gold_file_tasks(source) if questions.suffix.lower() == ".sql" else read_questions([source])
    rules = [stored_grading(task.grading).rule or rule_of_database(task.db_path or "") for task in tasks]
    if is_spider or set(rules) == {"spider"}:
        from rollmill.environments.sql.hardness import with_hardness  # which imports sqlglot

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
    return [each for blank, own in replies for each in _extracted(blank, own or [Reply()])]


def _extracted(blank: Prediction, replies: Sequence[Reply]) -> list[Prediction]:
    """A row's list of replies is left out of its lines, or each would repeat them all."""
    column = column_key(reply_column(Record(Path(), 0, blank.fields)) or "") if len(replies) > 1 else None
    fields = {name: value for name, value in blank.fields.items() if column_key(name) != column}
    queries = [extract_sql(each.text) for each in replies]
    return [
        replace(blank, fields=fields | {"reply": each.text, "pred_sql": sql}, sql=sql, fault=each.fault)
        for each, sql in zip(replies, queries, strict=True)
    ]


def _replies_to(tasks: Sequence[Task], path: Path) -> list[list[Reply]]:
    records = answer_records(path, (*REPLY_COLUMNS, "custom_id"))
    if set(map(reply_column, records)) <= {None, *PREDICTION_COLUMNS}:  # a benchmark's own layout
        return [[Reply(text or "")] for text in read_answers(path, tasks, records)]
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


def _gold_file_tasks(source: DataSource) -> list[Task]:
    """The file that the official graders take: on each line a query, a tab and a database."""
    locator, tasks = Locator(source), list[Task]()
    for line in read_records(source.path, bare=ALONE, is_plain=lambda _: True):
        if not (text := str(line.fields.get(ALONE, line.fields)).strip()):
            continue
        gold, tab, name = text.rpartition("\t")
        record = Record(source.path, line.line, {"db_id": name})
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
        tasks.append(Task(split=source.split, family="sql", question="", gold_sql=gold, **where))
    if not tasks:
        raise InputError(f"{source.path} holds no queries.")
    return tasks
