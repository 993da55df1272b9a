"""The engine for running servers: bounded, routed and retried requests."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any, TypeVar

import msgspec

from rollmill.core.config.models import Model
from rollmill.core.errors import InfrastructureError, suggest
from rollmill.core.generation import Completion, Request
from rollmill.core.progress import REPORT_EVERY_S, say
from rollmill.engines.availability import api_key
from rollmill.engines.server import wire
from rollmill.engines.server.routing import LONGEST_PAUSE_S, Router, Server, pause_s
from rollmill.engines.server.transport import Busy, Transport
from rollmill.engines.server.wire import Fault, Refusal

REQUESTS_PER_SERVER = 384  # half as many again as vLLM's usual 256 slots, so one always waits
FIRST_CONTACT_S = 15.0
T = TypeVar("T")


@asynccontextmanager
async def open_server(model: Model) -> AsyncIterator["Client"]:
    name = model.served_name or model.model or ""
    async with aclosing(Client(model, model.urls, name, api_key(model), copies=len(model.urls))) as client:
        await client.make_contact()
        yield client


class Client:
    def __init__(self, model: Model, urls: Sequence[str], name: str, key: str | None, *, copies: int) -> None:
        self.concurrency = model.concurrency or REQUESTS_PER_SERVER * copies
        self._model, self._name = model, name
        self._router = Router(urls)
        self._transport = Transport(self.concurrency * 2, key)
        self._turns = asyncio.Semaphore(self.concurrency)
        self._quiet_until = 0.0

    async def aclose(self) -> None:
        await self._transport.close()

    async def complete(self, request: Request) -> list[Completion]:
        body = wire.request_body(request, self._name, logprobs=self._model.logprobs)

        def read(content: bytes) -> list[Completion]:
            completions = wire.read_completions(content, body["n"])
            return completions * (request.n // len(completions))

        async with self._turns:
            server, answer = await self._post("/v1/completions", body, request.prompt, read)
            if isinstance(answer, Refusal) and answer.prompt_may_fit:
                to_the_end = body | {"max_tokens": None}
                server, answer = await self._post("/v1/completions", to_the_end, request.prompt, read)
        if not isinstance(answer, Refusal):
            return answer
        if answer.overflows:
            return [Completion(text="", finish_reason="context")] * request.n
        raise await self._explain(server, answer)

    async def tokenize(self, body: dict[str, Any]) -> list[int] | None:
        server, answer = await self._post("/tokenize", {"model": self._name, **body}, "", wire.read_tokens)
        if not isinstance(answer, Refusal):
            return answer
        if answer.status in (404, 405, 501):
            return None
        raise await self._explain(server, answer)

    async def _served_names(self, server: Server) -> list[str]:
        """Empty where the server does not say. Raises `Fault` where it is not up."""
        patience_s = min(self._model.timeout_s, FIRST_CONTACT_S)
        answer = await self._transport.send(server, "/v1/models", None, patience_s)
        return [] if isinstance(answer, Refusal) else wire.read_names(answer)

    async def make_contact(self) -> None:
        """A wrong address should cost seconds, not the patience that a working server has earned."""
        servers, give_up_at = self._router.servers, time.monotonic() + FIRST_CONTACT_S
        for attempt in range(self._model.retries + 1):
            problems = [problem for problem in await asyncio.gather(*map(self._greet, servers)) if problem]
            if len(problems) < len(servers):
                for problem in problems:
                    say(f"{problem}. Going on with the other servers.")
                return
            if attempt == self._model.retries or time.monotonic() + pause_s(attempt) > give_up_at:
                break
            await asyncio.sleep(pause_s(attempt))
        raise InfrastructureError(
            f"{'; '.join(problems)}. Start the server or correct `url`, then run again."
        )

    async def _greet(self, server: Server) -> str | None:
        try:
            names = await self._served_names(server)
        except Fault as fault:
            server.failed()
            return f"{server.url} {fault}"
        if names and self._name not in names:
            # Not an error: llama.cpp and some gateways answer to names that they do not list.
            say(f"{server.url} does not list the model '{self._name}'. {suggest(self._name, names[:20])}")
        return None

    async def _post(
        self, route: str, body: dict[str, Any], prompt: str | list[int], read: Callable[[bytes], T]
    ) -> tuple[Server, T | Refusal]:
        content = msgspec.json.encode(body)
        tried: list[Server] = []
        while True:
            server = self._router.choose(prompt, tried)
            try:
                answer = await self._transport.send(server, route, content, self._model.timeout_s)
                result = answer if isinstance(answer, Refusal) else read(answer)
            except Fault as fault:
                server.failed()
                tried.append(server)
                await self._pause_or_give_up(fault, tried)
            else:
                server.succeeded()
                return server, result

    async def _pause_or_give_up(self, fault: Fault, tried: list[Server]) -> None:
        problem = f"{tried[-1].url} {fault}"
        if len(tried) > self._model.retries:
            raise InfrastructureError(
                f"{problem}. Gave up after {len(tried)} attempt(s). Finished samples are cached: "
                "run again when the server is back."
            ) from None
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + REPORT_EVERY_S
            say(f"{problem}. Retrying.")
        asked_s = min(fault.wait_s, 4 * LONGEST_PAUSE_S) if isinstance(fault, Busy) else 0.0
        # Jitter keeps hundreds of requests that failed together from returning together.
        await asyncio.sleep(max(asked_s, pause_s(len(tried) - 1) * random.uniform(0.5, 1)))

    async def _explain(self, server: Server, refusal: Refusal) -> InfrastructureError:
        hint = ""
        if refusal.status in (401, 403):
            variable = self._model.api_key_env
            hint = f" Check the key in {variable}." if variable else " Set `api_key_env` for this model."
        elif refusal.status == 404:
            hint = " Check `url` and `served_name`."
            with suppress(Fault):
                if (names := await self._served_names(server)) and self._name not in names:
                    hint = f" Correct `served_name`. {suggest(self._name, names[:20])}"
        return InfrastructureError(f"{server.url} {refusal}.{hint}")
