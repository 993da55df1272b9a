"""Flags for a question that is asked twice, or both in train and in a held-out split."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from rollmill.core.task import TRAIN_SPLIT, Task


def overlap_flags(every: Sequence[Task], key: Callable[[Task], Hashable]) -> Callable[[Task], list[str]]:
    """Built from every task of every file, so that `limit` and `sample` hide no overlap."""
    asked = Counter((task.split, key(task)) for task in every)
    held_out = {question for split, question in asked if split != TRAIN_SPLIT}

    def flags(task: Task) -> list[str]:
        found = {
            "repeated_question": asked[task.split, key(task)] > 1,
            "heldout_question": task.split == TRAIN_SPLIT and key(task) in held_out,
        }
        return [flag for flag, holds in found.items() if holds]

    return flags


def question_key(question: str) -> str:
    """Equal for questions that differ only in case, spacing or the mark at the end."""
    return "".join(unicodedata.normalize("NFKC", question).casefold().split()).rstrip("?.!\u3002")
