"""Which task each stored reply answers, and the order of a task's replies."""

import functools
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
from rollmill.tasks.rows import QUESTION_COLUMNS
from rollmill.tasks.selection import question_key

_NUMBERED = re.compile(r"(.+?)[-_#:/|.]+(\d{1,18})")
_OPENING = 8  # characters of a question by which it is sought in a prompt. A shorter one could be chance
_WORD_START = re.compile(r"(?<![A-Za-z0-9])\S")
_WORD_GOES_ON = re.compile(r"\w\w|\d[.,]\d")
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
    rows: dict[str, list[ReplyRow]] = field(default_factory=dict)  # by task id, in the order of their samples
    unused: list[Unused] = field(default_factory=list)

    def report(self, path: Path) -> None:
        for kind, words in (("no_task", "replies with no task"), ("failed_request", "failed requests")):
            if own := [each for each in self.unused if each.kind == kind]:
                examples = list(dict.fromkeys(f"{each.where}: {each.reason}" for each in own))[:_EXAMPLES]
                say("\n  ".join([f"Warning: {path} has {words}, {len(own):,} in all:", *examples]))
        replies = (each for rows in self.rows.values() for row in rows for each in row.replies)
        unknown = Counter(f"{each.unknown_reason!r:.60}" for each in replies if each.unknown_reason)
        for reason, count in unknown.most_common(_EXAMPLES):
            say(f"Warning: {path}: {count:,} replies count as cut off, as their finish reason is {reason}.")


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
        faults = (each.failure for each in row.replies if each.failure)
        matches.unused += [Unused(row.where, "failed_request", task_id, fault) for fault in faults]
    if matches.unused and not matches.rows:
        first = matches.unused[0]
        raise InputError(
            f"{first.where}: {first.reason}, and no other row finds its task either. Each needs a `task_id`, "
            f"such as {tasks[0].task_id!r}, or its task's `question`. A replay's `fields` can name either."
        )
    for task_id, own in matches.rows.items():
        own.sort(key=functools.partial(_request_number, task_id))
    return matches


def _request_number(task_id: str, row: ReplyRow) -> int:
    """A batch returns its results in any order."""
    numbered = row.may_be_numbered and row.task_id != task_id and _NUMBERED.fullmatch(row.task_id or "")
    return int(numbered[2]) if numbered else -1


class _Finder:
    def __init__(self, tasks: Sequence[Task]) -> None:
        self._by_id = {task.task_id: task for task in tasks}
        self._by_question = defaultdict[str, list[Task]](list)
        for task in tasks:
            self._by_question[question_key(task.question)].append(task)
        self._dealt = Counter[str]()
        self._asked_in = functools.lru_cache(1024)(self._find_in)

    def task_of(self, row: ReplyRow) -> Task:
        asked = self._by_question.get(question_key(row.question), []) if row.question else []
        if task := self._named(row):
            if asked and question_key(task.question) != question_key(asked[0].question):
                raise _NoTaskError(
                    f"its id is {task.task_id!r}, but its question is that of {asked[0].task_id!r}"
                )
            if not _shares_database(row, task):
                raise _NoTaskError(
                    f"it is about {row.db_id!r}, but {task.task_id!r} is about {task.inputs['db_id']!r}"
                )
            return task
        if row.question and row.may_be_a_prompt and not asked:
            asked = self._asked_in(row.question)
        if asked := [task for task in asked if _shares_database(row, task)]:
            return self._among(asked, row)
        if row.task_id:
            raise _NoTaskError(f"no task has the id {row.task_id!r:.80}")
        if not row.question:
            raise _NoTaskError("it names no task")
        raise _NoTaskError(f"no task asks {row.question!r:.80}" + f" of {row.db_id!r}" * bool(row.db_id))

    @functools.cached_property
    def _by_opening(self) -> dict[str, set[str]]:
        questions = defaultdict[str, set[str]](set)
        for task in self._by_id.values():
            if len(question := " ".join(task.question.split())) >= _OPENING:
                questions[question[:_OPENING]].add(question)
        return questions

    def _find_in(self, prompt: str) -> list[Task]:
        """The tasks whose question the prompt holds word for word, other than as a part of a longer one."""
        text = " ".join(prompt.split())
        found = {
            question
            for at in (word.start() for word in _WORD_START.finditer(text))
            for question in self._by_opening.get(text[at : at + _OPENING], ())
            if text.startswith(question, at) and not _WORD_GOES_ON.match(text, at + len(question) - 1)
        }
        whole = sorted(each for each in found if not any(each in other for other in found - {each}))
        if len(keys := dict.fromkeys(map(question_key, whole))) > 1:
            first, second, *_ = (self._by_question[key][0].task_id for key in keys)
            raise _NoTaskError(f"its prompt holds the questions of both {first!r} and {second!r}")
        return [task for key in keys for task in self._by_question[key]]

    def _named(self, row: ReplyRow) -> Task | None:
        name = row.task_id or ""
        if name not in self._by_id and row.may_be_numbered and (numbered := _NUMBERED.fullmatch(name)):
            name = numbered[1]
        return self._by_id.get(name)

    def _among(self, asked: list[Task], row: ReplyRow) -> Task:
        """Tasks that ask exactly the same take their rows in turn."""
        asked = [task for task in asked if task.question == row.question] or asked
        if row.evidence:
            asked = [task for task in asked if _evidence(task) == row.evidence.strip()] or asked
        if len({_asked(task) for task in asked}) > 1:
            raise _NoTaskError(f"its question fits both {asked[0].task_id!r} and {asked[-1].task_id!r}")
        self._dealt[asked[0].task_id] += 1
        return asked[(self._dealt[asked[0].task_id] - 1) % len(asked)]


def _shares_database(row: ReplyRow, task: Task) -> bool:
    db_id = str(task.inputs.get("db_id") or "")
    names = {db_id, Path(task.metadata.get("db_path") or "").stem}
    return not (row.db_id and db_id) or row.db_id.casefold() in {name.casefold() for name in names}


def _evidence(task: Task) -> str:
    return str(task.inputs.get("evidence") or "").strip()


def _asked(task: Task) -> str:
    """Its inputs, but for the question, whose spelling may differ. A conversation counts whole."""
    inputs = task.inputs.items()
    return repr({k: v for k, v in inputs if k not in QUESTION_COLUMNS or isinstance(v, list)})
