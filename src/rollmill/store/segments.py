"""A folder of numbered, immutable parquet files of keys and values.

A file takes its number at the instant it appears, and the lowest-numbered copy of a key wins. So a key's
value never changes once a reader has seen it, however many writers share the folder. None waits for a lock.
"""

import errno
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.core.errors import InputError
from rollmill.core.progress import say
from rollmill.store.atomic import replacing, scratch_file
from rollmill.store.locks import try_lock
from rollmill.store.versions import require_readable, stamped

SCHEMA = stamped(pa.schema([("key", pa.string()), ("value", pa.large_binary())]))
ROW_GROUP_ROWS = 256  # a lookup reads a whole group, and a damaged one is lost whole
TORN_SUFFIX = ".torn"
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
