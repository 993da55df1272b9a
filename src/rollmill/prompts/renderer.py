"""Messages and tools to the exact text and tokens that a model sees, through its chat template."""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, Self

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from rapidfuzz.distance import Prefix

from rollmill.core.config.models import Model
from rollmill.core.errors import InputError, suggest
from rollmill.core.text import read_text
from rollmill.prompts.tokenizer_files import NAMED_TOKENS, TokenizerFiles
from rollmill.prompts.tools import Json, reasoning_of, served_message, served_tool


@dataclass(frozen=True)
class ChatFormat:
    template: str
    stop: tuple[str, ...]
    bos: str = ""  # which the tokenizers of this family add to any text


# Stands for the prompt that a chat API renders out of sight. It is in cache keys, so it must never change.
MESSAGES_AS_LINES = (
    r"{% for each in (tools or []) + messages %}{{ each | tojson(sort_keys=true) + '\n' }}{% endfor %}"
)

CHAT_FORMATS = {
    "qwen": ChatFormat(
        "{% for message in messages %}"
        r"{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
        "{% endfor %}"
        r"{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}",
        stop=("<|im_end|>", "<|endoftext|>"),
    ),
    # The newlines are those that MATS-style checkpoints were trained on, not those of Meta's template.
    "llama3": ChatFormat(
        "<|begin_of_text|>{% for message in messages %}"
        r"{{ '<|start_header_id|>' + message['role'] + '<|end_header_id|>\n' }}"
        r"{{ message['content'] + '<|eot_id|>\n' }}"
        "{% endfor %}"
        r"{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n' }}{% endif %}",
        stop=("<|eot_id|>", "<|end_of_text|>"),
        bos="<|begin_of_text|>",
    ),
}


class ChatTemplate:
    """`origin` says where the source came from, for error messages."""

    def __init__(self, source: str, origin: str) -> None:
        self.source, self.origin = source, origin
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        try:
            self._tree = environment.parse(source)
            self._compiled = environment.from_string(self._tree)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"{origin}, line {error.lineno}: not a Jinja template: {error.message}"
            ) from None
        except (RecursionError, SyntaxError):
            raise InputError(f"{origin}: the template is nested too deeply to compile.") from None

    @cached_property
    def variables(self) -> set[str]:
        """The names that the template reads from outside."""
        return meta.find_undeclared_variables(self._tree)

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None,
        add_generation_prompt: bool,
        arguments: Mapping[str, Any],
        now: datetime,
    ) -> str:
        try:
            return self._compiled.render(
                {"documents": None, **arguments},
                messages=messages,
                tools=tools,
                add_generation_prompt=add_generation_prompt,
                strftime_now=lambda layout: now.strftime(layout),
            )
        except Exception as error:  # a template is a program, and may fail in any way
            roles = ", ".join(str(message.get("role")) for message in messages[:8])
            raise InputError(f"{self.origin} cannot render these messages ({roles}): {error}") from None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for trainers, and prints its body unchanged."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


# What a template gets when it asks for today. The real date would change every cache key at midnight.
# This one is what Llama 3's templates print when they have no clock.
PINNED_DATE = datetime(2024, 7, 26)

_REPLY_MARK = "\ue000reply\ue000"
_RESULT_MARK = "rollmill0result"  # plain, since a template may print it as JSON
_CALL_MARK = "rollmill0call"
_OPEN_TAG = re.compile(r"<[^<>]*\Z")
_LAST_TAGS = re.compile(r"(?:(<[^<>]+>)\s*)?(<[^<>]+>)\Z")
_LONGEST_CLOSER_TOKENS = 32


class Renderer:
    """`folder` holds the tokenizer's files. Without one, text can be rendered but not encoded."""

    def __init__(self, model: Model, folder: str | None) -> None:
        self.stop: tuple[str, ...] = CHAT_FORMATS[model.chat_format].stop if model.chat_format else ()
        self._files = TokenizerFiles(Path(folder)) if folder else None
        self._templates = self._load_templates(model)
        self._now = PINNED_DATE
        variables = set().union(*(template.variables for template in self._templates.values()))
        self.prints_date = "strftime_now" in variables
        self._special_tokens = self._files.special_tokens(variables) if self._files else {}
        if not self._files and (needed := sorted(variables & NAMED_TOKENS)):
            raise InputError(f"{model.chat_template} uses {needed[0]}. Name the tokenizer with `model`.")
        self.template_kwargs: Json = model.chat_template_kwargs
        if not model.is_chat and (unread := sorted(self.template_kwargs.keys() - variables)):
            known = variables - NAMED_TOKENS - {"messages", "tools", "add_generation_prompt", "strftime_now"}
            raise InputError(
                f"chat_template_kwargs: {self.template().origin} does not read `{unread[0]}`. "
                + (suggest(unread[0], known) if known else "It takes no arguments.")
            )

    @property
    def has_tokenizer(self) -> bool:
        return self._files is not None

    @property
    def files(self) -> TokenizerFiles:
        if self._files is None:
            raise InputError("Token ids need a tokenizer. Name one with the model's `model` key.")
        return self._files

    def template(self, *, with_tools: bool = False) -> ChatTemplate:
        return self._templates["tool_use" if with_tools and "tool_use" in self._templates else "default"]

    def at(self, now: datetime) -> Self:
        """The same renderer with another date, for comparing with programs that read the clock."""
        dated = copy.copy(self)
        dated._now = now
        return dated

    def given(self, template_kwargs: Json | None) -> Self:
        """The same renderer with a row's own arguments too. A table fills another row's with nulls."""
        own = {name: value for name, value in (template_kwargs or {}).items() if value is not None}
        if own.items() <= self.template_kwargs.items():
            return self
        changed = copy.copy(self)
        changed.template_kwargs = {**self.template_kwargs, **own}
        return changed

    def render(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] | None = None,
        *,
        add_generation_prompt: bool = True,
    ) -> str:
        """Tool specs, tool calls and content parts are first put in the shape that a server gives them."""
        return self.template(with_tools=bool(tools)).render(
            [served_message(message, keep_parts=self.reads_parts) for message in messages],
            [served_tool(tool) for tool in tools] if tools else None,
            add_generation_prompt,
            {**self._special_tokens, **self.template_kwargs},
            self._now,
        )

    def require_calls_shown(self, messages: Sequence[Json], tools: Sequence[Json] | None) -> None:
        """Many templates print only a message's text, and some only its first call."""
        if not (count := sum(len(each.get("tool_calls", ())) for each in messages)):
            return
        marked = copy.deepcopy(messages)
        for number, call in enumerate(call for each in marked for call in each.get("tool_calls", ())):
            call["function"]["name"] = f"{_CALL_MARK}{number}x"
        text = self.render(marked, tools)
        if lost := sum(f"{_CALL_MARK}{number}x" not in text for number in range(count)):
            raise InputError(
                f"{self.template(with_tools=bool(tools)).origin} leaves out {lost} of this conversation's "
                f"{count} tool calls. Use another model, or a `chat_template` for tools."
            )

    def encode(self, text: str) -> list[int]:
        """Adds no special token: the template has written them all."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        encodings = self.files.tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.files.tokenizer.decode(list(ids), skip_special_tokens=False))

    @property
    def has_template(self) -> bool:
        """False where the model's own is out of sight, as behind a chat API."""
        return self.template().source != MESSAGES_AS_LINES

    @property
    def has_channels(self) -> bool:
        """As gpt-oss's template has. It refuses a reply that is not in its parts."""
        return "<|channel|>" in self.template().source

    def is_as_sampled(self, messages: Sequence[Json], tools: Sequence[Json] | None) -> bool:
        """Whether this is one whole reply, rather than parts that only the template can put together."""
        if tools or len(messages) != 1 or messages[0].keys() != {"role", "content"}:
            return False
        return not self.has_channels or "<|channel|>" in messages[0]["content"]

    def continuation(
        self, prompt: Sequence[Json], messages: Sequence[Json], tools: Sequence[Json] | None
    ) -> str:
        """The text that follows a rendered prompt, through the end of the last message's turn."""
        if self.is_as_sampled(messages, tools):
            return f"{messages[0]['content']}{self.reply_ending}"
        before, whole = (
            self.render(prompt, tools),
            self.render([*prompt, *messages], tools, add_generation_prompt=False),
        )
        shared = Prefix.similarity(before, whole)
        if len(prompt) > 1 and shared < len(self.render(prompt, tools, add_generation_prompt=False)):
            # The template has rewritten earlier turns, as gpt-oss's drops their reasoning.
            return self.continuation([{"role": "user", "content": "?"}], messages, tools)
        if shared < len(before) and (tag := _OPEN_TAG.search(before, max(shared - 40, 0), shared)):
            shared = tag.start()  # they part inside a tag
        return whole[shared:].rstrip()

    def defuse(self, text: str) -> str:
        """Outside text, such as a tool's output, with a space in each mark that could forge a turn."""
        return self._marks.sub(lambda mark: f"{mark[0][0]} {mark[0][1:]}", text)

    def bridge(
        self,
        history: Sequence[Json],
        reply_ids: Sequence[int],
        new_messages: Sequence[Json],
        tools: Sequence[Json] | None = None,
        *,
        has_end_token: bool = False,
    ) -> list[int] | None:
        """The ids that lead from a sampled reply to the next generation prompt.

        `history` ends with the assistant's text that was sampled as `reply_ids`. A reply that did not
        close its turn is closed. None where the template rewrites earlier turns and cannot be extended.
        """
        find = self._after_calls if history[-1].get("tool_calls") else self._after_text
        prompt, whole = self.render(history[:-1], tools), self.render([*history, *new_messages], tools)
        if (
            not whole.startswith(prompt)
            or (tail := find(history, new_messages, tools, prompt, whole)) is None
        ):
            return None
        ids = self.encode(tail)
        if (written := self._sampled_closer_length(reply_ids, ids)) or not has_end_token:
            return ids[written:]
        # The model chose another end token, as Llama 3.1 ends a call with <|eom_id|>. That may stand for the
        # template's own, but not for a token that opens the next turn.
        closer = self.encode(self.reply_ending)
        return ids[len(closer) :] if closer and ids[: len(closer)] == closer else None

    def ends_beyond(self, ids: Sequence[int], text: str) -> bool:
        """Whether a reply's ids end with a special token that its text leaves out."""
        return bool(ids) and ids[-1] in self._added_ids and not text.rstrip().endswith(self.decode(ids[-1:]))

    def turn_opener(self, reply: Json, tools: Sequence[Json] | None) -> list[int]:
        """Where no token closes a turn, as in GLM's template, a model stops by opening the next one."""
        asked = {"role": "user", "content": "?"}
        if calls := reply.get("tool_calls"):
            result = {"role": "tool", "tool_call_id": calls[0].get("id"), "content": "?"}
            closed = self.render([asked, reply], tools, add_generation_prompt=False)
            following = self.render([asked, reply, result], tools).partition(closed)[2]
        else:
            marked = {"role": "assistant", "content": _REPLY_MARK}
            following = self.render([asked, marked, asked], tools).partition(_REPLY_MARK)[2]
        return [token for token in self.encode(following)[:1] if token in self._added_ids]

    @cached_property
    def reply_ending(self) -> str:
        """What the template closes a last reply with, such as `<|im_end|>`."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY_MARK}]
        return self.render(turns, add_generation_prompt=False).partition(_REPLY_MARK)[2].rstrip()

    @cached_property
    def reads_parts(self) -> bool:
        """Whether the template itself takes content as a list of parts."""
        message = {"role": "user", "content": [{"type": "text", "text": _REPLY_MARK}]}
        try:  # one that prints the list instead would escape the mark
            return _REPLY_MARK in self.template().render(
                [message], None, True, {**self._special_tokens, **self.template_kwargs}, self._now
            )
        except InputError:
            return False

    def _after_text(
        self,
        history: Sequence[Json],
        new: Sequence[Json],
        tools: Sequence[Json] | None,
        prompt: str,
        whole: str,
    ) -> str | None:
        *earlier, reply = history
        marked = self.render([*earlier, {"role": "assistant", "content": _REPLY_MARK}, *new], tools)
        _, found, tail = marked.partition(_REPLY_MARK)
        if not (found and whole.endswith(tail)) or reasoning_of(reply):
            return None
        # Many templates trim a reply. That alone is no reason to give up the sampled tokens.
        return (
            tail if whole[len(prompt) : len(whole) - len(tail)].strip() == reply["content"].strip() else None
        )

    def _after_calls(
        self,
        history: Sequence[Json],
        new: Sequence[Json],
        tools: Sequence[Json] | None,
        prompt: str,
        whole: str,
    ) -> str | None:
        """The template may space a call otherwise than the model, so only its last tag and the rest count."""
        marked = self.render([*history, {**new[0], "content": _RESULT_MARK}], tools)
        # Some templates end a conversation with another token than they end a turn with.
        closers = _LAST_TAGS.search(self.continuation(history[:-1], history[-1:], tools))
        for closer in filter(None, reversed(closers.groups() if closers else ())):
            if (start := marked.rfind(closer, len(prompt), marked.rfind(_RESULT_MARK))) >= 0:
                return whole[start:] if whole[:start] == marked[:start] else None
        return None

    @cached_property
    def _marks(self) -> re.Pattern[str]:
        added = self.files.tokenizer.get_added_tokens_decoder().values() if self._files else ()
        own = [token.content for token in added if len(token.content) > 2 and token.content[0] in "<["]
        return re.compile("|".join([r"<\|[\w-]{1,40}\|>|</?tool_(?:response|call)>", *map(re.escape, own)]))

    def _sampled_closer_length(self, reply_ids: Sequence[int], tail_ids: list[int]) -> int:
        """How many of the tail's first ids the model already wrote to end its turn."""
        ending = "".join(self.decode(reply_ids[-_LONGEST_CLOSER_TOKENS:]).split())
        for length in range(min(len(tail_ids), _LONGEST_CLOSER_TOKENS), 0, -1):
            closer = self.decode(tail_ids[:length]).lstrip()
            is_whole = closer in self.stop or tail_ids[length - 1] in self._added_ids
            if is_whole and ending.endswith("".join(closer.split())):
                return length
        return 0

    @cached_property
    def _added_ids(self) -> set[int]:
        added = self.files.tokenizer.get_added_tokens_decoder()
        return {token_id for token_id, token in added.items() if token.content.strip()}

    def _load_templates(self, model: Model) -> dict[str, ChatTemplate]:
        if model.is_chat or not (model.has_template or self._files):
            return {"default": ChatTemplate(MESSAGES_AS_LINES, "The format of bare messages")}
        if model.chat_template:
            return {"default": ChatTemplate(read_text(model.chat_template), str(model.chat_template))}
        if model.chat_format:
            source = CHAT_FORMATS[model.chat_format].template
            return {"default": ChatTemplate(source, f"The {model.chat_format} chat format")}
        sources = self._files.chat_templates() if self._files else {}
        if "default" not in sources:
            raise InputError(
                f"{model.model or 'The model'} has no chat template; it may be a base model. Use its "
                "instruct version, or set `chat_template: FILE.jinja` or `chat_format: qwen` (or `llama3`)."
            )
        return {
            name: ChatTemplate(sources[name], f"The chat template of {model.model}")
            for name in ("default", "tool_use")
            if name in sources
        }
