"""Text files as people save them."""

import re
from pathlib import Path

from rollmill.core.errors import InputError

# A UTF-8 character, unless it is as likely an accented letter before a closing mark, as in „Fuß“.
_UTF8_CHARACTER = re.compile(
    rb"(?![\xc4-\xff][\x85\x91-\x94\xa0\xbb])(?:[\xc2-\xdf]|[\xe0-\xf4][\x80-\xbf])[\x80-\xbf]"
)


def read_text(path: Path, *, allow_garbled: bool = False) -> str:
    try:
        return decode(path.read_bytes(), path, allow_garbled=allow_garbled)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None


def decode(content: bytes, path: Path, *, allow_garbled: bool = False) -> str:
    """By the byte-order mark, else as UTF-8, else as Windows-1252. Line ends are left alone."""
    from bs4.dammit import UnicodeDammit

    decoded = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"])
    if not allow_garbled and not (decoded.original_encoding or "").startswith(("utf-16", "utf-32")):
        _refuse_stray_byte(decoded.markup, path)
    return decoded.unicode_markup or ""


def _refuse_stray_byte(content: bytes, path: Path) -> None:
    """One such byte would turn each of the file's other accented letters into two wrong ones."""
    try:
        content.decode()
    except UnicodeDecodeError as error:
        if _UTF8_CHARACTER.search(content):
            *above, line = content[: error.start + 1].splitlines()
            raise InputError(
                f"{path}, line {len(above) + 1}: the byte 0x{line[-1]:02X} after "
                f"{line[:-1].decode()[-20:]!r} is not UTF-8, though other text in the file is. "
                "Type that character again, and save the file as UTF-8."
            ) from None
