"""Requests to `/v1/completions` and its answers, as bytes."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

from rollmill.core.generation import Completion, FinishReason, Request

# A server fills any field that a request leaves out from the model's own generation config.
_NEUTRAL = {
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "add_special_tokens": False,
    # Otherwise a stop string that is a special token never matches, and the text strays from the ids.
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
    "return_token_ids": True,
}
_FINISH_REASONS: dict[str | None, FinishReason] = {"stop": "stop", "eos_token": "stop", "length": "length"}
# The last is vLLM's answer to a prompt that fills the context exactly: it lowers `max_tokens`, then objects.
_OVERFLOW = re.compile(
    r"context (length|size|window)|maximum model length|max_tokens must be at least 1", re.IGNORECASE
)
_BLAMES_REPLY = re.compile(r"(in|for) the completion|'max_tokens'.* is too large|[1-9]\d* output tokens")
_UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
MESSAGE_CHARACTERS = 400


class Fault(Exception):
    """A failure that another attempt may not meet. Its text follows the server's URL in a sentence."""


class _Logprobs(msgspec.Struct, gc=False):
    token_logprobs: list[float | None] | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str
    index: int = 0
    finish_reason: str | None = None
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None


class _Answer(msgspec.Struct, gc=False):
    choices: list[_Choice]
    usage: _Usage | None = None


class _Tokens(msgspec.Struct):
    tokens: list[int]


class _Card(msgspec.Struct):
    id: str


class _Cards(msgspec.Struct):
    data: list[_Card]


_answers = msgspec.json.Decoder(_Answer)


def request_body(request: Request, served_name: str, *, logprobs: bool) -> dict[str, Any]:
    sampling = request.sampling
    return {
        "model": served_name,
        "prompt": request.prompt,
        "n": request.n if sampling.temperature else 1,  # vLLM refuses to repeat a greedy reply
        "seed": request.seed,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or -1,
        "max_tokens": sampling.max_tokens,
        "stop": sampling.stop,
        "logprobs": 0 if logprobs else None,
        **_NEUTRAL,
    }


def read_completions(content: bytes, n: int) -> list[Completion]:
    try:
        answer = _answers.decode(content)
    except _UNREADABLE as error:
        raise Fault(f"sent something other than completions ({error})") from None
    if len(answer.choices) != n:
        raise Fault(f"sent {len(answer.choices)} choices for a request of {n}")
    completions = []
    for choice in sorted(answer.choices, key=lambda choice: choice.index):
        if choice.finish_reason not in _FINISH_REASONS:
            raise Fault(f"ended a reply with the finish reason {choice.finish_reason!r}")
        completions.append(
            Completion(
                text=choice.text,
                finish_reason=_FINISH_REASONS[choice.finish_reason],
                token_ids=choice.token_ids,
                logprobs=_aligned_logprobs(choice),
                prompt_tokens=answer.usage.prompt_tokens if answer.usage else None,
            )
        )
    return completions


def _aligned_logprobs(choice: _Choice) -> list[float] | None:
    """One for each token id, or none at all."""
    given = choice.logprobs.token_logprobs if choice.logprobs else None
    if given is None or choice.token_ids is None or len(given) != len(choice.token_ids) or None in given:
        return None
    return given  # type: ignore[return-value]


def read_tokens(content: bytes) -> list[int] | None:
    """None for another server's route of the same name: llama.cpp's ignores messages and answers nothing."""
    try:
        return msgspec.json.decode(content, type=_Tokens).tokens or None
    except _UNREADABLE:
        return None


def read_names(content: bytes) -> list[str]:
    try:
        return [card.id for card in msgspec.json.decode(content, type=_Cards).data]
    except _UNREADABLE:
        return []


@dataclass(frozen=True)
class Refusal:
    """An answer with an error status."""

    status: int
    message: str
    param: object = None

    @classmethod
    def read(cls, status: int, content: bytes) -> "Refusal":
        text, param = content.decode(errors="replace"), None
        error: object
        try:
            error = msgspec.json.decode(content)
        except _UNREADABLE:
            error = None
        if isinstance(error, dict):
            error = error.get("error") or error.get("detail") or error
        if isinstance(error, dict):
            param, error = error.get("param"), error.get("message")
        return cls(status, error if isinstance(error, str) else text, param)

    @property
    def overflows(self) -> bool:
        blames_length = self.param == "input_tokens" or _OVERFLOW.search(self.message)
        return self.status == 400 and bool(blames_length)

    @property
    def prompt_may_fit(self) -> bool:
        """Older vLLMs refuse a prompt that leaves less than `max_tokens` of room."""
        return self.overflows and bool(_BLAMES_REPLY.search(self.message))

    def __str__(self) -> str:
        words = "".join(c if c.isprintable() else " " for c in self.message[:MESSAGE_CHARACTERS]).split()
        return f"answered {self.status}: {' '.join(words).rstrip('.') or 'no reason given'}"
