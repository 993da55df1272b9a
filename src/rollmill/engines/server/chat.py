"""The engine for models behind a chat API. It takes messages, gives no token ids, and is paid for."""

import asyncio
import json
import re
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import msgspec

from rollmill.core.config.models import Model
from rollmill.core.generation import Completion, FinishReason, Request
from rollmill.core.ids import digest
from rollmill.core.progress import say
from rollmill.engines.availability import api_key
from rollmill.engines.protocol import Storage
from rollmill.engines.server.client import MOST_STOPS, Client, Usage, shortened
from rollmill.engines.server.dispatch import Dispatcher
from rollmill.engines.server.meter import Claim, Meter, account_file, open_meter
from rollmill.engines.server.transport import Fault, Refusal, Server, expected, parsed
from rollmill.prompts.tools import Json, reasoning_of, served_tool
from rollmill.store.cache import RowCache

USUAL_SLOTS = 64  # a hosted model's quota is seldom good for more
HEAD_START_S = 2.0  # of the first request, whose refusals teach the others
CHARACTERS_PER_TOKEN = 3  # where a server counts none
_FINISH_REASONS: dict[str, FinishReason] = {
    **dict.fromkeys(("stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls"), "stop"),
    **dict.fromkeys(("length", "max_tokens", "model_length"), "length"),
    **dict.fromkeys(("content_filter", "refusal", "sensitive"), "content_filter"),
}
_FILTERED = re.compile(
    r"content[ _](filter|policy|management policy|exists risk)|data_inspection_failed|was flagged",
    re.IGNORECASE,
)
_DISPENSABLE = ("n", "seed", "temperature", "top_p", "top_k", "stop")
_NAMED = re.compile(rf"(?<![\w\\])({'|'.join(_DISPENSABLE)})\b")
_UNKNOWN_LIMIT = re.compile(r"max_completion_tokens|unsupported|not supported", re.IGNORECASE)
_THOUGHT = re.compile(r"<think>\n(?:(.*)\n</think>\n\n|((?:(?!</think>).)*)\Z)", re.DOTALL)  # or cut off
_CALL_MARK = re.compile(r"<(?=/?tool_call>|function=)")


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
            "messages": [_sent(each, with_reasoning=self._wants_reasoning) for each in request.messages],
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
        if refusal.status not in (400, 422):
            return
        words = f"{refusal.param} {refusal.message}"
        named = ["n"] * refusal.blames_n + _NAMED.findall(words)
        named = [key for key in named if key in body and key not in self._extra]
        if "reasoning_content" in words:
            self._wants_reasoning = True
        elif "max_tokens" in words and _UNKNOWN_LIMIT.search(words) and "max_tokens" in body:
            self._limit = "max_completion_tokens"
        elif named:
            # Some take a temperature or a `top_p` but not both, and the temperature matters more.
            self.dropped.add("top_p" if named[0] == "temperature" and "top_p" in named else named[0])


def is_filtered(refusal: Refusal) -> bool:
    return refusal.status in (400, 403, 422) and bool(_FILTERED.search(f"{refusal.code} {refusal.message}"))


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


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: Any = None


class _Call(msgspec.Struct):
    function: _Function


class _Part(msgspec.Struct):
    text: str | None = None
    thinking: "str | list[_Part] | None" = None


class _Message(msgspec.Struct):
    content: str | list[_Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None


class _ChatChoice(msgspec.Struct):
    message: _Message | None = None
    index: int = 0
    finish_reason: str | None = None


class _ChatChoices(msgspec.Struct):
    choices: list[_ChatChoice]


class _Bill(msgspec.Struct):
    usage: Usage | None = None


@dataclass(frozen=True)
class Purchase:
    completions: list[Completion]  # fewer than were asked for, if the server ignores `n`
    input_tokens: int | None
    output_tokens: int | None


def read_answer(content: bytes, request: Request) -> Purchase:
    answer = expected(content, _ChatChoices, "a chat completion")
    if not 0 < len(answer.choices) <= request.n:
        raise Fault(f"sent {len(answer.choices)} choices for a request of {request.n}")
    read, written = read_usage(content)
    choices = sorted(answer.choices, key=lambda choice: choice.index)
    replies = [_reply(choice, request.sampling.stop) for choice in choices]
    if not written and ("", "stop") in replies:
        raise Fault("sent a reply with no text and no tokens")
    shares = _shares(written, [len(text) + 1 for text, _ in replies]) if written else [None] * len(replies)
    completions = [
        Completion(text=text, finish_reason=reason, prompt_tokens=read, completion_tokens=share)
        for (text, reason), share in zip(replies, shares, strict=True)
    ]
    return Purchase(completions, read, written)


def read_usage(content: bytes) -> tuple[int | None, int | None]:
    """The tokens read and written, which are billed even if the rest of the answer is of no use."""
    usage = (parsed(content, _Bill) or _Bill()).usage or Usage()
    read, written = usage.prompt_tokens, usage.completion_tokens
    if read and usage.total_tokens:  # some bill for reasoning that only the total shows
        written = max(written or 0, usage.total_tokens - read)
    return read, written


def _shares(total: int, weights: Sequence[int]) -> list[int]:
    """A server counts the tokens of all its choices together."""
    marks = [round(total * so_far / sum(weights)) for so_far in accumulate(weights, initial=0)]
    return [end - start for start, end in pairwise(marks)]


def _reply(choice: _ChatChoice, stops: Sequence[str]) -> tuple[str, FinishReason]:
    """One text, in the marks that `parse_reply` reads."""
    reason = _FINISH_REASONS.get((choice.finish_reason or "").lower().partition(":")[0])
    if reason == "content_filter" or (choice.message and choice.message.refusal):
        return "", "content_filter"
    if reason is None or (message := choice.message) is None:
        raise Fault(f"sent no finished message, but the finish reason {choice.finish_reason!r}")
    parts = message.content if isinstance(message.content, list) else []
    reasoning = message.reasoning_content or message.reasoning or "".join(_text(p.thinking) for p in parts)
    said = _text(message.content)
    if found := [said.index(stop) for stop in stops if stop in said]:
        said, reason = said[: min(found)], "stop"
    said += "".join(_call_text(call.function) for call in message.tool_calls or ())
    if not (reasoning := reasoning.strip()):
        return said, reason
    closing = "" if reason == "length" and not said else "\n</think>\n\n"
    return f"<think>\n{reasoning}{closing}{said}", reason


def _text(content: str | list[_Part] | None) -> str:
    return content if isinstance(content, str) else "".join(part.text or "" for part in content or ())


def _call_text(function: _Function) -> str:
    arguments = function.arguments or {}
    if isinstance(arguments, str):
        with suppress(Fault):
            arguments = expected(arguments, object, "arguments")
    call = json.dumps({"name": function.name or "", "arguments": arguments}, ensure_ascii=False)
    escaped = _CALL_MARK.sub(r"\\u003c", call)  # so that no argument can end the call
    return f"\n<tool_call>\n{escaped}\n</tool_call>"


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
        self._dialect = Dialect(self._name, model.request_fields)
        self._has_asked, self._has_learnt = False, asyncio.Event()
        self._announced: set[str] = set()

    async def _draw(self, request: Request) -> list[Completion]:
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
                if isinstance(answer, Purchase):
                    for key, reply in zip(keys, answer.completions, strict=False):
                        self._bought.put(key, reply)
                    self._learn_from(answer, request)
                    return answer.completions
                if is_filtered(answer):
                    return _unanswered(request, "content_filter")
                if answer.prompt_may_fit and (half := request.sampling.max_tokens // 2):
                    request = shortened(request, half)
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

    async def _post(self, request: Request, body: dict[str, Any]) -> tuple[Server, Purchase | Refusal]:
        size = len(msgspec.json.encode(body))  # no token is shorter than a byte
        longest = body.get("max_completion_tokens") or body.get("max_tokens") or request.sampling.max_tokens
        route, claim = f"{self._model.route_prefix}/chat/completions", Claim(size, request.n, longest)

        def read(content: bytes) -> Purchase:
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

    def _learn_from(self, answer: Purchase, request: Request) -> None:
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
