"""Finds keys in a folder of segments, through an index in memory of 12 bytes a key."""

import functools
import os
import threading
from collections import OrderedDict
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rollmill.store.segments import SegmentFile, version_of

RETRIES = 100
RECENT_BYTES, RECENT_GROUPS = 48_000_000, 32


@functools.lru_cache(maxsize=8)
def lookup_in(folder: Path) -> "Lookup":
    """One for the process, since a job may open the same shelf for each batch."""
    return Lookup(folder)


class Lookup:
    """It reads the keys only of files that are new to it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._indexes: dict[str, _Index] = {}
        self._recent: OrderedDict[tuple[_Index, int], tuple[dict[str, int], pa.ChunkedArray]] = OrderedDict()
        self._lock = threading.Lock()

    def find(self, keys: Collection[str], *, look_again: bool = True) -> dict[str, bytes]:
        with self._lock:
            with suppress(FileNotFoundError):
                return self._find(keys) if look_again else self._find_in_known_files(keys)
            for _ in range(RETRIES):
                with suppress(FileNotFoundError):  # a writer merged its files meanwhile
                    return self._find(keys)
            return self._find(keys)

    def _names(self) -> list[str]:
        names = os.listdir(self._folder) if self._folder.is_dir() else []  # noqa: PTH208, much quicker
        return sorted(name for name in names if name[0].isdigit() and name.endswith(".parquet"))

    def _index(self, name: str) -> "_Index":
        known = self._indexes.get(name)
        if known is None or known.segment.version != version_of(known.segment.path.stat()):
            known = self._indexes[name] = _Index(SegmentFile(self._folder / name))
        return known

    def _find(self, asked: Collection[str]) -> dict[str, bytes]:
        self._indexes = {name: self._index(name) for name in self._names()}
        return self._find_in_known_files(asked)

    def _find_in_known_files(self, asked: Collection[str]) -> dict[str, bytes]:
        keys = list(asked)
        hashes, found = _hashes(keys), dict[str, bytes]()
        for index in self._indexes.values():
            wanted = index.by_group(keys, hashes)
            for group, row_of, values in self._read(index, sorted(wanted)):
                new = [key for key in wanted[group] if key in row_of and key not in found]
                rows = pa.array([row_of[key] for key in new], pa.int64())
                found.update(zip(new, values.take(rows).to_pylist(), strict=True))
        return found

    def _read(
        self, index: "_Index", groups: list[int]
    ) -> Iterator[tuple[int, dict[str, int], pa.ChunkedArray]]:
        """Keeps the last row groups, as keys are mostly asked for near the order in which they were put."""
        unread = [group for group in groups if (index, group) not in self._recent]
        for group in set(groups) - set(unread):
            self._recent.move_to_end((index, group))
            yield group, *self._recent[index, group]
        for group, rows in index.segment.groups(unread) if unread else ():
            row_of = {key: row for row, key in enumerate(rows["key"].to_pylist())}
            self._recent[index, group] = (row_of, rows["value"])
            yield group, row_of, rows["value"]
            while len(self._recent) > 1 and (
                len(self._recent) > RECENT_GROUPS
                or sum(values.nbytes for _, values in self._recent.values()) > RECENT_BYTES
            ):
                self._recent.popitem(last=False)


class _Index:
    """The sorted hashes of one file's keys, and the row group of each."""

    def __init__(self, segment: SegmentFile) -> None:
        self.segment = segment
        parts = {group: _hashes(rows["key"].to_pylist()) for group, rows in segment.groups(columns=["key"])}
        hashes = np.concatenate([_hashes([]), *parts.values()])
        groups = np.repeat(np.array(list(parts), np.int32), [len(part) for part in parts.values()])
        order = hashes.argsort()
        self._hashes, self._groups = hashes[order], groups[order]

    def by_group(self, keys: list[str], hashes: NDArray[np.int64]) -> dict[int, list[str]]:
        """Those of `keys` that this file seems to hold."""
        found: dict[int, list[str]] = {}
        if len(self._hashes):
            places = self._hashes.searchsorted(hashes)
            (hits,) = (self._hashes.take(places, mode="clip") == hashes).nonzero()
            for hit, group in zip(hits.tolist(), self._groups[places[hits]].tolist(), strict=True):
                found.setdefault(group, []).append(keys[hit])
        return found


def _hashes(keys: list[str]) -> NDArray[np.int64]:
    return np.fromiter(map(hash, keys), np.int64, len(keys))
