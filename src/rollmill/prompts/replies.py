"""A model's reply, split into its reasoning, its content, its tool calls and a critique's verdict.

transformers' response parser reads the tool calls. The reasoning is found here, as that parser must be told
the model's family, which a reward function is not, and takes a mark in a quoted string for a real one.
"""

import bisect
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rollmill.core.records import CritiqueSection, Verdict

# What opens a thought, and what closes it.
_THOUGHTS = {
    r"<think(?:ing)?>": r"</think(?:ing)?>",
    r"<thought>": r"</thought>",
    r"<seed:think>": r"</seed:think>",
    r"◁think▷": r"◁/think▷",
    r"(?-i:\[THINK\])": r"(?-i:\[/THINK\])",
    r"<\|channel>thought": r"<channel\|>",
    r"<\|START_THINKING\|>": r"<\|END_THINKING\|>",
    r"<\|begin_of_thought\|>": r"<\|end_of_thought\|>",
}
# These closers end any message, so one alone does not show that a thought came before it.
_CHANNELS = {
    r"<\|channel\|>analysis<\|message\|>": r"<\|end\|>",
    r"\A\s?to=self<\|message\|>": r"<\|eom\|>",
    r"<\|content_thinking\|>": r"<\|end_message\|>",
    # gpt-oss, as trainers decode it without special tokens.
    r"\A(?-i:analysis(?=[A-Z]|(?s:.*)assistantfinal))": r"(?-i:assistantfinal)",
}
_CLOSERS = [re.compile(closer, re.IGNORECASE) for closer in (_THOUGHTS | _CHANNELS).values()]
_OPENER = "|".join(f"({opener})" for opener in _THOUGHTS | _CHANNELS)
_MARK_START = r"(?=[<◁\[]|\A)"  # without it, `re` would try every mark at every character
_MARK = re.compile(f"{_MARK_START}(?:{_OPENER}|{'|'.join(_THOUGHTS.values())})", re.IGNORECASE)
_LAST_OPENER = re.compile(rf"{_MARK_START}(?:{_OPENER})\s*\Z", re.IGNORECASE)
_FRAME = re.compile(
    r"<\|start\|>assistant"
    r"|(?:<\|channel\|>(?:final|commentary)| ?to=user)(?: ?<\|constrain\|>\w+)?<\|message\|>"
    r"|<\|(?:begin|end)_of_solution\|>"
    r"|<\|(?:START_RESPONSE|END_RESPONSE|message_model|content_text|end_message|content_model_end_sampling)\|>"
    r"|(?:<\|(?:im_end|endoftext|eot_id|eot|end|return)\|>|<turn\|>|<end_of_turn>)\s*\Z"
)
_ANSWER_AT_END = re.compile(r"</(answer|solution|final_answer|sql)>\s*\Z", re.IGNORECASE)
_QUOTED = re.compile(
    r"""(?<!\w)(?:'(?:[^'\n]|'')*+'|"[^"\n]*+"|(?<!`)`[^`\n]++`(?!`))(?!\w)"""
    r"|(?<=\w) </?\w+>(?:[.,;)]| (?:tags?|and)\b)"  # as in "between <think> and </think> tags"
)
_FENCE = re.compile(r"`{3,}+(\w?)")
_NEARBY = 400  # characters on each side of a mark

_CALL = {"name": "{name}", "arguments": "{content}"}
# A value stops at the next opening tag, or each unclosed one would cost a pass over the rest of the reply.
_XML_ARGUMENT = r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>(?:(?!<parameter=).)*?)\n?</parameter>"
# By the mark that tells them apart, as fields of transformers' response templates.
_CALL_FORMATS: dict[str, dict[str, Any]] = {
    "<function=": {
        "open_pattern": r"<function=(?P<name>[^<>\n]+)>",
        "close": "</function>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": _XML_ARGUMENT},
        "transform": _CALL,
    },
    "<tool_call>": {"open": "<tool_call>", "close": "</tool_call>", "content": "json"},
    "to=functions.": {
        "open_pattern": r"to=functions\.(?P<name>[\w.-]+).{0,60}?<\|message\|>",
        "close": "<|call|>",
        "content": "json",
        "transform": _CALL,
    },
}
# Llama 3 has no mark: its reply is the call. Any other JSON is an answer.
_BARE_CALL = r'\A\s*+(?:<\|python_tag\|>|(?=\{\s*"(?:name|type)"(?s:.{0,200}?)"parameters"))'
_CALL_START = re.compile(rf"{_BARE_CALL}|<tool_call>|<function=|(?:<\|channel\|>\w+ )?to=functions\.")
_BETWEEN_CALLS = re.compile(r"(?:[\s;,]|<\|\w+\|>)*+")


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Reply:
    content: str  # all that is not reasoning, tool calls included
    reasoning: str = ""
    unfinished: bool = False  # it ended inside a thought

    @property
    def tries_a_call(self) -> bool:
        return self._call_start < len(self.content)

    @property
    def prose(self) -> str:
        """The content before any call."""
        return self.content[: self._call_start].strip()

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Empty where the content holds none, or a broken one."""
        try:
            found = [
                (call["name"], call.get("arguments", call.get("parameters", {}))) for call in self._calls()
            ]
            calls = [
                ToolCall(name, json.loads(given) if isinstance(given, str) else given)
                for name, given in found
            ]
            json.dumps(
                [(call.name, call.arguments) for call in calls], ensure_ascii=False
            ).encode()  # half a character
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return []
        return calls if all(isinstance(c.name, str) and isinstance(c.arguments, dict) for c in calls) else []

    @property
    def _call_start(self) -> int:
        marks = _CALL_START.finditer(self.content)
        return next((m.start() for m in marks if not is_quoted(self.content, m.start())), len(self.content))

    def _calls(self) -> Iterator[Any]:
        text = self.content[self._call_start :]
        if re.match(_BARE_CALL, text):
            end = 0
            while (gap := _BETWEEN_CALLS.match(text, end)) and gap.end() < len(text):
                call, end = json.JSONDecoder(strict=False).raw_decode(text, gap.end())
                yield call
        elif text:
            from transformers.utils.chat_parsing import parse_response  # takes most of a second

            head = text.removeprefix("<tool_call>").lstrip()
            mark = (
                "<function="
                if head.startswith("<function=")
                else "<tool_call>"
                if head != text
                else "to=functions."
            )
            if mark == "<function=" and text.count(mark) > text.count("</function>"):
                raise ValueError("a call is not closed")
            template = {"start_anchor": "\0", "fields": {"calls": _CALL_FORMATS[mark] | {"repeats": True}}}
            yield from parse_response(text, template, prefix="").get("calls", [])


def open_thought(prompt: str) -> str:
    """The mark, such as `<think>`, with which a rendered prompt has begun the reply's reasoning, if any."""
    found = _LAST_OPENER.search(prompt, max(len(prompt) - _NEARBY, 0))
    return found[0].rstrip() if found else ""


def parse_reply(text: str, opened_by: str = "") -> Reply:
    """`opened_by` is the prompt's `open_thought`. A reply with no marks is its own content, unchanged."""
    text = opened_by + text
    if not _MARK.search(text):  # which spares most replies the search for fences
        return _reply([text], [], unfinished=False)
    said: list[str] = []
    thoughts: list[str] = []
    fences = _Fences(text)
    start = position = 0
    while mark := _MARK.search(text, position):
        position = mark.end()
        if is_quoted(text, mark.start()) or fences.enclose(mark.start(), since=start):
            continue
        if mark.lastindex is None:  # a closer alone: a prompt that we were not told of opened the thought
            thoughts += [*said, text[start : mark.start()]]
            said, start = [], position
            continue
        said.append(text[start : mark.start()])
        closers = _CLOSERS[mark.lastindex - 1].finditer(text, position)
        closer = next((each for each in closers if not is_quoted(text, each.start())), None)
        if closer is None:
            thought, answer = _split_off_answer(text[position:])
            return _reply([*said, answer], [*thoughts, thought], unfinished=not answer)
        thoughts.append(text[position : closer.start()])
        start = position = closer.end()
    return _reply([*said, text[start:]], thoughts, unfinished=False)


def is_quoted(text: str, at: int, quoted: re.Pattern[str] = _QUOTED) -> bool:
    """Whether the mark that starts here is mentioned, as in `LIKE '%<think>%'`, rather than used."""
    line = max(text.rfind("\n", max(at - _NEARBY, 0), at) + 1, at - _NEARBY)
    return any(found.start() < at < found.end() for found in quoted.finditer(text, line, at + _NEARBY))


def _reply(said: list[str], thoughts: list[str], *, unfinished: bool) -> Reply:
    spoken, called, call = "".join(said).partition("to=functions.")  # a call needs its frame
    content = _FRAME.sub("", spoken) + called + call
    reasoning = "\n".join(filter(None, map(str.strip, thoughts)))
    return Reply(content.lstrip() if thoughts else content, reasoning, unfinished)


def _split_off_answer(thought: str) -> tuple[str, str]:
    """A model that ends on a whole `<answer>` has only forgotten to close its thought."""
    whole = _FRAME.sub("", thought)
    closing = _ANSWER_AT_END.search(whole, max(len(whole) - _NEARBY, 0))
    at = whole.rfind(closing[0].replace("/", "").rstrip()) if closing else -1
    return (whole[:at], whole[at:]) if at >= 0 else (thought, "")


class _Fences:
    """The code blocks and the XML arguments of a text. A mark inside one is part of the code."""

    def __init__(self, text: str) -> None:
        self._fences = list(_FENCE.finditer(text))
        self._starts = [fence.start() for fence in self._fences]
        self._tags = [(tag.start(), tag[0]) for tag in re.finditer("<parameter=|</parameter>", text)]

    def enclose(self, at: int, *, since: int) -> bool:
        tag = bisect.bisect_left(self._tags, (at, ""))
        if [name for _, name in self._tags[max(tag - 1, 0) : tag + 1]] == ["<parameter=", "</parameter>"]:
            return True
        following = bisect.bisect_left(self._starts, at)
        opened = (following - bisect.bisect_left(self._starts, since)) % 2 == 1
        # A fence that names a language opens a block, so the one before it was never closed.
        return opened and following < len(self._fences) and not self._fences[following][1]


_JUDGEMENT = r"(incorrect|not correct|wrong|correct)\b"
_CONCLUSION = re.compile(rf"\b(?:conclude|conclusion|verdict)\W{{1,8}}{_JUDGEMENT}", re.IGNORECASE)
_STATEMENT = re.compile(
    rf"(?<!if the )(?<!whether the )\b(?:sql query|sql|(?<!sql )query) is {_JUDGEMENT}", re.IGNORECASE
)


# Small models repeat the instruction, which names both verdicts and so gives none.
_EITHER = re.compile(
    rf"{_CONCLUSION.pattern}\W{{1,6}}or\W{{1,6}}(?:conclude\W{{1,8}})?{_JUDGEMENT}", re.IGNORECASE
)


def read_critique(content: str, tags: Sequence[str]) -> tuple[Verdict | None, list[CritiqueSection]]:
    """One incorrect section makes the whole incorrect. The verdict is None when the reply gives none."""
    names = "|".join(map(re.escape, tags)) or "(?!)"
    # A cut-off or careless reply leaves a section open, so the next opening tag ends one too.
    section = re.compile(rf"<({names})>(.*?)(?=</?(?:{names})>|\Z)", re.IGNORECASE | re.DOTALL)
    spelled = {tag.lower(): tag for tag in tags}
    sections = [
        CritiqueSection(spelled.get(name.lower(), name), text.strip(), _last_verdict(text))
        for name, text in section.findall(content)
    ]
    verdicts = [each.verdict for each in sections] + [_last_verdict(section.sub("", content))]
    return overall(verdicts), sections


def overall(verdicts: list[Verdict | None]) -> Verdict | None:
    if "incorrect" in verdicts:
        return "incorrect"
    return "correct" if "correct" in verdicts else None


def _last_verdict(text: str) -> Verdict | None:
    text = _EITHER.sub("", text)
    found = _CONCLUSION.findall(text) or _STATEMENT.findall(text)
    if not found:
        return None
    return "correct" if found[-1].lower() == "correct" else "incorrect"
