"""Content hashes. Stored ids and cache keys are made of these, so their output must never change."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import msgspec

_canonical_json = msgspec.json.Encoder(order="sorted")


def digest(*parts: object) -> str:
    """32 hex digits for any JSON-like values or dataclasses. The order of mapping keys does not matter."""
    return hashlib.sha256(_canonical_json.encode(parts)).hexdigest()[:32]


def number(*parts: object) -> int:
    """A stable, evenly spread 63-bit integer."""
    return int(digest(*parts)[:16], 16) >> 1


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def stat_digest(paths: Iterable[Path]) -> str:
    """Changes when any of the files is written, added or removed, without reading one."""
    stats = {str(path): path.stat() for path in paths if path.is_file()}
    return digest({name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()})
