"""The episode loop of every environment: sample a reply, run it, show the result, and again."""

import zlib
from dataclasses import replace

import msgspec

from rollmill.core.config.stages import Stage
from rollmill.core.episode import Episode, Segment, StopReason, Turn
from rollmill.core.generation import Completion, Message, Request, Sampling
from rollmill.core.ids import number
from rollmill.engines.protocol import Engine
from rollmill.environments.base import Session
from rollmill.prompts.renderer import Renderer
from rollmill.prompts.replies import Reply, open_thought, parse_reply
from rollmill.prompts.tools import Json

SEED_RANGE = 2**31  # some servers hold a seed in 32 signed bits
OPENER_TOKENS = 32  # enough to hold the mark with which a prompt opens a thought
_EMPTY = Segment(token_ids=[], loss_mask=[], logprobs=[])


async def run_episode(
    *,
    messages: list[Message],
    stage: Stage,
    sampling: Sampling,
    seed: int,
    engine: Engine,
    renderer: Renderer,
    session: Session,
) -> Episode:
    """Plays one attempt to its end. Any number may run at once against one engine."""
    transcript = Transcript(renderer, messages)
    return transcript.episode(
        await play(transcript, stage, sampling, seed, engine, session), await session.answer()
    )


async def play(
    transcript: "Transcript", stage: Stage, sampling: Sampling, seed: int, engine: Engine, session: Session
) -> StopReason:
    tokens_left = stage.max_episode_tokens or stage.turn_limit * sampling.max_tokens
    seconds_left = stage.max_episode_s
    for turn in range(stage.turn_limit):
        allowed = min(sampling.max_tokens, tokens_left) if stage.max_episode_tokens else sampling.max_tokens
        request = Request(transcript.prompt, replace(sampling, max_tokens=allowed), _turn_seed(seed, turn))
        (reply,) = await engine.complete(request)
        if reply.finish_reason == "context":
            return "context"
        written = transcript.add_reply(reply)
        tokens_left -= written
        if _cut_by_context(reply, written, allowed):
            return "context"

        step = await session.step(transcript.said.content)
        seconds_left -= step.seconds
        transcript.add_result(step.action, step.observation)
        if step.observation is None:
            return "submitted"
        if stage.max_episode_tokens and tokens_left <= 0:
            return "max_tokens"
        if seconds_left <= 0:
            return "time_limit"
    return "max_turns"


def _turn_seed(seed: int, turn: int) -> int:
    """Neighbouring samples have neighbouring seeds, so `seed + turn` would repeat another's draws."""
    return number("turn", seed, turn) % SEED_RANGE if turn else seed


def _cut_by_context(reply: Completion, written: int, allowed: int) -> bool:
    """Engines report a full context as `length`, with fewer tokens than were asked for."""
    # Text that is encoded again can take fewer tokens than were sampled. If this margin hides a full
    # context, the next request overflows it.
    enough = allowed if reply.token_ids is not None else allowed / 2
    return reply.finish_reason == "length" and written < enough


class Transcript:
    """The conversation as messages and as tokens. Sampled ids are extended, never encoded again.

    Every segment ends with a reply: an observation joins it only once the model has answered it.
    """

    def __init__(self, renderer: Renderer, opening: list[Message]) -> None:
        self.turns: list[Turn] = []
        self._closed: list[bytes] = []  # compressed, as each segment may repeat the whole conversation
        self._renderer = renderer
        self._messages: list[Json] = list(opening)
        self.said = Reply("")  # the latest reply
        self._reply_ids: list[int] = []
        self._open = _EMPTY  # up to the latest reply
        self._unanswered: list[int]  # the tokens since then
        self._start_segment()

    def episode(self, stop_reason: StopReason, answer: str | None) -> Episode:
        """It can take many times the memory of the transcript."""
        closed = [msgspec.msgpack.decode(zlib.decompress(each), type=Segment) for each in self._closed]
        segments = [*closed, self._open] if self._open.token_ids else closed
        return Episode(turns=self.turns, segments=segments, stop_reason=stop_reason, answer=answer)

    @property
    def prompt(self) -> list[int]:
        return self._open.token_ids + self._unanswered

    def add_reply(self, reply: Completion) -> int:
        """Returns its length in tokens."""
        ids = reply.token_ids if reply.token_ids is not None else self._renderer.encode(reply.text)
        ending = self._renderer.decode(self._unanswered[-OPENER_TOKENS:])
        self.said = parse_reply(reply.text, open_thought(ending))
        before, logprobs = self._open, None
        if before.logprobs is not None and reply.token_ids is not None and reply.logprobs is not None:
            logprobs = before.logprobs + [0.0] * len(self._unanswered) + reply.logprobs
        self._open = Segment(
            token_ids=self.prompt + ids,
            loss_mask=before.loss_mask + [0] * len(self._unanswered) + [1] * len(ids),
            logprobs=logprobs,
        )
        self._reply_ids, self._unanswered = ids, []
        self._messages.append(self._renderer.assistant_message(reply.text, self.said))
        self.turns.append(Turn(role="assistant", content=reply.text, finish_reason=reply.finish_reason))
        return len(ids)

    def add_result(self, action: str | None, observation: str | None) -> None:
        self.turns[-1] = replace(self.turns[-1], action=action)
        if observation is None:
            return
        message = Message(role="user", content=observation)
        bridge = self._renderer.bridge(self._messages, self._reply_ids, [message])
        self._messages = [*self._messages, message]
        self.turns.append(Turn(role="user", content=observation))
        if bridge is None:
            self._start_segment()
        else:
            self._unanswered = bridge

    def _start_segment(self) -> None:
        if self._open.token_ids:
            self._closed.append(zlib.compress(msgspec.msgpack.encode(self._open), 1))
        self._open = _EMPTY
        self._unanswered = self._renderer.encode(self._renderer.render(self._messages))
