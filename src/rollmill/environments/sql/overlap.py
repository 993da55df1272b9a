"""Flags that compare a task with the others: repeats, and what train shares with the held-out splits."""

import functools
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from rollmill.core.task import TRAIN_SPLIT, Task
from rollmill.environments.sql.lexer import tokens
from rollmill.environments.sql.schema.structure import names_in
from rollmill.tasks.overlap import question_key

_BEFORE_VALUE = {"=", "<", ">", "like", "between"}
_BEFORE_TABLE = {"from", "join", ","}
_QUOTES = '"`[]'
_RANGE = ["between", "?", "and"]
_IMPLIED = {"inner", "outer", "asc", ";"}
_VALUE_LIST = re.compile(r"\?(?: , \?)+")


class Overlap:
    """Built from every question of every file, so that `limit` and `sample` hide no overlap."""

    def __init__(self, questions: Sequence[Task]) -> None:
        self._shape = functools.cache(sql_shape)
        self._same_places = functools.cache(self._find_same_places)
        self._asked = Counter((task.split, _place(task), question_key(task.question)) for task in questions)
        self._held_out = {(place, question) for split, place, question in self._asked if split != TRAIN_SPLIT}
        held_out = [task for task in questions if task.split != TRAIN_SPLIT]
        self._gold = {task.gold_sql for task in held_out if task.gold_sql}
        self._by_name: dict[str, set[str]] = defaultdict(set)
        self._by_file: dict[str, set[str]] = defaultdict(set)
        for place, db_id in {(_place(task), task.db_id) for task in held_out}:
            self._by_name[_name(place, db_id)].add(place)
            self._by_file[os.path.realpath(place)].add(place)

    def flags(self, task: Task) -> list[str]:
        place, question = _place(task), question_key(task.question)
        found = {"repeated_question": self._asked[task.split, place, question] > 1}
        if task.split == TRAIN_SPLIT and self._held_out:
            same = self._same_places(place, task.db_id)
            found["heldout_question"] = any((other, question) in self._held_out for other in same)
            found["heldout_sql_shape"] = (
                task.gold_sql is not None and self._shape(task.gold_sql) in self._shapes
            )
            found["heldout_database"] = bool(task.db_path and same)
        return [flag for flag, holds in found.items() if holds]

    @functools.cached_property
    def _shapes(self) -> set[str]:
        return set(map(self._shape, self._gold))

    def _find_same_places(self, place: str, db_id: str | None) -> set[str]:
        """The same file, or a namesake unless its tables differ: Spider and BIRD each have a formula_1."""
        same = self._by_file[os.path.realpath(place)]
        namesakes = self._by_name[_name(place, db_id)] - same
        return same | {other for other in namesakes if _could_be_copies(place, other)}


def _could_be_copies(first: str, second: str) -> bool:
    ours, theirs = names_in(first), names_in(second)
    return ours <= theirs or theirs <= ours


def _place(task: Task) -> str:
    return task.db_path or ""


def _name(place: str, db_id: str | None) -> str:
    return (db_id or Path(place).name).casefold()


def sql_shape(sql: str) -> str:
    """The query without literals, aliases, comments, quoting, case or spacing.

    A scan of tokens is enough to compare shapes, and unlike a parse it is cheap and works on invalid SQL.
    """
    shape = ["", ""]
    for token in _without_aliases([token[0] for token in tokens(sql.lower()) if token[0] not in _IMPLIED]):
        if token[0] in "'.0123456789" or (token[0] == '"' and _expects_value(shape)):
            if shape[-1] == "-" and shape[-2] in _BEFORE_VALUE:
                shape.pop()
            shape.append("?")
        else:
            shape.append(token.strip(_QUOTES))
    return _VALUE_LIST.sub("?", " ".join(shape[2:]).replace("< >", "! =").replace("= =", "="))


def _without_aliases(words: list[str]) -> Iterator[str]:
    """Drops `AS name`, a table's alias without `AS`, and the `name.` before a column."""
    qualifiers = {token for token, after in itertools.pairwise(words) if after == "."}
    aliases = {after for token, after in itertools.pairwise(words) if token == "as"} - {"("}
    padded = ["", "", *words, ""]
    for earlier, previous, token, after in zip(padded, padded[1:], words, padded[3:], strict=False):
        follows_table = earlier in _BEFORE_TABLE and previous not in (*_BEFORE_TABLE, ".", "(")
        declares = (previous == "as" and token != "(") or (follows_table and token in qualifiers)
        if declares or after == "." or token in (".", "as"):
            continue
        if previous == ".":
            yield token.strip(_QUOTES) or token
        else:
            yield "@" if previous == "by" and token in aliases else token


def _expects_value(shape: list[str]) -> bool:
    """Spider writes strings in double quotes, which elsewhere hold names."""
    return shape[-1] in _BEFORE_VALUE or shape[-2:] in (["in", "("], ["?", ","]) or shape[-3:] == _RANGE
