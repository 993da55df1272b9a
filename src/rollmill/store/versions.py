"""The format version that every stored table and cache file carries."""

from pathlib import Path

import pyarrow as pa

from rollmill.core.errors import InputError

FORMAT_VERSION = 2
VERSION_KEY = b"rollmill.format"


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
