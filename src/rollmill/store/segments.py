"""A folder of numbered, immutable parquet files of keys and values, and the index that finds a key.

A file takes its number at the instant it appears, and the lowest-numbered copy of a key wins. So a key's
value never changes once a reader has seen it, however many writers share the folder. None waits for a lock.
"""

import errno
import functools
import os
import threading
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from rollmill.core.errors import InputError
from rollmill.core.progress import say
from rollmill.store.atomic import replacing, scratch_file
from rollmill.store.locks import try_lock
from rollmill.store.tables import require_readable, stamped

SCHEMA = stamped(pa.schema([("key", pa.string()), ("value", pa.large_binary())]))
ROW_GROUP_ROWS = 256  # a lookup reads a whole group, and a damaged one is lost whole
TORN_SUFFIX = ".torn"
RETRIES = 100
RECENT_BYTES, RECENT_GROUPS = 48_000_000, 32
_READ_ERRORS = (OSError, ValueError, pa.ArrowException)
_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)


def segments(folder: Path) -> list[Path]:
    return sorted(folder.glob("[0-9]*.parquet"))


def append(folder: Path, rows: Mapping[str, bytes]) -> Path:
    with scratch_file(folder) as scratch:
        _write(scratch, [pa.table([list(rows), list(rows.values())], SCHEMA)])
        while True:
            taken = (int(name.partition(".")[0]) for name in os.listdir(folder) if name[0].isdigit())  # noqa: PTH208
            segment = folder / f"{max(taken, default=0) + 1:012}.parquet"
            with suppress(FileExistsError):
                _publish(scratch, segment)
                return segment


def merge(folder: Path, own: Collection[Path]) -> None:
    """Folds the winning rows of `own` into the first of them, where they still win."""
    if len(own) < 2:
        return
    first, *others = sorted(own)
    # Two merges at once could each delete the file that the other filled. Unmerged files harm nothing.
    with suppress(OSError), (folder / ".merging").open("a") as lock:
        if not try_lock(lock):
            return
        between = [segment for segment in segments(folder) if first <= segment <= others[-1]]
        for segment in between:
            SegmentFile(segment).footer()  # sets aside a file that does not open
        if not all(segment.exists() for segment in own):  # merged by another, or torn
            return
        with replacing(first) as scratch:
            _write(scratch, _winners(between, own))
        for segment in others:
            segment.unlink(missing_ok=True)


def _winners(between: list[Path], own: Collection[Path]) -> Iterator[pa.Table]:
    """Values are read too, since a key whose value is damaged must not hide its later copy."""
    seen = set[str]()
    for path in between:
        for _, rows in SegmentFile(path).groups() if path.exists() or path in own else ():
            keys = rows["key"].to_pylist()
            if path in own:
                yield rows.filter(pa.array([key not in seen for key in keys], pa.bool_()))
            seen.update(keys)


def read_keys(path: Path) -> list[str]:
    return [key for _, rows in SegmentFile(path).groups(columns=["key"]) for key in rows["key"].to_pylist()]


def version_of(stat: os.stat_result) -> tuple[int, ...]:
    """A merge replaces a file under its name, and frees numbers for new files."""
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


class SegmentFile:
    """One version of one file. Once that is gone or replaced, reading raises `FileNotFoundError`.

    A damaged row group is passed over and the file stays, so that no row goes missing after a job has
    seen it. Its rows are computed again into a later file, and the next merge drops it.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.version = path, version_of(path.stat())
        self._footer: pq.FileMetaData | None = None
        self._damaged: set[int] = set()

    def footer(self) -> pq.FileMetaData | None:
        """None for a file that is torn, which is then set aside."""
        if self._footer is None:
            with self._surviving_damage(None), self._open() as source:
                file = pq.ParquetFile(source)
                require_readable(self.path, file.schema_arrow)
                if not file.schema_arrow.equals(SCHEMA):  # checksums cover the pages, not the footer
                    raise pa.ArrowInvalid("its columns are not a cache file's")
                self._footer = file.metadata
        return self._footer

    def groups(
        self, numbers: Iterable[int] | None = None, columns: list[str] | None = None
    ) -> Iterator[tuple[int, pa.Table]]:
        """The row groups that are whole, with their numbers."""
        if (footer := self.footer()) is None:
            return
        with self._open() as source:
            file = pq.ParquetFile(source, metadata=footer, page_checksum_verification=True, pre_buffer=False)
            for number in range(footer.num_row_groups) if numbers is None else numbers:
                if number not in self._damaged:
                    with self._surviving_damage(number):
                        rows = file.read_row_group(number, columns, use_threads=False)
                        rows.validate(full=True)
                        if any(column.null_count for column in rows.columns):
                            raise pa.ArrowInvalid("rows are missing")
                    if number not in self._damaged:
                        yield number, rows

    @contextmanager
    def _open(self) -> Iterator[pa.NativeFile]:
        with pa.OSFile(os.fsencode(self.path)) as source:
            if version_of(os.fstat(source.fileno())) != self.version:
                raise FileNotFoundError(errno.ENOENT, "It was replaced", str(self.path))
            yield source

    @contextmanager
    def _surviving_damage(self, group: int | None) -> Iterator[None]:
        try:
            yield
        except _READ_ERRORS as error:
            # The system's refusal to read says nothing about the file.
            if isinstance(error, InputError) or getattr(error, "errno", None) is not None:
                raise
            if group is None:
                with suppress(OSError):
                    self.path.rename(self.path.with_suffix(TORN_SUFFIX))
                outlook = "Only its rows will be computed again."
            else:
                self._damaged.add(group)
                outlook = "Only the damaged rows will be computed again; `rollmill cache prune` drops them."
            say(f"Warning: cache file {self.path} is torn ({error}). {outlook}")


@functools.lru_cache(maxsize=8)
def index_of(folder: Path) -> "Index":
    """One for the process, since a job may open the same namespace for each batch."""
    return Index(folder)


class Index:
    """The hash of every key in a folder, with its row group: 12 bytes a key. It reads a file's keys once."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._files: dict[Path, SegmentFile] = {}
        self._expected: list[Path] = []
        self._groups: list[tuple[SegmentFile, int]] = []
        # Sorted hashes, each with its place in `_groups`. Every run is at least twice as long as the next.
        self._runs: list[tuple[NDArray[np.int64], NDArray[np.int32]]] = []
        self._recent: OrderedDict[int, tuple[dict[str, int], pa.ChunkedArray]] = OrderedDict()

    def expect(self, segment: Path) -> None:
        """A file that this process has written, which the next lookup takes in."""
        self._expected.append(self._folder / segment.name)

    def find(self, keys: Collection[str], *, look_again: bool) -> dict[str, bytes]:
        with self._lock:
            for _ in range(RETRIES):
                with suppress(FileNotFoundError):  # a writer merged its files meanwhile
                    return self._find(list(keys), look_again=look_again)
                look_again = True
            return self._find(list(keys), look_again=True)

    def _find(self, keys: list[str], *, look_again: bool) -> dict[str, bytes]:
        new = [self._expected.pop() for _ in range(len(self._expected))]
        if look_again or not self._files.keys().isdisjoint(new):  # a name is only free again after a merge
            present = {path: version_of(path.stat()) for path in segments(self._folder)}
            self._files = {
                path: file for path, file in self._files.items() if file.version == present.get(path)
            }
            new = [path for path in present if path not in self._files]
        self._take_in(new)
        wanted, found = self._by_group(keys), dict[str, bytes]()
        for place in sorted(wanted, key=lambda place: (self._groups[place][0].path.name, place)):
            row_of, values = self._read(place)
            found |= {
                key: values[row_of[key]].as_py()
                for key in wanted[place]
                if key in row_of and key not in found
            }
        return found

    def _take_in(self, paths: list[Path]) -> None:
        files, hashes, places = {path: SegmentFile(path) for path in paths}, [], []
        for file in files.values():
            for group, rows in file.groups(columns=["key"]):
                hashes.append(_hashes(rows["key"].to_pylist()))
                places.append(np.full(len(rows), len(self._groups), np.int32))
                self._groups.append((file, group))
        self._files |= files
        if not hashes:
            return
        while self._runs and len(self._runs[-1][0]) < 2 * sum(map(len, hashes)):
            hashes.append(self._runs[-1][0])
            places.append(self._runs.pop()[1])
        order = (joined := np.concatenate(hashes)).argsort()
        self._runs.append((joined[order], np.concatenate(places)[order]))

    def _by_group(self, keys: list[str]) -> dict[int, list[str]]:
        """The row groups, of files that are still there, that seem to hold some of the keys."""
        asked, wanted = _hashes(keys), dict[int, list[str]]()
        for hashes, places in self._runs:
            starts, ends = hashes.searchsorted(asked).tolist(), hashes.searchsorted(asked, "right").tolist()
            for key, start, end in zip(keys, starts, ends, strict=True):
                for place in places[start:end].tolist() if end > start else ():
                    wanted.setdefault(place, []).append(key)
        files = {place: self._groups[place][0] for place in wanted}
        return {place: wanted[place] for place, file in files.items() if self._files.get(file.path) is file}

    def _read(self, place: int) -> tuple[dict[str, int], pa.ChunkedArray]:
        """Keeps the last row groups, as keys are mostly asked for near the order in which they were put."""
        if place not in self._recent:
            while len(self._recent) >= RECENT_GROUPS or (
                sum(values.nbytes for _, values in self._recent.values()) > RECENT_BYTES
            ):
                self._recent.popitem(last=False)
            file, group = self._groups[place]
            if (rows := dict(file.groups([group])).get(group)) is None:  # it is damaged
                return {}, None
            self._recent[place] = {key: row for row, key in enumerate(rows["key"].to_pylist())}, rows["value"]
        self._recent.move_to_end(place)
        return self._recent[place]


def _hashes(keys: list[str]) -> NDArray[np.int64]:
    return np.fromiter(map(hash, keys), np.int64, len(keys))


def _write(path: Path, tables: Iterable[pa.Table]) -> None:
    with path.open("wb") as file:
        with pq.ParquetWriter(
            file,
            SCHEMA,
            compression="zstd",
            use_dictionary=False,
            write_statistics=False,
            write_page_checksum=True,
        ) as writer:
            for table in tables:
                if len(table):
                    writer.write_table(table, ROW_GROUP_ROWS)
        file.flush()
        os.fsync(file.fileno())


def _publish(scratch: Path, segment: Path) -> None:
    """Unlike a rename, a link fails when another writer took the name first."""
    try:
        segment.hardlink_to(scratch)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        segment.touch(exist_ok=False)
        scratch.replace(segment)
