"""What a job says of its work: plain lines on stderr, and a state that other processes can read."""

import os
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

REPORT_EVERY_S = 10.0


@dataclass(frozen=True, slots=True)
class Position:
    """How far one piece of work has come since it `started`."""

    label: str
    done: int
    total: int
    started: float
    resumed_at: int = 0  # what an earlier attempt had done, which says nothing of the pace


@dataclass
class JobState:
    started: float = field(default_factory=time.time)
    ended: float | None = None
    host: str = ""
    pid: int = 0
    seen: float = 0.0  # when it last gave a sign of life
    position: Position | None = None
    # By stage: rows `reused` and `drawn`, the drawn `tokens`, and rows `cut_off`, `graded` and `right`.
    counts: dict[str, dict[str, int]] = field(default_factory=dict)
    # By stage: when its engine was first asked, and when it last answered.
    spans: dict[str, tuple[float, float]] = field(default_factory=dict)
    said: list[str] = field(default_factory=list)
    failure: str | None = None
    is_permanent: bool = False  # another attempt would fail in the same way
    faults: dict[str, str] = field(default_factory=dict)  # by task: why it failed
    failed_for: Literal["some tasks", "most tasks"] | None = None  # where `failure` only lists `faults`


_state: JobState | None = None  # only in a job of the workflow


def begin_job() -> JobState:
    global _state
    _state = JobState(host=socket.gethostname(), pid=os.getpid())
    return _state


def say(message: str) -> None:
    """For what the user should read. `rollmill run` shows it, from whichever machine the job is on."""
    log(message)
    if _state:
        _state.said.append(message)


def log(message: str) -> None:
    """For routine lines, which `rollmill run` leaves in the job's log."""
    sys.stderr.write(f"{message}\n")  # one write, so that the lines of two jobs do not interleave
    sys.stderr.flush()


def share_counts(stage: str, counts: dict[str, int]) -> None:
    """Later changes to `counts` are seen too."""
    if _state:
        _state.counts[stage] = counts


def share_fault(task_id: str, cause: str) -> None:
    if _state:
        _state.faults[task_id] = cause


def share_reply(stage: str, asked_at: float) -> None:
    if _state:
        first, _ = _state.spans.get(stage, (asked_at, asked_at))
        _state.spans[stage] = (min(first, asked_at), time.time())


def share_position(position: Position) -> None:
    """Work that is part of other unfinished work is passed over."""
    if _state:
        outer = _state.position
        if not outer or outer.label == position.label or outer.done >= outer.total:
            _state.position = position


def is_due(spent_s: float, silent_s: float) -> bool:
    """Lines thin out as work goes on, so that ten hours leave a readable log."""
    return silent_s >= max(REPORT_EVERY_S, min(spent_s / 10, 300))


class Progress:
    """Silent for work that takes less than one reporting interval."""

    def __init__(self, label: str, total: int, detail: Callable[[], str] = str) -> None:
        self._detail = detail  # ends each line
        self._label, self._total, self._done = label, total, 0
        self._started = self._reported = time.monotonic()
        self._started_at = time.time()
        share_position(Position(label, 0, total, self._started_at))

    def advance(self, count: int = 1) -> None:
        self.reach(self._done + count)

    def reach(self, done: int) -> None:
        if done != self._done:
            self._done = done
            share_position(Position(self._label, self._done, self._total, self._started_at))
        now = time.monotonic()
        spent_s = now - self._started
        if is_due(spent_s, now - self._reported):
            self._reported = now
            line = f"{self._label}: {self._done:,}/{self._total:,} after {duration(spent_s)}"
            if self._done:
                line += f", about {duration(spent_s * (self._total - self._done) / self._done)} left"
            log(line + self._detail())


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{rest:02}s"
