"""A model's reply, split into its reasoning, its content, its tool calls and a critique's verdict.

The reasoning is found by marks of its own, as transformers' response parser must be told the model's family,
which a reward function is not, and takes a mark in a quoted string for a real one.
"""

import bisect
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from rollmill.core.records import CritiqueSection, Verdict
from rollmill.prompts.calls import CallReader, ToolCall, call_reader
from rollmill.prompts.literals import NEARBY, is_quoted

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
_FENCE = re.compile(r"`{3,}+(\w?)")
_ANY_MODELS_CALLS = call_reader()


@dataclass(frozen=True, slots=True)
class Reply:
    content: str  # all that is not reasoning, tool calls included
    reasoning: str = ""
    unfinished: bool = False  # it ended inside a thought
    reader: CallReader = field(default=_ANY_MODELS_CALLS, compare=False, repr=False)

    @property
    def tries_a_call(self) -> bool:
        """A call inside a thought counts only where nothing else was said, and is never read."""
        return self.reader.start(self.content.strip() or self.reasoning) is not None

    @property
    def prose(self) -> str:
        """The content before any call."""
        return self.content[: self.reader.start(self.content)].strip()

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Empty where the content holds none, or a broken one."""
        return _calls_from(self.reader, self.content)[0]


def _calls_from(
    reader: CallReader, text: str, since: int = 0, until: int | None = None
) -> tuple[list[ToolCall], int]:
    try:
        start = reader.start(text, since, until)
        return ([], since) if start is None else reader.read(text, start, until)
    except ValueError:
        return [], since


def open_thought(prompt: str) -> str:
    """The mark, such as `<think>`, with which a rendered prompt has begun the reply's reasoning, if any."""
    found = _LAST_OPENER.search(prompt, max(len(prompt) - NEARBY, 0))
    return found[0].rstrip() if found else ""


def parse_reply(text: str, opened_by: str = "", reader: CallReader = _ANY_MODELS_CALLS) -> Reply:
    """`opened_by` is the prompt's `open_thought`. A reply with no marks is its own content, unchanged."""
    text = opened_by + text
    if not _MARK.search(text):  # which spares most replies the search for fences
        return _reply([text], [], reader, unfinished=False)
    said: list[str] = []
    thoughts: list[str] = []
    fences = _Fences(text)
    start = position = calls_end = 0
    while mark := _MARK.search(text, position):
        position = mark.end()
        if is_quoted(text, mark.start()) or fences.enclose(mark.start(), since=start):
            continue
        _, calls_end = _calls_from(reader, text, max(start, calls_end), mark.start())
        if calls_end > mark.start():  # the mark is in an argument
            position = calls_end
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
            return _reply([*said, answer], [*thoughts, thought], reader, unfinished=not answer)
        thoughts.append(text[position : closer.start()])
        start = position = closer.end()
    return _reply([*said, text[start:]], thoughts, reader, unfinished=False)


def _reply(said: list[str], thoughts: list[str], reader: CallReader, *, unfinished: bool) -> Reply:
    content = "".join(said)
    if _FRAME.search(content):
        calls = reader.start(content)  # which need their frame, and whose arguments may hold any mark
        content = _FRAME.sub("", content[:calls]) + ("" if calls is None else content[calls:])
    reasoning = "\n".join(filter(None, map(str.strip, thoughts)))
    return Reply(content.lstrip() if thoughts else content, reasoning, unfinished, reader)


def _split_off_answer(thought: str) -> tuple[str, str]:
    """A model that ends on a whole `<answer>` has only forgotten to close its thought."""
    whole = _FRAME.sub("", thought)
    closing = _ANSWER_AT_END.search(whole, max(len(whole) - NEARBY, 0))
    at = whole.rfind(closing[0].replace("/", "").rstrip()) if closing else -1
    return (whole[:at], whole[at:]) if at >= 0 else (thought, "")


class _Fences:
    """The code blocks of a text. A mark inside one is part of the code."""

    def __init__(self, text: str) -> None:
        self._fences = list(_FENCE.finditer(text))
        self._starts = [fence.start() for fence in self._fences]

    def enclose(self, at: int, *, since: int) -> bool:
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
