"""What a folder of exports was made from."""

import platform
import sqlite3
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from rollmill.core.config import Config
from rollmill.core.config.grading import rules_in_use
from rollmill.core.ids import digest, file_digest
from rollmill.core.task import TRAIN_SPLIT, Task
from rollmill.exports.paths import MANIFEST
from rollmill.exports.stored_groups import ExportRow
from rollmill.store.atomic import write_json
from rollmill.store.layout import Layout
from rollmill.store.tables import read_rows

_PACKAGES = ("rollmill", "jinja2", "tokenizers", "transformers", "torch", "trl", "vllm")


def write_manifest(
    config: Config, folder: Path, files: Iterable[Path], facts: Mapping[Path, ExportRow], **details: object
) -> None:
    """`facts` holds the counts of those files that have any. The same inputs give the same bytes."""
    listed = [path for path in files if path != folder / MANIFEST]
    stored = read_rows(Layout(config.output).tasks, Task, without=("schema", "ready_prompt"))
    tasks = [task for task in stored if task.split == TRAIN_SPLIT and task.trainable]
    manifest = {
        "split": TRAIN_SPLIT,
        "config_digest": digest(config.model_dump(mode="json", exclude={"output", "cache"})),
        **details,
        "data": _data(config, tasks),
        "rule": rules_in_use(task.grading for task in tasks if task.environment == "sql"),
        "grading": config.grading.model_dump(mode="json"),
        "versions": _versions(),
        "files": {
            path.relative_to(folder).as_posix(): {"digest": file_digest(path), **facts.get(path, {})}
            for path in listed
        },
    }
    write_json(folder / MANIFEST, manifest)


def _data(config: Config, tasks: list[Task]) -> ExportRow:
    sources = [source.path for source in config.data if source.split == TRAIN_SPLIT]
    return {
        "files": {str(path): file_digest(path) for path in sources if path.is_file()},
        "trainable_tasks": len(tasks),
        "tasks_digest": digest(
            {
                task.task_id: (
                    task.question,
                    task.evidence,
                    task.target_key,
                    task.content_digest,
                )
                for task in tasks
            }
        ),
        "contents": {task.db_id or task.db_path or task.task_id: task.content_digest for task in tasks},
    }


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "sqlite": sqlite3.sqlite_version}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
