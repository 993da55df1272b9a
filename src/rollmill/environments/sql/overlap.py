"""Flags that compare a task with the others: repeats, and what train shares with the held-out splits."""

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from rollmill.core.task import TRAIN_SPLIT
from rollmill.environments.sql.schema.structure import names_in
from rollmill.environments.sql.task import SqlTask
from rollmill.tasks.selection import question_key


class Overlap:
    """Built from every question of every file, so that `limit` and `sample` hide no overlap."""

    def __init__(self, questions: Sequence[SqlTask], chosen: Sequence[SqlTask]) -> None:
        """The golds of the `chosen` tasks may have been corrected."""
        self._forms = functools.cache(_forms)
        self._same_places = functools.cache(self._find_same_places)
        self._asked = Counter((task.split, _place(task), question_key(task.question)) for task in questions)
        self._held_out = {(place, question) for split, place, question in self._asked if split != TRAIN_SPLIT}
        held_out = [task for task in questions if task.split != TRAIN_SPLIT]
        both = [*held_out, *(task for task in chosen if task.split != TRAIN_SPLIT)]
        self._golds = {(_place(task), gold) for task in both for gold in task.golds}
        self._by_name: dict[str, set[str]] = defaultdict(set)
        self._by_file: dict[str, set[str]] = defaultdict(set)
        for place, db_id in {(_place(task), task.db_id) for task in held_out}:
            self._by_name[_name(place, db_id)].add(place)
            self._by_file[os.path.realpath(place)].add(place)

    def flags(self, task: SqlTask) -> list[str]:
        place, question = _place(task), question_key(task.question)
        found = {"repeated_question": self._asked[task.split, place, question] > 1}
        if task.split == TRAIN_SPLIT and self._held_out:
            same = self._same_places(place, task.db_id)
            found["heldout_question"] = any((other, question) in self._held_out for other in same)
            forms = [self._forms(gold) for gold in task.golds]
            found["heldout_gold"] = any(same & self._places_of.get(query, set()) for query, _ in forms)
            found["heldout_sql_shape"] = any(shape in self._shapes for _, shape in forms)
            found["heldout_database"] = bool(task.db_path and same)
        return [flag for flag, holds in found.items() if holds]

    @functools.cached_property
    def _shapes(self) -> set[object]:
        return {self._forms(gold)[1] for _, gold in self._golds}

    @functools.cached_property
    def _places_of(self) -> dict[object, set[str]]:
        places = defaultdict[object, set[str]](set)
        for place, gold in self._golds:
            places[self._forms(gold)[0]].add(place)
        return places

    def _find_same_places(self, place: str, db_id: str | None) -> set[str]:
        """The same file, or a namesake unless its tables differ: Spider and BIRD each have a formula_1."""
        same = self._by_file[os.path.realpath(place)]
        namesakes = self._by_name[_name(place, db_id)] - same
        return same | {other for other in namesakes if _could_be_copies(place, other)}


def _forms(sql: str) -> tuple[object, object]:
    """The query whatever its spelling, and the same without its values."""
    from rollmill.environments.sql.shape import sql_shape  # which imports sqlglot

    return sql_shape(sql, with_values=True), sql_shape(sql)


def _could_be_copies(first: str, second: str) -> bool:
    ours, theirs = names_in(first), names_in(second)
    return ours <= theirs or theirs <= ours


def _place(task: SqlTask) -> str:
    return task.db_path or ""


def _name(place: str, db_id: str | None) -> str:
    return (db_id or Path(place).name).casefold()
