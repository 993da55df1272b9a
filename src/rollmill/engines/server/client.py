"""The engine for running servers: what `/v1/completions` is sent and answers, and the client that shapes
each request to what its server takes. The client of a chat API builds on this one.
"""

import asyncio
import time
from bisect import bisect_left
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec

from rollmill.core.choices import read_choice
from rollmill.core.config.models import Model
from rollmill.core.errors import ConfigError, InfrastructureError, RefusedPromptError, suggest
from rollmill.core.generation import Completion, Request
from rollmill.core.progress import say
from rollmill.engines.availability import api_key
from rollmill.engines.server.answers import Answer, read_answer
from rollmill.engines.server.dispatch import Dispatcher
from rollmill.engines.server.prompt_check import PromptCheck
from rollmill.engines.server.refusals import BAD_REQUEST, Refusal
from rollmill.engines.server.transport import Blank, Busy, Fault, Server, allow_connections, parsed, pause_s
from rollmill.engines.server.waiting import SortedQueue

# A server fills any field that a request leaves out from the model's own generation config.
_NEUTRAL = {
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "add_special_tokens": False,
    # Otherwise a stop string that is a special token never matches, and the text strays from the ids.
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
    "return_token_ids": True,
}
USUAL_SLOTS = 256  # vLLM's, which does not say how many it has
REQUESTS_PER_SLOT = 1.5  # so that one always waits
FIRST_CONTACT_S, BRIEF_PATIENCE_S = 15.0, 10.0
BLANKS_TO_BELIEVE = 3
CHARACTERS_PER_ID = 4  # by which a prompt of token ids is given a size
MOST_STOPS = 4  # that vLLM and OpenAI take in a request

Decode = Callable[[Sequence[int]], str]
Read = Callable[[bytes], Answer]


class _Tokens(msgspec.Struct):
    tokens: list[int]


class Card(msgspec.Struct):
    """One model of `/v1/models`."""

    id: str
    owned_by: str | None = None
    max_model_len: int | None = None


class _Cards(msgspec.Struct):
    data: list[Card]


class _LlamaSlot(msgspec.Struct):
    n_ctx: int | None = None


class _Settings(msgspec.Struct):
    total_slots: int | None = None
    default_generation_settings: _LlamaSlot | None = None
    max_running_requests: int | None = None


@dataclass(frozen=True)
class Capacity:
    """What a server says of itself."""

    slots: int | None = None  # samples decoded at once
    context_length: int | None = None
    most_n: int | None = None


# By a card's `owned_by`. vLLM has no such route. These two also ignore `add_special_tokens`.
SETTINGS_ROUTES = {"llamacpp": "/props", "sglang": "/get_server_info"}


def request_body(request: Request, served_name: str, *, logprobs: bool) -> dict[str, Any]:
    sampling = request.sampling
    return {
        "model": served_name,
        "prompt": request.prompt,
        "n": request.n,
        "seed": request.seed,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or -1,
        "max_tokens": sampling.max_tokens,
        "stop": sampling.stop[:MOST_STOPS],
        "logprobs": 0 if logprobs else None,
        **_NEUTRAL,
    }


def read_tokens(content: bytes) -> list[int] | None:
    """None for another server's route of the same name: llama.cpp's ignores messages and answers nothing."""
    return (parsed(content, _Tokens) or _Tokens([])).tokens or None


def read_cards(content: bytes) -> list[Card]:
    return (parsed(content, _Cards) or _Cards([])).data


def read_capacity(content: bytes) -> Capacity:
    settings = parsed(content, _Settings) or _Settings()
    if slot := settings.default_generation_settings:
        # llama.cpp refuses an `n` above its slots, and can crash when the prompt of any group overflows.
        return Capacity(settings.total_slots, slot.n_ctx, most_n=1)
    return Capacity(settings.max_running_requests)


def client_for(model: Model, folder: str | None = None) -> "Client":
    dispatcher = Dispatcher(model, model.urls, api_key(model))
    return Client(model, model.served_name or model.model or "", dispatcher, folder)


@asynccontextmanager
async def open_server(model: Model, folder: str | None = None) -> AsyncIterator["Client"]:
    """`folder` holds the tokenizer, if there is one."""
    async with aclosing(client_for(model, folder)) as client:
        await client.make_contact()
        await client.expect_bos()
        yield client


async def ask_context_length(model: Model) -> int | None:
    """It asks briefly and never fails. 0 if nothing states the length, and None if no server answers."""
    try:
        client = client_for(model.model_copy(update={"timeout_s": BRIEF_PATIENCE_S}))
    except ConfigError:  # no API key, which reading results does not need
        return None
    async with aclosing(client):
        return client.context_length or 0 if len(await client.survey()) < len(model.urls) else None


class Client:
    _LEAST_TOKENS = 1  # that a request may ask for

    def __init__(self, model: Model, name: str, dispatcher: Dispatcher, folder: str | None) -> None:
        self.context_length = model.context_length  # until the servers state theirs
        self.fields: dict[str, Any] = {}  # added to each request for completions
        self._model, self._name = model, name
        self._dispatcher, self._servers = dispatcher, dispatcher.router.servers
        self._most_n: int | None = None  # that a request may ask for
        self._check = PromptCheck(model, folder, self._count_prompt)
        self._may_add_bos: list[Server] = []
        self._unknown_reasons: set[str] = set()
        self.fit_to(USUAL_SLOTS * len(self._servers))

    def fit_to(self, slots: int) -> None:
        self.concurrency = self._model.concurrency or round(slots * REQUESTS_PER_SLOT)
        self._queue = SortedQueue(self.concurrency)
        allow_connections(self.concurrency * 2)

    async def aclose(self) -> None:
        await self._dispatcher.transport.close()

    async def complete(self, request: Request) -> list[Completion]:
        if request.n > 1 and not request.sampling.temperature:  # vLLM refuses to repeat a greedy reply
            return await self.complete(replace(request, n=1)) * request.n
        replies = await self._draw_first(request)
        if len(replies) == request.n:
            return replies
        most = self._most_n if self._most_n and self._most_n < request.n else 1
        async with asyncio.TaskGroup() as group:
            parts = [
                group.create_task(
                    self._try(replace(request, seed=request.seed + at, n=min(most, request.n - at)))
                )
                for at in range(len(replies), request.n, most)
            ]
        for part in parts:
            if isinstance(result := part.result(), Exception):
                raise result
            replies += result
        return replies

    async def _try(self, request: Request) -> list[Completion] | Exception:
        """One sample's failure must not cancel its neighbours, which may be paid for."""
        try:
            return await self.complete(request)
        except Exception as error:
            return error

    async def _draw_first(self, request: Request) -> list[Completion]:
        """As many of the request's first completions as one exchange gives, which may be none of a group."""
        async with self._queue.place_for(request.prompt):
            if request.n > (self._most_n or request.n):
                return []
            server, answer = await self._settle(request)
            if request.n > 1 and isinstance(refusal := answer, Refusal):
                if refusal.blames_n or refusal.crowded:
                    self._limit_n((request.n + 1) // 2)
                    return []
                if refusal.is_broken_call or refusal.is_cut_off:  # which may be so of only one sample
                    return []
                if refusal.status in BAD_REQUEST and not refusal.lacks_credit:
                    server, answer = await self._settle(replace(request, n=1))
        if isinstance(answer, Refusal):
            raise await self._explain(server, answer)
        if len(answer) < request.n:
            self._limit_n(len(answer))
        return answer

    def _limit_n(self, most: int) -> None:
        self._most_n = min(self._most_n or most, most)

    async def _settle(self, request: Request) -> tuple[Server, list[Completion] | Refusal]:
        """Completions to the very prompt, or the outcomes that an error stands for."""
        sent = self._check.as_sent(request)
        server, answer = await self._ask(sent)
        if isinstance(answer, Refusal) and answer.prompt_may_fit:
            server, answer = await self._ask_for_what_fits(sent, server, answer)
        if isinstance(answer, Refusal):
            return server, _outcomes(answer, request) or answer
        if not await self._check.passes(server, sent, self._size(sent), answer):
            return await self._settle(request)
        for reason in answer.unknown_reasons - self._unknown_reasons:
            say(f"Warning: replies with the unknown finish reason {reason!r:.60} count as cut off.")
        self._unknown_reasons |= answer.unknown_reasons
        if self._model.is_chat or not (stops := request.sampling.stop[MOST_STOPS:]):
            return server, answer.completions
        decode = self._check.renderer.decode if self._check.renderer else None
        return server, [cut_at_stops(each, stops, decode) for each in answer.completions]

    async def tokenize(self, body: dict[str, Any]) -> list[int] | None:
        named = {"model": self._name, **body}
        server, answer = await self._dispatcher.post("/tokenize", named, "", read_tokens)
        if not isinstance(answer, Refusal):
            return answer
        if answer.status in (404, 405, 501):
            return None
        raise InfrastructureError(str(await self._explain(server, answer)))  # which is no task's fault

    async def make_contact(self) -> None:
        """A wrong address should cost seconds, not the patience that a working server has earned."""
        give_up_at = time.monotonic() + FIRST_CONTACT_S
        for attempt in range(self._model.retries + 1):
            problems = await self.survey()
            if len(problems) < len(self._servers):
                for problem in problems:
                    say(f"{problem}. Going on with the other servers.")
                return
            if attempt == self._model.retries or time.monotonic() + pause_s(attempt) > give_up_at:
                break
            await asyncio.sleep(pause_s(attempt))
        raise InfrastructureError(
            f"{'; '.join(problems)}. Start the server or correct `url`, then run again."
        )

    async def expect_bos(self) -> None:
        for server in self._may_add_bos:
            await self._check.expect_bos(server)

    async def survey(self) -> list[str]:
        """Learns the servers' slots and context. Returns the trouble with each that is not up."""
        answers = await asyncio.gather(*map(self._greet, self._servers))
        known = [answer for answer in answers if isinstance(answer, Capacity)]
        stated = filter(None, (each.context_length for each in known))
        self.context_length = min(stated, default=self._model.context_length)
        self._most_n = min(filter(None, (each.most_n for each in known)), default=None)
        if counted := [each.slots for each in known if each.slots]:
            self.fit_to(sum(counted) + max(counted) * (len(answers) - len(counted)))
        return [answer for answer in answers if isinstance(answer, str)]

    async def served_names(self, server: Server) -> list[str]:
        """Empty where the server does not say. Raises `Fault` where it is not up."""
        return [card.id for card in await self._cards(server)]

    async def _cards(self, server: Server) -> list[Card]:
        return read_cards(await self._get(server, f"{self._model.route_prefix}/models"))

    async def _get(self, server: Server, route: str) -> bytes:
        patience_s = min(self._model.timeout_s, FIRST_CONTACT_S)
        try:
            answer = await self._dispatcher.transport.send(server, route, None, patience_s)
        except Busy as busy:
            if busy.refusal.status != 429:  # a spent quota still shows that the server is up
                raise
            return b""
        return b"" if isinstance(answer, Refusal) else answer

    async def _greet(self, server: Server) -> Capacity | str:
        try:
            cards = await self._cards(server)
        except Fault as fault:
            server.failed()
            return f"{server.url} {fault}"
        if not cards:
            return Capacity()
        if self._name not in (names := [card.id for card in cards]):
            # Not an error: llama.cpp and some gateways answer to names that they do not list.
            say(f"{server.url} does not list the model '{self._name}'. {suggest(self._name, names[:20])}")
        card = next((card for card in cards if card.id == self._name), cards[0])
        capacity = Capacity()
        if route := SETTINGS_ROUTES.get(card.owned_by or ""):
            self._may_add_bos.append(server)
            with suppress(Fault):
                capacity = read_capacity(await self._get(server, route))
        return replace(capacity, context_length=capacity.context_length or card.max_model_len)

    def _size(self, request: Request) -> int:
        """Of its prompt, in characters."""
        return len(request.prompt) * (1 if isinstance(request.prompt, str) else CHARACTERS_PER_ID)

    async def _ask(self, request: Request, only: Server | None = None) -> tuple[Server, Answer | Refusal]:
        read = partial(read_answer, request=request, is_chat=self._model.is_chat)
        for _ in range(BLANKS_TO_BELIEVE - 1):
            with suppress(Blank):
                return await self._post(request, read, only)
        return await self._post(request, partial(read, trust_blanks=True), only)

    async def _post(
        self, request: Request, read: Read, only: Server | None
    ) -> tuple[Server, Answer | Refusal]:
        body = request_body(request, self._name, logprobs=self._model.logprobs) | self.fields
        post = partial(self._dispatcher.post, "/v1/completions", prompt=request.prompt, read=read, only=only)
        server, answer = await post(body)
        if isinstance(answer, Refusal) and answer.has_nan:
            return await post(body | {"logprobs": None})
        return server, answer

    async def _ask_briefly(self, server: Server, request: Request) -> Answer | Refusal:
        return (await self._ask(shortened(replace(request, n=1), self._LEAST_TOKENS), server))[1]

    async def _count_prompt(self, server: Server, request: Request) -> int | None:
        answer = await self._ask_briefly(server, request)
        return None if isinstance(answer, Refusal) else answer.usage.input

    async def _ask_for_what_fits(
        self, request: Request, server: Server, refusal: Refusal
    ) -> tuple[Server, Answer | Refusal]:
        """For a server that wants room for all of `max_tokens`. Some take `null` for 16, so it is counted."""
        allowed = request.sampling.max_tokens
        async with aclosing(self._rooms(request, server, refusal)) as rooms:
            async for room in rooms:
                if 0 < room < allowed:
                    allowed = room
                    server, answer = await self._ask(shortened(request, allowed))
                    if not (isinstance(answer, Refusal) and answer.prompt_may_fit):
                        return server, answer
        return server, refusal

    async def _rooms(self, request: Request, server: Server, refusal: Refusal) -> AsyncGenerator[int, None]:
        """Guesses at the longest reply that fits: by the refusal's numbers, by a count, and by halving."""
        wanted = request.sampling.max_tokens
        yield refusal.room_left(wanted)
        answer = await self._ask_briefly(server, request)
        if isinstance(answer, Refusal) and answer.overflows:
            return
        limit = refusal.context_length or self.context_length
        if limit and isinstance(answer, Answer) and (used := answer.usage.input):
            yield limit - used
            yield limit - used - 1  # SGLang keeps one token spare
        for halvings in range(1, wanted.bit_length()):
            yield wanted >> halvings

    async def _explain(self, server: Server, refusal: Refusal) -> InfrastructureError:
        if refusal.lacks_credit:
            return InfrastructureError(
                f"{server.url} {refusal}. The account has no credit left. Every reply is kept: add some, "
                "and run again."
            )
        hint = ""
        if refusal.status in (401, 403):
            variable = self._model.api_key_env
            hint = f" Check the key in {variable}." if variable else " Set `api_key_env` for this model."
        elif refusal.status == 404:
            hint = " Check `url` and `served_name`."
            with suppress(Fault):
                if (names := await self.served_names(server)) and self._name not in names:
                    hint = f" Correct `served_name`. {suggest(self._name, names[:20])}"
        kind = RefusedPromptError if refusal.status in (*BAD_REQUEST, 451) else InfrastructureError
        return kind(f"{server.url} {refusal}.{hint}")


def _outcomes(refusal: Refusal, request: Request) -> list[Completion]:
    """Empty unless the error tells of the prompt, or of what the model wrote for a single sample."""
    if refusal.is_filtered:
        return [Completion(text="", finish_reason="content_filter", completion_tokens=0)] * request.n
    if refusal.overflows:
        return [Completion(text="", finish_reason="context")] * request.n
    if request.n == 1 and refusal.is_cut_off:
        return [Completion(text="", finish_reason="length", completion_tokens=request.sampling.max_tokens)]
    if request.n == 1 and refusal.is_broken_call:
        return [Completion(text=read_choice({"finish_reason": "tool_use_failed"}).text, finish_reason="stop")]
    return []


def shortened(request: Request, max_tokens: int) -> Request:
    return replace(request, sampling=replace(request.sampling, max_tokens=max_tokens))


def cut_at_stops(reply: Completion, stops: Sequence[str], decode: Decode | None) -> Completion:
    """As if sampling had ended with the first stop string. Without a tokenizer, the ids are dropped."""
    found = [(start + len(stop), start, stop) for stop in stops if (start := reply.text.find(stop)) >= 0]
    if not found:
        return reply
    _, start, stop = min(found)
    cut = replace(reply, text=reply.text[:start], finish_reason="stop", token_ids=None, logprobs=None)
    if (ids := reply.token_ids) is None or decode is None:
        return cut
    kept = bisect_left(range(len(ids)), True, key=lambda count: stop in decode(ids[:count]))
    return replace(cut, token_ids=ids[:kept], logprobs=reply.logprobs and reply.logprobs[:kept])
