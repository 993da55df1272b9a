"""The trees that a job has started and not yet written, kept within a bound on memory."""

import pickle
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from io import BufferedRandom
from pathlib import Path

from rollmill.core.config.stages import Stage
from rollmill.rollout.tree import TaskTree
from rollmill.store.atomic import writing_in

GROWING_BYTES, FINISHED_BYTES = 300_000_000, 50_000_000
TOKEN_BYTES = 17  # its text, its id and its log-probability


class Window:
    """Trees leave in the order in which they came. Those that finish behind a slow one wait in `folder`."""

    def __init__(self, stages: Sequence[Stage], folder: Path) -> None:
        self._stages, self._folder = stages, folder
        self._started = self._ended = self._taken = 0
        self._growing_bytes = self._finished_bytes = 0
        self._usual_bytes = 0.0
        self._finished: dict[int, TaskTree] = {}
        self._on_disk: dict[int, BufferedRandom] = {}

    @property
    def is_empty(self) -> bool:
        return self._taken == self._started

    @property
    def has_room(self) -> bool:
        """A growing tree is taken to become as large as the finished ones."""
        expected = (self._started - self._ended) * self._usual_bytes
        return max(self._growing_bytes, expected) < GROWING_BYTES

    def add(self, tree: TaskTree) -> int:
        """Returns its position."""
        if not self._ended:
            self._usual_bytes = max(self._usual_bytes, self._with_longest_replies(tree))
        tree.on_growth = self._count
        self._count(tree.size)
        self._started += 1
        return self._started - 1

    def set_aside(self, tree: TaskTree, position: int) -> None:
        """The tree has finished."""
        tree.on_growth = None
        self._count(-tree.size)
        self._ended += 1
        self._usual_bytes += (tree.size - self._usual_bytes) / min(self._ended + 1, 16)
        self._finished[position] = tree
        self._finished_bytes += tree.size
        if self._finished_bytes > FINISHED_BYTES:
            self._spill()

    def take_next(self) -> TaskTree | None:
        """None while it is still growing."""
        if tree := self._finished.pop(self._taken, None):
            self._finished_bytes -= tree.size
        elif file := self._on_disk.pop(self._taken, None):
            tree = pickle.load(file)
            if not file.peek(1):
                file.close()
        self._taken += tree is not None
        return tree

    def close(self) -> None:
        for file in set(self._on_disk.values()):
            with suppress(OSError):  # a full disk refuses the last bytes again
                file.close()

    def _spill(self) -> None:
        """The file has no name, so even a killed job leaves nothing behind."""
        with writing_in(self._folder):
            file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            for position in sorted(self._finished):
                pickle.dump(self._finished.pop(position), file)
                self._on_disk[position] = file
            file.seek(0)
        self._finished_bytes = 0

    def _with_longest_replies(self, tree: TaskTree) -> int:
        size, samples = tree.size, len(tree.levels[-1]) if tree.levels else 1
        for stage in (each for each in self._stages if not each.selects):
            samples *= 1 if stage.paired_with else stage.k
            size += samples * stage.max_tokens * TOKEN_BYTES
        return size

    def _count(self, size: int) -> None:
        self._growing_bytes += size
