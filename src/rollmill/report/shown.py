"""A task and its samples as people see them. The terminal, the page and `try` all draw this one view."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from rollmill.core.config.environments import BUILT_IN
from rollmill.core.generation import Message, Turn
from rollmill.core.records import Grade, Sample
from rollmill.core.soundness import deserves_approval, is_sound
from rollmill.core.task import Shown, Task
from rollmill.environments.loader import FRAGILE
from rollmill.report.catalog import Connection, literal, records, scan, stored_files
from rollmill.report.wording import OUTCOMES, excerpt, spaced

_DIFF = re.compile(r"^(diff --git |@@ -\d)", re.MULTILINE)
_BARE_MESSAGE = re.compile(r'\{.*"role": .*\}')  # a line of the renderer's MESSAGES_AS_LINES


@dataclass(frozen=True, kw_only=True)
class ShownSample:
    """A sample with its grade and credit."""

    sample_id: str
    group_id: str
    stage: str
    extra: bool
    text: str
    turns: list[Turn] | None
    finish_reason: str
    sampling: str  # how it was drawn and how it ended

    answer: str | None
    is_diff: bool
    excerpt: str
    result: str | None  # of running the answer
    outcome: str | None  # None for a critique
    label: str  # the outcome in words, or a critique's verdict
    reward: float | None
    value: float | None  # None until the tree is whole
    figures: list[str]  # these two, and the reward's parts, in words
    findings: list[str]  # its flags, its kinds of mistake, also in calling tools, and whether it is fragile
    flags: list[str]
    mistakes: list[str]
    judge_replies: list[str]
    fragile: bool
    choice: int | None
    is_sound: bool


@dataclass(frozen=True, kw_only=True)
class ShownNode:
    path: str
    parent: str | None
    stage: str
    sample_id: str | None
    candidates: list[str]  # the samples that a selector was shown


@dataclass(frozen=True, kw_only=True)
class ShownPair:
    pair_id: str
    pair_set: str
    chosen_id: str
    rejected_id: str
    margin: float
    signal: str  # what ranks the set, and so what these two are
    chosen_score: float
    rejected_score: float


class Standing(NamedTuple):
    """A task's final score in one tree."""

    tree: str
    accuracy: float
    reward: float
    outcome: str | None  # of the answer that was chosen, won the vote or weighs most
    excerpt: str  # of that answer


@dataclass(frozen=True, kw_only=True)
class ShownTask:
    task_id: str
    split: str
    family: str
    difficulty: str | None
    flags: list[str]
    excluded: str | None
    question: str
    shown: Shown  # what its environment tells of it
    target: str | None  # as JSON, where a user's environment names no golds

    # What happened to it in one tree.
    tree: str = ""
    accuracy: float | None = None
    nodes: list[ShownNode] = field(default_factory=list)  # each after its parent, depth first
    samples: dict[str, ShownSample] = field(default_factory=dict)
    pairs: list[ShownPair] = field(default_factory=list)

    @property
    def paths(self) -> dict[str, str]:
        """Of each sample's first node."""
        return {node.sample_id: node.path for node in reversed(self.nodes) if node.sample_id}


def shown_task(task: Task) -> ShownTask:
    return ShownTask(
        task_id=task.task_id,
        split=task.split,
        family=task.family,
        difficulty=task.difficulty,
        flags=task.flags,
        excluded=task.excluded,
        question=task.question,
        shown=task.shown,
        target=None if task.shown.golds or task.environment in BUILT_IN else task.target_json,
    )


def shown_sample(
    sample: Sample, grade: Grade, *, value: float | None = None, draft: Grade | None = None
) -> ShownSample:
    """`draft` is the grade of the latest answer above it."""
    outcome = "correct" if grade.correct else "wrong" if grade.status == "ok" else grade.status
    verdict = f"says {grade.verdict}" if grade.verdict else "no verdict"
    tokens = "" if sample.completion_tokens is None else f"{sample.completion_tokens:,} tokens, "
    figures = [] if grade.reward is None else [f"reward {grade.reward:.2f}"]
    figures += [f"{name} {part:.2f}" for name, part in grade.parts.items()]
    figures += ["extra"] if sample.extra else [] if value is None else [f"value {value:.2f}"]
    if sample.finish_reason not in ("stop", "submitted", "content_filter"):
        figures.append(f"cut off by {spaced(sample.finish_reason)}")
    miscalls = dict.fromkeys(turn.mistake for turn in sample.turns or () if turn.mistake)
    return ShownSample(
        sample_id=sample.sample_id,
        group_id=sample.group_id,
        stage=sample.stage,
        extra=sample.extra,
        text=sample.text,
        turns=sample.turns,
        finish_reason=sample.finish_reason,
        sampling=f"{tokens}temperature {sample.temperature:g}, finish reason: {sample.finish_reason}",
        answer=grade.answer,
        is_diff=bool(_DIFF.search(grade.answer or "")),
        excerpt=_in_brief(grade.answer) if grade.answer else excerpt(sample.text),
        result=grade.preview or grade.feedback or grade.error,
        outcome=outcome,
        label=OUTCOMES[outcome] if outcome else verdict,
        reward=grade.reward,
        value=value,
        figures=figures,
        findings=[*grade.mistakes, *[FRAGILE] * bool(grade.fragile), *grade.flags, *miscalls],
        flags=grade.flags,
        mistakes=grade.mistakes,
        judge_replies=grade.judge_replies,
        fragile=bool(grade.fragile),
        choice=grade.choice,
        is_sound=is_sound(sample, grade, deserves_approval(draft)),
    )


def _in_brief(answer: str) -> str:
    """Its start, or the size of a patch."""
    if not _DIFF.search(answer):
        return excerpt(answer)
    added = removed = 0
    in_hunk = False
    for line in answer.split("\n"):
        in_hunk = line.startswith("@@") or (in_hunk and not line.startswith("diff "))
        added += in_hunk and line.startswith("+")
        removed += in_hunk and line.startswith("-")
    return f"+{added} -{removed} lines"


def read_tasks(connection: Connection, task_ids: Sequence[str]) -> list[ShownTask]:
    """Without their rollouts, in the order asked for."""
    rows = {
        row["task_id"]: {name: value for name, value in row.items() if value is not None}
        for row in records(connection, f"FROM tasks WHERE {among(task_ids)}")
    }
    return [shown_task(msgspec.convert(rows[task_id], Task)) for task_id in task_ids]


def read_rollouts(connection: Connection, tree: str, task_ids: Sequence[str]) -> Iterator[ShownTask]:
    """In the order asked for. Every task must have run in the tree."""

    def read(table: str, columns: str = "*") -> dict[str, list[dict[str, Any]]]:
        query = f"SELECT {columns} FROM {table} WHERE tree = {literal(tree)} AND {among(task_ids)}"
        by_task = defaultdict(list)
        for row in records(connection, query):
            by_task[row["task_id"]].append(row)
        return by_task

    samples, grades, scores = map(read, ("samples", "grades", "scores"))
    pairs = read("pairs JOIN pair_sets USING (pair_set, stage)")
    nodes = read("nodes", "task_id, path, parent, stage, sample_id, candidates")
    credit = read("credit", "task_id, sample_id, value, draft_id")
    for task in read_tasks(connection, task_ids):
        own = task.task_id
        graded = {row["sample_id"]: msgspec.convert(row, Grade) for row in grades[own]}
        credited = {row["sample_id"]: row for row in credit[own]}
        shown = {}
        for row in sorted(samples[own], key=itemgetter("group_id", "index")):
            sample, earned = msgspec.convert(row, Sample), credited[row["sample_id"]]
            grade, draft = graded[sample.sample_id], graded.get(earned["draft_id"])
            shown[sample.sample_id] = shown_sample(sample, grade, value=earned["value"], draft=draft)
        own_pairs = sorted(pairs[own], key=itemgetter("pair_set", "chosen_id", "rejected_id"))
        yield replace(
            task,
            tree=tree,
            accuracy=next(row["accuracy"] for row in scores[own] if row["is_final"]),
            nodes=sorted(msgspec.convert(nodes[own], list[ShownNode]), key=_steps),
            samples=shown,
            pairs=msgspec.convert(own_pairs, list[ShownPair]),
        )


def _steps(node: ShownNode) -> list[int]:
    if node.path.startswith("s"):  # a selector's nodes follow the whole tree
        return [sys.maxsize, int(node.path[1:])]
    return [int(step) if step.isdigit() else 0 for step in node.path.split(".")]


def read_prompts(
    connection: Connection, output: Path, tree: str, task_ids: Sequence[str]
) -> dict[str, list[Message]]:
    """What the model got, by group. There are none if the catalog was copied without its folder."""
    paths = stored_files(connection, output, "prompts")[tree]
    if not all(path.is_file() for path in paths):
        return {}
    query = f"SELECT group_id, text, messages FROM {scan(paths)} WHERE {among(task_ids)}"
    return {group_id: _as_sent(*prompt) for group_id, *prompt in connection.execute(query).fetchall()}


def _as_sent(text: str, messages: list[Message]) -> list[Message]:
    """A template adds tools and often a system message. Where there is none, the text is a line for each."""
    *lines, end = text.split("\n")
    if end or not (lines and _BARE_MESSAGE.fullmatch(lines[-1])):
        return [Message(role="through the chat template", content=text)]
    tools = "\n".join(lines[: -len(messages)])
    return [Message(role="tools", content=tools), *messages] if tools else messages


def read_standings(connection: Connection, task_ids: Sequence[str]) -> dict[str, list[Standing]]:
    """How each task fared in every tree that it ran in, in the order of the rounds."""
    rows = connection.execute(
        "SELECT task_id, tree, accuracy, score.reward, outcome, answer "
        f"FROM (FROM scores WHERE is_final AND {among(task_ids)}) AS score JOIN trees USING (tree) "
        "LEFT JOIN (SELECT tree, task_id, arg_min(final_id, (-weight, path)) AS final_id FROM leaves "
        f"WHERE {among(task_ids)} GROUP BY ALL) USING (tree, task_id) "
        "LEFT JOIN (SELECT tree AS own, sample_id, outcome, answer FROM grades "
        f"WHERE {among(task_ids)}) ON own = tree AND sample_id = coalesce(chosen_id, voted_id, final_id) "
        "ORDER BY NOT trees.greedy, position"
    )
    found = defaultdict(list)
    for task_id, tree, accuracy, reward, outcome, answer in iter(rows.fetchone, None):
        found[task_id].append(Standing(tree, accuracy, reward, outcome, _in_brief(answer or "")))
    return found


def among(task_ids: Sequence[str]) -> str:
    return f"task_id IN ({', '.join(map(literal, task_ids))})"
