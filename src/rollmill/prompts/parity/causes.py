"""Where two token sequences part, the likely cause, and its fix."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property

from rollmill.core.errors import InputError
from rollmill.prompts.parity.trace import Conversation
from rollmill.prompts.renderer import Renderer
from rollmill.prompts.tools import in_parts, is_flat, served_tool

CONTEXT_TOKENS = 12


def shared_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    unequal = (position for position, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(unequal, min(len(first), len(second)))


@dataclass(frozen=True)
class Tokens:
    source: str  # who produced them
    ids: list[int]


@dataclass(frozen=True)
class TokenDifference:
    expected: Tokens
    found: Tokens
    decode: Callable[[Sequence[int]], str]

    @cached_property
    def position(self) -> int:
        return shared_prefix_length(self.expected.ids, self.found.ids)

    @cached_property
    def texts(self) -> tuple[str, str]:
        return self.decode(self.expected.ids), self.decode(self.found.ids)

    def describe(self) -> list[str]:
        """Text is shown with `repr`, so that whitespace is visible and control characters are inert."""
        at, sides = self.position, (self.expected, self.found)
        width = max(len(side.source) for side in sides) + 1
        lines = [
            f"First differing token, at position {at:,}, after "
            f"{self.decode(self.expected.ids[max(at - CONTEXT_TOKENS, 0) : at])!r}:"
        ]
        for side in sides:
            rest = side.ids[at : at + CONTEXT_TOKENS]
            shown = (
                f"{self.decode(rest[:1])!r} (id {rest[0]}) in {self.decode(rest)!r}"
                if rest
                else "(ends here)"
            )
            lines.append(f"  {side.source + ':':<{width}} {shown}")
        expected_length, found_length = len(self.expected.ids), len(self.found.ids)
        characters = len(self.texts[1]) - len(self.texts[0])
        lines.append(
            f"Size: {found_length:,} tokens from {self.found.source} against {expected_length:,} "
            f"({found_length - expected_length:+,} tokens, {characters:+,} characters)."
        )
        return lines


_REASONING_MARK = re.compile(r"</?think>|\[/?THINK\]|<\|?channel\|?>")


@dataclass(frozen=True)
class Cause:
    name: str
    fix: str

    def describe(self) -> list[str]:
        return [f"Likely cause: {self.name}.", f"Fix: {self.fix}."]


FLAT_TOOLS = Cause(
    "flat tools; a server renders each spec nested",
    'wrap every tool as {"type": "function", "function": {...}} before it reaches the trainer or renderer',
)
KEY_ORDER = Cause(
    "key order; a server writes a tool's keys in an order of its own",
    "order them as type, function, and inside it name, description, parameters",
)
TOOL_FIELDS = Cause(
    "tool fields; a server fills in `type`, writes a missing description or parameters as null, "
    "and drops unknown keys",
    "give every tool a type, a name, a description and parameters, and nothing else",
)
DOUBLED_BOS = Cause(
    "a doubled BOS; the template writes one and the tokenizer adds another",
    "tokenise rendered text with add_special_tokens=False",
)
MISSING_BOS = Cause(
    "only one side starts with BOS",
    "let the chat template alone write it, and use one template on both sides",
)
DEFAULT_SYSTEM = Cause(
    "a default system prompt that the two sides do not share",
    "send a system message of your own, or use one chat template on both sides",
)
STRIPPED_REASONING = Cause(
    "stripped reasoning; the template shows a turn's thinking block differently once the turn is past",
    "train on each turn as its own sequence, or use a template that keeps reasoning, such as TRL's "
    "*_training.jinja",
)
CONTENT_FORMAT = Cause(
    "content format; vLLM gives this template each text as a list of parts, which it prints differently",
    "serve with --chat-template-content-format string",
)
WHITESPACE = Cause(
    "whitespace that one side trims or adds",
    "strip the messages before rendering, and compare the two templates' line ends",
)
BOUNDARY = Cause(
    "the same text in other tokens; they merge across the start or end of a reply",
    "train on the sampled token ids, not on text that is tokenised again",
)
OTHER_TOKENIZER = Cause(
    "another tokenizer, or another version of transformers loading it",
    "name the tokenizer that the server loaded, and use one version of transformers on both sides",
)
REWRITTEN_TURNS = Cause(
    "the template rewrites earlier turns", "train on each turn as its own sequence, or change the template"
)
OTHER_TEMPLATE = Cause(
    "another chat template", "use one template on both sides; `vllm serve` takes it as --chat-template FILE"
)


def between_programs(difference: TokenDifference, conversation: Conversation, renderer: Renderer) -> Cause:
    """For two programs that were given the same messages."""
    expected, found = difference.texts
    bos = renderer.files.special_id("bos_token")
    counts = [leading_count(side.ids, bos) for side in (difference.expected, difference.found)]
    if counts[0] != counts[1] and max(counts) > 1:
        return DOUBLED_BOS
    if expected == found:
        return OTHER_TOKENIZER
    if renderer.reads_parts:
        with suppress(InputError):
            parted = replace(conversation, messages=[in_parts(each) for each in conversation.messages])
            if parted.encode(renderer.at(datetime.now())) == difference.found.ids:
                return CONTENT_FORMAT
    if counts[0] != counts[1] and difference.expected.ids[counts[0] :] == difference.found.ids[counts[1] :]:
        return MISSING_BOS
    if expected.split() == found.split():
        return WHITESPACE
    if conversation.tools and sorted(expected) == sorted(found):
        return KEY_ORDER
    if _REASONING_MARK.findall(expected) != _REASONING_MARK.findall(found):
        return STRIPPED_REASONING
    return DEFAULT_SYSTEM if _only_openings_differ(expected, found, conversation) else OTHER_TEMPLATE


def of_tools(conversation: Conversation) -> Cause | None:
    """Why these tools render differently when they are passed on as given."""
    tools = conversation.tools or []
    if any(is_flat(tool) for tool in tools):
        return FLAT_TOOLS
    served = [served_tool(tool) for tool in tools]
    if served != tools:
        return TOOL_FIELDS
    return KEY_ORDER if repr(served) != repr(tools) else None


def between_turns(difference: TokenDifference) -> Cause:
    """For tokens that were kept (`found`) against a later rendering of the same turns (`expected`)."""
    later, kept = difference.texts
    if later.startswith(kept):
        return BOUNDARY
    start = max(difference.position - 4, 0)
    sides = (difference.expected, difference.found)
    if any(_REASONING_MARK.search(difference.decode(side.ids[start : start + 16])) for side in sides):
        return STRIPPED_REASONING
    return WHITESPACE if "".join(later.split()).startswith("".join(kept.split())) else REWRITTEN_TURNS


def leading_count(ids: Sequence[int], token: int | None) -> int:
    return next((position for position, each in enumerate(ids) if each != token), len(ids))


def _only_openings_differ(expected: str, found: str, conversation: Conversation) -> bool:
    first = conversation.messages[0]
    content = first["content"].strip() if isinstance(first.get("content"), str) else ""
    if first["role"] == "system" or not content:
        return False
    # Both end alike from the first message on, and the text before it holds a system turn.
    openings = [text[: text.rfind(content)] for text in (expected, found) if content in text]
    return (
        len(openings) == 2
        and expected[len(openings[0]) :] == found[len(openings[1]) :]
        and any("system" in opening.lower() for opening in openings)
    )
