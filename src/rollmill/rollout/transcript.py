"""An episode's conversation, as messages and as tokens. Sampled ids are extended, never encoded again."""

import zlib
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from rollmill.core.episode import Episode, Segment, StopReason, Turn
from rollmill.core.generation import Completion, Request, Sampling
from rollmill.prompts.conversation import messages_of
from rollmill.prompts.renderer import Renderer
from rollmill.prompts.replies import Reply, open_thought, parse_reply
from rollmill.prompts.tools import Json

OPENER_TOKENS = 32  # enough to hold the mark with which a prompt opens a thought
CHARACTERS_PER_TOKEN = 3  # where nothing counts them
_EMPTY = Segment(token_ids=[], loss_mask=[], logprobs=[])


class Transcript:
    """Every segment ends with a reply: an observation joins it only once the model has answered it.

    A model without a tokenizer is sent messages, and its episode has no segments.
    """

    def __init__(self, renderer: Renderer, opening: Sequence[Json], tools: Sequence[Json] = ()) -> None:
        self.turns: list[Turn] = []
        self._renderer, self._messages, self._tools = renderer, list(opening), tools
        self._closed: list[bytes] = []  # compressed, as each segment may repeat the whole conversation
        self._open = _EMPTY  # up to the latest reply
        self._reply_ids: list[int] = []
        self._unanswered: list[int] = []  # the tokens since then
        self._opened_by = ""
        self._read = self._written = 0  # tokens, as the server counted them
        if renderer.has_tokenizer:
            self._start_segment()

    def request(self, sampling: Sampling, seed: int) -> Request:
        prompt = self._open.token_ids + self._unanswered
        return Request(prompt, sampling, seed, messages=list(self._messages), tools=self._tools)

    def add_reply(self, completion: Completion) -> tuple[Reply, int]:
        """Returns it in its parts, and its length in tokens."""
        text = completion.text
        self.turns.append(Turn(role="assistant", content=text, finish_reason=completion.finish_reason))
        if not self._renderer.has_tokenizer:
            written = completion.completion_tokens or len(text) // CHARACTERS_PER_TOKEN
            self._read, self._written = self._read + (completion.prompt_tokens or 0), self._written + written
            return parse_reply(text), written
        ids = completion.token_ids if completion.token_ids is not None else self._renderer.encode(text)
        self._opened_by = open_thought(self._renderer.decode(self._unanswered[-OPENER_TOKENS:]))
        before, logprobs = self._open, None
        if (
            before.logprobs is not None
            and completion.token_ids is not None
            and completion.logprobs is not None
        ):
            logprobs = before.logprobs + [0.0] * len(self._unanswered) + completion.logprobs
        self._open = Segment(
            token_ids=before.token_ids + self._unanswered + ids,
            loss_mask=before.loss_mask + [0] * len(self._unanswered) + [1] * len(ids),
            logprobs=logprobs,
        )
        self._reply_ids, self._unanswered = ids, []
        return parse_reply(text, self._opened_by), len(ids)

    def add_results(self, acted: Turn, results: Sequence[Turn]) -> None:
        """`acted` is the latest reply, with what it asked to run."""
        self.turns[-1:] = new = [
            acted,
            *(replace(r, content=self._renderer.defuse(r.content)) for r in results),
        ]
        if not results:
            return
        said, *following = messages_of(new, self._renderer, self._opened_by, with_tools=bool(self._tools))
        history, self._messages = [*self._messages, said], [*self._messages, said, *following]
        if not self._renderer.has_tokenizer:
            return
        is_one_turn = len(following) == len(results)  # else the template shows the reply as several
        bridge = (
            self._renderer.bridge(history, self._reply_ids, following, self._tools) if is_one_turn else None
        )
        if bridge is None:
            self._start_segment()
        else:
            self._unanswered = bridge

    def episode(self, stop_reason: StopReason, answer: str | None) -> Episode:
        """It can take many times the memory of the transcript."""
        closed = [msgspec.msgpack.decode(zlib.decompress(each), type=Segment) for each in self._closed]
        return Episode(
            turns=self.turns,
            segments=[*closed, self._open] if self._open.token_ids else closed,
            stop_reason=stop_reason,
            answer=answer,
            usage=None if self._renderer.has_tokenizer else (self._read, self._written),
        )

    def _start_segment(self) -> None:
        if self._open.token_ids:
            self._closed.append(zlib.compress(msgspec.msgpack.encode(self._open), 1))
        self._open = _EMPTY
        self._unanswered = self._renderer.encode(self._renderer.render(self._messages, self._tools))
