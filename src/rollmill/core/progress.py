"""Progress as plain lines, which stay readable in a log and beside other jobs."""

import sys
import time
from collections.abc import Callable

REPORT_EVERY_S = 10.0


def say(message: str) -> None:
    sys.stderr.write(f"{message}\n")  # one write, so that the lines of two jobs do not interleave
    sys.stderr.flush()


class Progress:
    """Silent for work that takes less than one reporting interval."""

    def __init__(self, label: str, total: int, detail: Callable[[], str] = str) -> None:
        self._detail = detail  # ends each line
        self._label, self._total, self._done = label, total, 0
        self._started = self._reported = time.monotonic()

    def advance(self, count: int = 1) -> None:
        self._done += count
        now = time.monotonic()
        spent_s = now - self._started
        # Lines thin out as a job goes on, so that ten hours leave a readable log.
        if now - self._reported >= max(REPORT_EVERY_S, min(spent_s / 10, 300)):
            self._reported = now
            line = f"{self._label}: {self._done:,}/{self._total:,} after {_duration(spent_s)}"
            if self._done:
                line += f", about {_duration(spent_s * (self._total - self._done) / self._done)} left"
            say(line + self._detail())


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{rest:02}s"
