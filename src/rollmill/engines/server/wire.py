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
_OVERFLOW = re.compile(
    "|".join(
        [
            "context (length|size|window)",  # vLLM, SGLang and llama.cpp
            "maximum model length",  # vLLM's engine
            r"maximum allowed length \(\d+ tokens",  # SGLang's scheduler
            "max_tokens must be at least 1",  # vLLM, when a prompt fills the context exactly
            "prompt is too long|input token count.* exceeds|maximum prompt length",  # hosted models
        ]
    ),
    re.IGNORECASE,
)
_BLAMES_REPLY = re.compile(r"(in|for) the completion|'max_tokens'.* is too large|[1-9]\d* output tokens")
_CONTEXT_LENGTH = re.compile(r"context length (?:is|of)(?: only)? (\d+)")
_BLAMES_N = re.compile(r"(?<![\w\\])n\b|n_cmpl|number of slots")
# llama.cpp's slots share one context, which the samples in flight can fill between them.
_CROWDED = "Context size has been exceeded"
MOST_STOPS = 4  # that vLLM and OpenAI take in a request
UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
MESSAGE_CHARACTERS = 400


class Fault(Exception):
    """A failure that another attempt may not meet. Its text follows the server's URL in a sentence."""


class Blank(Fault):
    """An empty reply from a server that counts no tokens, so the model may really have written nothing."""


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
    completion_tokens: int | None = None


class _Answer(msgspec.Struct, gc=False):
    choices: list[_Choice]
    usage: _Usage | None = None


class _Envelope(msgspec.Struct):
    choices: object = None
    error: object = None
    kind: object = msgspec.field(name="object", default=None)


class _Tokens(msgspec.Struct):
    tokens: list[int]


class Card(msgspec.Struct):
    """One model of `/v1/models`."""

    id: str
    owned_by: str | None = None
    max_model_len: int | None = None


class _Cards(msgspec.Struct):
    data: list[Card]


class _LlamaSlot(msgspec.Struct):
    n_ctx: int | None = None


class _Settings(msgspec.Struct):
    total_slots: int | None = None
    default_generation_settings: _LlamaSlot | None = None
    max_running_requests: int | None = None


@dataclass(frozen=True)
class Capacity:
    """What a server says of itself."""

    slots: int | None = None  # samples decoded at once
    context_length: int | None = None
    most_n: int | None = None


# By a card's `owned_by`. vLLM has no such route.
SETTINGS_ROUTES = {"llamacpp": "/props", "sglang": "/get_server_info"}
_answers = msgspec.json.Decoder(_Answer)


def request_body(request: Request, served_name: str, *, logprobs: bool) -> dict[str, Any]:
    sampling = request.sampling
    return {
        "model": served_name,
        "prompt": request.prompt,
        "n": request.n,
        "seed": request.seed,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or -1,
        "max_tokens": sampling.max_tokens,
        "stop": sampling.stop[:MOST_STOPS],
        "logprobs": 0 if logprobs else None,
        **_NEUTRAL,
    }


def read_completions(content: bytes, n: int, *, trust_blanks: bool = False) -> list[Completion]:
    try:
        answer = _answers.decode(content)
    except UNREADABLE as error:
        raise Fault(f"sent something other than completions ({error})") from None
    if len(answer.choices) != n:
        raise Fault(f"sent {len(answer.choices)} choices for a request of {n}")
    completions = []
    for choice in sorted(answer.choices, key=lambda choice: choice.index):
        if choice.finish_reason not in _FINISH_REASONS:
            raise Fault(f"ended a reply with the finish reason {choice.finish_reason!r}")
        if not choice.text:
            counted = _tokens_counted(choice, answer)
            if counted == 0:
                raise Fault("sent a reply with no text and no tokens")
            if counted is None and not trust_blanks:
                raise Blank("sent a reply with no text")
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


def holds_only_an_error(content: bytes) -> bool:
    if b'"error"' not in content:  # spares nearly every answer a second parse
        return False
    try:
        envelope = msgspec.json.decode(content, type=_Envelope)
    except UNREADABLE:
        return False
    return not envelope.choices and (bool(envelope.error) or envelope.kind == "error")


def _tokens_counted(choice: _Choice, answer: _Answer) -> int | None:
    """A model that ends its turn at once has still sampled a token."""
    if choice.token_ids is not None:
        return len(choice.token_ids)
    total = answer.usage.completion_tokens if answer.usage else None
    return total if total == 0 or len(answer.choices) == 1 else None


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
    except UNREADABLE:
        return None


def read_cards(content: bytes) -> list[Card]:
    try:
        return msgspec.json.decode(content, type=_Cards).data
    except UNREADABLE:
        return []


def read_capacity(content: bytes) -> Capacity:
    try:
        settings = msgspec.json.decode(content, type=_Settings)
    except UNREADABLE:
        return Capacity()
    if slot := settings.default_generation_settings:
        # llama.cpp refuses an `n` above its slots, and can crash when the prompt of any group overflows.
        return Capacity(settings.total_slots, slot.n_ctx, most_n=1)
    return Capacity(settings.max_running_requests)


@dataclass(frozen=True)
class Refusal:
    """An answer that reports an error."""

    status: int
    message: str
    param: object = None
    code: object = None

    @classmethod
    def read(cls, status: int, content: bytes) -> "Refusal":
        text, param, code = content.decode(errors="replace"), None, None
        error: object
        try:
            error = msgspec.json.decode(content)
        except UNREADABLE:
            error = None
        if isinstance(error, dict):
            error = error.get("error") or error.get("detail") or error
        if isinstance(error, dict):
            param, code, error = error.get("param"), error.get("code"), error.get("message")
        if status == 200 and isinstance(code, int) and 400 <= code < 600:
            status = code
        return cls(status, error if isinstance(error, str) else text, param, code)

    @property
    def overflows(self) -> bool:
        blames_length = (
            self.param == "input_tokens"
            or self.code == "context_length_exceeded"
            or _OVERFLOW.search(self.message)
        )
        return self.status in (400, 413, 422) and bool(blames_length) and not self.crowded

    @property
    def crowded(self) -> bool:
        return _CROWDED in self.message

    @property
    def blames_n(self) -> bool:
        return self.status in (400, 422) and (self.param == "n" or bool(_BLAMES_N.search(self.message)))

    @property
    def context_length(self) -> int | None:
        return int(found[1]) if (found := _CONTEXT_LENGTH.search(self.message)) else None

    @property
    def prompt_may_fit(self) -> bool:
        """SGLang and older vLLMs refuse a prompt that leaves less than `max_tokens` of room."""
        return self.overflows and bool(_BLAMES_REPLY.search(self.message))

    def __str__(self) -> str:
        words = "".join(c if c.isprintable() else " " for c in self.message[:MESSAGE_CHARACTERS]).split()
        return f"answered {self.status}: {' '.join(words).rstrip('.') or 'no reason given'}"
