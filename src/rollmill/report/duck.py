"""DuckDB as every reader and the one writer use it."""

import glob
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any

import duckdb

from rollmill.store.tables import open_table

Connection = duckdb.DuckDBPyConnection

# DuckDB spills to disk past this. It leaves room under 2 GB for what DuckDB does not count.
MEMORY_LIMIT = "1GB"
STREAMING_LIMIT = "400MB"


@contextmanager
def connect(threads: int) -> Iterator[Connection]:
    """An empty session that keeps to the memory limit and downloads nothing."""
    with tempfile.TemporaryDirectory(prefix="rollmill-") as spill:
        settings: dict[str, Any] = {
            "threads": threads,
            "memory_limit": MEMORY_LIMIT,
            "temp_directory": spill,
            "autoinstall_known_extensions": False,
        }
        with duckdb.connect(config=settings) as connection:
            connection.execute("SET enable_progress_bar = false; SET python_enable_replacements = false")
            yield connection


@contextmanager
def streaming(connection: Connection) -> Iterator[None]:
    """For statements that only pass over long texts, of which DuckDB would keep as much as it may."""
    connection.execute(f"SET memory_limit = '{STREAMING_LIMIT}'")
    yield
    connection.execute(f"SET memory_limit = '{MEMORY_LIMIT}'")


def literal(value: object) -> str:
    if value is None:
        return "NULL"
    if isinstance(value, int | float):
        return str(value)
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    text = str(value).encode(errors="replace").decode()  # an argument may hold bytes that are not UTF-8
    return " || chr(0) || ".join("'" + part.replace("'", "''") + "'" for part in text.split("\0"))


def scan(paths: Iterable[Path]) -> str:
    """Exactly these parquet files, whatever their folders are called."""
    patterns = []
    for path in paths:
        open_table(path).close()  # DuckDB would read a damaged or newer file without a word
        patterns.append(glob.escape(str(path.absolute())))
    return f"read_parquet({literal(patterns)}, hive_partitioning = false, union_by_name = true)"


def statement(name: str) -> str:
    return files("rollmill.report").joinpath("sql", f"{name}.sql").read_text(encoding="utf-8")


def distinct_names(cursor: Connection) -> list[str]:
    """The result's column names. A join may repeat one, which then gets its position as a suffix."""
    names: list[str] = []
    for name, *_ in cursor.description:
        while name in names:
            name += f"_{len(names)}"
        names.append(name)
    return names


def records(connection: Connection, query: str) -> list[dict[str, Any]]:
    cursor = connection.execute(query)
    names = distinct_names(cursor)
    return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]
