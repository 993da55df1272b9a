"""One reply as a provider spells it, read alike whether it has just arrived or was stored.

That is a choice of OpenAI's chat or text completions, or a bare message, OpenAI's or Anthropic's.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from rollmill.core.names import unique

Finish = Literal["stop", "length", "content_filter"]
Ending = Finish | Literal["broken_call", "failure"]

# Providers keep coining finish reasons, so these are words within one. The first match counts.
_ENDINGS: dict[Ending, str] = {
    "broken_call": r"(malformed|unexpected|invalid|too_many)_(function|tool)|(tool_use|call)_failed",
    "content_filter": r"filter|refus|safety|sensitive|policy|guardrail|recitation|prohibited|block|spii"
    r"|toxic|moderat",
    "failure": r"error|abort|cancel|fail|time_?out|interrupt|insufficient|unavailable|overload|rate_limit",
    "length": r"length|max_|limit|context|incomplete|unfinished|truncat",
    "stop": r"stop|eos|eog|^end|complete|^(finish(ed)?|done|word)$|normal|success|tool_(call|use)"
    r"|function_call",
}
_CALL_MARK = re.compile(r"<(?=/?tool_call>|function=)")
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Choice:
    content: str = ""  # followed by any tool calls, in the marks that `parse_reply` reads
    reasoning: str = ""
    finish_reason: Finish = "stop"
    failure: str | None = None  # why there is no reply, where the model is not to blame
    unknown_reason: str | None = None  # which does not show that the reply is whole, so it counts as cut off

    @property
    def text(self) -> str:
        """The reasoning and the content as one sample."""
        if not self.reasoning:
            return self.content
        closing = "" if self.finish_reason == "length" and not self.content else "\n</think>\n\n"
        return f"<think>\n{self.reasoning}{closing}{self.content}"


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: Any = None


class _Call(_Function):
    function: _Function | None = None


class _Part(msgspec.Struct):
    type: str | None = None
    text: str | None = None
    thinking: "str | list[_Part] | None" = None
    refusal: str | None = None
    name: str | None = None
    input: Any = None


class _Message(msgspec.Struct):
    content: str | list[_Part] | None = None
    text: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None
    function_call: _Function | None = None


class _Given(_Message):
    message: _Message | None = None
    finish_reason: str | None = None
    native_finish_reason: str | None = None  # OpenRouter's, which calls a malformed call an `error`
    stop_reason: Any = None  # Anthropic's finish reason. Beside one, it is vLLM's stop string or token
    error: Any = None


def ending_of(reason: str) -> Ending | None:
    """What a finish reason or an error's code means. None if it is not known."""
    words = re.sub(r"\W+", "_", reason.lower())
    return next((ending for ending, pattern in _ENDINGS.items() if re.search(pattern, words)), None)


def read_choice(choice: object, stops: Sequence[str] = ()) -> Choice:
    """`choice` is decoded JSON. Raises `msgspec.ValidationError` if it has another shape.

    The content ends before the first of `stops`. Without a finish reason, a reply is taken to be whole.
    """
    given = msgspec.convert(choice, _Given)
    message = given.message or given
    reason = given.finish_reason or (given.stop_reason if isinstance(given.stop_reason, str) else "")
    ending = ending_of(reason) if reason else "stop"
    if (native := ending_of(given.native_finish_reason or "")) in ("broken_call", "content_filter"):
        ending = native
    parts = message.content if isinstance(message.content, list) else []
    if ending == "content_filter" or message.refusal or any(part.refusal for part in parts):
        return Choice(finish_reason="content_filter")

    said = _text(message.content) or message.text or ""
    parsed_off = (message.reasoning_content or message.reasoning or "").strip()
    reasoning = parsed_off or (message.thinking or "".join(_text(part.thinking) for part in parts)).strip()
    calls = [call.function or call for call in message.tool_calls or ()]
    calls = calls or [_Function(part.name, part.input) for part in parts if part.type == "tool_use"]
    calls = calls or ([message.function_call] if message.function_call else [])
    if ending == "broken_call":  # what came before it must not pass for a whole answer
        said, calls, ending = "", [_Function("", "The provider could not read this call.")], "stop"
    if ending == "failure":
        return Choice(failure=f"it ended with the reason {reason!r:.60}")
    if not (said or reasoning or calls):
        if given.error:
            error = given.error.get("message", given.error) if isinstance(given.error, dict) else given.error
            return Choice(failure=f"it ended with the error {error!r:.300}")
        if not reason and message.content is None and message.text is None:
            return Choice(failure="the reply is null")
    if reason and ending == "stop" and parsed_off and not (said.strip() or calls):
        # A server's reasoning parser takes a whole reply for a thought when the model writes no marks.
        said, reasoning = parsed_off, ""
    if found := [said.index(stop) for stop in stops if stop in said]:
        said, ending = said[: min(found)], "stop"
    return Choice(
        _storable(said + "".join(map(_call_text, calls))),
        _storable(reasoning),
        ending or "length",
        unknown_reason=None if ending else reason,
    )


def _text(content: str | list[_Part] | None) -> str:
    return content if isinstance(content, str) else "".join(part.text or "" for part in content or ())


def _call_text(function: _Function) -> str:
    arguments = function.arguments or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments, object_pairs_hook=unique)
    call = json.dumps({"name": function.name or "", "arguments": arguments}, ensure_ascii=False, default=str)
    escaped = _CALL_MARK.sub(r"\\u003c", call)  # so that no argument can end the call
    # As an escape, half a character makes the call a broken one. Replaced, it would alter an argument.
    return f"\n<tool_call>\n{escaped.encode(errors='backslashreplace').decode()}\n</tool_call>"


def _storable(text: str) -> str:
    """A reply can end in the middle of a surrogate pair, which UTF-8 cannot hold."""
    return text if text.isascii() else _HALF_A_CHARACTER.sub("\ufffd", text)
