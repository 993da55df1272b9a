"""The rows to grade, from a file of pairs or from predictions and their questions."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollmill.core.config.data import DataSource
from rollmill.core.errors import InputError
from rollmill.core.task import Task
from rollmill.environments.reading import read_questions
from rollmill.environments.sql.predictions.answers import (
    ALONE,
    PREDICTION_COLUMNS,
    answer_in,
    is_header,
    read_answers,
)
from rollmill.environments.sql.predictions.hardness import spider_hardness
from rollmill.environments.sql.prose import starts_query
from rollmill.environments.sql.rows import SYNONYMS, Locator, gold_sql
from rollmill.tasks.delimited import HEADER_WITHIN_LINES
from rollmill.tasks.fields import task_records
from rollmill.tasks.files import Record, read_records
from rollmill.tasks.rows import Row

_NEEDS_DATA = "A benchmark's own prediction file needs --data with its questions."


@dataclass(frozen=True, slots=True)
class Prediction:
    fields: dict[str, Any]  # written out again, with the verdict
    db_path: str | None
    gold_sql: str | None
    sql: str | None
    difficulty: str | None


def read_pairs(path: Path, databases: Path) -> list[Prediction]:
    locator, predictions = Locator(DataSource(split="graded", path=path, databases=databases)), []
    expect = (*PREDICTION_COLUMNS, "gold_sql", "db_id")
    for record in read_records(path, expect=expect, bare=ALONE, is_plain=_starts_with_query):
        if ALONE in record.fields:
            raise InputError(f"{path} holds queries alone, so it needs --data with their questions.")
        row, sql = Row(record), answer_in(record, _NEEDS_DATA).sql
        # Beside `gold_sql`, a column called `sql` or `query` is something else.
        gold = row.text("gold_sql") if "goldsql" in record.by_key() else gold_sql(row)
        predictions.append(
            Prediction(record.fields, locator.database(row)[1], gold, sql, row.name("difficulty"))
        )
    if not predictions:
        raise InputError(f"{path} holds no predictions.")
    return predictions


def _starts_with_query(lines: list[str]) -> bool:
    """Not "Select predictions" above a header."""
    return starts_query(lines[0]) and not any(map(is_header, lines[:HEADER_WITHIN_LINES]))


def read_benchmark(path: Path, questions: Path, databases: Path) -> list[Prediction]:
    source = DataSource(split="graded", path=questions, databases=databases)
    if questions.suffix.lower() == ".sql":
        tasks = _gold_file_tasks(source)
        levels = [task.difficulty for task in tasks]
    else:
        tasks, records = read_questions([source]), task_records(source, SYNONYMS)
        levels = [
            t.difficulty or spider_hardness(r.fields.get("sql")) for t, r in zip(tasks, records, strict=True)
        ]
    predictions = []
    for task, level, sql in zip(tasks, levels, read_answers(path, tasks), strict=True):
        fields = {
            "index": task.position,
            "db_id": task.db_id,
            "question": task.question or None,
            "difficulty": level,
            "gold_sql": task.gold_sql,
            "pred_sql": sql,
        }
        predictions.append(Prediction(fields, task.db_path, task.gold_sql, sql, level))
    return predictions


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
