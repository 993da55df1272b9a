"""The stored grades of a user's environment, so that each is computed once and every job sees the same."""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Set
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rollmill.environments.base import Judged
from rollmill.store.cache import RowCache

RECENT = 1024


class GradeCache:
    """Any thread may use it."""

    def __init__(self, cache: Path, name: str) -> None:
        self._closing = ExitStack()
        self._shelf = self._closing.enter_context(RowCache(cache, "grades", name, Judged))
        self._own: dict[str, int] = {}  # the hash of each grade that was put
        self._recent = OrderedDict[str, Judged]()  # reading these back would cost a file for each batch
        self._reserved: set[str] = set()
        self._changed = threading.Condition()

    @contextmanager
    def reserving(self, keys: Set[str]) -> Iterator[dict[str, Judged]]:
        """The grades that are stored. A thread that wants one of the keys waits until the block ends."""
        with self._changed:
            self._changed.wait_for(lambda: self._reserved.isdisjoint(keys))
            self._reserved |= keys
            found = {key: self._recent[key] for key in keys if key in self._recent}
            rest = keys - found.keys()
        try:
            yield found | dict(self._shelf.get(rest))
        finally:
            with self._changed:
                self._reserved -= keys
                self._changed.notify_all()

    def put(self, key: str, judged: Judged) -> None:
        self._shelf.put(key, judged)
        with self._changed:
            self._own[key] = hash(judged)
            self._recent[key] = judged
            if len(self._recent) > RECENT:
                self._recent.popitem(last=False)

    def was_raced(self) -> bool:
        stored = self._shelf.get(self._own) if self._shelf.was_raced() else {}
        return any(hash(judged) != self._own[key] for key, judged in stored.items())

    def close(self) -> None:
        self._closing.close()
