"""Tool calls in a reply. A call is read whole or not at all.

A family's format is learnt from an example that its own chat template writes, so no family is named here.
transformers' response templates are not used: they skip what they cannot match, arguments included.
"""

import functools
import json
import re
from dataclasses import asdict, dataclass
from typing import Any

from rollmill.core.names import unique
from rollmill.prompts.literals import is_quoted, read_literal, whole_literal


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


class Untyped(str):
    """An argument that its format writes as bare text, whatever its type."""

    __slots__ = ()


EXAMPLE = ToolCall("rollmill0name", {"rollmill1key": "rollmill0value", "rollmill2key": 271828})
_EXAMPLE_PARTS = re.compile(
    "(.*)rollmill0name(.*)rollmill1key(.*)rollmill0value(.*)rollmill2key(.*)271828(.*)", re.DOTALL
)
_NAME = r"(?P<name>[\w.-]++)"
_TAG = r"<[^<>]+>|\[[A-Z_]+\]"
_WRAPPERS = r"(?:(?:```\w{0,12}|\A`|<\w{1,20}>|\[)\s*+){0,3}"  # what models put around JSON
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_HAS_ARGUMENTS = rf"""["'](?:{"|".join(_ARGUMENT_KEYS)})["']\s*:\s*["']?\{{"""
# A chat API passes such a tag on when its own parser fails.
_ANY_FAMILYS_TAG = r"<[/|\uff5c]?(?:\w{1,12}:)?(?:tool|function)[_▁]call[\w▁|\uff5c]{0,16}>|\[TOOL_CALLS\]"
# Anything else may be the rest of a call that was closed too early.
_AFTER_A_CALL = re.compile(rf"""[\s,;\]]*+(?:\Z|`|{_TAG})|[ \t\r]*+\n\s*+[^,}})"']""")


@dataclass(frozen=True)
class _Tags:
    """Patterns for arguments that each stand between tags."""

    key: str
    value: str  # between the key and its value. Its group `text`, if it has one, says that the value is text
    value_end: str
    call_end: str
    element: str  # the tags of the element that `value_end` closes

    def read(self, text: str, at: int) -> tuple[dict[str, Any], int]:
        """A value may hold tags, unless they show that it runs on into a damaged argument."""
        argument = re.compile(
            rf"\s*+{self.key}(?P<key>[^<>\n]+?){self.value}(?P<value>(?:(?!{self.key}).)*?)"
            rf"{self.value_end}(?=\s*+(?:{self.key}|{self.call_end}))",
            re.DOTALL,
        )
        pairs = []
        while found := argument.match(text, at):
            depth = 0
            for tag in re.finditer(self.element, found["value"]):
                depth += 0 if is_quoted(tag.string, tag.start()) else -1 if tag[0][1] == "/" else 1
                if depth < 0:
                    raise ValueError("an argument has lost its beginning")
            kind = str if found.groupdict().get("text") else Untyped
            pairs.append((found["key"], kind(found["value"])))
            at = found.end()
        if not (end := re.compile(rf"\s*+{self.call_end}").match(text, at)):
            raise ValueError("the call is not closed")
        return unique(pairs), end.end()


@dataclass(frozen=True)
class _Format:
    """Patterns for the parts of a call."""

    mark: str  # shows that a call was meant
    opening: str
    head: str = r"(?=\{)"  # from the name to the arguments. Without a name, one object holds both
    quote: str = ""
    tags: _Tags | None = None

    def read(self, text: str, head: re.Match[str]) -> tuple[ToolCall, int]:
        if self.tags:
            given, end = self.tags.read(text, head.end())
        else:
            given, end = read_literal(text, head.end(), self.quote)
        name, arguments = (head["name"], given) if "name" in head.groupdict() else _opened(given)
        if not (isinstance(name, str) and isinstance(arguments, dict)):
            raise ValueError("a call needs a name and named arguments")
        return ToolCall(name, arguments), end


def _opened(call: dict[str, Any]) -> tuple[object, object]:
    """The name and the arguments. A further key may be a misplaced argument, so it is an error."""
    fields = {
        key: value for key, value in call.items() if key != "id" and (key, value) != ("type", "function")
    }
    if fields.keys() == {"function"} and isinstance(fields["function"], dict):
        fields = fields["function"]
    others = [key for key in fields if key != "name"]
    if len(others) > 1 or (others and others[0] not in _ARGUMENT_KEYS):
        raise ValueError("a call has an unknown key")
    given = fields[others[0]] if others else None
    given = whole_literal(given or "{}") if isinstance(given, str) else given
    return fields.get("name"), {} if given is None else given


def _format_of(example: str, names: str) -> _Format | None:
    """`example` is `EXAMPLE` as a chat template writes it. `names` matches the name of any tool."""
    if not (parts := _EXAMPLE_PARTS.fullmatch(example)):
        return None
    before, after_name, before_text, between, before_number, after = parts.groups()
    if one_object := re.search(r'\{[^<]*"\Z', before):
        before = before[: one_object.start()]
    # Only a reply's first call has all of these tags, and models leave some out.
    pieces = re.findall(r"[^<\s]*<[^<]*", before) or [before]
    marks = (re.sub(rf"(?s)({_TAG}).*", r"\1", piece) for piece in pieces if len(piece.strip()) > 3)
    mark = "|".join(map(_loosely, marks)).replace(EXAMPLE.name, f"(?:{names})?")
    opening = "".join(rf"(?:{_loosely(piece)}\s*+)?" for piece in pieces[:-1]) + _loosely(pieces[-1])
    opening = opening.replace(EXAMPLE.name, f"(?:{names})?") + r"\s*+"
    if one_object:
        return _Format(mark, opening + _WRAPPERS)
    if bracket := re.search(r"""([({])\s*["']?\Z""", after_name):
        head = rf"{_NAME}\s*+{_loosely(after_name[: bracket.start()])}\s*+(?=\{bracket[1]})"
        return _Format(mark, opening, head, quote="".join(re.findall(_TAG, before_text)))
    value_end, _, key = between.rpartition("<")
    if not (
        value_end.strip() and (call_end := re.search(_TAG, after.strip().removeprefix(value_end.strip())))
    ):
        return None
    newline = r"(?:\r?\n)?"  # one, since any further space belongs to the value
    value = _loosely(before_number)
    if before_text != before_number:
        value = f"(?:(?P<text>{_loosely(before_text)})|{value})"
    tags = _Tags(
        key=_loosely(f"<{key}"),
        value=value + newline * before_text.endswith("\n"),
        value_end=newline * value_end.startswith("\n") + _loosely(value_end),
        call_end=_loosely(call_end[0]),
        element=rf"</?{_loosely(value_end.strip().strip('</>'))}\b",
    )
    return _Format(mark, opening, _NAME + _loosely(after_name.rpartition("<")[0]), tags=tags)


def _loosely(text: str) -> str:
    """A pattern for this text, with any spacing inside it and between its tags."""
    return r"\s*+".join(map(re.escape, text.replace("><", "> <").split()))


# These are read under any template, and where there is none, as behind a chat API.
_COMMON_EXAMPLES = (
    "<tool_call><function=rollmill0name><parameter=rollmill1key>\nrollmill0value\n</parameter>"
    "<parameter=rollmill2key>\n271828\n</parameter></function>",
    f"<tool_call>{json.dumps(asdict(EXAMPLE))}",
    f"<|python_tag|>{json.dumps(asdict(EXAMPLE))}",
)
# gpt-oss puts the recipient before or after the channel, and its template shows only one of the two.
_RECIPIENT = r"(?:<\|channel\|>\w+ )?to="
_ADDRESSED = _Format(
    mark=rf"{_RECIPIENT}(?:functions\.|(?!user\b|self\b)[\w.-]{{1,60}} ?\w{{0,12}}<\|)",
    opening=rf"{_RECIPIENT}(?:functions\.)?",
    head=rf"{_NAME}.{{0,60}}?<\|message\|>\s*+(?=\{{)",
)


def _unmarked(names: str) -> list[_Format]:
    """With no mark, an object is a call if it names a tool, or begins the reply in just a call's shape."""
    labels = r"""(?:["'](?:type|id|function)["']\s*:\s*(?:\{|["'][\w-]+["']\s*,)\s*+)*+"""
    shape = rf"""{labels}["']name["']\s*:\s*["'][\w.-]+["']\s*,\s*{_HAS_ARGUMENTS}"""
    first = rf"\A\s*+{_WRAPPERS}\{{\s*+(?={shape})"
    if not names:
        return [_Format(first, rf"\s*+{_WRAPPERS}")]
    near = r"[^}]{0,200}?"
    tool = rf"""["']\s*:\s*["'](?:{names})["']"""
    not_in_code = r"(?<![=(\[])(?<!= )"
    named = (
        rf"""{not_in_code}{_WRAPPERS}\{{\s*+(?=["']name{tool}|(?=["']arguments){_HAS_ARGUMENTS}"""
        rf"""|(?=["']{near}{tool}){near}{_HAS_ARGUMENTS})"""
    )
    sentence = r"""(?:"[^"]*+"|'[^']*+'|[^()"'])*+\)`? ++\w++(?!\()"""  # as in "search() found nothing"
    in_python = rf"\A\s*+{_WRAPPERS}(?=(?:{names})\((?!{sentence})\s*(?:\w+\s*=|\)))"
    return [
        _Format(f"{first}|{named}", rf"\s*+{_WRAPPERS}"),
        _Format(in_python, in_python, rf"{_NAME}(?=\()"),
    ]


class CallReader:
    """`example` is `EXAMPLE` as the model's chat template writes it, and `tools` are those on offer."""

    def __init__(self, example: str = "", tools: tuple[str, ...] = ()) -> None:
        names = "|".join(map(re.escape, sorted(tools, key=len, reverse=True)))
        learnt = (_format_of(each, names) for each in (example, *_COMMON_EXAMPLES))
        marked = [*(each for each in learnt if each and each.mark), _ADDRESSED]
        formats = [*marked, *_unmarked(names)]
        self._heads = [(each, re.compile(each.opening + each.head)) for each in formats]
        self._marks = re.compile("|".join(each.mark for each in formats))
        tags = [tag for each in formats if each.tags for tag in (each.tags.key, each.tags.value_end)]
        self._loose_tags = re.compile("|".join(tags))
        # Also what is left of a call that has lost its beginning. A value's closer alone may be plain XML.
        remains = "|".join([_ANY_FAMILYS_TAG, *tags[::2]])
        self._tagged = re.compile("|".join(each.mark for each in marked))
        self._traces = [re.compile(f"{each.pattern}|{remains}") for each in (self._marks, self._tagged)]

    def start(self, text: str, since: int = 0, until: int | None = None) -> int | None:
        """Where the text first tries to call a tool. Bare JSON before a marked call only announces it."""
        is_marked = _first_used(self._tagged, text, since, until) is not None
        return _first_used(self._traces[is_marked], text, since, until)

    def read(self, text: str, start: int, until: int | None = None) -> tuple[list[ToolCall], int]:
        """The calls that begin in this span, and where the last ends. Raises ValueError on a broken one."""
        calls: list[ToolCall] = []
        at: int | None = start
        while at is not None:
            format_, head = self._head(text, at)
            following: re.Match[str] | None = head
            listed = re.compile(rf"[\s,;]*+{format_.head}")  # a list of calls has one opening for all
            while following:
                call, end = format_.read(text, following)
                calls.append(call)
                following = None if format_.tags else listed.match(text, end)
            at = _first_used(self._marks, text, end, until)
            gap = text[end : until if at is None else at]
            if self._loose_tags.search(gap) or not (format_.tags or _AFTER_A_CALL.match(gap)):
                raise ValueError("part of a call lies outside it")
        return calls, end

    def _head(self, text: str, at: int) -> tuple[_Format, re.Match[str]]:
        for format_, pattern in self._heads:
            if head := pattern.match(text, at):
                return format_, head
        raise ValueError("no call follows the mark")


def _first_used(marks: re.Pattern[str], text: str, since: int, until: int | None = None) -> int | None:
    found = marks.finditer(text, since, len(text) if until is None else until)
    return next((mark.start() for mark in found if not is_quoted(text, mark.start())), None)


call_reader = functools.lru_cache(maxsize=256)(CallReader)
