"""Gets a request answered: routed to one of several servers, paced and sent again."""

import asyncio
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, TypeVar

import msgspec

from rollmill.core.config.models import Model
from rollmill.core.errors import InfrastructureError, RefusedPromptError
from rollmill.core.progress import REPORT_EVERY_S, say
from rollmill.engines.protocol import see_through
from rollmill.engines.server.pace import Permit
from rollmill.engines.server.refusals import Refusal
from rollmill.engines.server.transport import (
    Blank,
    Busy,
    Fault,
    Server,
    Silent,
    Transport,
    Unusable,
    pause_s,
    proxy_for,
)

SHORTEST_PREFIX_CHARACTERS, SHORTEST_PREFIX_TOKENS = 256, 64  # more than a chat template's own opening
PREFIXES_REMEMBERED = 100_000
# A server keeps its prefix until it holds this much more than the idlest one does.
IMBALANCE_RATIO, IMBALANCE_REQUESTS = 1.25, 2
HEALTH_TIMEOUT_S = 15.0
LONGEST_STRETCH = 8  # of `timeout_s`, for a server that is alive
QUOTA_WAIT_S = 15.0  # for each of `retries`, so that the default outlasts a quota by the minute
UNPRICED_WAIT_S = 10.0  # for an answer that nobody awaits any more, unless a chat API charges for it
T = TypeVar("T")


class Router:
    """Sends a prompt where the longest start of it went before, and a new one to the idlest server."""

    def __init__(self, urls: Sequence[str], copies: int = 1) -> None:
        """Each of vLLM's data-parallel `copies` has a cache of its own, and so counts as a server."""
        ranks = [{"X-data-parallel-rank": str(rank)} for rank in range(copies)] if copies > 1 else [{}]
        self.servers = [Server(url, proxy_for(url), headers) for url in urls for headers in ranks]
        self._homes: dict[int, Server] = {}

    def choose(self, prompt: str | list[int], tried: Sequence[Server] = ()) -> Server:
        if len(self.servers) == 1:
            return self.servers[0]
        now = time.monotonic()
        # A server that keeps failing is tried with one request at a time.
        working = [s for s in self.servers if s.benched_until <= now and not (s.failures and s.in_flight)]
        usable = [s for s in working if s not in tried] or working
        usable = usable or [min(self.servers, key=lambda server: (tried.count(server), server.failures))]
        prefixes, idlest = list(_prefixes(prompt)), min(usable, key=lambda server: server.in_flight)
        server = next(filter(None, map(self._homes.get, reversed(prefixes))), idlest)
        if (
            server not in usable
            or server.in_flight >= idlest.in_flight * IMBALANCE_RATIO + IMBALANCE_REQUESTS
        ):
            server = idlest
        if len(self._homes) >= PREFIXES_REMEMBERED:
            self._homes.clear()
        self._homes.update(dict.fromkeys(prefixes, server))
        return server


def _prefixes(prompt: str | list[int]) -> Iterator[int]:
    """Hashes of its starts, each a quarter longer than the last."""
    start, prefix = 0, 0
    end = SHORTEST_PREFIX_CHARACTERS if isinstance(prompt, str) else SHORTEST_PREFIX_TOKENS
    while end <= len(prompt):
        part = prompt[start:end]
        yield (prefix := hash((prefix, part if isinstance(part, str) else tuple(part))))
        start, end = end, end + end // 4


class Dispatcher:
    def __init__(
        self,
        model: Model,
        urls: Sequence[str],
        key: str | None,
        spacing: Callable[[], AbstractAsyncContextManager[None]] = nullcontext,
        copies: int = 1,
    ) -> None:
        """Every attempt asks for its turn inside `spacing`, which may hold it back."""
        self.router, self.transport = Router(urls, copies), Transport(key)
        self._model, self._spacing = model, spacing
        self._stretch = 1  # the patience that an answer has been seen to need
        self._quiet_until = 0.0

    async def post(
        self,
        route: str,
        body: dict[str, Any],
        prompt: str | list[int],
        read: Callable[[bytes], T],
        only: Server | None = None,
    ) -> tuple[Server, T | Refusal]:
        """A busy or slow server costs a request none of its `retries`, as long as it serves."""
        content = msgspec.json.encode(body)
        tried: list[Server] = []
        stretch, may_stretch, asked_at = self._stretch, True, time.monotonic()
        while True:
            server = only or self.router.choose(prompt, tried)
            try:
                answer = await self._send_in_turn(server, route, content, stretch)
                if answer is None:
                    continue
                result = answer if isinstance(answer, Refusal) else read(answer)
            except Blank:
                raise
            except Fault as fault:
                if isinstance(fault, Busy) and fault.refusal.crowded and body.get("n", 1) > 1:
                    return server, fault.refusal  # its own samples may be too many
                if isinstance(fault, Busy) and fault.asks_for_less:
                    await self._yield_or_give_up(server, fault)
                    continue
                if isinstance(fault, Silent):
                    may_stretch = may_stretch and stretch < LONGEST_STRETCH and await self._is_alive(server)
                    stretch = stretch * 2 if may_stretch else 1
                    if may_stretch:
                        self._report(f"{server.url} {fault}, but is alive. Sending less, and waiting longer.")
                        continue
                server.failed()
                tried.append(server)
                await self._pause_or_give_up(fault, tried, asked_at)
            else:
                server.succeeded()
                self._stretch = max(self._stretch, stretch)
                return server, result

    def check_running(self) -> None:
        """Raises where the server is known to be gone for good."""

    def failure(self, server: Server, problem: str) -> InfrastructureError:
        return InfrastructureError(
            f"{server.url} {problem}. Finished samples are cached: run again when the server is back."
        )

    async def _send_in_turn(
        self, server: Server, route: str, content: bytes, stretch: int
    ) -> bytes | Refusal | None:
        """None if the server should be chosen anew."""
        turn: Permit | None = None
        server.in_flight += 1
        try:
            async with self._spacing():
                turn = await server.pace.enter()
            if turn is None:
                return None
            await asyncio.sleep(0)  # so that a cancellation which was put off comes before a new request
            try:
                answer = await see_through(
                    self.transport.send(server, route, content, self._model.timeout_s * stretch),
                    None if self._model.is_chat else UNPRICED_WAIT_S,
                )
            except Busy as busy:
                if busy.asks_for_less:
                    server.pace.refused(turn, busy.wait_s)
                if busy.refusal.crowded:
                    server.pace.overran(turn)
                raise
            except Silent:
                server.pace.overran(turn)
                raise
            server.pace.served(turn)
            return answer
        finally:
            server.in_flight -= 1
            if turn:
                server.pace.leave()

    async def _is_alive(self, server: Server) -> bool:
        try:
            await self.transport.send(server, "/health", None, HEALTH_TIMEOUT_S)
        except Fault:
            return False
        return True

    async def _yield_or_give_up(self, server: Server, busy: Busy) -> None:
        self.check_running()
        retries = self._model.retries
        grace_s = 0.9 * sum(map(pause_s, range(retries)))  # about what other faults get
        if busy.refusal.status == 429 and server.pace.has_served:
            grace_s = max(grace_s, retries * QUOTA_WAIT_S)
        if server.pace.strikes:
            server.failed()
        if all(
            each.pace.strikes > retries and each.pace.refusing_s >= grace_s
            for each in self.router.servers
            if each is server or each.pace.strikes or not each.failures
        ):
            raise self.failure(server, f"{busy}. Gave up after {server.pace.strikes} attempt(s)")
        self._report(f"{server.url} {busy}. Slowing down.")
        await asyncio.sleep(busy.wait_s)

    async def _pause_or_give_up(self, fault: Fault, tried: list[Server], asked_at: float) -> None:
        self.check_running()
        if len(tried) > self._model.retries:
            is_own = isinstance(fault, Unusable) or (isinstance(fault, Busy) and fault.refusal.status == 500)
            if is_own and tried[-1].answered_at > asked_at:
                raise RefusedPromptError(
                    f"{tried[-1].url} {fault}. Gave up after {len(tried)} attempt(s), while it served others."
                ) from None
            raise self.failure(tried[-1], f"{fault}. Gave up after {len(tried)} attempt(s)") from None
        self._report(f"{tried[-1].url} {fault}. Retrying.")
        asked_s = fault.wait_s if isinstance(fault, Busy) else 0.0
        # Jitter keeps hundreds of requests that failed together from returning together.
        await asyncio.sleep(max(asked_s, pause_s(len(tried) - 1) * random.uniform(0.5, 1)))

    def _report(self, news: str) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + REPORT_EVERY_S
            say(news)
