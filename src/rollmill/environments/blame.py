"""Turns a fault in a user's code into an error that names the task, the file and the line. Never a zero."""

import faulthandler
import inspect
import os
import re
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rollmill.core.errors import RollmillError, UserCodeError

Frame = tuple[str, object]  # a file and a line

PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
# Code without a file, ours, and Python's own.
_NOT_THEIRS = re.compile(
    f"<frozen |<string>|{re.escape(PACKAGE)}|{re.escape(sysconfig.get_path('stdlib'))}/(?!site-packages)"
)
_LONGEST_LIMIT_S = 1e6


@dataclass
class Watchdog:
    """Ends the process when a call outlasts `limit_s`, even one that never lets go of the interpreter.

    The file `notes` then holds the call that was running, its limit and its stack.
    """

    notes: int  # a file descriptor
    limit_s: float

    @contextmanager
    def watching(self, call: str, calls: int) -> Iterator[None]:
        os.ftruncate(self.notes, 0)
        os.lseek(self.notes, 0, os.SEEK_SET)
        limit_s = min(self.limit_s * calls, _LONGEST_LIMIT_S)
        os.write(self.notes, f"{call}\0{limit_s:g}\0".encode(errors="replace"))
        faulthandler.dump_traceback_later(limit_s, file=self.notes, exit=True)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()


watchdog: Watchdog | None = None  # set in a worker, whose end harms nothing


@contextmanager
def blaming(owner: object, method: str, subject: str, *, calls: int = 1) -> Iterator[None]:
    """`owner` is an environment or its class, and `calls` the number of answers that the method handles."""
    kind = owner if isinstance(owner, type) else type(owner)
    call = f"{kind.__name__}.{method} failed on {subject}"
    try:
        if watchdog and calls:
            with watchdog.watching(call, calls):
                yield
        else:
            yield
    except RollmillError:
        raise
    except (Exception, SystemExit) as error:
        code = getattr(inspect.unwrap(getattr(kind, method)), "__code__", None)
        if code and code.co_filename.startswith(PACKAGE):
            raise  # our own fault keeps its traceback
        home = [(code.co_filename, code.co_firstlineno)] if code else []
        raise UserCodeError(f"{call}{describe(error, home)}") from error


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
