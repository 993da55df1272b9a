"""The engine for models behind a chat API. It takes messages, gives no token ids, and is paid for."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from rollmill.core.config.models import Model
from rollmill.core.generation import Completion, FinishReason, Request
from rollmill.core.ids import digest
from rollmill.core.progress import say
from rollmill.engines.availability import api_key
from rollmill.engines.protocol import Storage
from rollmill.engines.server.chat_wire import Answer, Dialect, is_filtered, read_answer, read_usage
from rollmill.engines.server.client import Client
from rollmill.engines.server.dispatch import Dispatcher
from rollmill.engines.server.meter import Claim, Meter, open_meter
from rollmill.engines.server.routing import Server
from rollmill.engines.server.wire import Fault, Refusal
from rollmill.store.accounts import account_file
from rollmill.store.cache import RowCache

USUAL_SLOTS = 64  # a hosted model's quota is seldom good for more
HEAD_START_S = 2.0  # of the first request, whose refusals teach the others
CHARACTERS_PER_TOKEN = 3  # where a server counts none


@asynccontextmanager
async def open_chat(model: Model, fingerprint: str, storage: Storage | None) -> AsyncIterator["ChatClient"]:
    async with AsyncExitStack() as stack:
        if storage is None:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            storage = Storage(scratch, scratch)
        meter = stack.enter_context(open_meter(model, account_file(storage.spending, fingerprint)))
        bought = stack.enter_context(RowCache(storage.cache, "replies", fingerprint, Completion))
        client = await stack.enter_async_context(aclosing(ChatClient(model, meter, bought)))
        await client.make_contact()
        bought.label(f"{model.served_name} {model.revision}")
        yield client


class ChatClient(Client):
    """Each reply goes into `bought` as it arrives, so a stop inside a group or an episode wastes none."""

    def __init__(self, model: Model, meter: Meter, bought: RowCache[Completion]) -> None:
        dispatcher = Dispatcher(model, model.urls, api_key(model), meter.spacing)
        super().__init__(model, model.served_name or "", dispatcher, None)
        self.fit_to(USUAL_SLOTS * len(self._servers))
        self._meter, self._bought = meter, bought
        self._dialect = Dialect(self._name, model.extra_body or {})
        self._has_asked, self._has_learnt = False, asyncio.Event()
        self._announced: set[str] = set()

    async def complete(self, request: Request) -> list[Completion]:
        if request.n > 1 and not request.sampling.temperature:
            return await self.complete(replace(request, n=1)) * request.n
        keys = self._keys(request)
        found = self._bought.get(keys)
        if len(found) == request.n:
            return [found[key] for key in keys]
        replies = [] if found else await self._buy(request)
        rest = [replace(request, seed=request.seed + at, n=1) for at in range(len(replies), request.n)]
        async with asyncio.TaskGroup() as group:
            singles = [group.create_task(self._try(each)) for each in rest]
        for single in singles:
            if isinstance(result := single.result(), Exception):
                raise result
            replies += result
        return replies

    async def _try(self, request: Request) -> list[Completion] | Exception:
        """One sample's failure must not cancel its neighbours, which are being paid for."""
        try:
            return await self.complete(request)
        except Exception as error:
            return error

    def _keys(self, request: Request) -> list[str]:
        asked = digest(request.messages, request.tools, request.sampling, self.context_length)
        return [digest(asked, request.seed + at) for at in range(request.n)]

    async def _buy(self, request: Request) -> list[Completion]:
        """The first of the request's completions: none or one, where the server takes no `n`."""
        if self._has_asked and not self._has_learnt.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(HEAD_START_S):
                    await self._has_learnt.wait()
            self._has_learnt.set()
        self._has_asked, keys = True, self._keys(request)
        async with self._turns:
            while request.n == 1 or not (self._most_n == 1 or "n" in self._dialect.dropped):
                server, answer = await self._post(request, body := self._dialect.body(request))
                if isinstance(answer, Answer):
                    for key, reply in zip(keys, answer.completions, strict=False):
                        self._bought.put(key, reply)
                    self._learn_from(answer, request)
                    return answer.completions
                if is_filtered(answer):
                    return _unanswered(request, "content_filter")
                if answer.prompt_may_fit and (room := request.sampling.max_tokens // 2):
                    request = replace(request, sampling=replace(request.sampling, max_tokens=room))
                elif answer.overflows:
                    return _unanswered(request, "context")
                elif answer.crowded and request.n > 1:
                    self._most_n = 1
                else:
                    self._dialect.adapt(body, answer)
                    if self._dialect.body(request) == body:
                        raise await self._explain(server, answer)
        self._has_asked = self._has_learnt.is_set()  # if nothing was learnt, one of the parts goes first
        return []

    async def _post(self, request: Request, body: dict[str, Any]) -> tuple[Server, Answer | Refusal]:
        size = len(msgspec.json.encode(body))  # no token is shorter than a byte
        longest = body.get("max_completion_tokens") or body.get("max_tokens") or request.sampling.max_tokens
        route, claim = f"{self._model.route_prefix}/chat/completions", Claim(size, request.n, longest)

        def read(content: bytes) -> Answer:
            try:
                answer = read_answer(content, request)
            except Fault:
                if any(usage := read_usage(content)):
                    self._meter.charge(claim, usage[0] or 0, usage[1] or 0, counted=True)
                raise
            written = sum(len(each.text) for each in answer.completions)
            self._meter.charge(
                replace(claim, replies=len(answer.completions)),
                answer.input_tokens or size // CHARACTERS_PER_TOKEN,
                answer.output_tokens or written // CHARACTERS_PER_TOKEN,
                counted=bool(answer.input_tokens) and answer.output_tokens is not None,
            )
            return answer

        async with self._meter.holding(claim):
            return await self._dispatcher.post(route, body, str(request.messages[:2]), read)

    def _learn_from(self, answer: Answer, request: Request) -> None:
        self._has_learnt.set()
        if len(answer.completions) < request.n:
            self._dialect.dropped.add("n")
        if news := sorted(self._dialect.dropped - self._announced):
            self._announced.update(news)
            self._meter.note_dropped(news)
            fields = ", ".join(f"`{field}`" for field in news)
            say(
                f"Warning: dropped {fields} from the requests, as the API of '{self._name}' will not take it."
            )


def _unanswered(request: Request, reason: FinishReason) -> list[Completion]:
    return [Completion(text="", finish_reason=reason, completion_tokens=0)] * request.n
