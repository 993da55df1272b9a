"""Worker processes that any thread may use. They start on demand and are replaced when they die."""

import math
import os
import select
import signal
import subprocess
import sys
import threading
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec

from rollmill.core.errors import InfrastructureError
from rollmill.core.memory import requested_mb
from rollmill.core.progress import say
from rollmill.environments.sql.messages import (
    FRAME_HEADER_BYTES,
    Execution,
    Limits,
    WorkerReply,
    WorkerRequest,
    frame,
)
from rollmill.environments.sql.worker import INTERPRETER_MB

BATCH_REQUESTS = 64
DEATHS_PER_REQUEST = 3
WORKERS_SHARE = 0.8  # of a job's memory. The rest is for the process that they work for

# Not multiprocessing, which would import the user's script again. Skipping `site` speeds the start.
_BOOT = (
    "import sys; sys.path += sys.argv[3:]; "
    "from rollmill.environments.sql.worker import main; main(int(sys.argv[1]), sys.argv[2])"
)
_IMPORT_ROOTS = (str(Path(__file__).parents[3]), str(Path(msgspec.__file__).parents[1]))
_decode = msgspec.msgpack.Decoder(WorkerReply | None).decode


@cache  # so that a job warns once
def _workers_that_fit(query_mb: int, job_mb: float) -> int:
    """Their number gives way, never the memory of each: that decides which queries are `too_large`."""
    needed_mb = math.ceil((query_mb + INTERPRETER_MB) / WORKERS_SHARE)
    if job_mb < needed_mb:
        say(
            f"Warning: one query may take {query_mb:,} MB (`grading.memory_mb`), too much for a job of "
            f"{job_mb:,.0f} MB. Raise its `mem_mb` in the profile to {needed_mb}."
        )
    return max(int(job_mb // needed_mb), 1)


class _Worker:
    def __init__(self, limits: Limits) -> None:
        arguments = (str(os.getpid()), msgspec.json.encode(limits).decode(), *_IMPORT_ROOTS)
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _BOOT, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                env={**os.environ, "MALLOC_ARENA_MAX": "1"},  # an arena reserves 64 MB of the memory limit
            )
        except OSError as error:
            raise InfrastructureError(f"Cannot start a process to run SQL: {error}.") from error
        assert self.process.stdin and self.process.stdout
        self._requests, self.replies = self.process.stdin, self.process.stdout
        self._received = bytearray()
        self.reused = False
        self.owed: deque[int] = deque()  # positions of the requests that it has yet to answer

    def send(self, requests: list[WorkerRequest]) -> None:
        unsent = memoryview(frame(requests))
        with suppress(BrokenPipeError):  # its death shows when the replies are read
            while unsent:
                unsent = unsent[self._requests.write(unsent) :]

    def receive(self) -> list[WorkerReply | None] | None:
        """The replies that are complete, or None if the process has ended."""
        if not (data := self.replies.read(1 << 16)):
            return None
        self._received += data
        replies: list[WorkerReply | None] = []
        while len(self._received) >= (end := FRAME_HEADER_BYTES + self._announced_bytes()):
            replies.append(_decode(self._received[FRAME_HEADER_BYTES:end]))
            del self._received[:end]
        return replies

    def _announced_bytes(self) -> int:
        return int.from_bytes(self._received[:FRAME_HEADER_BYTES])

    def stop(self) -> int:
        self.process.kill()
        self._requests.close()
        self.replies.close()
        return self.process.wait()


class Pool:
    def __init__(self, limits: Limits, size: int) -> None:
        if job_mb := requested_mb():
            size = min(size, _workers_that_fit(limits.memory_mb, job_mb))
        self._limits, self.size = limits, size
        self._slots = threading.Semaphore(size)
        self._idle: deque[_Worker] = deque()
        self._lent: set[_Worker] = set()
        self._closed = False

    def run(self, requests: Sequence[WorkerRequest]) -> Generator[tuple[int, WorkerReply], None, None]:
        """Each request's position and reply, as they arrive."""
        waiting, deaths = deque(range(len(requests))), Counter[int]()
        busy: dict[int, _Worker] = {}
        poller = select.poll()
        try:
            while waiting or busy:
                while waiting and self._slots.acquire(blocking=not busy):
                    worker = self._borrow()
                    busy[worker.replies.fileno()] = worker
                    poller.register(worker.replies, select.POLLIN)
                    share = min(BATCH_REQUESTS, -(-len(waiting) // self.size))
                    worker.owed = deque(waiting.popleft() for _ in range(share))
                    worker.send([requests[position] for position in worker.owed])
                for descriptor, _ in poller.poll():
                    worker = busy[descriptor]
                    replies = worker.receive()
                    for reply in filter(None, replies or ()):
                        yield worker.owed.popleft(), reply
                    if replies is None or (replies and replies[-1] is None):
                        poller.unregister(descriptor)
                        del busy[descriptor]
                        if replies is None:
                            yield from self._after_death(worker, deaths)
                        waiting.extendleft(reversed(worker.owed))
                        if replies:
                            self._give_back(worker)
        finally:
            for worker in busy.values():
                self._discard(worker)

    def close(self) -> None:
        """Ends every worker. A thread that is waiting for one gets an error."""
        self._closed = True
        for worker in list(self._lent):
            worker.process.kill()
        with suppress(IndexError):
            while True:
                self._idle.pop().stop()

    def _after_death(self, worker: _Worker, deaths: Counter[int]) -> Iterator[tuple[int, WorkerReply]]:
        """Only the worker's own timer says something about the query. After any other death it runs again."""
        code = self._discard(worker)
        if not worker.owed:
            return
        if code == -signal.SIGPROF:
            message = f"the query ran for more than {self._limits.timeout_s:g} s"
            yield worker.owed.popleft(), Execution("timeout", message)
            return
        deaths[worker.owed[0]] += not worker.reused  # which may have died long ago, while idle
        if code == -signal.SIGALRM:
            raise InfrastructureError(
                "A query waited minutes for its database. Check the disk and run again."
            )
        if deaths[worker.owed[0]] == DEATHS_PER_REQUEST:
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise InfrastructureError(
                f"The process that runs SQL died {DEATHS_PER_REQUEST} times on one query ({cause}). "
                "If the machine is short of memory, use fewer jobs or lower grading.memory_mb."
            )

    def _borrow(self) -> _Worker:
        try:
            if self._closed:
                raise InfrastructureError("Grading was stopped.")
            try:
                worker = self._idle.pop()
            except IndexError:
                worker = _Worker(self._limits)
        except BaseException:
            self._slots.release()
            raise
        self._lent.add(worker)
        return worker

    def _give_back(self, worker: _Worker) -> None:
        self._lent.discard(worker)
        worker.reused = True
        self._idle.append(worker)
        self._slots.release()

    def _discard(self, worker: _Worker) -> int:
        self._lent.discard(worker)
        try:
            return worker.stop()
        finally:
            self._slots.release()
