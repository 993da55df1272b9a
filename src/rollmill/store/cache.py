"""The row cache: values by content key, shared between jobs, runs and experiments."""

import os
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Generic, Self, TypeVar

import msgspec

from rollmill.core.errors import InfrastructureError
from rollmill.store import segments
from rollmill.store.atomic import write_text
from rollmill.store.lookup import lookup_in

Value = TypeVar("Value")

FLUSH_EVERY_S, FLUSH_BYTES = 1.0, 8_000_000
LABEL_FILE = "label.txt"


class RowCache(Generic[Value]):
    """One shelf, `<cache>/<kind>/<name>`, of values that msgspec can encode. Any thread may use it.

    Inside the `with` block, what was put reaches the disk within a second, so a killed job loses no more.
    """

    def __init__(self, cache: Path, kind: str, name: str, value_type: type[Value]) -> None:
        self.folder = cache / kind / name
        self._decoder = msgspec.msgpack.Decoder(value_type)
        self._lookup, self._has_looked, self._is_touched = lookup_in(self.folder.absolute()), False, False
        self._pending: dict[str, bytes] = {}
        self._pending_bytes = 0
        self._written: list[Path] = []
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._failure: InfrastructureError | None = None

    def __enter__(self) -> Self:
        self._closing.clear()
        self._earlier = self._versions()
        self._flusher = threading.Thread(target=self._flush_regularly, daemon=True)
        self._flusher.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.set()
        self._flusher.join()
        self.flush()
        with suppress(InfrastructureError):  # without room to merge, the rows are safe where they are
            segments.merge(self.folder, set(self._written))
        self._written.clear()

    def get(self, keys: Collection[str], *, as_first_seen: bool = False) -> Mapping[str, Value]:
        """The stored values among `keys`. Only a process's first call reads all of the shelf's keys.

        `as_first_seen` may miss rows that came after the first call, and so need not look at every new file.
        """
        look_again, self._has_looked = (
            not (as_first_seen and self._has_looked),
            self._has_looked or bool(keys),
        )
        with self._lock:
            is_pending = look_again and not self._pending.keys().isdisjoint(keys)
        if is_pending:  # only the disk can say whose value came first
            self.flush()
        try:
            found = self._lookup.find(keys, look_again=look_again) if keys else {}
        except OSError as error:
            raise InfrastructureError(f"Cannot read the cache in {self.folder}: {error}.") from error
        if found and not self._is_touched:
            self._is_touched = as_first_seen
            with suppress(OSError):
                os.utime(self.folder)  # pruning goes by last use
        return _DecodedOnAccess(found, self._decoder)

    def put(self, key: str, value: Value) -> None:
        """If the key is stored already, the stored value stays."""
        if self._failure:
            raise self._failure
        encoded = msgspec.msgpack.encode(value)
        with self._lock:
            self._pending.setdefault(key, encoded)
            self._pending_bytes += len(encoded)
        if self._pending_bytes > FLUSH_BYTES:
            self.flush()

    def was_raced(self) -> bool:
        """Whether another writer has stored one of the same keys since the `with` block began."""
        self.flush()
        try:
            if not self._written:
                return False
            new = {path for path, _ in self._versions() - self._earlier} - set(self._written)
            theirs = {key for path in new for key in segments.read_keys(path)}
            return bool(theirs) and any(
                not theirs.isdisjoint(segments.read_keys(path)) for path in self._written
            )
        except FileNotFoundError:  # it has just merged its files
            return True

    def _versions(self) -> set[tuple[Path, tuple[int, ...]]]:
        versions = set()
        for path in segments.segments(self.folder):
            with suppress(FileNotFoundError):
                versions.add((path, segments.version_of(path.stat())))
        return versions

    def label(self, text: str) -> None:
        """Tells a person whose rows these are, since a shelf's name is a hash."""
        write_text(self.folder / LABEL_FILE, text)

    def flush(self) -> None:
        with self._lock:
            if self._pending:
                self._written.append(segments.append(self.folder, self._pending))
                self._pending, self._pending_bytes = {}, 0

    def _flush_regularly(self) -> None:
        while not self._closing.wait(FLUSH_EVERY_S):
            try:
                self.flush()
            except InfrastructureError as failure:
                self._failure = failure
                return


class _DecodedOnAccess(Mapping[str, Value]):
    """Encoded, a shard's token ids take a tenth of the memory."""

    def __init__(self, encoded: dict[str, bytes], decoder: msgspec.msgpack.Decoder[Value]) -> None:
        self._encoded, self._decoder = encoded, decoder

    def __getitem__(self, key: str) -> Value:
        return self._decoder.decode(self._encoded[key])

    def __contains__(self, key: object) -> bool:
        return key in self._encoded

    def __iter__(self) -> Iterator[str]:
        return iter(self._encoded)

    def __len__(self) -> int:
        return len(self._encoded)
