"""Compares our tokens with those of a live server's `/tokenize`."""

import json
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime, timedelta
from typing import Any

from rollmill.core.config.models import Model
from rollmill.core.errors import ConfigError, InfrastructureError
from rollmill.core.generation import Message
from rollmill.core.progress import say
from rollmill.prompts.parity import causes
from rollmill.prompts.parity.causes import Cause, TokenDifference, Tokens
from rollmill.prompts.parity.trace import Conversation
from rollmill.prompts.renderer import Renderer
from rollmill.prompts.tools import Json, is_flat, reasoning_of, served_calls, served_tool

# Posts a body to `/tokenize`. None where the server has no such route.
Tokenize = Callable[[dict[str, Any]], Awaitable[list[int] | None]]


async def check_server(
    key: str, model: Model, renderer: Renderer, conversations: Sequence[list[Message]], tokenize: Tokenize
) -> None:
    """Raises unless the server renders these prompts as we do, or the model's template is overridden.

    `key` is the model's place in the configuration, such as `models.coder`.
    """
    try:
        if renderer.has_tokenizer:
            await _compare(key, model, renderer, conversations, tokenize)
    except InfrastructureError as error:  # a gateway may refuse this route and still serve completions
        say(f"Warning: {key}: parity with the server was not checked, as /tokenize failed: {error}")


async def _compare(
    key: str, model: Model, renderer: Renderer, conversations: Sequence[list[Message]], tokenize: Tokenize
) -> None:
    for messages in conversations:
        conversation = Conversation(key, [*messages])
        if model.chat_template or model.chat_format:
            if difference := await _tokenizer_difference(renderer, conversation, tokenize):
                heading = f"Warning: {key}: the server tokenises the same text differently."
                say("\n  ".join([heading, *difference.describe(), *causes.OTHER_TOKENIZER.describe()]))
                return
        elif not (served := await served_tokens(conversation, tokenize)):
            say(f"Warning: {key}: the server cannot tokenise messages, so parity with it was not checked.")
            return
        elif difference := server_difference(renderer, conversation, served):
            cause = await server_cause(difference, renderer, conversation, tokenize)
            lines = [
                f"{key}: parity failed: the server renders a prompt differently, so nothing was sampled.",
                *difference.describe(),
                *cause.describe(),
                f"To sample with a template that the server does not use, set {key}.chat_template.",
            ]
            raise ConfigError("\n  ".join(lines))


async def served_tokens(conversation: Conversation, tokenize: Tokenize) -> list[int] | None:
    body: dict[str, Any] = {
        "messages": [_on_the_wire(message) for message in conversation.messages],
        "add_generation_prompt": conversation.awaits_reply,
    }
    if conversation.tools:  # a server refuses flat specs, but nested ones are its own to rewrite
        body["tools"] = [served_tool(tool) if is_flat(tool) else tool for tool in conversation.tools]
    return await tokenize(body)


def server_difference(
    renderer: Renderer, conversation: Conversation, served: list[int]
) -> TokenDifference | None:
    """A template may print the date, which in the server's time zone may be a day off ours."""
    candidates = [
        conversation.encode(renderer.at(datetime.now() + timedelta(days)))
        for days in ((0, -1, 1) if renderer.prints_date else (0,))
    ]
    if served in candidates:
        return None
    return TokenDifference(Tokens("rollmill", candidates[0]), Tokens("the server", served), renderer.decode)


async def server_cause(
    difference: TokenDifference, renderer: Renderer, conversation: Conversation, tokenize: Tokenize
) -> Cause:
    cause = causes.between_programs(difference, conversation, renderer)
    if cause is causes.OTHER_TEMPLATE and await _tokenizer_difference(renderer, conversation, tokenize):
        return causes.OTHER_TOKENIZER
    return cause


async def _tokenizer_difference(
    renderer: Renderer, conversation: Conversation, tokenize: Tokenize
) -> TokenDifference | None:
    text = conversation.render(renderer)
    ours, served = renderer.encode(text), await tokenize({"prompt": text, "add_special_tokens": False})
    if not served or served == ours:
        return None
    return TokenDifference(Tokens("rollmill", ours), Tokens("the server", served), renderer.decode)


def _on_the_wire(message: Json) -> dict[str, Any]:
    """As the OpenAI protocol has it: calls are nested, have an id, and carry their arguments as text."""
    sent = {key: value for key, value in message.items() if value is not None}
    if (reasoning := reasoning_of(message)) is not None:
        sent["reasoning"] = reasoning
    if calls := served_calls(message):
        for number, call in enumerate(calls):
            call.setdefault("id", f"call_{number}")
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        sent["tool_calls"] = calls
    return sent
