"""Recognises the databases that are not SQLite, to refuse them by name."""

import os
import re
from contextlib import suppress
from pathlib import Path

_URL = re.compile(r"(postgres(?:ql)?|mysql|mariadb|mssql|oracle|snowflake|bigquery|duckdb)(?:\+\w+)?:/", re.I)
_DUCKDB_MARK = slice(8, 12)
_WAY_OUT = (
    "The `sql` environment runs only SQLite files. Convert it, or write an environment of your own "
    "(the `environments` key; see docs/environments.md) that runs the queries there."
)


def refusal(place: Path) -> str | None:
    """The rest of a sentence about it. A URL is never repeated, as it may hold a password."""
    if url := _URL.search(str(place)):
        return f"is a {'PostgreSQL' if url[1].lower().startswith('postgres') else url[1]} URL. {_WAY_OUT}"
    if os.path.isfile(place):  # noqa: PTH113, never raises
        with suppress(OSError), place.open("rb") as file:
            if file.read(_DUCKDB_MARK.stop)[_DUCKDB_MARK] == b"DUCK":
                return f"is {place}, a DuckDB file. {_WAY_OUT}"
    return None
