"""Finds the task that each row of replies answers."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from rollmill.core.errors import InputError
from rollmill.core.progress import say
from rollmill.core.task import Task
from rollmill.tasks.replies import ReplyRow
from rollmill.tasks.selection import question_key

_NUMBERED = re.compile(r"(.+?)[-_#:/|.]+\d+")
_EXAMPLES = 3


@dataclass(frozen=True, slots=True)
class Unused:
    """A reply that is not graded, or a request that gave none."""

    where: str
    kind: Literal["no_task", "failed_request"]
    task_id: str | None
    reason: str


@dataclass
class Matches:
    rows: dict[str, list[ReplyRow]] = field(default_factory=dict)  # by task id, in the file's order
    unused: list[Unused] = field(default_factory=list)

    def report(self, path: Path) -> None:
        for kind, words in (("no_task", "replies with no task"), ("failed_request", "failed requests")):
            if own := [each for each in self.unused if each.kind == kind]:
                examples = list(dict.fromkeys(f"{each.where}: {each.reason}" for each in own))[:_EXAMPLES]
                say("\n  ".join([f"Warning: {path} has {words}, {len(own):,} in all:", *examples]))


class _NoTaskError(Exception):
    """Its message says why."""


def match_replies(rows: Iterable[ReplyRow], tasks: Sequence[Task]) -> Matches:
    """A file of which no row finds a task is an error, since it is surely the wrong one."""
    finder, matches = _Finder(tasks), Matches()
    for row in rows:
        try:
            task_id = finder.task_of(row).task_id
        except _NoTaskError as error:
            matches.unused += [Unused(row.where, "no_task", row.task_id, str(error))] * len(row.replies)
            continue
        matches.rows.setdefault(task_id, []).append(row)
        faults = (each.fault for each in row.replies if each.fault)
        matches.unused += [Unused(row.where, "failed_request", task_id, fault) for fault in faults]
    if matches.unused and not matches.rows:
        first = matches.unused[0]
        raise InputError(
            f"{first.where}: {first.reason}, and no other row finds its task either. Each needs a `task_id`, "
            f"such as {tasks[0].task_id!r}, or its task's `question`."
        )
    return matches


class _Finder:
    def __init__(self, tasks: Sequence[Task]) -> None:
        self._by_id = {task.task_id: task for task in tasks}
        self._by_question = defaultdict[str, list[Task]](list)
        for task in tasks:
            self._by_question[question_key(task.question)].append(task)
        self._dealt = Counter[str]()

    def task_of(self, row: ReplyRow) -> Task:
        asked = self._by_question.get(question_key(row.question), []) if row.question else []
        if task := self._named(row):
            if asked and question_key(task.question) != question_key(asked[0].question):
                raise _NoTaskError(
                    f"its id is {task.task_id!r}, but its question is that of {asked[0].task_id!r}"
                )
            if not _shares_database(row, task):
                raise _NoTaskError(f"it is about {row.db_id!r}, but {task.task_id!r} is about {task.db_id!r}")
            return task
        if asked := [task for task in asked if _shares_database(row, task)]:
            return self._among(asked, row)
        if row.task_id:
            raise _NoTaskError(f"no task has the id {row.task_id!r:.80}")
        if not row.question:
            raise _NoTaskError("it names no task")
        raise _NoTaskError(f"no task asks {row.question!r:.80}" + f" of {row.db_id!r}" * bool(row.db_id))

    def _named(self, row: ReplyRow) -> Task | None:
        name = row.task_id or ""
        if name not in self._by_id and row.may_be_numbered and (numbered := _NUMBERED.fullmatch(name)):
            name = numbered[1]
        return self._by_id.get(name)

    def _among(self, asked: list[Task], row: ReplyRow) -> Task:
        """Tasks that ask exactly the same take their rows in turn."""
        asked = [task for task in asked if task.question == row.question] or asked
        if row.evidence:
            asked = [task for task in asked if task.evidence.strip() == row.evidence.strip()] or asked
        if len({(task.db_id, task.evidence, task.inputs_json) for task in asked}) > 1:
            raise _NoTaskError(f"its question fits both {asked[0].task_id!r} and {asked[-1].task_id!r}")
        self._dealt[asked[0].task_id] += 1
        return asked[(self._dealt[asked[0].task_id] - 1) % len(asked)]


def _shares_database(row: ReplyRow, task: Task) -> bool:
    names = {task.db_id or "", Path(task.db_path or "").stem}
    return not (row.db_id and task.db_id) or row.db_id.casefold() in {name.casefold() for name in names}
