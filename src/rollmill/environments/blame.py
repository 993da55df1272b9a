"""Turns a fault in a user's code into an error that names the task, the file and the line. Never a zero."""

import faulthandler
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rollmill.core.errors import RollmillError, UserCodeError

PACKAGE = str(Path(__file__).parents[1])
_LONGEST_LIMIT_S = 1e6


@dataclass
class Watchdog:
    """Ends the process when a call outlasts `limit_s`, even one that never lets go of the interpreter.

    The file `notes` then holds a line on the call that was running, and its stack.
    """

    notes: int  # a file descriptor
    limit_s: float

    @contextmanager
    def watching(self, call: str, calls: int) -> Iterator[None]:
        os.ftruncate(self.notes, 0)
        os.lseek(self.notes, 0, os.SEEK_SET)
        os.write(self.notes, f"{call}\0".encode(errors="replace"))
        faulthandler.dump_traceback_later(
            min(self.limit_s * calls, _LONGEST_LIMIT_S), file=self.notes, exit=True
        )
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
        code = getattr(getattr(kind, method, None), "__code__", None)
        if code and code.co_filename.startswith(PACKAGE):
            raise  # our own fault keeps its traceback
        home = (code.co_filename, code.co_firstlineno) if code else None
        raise UserCodeError(f"{call}{describe(error, home)}") from error


def describe(error: BaseException, home: tuple[str, int] | None) -> str:
    """The error with its last line in the user's file, or with `home` itself if it was raised outside."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if home and frame.filename == home[0]]
    place = f", at {home[0]}, line {lines[-1] if lines else home[1]}" if home else ""
    return f"{place}: {type(error).__name__}: {error}"
