"""What the tree needs of an engine, and what becomes of its requests when a job is stopped.

A request that was sent is paid for, so it outlasts the cancellation of whoever asked.
"""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

from rollmill.core.config.models import Model
from rollmill.core.generation import Completion, ModelFiles, Request
from rollmill.core.progress import say

Value = TypeVar("Value")

Role = tuple[Model, ModelFiles]  # one of the models that share a copy of weights

_sent: set[asyncio.Task[Any]] = set()


@dataclass(frozen=True)
class Storage:
    """The folders in which an engine that is paid for keeps what it bought, and its account."""

    cache: Path
    spending: Path


class Engine(Protocol):
    concurrency: int  # requests that a caller should keep in flight; any more wait their turn

    async def complete(self, request: Request) -> list[Completion]:
        """Exactly `request.n` completions, or an `InfrastructureError`."""


@runtime_checkable
class Tokenizing(Protocol):
    """An engine with a tokenizer of its own, which is checked against the renderer before sampling."""

    async def tokenize(self, body: dict[str, Any]) -> list[int] | None:
        """vLLM's `/tokenize`. None where the server has no such route."""


async def see_through(exchange: Coroutine[Any, Any, Value], patience_s: float | None) -> Value:
    """If cancelled, it still waits `patience_s` for the answer, and the caller stops at its next wait."""
    sent = asyncio.create_task(exchange)
    _sent.add(sent)
    sent.add_done_callback(_sent.discard)
    try:
        return await asyncio.shield(sent)
    except asyncio.CancelledError:
        if patience_s is not None:
            asyncio.get_running_loop().call_later(patience_s, sent.cancel)
        while not sent.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([sent])
        if sent.cancelled() or sent.exception() or not (caller := asyncio.current_task()):
            raise
        caller.uncancel()
        caller.cancel()
        return sent.result()


@asynccontextmanager
async def announcing_wait() -> AsyncIterator[None]:
    try:
        yield
    finally:
        if not all(sent.cancelling() for sent in _sent):
            say("Stopping, once the requests in flight are answered and stored. Ctrl-C drops them.")


def drop_requests() -> None:
    for sent in _sent:
        sent.cancel()
