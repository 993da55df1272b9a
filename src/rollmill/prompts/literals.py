"""Values and quotations as models write them."""

import json
import re
from typing import Any

from rollmill.core.names import unique

NEARBY = 400  # characters on each side of a mark

_QUOTED = re.compile(
    r"""(?<!\w)[rbf]?(?:'(?:[^'\n]|'')*+'|"[^"\n]*+"|(?<!`)`[^`\n]++`(?!`))(?!\w)"""
    r"|(?<=\w) </?\w+>(?:[.,;)]| (?:tags?|and)\b)"  # as in "between <think> and </think> tags"
)
_TOKENS = (
    r"""(?P<json>"(?:[^"\\]|\\.)*+")|'(?P<python>(?:[^'\\]|\\.)*+)'|(?P<key>\w++)(?=\s*[:=])"""
    r"|[\w.+-]++|[][(){},:=]"
)
_MOST_DEPTH = 100
_IN_JSON = {"True": "true", "False": "false", "None": "null", "=": ":", "(": "[", ")": "]"}
_ESCAPES = {"\\'": "'", '"': '\\"'}


def is_quoted(text: str, at: int, quoted: re.Pattern[str] = _QUOTED) -> bool:
    """Whether the mark that starts here is mentioned, as in `LIKE '%<think>%'`, rather than used."""
    line = max(text.rfind("\n", max(at - NEARBY, 0), at) + 1, at - NEARBY)
    return any(found.start() < at < found.end() for found in quoted.finditer(text, line, at + NEARBY))


def read_literal(text: str, start: int = 0, quote: str = "") -> tuple[Any, int]:
    """The JSON or Python value that starts here, and where it ends. Raises ValueError unless it is whole.

    `(a=1)` is an object, and keys may be bare. `quote` is a mark that encloses text with no escapes.
    """
    raw = f"{re.escape(quote)}(?P<raw>.*?){re.escape(quote)}|" if quote else ""
    tokens = re.compile(rf"\s*+({raw}{_TOKENS})", re.DOTALL)
    parts: list[str] = []
    depth, end = 0, start
    while depth or not parts:
        if depth > _MOST_DEPTH or not (token := tokens.match(text, end)):
            raise ValueError("the value is not whole, or nested too deeply")
        depth += (token[1] in ("[", "(", "{")) - (token[1] in ("]", ")", "}"))
        if token["python"] is not None:
            parts.append('"' + re.sub(r'\\.|"', lambda m: _ESCAPES.get(m[0], m[0]), token["python"]) + '"')
        elif (bare := token["key"] or token.groupdict().get("raw")) is not None:
            parts.append(json.dumps(bare))
        else:
            parts.append(_IN_JSON.get(token[1], token[1]))
        end = token.end()
    if text[end - 1] == ")" and (len(parts) == 2 or parts[2:3] == [":"]):
        parts[0], parts[-1] = "{", "}"
    value = json.loads(" ".join(parts), strict=False, object_pairs_hook=unique)
    json.dumps(value, ensure_ascii=False).encode()  # half a character is an error
    return value, end


def whole_literal(text: str) -> Any:
    value, end = read_literal(text)
    if text[end:].strip():
        raise ValueError("text follows the value")
    return value
