"""A CRC of a whole parquet file, kept in its own footer.

Parquet's page checksums leave out page headers and the footer, where one flipped bit can rename a column.
DuckDB does not read them either.
"""

import os
import zlib
from pathlib import Path
from typing import BinaryIO

_MARK, _DIGITS = b"rollmill-crc32:", 8
_TAIL_BYTES = 1 << 16  # a footer ends with its keys and values, and then a few bytes for each column
BLANK_CHECKSUM = {b"rollmill.checksum": _MARK + b"0" * _DIGITS}


def fill_checksum(path: Path) -> None:
    """Completes a file that was written with `BLANK_CHECKSUM` in its footer."""
    with path.open("r+b") as file:
        place = _place(file)
        assert place is not None
        checksum = _checksum(file, place)
        file.seek(place)
        file.write(checksum)


def fails_checksum(path: Path) -> bool:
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
