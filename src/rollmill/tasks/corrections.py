"""A user's file of corrected targets and dropped tasks."""

from collections.abc import Collection
from pathlib import Path

from rollmill.tasks.files import read_records
from rollmill.tasks.rows import ID_COLUMNS, Row

_NO = {"no", "n", "false", "0", "0.0", "keep", "-"}


def read_corrections(path: Path, task_ids: Collection[str]) -> dict[str, Row]:
    """By task. Two rows for one task must be the same."""
    rows: dict[str, Row] = {}
    for record in read_records(path, expect=ID_COLUMNS):
        row = Row(record)
        if (task_id := row.required(*ID_COLUMNS).strip()) not in task_ids:
            raise record.error(
                f"no task has the id {task_id!r}. The table `tasks` lists the ids. "
                "A spreadsheet may have changed one that looks like a number."
            )
        if (earlier := rows.setdefault(task_id, row)).record.fields != record.fields:
            raise record.error(f"task {task_id!r} is also corrected by {earlier.record.where}. Keep one row.")
    return rows


def reason_to_drop(row: Row) -> str | None:
    given = row.first(("drop",))[1]
    if given is None or (reason := str(given).strip()).lower() in _NO:
        return None
    return f"{reason} ({row.record.where})"
