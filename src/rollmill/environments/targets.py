"""Finds the tasks of a user's environment whose target is blank.

A row's other fields are often notes, which may well be blank. The target is what its scoring code names.
"""

import inspect
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from types import CodeType, FunctionType

from rollmill.core.task import Task
from rollmill.tasks.rows import is_blank

_LABELS = {"task_id", "instance_id", "family", "difficulty", "split", "environment"}
_USUAL = {"answer", "target", "label", "gold", "solution", "expected", "reference", "ground_truth"}
_SCORING = ("score", "score_batch", "grade", "session")
_NO_NUMBER = ("NaN", "nan", "#N/A")  # as a CSV holds it


def without_blank_targets(environment: object, tasks: Sequence[Task], every: Sequence[Task]) -> list[Task]:
    """Excludes a task that lacks all of its target, or a part that most of its family has in `every`."""
    named = set(_texts_in(environment)) - _LABELS
    sizes, filled = Counter[str](), Counter[tuple[str, str]]()
    for task in every:
        sizes[task.family] += 1
        filled.update(
            {(task.family, name): int(not _is_missing(value)) for name, value in task.target.items()}
        )
    fields = {family: {name for own, name in filled if own == family} for family in sizes}

    def checked(task: Task) -> Task:
        target, present = task.target, fields.get(task.family, set())
        wanted = present & named or present & _USUAL
        blank = sorted(name for name in wanted if _is_missing(target.get(name)))
        if len(blank) < len(wanted):
            needed = wanted & _USUAL or wanted  # beside an `answer`, a `unit` or a `tolerance` is optional
            blank = [n for n in blank if n in needed and 2 * filled[task.family, n] >= sizes[task.family]]
        return replace(task, excluded=f"no_target: its `{blank[0]}` is blank") if blank else task

    return [task if task.excluded else checked(task) for task in tasks]


def _is_missing(value: object) -> bool:
    return is_blank(value) or (isinstance(value, str) and value.strip() in _NO_NUMBER)


def _texts_in(environment: object) -> Iterator[str]:
    """The strings in its scoring methods, and in the options, constants and helpers that those use."""
    modules = {kind.__module__ for kind in type(environment).__mro__[:-1]} - {"rollmill.environments.base"}
    seen = set()

    def members(names: Sequence[str]) -> list[object]:
        return [inspect.getattr_static(environment, name, None) for name in names]

    def texts(items: Iterable[object], scope: dict[str, object]) -> Iterator[str]:
        for item in items:
            if id(item) in seen:
                continue
            seen.add(id(item))
            if isinstance(item, str):
                yield item
            elif isinstance(item, tuple | list):
                yield from texts(item, scope)
            elif isinstance(item, CodeType):
                used = [*members(item.co_names), *map(scope.get, item.co_names)]
                yield from texts([*item.co_consts, *used], scope)
            elif isinstance(item, type) and item.__module__ in modules:
                yield from texts(vars(item).values(), scope)
            elif isinstance(item, FunctionType | staticmethod) and item.__module__ in modules:
                function = inspect.unwrap(item)
                yield from texts([function.__code__], function.__globals__)

    return texts(members(_SCORING), {})
