"""Typed parquet tables. A record class is its table's schema.

Every table carries the format's version, and a CRC of the whole file in its own footer.
Parquet's page checksums leave out page headers and the footer, where one flipped bit can rename a column.
DuckDB does not read them either.
"""

import dataclasses
import itertools
import os
import types
import typing
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Generic, Literal, Self, TypeVar

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from rollmill.core.errors import InputError
from rollmill.core.task import Task
from rollmill.store.atomic import replacing
from rollmill.store.legacy import upgraded_task

Stored = TypeVar("Stored")

FORMAT_VERSION = 1
VERSION_KEY = b"rollmill.format"
_MARK, _DIGITS = b"rollmill-crc32:", 8
_TAIL_BYTES = 1 << 16  # a footer ends with its keys and values, and then a few bytes for each column
_BLANK_CHECKSUM = {b"rollmill.checksum": _MARK + b"0" * _DIGITS}
BATCH_ROWS, BATCH_BYTES = 1024, 4_000_000
_SCALARS = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_(), bytes: pa.binary()}


class TableWriter(Generic[Stored]):
    """Streams rows to disk. The table appears when the `with` block succeeds."""

    def __init__(self, path: Path, kind: type[Stored]) -> None:
        self.count, self._path, self._schema = 0, path, schema_of(kind)
        self._batch: list[Stored] = []
        self._bytes = 0

    def __enter__(self) -> Self:
        self._writing = self._open()
        return self._writing.__enter__()

    def __exit__(self, *failure: Any) -> None:
        self._writing.__exit__(*failure)

    def add(self, rows: Iterable[Stored]) -> None:
        for row in rows:
            self._batch.append(row)
            self._bytes += len(msgspec.msgpack.encode(row))
            if len(self._batch) >= BATCH_ROWS or self._bytes >= BATCH_BYTES:
                self._flush()

    def _flush(self) -> None:
        batch, self._batch, self._bytes = self._batch, [], 0
        self._writer.write_batch(pa.RecordBatch.from_pylist(msgspec.to_builtins(batch), self._schema))
        self.count += len(batch)

    @contextmanager
    def _open(self) -> Iterator[Self]:
        with replacing(self._path) as scratch:
            with pq.ParquetWriter(scratch.absolute(), self._schema, compression="zstd") as self._writer:
                yield self
                if self._batch:
                    self._flush()
                self._writer.add_key_value_metadata(_BLANK_CHECKSUM)
            _fill_checksum(scratch)


def write_rows(path: Path, kind: type[Stored], rows: Iterable[Stored]) -> int:
    """A generator of rows need not fit in memory. Returns their number."""
    with TableWriter(path, kind) as writer:
        writer.add(rows)
    return writer.count


def read_rows(
    path: Path,
    kind: type[Stored],
    *,
    without: Collection[str] = (),
    where: Callable[[pa.RecordBatch], Sequence[bool]] | None = None,
    task_order: Iterable[str] | None = None,
) -> Iterator[Stored]:
    """Streams a table. Columns named in `without`, or added since it was written, get their defaults.

    With `task_order`, a table whose rows do not follow it is refused before its first row.
    """
    with open_table(path) as file, _naming_damage(path):
        if task_order is not None:
            _require_order(file, task_order)
        wanted = set(schema_of(kind).names) - set(without)
        is_former = kind is Task and "metadata_json" not in file.schema_arrow.names
        columns = [name for name in file.schema_arrow.names if name in wanted or is_former]
        maps = [name for name in columns if pa.types.is_map(file.schema_arrow.field(name).type)]
        for group in range(file.num_row_groups):  # one by one, as a batch would span them whatever their size
            for batch in file.iter_batches(BATCH_ROWS, [group], columns, use_threads=False):
                for kept in _stretches(batch, where(batch)) if where else [batch]:
                    rows = list(map(upgraded_task, kept.to_pylist())) if is_former else kept.to_pylist()
                    for row, name in itertools.product(rows, maps):
                        row[name] = dict(row[name])
                    yield from msgspec.convert(rows, list[kind])  # type: ignore[valid-type]


def task_ids(path: Path) -> list[str]:
    with open_table(path) as file, _naming_damage(path):
        return list(file.read(["task_id"], use_threads=False)["task_id"].to_pylist())


def _stretches(batch: pa.RecordBatch, is_kept: Sequence[bool]) -> Iterator[pa.RecordBatch]:
    """`batch.filter` would import `pyarrow.compute`, which takes a tenth of a short job's time."""
    start = 0
    for keeps, run in itertools.groupby(is_kept):
        length = len(list(run))
        if keeps:
            yield batch.slice(start, length)
        start += length


def open_table(path: Path) -> pq.ParquetFile:
    """Names a file that is missing, damaged or too new."""
    with _naming_damage(path):
        if _fails_checksum(path):
            raise ValueError("it has changed since it was written")
        file = pq.ParquetFile(path.absolute())  # pyarrow would read "run:1/x" as a URI
        require_readable(path, file.schema_arrow)
    return file


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Run the workflow first.") from None
    except (OSError, ValueError, KeyError, pa.ArrowException, msgspec.ValidationError) as error:
        raise InputError(f"{path} cannot be read ({error}). Delete it and run the workflow again.") from None


def _require_order(file: pq.ParquetFile, task_order: Iterable[str]) -> None:
    remaining = iter(task_order)
    batches = file.iter_batches(columns=["task_id"], use_threads=False)
    for task_id, _ in itertools.groupby(each for batch in batches for each in batch["task_id"].to_pylist()):
        if task_id not in remaining:  # this uses up the tasks before it
            raise ValueError(f"its rows of task {task_id!r} are out of order, or from another run")


def schema_of(kind: type) -> pa.Schema:
    return stamped(pa.schema(_fields(kind)))


def _fields(kind: type) -> list[pa.Field]:
    return [pa.field(name, _arrow_type(hint)) for name, hint in typing.get_type_hints(kind).items()]


def _arrow_type(hint: Any) -> pa.DataType:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        (present,) = (argument for argument in arguments if argument is not types.NoneType)
        return _arrow_type(present)
    if origin is Literal:
        return pa.string()
    if origin is list:
        return pa.list_(_arrow_type(arguments[0]))
    if origin is dict:
        return pa.map_(*map(_arrow_type, arguments))
    if dataclasses.is_dataclass(hint) or typing.is_typeddict(hint):
        return pa.struct(_fields(typing.cast(type, hint)))
    return _SCALARS[hint]


def stamped(schema: pa.Schema) -> pa.Schema:
    return schema.with_metadata({**(schema.metadata or {}), VERSION_KEY: str(FORMAT_VERSION).encode()})


def require_readable(path: Path, schema: pa.Schema) -> None:
    refuse_newer(path, int((schema.metadata or {}).get(VERSION_KEY, FORMAT_VERSION)))


def refuse_newer(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} is in format {version}, and this rollmill reads formats up to {FORMAT_VERSION}. "
            "Upgrade rollmill to open it."
        )


def _fill_checksum(path: Path) -> None:
    """Completes a file that was written with `_BLANK_CHECKSUM` in its footer."""
    with path.open("r+b") as file:
        place = _place(file)
        assert place is not None
        checksum = _checksum(file, place)
        file.seek(place)
        file.write(checksum)


def _fails_checksum(path: Path) -> bool:
    """False also for a file that has none, as older tables and other programs' files do."""
    with path.open("rb") as file:
        if (place := _place(file)) is None:
            return False
        file.seek(place)
        return file.read(_DIGITS) != _checksum(file, place)


def _place(file: BinaryIO) -> int | None:
    start = file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
    found = file.read().rfind(_MARK)
    return None if found < 0 else start + found + len(_MARK)


def _checksum(file: BinaryIO, place: int) -> bytes:
    """Of everything but the digits at `place`."""
    file.seek(0)
    crc = 0
    while block := file.read(min(1 << 20, place - file.tell())):
        crc = zlib.crc32(block, crc)
    file.seek(place + _DIGITS)
    return b"%08x" % zlib.crc32(file.read(), crc)
