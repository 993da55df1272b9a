"""A user's file of corrections. A row names a task, to correct or drop, or a pair, to drop."""

from collections.abc import Collection, Iterator
from pathlib import Path

from rollmill.core.records import PAIR_ID
from rollmill.tasks.files import read_records
from rollmill.tasks.rows import ID_COLUMNS, Row

PairName = str | tuple[str, str]  # its id, or those of its sides

_PAIR_COLUMNS = ("pair_id", "chosen_id", "rejected_id")
_NO = {"no", "n", "false", "0", "0.0", "keep", "-"}


def read_corrections(path: Path, task_ids: Collection[str]) -> dict[str, Row]:
    """By task. Two rows for one task must be the same."""
    rows: dict[str, Row] = {}
    for row in (each for each in _rows(path) if not _pair_named(each)):
        record = row.record
        if (task_id := row.required(*ID_COLUMNS).strip()) not in task_ids:
            raise record.error(
                f"no task has the id {task_id!r}. The table `tasks` lists the ids. "
                "A spreadsheet may have changed one that looks like a number."
            )
        if (earlier := rows.setdefault(task_id, row)).record.fields != record.fields:
            raise record.error(f"task {task_id!r} is also corrected by {earlier.record.where}. Keep one row.")
    return rows


def dropped_pairs(path: Path) -> set[PairName]:
    named = [(name, row) for row in _rows(path) if (name := _pair_named(row))]
    if named and not any("drop" in row.record.by_key() for _, row in named):
        raise named[0][1].record.error("it names a pair, and no such row has a column `drop`. Add one.")
    return {name for name, row in named if reason_to_drop(row)}


def reason_to_drop(row: Row) -> str | None:
    given = row.first(("drop",))[1]
    if given is None or (reason := str(given).strip()).lower() in _NO:
        return None
    return f"{reason} ({row.record.where})"


def _rows(path: Path) -> Iterator[Row]:
    return map(Row, read_records(path, expect=(*ID_COLUMNS, *_PAIR_COLUMNS)))


def _pair_named(row: Row) -> PairName | None:
    if not row.filled(*_PAIR_COLUMNS):
        return None
    if row.filled("sql", "gold_sql"):
        raise row.record.error("a pair has no gold of its own. Correct its task in a row that names no pair.")
    if (pair_id := row.name("pair_id")) is None:
        return row.required("chosen_id").strip(), row.required("rejected_id").strip()
    if not PAIR_ID.fullmatch(pair_id):
        raise row.record.error(f"{pair_id!r:.60} is no pair's id, which is `pair-` and 16 hex digits.")
    return pair_id
