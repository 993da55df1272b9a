"""Computes a value once, be it a query's result or a user's grade, for all threads and all jobs."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Set
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

import msgspec

if TYPE_CHECKING:
    from rollmill.store.cache import RowCache

Value = TypeVar("Value")

_OBJECT_BYTES = 900  # what a value and its key take in memory, besides the value's text


class Memo(Generic[Value]):
    """The values used last are in memory, up to `memory_bytes`. With a `cache`, the rest are there."""

    def __init__(
        self, cache: Path | None, kind: str, name: str, value_type: type[Value], memory_bytes: int
    ) -> None:
        self._cache, self._namespace, self._room = cache, (kind, name, value_type), memory_bytes
        self._rows: RowCache[Value] | None = None
        self._closing = ExitStack()
        self._recent = OrderedDict[str, tuple[Value, int]]()  # each with its size
        self._own: dict[str, int] = {}  # the hash of each value that was stored
        self._reserved: set[str] = set()
        self._changed = threading.Condition()

    @contextmanager
    def reserving(
        self, keys: Set[str], *, stored: bool = True
    ) -> Iterator[tuple[dict[str, Value], Callable[[str, Value], None]]]:
        """The values that are known, and a function that keeps another.

        A thread that wants one of the missing keys waits until it is kept, or the block ends.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._reserved.isdisjoint(keys))
            found = {key: self._recall(key) for key in keys if key in self._recent}
            missing = set(keys - found.keys())
            rows = self._open() if stored and missing else None
            self._reserved |= missing

        def keep(key: str, value: Value) -> None:
            if rows:
                rows.put(key, value)
                self._own[key] = hash(value)
            with self._changed:
                self._remember(key, value)
                self._release(missing & {key}, missing)

        try:
            found.update(rows.get(missing) if rows else {})
            self._release(missing & found.keys(), missing)
            yield found, keep
        finally:
            self._release(set(missing), missing)

    def was_raced(self) -> bool:
        """Whether another job has stored a different value first, so that what used ours must be redone."""
        stored = self._rows.get(self._own) if self._rows and self._rows.was_raced() else {}
        return any(hash(value) != self._own[key] for key, value in stored.items())

    def close(self) -> None:
        self._closing.close()

    def _open(self) -> "RowCache[Value] | None":
        """It stays open, so that many small batches do not leave a file each."""
        if self._cache and not self._rows:
            from rollmill.store.cache import RowCache  # workers and the reward do without pyarrow

            self._rows = self._closing.enter_context(RowCache(self._cache, *self._namespace))
        return self._rows

    def _recall(self, key: str) -> Value:
        self._recent.move_to_end(key)
        return self._recent[key][0]

    def _remember(self, key: str, value: Value) -> None:
        if key not in self._recent:
            self._recent[key] = value, (size := _OBJECT_BYTES + len(msgspec.msgpack.encode(value)))
            self._room -= size
        while self._room < 0:
            self._room += self._recent.popitem(last=False)[1][1]

    def _release(self, keys: set[str], held: set[str]) -> None:
        with self._changed:
            held -= keys
            self._reserved -= keys
            self._changed.notify_all()
