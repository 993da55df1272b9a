"""A real HTTP server on loopback that speaks vLLM's protocol and says what a test tells it to.

with ScriptedServer(lambda model, prompt, seed: "SELECT 1") as server:
    ...  # point a `server` model at server.url
    assert server.generations == 4
"""

import asyncio
import json
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
from aiohttp import web

LOGPROB = -0.25  # of every token
CHARACTERS_PER_TOKEN = 4  # where there is no tokenizer


@dataclass(frozen=True)
class Reply:
    text: str
    finish_reason: str = "stop"
    token_ids: list[int] | None = None  # by default the text's, then EOS if the reply stopped
    latency_s: float | None = None  # by default the server's
    held_until: Callable[[], bool] = lambda: True


class ScriptedServer:
    """Calls `reply(model, prompt, seed + i)` for each choice. Like vLLM, it applies `stop` and `max_tokens`.

    tokenizer: a folder. Enables token-id prompts, token ids, logprobs and /tokenize.
    chat_template: Jinja text that /tokenize uses in place of the folder's.
    models: the served names; any other gets 404. By default every name is served.
    latency_s, slots: how long a choice takes, and how many are worked on at once.
    context_length: in tokens. With `reserves_reply` it must hold `max_tokens` too, as in older vLLMs.
    faults: what goes wrong with each completion request, as a list or a function of (number from 0, body).
        None is nothing; else an HTTP status, "reset", "stall", "garbage", "too_few", "abort" or "empty".
        A dict is sent as the body of a 200.
    most_n: a larger `n` is refused, as by llama.cpp.
    props: what /props says. The server's models are then owned by "llamacpp".
    misreads: a function from the ids of a prompt, and whether it came as text, to the ids that are read.
    cached: a function from a prompt to the tokens of it that are reported as cached.
    minimal: give only text and finish reasons, with no route but /v1/completions.
    """

    def __init__(
        self,
        reply,
        *,
        tokenizer=None,
        chat_template=None,
        models=None,
        latency_s=0.0,
        slots=None,
        context_length=None,
        reserves_reply=False,
        faults=(),
        most_n=None,
        props=None,
        api_key=None,
        misreads=None,
        cached=None,
        minimal=False,
        port=0,
        keep_requests=True,
    ):
        self.reply, self.faults, self.latency_s, self.models = reply, faults, latency_s, models
        self.context_length, self._reserves_reply = context_length, reserves_reply
        self._most_n, self._props, self._misreads, self._cached = most_n, props, misreads, cached
        self.requests = []  # the bodies sent to /v1/completions, faulted ones included
        self.ranks = []  # the data-parallel copy that each of them asked for, if any
        self.generations = 0  # choices answered
        self.peak_requests = 0  # the most in flight at once
        self.busy = []  # (start, end) by time.monotonic, for each choice that took any time
        self._folder = Path(tokenizer) if tokenizer else None
        self._chat_template, self._api_key, self._minimal = chat_template, api_key, minimal
        self._slots = asyncio.Semaphore(slots or 1 << 30)
        self._port, self._keep_requests = port, keep_requests
        self._received = self._in_flight = 0

    def __enter__(self):
        listener = socket.create_server(("127.0.0.1", self._port), backlog=4096)
        self._port = listener.getsockname()[1]  # entering again restarts it at the same address
        self.url = f"http://127.0.0.1:{self._port}"
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, args=(listener,), daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        """Goes down at once, dropping whatever is in flight."""
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()

    def _run(self, listener):
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve(listener))

    def _add_routes(self, app):
        app.router.add_post("/v1/completions", self._completions)
        if not self._minimal:
            app.router.add_get("/health", self._health)
            app.router.add_get("/v1/models", self._models)
            app.router.add_get("/props", self._properties)
            if self._folder:
                app.router.add_post("/tokenize", self._tokenize)

    async def _serve(self, listener):
        app = web.Application(client_max_size=1 << 28)
        self._add_routes(app)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=4096).start()
        await self._closing.wait()
        await runner.cleanup()

    async def _health(self, request):
        return web.Response()

    async def _properties(self, request):
        return _json(self._props)

    async def _models(self, request):
        facts = {"owned_by": "llamacpp"} if self._props else {"max_model_len": self.context_length}
        cards = [{"id": name, **facts} for name in self.models or ()]
        refusal = self._refusal(request)
        return _json({"object": "list", "data": cards}) if refusal is None else refusal

    def _refusal(self, request, model=None):
        given = request.headers.get("Authorization")
        if self._api_key and given != f"Bearer {self._api_key}":
            return _error(401, f"Incorrect API key provided: {given}")
        if model and self.models and model not in self.models:
            return _error(404, f"The model `{model}` does not exist.", "model")
        return None

    async def _completions(self, request):
        body = msgspec.json.decode(await request.read())
        number, self._received = self._received, self._received + 1
        if self._keep_requests:
            self.requests.append(body)
            self.ranks.append(request.headers.get("X-data-parallel-rank"))
        if callable(self.faults):
            fault = self.faults(number, body)
        else:
            fault = self.faults[number] if number < len(self.faults) else None
        if fault == "stall":
            await asyncio.Event().wait()
        if fault == "reset":
            request.transport.abort()
        if fault in ("reset", "garbage"):
            return web.Response(text="<html>Bad gateway</html>")
        if isinstance(fault, dict):
            return _json(fault)
        if isinstance(fault, int):
            return _error(fault, "An injected fault.")
        if (refusal := self._refusal(request, body["model"])) is not None:
            return refusal
        self._in_flight += 1
        self.peak_requests = max(self.peak_requests, self._in_flight)
        try:
            return await self._answer(body, fault)
        finally:
            self._in_flight -= 1

    async def _answer(self, body, fault):
        prompt, prompt_ids, n = body["prompt"], None, body.get("n", 1)
        if n > 1 and body.get("temperature") == 0:
            return _error(400, f"n must be 1 when using greedy sampling, got {n}.")
        if n > (self._most_n or n):
            return _error(400, "n_cmpl cannot be greater than the number of slots, please increase -np")
        if len(body.get("stop") or ()) > 4:
            return _error(400, "body.stop: List should have at most 4 items after validation")
        if isinstance(prompt, list):
            if not self._folder:
                return _error(400, "This scripted server has no tokenizer for a token-id prompt.")
            prompt, prompt_ids = self._decode(prompt), prompt
        elif self._folder:
            prompt_ids = self._encode(prompt, body.get("add_special_tokens", True))
        if self._misreads:
            prompt_ids = self._misreads(prompt_ids, isinstance(body["prompt"], str))
        length = len(prompt_ids) if self._folder else _estimate_tokens(prompt)
        room = (self.context_length or 1 << 30) - length
        limit = f"This model's maximum context length is {self.context_length} tokens."
        if self._reserves_reply and room < (wanted := body.get("max_tokens") or 0):
            return _error(400, f"{limit} You requested {length} in the messages, {wanted} in the completion.")
        if room == 0:
            return _error(400, "max_tokens must be at least 1, got 0.", "max_tokens")
        if room < 0:
            return _error(400, f"{limit} However, your request has {length} input tokens.", "input_tokens")

        replies = [self.reply(body["model"], prompt, (body.get("seed") or 0) + i) for i in range(n)]
        replies = [Reply(reply) if isinstance(reply, str) else reply for reply in replies]
        while not all(reply.held_until() for reply in replies):
            await asyncio.sleep(0.02)
        latencies = [self.latency_s if reply.latency_s is None else reply.latency_s for reply in replies]
        if any(latencies):
            await asyncio.gather(*map(self._work, latencies))
        room = min(room, body.get("max_tokens") or 16)
        choices = [{"index": i, **self._choice(reply, body, room)} for i, reply in enumerate(replies)]
        if fault == "too_few":
            choices.pop()
        if fault == "abort":
            choices[-1]["finish_reason"] = "abort"
        if fault == "empty":
            choices[-1] |= {"text": "", "token_ids": []}
        self.generations += 0 if fault else n
        answer = {"object": "text_completion", "model": body["model"], "choices": choices}
        if not self._minimal:
            answer["usage"] = {"prompt_tokens": length}
            if self._cached:
                answer["usage"]["prompt_tokens_details"] = {"cached_tokens": self._cached(prompt)}
            for choice in choices if body.get("return_token_ids") else ():
                choice["prompt_token_ids"] = prompt_ids
        return _json(answer)

    async def _work(self, latency_s):
        async with self._slots:
            started = time.monotonic()
            await asyncio.sleep(latency_s)
            self.busy.append((started, time.monotonic()))

    def _choice(self, reply, body, room):
        text, reason, ids = reply.text, reply.finish_reason, reply.token_ids
        hits = [(text.index(stop), stop) for stop in body.get("stop") or () if stop in text]
        end, stop = min(hits, default=(len(text), ""))
        text, reason = text[:end], "stop" if stop else reason
        if self._folder:
            if ids is None:
                ids = self._encode(text + (stop or (self._eos if reason == "stop" else "")))
            if len(ids) > room:
                text, reason, ids = self._decode(ids[:room]), "length", ids[:room]
        elif _estimate_tokens(text) > room:
            text, reason = text[: room * CHARACTERS_PER_TOKEN], "length"
        choice = {"text": text, "finish_reason": reason}
        if ids is not None and not self._minimal:
            choice["token_ids"] = ids if body.get("return_token_ids") else None
            if body.get("logprobs") is not None:
                choice["logprobs"] = {"token_logprobs": [LOGPROB] * len(ids)}
        return choice

    async def _tokenize(self, request):
        body = await request.json()
        if (refusal := self._refusal(request, body["model"])) is not None:
            return refusal
        if "messages" not in body:
            ids = self._encode(body["prompt"], body.get("add_special_tokens", True))
        elif any("function" not in tool for tool in body.get("tools") or ()):
            return _error(400, "1 validation error: body.tools.0.function: Field required", "tools")
        else:
            ids = self._encode(self._render(body), body.get("add_special_tokens", False))
        return _json({"count": len(ids), "max_model_len": self.context_length, "tokens": ids})

    def _render(self, body):
        """Through transformers' own Jinja environment, with tools and calls rebuilt as vLLM rebuilds them."""
        from transformers.utils.chat_template_utils import render_jinja_template

        def rebuilt(function):
            return {key: function.get(key) for key in ("name", "description", "parameters")}

        tools = [{"type": "function", "function": rebuilt(t["function"])} for t in body.get("tools") or ()]
        for call in (call for message in body["messages"] for call in message.get("tool_calls") or ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        file = self._folder / "chat_template.jinja"
        own = file.read_text(encoding="utf-8") if file.exists() else self._settings.get("chat_template")
        texts, _ = render_jinja_template(
            [body["messages"]],
            tools=tools or None,
            chat_template=body.get("chat_template") or self._chat_template or own,
            add_generation_prompt=body.get("add_generation_prompt", True),
            **self._special_tokens | (body.get("chat_template_kwargs") or {}),
        )
        return texts[0]

    @cached_property
    def _tokenizer(self):
        from tokenizers import Tokenizer

        return Tokenizer.from_file(str(self._folder / "tokenizer.json"))

    @cached_property
    def _settings(self):
        return json.loads((self._folder / "tokenizer_config.json").read_bytes())

    @cached_property
    def _special_tokens(self):
        named = {key: value for key, value in self._settings.items() if key.endswith("_token")}
        named = {key: value["content"] if isinstance(value, dict) else value for key, value in named.items()}
        return {key: value for key, value in named.items() if isinstance(value, str)}

    @property
    def _eos(self):
        return self._special_tokens["eos_token"]

    def _encode(self, text, add_special_tokens=False):
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def _decode(self, ids):
        return self._tokenizer.decode(ids, skip_special_tokens=False)


def _estimate_tokens(text):
    return -(-len(text) // CHARACTERS_PER_TOKEN)


def _json(value, status=200):
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


def _error(status, message, param=None):
    return _json({"error": {"message": message, "param": param, "code": status}}, status)
