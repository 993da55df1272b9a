"""The episode loop of every environment: sample a reply, run it, show the result, and again."""

import json
import time
import zlib
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from rollmill.core.config.stages import Stage
from rollmill.core.generation import Call, Completion, Episode, Request, Sampling, Segment, StopReason, Turn
from rollmill.core.ids import number
from rollmill.engines.protocol import Engine
from rollmill.environments.base import Session
from rollmill.environments.toolbox import Toolbox, ToolResult
from rollmill.prompts.calls import call_reader
from rollmill.prompts.conversation import messages_of, reader_for
from rollmill.prompts.renderer import Renderer
from rollmill.prompts.replies import Reply, open_thought, parse_reply
from rollmill.prompts.tools import Json, tool_names

OPENER_TOKENS = 32  # enough to hold the mark with which a prompt opens a thought
CHARACTERS_PER_TOKEN = 3  # where nothing counts them
_EMPTY = Segment(token_ids=[], loss_mask=[], logprobs=[])
SEED_RANGE = 2**31  # some servers hold a seed in 32 signed bits
MOST_CALLS = 16  # in one reply
BROKEN_CALL = (
    "Error: your tool call could not be read, so nothing was run. Write it whole, after any reasoning has "
    "ended, and in the format that you were shown, with valid JSON wherever that asks for it."
)


class Transcript:
    """An episode's conversation, as messages and as tokens. Sampled ids are extended, never encoded again.

    Every segment ends with a reply: an observation joins it only once the model has answered it.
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
        self._has_end_token = False  # the latest reply, after its text
        self._reader = reader_for(renderer, tool_names(tools)) if tools else call_reader()
        self._read = self._cached = self._written = 0  # tokens, as the server counted them
        if renderer.has_tokenizer:
            self._start_segment()

    def request(self, sampling: Sampling, seed: int) -> Request:
        prompt = self._open.token_ids + self._unanswered
        return Request(prompt, sampling, seed, messages=list(self._messages), tools=self._tools)

    def add_reply(self, completion: Completion) -> tuple[Reply, int]:
        """Returns it in its parts, and its length in tokens."""
        text = completion.text
        self.turns.append(Turn(role="assistant", content=text, finish_reason=completion.finish_reason))
        self._read += completion.prompt_tokens or 0
        self._cached += completion.cached_tokens or 0
        if not self._renderer.has_tokenizer:
            written = completion.completion_tokens or len(text) // CHARACTERS_PER_TOKEN
            self._written += written
            return parse_reply(text, "", self._reader), written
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
        self._has_end_token = completion.finish_reason == "stop" and self._renderer.ends_beyond(ids, text)
        return parse_reply(text, self._opened_by, self._reader), len(ids)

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
        bridge = None
        if is_one_turn:
            bridge = self._renderer.bridge(
                history, self._reply_ids, following, self._tools, has_end_token=self._has_end_token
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
            cached_share=self._cached / self._read if self._read else None,
        )

    def _start_segment(self) -> None:
        if self._open.token_ids:
            self._closed.append(zlib.compress(msgspec.msgpack.encode(self._open), 1))
        self._open = _EMPTY
        self._unanswered = self._renderer.encode(self._renderer.render(self._messages, self._tools))


async def play(
    transcript: Transcript,
    stage: Stage,
    sampling: Sampling,
    seed: int,
    engine: Engine,
    session: Session,
    toolbox: Toolbox | None = None,
) -> StopReason:
    """The toolbox answers a reply that calls a tool, and the session any other."""
    tokens_left = stage.max_episode_tokens or stage.turn_limit * sampling.max_tokens
    seconds_left = stage.max_episode_s
    for turn in range(stage.turn_limit):
        allowed = min(sampling.max_tokens, tokens_left) if stage.max_episode_tokens else sampling.max_tokens
        request = transcript.request(replace(sampling, max_tokens=allowed), _turn_seed(seed, turn))
        (completion,) = await engine.complete(request)
        if (ending := completion.finish_reason) in ("context", "content_filter"):
            return ending
        reply, written = transcript.add_reply(completion)
        tokens_left -= written
        if _cut_by_context(completion, written, allowed):
            return "context"

        if toolbox and reply.tries_a_call:
            started = time.monotonic() - toolbox.waited_s
            acted, results = await _call_tools(toolbox, transcript.turns[-1], reply, turn)
            seconds_left -= time.monotonic() - toolbox.waited_s - started
        elif toolbox and session.tools_replace_step:
            acted, results = transcript.turns[-1], []
        else:
            step = await session.step(reply.content)
            seconds_left -= step.seconds
            acted = replace(transcript.turns[-1], action=step.action)
            results = [] if step.observation is None else [Turn(role="user", content=step.observation)]
        transcript.add_results(acted, results)
        if not results:
            return "submitted"
        if stage.max_episode_tokens and tokens_left <= 0:
            return "max_tokens"
        if seconds_left <= 0:
            return "time_limit"
    return "max_turns"


async def _call_tools(toolbox: Toolbox, said: Turn, reply: Reply, turn: int) -> tuple[Turn, list[Turn]]:
    """The reply's turn with its calls, and the turns that answer them."""
    # A call that was cut off may be half a command. Without a call to answer, no template takes a result.
    if said.finish_reason != "stop" or not (asked := reply.tool_calls):
        return said, [Turn(role="user", content=BROKEN_CALL, mistake="broken_call")]
    calls, results = [], []
    for position, call in enumerate(map(toolbox.typed, asked)):
        call_id = f"{turn:05}{position:04}"  # some templates insist on nine letters or digits
        calls.append(
            Call(call_id=call_id, name=call.name, arguments=json.dumps(call.arguments, ensure_ascii=False))
        )
        too_many = ToolResult(f"Error: only {MOST_CALLS} calls of one reply are run.", "too_many_calls")
        text, mistake = await toolbox.call(call) if position < MOST_CALLS else too_many
        results.append(Turn(role="tool", content=text, name=call.name, call_id=call_id, mistake=mistake))
    return replace(said, calls=calls, action="\n".join(f"{c.name}({c.arguments})" for c in calls)), results


def _turn_seed(seed: int, turn: int) -> int:
    """Neighbouring samples have neighbouring seeds, so `seed + turn` would repeat another's draws."""
    return number("turn", seed, turn) % SEED_RANGE if turn else seed


def _cut_by_context(reply: Completion, written: int, allowed: int) -> bool:
    """Engines report a full context as `length`, with fewer tokens than were asked for."""
    # Text that is encoded again can take fewer tokens than were sampled. If this margin hides a full
    # context, the next request overflows it.
    enough = allowed if reply.token_ids is not None else allowed / 2
    return reply.finish_reason == "length" and written < enough
