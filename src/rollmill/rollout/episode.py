"""The episode loop of every environment: sample a reply, run it, show the result, and again."""

import json
import time
from dataclasses import replace

from rollmill.core.config.stages import Stage
from rollmill.core.episode import Call, StopReason, Turn
from rollmill.core.generation import Completion, Sampling
from rollmill.core.ids import number
from rollmill.engines.protocol import Engine
from rollmill.environments.base import Session
from rollmill.environments.toolbox import Toolbox, ToolResult
from rollmill.prompts.replies import Reply
from rollmill.rollout.transcript import Transcript

SEED_RANGE = 2**31  # some servers hold a seed in 32 signed bits
MOST_CALLS = 16  # in one reply
BROKEN_CALL = (
    "Error: your tool call could not be read, so nothing was run. Write it whole and in the format that you "
    "were shown, with valid JSON wherever that asks for it."
)


async def play(
    transcript: Transcript,
    stage: Stage,
    sampling: Sampling,
    seed: int,
    engine: Engine,
    world: Session | Toolbox,
) -> StopReason:
    """A session reads each reply as text. A toolbox runs its calls, and a reply with none is the last."""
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

        if isinstance(world, Toolbox):
            started = time.monotonic()
            acted, results = await _call_tools(world, transcript.turns[-1], reply, turn)
            seconds_left -= time.monotonic() - started
        else:
            step = await world.step(reply.content)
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
    if not reply.tries_a_call:
        return said, []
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
