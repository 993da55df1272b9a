"""Typed parquet tables. A record class is its table's schema."""

import dataclasses
import itertools
import types
import typing
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rollmill.core.errors import InputError
from rollmill.store.atomic import replacing
from rollmill.store.checksums import BLANK_CHECKSUM, fails_checksum, fill_checksum
from rollmill.store.versions import require_readable, stamped

Record = TypeVar("Record")

BATCH_ROWS = 1024
_SCALARS = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_(), bytes: pa.binary()}


def write_rows(path: Path, kind: type[Record], rows: Iterable[Record]) -> int:
    """Streams the rows to disk, so a generator need not fit in memory. Returns their number."""
    schema, remaining, count = schema_of(kind), iter(rows), 0
    with replacing(path) as scratch:
        with pq.ParquetWriter(scratch.absolute(), schema, compression="zstd") as writer:
            while batch := list(itertools.islice(remaining, BATCH_ROWS)):
                writer.write_batch(pa.RecordBatch.from_pylist(msgspec.to_builtins(batch), schema))
                count += len(batch)
            writer.add_key_value_metadata(BLANK_CHECKSUM)
        fill_checksum(scratch)
    return count


def read_rows(
    path: Path,
    kind: type[Record],
    *,
    without: Collection[str] = (),
    where: Callable[[pa.RecordBatch], Sequence[bool]] | None = None,
    task_order: Iterable[str] | None = None,
) -> Iterator[Record]:
    """Streams a table. Columns named in `without`, or added since it was written, get their defaults.

    With `task_order`, a table whose rows do not follow it is refused before its first row.
    """
    with open_table(path) as file, _naming_damage(path):
        if task_order is not None:
            _require_order(file, task_order)
        wanted = set(schema_of(kind).names) - set(without)
        columns = [name for name in file.schema_arrow.names if name in wanted]
        for batch in file.iter_batches(BATCH_ROWS, columns=columns, use_threads=False):
            kept = batch.filter(where(batch)) if where else batch
            yield from msgspec.convert(kept.to_pylist(), list[kind])  # type: ignore[valid-type]


def open_table(path: Path) -> pq.ParquetFile:
    """Names a file that is missing, damaged or too new."""
    with _naming_damage(path):
        if fails_checksum(path):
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
    runs = pc.run_end_encode(file.read(["task_id"], use_threads=False)["task_id"].combine_chunks())
    for task_id in runs.values.to_pylist():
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
    if dataclasses.is_dataclass(hint) or typing.is_typeddict(hint):
        return pa.struct(_fields(typing.cast(type, hint)))
    return _SCALARS[hint]
