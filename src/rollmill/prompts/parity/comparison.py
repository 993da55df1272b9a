"""Sends conversations down every path to tokens, a server's too, and collects where the paths disagree."""

import json
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from importlib.util import find_spec
from typing import Any

from rollmill.core.config.models import Model
from rollmill.core.errors import ConfigError, InfrastructureError, InputError
from rollmill.core.progress import say
from rollmill.prompts.parity import causes
from rollmill.prompts.parity.causes import Cause, TokenDifference, Tokens
from rollmill.prompts.parity.trace import Conversation
from rollmill.prompts.renderer import Renderer
from rollmill.prompts.tools import (
    TEMPLATE_KWARGS,
    Json,
    in_parts,
    is_flat,
    reasoning_of,
    served_calls,
    served_message,
    served_tool,
)

AS_SERVED = "apply_chat_template"
AS_GIVEN = "the tools as given"
RENDERERS = "the renderers package"
EXTENSION = "turn-by-turn extension"
SERVER = "the server"

# Posts a body to `/tokenize`. None where the server has no such route.
Tokenize = Callable[[dict[str, Any]], Awaitable[list[int] | None]]


@dataclass(frozen=True)
class Mismatch:
    conversation: str
    details: list[str]
    cause: Cause


@dataclass
class Report:
    """For each path that was tried, an entry a conversation: None where it gave rollmill's tokens."""

    outcomes: dict[str, list[Mismatch | None]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def agrees(self) -> bool:
        return not any(any(outcomes) for outcomes in self.outcomes.values())

    def describe(self) -> Iterator[str]:
        """Shows one example of each cause on each path."""
        for path, outcomes in self.outcomes.items():
            mismatches = [outcome for outcome in outcomes if outcome]
            if not mismatches:
                yield f"same     {path}: {len(outcomes):,} of {len(outcomes):,} conversations"
            for cause in dict.fromkeys(mismatch.cause for mismatch in mismatches):
                alike = [mismatch for mismatch in mismatches if mismatch.cause == cause]
                first = alike[0]
                yield f"DIFFERS  {path}: {len(alike):,} of {len(outcomes):,}, first at {first.conversation}"
                yield from (f"    {line}" for line in (*first.details, *cause.describe()))
        yield from (f"Note: {note}" for note in self.notes)
        yield "Every path gives the same tokens." if self.agrees else "The paths give different tokens."


class ParityCheck:
    """`family` names a renderer of the renderers package. By default it goes by the model's name."""

    def __init__(self, model: Model, renderer: Renderer, family: str | None = None) -> None:
        self._model, self._renderer = model, renderer
        self._overridden = bool(model.chat_template or model.chat_format)
        self._why_no_package = "not installed"
        self._package = self._load_package(family)

    async def run(self, conversations: Sequence[Conversation], tokenize: Tokenize | None = None) -> Report:
        report = Report(notes=list(self._notes(conversations, tokenize)))
        for conversation in conversations:
            try:
                outcomes = self._offline(conversation)
            except InputError as error:
                raise InputError(f"{conversation.label}: {error}") from None
            if tokenize:
                outcomes[SERVER] = await self._online(conversation, tokenize)
            for path, outcome in outcomes.items():
                report.outcomes.setdefault(path, []).append(outcome)
        return report

    def _offline(self, conversation: Conversation) -> dict[str, Mismatch | None]:
        renderer = self._renderer.given(conversation.template_kwargs).at(datetime.now())
        tools = conversation.tools
        ours = Tokens("rollmill", conversation.encode(renderer))
        messages = [served_message(each, keep_parts=renderer.reads_parts) for each in conversation.messages]
        options: dict[str, Any] = {"add_generation_prompt": conversation.awaits_reply}

        def through_transformers(turns: list[Json], specs: Sequence[Json] | None) -> Any:
            template = renderer.template().source if self._overridden else None
            arguments = {**renderer.template_kwargs, **options}
            return renderer.files.reference.apply_chat_template(
                turns, tools=specs, chat_template=template, return_dict=False, **arguments
            )

        def compared(path: str, tokens: Callable[[], Sequence[int]]) -> Mismatch | None:
            blame = causes.of_tools(conversation) if path != AS_SERVED else None
            try:
                found = Tokens(path, list(tokens()))
            except Exception as error:  # another project's code, on input that we could render
                return Mismatch(conversation.label, [f"It fails: {error!r}"], blame or causes.OTHER_TEMPLATE)
            if found.ids == ours.ids:
                return None
            difference = TokenDifference(ours, found, renderer.decode)
            cause = blame or causes.between_programs(difference, conversation, renderer)
            return Mismatch(conversation.label, difference.describe(), cause)

        served = [served_tool(tool) for tool in tools] if tools else None
        parted = [in_parts(each) for each in messages] if renderer.reads_parts else messages
        outcomes = {AS_SERVED: compared(AS_SERVED, lambda: through_transformers(parted, served))}
        if tools:
            outcomes[AS_GIVEN] = compared(AS_GIVEN, lambda: through_transformers(messages, tools))
        if (package := self._package) and not renderer.template_kwargs:
            outcomes[RENDERERS] = compared(
                RENDERERS, lambda: package.render_ids(messages, tools=tools, **options)
            )
        if any(message["role"] == "assistant" for message in messages):
            found = extension_difference(renderer, conversation)
            outcomes[EXTENSION] = (
                Mismatch(conversation.label, found.describe(), causes.between_turns(found)) if found else None
            )
        return outcomes

    async def _online(self, conversation: Conversation, tokenize: Tokenize) -> Mismatch | None:
        renderer = self._renderer.given(conversation.template_kwargs)
        conversation = replace(conversation, template_kwargs=renderer.template_kwargs)
        if not (served := await served_tokens(conversation, tokenize)):
            raise InputError("--url: that server has no /tokenize route for messages, as vLLM's has.")
        if not (difference := server_difference(renderer, conversation, served)):
            return None
        cause = await server_cause(difference, renderer, conversation, tokenize)
        return Mismatch(conversation.label, difference.describe(), cause)

    def _load_package(self, family: str | None) -> Any:
        if find_spec("renderers") is None:
            if family:
                raise InputError("--renderer needs the renderers package: pip install renderers")
            return None
        import renderers
        from renderers.configs import config_from_name

        tokenizer = self._renderer.files.reference
        tokenizer.name_or_path = self._model.model
        if self._overridden:
            tokenizer.chat_template = self._renderer.template().source
        try:
            chosen = config_from_name(family or ("default" if self._overridden else "auto"))
            return renderers.create_renderer(tokenizer, chosen)
        except Exception as error:  # it asserts, among other things, that the family's tokens exist
            if family:
                raise InputError(f"--renderer: '{family}' cannot render this model: {error}") from None
            self._why_no_package = f"it cannot render this model: {error}"
            return None

    def _notes(self, conversations: Sequence[Conversation], tokenize: Tokenize | None) -> Iterator[str]:
        renderer = self._renderer
        untried = {f"{SERVER} (give --url)": tokenize, f"{RENDERERS} ({self._why_no_package})": self._package}
        if names := [name for name, available in untried.items() if not available]:
            yield f"not tried: {', '.join(names)}."
        if (
            any(each.tools for each in conversations)
            and "tools" not in renderer.template(with_tools=True).variables
        ):
            yield "this chat template never shows tools, so the model will not see them."
        if self._package and any(renderer.template_kwargs or each.template_kwargs for each in conversations):
            yield f"{RENDERERS} was not tried on conversations with {TEMPLATE_KWARGS}."
        if renderer.prints_date:
            yield "this chat template prints the date. It was compared with today's; sampling pins it."
        opening = renderer.encode(renderer.render([{"role": "user", "content": "?"}]))
        written = causes.leading_count(opening, renderer.files.special_id("bos_token"))
        if written > 1:
            yield "this chat template itself writes a doubled BOS."
        elif written and renderer.files.added_opening:
            yield "the template writes BOS and the tokenizer adds one. Encode with add_special_tokens=False."


def extension_difference(renderer: Renderer, conversation: Conversation) -> TokenDifference | None:
    """The first place where rendering again does not reproduce a reply's prompt, and the reply as sampled."""
    messages = conversation.messages
    replies = [
        position
        for position in range(1, len(messages))
        if messages[position]["role"] == "assistant" != messages[position - 1]["role"]
    ]
    for start, end in zip(replies, [*replies[1:], len(messages)], strict=False):
        so_far = Conversation(conversation.label, messages[:end], conversation.tools)
        whole = so_far.encode(renderer)
        kept = renderer.encode(renderer.render(messages[:start], so_far.tools))
        bridge = None
        if so_far.awaits_reply:
            reply_ids = renderer.encode(_sampled_text(renderer, messages[: start + 1], so_far.tools))
            kept += reply_ids
            if _is_plain_text(messages[start]):
                bridge = renderer.bridge(
                    messages[: start + 1], reply_ids, messages[start + 1 : end], so_far.tools
                )
        kept += bridge or []
        if kept != (whole if bridge else whole[: len(kept)]):
            return TokenDifference(
                Tokens("rendering again", whole), Tokens("extension", kept), renderer.decode
            )
    return None


def _sampled_text(renderer: Renderer, history: Sequence[Json], tools: list[Json] | None) -> str:
    """What the model wrote for the last message, as far as a trace can tell."""
    reply = history[-1]
    if _is_plain_text(reply):
        return str(reply["content"])
    if not reasoning_of(reply):
        return ""  # how it spelt a tool call is not recorded
    closed = renderer.render(history, tools, add_generation_prompt=False).rstrip()
    prompt = renderer.render(history[:-1], tools)
    return closed[len(prompt) :].removesuffix(renderer.reply_ending) if closed.startswith(prompt) else ""


def _is_plain_text(reply: Json) -> bool:
    return isinstance(reply.get("content"), str) and not reply.get("tool_calls") and not reasoning_of(reply)


async def check_server(
    key: str, model: Model, renderer: Renderer, conversations: Sequence[Sequence[Json]], tokenize: Tokenize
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
    key: str, model: Model, renderer: Renderer, conversations: Sequence[Sequence[Json]], tokenize: Tokenize
) -> None:
    for messages in conversations:
        conversation = Conversation(key, [*messages], template_kwargs=renderer.template_kwargs)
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
    if conversation.template_kwargs:
        body[TEMPLATE_KWARGS] = conversation.template_kwargs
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
