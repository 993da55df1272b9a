"""A finished many-turn attempt."""

from dataclasses import dataclass
from typing import Literal

from rollmill.core.generation import Room

StopReason = Literal["submitted", "max_turns", "max_tokens", "time_limit", "context"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Turn:
    """One message after the prompt. The model wrote those of the assistant, the environment the others."""

    role: str
    content: str
    action: str | None = None  # the command or query found in a reply
    finish_reason: str | None = None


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
    room: Room | None = None
