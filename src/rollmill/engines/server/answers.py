"""The body of an answer from `/completions` or `/chat/completions`: its completions, and what it counted."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import msgspec

from rollmill.core.choices import Choice, read_choice
from rollmill.core.generation import Completion, Request
from rollmill.engines.server.transport import Blank, Unusable


@dataclass(frozen=True, slots=True)
class Usage:
    """In tokens. None where the server does not count."""

    input: int | None = None
    output: int | None = None  # of all choices, with any hidden reasoning
    cached: int = 0  # of the input: read from the provider's prompt cache
    cache_written: int = 0  # of the input: written to it


@dataclass(frozen=True, slots=True)
class Answer:
    completions: list[Completion]  # fewer than were asked for, if a chat API ignores `n`
    usage: Usage
    unknown_reasons: set[str]
    is_from_ollama: bool


class _Details(msgspec.Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    prompt_cache_hit_tokens: int | None = None  # DeepSeek's
    cache_read_input_tokens: int | None = None  # these two are Anthropic's
    cache_creation_input_tokens: int | None = None


class _Body(msgspec.Struct):
    choices: Any = None
    usage: Any = None
    system_fingerprint: Any = None


class _Logprobs(msgspec.Struct, gc=False):
    token_logprobs: list[float | None] | None = None


class _Tokens(msgspec.Struct, gc=False):
    index: int = 0
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None


def read_answer(content: bytes, request: Request, *, is_chat: bool, trust_blanks: bool = False) -> Answer:
    try:
        body = _decoded(content)
        tokens = msgspec.convert(body.choices, list[_Tokens])
        choices = [read_choice(each, request.sampling.stop if is_chat else ()) for each in body.choices]
    except (ValueError, RecursionError) as error:
        raise Unusable(f"sent something other than completions ({error})") from None
    if not (1 if is_chat else request.n) <= len(choices) <= request.n:
        raise Unusable(f"sent {len(choices)} choices for a request of {request.n}")
    usage = _usage(body)
    shares = _shares(usage.output, choices) if is_chat and usage.output else [None] * len(choices)
    completions = []
    for own, choice, share in sorted(zip(tokens, choices, shares, strict=True), key=lambda row: row[0].index):
        if choice.failure:
            raise Unusable(f"gave no reply: {choice.failure}")
        if not choice.text and choice.finish_reason == "stop":
            _doubt_blank(own, usage, is_alone=is_chat or len(choices) == 1, trust=trust_blanks)
        has_ids = not (is_chat or choice.finish_reason == "content_filter")
        completions.append(
            Completion(
                text=choice.text,
                finish_reason=choice.finish_reason,
                token_ids=own.token_ids if has_ids else None,
                logprobs=_aligned_logprobs(own) if has_ids else None,
                prompt_tokens=usage.input,
                completion_tokens=share,
                cached_tokens=usage.cached,
            )
        )
    unknown = {choice.unknown_reason for choice in choices if choice.unknown_reason}
    return Answer(completions, usage, unknown, body.system_fingerprint == "fp_ollama")


def read_usage(content: bytes) -> Usage:
    """It is billed even if the rest of the answer is of no use."""
    try:
        return _usage(_decoded(content))
    except (ValueError, RecursionError):
        return Usage()


def _decoded(content: bytes) -> _Body:
    try:
        return msgspec.json.decode(content, type=_Body)
    except ValueError:  # strict JSON has no NaN and no half of a character, and a model can give both
        return msgspec.convert(json.loads(content.decode(errors="replace")), _Body)


def _usage(body: _Body) -> Usage:
    given = _Usage()
    with suppress(msgspec.ValidationError):
        given = msgspec.convert(body.usage or {}, _Usage, strict=False)
    details, read, output = (
        given.prompt_tokens_details or _Details(),
        given.prompt_tokens,
        given.completion_tokens,
    )
    if read is None:
        return Usage(None, output)
    cached = details.cached_tokens or given.cache_read_input_tokens or given.prompt_cache_hit_tokens or 0
    written = details.cache_write_tokens or given.cache_creation_input_tokens or 0
    # OpenAI counts both within the prompt. Anthropic counts them beside it, and gateways do either.
    beside = (given.cache_read_input_tokens or 0) + (given.cache_creation_input_tokens or 0)
    if beside > read or given.total_tokens == read + (output or 0) + cached + written:
        read += cached + written
    if read and given.total_tokens:  # some bill for reasoning that only the total shows
        output = max(output or 0, given.total_tokens - read)
    cached = min(cached, read)  # SGLang has added it up over the choices
    return Usage(read, output, cached, min(written, read - cached))


def _shares(total: int, choices: Sequence[Choice]) -> list[int]:
    """A server counts the tokens of all its choices together."""
    weights = [len(choice.text) + 1 for choice in choices]
    marks = [round(total * so_far / sum(weights)) for so_far in accumulate(weights, initial=0)]
    return [end - start for start, end in pairwise(marks)]


def _doubt_blank(own: _Tokens, usage: Usage, *, is_alone: bool, trust: bool) -> None:
    """A model that ends its turn at once has still sampled a token."""
    counted = usage.output if is_alone or not usage.output else None
    if own.token_ids is not None:
        counted = len(own.token_ids)
    if counted == 0:
        raise Unusable("sent a reply with no text and no tokens")
    if counted is None and not trust:
        raise Blank("sent a reply with no text")


def _aligned_logprobs(own: _Tokens) -> list[float] | None:
    """A finite one for each token id, or none at all."""
    given: Any = own.logprobs.token_logprobs if own.logprobs else None
    if given is None or own.token_ids is None or len(given) != len(own.token_ids) or None in given:
        return None
    return given if math.isfinite(sum(given)) else None
