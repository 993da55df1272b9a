"""The engine for running servers: what `/v1/completions` is sent and answers, and the client that shapes
each request to what its server takes. The client of a chat API builds on this one.
"""

import asyncio
import time
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import msgspec

from rollmill.core.config.models import Model
from rollmill.core.errors import ConfigError, InfrastructureError, RefusedPromptError, suggest
from rollmill.core.generation import Completion, FinishReason, Request, Sampling
from rollmill.core.progress import say
from rollmill.engines.availability import api_key
from rollmill.engines.server.dispatch import Dispatcher
from rollmill.engines.server.transport import (
    Blank,
    Busy,
    Fault,
    Refusal,
    Server,
    allow_connections,
    expected,
    parsed,
    pause_s,
)
from rollmill.prompts.renderer import Renderer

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
_FINISH_REASONS: dict[str | None, FinishReason] = {"stop": "stop", "eos_token": "stop", "length": "length"}
USUAL_SLOTS = 256  # vLLM's, which does not say how many it has
REQUESTS_PER_SLOT = 1.5  # so that one always waits
FIRST_CONTACT_S, BRIEF_PATIENCE_S = 15.0, 10.0
BLANKS_TO_BELIEVE = 3
ONE_TOKEN = Sampling(temperature=0, max_tokens=1)
MOST_STOPS = 4  # that vLLM and OpenAI take in a request

Decode = Callable[[Sequence[int]], str]


class _Logprobs(msgspec.Struct, gc=False):
    token_logprobs: list[float | None] | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str
    index: int = 0
    finish_reason: str | None = None
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None


class Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None


class _Answer(msgspec.Struct, gc=False):
    choices: list[_Choice]
    usage: Usage | None = None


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


# By a card's `owned_by`. vLLM has no such route.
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


def read_completions(content: bytes, n: int, *, trust_blanks: bool = False) -> list[Completion]:
    answer = expected(content, _Answer, "completions")
    if len(answer.choices) != n:
        raise Fault(f"sent {len(answer.choices)} choices for a request of {n}")
    completions = []
    for choice in sorted(answer.choices, key=lambda choice: choice.index):
        if choice.finish_reason not in _FINISH_REASONS:
            raise Fault(f"ended a reply with the finish reason {choice.finish_reason!r}")
        if not choice.text:
            counted = _tokens_counted(choice, answer)
            if counted == 0:
                raise Fault("sent a reply with no text and no tokens")
            if counted is None and not trust_blanks:
                raise Blank("sent a reply with no text")
        completions.append(
            Completion(
                text=choice.text,
                finish_reason=_FINISH_REASONS[choice.finish_reason],
                token_ids=choice.token_ids,
                logprobs=_aligned_logprobs(choice),
                prompt_tokens=answer.usage.prompt_tokens if answer.usage else None,
            )
        )
    return completions


def _tokens_counted(choice: _Choice, answer: _Answer) -> int | None:
    """A model that ends its turn at once has still sampled a token."""
    if choice.token_ids is not None:
        return len(choice.token_ids)
    total = answer.usage.completion_tokens if answer.usage else None
    return total if total == 0 or len(answer.choices) == 1 else None


def _aligned_logprobs(choice: _Choice) -> list[float] | None:
    """One for each token id, or none at all."""
    given = choice.logprobs.token_logprobs if choice.logprobs else None
    if given is None or choice.token_ids is None or len(given) != len(choice.token_ids) or None in given:
        return None
    return given  # type: ignore[return-value]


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
    def __init__(self, model: Model, name: str, dispatcher: Dispatcher, folder: str | None) -> None:
        self.context_length = model.context_length  # until the servers state theirs
        self._model, self._name, self._folder = model, name, folder
        self._dispatcher, self._servers = dispatcher, dispatcher.router.servers
        self._most_n: int | None = None  # that a request may ask for
        self.fit_to(USUAL_SLOTS * len(self._servers))

    def fit_to(self, slots: int) -> None:
        self.concurrency = self._model.concurrency or round(slots * REQUESTS_PER_SLOT)
        self._turns = asyncio.Semaphore(self.concurrency)
        allow_connections(self.concurrency * 2)

    async def aclose(self) -> None:
        await self._dispatcher.transport.close()

    async def complete(self, request: Request) -> list[Completion]:
        if request.n > 1 and not request.sampling.temperature:  # vLLM refuses to repeat a greedy reply
            return await self.complete(replace(request, n=1)) * request.n
        return await self._draw(request)

    async def _draw(self, request: Request) -> list[Completion]:
        while True:
            if (most := self._most_n) and request.n > most:
                return await self._in_parts(request, most)
            async with self._turns:
                if request.n > (self._most_n or request.n):  # learnt while this waited
                    continue
                server, answer = await self._ask(request)
                if isinstance(answer, Refusal) and answer.prompt_may_fit:
                    server, answer = await self._ask_for_what_fits(request, answer)
            if not isinstance(answer, Refusal):
                stops = request.sampling.stop[MOST_STOPS:]
                return [cut_at_stops(each, stops, self._decode) for each in answer] if stops else answer
            if answer.overflows:
                return [Completion(text="", finish_reason="context")] * request.n
            if request.n == 1 or not (answer.blames_n or answer.crowded):
                raise await self._explain(server, answer)
            self._most_n = min(self._most_n or request.n, (request.n + 1) // 2)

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
            with suppress(Fault):
                capacity = read_capacity(await self._get(server, route))
        return replace(capacity, context_length=capacity.context_length or card.max_model_len)

    async def _in_parts(self, request: Request, most: int) -> list[Completion]:
        parts = [
            self.complete(replace(request, seed=request.seed + first, n=min(most, request.n - first)))
            for first in range(0, request.n, most)
        ]
        return [completion for part in await asyncio.gather(*parts) for completion in part]

    async def _ask(self, request: Request) -> tuple[Server, list[Completion] | Refusal]:
        body = request_body(request, self._name, logprobs=self._model.logprobs)
        post = partial(self._dispatcher.post, "/v1/completions", body, request.prompt)
        for _ in range(BLANKS_TO_BELIEVE - 1):
            with suppress(Blank):
                return await post(partial(read_completions, n=request.n))
        return await post(partial(read_completions, n=request.n, trust_blanks=True))

    async def _ask_for_what_fits(
        self, request: Request, refusal: Refusal
    ) -> tuple[Server, list[Completion] | Refusal]:
        """For a server that wants room for all of `max_tokens`. Some take `null` for 16, so it is counted."""
        server, answer = await self._ask(Request(request.prompt, ONE_TOKEN, 0))
        if isinstance(answer, Refusal):
            return server, answer
        limit, used = refusal.context_length or self.context_length, answer[0].prompt_tokens
        allowed = request.sampling.max_tokens
        sizes = [limit - used, limit - used - 1] if limit and used else []  # SGLang keeps one token spare
        for size in [*sizes, *(allowed >> halvings for halvings in range(1, allowed.bit_length()))]:
            if 0 < size < allowed:
                allowed = size
                server, answer = await self._ask(shortened(request, allowed))
                if not (isinstance(answer, Refusal) and answer.prompt_may_fit):
                    return server, answer
        return server, refusal

    @cached_property
    def _decode(self) -> Decode | None:
        return Renderer(self._model, self._folder).decode if self._folder else None

    async def _explain(self, server: Server, refusal: Refusal) -> InfrastructureError:
        hint = ""
        if refusal.status in (401, 403):
            variable = self._model.api_key_env
            hint = f" Check the key in {variable}." if variable else " Set `api_key_env` for this model."
        elif refusal.status == 404:
            hint = " Check `url` and `served_name`."
            with suppress(Fault):
                if (names := await self.served_names(server)) and self._name not in names:
                    hint = f" Correct `served_name`. {suggest(self._name, names[:20])}"
        kind = RefusedPromptError if refusal.status in (400, 413, 422, 451) else InfrastructureError
        return kind(f"{server.url} {refusal}.{hint}")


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
