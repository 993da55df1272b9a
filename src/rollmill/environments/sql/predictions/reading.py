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
from rollmill.environments.sql.prose import starts_query
from rollmill.environments.sql.rows import SYNONYMS, Locator, gold_sql
from rollmill.tasks.delimited import HEADER_WITHIN_LINES
from rollmill.tasks.fields import task_records
from rollmill.tasks.files import Record, read_records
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
