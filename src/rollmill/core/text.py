"""Text files. No encoding is guessed, since a wrong guess alters a target without a sign."""

import codecs
import re
from pathlib import Path

import webencodings

from rollmill.core.errors import InputError


class EncodingError(InputError):
    """Its catcher may know another way out."""


def read_text(path: Path, errors: str = "strict") -> str:
    try:
        return decode(path, path.read_bytes(), errors=errors)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None


def decode(path: Path, content: bytes, encoding: str = "utf-8", errors: str = "strict") -> str:
    """By the byte-order mark, else in `encoding`, which is a name of Python's. Line ends are left alone."""
    codec = webencodings.Encoding(encoding, codecs.lookup(encoding))
    try:
        text: str = webencodings.decode(content, codec, errors)[0]
    except UnicodeDecodeError as error:
        name = encoding if error.encoding == "charmap" else error.encoding
        *above, line = re.split("\r\n?|\n", error.object[: error.start].decode(name, "replace"))
        raise EncodingError(
            f"{path}, line {len(above) + 1}: the byte 0x{error.object[error.start]:02X} after {line[-20:]!r} "
            f"is not {name.upper()}. Check that character, and save the file as UTF-8."
        ) from None
    if "\0" in text[:2]:
        raise EncodingError(
            f"{path}, line 1: it starts with a zero byte, as UTF-32 and unmarked UTF-16 do. "
            "Save the file as UTF-8."
        )
    return text
