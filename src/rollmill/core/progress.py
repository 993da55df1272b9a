"""Progress as plain lines, which stay readable in a log and beside other jobs."""

import sys
import time

REPORT_EVERY_S = 10.0


def say(message: str) -> None:
    sys.stderr.write(f"{message}\n")  # one write, so that the lines of two jobs do not interleave
    sys.stderr.flush()


class Progress:
    """Silent for work that takes less than one reporting interval."""

    def __init__(self, label: str, total: int) -> None:
        self._label, self._total, self._done = label, total, 0
        self._started = self._reported = time.monotonic()

    def advance(self, count: int = 1) -> None:
        self._done += count
        now = time.monotonic()
        if now - self._reported >= REPORT_EVERY_S and self._done:
            self._reported = now
            left_s = round((now - self._started) * (self._total - self._done) / self._done)
            say(f"{self._label}: {self._done:,}/{self._total:,}, about {left_s // 60}m{left_s % 60:02}s left")
