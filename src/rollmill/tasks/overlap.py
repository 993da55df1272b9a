"""Questions that are asked twice or on both sides of a split, and rows that say that they are held out."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence

from rollmill.core.task import TRAIN_SPLIT, Task
from rollmill.tasks.rows import Row

HELDOUT_ROW = "heldout_row"
_SPLIT_COLUMNS = ("split", "data_split", "dataset_split", "split_name", "partition")
_HELD_OUT = re.compile(
    r"(?<![a-z])(?:test(?:ing|mini)?|(?:mini)?dev(?:elopment|test)?|val(?:id(?:ation)?)?|eval(?:uation)?"
    r"|h[eo]ld.?out)(?:set)?(?![a-z])"
)


def heldout_exclusion(row: Row, held_out: Collection[str]) -> str | None:
    """For a row of a train file whose own split is a held-out one: a usual name, or one of `held_out`."""
    nested = (row.record.get(name) for name in ("extra_info", "metadata"))  # verl's and Inspect's
    said = [row.first(_SPLIT_COLUMNS)[1], *(each.get("split") for each in nested if isinstance(each, dict))]
    for split in (each.strip() for each in said if isinstance(each, str)):
        if split in held_out or (_HELD_OUT.search(split.lower()) and TRAIN_SPLIT not in split.lower()):
            return (
                f"{HELDOUT_ROW}: {row.record.where} says that its split is {split!r:.40}. "
                "Read it as a held-out split, or remove that field to train on it."
            )
    return None


def is_heldout_row(task: Task) -> bool:
    return (task.excluded or "").startswith(HELDOUT_ROW)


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
