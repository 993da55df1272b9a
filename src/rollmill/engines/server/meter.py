"""What a results folder has bought from a chat API, and the meter that keeps all of a run's jobs within
the model's `max_cost` and `requests_per_minute`. They all write one small file, under its lock.
"""

import asyncio
import fcntl
import os
import time
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from rollmill.core.config.models import Model, Price
from rollmill.core.errors import InfrastructureError, RollmillError
from rollmill.engines.server.answers import Usage
from rollmill.store.locks import is_locked, locked

LOOK_EVERY_S = 0.2  # at what other jobs hold
LONGEST_THOUGHT = 64_000  # tokens that a model may reason for, where `max_tokens` does not bound that
MARGIN = 4  # over the longest reply, once one has passed its `max_tokens`


@dataclass
class Account:
    """It holds tokens, not money, so that a corrected price applies to all of it."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0  # these two are among the input tokens
    cache_written_tokens: int = 0
    uncounted: int = 0  # requests whose tokens were estimated from their text
    most_input: int = 0  # of one request
    most_output: int = 0
    replies: int = 0  # which have shown whether `max_tokens` bounds them
    longest_reply: int = 0
    overran: bool = False  # a reply was billed for more than its `max_tokens`
    dropped: set[str] = field(default_factory=set)  # the fields that the API would not take
    held: dict[str, float] = field(default_factory=dict)  # by job: what is set aside for its open requests
    next_request_at: float = 0.0

    def cost(self, price: Price) -> float:
        return price.of(self.input_tokens, self.output_tokens, self.cached_tokens, self.cache_written_tokens)


def account_file(spending: Path, fingerprint: str) -> Path:
    return spending / f"{fingerprint}.json"


def read_account(path: Path) -> Account:
    return _decoded(path, path.read_bytes() if path.exists() else b"")


@contextmanager
def editing(path: Path) -> Iterator[Account]:
    """In place, since NFS shows another machine's writes to the very file that is locked."""
    try:
        with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            with suppress(OSError):  # on a file system without locks, the job has warned once
                fcntl.flock(file, fcntl.LOCK_EX)
            account = _decoded(path, before := file.read())
            yield account
            file.seek(0)
            file.write(msgspec.json.encode(account).ljust(len(before)))  # one write, which no kill can part
    except OSError as error:
        raise InfrastructureError(f"Cannot keep the account in {path}: {error}.") from error


def _decoded(path: Path, content: bytes) -> Account:
    try:
        return msgspec.json.decode(content or b"{}", type=Account)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InfrastructureError(f"{path} is damaged ({error}). Remove it to count from zero.") from None


class CostLimitError(RollmillError):
    """A model has used up its `max_cost`."""


@dataclass(frozen=True)
class Claim:
    """What a request asks for."""

    input_tokens: int
    replies: int
    max_tokens: int  # of each

    def most(self, price: Price, account: Account) -> float:
        """What it may cost. Only replies show whether `max_tokens` holds, and the doubt shrinks with each."""
        known = max(self.max_tokens, account.longest_reply * (MARGIN if account.overran else 1))
        doubt = LONGEST_THOUGHT // (1 + account.replies) ** (1 if account.overran else 2)
        written = self.input_tokens if account.cache_written_tokens else 0
        return price.of(self.input_tokens, self.replies * (known + doubt), 0, written)


@contextmanager
def open_meter(model: Model, account: Path) -> Iterator["Meter"]:
    """A job locks a file of its own while it lives, so that what a killed one held is let go."""
    account.parent.mkdir(parents=True, exist_ok=True)
    sign = account.with_name(f"{uuid.uuid4().hex}.job")
    try:
        with locked(sign):
            yield Meter(model, account, sign.name)
    finally:
        sign.unlink(missing_ok=True)


class Meter:
    def __init__(self, model: Model, account: Path, job: str) -> None:
        self._model, self._path, self._job = model, account, job
        self._held: list[tuple[Claim, float]] = []  # each with what it might cost when it was sent
        self._paying, self._sending, self._released = asyncio.Lock(), asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def holding(self, claim: Claim) -> AsyncIterator[None]:
        """Sets aside the most that a request may cost. Raises only when no job has a request open."""
        price, limit = self._model.price, self._model.max_cost
        if price is None or limit is None:
            yield
            return
        async with self._paying:
            while not (hold := self._try_to_hold(claim, price, limit)):
                self._released.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(LOOK_EVERY_S):
                        await self._released.wait()
        try:
            yield
        finally:
            self._held.remove(hold)
            self._released.set()
            with editing(self._path) as account:
                self._publish(account, price)

    def charge(self, claim: Claim, usage: Usage, *, counted: bool) -> None:
        input_tokens, output_tokens = usage.input or 0, usage.output or 0
        with editing(self._path) as account:
            account.requests += 1
            account.uncounted += not counted
            account.input_tokens += input_tokens
            account.output_tokens += output_tokens
            account.cached_tokens += usage.cached
            account.cache_written_tokens += usage.cache_written
            account.most_input = max(account.most_input, input_tokens)
            account.most_output = max(account.most_output, output_tokens)
            account.replies += claim.replies
            account.longest_reply = max(account.longest_reply, output_tokens // claim.replies)
            account.overran |= output_tokens > claim.replies * claim.max_tokens

    def note_dropped(self, fields: Iterable[str]) -> None:
        with editing(self._path) as account:
            account.dropped.update(fields)

    @asynccontextmanager
    async def spacing(self) -> AsyncIterator[None]:
        """One request at a time may enter, each at the next free moment of the run's shared schedule."""
        if not (rate := self._model.requests_per_minute):
            yield
            return
        async with self._sending:
            with editing(self._path) as account:
                start = max(account.next_request_at, time.time())
                account.next_request_at = start + 60 / rate
            await asyncio.sleep(start - time.time())
            yield

    def _try_to_hold(self, claim: Claim, price: Price, limit: float) -> tuple[Claim, float] | None:
        with editing(self._path) as account:
            spent, amount = account.cost(price), claim.most(price, account)
            if spent + sum(account.held.values()) + amount > limit:
                account.held = {job: held for job, held in account.held.items() if self._is_alive(job)}
                if account.held:
                    return None
                # Few replies fill `max_tokens`, so the rest of the money is spent one request at a time.
                if spent + min(amount, price.of(account.most_input, account.most_output)) >= limit:
                    raise CostLimitError(
                        f"Stopped at `max_cost`: the model '{self._model.served_name}' has cost {spent:.6g} "
                        f"of {limit:g}. Every reply is kept. Raise `max_cost` and run again to go on."
                    )
            self._held.append((claim, amount))
            self._publish(account, price)
        return claim, amount

    def _publish(self, account: Account, price: Price) -> None:
        """Short replies come back first, so they must not lower what is set aside for the open ones."""
        account.held[self._job] = sum(max(then, claim.most(price, account)) for claim, then in self._held)
        if not self._held:
            del account.held[self._job]

    def _is_alive(self, job: str) -> bool:
        return job == self._job or is_locked(self._path.with_name(job))
