"""Files that appear whole or not at all, and JSON lines read back from one."""

import tempfile
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from rollmill.core.errors import InfrastructureError, InputError

PARTIAL_SUFFIX = ".partial"


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """Makes the folder, and names it if the system refuses a write."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InfrastructureError(
            f"Cannot write to {folder}: {error}. Files written before are intact; "
            "make room or fix the permissions, then run again."
        ) from error


@contextmanager
def scratch_file(folder: Path) -> Iterator[Path]:
    """A name in `folder` that no reader looks at. Whatever is left under it is removed."""
    scratch = folder / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
    with writing_in(folder):
        try:
            yield scratch
        finally:
            scratch.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write, which becomes `path` when the block succeeds."""
    with scratch_file(path.parent) as scratch:
        yield scratch
        scratch.replace(path)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(text.encode())


def write_json(path: Path, value: object) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def write_jsonl(path: Path, rows: Iterable[object]) -> int:
    """Returns the number of rows."""
    count = 0
    with replacing(path) as scratch, scratch.open("wb") as file:
        for row in rows:
            file.write(_one_line(msgspec.json.encode(row)))
            count += 1
    return count


def write_jsonl_by_task(path: Path, rows: Iterable[Mapping[str, Any]], task_order: Iterable[str]) -> int:
    """Writes each task's rows in its place of `task_order`. They wait on disk. Returns their number."""
    starts = defaultdict[str, list[int]](list)
    with replacing(path) as scratch, tempfile.TemporaryFile(dir=path.parent) as waiting:
        for row in rows:
            starts[row["task_id"]].append(waiting.tell())
            waiting.write(_one_line(msgspec.json.encode(row)))
        places = {task_id: at for at, task_id in enumerate(task_order)}
        with scratch.open("wb") as file:
            for task_id in sorted(starts, key=places.__getitem__):
                for start in starts[task_id]:
                    waiting.seek(start)
                    file.write(waiting.readline())
    return sum(map(len, starts.values()))


def read_jsonl(path: Path) -> Iterator[Any]:
    """A row at a time, since an export can be larger than memory."""
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    yield msgspec.json.decode(line.decode("utf-8-sig"))
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise InputError(f"{path}, line {number}: not valid JSON: {error}.") from None


def _one_line(encoded: bytes) -> bytes:
    """Escapes the characters at which `str.splitlines` would cut a row in two."""
    if not encoded.isascii():
        for character in "\x85\u2028\u2029":
            encoded = encoded.replace(character.encode(), f"\\u{ord(character):04x}".encode())
    return encoded + b"\n"
