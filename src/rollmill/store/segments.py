"""A folder of numbered, immutable parquet files of keys and values.

A file takes its number at the instant it appears, and the lowest-numbered copy of a key wins. So a key's
value never changes once a reader has seen it, however many writers share the folder. None waits for a lock.
"""

import errno
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rollmill.core.progress import say
from rollmill.store.atomic import replacing, scratch_file
from rollmill.store.locks import try_lock
from rollmill.store.versions import require_readable, stamped

SCHEMA = stamped(pa.schema([("key", pa.string()), ("value", pa.large_binary())]))
ROW_GROUP_ROWS = 2048
TORN_SUFFIX = ".torn"
_READ_ERRORS = (OSError, UnicodeDecodeError, pa.ArrowException)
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


def find(folder: Path, keys: Collection[str]) -> dict[str, bytes]:
    wanted = pa.array(list(keys), pa.string())
    while True:
        listed, found = segments(folder), dict[str, bytes]()
        try:
            for segment in listed:
                for rows in _matching(segment, wanted):
                    for key, value in zip(rows["key"].to_pylist(), rows["value"].to_pylist(), strict=True):
                        found.setdefault(key, value)
            return found
        except FileNotFoundError:
            if segments(folder) == listed:  # else a writer merged its files meanwhile
                raise


def merge(folder: Path, own: Collection[Path]) -> None:
    """Folds the winning rows of `own` into the first of them, where they still win."""
    if len(own) < 2:
        return
    first, *others = sorted(own)
    # Two merges at once could each delete the file that the other filled. Unmerged files harm nothing.
    with suppress(OSError), (folder / ".merging").open("a") as lock:
        if not try_lock(lock):
            return
        winners, seen = [], set[str]()
        for segment in segments(folder):
            if first <= segment <= others[-1]:
                keys = read_keys(segment)
                if segment in own and keys:
                    winners.append((segment, pa.array([key for key in keys if key not in seen], pa.string())))
                seen.update(keys)
        if not all(segment.exists() for segment in own):  # merged by another, or torn
            return
        with replacing(first) as scratch:
            _write(scratch, (rows for segment, keys in winners for rows in _matching(segment, keys)))
        for segment in others:
            segment.unlink(missing_ok=True)


def read_keys(segment: Path) -> list[str]:
    try:
        with _open(segment) as file:
            return list(file.read(["key"], use_threads=False)["key"].to_pylist())
    except _READ_ERRORS as error:
        _set_aside(segment, error)
        return []


def _matching(segment: Path, wanted: pa.Array) -> Iterator[pa.Table]:
    try:
        with _open(segment) as file:
            is_wanted = pc.is_in(file.read(["key"], use_threads=False)["key"], wanted)
            start = 0
            for group in range(file.num_row_groups):
                mask = is_wanted.slice(start, file.metadata.row_group(group).num_rows)
                start += len(mask)
                if pc.any(mask).as_py():
                    yield file.read_row_group(group, use_threads=False).filter(mask)
    except _READ_ERRORS as error:
        _set_aside(segment, error)


def _open(segment: Path) -> pq.ParquetFile:
    file = pq.ParquetFile(segment.absolute(), page_checksum_verification=True)
    require_readable(segment, file.schema_arrow)
    if not file.schema_arrow.equals(SCHEMA):  # checksums cover the pages, not the footer
        raise pa.ArrowInvalid("its columns are not a cache file's")
    return file


def _set_aside(segment: Path, error: Exception) -> None:
    if isinstance(error, OSError) and error.errno is not None:
        raise error  # the system refused the read, which says nothing about the file
    say(f"Warning: cache file {segment} is torn ({error}). Only its rows will be computed again.")
    with suppress(OSError):
        segment.rename(segment.with_suffix(TORN_SUFFIX))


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
