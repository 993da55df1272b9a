"""Digests of weights and databases, which are too large to read in every job."""

import re
from collections.abc import Callable
from pathlib import Path

from rollmill.core.ids import digest, file_digest
from rollmill.store.atomic import write_text

REHASH_UP_TO_BYTES = 16 << 20


def remembered_digest(file: Path, cache: Path | None) -> str:
    """A large file is read once, and again only after it has changed."""
    stat = file.stat()
    if cache is None or stat.st_size <= REHASH_UP_TO_BYTES:
        return file_digest(file)
    # `cp -p` and rsync restore a file's mtime, but nothing can restore its ctime.
    version = digest(str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return remembered(version, cache, lambda: file_digest(file))


def remembered(version: str, cache: Path, read: Callable[[], str]) -> str:
    memo = cache / "digests" / version
    if memo.is_file() and re.fullmatch(rb"[0-9a-f]{32}", known := memo.read_bytes()):
        return known.decode()
    write_text(memo, found := read())
    return found
