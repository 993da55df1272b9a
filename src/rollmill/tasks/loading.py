"""From task files to tasks."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rollmill.core.config.data import DataSource
from rollmill.core.errors import ConfigError
from rollmill.core.ids import digest
from rollmill.core.task import Task
from rollmill.tasks.database import database_files
from rollmill.tasks.descriptions import description_files
from rollmill.tasks.fields import suggesting_fields, task_records
from rollmill.tasks.locations import Locator, is_swe_smith
from rollmill.tasks.prompt_files import local_prompt_files
from rollmill.tasks.rows import ID_COLUMNS, Row

_CACHE_FOLDERS = {".git", "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"}


def read_tasks(sources: Sequence[DataSource]) -> list[Task]:
    """Every task of every file, in order, before `limit`, `sample`, the audit and schema text."""
    _refuse_repeated_sources(sources)
    tasks = []
    occurrences: Counter[tuple[str, ...]] = Counter()
    first_use: dict[str, str] = {}
    for source in sources:
        locator = Locator(source)
        for position, record in enumerate(task_records(source)):
            row = Row(record)
            environment = row.environment()
            with suggesting_fields(row):
                fields = _FIELDS[environment](row, locator)
            task_id = row.name(*ID_COLUMNS) or _derived_id(source.split, fields, occurrences)
            if task_id in first_use:
                raise record.error(f"task_id {task_id!r} is already used by {first_use[task_id]}.")
            first_use[task_id] = f"{record.where} (split {source.split})"
            tasks.append(
                Task(
                    task_id=task_id,
                    split=source.split,
                    family=row.name("family") or source.family or environment,
                    environment=environment,
                    source=str(source.path),
                    position=position,
                    difficulty=row.name("difficulty"),
                    **fields,
                )
            )
    return tasks


def referenced_files(sources: Sequence[DataSource]) -> list[Path]:
    """The existing files that tasks depend on, besides the task files. Opens no database and no socket."""
    databases: set[str] = set()
    repos: set[tuple[str, bool]] = set()
    files: set[Path] = set()
    for source in sources:
        locator = Locator(source)
        for row in map(Row, task_records(source)):
            with suggesting_fields(row):
                if row.environment() == "sql":
                    databases.add(locator.database(row)[1])
                elif row.environment() == "bash":
                    repos.add((locator.repo(row), locator.commit(row) is not None))
        if source.prompts:
            files.update(local_prompt_files(source.prompts))
    for database in map(Path, filter(os.path.isfile, databases)):
        files.update([*map(Path, database_files(database)), *description_files(database)])
    for repo, at_commit in repos:
        files.update(_history_files(Path(repo)) if at_commit else _working_files(repo))
    return sorted(filter(os.path.isfile, files))


def _refuse_repeated_sources(sources: Sequence[DataSource]) -> None:
    entries = [(source.split, source.path.resolve()) for source in sources]
    for position, (split, path) in enumerate(entries):
        if (split, path) in entries[:position]:
            raise ConfigError(f"data[{position}]: {path} is already listed for split '{split}'. Remove one.")


def _sql_fields(row: Row, locator: Locator) -> dict[str, Any]:
    question = row.required("question")
    gold = row.gold_sql()
    db_id, db_path = locator.database(row)
    return {
        "question": question,
        "evidence": row.text("evidence", "external_knowledge") or "",
        "schema": row.schema(),
        "db_id": db_id,
        "db_path": db_path,
        "gold_sql": gold,
        "excluded": None if gold else f"no_gold: {row.record.where} has a blank query",
    }


def _bash_fields(row: Row, locator: Locator) -> dict[str, Any]:
    columns = ("issue", "problem_statement", "question")
    unwritten = is_swe_smith(row) and row.text(*columns) is None  # its bugs get their issues in a later step
    return {
        "question": "" if unwritten else row.required(*columns),
        "excluded": f"no_issue: {row.record.where} has a blank `problem_statement`" if unwritten else None,
        "evidence": row.text("evidence") or "",
        "repo": locator.repo(row),
        "base_commit": locator.commit(row),
        "test_command": row.test_command(),
        "protected": row.texts("protected", separators="\n,;"),
        "test_patch": row.text("test_patch"),
        "fail_to_pass": row.texts("FAIL_TO_PASS"),
        "pass_to_pass": row.texts("PASS_TO_PASS"),
    }


_FIELDS = {"sql": _sql_fields, "bash": _bash_fields}


def _derived_id(split: str, fields: dict[str, Any], occurrences: Counter[tuple[str, ...]]) -> str:
    """Part of every cache key, so it must never change. It holds no row number, folder or gold."""
    texts = (fields.get("db_id") or Path(fields.get("repo", "")).name, fields["question"], fields["evidence"])
    identity = (split, *(" ".join(unicodedata.normalize("NFC", text).split()) for text in texts))
    occurrences[identity] += 1
    return digest(*identity, occurrences[identity])[:16]


def _working_files(repo: str) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(repo):
        subfolders[:] = set(subfolders) - _CACHE_FOLDERS
        yield from (Path(folder, name) for name in names)


def _history_files(repo: Path) -> Iterator[Path]:
    """A commit never changes, but a fetch can supply a missing one or move a branch."""
    git = repo / ".git" if os.path.isdir(repo / ".git") else repo  # noqa: PTH112, never raises
    yield from (git / name for name in (".git", "HEAD", "FETCH_HEAD", "packed-refs", "shallow"))
    yield from _working_files(str(git / "refs"))
