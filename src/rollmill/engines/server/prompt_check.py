"""Whether a server read the prompt that it was sent, going by each answer's own count of prompt tokens.

Token ids are compared with that count at no cost. Tokenising every text would cost more than all other work,
so a text is looked into only if its count gives cause. Nor does a low count prove a cut, since some servers
leave out what they had cached. So the prompt is sent again with more words in front: a server that cuts it
counts the very same.
"""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from rollmill.core.config.models import Model
from rollmill.core.errors import InfrastructureError, RefusedPromptError
from rollmill.core.generation import Request, Sampling
from rollmill.engines.server.answers import Answer
from rollmill.engines.server.transport import Server
from rollmill.prompts.renderer import CHAT_FORMATS, Renderer

SHORTEST_CUT = 1000  # characters, which every context holds
LEAST_LEFT = 32  # tokens, after any cut. A lower count is a gateway's placeholder, or the uncached part
SPARSEST_TEXT = 6.0  # characters a token. Prose has 4 or 5, and code fewer
SPARSER = 1.25  # than a prompt that was read whole, before another is in doubt
CONTEXT_STEP = 1024  # a cut leaves about a multiple of this many tokens, such as 4,095 or 2,050
PADDING = 16  # tokens
ONE_TOKEN = "a"  # in any vocabulary
VARIED_TEXT = "Zürich's 20,731 façades:\n\t\tSELECT t.unit_price*1.5 FROM Straße -- 数据库 naïve Привет"

# Asks one server for the least that it will write, and gives its count of the prompt, if any.
Count = Callable[[Server, Request], Awaitable[int | None]]


@dataclass
class _Seen:
    """What one server has shown. Sizes are in characters."""

    longest: int = 0  # of the prompts that it read whole
    most_tokens: int = 0
    sparsest: float = SPARSEST_TEXT
    shortest_cut: float = float("inf")
    is_inexact: bool = False  # it counts otherwise than our tokenizer does
    is_opening_known: bool = False
    verdicts: dict[tuple[int, int], bool] = field(default_factory=dict)  # is it cut, by size and count

    def doubts(self, size: int, count: int) -> bool:
        is_round = count > CONTEXT_STEP / 2 and (count + 1) % CONTEXT_STEP < 4
        return size > SHORTEST_CUT and (is_round or size > min(count * self.sparsest, self.shortest_cut / 2))

    def is_record(self, size: float, count: int) -> bool:
        return size > self.longest or count > self.most_tokens

    def note_whole(self, size: int, count: int) -> None:
        self.longest, self.most_tokens = max(self.longest, size), max(self.most_tokens, count)
        self.sparsest = max(self.sparsest, SPARSER * size / count)


class PromptCheck:
    """`folder` holds the tokenizer, if there is one."""

    def __init__(self, model: Model, folder: str | None, count: Count) -> None:
        self._model, self._folder, self._count = model, folder, count
        self._bos = CHAT_FORMATS[model.chat_format].bos if model.chat_format else ""
        self._seen = defaultdict[Server, _Seen](_Seen)
        self._adds_bos = False
        self._probing, self._probes = asyncio.Lock(), itertools.count()

    @cached_property
    def renderer(self) -> Renderer | None:
        return Renderer(self._model, self._folder) if self._folder else None

    def as_sent(self, request: Request) -> Request:
        """In a form to which the server adds no second BOS."""
        if not (self._adds_bos and isinstance(text := request.prompt, str)):
            return request
        return replace(
            request, prompt=self.renderer.encode(text) if self.renderer else text.removeprefix(self._bos)
        )

    async def expect_bos(self, server: Server) -> None:
        """For a server of a kind that adds one, so that no sample is drawn in vain."""
        if self._folder or self._bos:
            await self._learn_opening(server)

    async def passes(self, server: Server, sent: Request, size: int, answer: Answer) -> bool:
        """False if it must be asked again `as_sent`. Raises if the server misread it and that cannot help."""
        if not (count := answer.usage.input):
            return True
        seen, prompt = self._seen[server], sent.prompt
        is_text = isinstance(prompt, str) and not self._model.is_chat
        if is_text and answer.is_from_ollama:
            await self._learn_opening(server)
        if is_text and self._adds_bos and self.as_sent(sent) != sent:
            return False
        ours = None if self._model.is_chat or seen.is_inexact else self._our_count(prompt, seen, size, count)
        if ours and count in (ours, ours * sent.n):
            seen.note_whole(size, count)
        elif ours and count > ours:
            if not is_text:
                raise InfrastructureError(
                    f"{server.url} read {count:,} tokens where it was sent {ours:,} token ids, so it changes "
                    "the prompt. Use a server that takes ids as they are, or set `api: chat`."
                )
            await self._learn_opening(server)
            if self._adds_bos:
                return False
            seen.note_whole(size, count)  # it only splits this text otherwise
        elif count >= LEAST_LEFT and (ours or self._doubts(seen, sent, size, answer)):
            async with self._probing:
                if ours or self._doubts(seen, sent, size, answer):  # the probes before may have cleared it
                    await self._refuse_if_cut(server, sent, size, count, ours)
        return True

    def _our_count(self, prompt: str | list[int], seen: _Seen, size: int, count: int) -> int | None:
        if isinstance(prompt, list):
            return len(prompt)
        if self.renderer and (seen.is_record(size, count) or seen.doubts(size, count)):
            return len(self.renderer.encode(prompt))
        return None

    def _doubts(self, seen: _Seen, sent: Request, size: int, answer: Answer) -> bool:
        """Ollama also drops a conversation's early messages, which leaves no sign in the count."""
        count = answer.usage.input or 0
        has_turns = any(message["role"] == "assistant" for message in sent.messages)
        may_be_too_long = size > SHORTEST_CUT and seen.is_record(size * SPARSER if has_turns else size, count)
        return seen.doubts(size, count) or (answer.is_from_ollama and may_be_too_long)

    async def _refuse_if_cut(
        self, server: Server, sent: Request, size: int, count: int, ours: int | None
    ) -> None:
        seen = self._seen[server]
        if (size, count) not in seen.verdicts:
            seen.verdicts[size, count] = await self._count(server, self._padded(sent)) == count
        if not seen.verdicts[size, count]:
            seen.note_whole(size, count)
            seen.is_inexact |= bool(ours)
            return
        seen.shortest_cut = min(seen.shortest_cut, size)
        length = f"{ours:,} tokens" if ours else f"{size:,} characters"
        raise RefusedPromptError(
            f"{server.url} read only {count:,} tokens of a prompt of {length}, so the server's context is "
            "too small and the reply was not kept. Raise it, for Ollama with OLLAMA_CONTEXT_LENGTH."
        )

    def _padded(self, sent: Request) -> Request:
        """Each time with another start, which no prefix cache holds."""
        number = next(self._probes)
        words = f"{number}{' a' * PADDING}\n"
        if self._model.is_chat:
            messages = list(sent.messages)
            at = next((at for at, message in enumerate(messages) if message["role"] == "user"), 0)
            content = messages[at].get("content") or ""
            padded = (
                words + content if isinstance(content, str) else [{"type": "text", "text": words}, *content]
            )
            messages[at] = {**messages[at], "content": padded}
            return replace(sent, messages=messages)
        if isinstance(prompt := sent.prompt, str):
            return replace(sent, prompt=words + prompt)
        return replace(sent, prompt=[prompt[number % len(prompt)]] * PADDING + prompt)

    async def _learn_opening(self, server: Server) -> None:
        """SGLang and llama.cpp put a BOS before any text, and Ollama the whole chat template."""
        async with self._probing:
            if (seen := self._seen[server]).is_opening_known:
                return
            added = await self._added_to(server, ONE_TOKEN)
            # Our ids would be nonsense to a model with another vocabulary.
            if added > 1 or (added == 1 and self.renderer and await self._added_to(server, VARIED_TEXT) != 1):
                raise InfrastructureError(
                    f"{server.url} adds {added} token(s) to a prompt, so the model would not read ours. If "
                    "it applies a chat template again, as Ollama does, set `api: chat`. Otherwise check that "
                    "`model` names its tokenizer."
                )
            seen.is_opening_known = True
            self._adds_bos |= added == 1

    async def _added_to(self, server: Server, text: str) -> int:
        ours = len(self.renderer.encode(text)) if self.renderer else 1
        return (
            await self._count(server, Request(text, Sampling(temperature=0, max_tokens=1), 0)) or ours
        ) - ours
