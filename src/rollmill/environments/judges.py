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
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext, suppress
from dataclasses import replace
from importlib.metadata import version
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import msgspec

from rollmill.core.errors import InfrastructureError, RollmillError, UserCodeError
from rollmill.core.ids import digest
from rollmill.core.task import Task
from rollmill.environments import blame
from rollmill.environments.base import Environment, Judged, Setup, as_text, defines
from rollmill.environments.loader import Definition, Environments, make_environment
from rollmill.environments.on_demand import OnDemand

if TYPE_CHECKING:
    from rollmill.environments.grade_cache import GradeCache

__all__ = ["Judge", "Judged", "Judges", "Submission"]

MOST_AT_ONCE = 256
_GLANCE_S = 0.5
_START = "import sys; sys.path[:] = sys.argv[4:]; from rollmill.environments.judges import serve; serve()"


class Submission(NamedTuple):
    """What a sample hands in."""

    task: Task
    content: str | None  # a reply without its reasoning, in which the answer is sought
    answer: str | None = None  # of an episode that has produced one
    revises: bool = False  # an answer stands above it
    wants_feedback: bool = False  # a built-in environment gives it anyway


class _Request(NamedTuple):
    submission: Submission
    known: Judged | None = None  # its stored grade, if only the feedback is missing


class _Loaded(NamedTuple):
    """What a worker says of the environment that it has made."""

    fingerprint: str
    gives_feedback: bool


_Finished = tuple[int, bool, Judged]  # a request's position, whether this has its feedback, and its grade
_encoder = msgspec.json.Encoder(enc_hook=lambda number: number.item())  # of numpy or torch
_decoder = msgspec.json.Decoder(_Finished, strict=False)


class Judge:
    """Any thread may call it. With `setup.cache`, a user's environment grades each submission once."""

    def __init__(self, name: str, definition: Definition | None, setup: Setup) -> None:
        self._environment = None if definition else make_environment(name, None, setup)
        self._start, self._jobs = (name, definition, setup), setup.jobs
        self._workers: list[_Worker] = []
        self._idle = queue.SimpleQueue[_Worker]()
        self._threads = ThreadPoolExecutor(setup.jobs, "judge")
        self._loaded: _Loaded | None = None
        self._loading = threading.Lock()
        self._cache: GradeCache | None = None
        if definition and setup.cache:
            from rollmill.environments import grade_cache  # workers and the reward do without pyarrow

            self._cache = grade_cache.GradeCache(setup.cache, name)

    def __call__(self, submissions: Sequence[Submission]) -> list[Judged]:
        distinct = {_likeness(submission): submission for submission in submissions}
        waiting = list(distinct.values())
        if self._environment:
            judged = _grade(self._environment, [(s.task, _answer(self._environment, s)) for s in waiting])
        elif self._cache and waiting:
            judged = self._through_cache(self._cache, waiting)
        else:
            judged = self._in_workers(list(map(_Request, waiting)), lambda *finished: None)
        by_likeness = dict(zip(distinct, judged, strict=True))
        return [by_likeness[_likeness(submission)] for submission in submissions]

    def was_raced(self) -> bool:
        return bool(self._cache and self._cache.was_raced())

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()
        if self._environment:
            self._environment.close()
        if self._cache:
            self._cache.close()

    def _through_cache(self, cache: "GradeCache", submissions: Sequence[Submission]) -> list[Judged]:
        """A grade has one row without feedback, and another with it once that has been wanted."""
        loaded = self._first_loaded()
        tasks = {each.task.task_id: each.task for each in submissions}
        rows = {task_id: digest(loaded.fingerprint, task) for task_id, task in tasks.items()}
        keys = [
            digest(rows[each.task.task_id], each.content, each.answer, each.revises) for each in submissions
        ]
        wanted = [
            _row(key, each.wants_feedback and loaded.gives_feedback)
            for key, each in zip(keys, submissions, strict=True)
        ]
        with cache.reserving({*keys, *wanted}) as found:
            missing: dict[str, _Request] = {}
            for key, row, each in zip(keys, wanted, submissions, strict=True):
                if row not in found and (key not in missing or each.wants_feedback):
                    missing[key] = _Request(each, found.get(key))
            asked = list(missing)

            def keep(by: _Loaded, position: int, has_feedback: bool, judged: Judged) -> None:
                found[row := _row(asked[position], has_feedback)] = judged
                if by == loaded:  # a worker that starts after an edit runs other code
                    cache.put(row, judged)

            last = dict(zip(asked, self._in_workers(list(missing.values()), keep), strict=True))
        return [found.get(row) or last[key] for key, row in zip(keys, wanted, strict=True)]

    def _first_loaded(self) -> _Loaded:
        with self._loading:
            if self._loaded is None:
                self._loaded = (worker := self._worker()).loaded()
                self._idle.put(worker)
            return self._loaded

    def _worker(self) -> "_Worker":
        try:
            return self._idle.get_nowait()
        except queue.Empty:
            self._workers.append(worker := _Worker(*self._start))
            return worker

    def _in_workers(
        self, requests: Sequence[_Request], keep: Callable[[_Loaded, int, bool, Judged], None]
    ) -> list[Judged]:
        """`keep` hears of each grade as soon as it is finished, so that a fault or a kill loses none."""
        size = min(math.ceil(len(requests) / self._jobs), MOST_AT_ONCE) or 1
        busy, given_up, last = set[_Worker](), threading.Event(), dict[int, Judged]()

        def work(start: int) -> None:
            busy.add(worker := self._worker())
            if given_up.is_set():
                worker.end()
            for position, has_feedback, judged in worker.ask(requests[start : start + size]):
                keep(worker.loaded(), start + position, has_feedback, judged)
                last[start + position] = judged
            busy.remove(worker)  # raises if the caller has given up and ended it
            if given_up.is_set():
                worker.close()
            else:
                self._idle.put(worker)

        parts = [self._threads.submit(work, start) for start in range(0, len(requests), size)]
        try:
            for part in parts:
                part.result()
        except BaseException:  # after a fault or Ctrl-C, the other parts hand in only what they have
            given_up.set()
            started = [part for part in parts if not part.cancel()]
            with suppress(KeyError):
                while True:
                    busy.pop().end()
            wait(started)
            raise
        return [last[position] for position in range(len(requests))]


class Judges(OnDemand[Judge]):
    """A run's judges by environment, each made when it is first asked for."""

    def __init__(self, environments: Environments) -> None:
        super().__init__()
        self.environments = environments

    def was_raced(self) -> bool:
        """Whether another job has stored a different grade first, so that what used ours must be redone."""
        return any(judge.was_raced() for judge in self._made.values())

    def _make(self, name: str) -> Judge:
        return Judge(name, self.environments.defined.get(name), self.environments.setup)


def _likeness(submission: Submission) -> tuple[object, ...]:
    return submission.task.task_id, *submission[1:]


def _row(key: str, has_feedback: bool) -> str:
    return f"{key}+feedback" if has_feedback else key


def _answer(environment: Environment, submission: Submission) -> Any:
    if submission.answer is not None or submission.content is None:
        return submission.answer
    with blame.blaming(environment, "extract", f"task '{submission.task.task_id}'"):
        return (environment.extract_revision if submission.revises else environment.extract)(
            submission.content
        )


def _grade(environment: Environment, attempts: Sequence[tuple[Task, Any]]) -> list[Judged]:
    with blame.blaming(environment, "grade", f"{len(attempts):,} answers", calls=0):
        outcomes = environment.grade(attempts)
        return [
            Judged(None if answer is None else as_text(answer), outcome)
            for (_, answer), outcome in zip(attempts, outcomes, strict=True)
        ]


def _finish(environment: Environment, requests: Sequence[_Request], together: bool) -> Iterator[_Finished]:
    gives_feedback, numbered = defines(environment, "feedback"), list(enumerate(requests))
    for part in [numbered] if together else zip(numbered):
        answers = {position: _answer(environment, each.submission) for position, each in part}
        grades = {position: each.known for position, each in part if each.known}
        if new := {at: (each.submission.task, answers[at]) for at, each in part if not each.known}:
            for position, judged in zip(new, _grade(environment, list(new.values())), strict=True):
                grades[position] = judged
                yield position, False, judged
        for position, (submission, _) in part:
            if submission.wants_feedback and gives_feedback:
                text, outcome = grades[position]
                if not outcome.feedback and answers[position] is not None:
                    with blame.blaming(environment, "feedback", f"task '{submission.task.task_id}'"):
                        feedback = environment.feedback(submission.task, answers[position])
                        outcome = replace(outcome, feedback=as_text(feedback or ""))
                yield position, True, Judged(text, outcome)


def _packed(requests: Sequence[_Request]) -> tuple[dict[int, Any], list[Any]]:
    """As plain values, which are pickled several times as fast."""
    tasks = {id(each.task): each.task for each, _ in requests}
    return msgspec.to_builtins(tasks), [(id(each.task), each[1:], known) for each, known in requests]


def _unpacked(rows: dict[int, Any], requests: list[Any]) -> list[_Request]:
    tasks = {key: Task(**row) for key, row in rows.items()}
    return [_Request(Submission(tasks[key], *said), known) for key, said, known in requests]


class _Worker:
    def __init__(self, name: str, definition: Definition | None, setup: Setup) -> None:
        self._name, self._closing = name, threading.Lock()
        self._loaded: _Loaded | None = None
        self._notes = tempfile.TemporaryFile()  # noqa: SIM115, closed with the worker
        # Finished grades, one a line. A pipe would wake us for each, and could make the worker wait.
        self._journal = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._pipe, theirs = Pipe()
        with theirs:
            shared = (theirs.fileno(), self._notes.fileno(), self._journal.fileno())
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, shared), *map(os.path.abspath, sys.path)],
                pass_fds=shared,
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is ours to handle, and its children end with it
                cwd=definition.folder if definition and Path(definition.folder).is_dir() else None,
            )
        self._pipe.send((os.getpid(), name, definition, setup))

    def loaded(self) -> _Loaded:
        while not self._loaded:
            if self._has_replied():
                self._loaded = self._reply()
        return self._loaded

    def ask(self, requests: Sequence[_Request]) -> Iterator[_Finished]:
        self.loaded()
        self._journal.truncate(self._journal.seek(0))  # the worker shares our place in it
        with suppress(OSError):  # its last words are waiting to be read
            self._pipe.send(_packed(requests))
        done, read = False, 0
        while not done:
            done, journal = self._has_replied(), self._journal.fileno()
            new = os.pread(journal, os.fstat(journal).st_size - read, read)
            read += len(lines := new[: new.rfind(b"\n") + 1])
            try:
                yield from _decoder.decode_lines(lines)
            except msgspec.ValidationError as error:
                raise UserCodeError(f"Environment '{self._name}' gave an unfit outcome: {error}.") from None
        self._reply()

    def _has_replied(self) -> bool:
        if self._pipe.poll(_GLANCE_S):
            return True
        if self._process.poll() is not None:
            self.end()  # a process that it started holds the pipe open
        return self._process.returncode is not None

    def _reply(self) -> Any:
        try:
            if not self._pipe.poll(_GLANCE_S):
                raise EOFError
            reply = self._pipe.recv()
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
            self._journal.close()

    def _last_words(self) -> str:
        code = self._process.wait()
        notes = os.pread(self._notes.fileno(), 65536, 0).ljust(blame.NOTE_BYTES, b"\0")
        limit, call, *_ = notes[: blame.NOTE_BYTES].decode(errors="replace").split("\0")
        call, stack = (
            call or f"Environment '{self._name}' failed",
            notes[blame.NOTE_BYTES :].decode(errors="replace"),
        )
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
    pipe, journal = Connection(int(sys.argv[1])), os.fdopen(int(sys.argv[3]), "wb")
    with suppress(EOFError, OSError):
        parent, name, definition, setup = pipe.recv()
        threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
        watchdog = blame.watchdog = blame.Watchdog(int(sys.argv[2]), setup.grading.timeout_s)
        try:
            environment = make_environment(name, definition, setup)
            pipe.send(_Loaded(_fingerprint(environment, definition), defines(environment, "feedback")))
            is_untimed = defines(environment, "grade")
            together = is_untimed or defines(environment, "score_batch")
            while True:
                requests = _unpacked(*pipe.recv())
                with nullcontext() if is_untimed else watchdog.streak():
                    for finished in _finish(environment, requests, together):
                        _write(journal, finished)
                sys.stdout.flush()  # of the user's prints, which ending the process would lose
                pipe.send(None)
        except RollmillError as error:
            sys.stdout.flush()
            pipe.send(error)


def _write(journal: BinaryIO, finished: _Finished) -> None:
    try:
        journal.write(_encoder.encode(finished) + b"\n")
        journal.flush()
    except OSError as error:
        raise InfrastructureError(f"Cannot write in {tempfile.gettempdir()}: {error}.") from None


def _fingerprint(environment: Environment, definition: Definition) -> str:
    """Of all that decides a grade besides the task and the submission. Empty where none is stored."""
    if not (environment.setup.cache and (code := environment.setup.code)):
        return ""
    with blame.blaming(environment, "installed", "the key of its grades", calls=0):
        installed = environment.installed()
    return digest(version("rollmill"), code.place, code.digest, code.options, installed, definition.sandbox)


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_GLANCE_S)
    os.killpg(0, signal.SIGKILL)
