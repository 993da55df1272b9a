"""Locks that the kernel drops when their last holder ends, however it ends.

They belong to an open file, so a child that inherits its descriptor keeps the lock alive.
"""

import errno
import fcntl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from rollmill.core.progress import say

_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)  # as on Lustre mounted without `flock`


def try_lock(file: IO[str]) -> bool:
    """Raises `OSError` on a file system that has no locks."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_locked(path: Path) -> bool:
    with suppress(OSError), path.open("r+") as file:  # NFS locks only a file that is open for writing
        return not try_lock(file)
    return False


@contextmanager
def locked(path: Path, before_waiting: Callable[[], None] = lambda: None) -> Iterator[int]:
    """Yields the descriptor. On a file system that has no locks, it warns and goes on."""
    with path.open("a") as file:
        try:
            if not try_lock(file):
                before_waiting()
                fcntl.flock(file, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            say(f"Warning: {path.parent} allows no locks. Do not start this same work twice at once.")
        try:
            yield file.fileno()
        finally:
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)  # also for whatever a finished child left running
