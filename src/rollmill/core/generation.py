"""What is asked of a model, and what comes back: a completion, or a many-turn episode."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

import msgspec

# "context" means that the prompt alone overflowed the model's context, so nothing was sampled.
# "content_filter" means that a chat API refused the prompt or withheld the reply.
FinishReason = Literal["stop", "length", "context", "content_filter"]
NO_REPLY = ("context", "content_filter")


class Message(TypedDict):
    role: str
    content: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """What shapes a sample. Engines set every other knob to neutral, whatever the model prefers."""

    temperature: float
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    max_tokens: int
    stop: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Request:
    """Asks for `n` completions, of which the i-th is drawn with `seed + i`."""

    prompt: str | list[int]  # fully rendered: an engine adds no special token
    sampling: Sampling
    seed: int
    n: int = 1
    # For engines that cannot use the rendered prompt.
    messages: Sequence[Mapping[str, Any]] = ()  # what it was rendered from. A call's arguments are a mapping
    tools: Sequence[Mapping[str, Any]] = ()  # in the nested form


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    text: str  # without the stop token or string
    finish_reason: FinishReason
    token_ids: list[int] | None = None  # with the stop token or string; None if the server gives none
    logprobs: list[float] | None = None  # of each sampled token, before temperature and truncation
    prompt_tokens: int | None = None
    completion_tokens: int | None = None  # as a server that gives no ids counted them
    cached_tokens: int | None = field(
        default=None, compare=False
    )  # of the prompt; 0 if a server does not say
    context_length: int | None = None  # under which it was drawn, if it ran out of tokens; 0 if not known
    room: dict[str, Any] | None = None  # only in old caches, for `store.legacy`

    @property
    def length(self) -> int | None:
        """In tokens."""
        return self.completion_tokens if self.token_ids is None else len(self.token_ids)

    @property
    def cached_share(self) -> float | None:
        is_counted = self.cached_tokens is not None
        return (self.cached_tokens or 0) / self.prompt_tokens if is_counted and self.prompt_tokens else None


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelFiles:
    """A configured model after fetching: everything a job needs without a network."""

    folder: str | None  # None for a server in a bare chat format that names no tokenizer
    adapter: str | None = None
    fingerprint: str  # equal only for equal weights
    factored: tuple[str, str] | None = None  # trained weights again, as a base model and an adapter on it

    @property
    def loaded(self) -> tuple[str | None, str | None]:
        """The model that an engine loads, and the adapter that it applies."""
        return self.factored or (self.folder, self.adapter)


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
    answer: str | None  # a patch, the final SQL or a session's state, from `pack_answer`
    context_length: int | None = None  # under which it was drawn, if it ran out of tokens; 0 if not known
    room: dict[str, Any] | None = None  # only in old caches, for `store.legacy`
    asked: dict[str, str] | None = None  # the identity of each model that its session asked, by name
    usage: tuple[int, int] | None = None  # the tokens read and written, where there are no segments to count
    cached_share: float | None = field(default=None, compare=False)  # of the prompt tokens of all its turns


_JSON_MARK = "\x1e"  # as in RFC 7464


def pack_answer(answer: object) -> str | None:
    """A session's answer as it is stored: text as it is, and any other value as marked JSON."""
    if answer is None or (isinstance(answer, str) and not answer.startswith(_JSON_MARK)):
        return answer
    return _JSON_MARK + msgspec.json.encode(answer).decode()


def unpack_answer(stored: str | None) -> Any:
    return msgspec.json.decode(stored[1:]) if stored and stored.startswith(_JSON_MARK) else stored
