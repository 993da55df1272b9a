"""The engine for models behind a chat API. It takes messages, gives no token ids, and is paid for."""

import asyncio
import json
import re
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from rollmill.core.config.models import Model
from rollmill.core.generation import Completion, Request
from rollmill.core.ids import digest
from rollmill.core.progress import say
from rollmill.engines.availability import api_key
from rollmill.engines.protocol import Storage
from rollmill.engines.server.answers import Answer, Usage, read_usage
from rollmill.engines.server.client import MOST_STOPS, Client, Read
from rollmill.engines.server.dispatch import Dispatcher
from rollmill.engines.server.meter import Claim, Meter, account_file, open_meter
from rollmill.engines.server.refusals import Refusal
from rollmill.engines.server.transport import Fault, Server
from rollmill.prompts.tools import Json, reasoning_of, served_tool, with_call_ids
from rollmill.store.cache import RowCache

USUAL_SLOTS = 64  # a hosted model's quota is seldom good for more
HEAD_START_S = 2.0  # of the first request, whose refusals teach the others
CHARACTERS_PER_TOKEN = 3  # where a server counts none
_DISPENSABLE = ("seed", "temperature", "top_p", "top_k", "stop")
_NAMED = re.compile(rf"(?<![\w\\])({'|'.join(_DISPENSABLE)})\b")
_UNKNOWN_LIMIT = re.compile(r"max_completion_tokens|unsupported|not supported", re.IGNORECASE)
_THOUGHT = re.compile(r"<think>\n(?:(.*)\n</think>\n\n|((?:(?!</think>).)*)\Z)", re.DOTALL)  # or cut off


class Dialect:
    """What one API takes, learnt from its refusals."""

    def __init__(self, served_name: str, extra_body: Mapping[str, Any]) -> None:
        self._name, self._extra = served_name, extra_body
        self.dropped: set[str] = set()
        self._limit = "max_completion_tokens" if "max_completion_tokens" in extra_body else "max_tokens"
        self._wants_reasoning = False

    def body(self, request: Request) -> dict[str, Any]:
        sampling = request.sampling
        fields = {
            "model": self._name,
            "messages": [
                _sent(each, with_reasoning=self._wants_reasoning) for each in with_call_ids(request.messages)
            ],
            "tools": [_sent_tool(tool) for tool in request.tools] or None,
            "n": request.n if request.n > 1 else None,
            "seed": request.seed,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or None,
            "stop": sampling.stop[:MOST_STOPS] or None,
            self._limit: sampling.max_tokens,
        }
        return _present({key: fields[key] for key in fields if key not in self.dropped} | dict(self._extra))

    def adapt(self, body: Mapping[str, Any], refusal: Refusal) -> None:
        """Leaves out or respells what the refusal blames, unless `extra_body` asked for it."""
        if refusal.status not in (400, 422) or refusal.is_outcome:
            return
        words = f"{refusal.param} {refusal.message}"
        if refusal.blames_n and "n" in body:
            return
        named = [key for key in _NAMED.findall(words) if key in body and key not in self._extra]
        if "reasoning_content" in words:
            self._wants_reasoning = True
        elif "max_tokens" in words and _UNKNOWN_LIMIT.search(words) and "max_tokens" in body:
            self._limit = "max_completion_tokens"
        elif named:
            # Some take a temperature or a `top_p` but not both, and the temperature matters more.
            self.dropped.add("top_p" if named[0] == "temperature" and "top_p" in named else named[0])


def _present(fields: Json) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _sent_tool(tool: Json) -> dict[str, Any]:
    return {"type": "function", "function": _present(served_tool(tool)["function"])}


def _sent(message: Json, *, with_reasoning: bool) -> dict[str, Any]:
    sent = _present({key: message.get(key) for key in ("role", "content", "name", "tool_call_id")})
    if message["role"] != "assistant":
        return sent
    reasoning, content = reasoning_of(message), sent.get("content")
    if isinstance(content, str) and (thought := _THOUGHT.match(content)):
        reasoning, sent["content"] = thought[1] or thought[2], content[thought.end() :]
    if with_reasoning:
        sent["reasoning_content"] = reasoning or ""
    if calls := message.get("tool_calls"):
        sent["tool_calls"] = [_sent_call(call) for call in calls]
        sent["content"] = sent.get("content") or None
    return sent


def _sent_call(call: Json) -> dict[str, Any]:
    """Servers parse the arguments again, and refuse the whole conversation over broken ones."""
    name, arguments = call["function"]["name"], call["function"].get("arguments")
    text = json.dumps(dict(arguments) if isinstance(arguments, Mapping) else {}, ensure_ascii=False)
    return {"id": call["id"], "type": "function", "function": {"name": name, "arguments": text}}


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

    _LEAST_TOKENS = 16  # a reasoning model may refuse to write fewer

    def __init__(self, model: Model, meter: Meter, bought: RowCache[Completion]) -> None:
        dispatcher = Dispatcher(model, model.urls, api_key(model), meter.spacing)
        super().__init__(model, model.served_name or "", dispatcher, None)
        self.fit_to(USUAL_SLOTS * len(self._servers))
        self._meter, self._bought = meter, bought
        self._dialect = Dialect(self._name, model.request_fields)
        self._has_asked, self._has_learnt = False, asyncio.Event()
        self._announced: set[str] = set()
        self._refuses_n = False

    async def _draw_first(self, request: Request) -> list[Completion]:
        asked = digest(request.messages, request.tools, request.sampling, self.context_length)
        keys = [digest(asked, request.seed + at) for at in range(request.n)]
        if found := self._bought.get(keys):
            return [found[key] for key in keys] if len(found) == request.n else []
        if self._has_asked and not self._has_learnt.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(HEAD_START_S):
                    await self._has_learnt.wait()
            self._has_learnt.set()
        self._has_asked = True
        if not (replies := await super()._draw_first(request)):
            self._has_asked = self._has_learnt.is_set()  # if nothing was learnt, one of the parts goes first
        elif replies[0].finish_reason != "context":  # which costs nothing, and may fit another day
            for key, reply in zip(keys, replies, strict=False):
                self._bought.put(key, reply)
            self._has_learnt.set()
            self._announce_dropped()
        return replies

    def _limit_n(self, most: int) -> None:
        """A chat API takes any `n` or none."""
        self._most_n, self._refuses_n = 1, True

    def _size(self, request: Request) -> int:
        body = self._dialect.body(request)
        return len(msgspec.json.encode([body["messages"], body.get("tools")]))

    async def _post(
        self, request: Request, read: Read, only: Server | None
    ) -> tuple[Server, Answer | Refusal]:
        while True:
            server, answer = await self._buy(request, body := self._dialect.body(request), read, only)
            if isinstance(answer, Refusal):
                self._dialect.adapt(body, answer)
            if isinstance(answer, Answer) or self._dialect.body(request) == body:
                return server, answer

    async def _buy(
        self, request: Request, body: dict[str, Any], read: Read, only: Server | None
    ) -> tuple[Server, Answer | Refusal]:
        size = len(msgspec.json.encode(body))  # no token is shorter than a byte
        longest = body.get("max_completion_tokens") or body.get("max_tokens") or request.sampling.max_tokens
        route, claim = f"{self._model.route_prefix}/chat/completions", Claim(size, request.n, longest)

        def charge(usage: Usage, replies: int, likely_output: int) -> None:
            self._meter.charge(
                replace(claim, replies=replies),
                replace(
                    usage,
                    input=usage.input or size // CHARACTERS_PER_TOKEN,
                    output=usage.output or likely_output,
                ),
                counted=bool(usage.input) and usage.output is not None,
            )

        def read_and_charge(content: bytes) -> Answer:
            try:
                answer = read(content)
            except Fault:
                if (usage := read_usage(content)).input or usage.output:
                    charge(usage, request.n, 0)
                raise
            written = sum(len(each.text) for each in answer.completions)
            charge(answer.usage, len(answer.completions), written // CHARACTERS_PER_TOKEN)
            return answer

        async with self._meter.holding(claim):
            prefix = str(request.messages[:2])
            server, answer = await self._dispatcher.post(route, body, prefix, read_and_charge, only)
            if isinstance(answer, Refusal) and (answer.is_cut_off or answer.is_broken_call):
                charge(Usage(), request.n, longest * answer.is_cut_off)  # the model did run
        return server, answer

    def _announce_dropped(self) -> None:
        if news := sorted({*self._dialect.dropped, *["n"] * self._refuses_n} - self._announced):
            self._announced.update(news)
            self._meter.note_dropped(news)
            fields = ", ".join(f"`{field}`" for field in news)
            say(
                f"Warning: dropped {fields} from the requests, as the API of '{self._name}' will not take it."
            )
