"""A finished many-turn attempt."""

from dataclasses import dataclass
from typing import Any, Literal

StopReason = Literal["submitted", "max_turns", "max_tokens", "time_limit", "context", "content_filter"]
Mistake = Literal["unknown_tool", "bad_arguments", "broken_call", "too_many_calls"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Call:
    """One call of a tool in a reply."""

    call_id: str
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True, slots=True, kw_only=True)
class Turn:
    """One message after the prompt. The model wrote those of the assistant, the environment the others."""

    role: str
    content: str
    action: str | None = None  # the command or query found in a reply
    finish_reason: str | None = None
    calls: list[Call] | None = None  # of a reply
    name: str | None = None  # of the tool that answers
    call_id: str | None = None  # of the call that it answers
    mistake: Mistake | None = None  # of the model's, which this turn points out


@dataclass(frozen=True, slots=True, kw_only=True)
class Segment:
    """One training sequence, prompt included. The three lists are equally long."""

    token_ids: list[int]
    loss_mask: list[int]  # 1 on the tokens that the model sampled
    logprobs: list[float] | None  # 0.0 where the mask is 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Episode:
    turns: list[Turn]
    segments: list[Segment]  # more than one only where the chat template cannot be extended
    stop_reason: StopReason
    answer: str | None  # a patch or the final SQL
    context_length: int | None = None  # under which it was drawn, if it ran out of tokens; 0 if not known
    room: dict[str, Any] | None = None  # only in old caches, for `store.legacy`
    usage: tuple[int, int] | None = None  # the tokens read and written, where there are no segments to count
