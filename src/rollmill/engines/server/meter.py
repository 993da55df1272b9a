"""Keeps all of a run's jobs within one model's `max_cost` and `requests_per_minute`."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

from rollmill.core.config.models import Model
from rollmill.core.config.price import Price
from rollmill.core.errors import RollmillError
from rollmill.store.accounts import Account, editing
from rollmill.store.locks import is_locked, locked

LOOK_EVERY_S = 0.2  # at what other jobs hold


class CostLimitError(RollmillError):
    """A model has used up its `max_cost`."""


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
        self._held: list[float] = []
        self._paying, self._sending, self._released = asyncio.Lock(), asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def holding(self, input_tokens: int, output_tokens: int) -> AsyncIterator[None]:
        """Sets aside the most that a request can cost. Raises only when no job has a request open."""
        price, limit = self._model.price, self._model.max_cost
        if price is None or limit is None:
            yield
            return
        amount = price.of(input_tokens, output_tokens)
        async with self._paying:
            while not self._try_to_hold(amount, price, limit):
                self._released.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(LOOK_EVERY_S):
                        await self._released.wait()
        try:
            yield
        finally:
            self._held.remove(amount)
            self._released.set()
            with editing(self._path) as account:
                self._publish(account)

    def charge(self, input_tokens: int, output_tokens: int, *, counted: bool) -> None:
        with editing(self._path) as account:
            account.requests += 1
            account.uncounted += not counted
            account.input_tokens += input_tokens
            account.output_tokens += output_tokens
            account.most_input = max(account.most_input, input_tokens)
            account.most_output = max(account.most_output, output_tokens)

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

    def _try_to_hold(self, amount: float, price: Price, limit: float) -> bool:
        with editing(self._path) as account:
            spent = account.cost(price)
            if spent + sum(account.held.values()) + amount > limit:
                account.held = {job: held for job, held in account.held.items() if self._is_alive(job)}
                if account.held:
                    return False
                # Few replies fill `max_tokens`, so the rest of the money is spent one request at a time.
                if spent + min(amount, price.of(account.most_input, account.most_output)) >= limit:
                    raise CostLimitError(
                        f"Stopped at `max_cost`: the model '{self._model.served_name}' has cost {spent:.6g} "
                        f"of {limit:g}. Every reply is kept. Raise `max_cost` and run again to go on."
                    )
            self._held.append(amount)
            self._publish(account)
        return True

    def _publish(self, account: Account) -> None:
        account.held[self._job] = sum(self._held)
        if not self._held:
            del account.held[self._job]

    def _is_alive(self, job: str) -> bool:
        return job == self._job or is_locked(self._path.with_name(job))
