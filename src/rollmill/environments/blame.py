"""Turns a fault in a user's code into an error that names the task, the file and the line. Never a zero."""

import faulthandler
import inspect
import mmap
import os
import re
import sysconfig
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rollmill.core.errors import RollmillError, UserCodeError

Frame = tuple[str, object]  # a file and a line

PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
# Code without a file, ours, and Python's own.
_NOT_THEIRS = re.compile(
    f"<frozen |<string>|{re.escape(PACKAGE)}|{re.escape(sysconfig.get_path('stdlib'))}/(?!site-packages)"
)
_LONGEST_LIMIT_S, _GRACE_S = 1e6, 0.05
_NOTE_BYTES = 4096


class Watchdog:
    """Ends the process when a call outlasts `limit_s`, even one that never lets go of the interpreter.

    The file `notes` then holds the call that was running, and from `_NOTE_BYTES` on its stack.
    """

    def __init__(self, notes: int, limit_s: float) -> None:
        os.write(notes, bytes(_NOTE_BYTES))
        self._notes, self._note, self._limit_s = notes, mmap.mmap(notes, _NOTE_BYTES), limit_s
        self._ends_at, self._in_a_streak = 0.0, False

    def start(self, call: str, calls: int) -> None:
        limit_s = min(self._limit_s * calls, _LONGEST_LIMIT_S)
        note = f"{call[:1000]}\0{calls}\0".encode(errors="replace")
        self._note[: len(note)] = note
        if not 0 <= self._ends_at - (due := time.monotonic() + limit_s) <= _GRACE_S:
            self._ends_at = due + _GRACE_S
            faulthandler.dump_traceback_later(limit_s + _GRACE_S, file=self._notes, exit=True)

    def stop(self) -> None:
        if not self._in_a_streak or self._ends_at < time.monotonic() + self._limit_s:
            self._ends_at = 0.0
            faulthandler.cancel_dump_traceback_later()

    @contextmanager
    def streak(self) -> Iterator[None]:
        """For calls with nothing slow between them. They share a timer, since each costs a thread."""
        self._in_a_streak = True
        try:
            yield
        finally:
            self._in_a_streak = False
            self.stop()


watchdog: Watchdog | None = None  # set in a worker, whose end harms nothing


def last_words(status: int, notes: bytes, limit_s: float, *, otherwise: str) -> str:
    """Why a worker ended, from what its watchdog left. `otherwise` stands in where no call had begun."""
    call, calls, *_ = f"{notes[:_NOTE_BYTES].decode(errors='replace')}\0".split("\0")
    call, stack = call or otherwise, notes[_NOTE_BYTES:].decode(errors="replace")
    if not stack.startswith("Timeout"):
        return f"{call}: its process ended with status {status}. It may have crashed or run out of memory."
    frames = re.findall(r'File "(.+)", line (\d+) in ', stack.rpartition("Thread 0x")[2])
    # It prints a path's other characters as escapes.
    frames = [(file.encode().decode("unicode_escape", "replace"), line) for file, line in frames]
    return (
        f"{call}{place(frames)}: it had not returned after {limit_s * int(calls):g} s. Raise "
        "`grading.timeout_s` if it is only slow. If an answer can make it hang, bound that work yourself."
    )


class blaming:
    """`owner` is an environment or its class, and `calls` the number of answers that the method handles."""

    def __init__(self, owner: object, method: str, subject: str, *, calls: int = 1) -> None:
        self._kind = kind = owner if isinstance(owner, type) else type(owner)
        self._method, self._call, self._calls = method, f"{kind.__name__}.{method} failed on {subject}", calls

    def __enter__(self) -> None:
        if watchdog and self._calls:
            watchdog.start(self._call, self._calls)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if watchdog and self._calls:
            watchdog.stop()
        if error is None or isinstance(error, RollmillError) or not isinstance(error, Exception | SystemExit):
            return
        code = getattr(inspect.unwrap(getattr(self._kind, self._method)), "__code__", None)
        if not (code and code.co_filename.startswith(PACKAGE)):  # our own fault keeps its traceback
            home = [(code.co_filename, code.co_firstlineno)] if code else []
            raise UserCodeError(f"{self._call}{describe(error, home)}") from error


def describe(error: BaseException, home: Sequence[Frame] = ()) -> str:
    """The error and its place, which is `home` if we raised it about what the user's code returned."""
    frames: list[Frame] = [(each.filename, each.lineno) for each in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        frames.append((error.filename, error.lineno))
    return f"{place(frames[::-1]) or place(home)}: {type(error).__name__}: {error}"


def is_library(file: str) -> bool:
    return bool(_NOT_THEIRS.match(file)) or "-packages/" in file


def place(frames: Sequence[Frame]) -> str:
    """Of frames from the innermost out, the first of the user's own, else where their library was entered."""
    theirs = [frame for frame in frames if not _NOT_THEIRS.match(frame[0])]
    own = [frame for frame in theirs if not is_library(frame[0])] or theirs[-1:]
    return f", at {own[0][0]}, line {own[0][1]}" if own else ""
