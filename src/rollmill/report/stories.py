"""All that happened to one task in one tree, read from the catalog for people to look at."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from rollmill.core.episode import Turn
from rollmill.core.generation import Message
from rollmill.report.catalog import Connection, literal, records, scan, stored_files

Part = TypeVar("Part")

_OF_GRADES = "sample_id|answer|outcome|feedback|preview|verdict|reward|flags|choice|fragile|mistakes"


@dataclass(frozen=True, kw_only=True)
class ShownNode:
    path: str
    parent: str | None
    stage: str
    sample_id: str | None
    candidates: list[str] = field(default_factory=list)  # the samples that a selector was shown


@dataclass(frozen=True, kw_only=True)
class ShownSample:
    """A sample with its grade and credit."""

    sample_id: str
    group_id: str
    stage: str
    index: int
    text: str
    turns: list[Turn] | None
    finish_reason: str
    temperature: float
    completion_tokens: int | None
    answer: str | None
    outcome: str | None  # None for a critique
    feedback: str | None
    preview: str | None
    verdict: str | None
    reward: float | None
    value: float
    extra: bool = False
    choice: int | None = None
    flags: list[str] = field(default_factory=list)
    fragile: bool | None = None
    mistakes: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Preference:
    pair_set: str
    chosen_id: str
    rejected_id: str
    margin: float


@dataclass(frozen=True, kw_only=True)
class Story:
    tree: str
    task_id: str
    question: str
    evidence: str
    gold_sql: str | None
    other_golds: list[str] = field(default_factory=list)
    gold_result: str | None = None
    target_json: str | None = None
    environment: str
    family: str
    difficulty: str | None
    db_id: str | None
    flags: list[str]
    accuracy: float
    places: list[ShownNode] = field(default_factory=list)  # each after its parent, depth first
    samples: dict[str, ShownSample] = field(default_factory=dict)
    pairs: list[Preference] = field(default_factory=list)


def read_stories(connection: Connection, tree: str, task_ids: Sequence[str]) -> list[Story]:
    """In the order asked for. Every task must have run in the tree."""

    def own(table: str) -> str:
        return f"(FROM {table} WHERE tree = {literal(tree)} AND {_among(task_ids)})"

    def read(kind: type[Part], source: str) -> list[tuple[str, Part]]:
        lists = {"places", "samples", "pairs"}
        names = {"task_id", *(each.name for each in fields(kind))} - lists  # type: ignore[arg-type]
        # An older catalog lacks the newer columns.
        rows = records(connection, f"SELECT COLUMNS('^({'|'.join(names)})$') FROM {source}")
        return [(row["task_id"], msgspec.convert(row, kind)) for row in rows]

    stories = dict(read(Story, f"{own('scores')} JOIN {_tasks(task_ids)} USING (task_id) WHERE is_final"))
    for task_id, place in sorted(read(ShownNode, own("nodes")), key=lambda row: _steps(row[1].path)):
        stories[task_id].places.append(place)
    graded = (
        f"{own('samples')} JOIN (SELECT sample_id, value FROM {own('credit')}) USING (sample_id) "
        f"JOIN (SELECT COLUMNS('^({_OF_GRADES})$') FROM {own('grades')}) AS grade USING (sample_id)"
    )
    for task_id, sample in read(
        ShownSample, f"(SELECT * EXCLUDE (answer), grade.answer FROM {graded}) ORDER BY group_id, index"
    ):
        stories[task_id].samples[sample.sample_id] = sample
    for task_id, pair in read(Preference, f"{own('pairs')} ORDER BY pair_set, chosen_id, rejected_id"):
        stories[task_id].pairs.append(pair)
    return [stories[task_id] for task_id in task_ids]


def read_unsampled(connection: Connection, task_ids: Sequence[str]) -> list[dict[str, Any]]:
    """What there is to tell of tasks that never ran, in the order asked for."""
    names = {"split", "excluded", *(each.name for each in fields(Story))}
    rows = records(connection, f"SELECT COLUMNS('^({'|'.join(names)})$') FROM {_tasks(task_ids)}")
    return sorted(rows, key=lambda row: task_ids.index(row["task_id"]))


def read_disputes(connection: Connection, tree: str, task_ids: Sequence[str]) -> dict[str, dict[str, Any]]:
    """By task, the share that agrees on a wrong result, and a sample that gives it."""
    wanted = f"tree = {literal(tree)} AND {_among(task_ids)}"
    rows = records(connection, f"SELECT task_id, share, sample_id FROM disputed WHERE {wanted}")
    return {row.pop("task_id"): row for row in rows}


def read_prompts(
    connection: Connection, output: Path, tree: str, task_ids: Sequence[str]
) -> dict[str, list[Message]]:
    """The messages of each group. There are none if the catalog was copied without its folder."""
    paths = stored_files(connection, output, "prompts")[tree]
    if not all(path.is_file() for path in paths):
        return {}
    rows: list[Any] = connection.execute(
        f"SELECT group_id, messages FROM {scan(paths)} WHERE {_among(task_ids)}"
    ).fetchall()
    return dict(rows)


def _tasks(task_ids: Sequence[str]) -> str:
    return f"(FROM tasks WHERE {_among(task_ids)})"


def _among(task_ids: Sequence[str]) -> str:
    return f"task_id IN ({', '.join(map(literal, task_ids)) or 'NULL'})"


def _steps(path: str) -> list[int]:
    if path.startswith("s"):  # a selector's nodes follow the whole tree
        return [sys.maxsize, int(path[1:])]
    return [int(step) if step.isdigit() else 0 for step in path.split(".")]
