"""Processes that run what may hang or crash: a model's queries, and a user's scoring code.

A `Pool` starts one when work waits, sends it a batch of requests, and hears its replies. Only ending a
process stops every kind of hang, so a time limit is a timer that ends the worker, which is then replaced.
`Channel` is the worker's end. Every worker imports this file, so it imports little.
"""

import importlib
import math
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from rollmill.core.errors import InfrastructureError

Request = TypeVar("Request")
Reply = TypeVar("Reply")

TURN_S = 0.1  # after this long the rest of a batch goes back, for idle workers to share
GLANCE_S = 0.25
DEATHS_PER_REQUEST = 3
INTERPRETER_MB = 64
_HEADER_BYTES = 4  # a message's length
_OWN_ROOTS = (str(Path(__file__).parents[2]), str(Path(msgspec.__file__).parents[1]))


class Death(NamedTuple):
    status: int  # negative for a signal
    notes: bytes  # what it wrote to `Channel.notes`


class Program(NamedTuple):
    """One kind of worker."""

    job: str  # as in "a process to run SQL"
    main: str  # `module:function`, which is called with a `Channel` and the settings
    settings: bytes
    encode: Callable[[list[Any]], bytes]  # a batch of requests
    reply: Any  # its type, which msgspec can decode
    batch_size: int
    # The reply to the request on which a worker died, or None to try that one again. It may raise.
    after_death: Callable[[Death], Any]
    folder: str | None = None
    memory_mb: int | None = None  # with a limit, it sees no installed package but rollmill and msgspec


class Pool(Generic[Request, Reply]):
    """Any thread may use it."""

    def __init__(self, program: Program, size: int) -> None:
        self._program, self.size = program, size
        self._slots = threading.Semaphore(size)
        self._idle: deque[_Worker] = deque()
        self._lent: set[_Worker] = set()
        self._closed = False

    def run(self, requests: Sequence[Request]) -> Generator[tuple[int, Reply], None, None]:
        """Each reply as it arrives, after its request's position. Closing this ends the work in hand."""
        waiting, deaths, busy = deque(range(len(requests))), Counter[int](), list[_Worker]()
        most = self._program.batch_size
        try:
            while waiting or busy:
                share = min(most, math.ceil(len(waiting) / self.size))
                while waiting and self._slots.acquire(blocking=not busy):
                    busy.append(worker := self._borrow())
                    positions = [waiting.popleft() for _ in range(min(share, len(waiting)))]
                    worker.give(positions, self._program.encode([requests[at] for at in positions]))
                for worker in _ready(busy):
                    yield from worker.exchange()
                    if worker.has_died:
                        yield from self._after_death(worker, deaths)
                    if worker.has_died or worker.is_idle:
                        busy.remove(worker)
                        # What goes back is encoded and sent again, so slow requests go in small batches.
                        fitted = len(worker.positions) - len(worker.owed) if worker.owed else most
                        most = min(2 * fitted or 1, self._program.batch_size)
                        waiting.extendleft(reversed(worker.owed))
                        self._give_back(worker)
        finally:
            for worker in busy:
                worker.has_died = True
                self._give_back(worker)

    def close(self) -> None:
        """Ends every worker. A thread that is waiting for one gets an error."""
        self._closed = True
        for worker in list(self._lent):
            worker.kill()
        while idle := self._take_idle():
            idle.close()

    def _after_death(self, worker: "_Worker", deaths: Counter[int]) -> Iterator[tuple[int, Reply]]:
        self._require_open()
        reply = self._program.after_death(death := worker.death())
        if (position := next(iter(worker.owed), None)) is None:
            return
        if reply is not None:
            del worker.owed[position]
            yield position, reply
            return
        deaths[position] += not worker.is_reused  # which may have been killed while it was idle
        if deaths[position] == DEATHS_PER_REQUEST:
            cause = signal.strsignal(-death.status) if death.status < 0 else f"exit status {death.status}"
            raise InfrastructureError(
                f"The process to {self._program.job} died {DEATHS_PER_REQUEST} times on one answer "
                f"({cause}). If the machine is short of memory, use fewer jobs or lower grading.memory_mb."
            )

    def _borrow(self) -> "_Worker":
        try:
            self._require_open()
            while (worker := self._take_idle()) and worker.has_exited():
                worker.close()
            self._lent.add(worker := worker or _Worker(self._program))
        except BaseException:
            self._slots.release()
            raise
        return worker

    def _give_back(self, worker: "_Worker") -> None:
        self._lent.discard(worker)
        try:
            if worker.has_died or self._closed:
                worker.close()
            else:
                worker.is_reused = True
                self._idle.append(worker)
        finally:
            self._slots.release()

    def _take_idle(self) -> "_Worker | None":
        with suppress(IndexError):
            return self._idle.pop()
        return None

    def _require_open(self) -> None:
        if self._closed:
            raise InfrastructureError("Grading was stopped.")


def _ready(workers: Sequence["_Worker"]) -> list["_Worker"]:
    """Those with news. An exit is looked for too, as a process that it started may hold its socket open."""
    poller = select.poll()
    for worker in workers:
        poller.register(worker.socket, select.POLLIN | (select.POLLOUT if worker.unsent else 0))
    ready = dict(poller.poll(1000 * GLANCE_S))
    return [worker for worker in workers if worker.socket.fileno() in ready or worker.has_exited()]


class _Worker:
    """Nothing here waits for the process, so that many can load a user's code at once."""

    def __init__(self, program: Program) -> None:
        # Not multiprocessing, which would import the user's script again. Skipping `site` speeds the start.
        is_bare = program.memory_mb is not None
        boot = f"import sys; sys.path {'+=' if is_bare else '='} sys.argv[6:]; "
        boot += "from rollmill.environments.workers import serve; serve(*sys.argv[1:6])"
        try:
            self._notes = tempfile.TemporaryFile()  # noqa: SIM115, closed with the worker
            self.socket, theirs = socket.socketpair()
            with theirs:
                shared = (theirs.fileno(), self._notes.fileno())
                self._process = subprocess.Popen(
                    [
                        *(sys.executable, *["-I", "-S"] * is_bare, "-c", boot, program.main),
                        *map(str, (os.getpid(), *shared, program.memory_mb or 0)),
                        *(_OWN_ROOTS if is_bare else map(os.path.abspath, sys.path)),
                    ],
                    pass_fds=shared,
                    stdin=subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C is ours to handle, and its children end with it
                    cwd=program.folder,
                    # An arena reserves 64 MB of the memory limit.
                    env={**os.environ, "MALLOC_ARENA_MAX": "1"} if is_bare else None,
                )
        except OSError as error:
            raise InfrastructureError(f"Cannot start a process to {program.job}: {error}.") from error
        self.socket.setblocking(False)
        self._decode = msgspec.msgpack.Decoder(tuple[list[tuple[int, program.reply]], bool]).decode  # type: ignore[name-defined]
        self.unsent, self._received = bytearray(_framed(program.settings)), bytearray()
        self.positions: Sequence[int] = ()
        self.owed: dict[int, None] = {}  # the positions that it has yet to answer, in order
        self.is_idle = self.is_reused = self.has_died = False

    def give(self, positions: Sequence[int], batch: bytes) -> None:
        self.positions, self.owed, self.is_idle = positions, dict.fromkeys(positions), False
        self.unsent += _framed(batch)

    def exchange(self) -> Iterator[tuple[int, Any]]:
        """Sends what the socket takes, and gives the replies that have come."""
        with suppress(BlockingIOError, ConnectionError):  # a death shows when it is read
            del self.unsent[: self.socket.send(self.unsent) if self.unsent else 0]
        had_exited = self._process.returncode is not None
        try:
            data = self.socket.recv(1 << 18)
        except BlockingIOError:
            self.has_died = had_exited
            return
        except ConnectionError:
            data = b""
        self.has_died = not data
        self._received += data
        while len(self._received) >= (end := _HEADER_BYTES + int.from_bytes(self._received[:_HEADER_BYTES])):
            replies, self.is_idle = self._decode(self._received[_HEADER_BYTES:end])
            del self._received[:end]
            for offset, reply in replies:
                self.owed.pop(position := self.positions[offset], None)
                yield position, reply

    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def death(self) -> Death:
        with suppress(subprocess.TimeoutExpired):  # its socket closes a moment before its status is known
            self._process.wait(10)
        self.kill()
        return Death(self._process.wait(), os.pread(self._notes.fileno(), 1 << 16, 0))

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self.socket.close()
        self._notes.close()


def _framed(message: bytes) -> bytes:
    return len(message).to_bytes(_HEADER_BYTES) + message


class Channel:
    """A worker's end. Quick replies are sent together, since waking the pool costs more than making one."""

    def __init__(self, descriptor: int, notes: int) -> None:
        self.notes = notes  # a file that outlasts the worker, for its last words
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._socket.setblocking(True)
        self._incoming, self._sending = self._socket.makefile("rb"), threading.Lock()
        self._replies: deque[tuple[int, object]] = deque()
        self._turn_ends = 0.0

    def receive(self) -> bytes:
        if not (header := self._incoming.read(_HEADER_BYTES)):
            raise EOFError
        return self._incoming.read(int.from_bytes(header))

    def batches(self) -> Iterator[bytes]:
        """Asking for the next hands back the requests that got no reply."""
        while True:
            batch = self.receive()
            self._turn_ends = time.monotonic() + TURN_S
            yield batch
            self.flush(is_last=True)

    def turn(self, requests: Iterable[Request]) -> Iterator[tuple[int, Request]]:
        """The first requests of a batch with their offsets, until its time is up."""
        for numbered in enumerate(requests):
            yield numbered
            if time.monotonic() > self._turn_ends:
                return

    def reply(self, offset: int, reply: object) -> None:
        """A request may get several, of which the earlier ones survive a fault in the rest of its work."""
        self._replies.append((offset, reply))
        if time.monotonic() > self._turn_ends:
            self.flush()

    def flush(self, *, is_last: bool = False) -> None:
        with self._sending:
            if (replies := [self._replies.popleft() for _ in range(len(self._replies))]) or is_last:
                self._socket.sendall(_framed(msgspec.msgpack.encode((replies, is_last))))


def serve(main: str, parent: str, descriptor: str, notes: str, memory_mb: str) -> None:
    """A worker's whole life."""
    channel, (module, function) = Channel(int(descriptor), int(notes)), main.split(":")
    threading.Thread(target=_watch, args=(channel, int(parent)), daemon=True).start()
    run = getattr(importlib.import_module(module), function)
    if int(memory_mb):
        with suppress(ValueError, OSError):  # a lower limit is in force, or the system has none
            resource.setrlimit(resource.RLIMIT_AS, ((int(memory_mb) + INTERPRETER_MB) << 20,) * 2)
    with suppress(EOFError, ConnectionError):
        run(channel, channel.receive())


def _watch(channel: Channel, parent: int) -> None:
    """Sends the replies that a slow request holds up, and ends the worker and its children with the pool."""
    while os.getppid() == parent:
        with suppress(MemoryError, OSError):
            time.sleep(GLANCE_S)
            channel.flush()
    os.killpg(0, signal.SIGKILL)
