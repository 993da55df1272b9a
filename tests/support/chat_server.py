"""A real HTTP server on loopback that speaks OpenAI's chat protocol and says what a test tells it to."""

import json

from aiohttp import web

from support.scripted_server import ScriptedServer

PROMPT_TOKENS, REPLY_TOKENS = 100, 20  # the least of a request, and those of every choice


class ChatServer(ScriptedServer):
    """Calls `reply(body, seed + i)` for each choice: a text, or a message's fields and a `finish_reason`.

    The fields may also give the `tokens` that are billed, and a `latency_s`.

    refuse: a function of the body that gives None, or an error as (status, the error's fields, headers).
    ignores_n: always gives one choice, as llama.cpp once did.
    usage: False to count nothing, or a function of the body that gives further fields of the answer.
    """

    def __init__(self, reply, *, refuse=None, ignores_n=False, usage=True, prefix="/v1", **settings):
        super().__init__(reply, **settings)
        self.refuse, self._ignores_n, self._usage, self._prefix = refuse, ignores_n, usage, prefix
        self.served = []  # the bodies that were answered
        self.read = 0  # prompt tokens
        self.billed = 0  # output tokens, whether or not the client stayed for them

    def model(self, **more):
        settings = {"engine": "server", "api": "chat", "url": self.url + self._prefix}
        return settings | {"served_name": "big", "revision": "1"} | more

    def _add_routes(self, app):
        app.router.add_post(f"{self._prefix}/chat/completions", self._chat)
        app.router.add_get(f"{self._prefix}/models", self._models)

    async def _chat(self, request):
        self.requests.append(body := await request.json())
        if (refusal := self._refusal(request, body["model"])) is not None:
            return refusal
        if error := self.refuse and self.refuse(body):
            status, fields, *headers = error
            return web.json_response({"error": fields}, status=status, headers=dict(*headers))
        choices, tokens, latency_s = [], 0, self.latency_s
        for index in range(1 if self._ignores_n else body.get("n", 1)):
            said = self.reply(body, body.get("seed", self.generations) + index)
            message = {"role": "assistant"} | ({"content": said} if isinstance(said, str) else said)
            reason = message.pop("finish_reason", "stop")
            tokens += message.pop("tokens", REPLY_TOKENS)
            latency_s = max(latency_s, message.pop("latency_s", 0))
            choices.append({"index": index, "message": message, "finish_reason": reason})
        self.billed += tokens
        if latency_s:
            await self._work(latency_s)
        self.served.append(body)
        self.generations += len(choices)
        read = max(PROMPT_TOKENS, len(json.dumps([body["messages"], body.get("tools")])) // 4)
        self.read += read
        usage = {"prompt_tokens": read, "completion_tokens": tokens}
        answer = {"choices": choices, "usage": usage if self._usage else None}
        return web.json_response(answer | (self._usage(body) if callable(self._usage) else {}))
