"""Text files as people save them."""

from pathlib import Path

from rollmill.core.errors import InputError


def read_text(path: Path) -> str:
    try:
        return decode(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None


def decode(content: bytes) -> str:
    """By the byte-order mark, else as UTF-8, else as Windows-1252. Line ends are left alone."""
    from bs4.dammit import UnicodeDammit

    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
