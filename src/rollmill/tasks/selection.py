"""Which of a file's tasks take part: the sample, less rows that are held out, with repeats flagged."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence

from rollmill.core.config.data import DataSource
from rollmill.core.ids import number
from rollmill.core.task import TRAIN_SPLIT, Task
from rollmill.tasks.rows import Row

Auditor = Callable[[Sequence[Task]], list[Task]]


def select_tasks(source: DataSource, tasks: Sequence[Task], seed: int, audit: Auditor) -> list[Task]:
    """Those that `limit` and `sample` choose, audited and in file order."""
    candidates = tasks[: source.limit]
    return _sample(candidates, source.sample, seed, audit) if source.sample else audit(candidates)


def _sample(tasks: Sequence[Task], size: int, seed: int, check: Auditor) -> list[Task]:
    """The `size` runnable tasks with the lowest hashes, and the excluded ones passed over on the way."""
    queue = sorted(tasks, key=lambda task: number("sample", seed, task.task_id))
    taken: list[Task] = []
    runnable = 0
    while runnable < size and len(taken) < len(queue):
        # Enough to finish at the rate seen so far, and some more, because every batch starts workers.
        expected = (size - runnable) * (len(taken) + 1) / (runnable + 1)
        batch = math.ceil(1.25 * expected) + 8 if taken else size
        if queue[len(taken)].has_image:  # one too many would cost gigabytes
            batch = size - runnable
        for task in check(queue[len(taken) : len(taken) + batch]):
            if runnable < size:
                taken.append(task)
                runnable += task.excluded is None
    return sorted(taken, key=lambda task: task.position)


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
