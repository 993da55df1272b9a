"""The rows to grade, from a file of pairs or from predictions and their questions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rollmill.core.config.data import DataSource
from rollmill.core.errors import InputError
from rollmill.core.progress import say
from rollmill.core.task import Task
from rollmill.environments.reading import read_questions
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
from rollmill.environments.sql.rows import GOLD_COLUMNS, SYNONYMS, Locator, gold_sql
from rollmill.tasks.delimited import HEADER_WITHIN_LINES, column_key
from rollmill.tasks.fields import task_records
from rollmill.tasks.files import Record, read_records
from rollmill.tasks.matching import match_replies
from rollmill.tasks.replies import REPLY_COLUMNS, Reply, reply_column, reply_rows
from rollmill.tasks.rows import Row

_NEEDS_DATA = "A benchmark's own prediction file needs --data with its questions."

_LIKE = 9  # its index among the operators of Spider's parse trees


@dataclass(frozen=True, slots=True)
class Prediction:
    fields: dict[str, Any]  # written out again, with the verdict
    db_path: str | None
    gold_sql: str | None
    sql: str | None
    difficulty: str | None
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
        gold = row.text("gold_sql") if "goldsql" in record.by_key() else gold_sql(row)
        given = Prediction(record.fields, locator.database(row)[1], gold, sql, row.name("difficulty"))
        predictions += _extracted(given, reply_rows([record])[0].replies) if extract else [given]
    if not predictions:
        raise InputError(f"{path} holds no predictions.")
    return predictions


def _starts_with_query(lines: list[str]) -> bool:
    """Not "Select predictions" above a header."""
    return starts_query(lines[0]) and not any(map(is_header, lines[:HEADER_WITHIN_LINES]))


def read_benchmark(
    path: Path, questions: Path, databases: Path, *, extract: bool = False
) -> list[Prediction]:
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
    answers = [None] * len(tasks) if extract else read_answers(path, tasks)
    for task, level, sql in zip(tasks, levels, answers, strict=True):
        fields = {
            "index": task.position,
            "db_id": task.db_id,
            "question": task.question or None,
            "difficulty": level,
            "gold_sql": task.gold_sql,
            "pred_sql": sql,
        }
        predictions.append(Prediction(fields, task.db_path, task.gold_sql, sql, level))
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


def spider_hardness(tree: object) -> str | None:
    """The level that Spider's grader derives from the parse tree in a question's `sql` field, or None."""
    if not isinstance(tree, dict):
        return None
    try:
        clauses, nested, plurals = _counts(tree)
    except (LookupError, TypeError):
        return None
    if nested:
        return "hard" if nested == 1 and clauses <= 1 and not plurals else "extra"
    if clauses <= 1 and not plurals:
        return "easy"
    if (clauses <= 1 and plurals <= 2) or (clauses <= 2 and plurals <= 1):
        return "medium"
    return "hard" if (clauses <= 2 and plurals > 2) or (clauses == 3 and plurals <= 2) else "extra"


def _counts(tree: dict[str, Any]) -> tuple[int, int, int]:
    """Clauses and joins; nested queries; and the parts of which there are several."""
    where, having, selected, grouped = tree["where"], tree["having"], tree["select"][1], tree["groupBy"]
    chains = (tree["from"]["conds"], where, having)  # conditions alternate with "and" or "or"
    conditions = [condition for chain in chains for condition in chain[::2]]

    clauses = sum(map(bool, (where, grouped, tree["orderBy"], tree["limit"] is not None)))
    clauses += len(tree["from"]["table_units"][1:]) + sum(chain.count("or") for chain in chains)
    clauses += sum(condition[1] == _LIKE for condition in conditions)

    nested = sum(isinstance(operand, dict) for condition in conditions for operand in condition[3:5])
    nested += sum(tree[operator] is not None for operator in ("intersect", "except", "union"))

    # The grader counts whatever has a non-zero first field as an aggregate, which includes NOT.
    ordered = [column for key in (tree["orderBy"] or [None, []])[1] for column in key[1:3] if column]
    aggregates = sum(unit[0] != 0 for unit in (*selected, *where[::2], *grouped, *ordered, *having))
    return clauses, nested, sum(count > 1 for count in (aggregates, len(selected), len(where), len(grouped)))
