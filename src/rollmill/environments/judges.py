"""From replies to outcomes: in this process for a built-in environment, and in workers for a user's.

A worker runs the user's code on its main thread, where signals work, and can be ended if that code hangs.
"""

import math
import os
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NamedTuple

from rollmill.core.errors import RollmillError, UserCodeError
from rollmill.core.task import Task
from rollmill.environments import blame
from rollmill.environments.base import Environment, Outcome, Setup, as_text
from rollmill.environments.loader import Definition, Environments, make_environment
from rollmill.environments.on_demand import OnDemand

MOST_AT_ONCE = 256
_GLANCE_S = 0.5
_START = "import sys; sys.path[:] = sys.argv[3:]; from rollmill.environments.judges import serve; serve()"


class Submission(NamedTuple):
    """What a sample hands in."""

    task: Task
    content: str | None  # a reply without its reasoning, in which the answer is sought
    answer: str | None = None  # of an episode that has produced one
    revises: bool = False  # an answer stands above it


class Judged(NamedTuple):
    answer: str | None
    outcome: Outcome


class Judge:
    """Any thread may call it."""

    def __init__(self, name: str, definition: Definition | None, setup: Setup) -> None:
        self._environment = None if definition else make_environment(name, None, setup)
        self._start, self._jobs = (name, definition, setup), setup.jobs
        self._workers: list[_Worker] = []
        self._idle = queue.SimpleQueue[_Worker]()
        self._threads = ThreadPoolExecutor(setup.jobs, "judge")

    def __call__(self, submissions: Sequence[Submission]) -> list[Judged]:
        distinct = {_likeness(submission): submission for submission in submissions}
        waiting = list(distinct.values())
        if self._environment:
            judged = judge(self._environment, waiting)
        else:
            size = min(math.ceil(len(waiting) / self._jobs), MOST_AT_ONCE) or 1
            parts = (waiting[start : start + size] for start in range(0, len(waiting), size))
            busy = set[_Worker]()
            try:
                answered = self._threads.map(partial(self._in_a_worker, busy), parts)
                judged = [each for part in answered for each in part]
            finally:  # after a fault or Ctrl-C, nobody waits for the other parts
                with suppress(KeyError):
                    while True:
                        busy.pop().end()
        by_likeness = dict(zip(distinct, judged, strict=True))
        return [by_likeness[_likeness(submission)] for submission in submissions]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()
        if self._environment:
            self._environment.close()

    def _in_a_worker(self, busy: "set[_Worker]", submissions: Sequence[Submission]) -> list[Judged]:
        try:
            worker = self._idle.get_nowait()
        except queue.Empty:
            self._workers.append(worker := _Worker(*self._start))
        busy.add(worker)
        judged = worker.ask(submissions)
        busy.remove(worker)  # raises if the caller has given up and ended it
        self._idle.put(worker)
        return judged


class Judges(OnDemand[Judge]):
    """A run's judges by environment, each made when it is first asked for."""

    def __init__(self, environments: Environments) -> None:
        super().__init__()
        self.environments = environments

    def _make(self, name: str) -> Judge:
        return Judge(name, self.environments.defined.get(name), self.environments.setup)


def _likeness(submission: Submission) -> tuple[object, ...]:
    return submission.task.task_id, *submission[1:]


def judge(environment: Environment, submissions: Sequence[Submission]) -> list[Judged]:
    answers = []
    for task, content, answer, revises in submissions:
        with blame.blaming(environment, "extract", f"task '{task.task_id}'"):
            extract = environment.extract_revision if revises else environment.extract
            answers.append(extract(content) if answer is None and content is not None else answer)
    attempts = [(submission.task, answer) for submission, answer in zip(submissions, answers, strict=True)]
    with blame.blaming(environment, "grade", f"{len(attempts):,} answers", calls=0):
        outcomes = environment.grade(attempts)
        return [
            Judged(None if answer is None else as_text(answer), outcome)
            for answer, outcome in zip(answers, outcomes, strict=True)
        ]


class _Worker:
    def __init__(self, name: str, definition: Definition | None, setup: Setup) -> None:
        self._name, self._closing = name, threading.Lock()
        self._notes = tempfile.TemporaryFile()  # noqa: SIM115, closed with the worker
        self._pipe, theirs = Pipe()
        with theirs:
            shared = (theirs.fileno(), self._notes.fileno())
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, shared), *map(os.path.abspath, sys.path)],
                pass_fds=shared,
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is ours to handle, and its children end with it
                cwd=definition.folder if definition and Path(definition.folder).is_dir() else None,
            )
        self._pipe.send((os.getpid(), name, definition, setup))

    def ask(self, submissions: Sequence[Submission]) -> list[Judged]:
        try:
            with suppress(BrokenPipeError, ConnectionResetError):  # its last words are waiting to be read
                self._pipe.send(submissions)
            while not self._pipe.poll(_GLANCE_S):
                if self._process.poll() is not None:
                    self.end()  # a process that it started holds the pipe open
                    if not self._pipe.poll(_GLANCE_S):
                        raise EOFError
            reply: list[Judged] | RollmillError = self._pipe.recv()
        except (EOFError, OSError):
            reply = UserCodeError(self._last_words())
        if isinstance(reply, RollmillError):
            self.close()
            raise reply
        return reply

    def end(self) -> None:
        if not self._pipe.closed:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        with self._closing:  # after a fault two threads get here, and a pipe cannot be closed twice at once
            self.end()
            self._process.wait()
            self._pipe.close()
            self._notes.close()

    def _last_words(self) -> str:
        code = self._process.wait()
        notes = os.pread(self._notes.fileno(), 65536, 0).decode(errors="replace")
        call, limit, stack = (notes or f"Environment '{self._name}' failed\0\0").rsplit("\0", 2)
        if not stack.startswith("Timeout"):
            return f"{call}: its process ended with status {code}. It may have crashed or run out of memory."
        frames = re.findall(r'File "(.+)", line (\d+) in ', stack.rpartition("Thread 0x")[2])
        # It prints a path's other characters as escapes.
        frames = [(file.encode().decode("unicode_escape", "replace"), line) for file, line in frames]
        return (
            f"{call}{blame.place(frames)}: it had not returned after {limit} s. Raise "
            "`grading.timeout_s` if it is only slow. If an answer can make it hang, bound that work yourself."
        )


def serve() -> None:
    """A worker's whole life. It ends with its parent."""
    pipe = Connection(int(sys.argv[1]))
    with suppress(EOFError, OSError):
        parent, name, definition, setup = pipe.recv()
        threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
        blame.watchdog = blame.Watchdog(int(sys.argv[2]), setup.grading.timeout_s)
        try:
            environment = make_environment(name, definition, setup)
            while True:
                judged = judge(environment, pipe.recv())
                sys.stdout.flush()  # of the user's prints, which ending the process would lose
                pipe.send(judged)
        except RollmillError as error:
            sys.stdout.flush()
            pipe.send(error)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_GLANCE_S)
    os.killpg(0, signal.SIGKILL)
