"""A query's shape: its text without literals, aliases, comments, quoting, case or spacing.

A scan of tokens is enough to compare shapes, and unlike a parse it is cheap and works on invalid SQL.
"""

import re

_TOKEN = re.compile(
    r"""--[^\n]*|/\*.*?(?:\*/|\Z)|'(?:[^']|'')*+'?|"(?:[^"]|"")*+"?|`[^`]*+`?|\[[^\]]*+\]?"""
    r"|\d+(?:\.\d*)?(?:e[+-]?\d+)?\b|\.\d+|\w+|<>|[<>!=]=|[^\s;]",
    re.DOTALL,
)
_BEFORE_VALUE = {"=", "!=", "<", ">", "<=", ">=", "like", "between"}
_BEFORE_TABLE = {"from", "join", ","}
_SYNONYMS = {"<>": "!=", "==": "="}
_IMPLIED = {"inner", "outer", "asc"}
_VALUE_LIST = re.compile(r"\?(?: , \?)+")


def sql_shape(sql: str) -> str:
    tokens = [token for token in _TOKEN.findall(sql.lower()) if token[:2] not in ("--", "/*")]
    following = [*tokens[1:], ""]
    qualifiers = {token for token, after in zip(tokens, following, strict=False) if after == "."}
    aliases = {
        after for token, after in zip(tokens, following, strict=False) if token == "as" and after != "("
    }
    shape, previous = [""], ""
    for token, after in zip(tokens, following, strict=False):
        is_alias = previous == "as" and token != "("
        is_bare_alias = token in qualifiers and len(shape) > 1 and shape[-2] in _BEFORE_TABLE
        if is_bare_alias and previous not in _BEFORE_TABLE and previous not in (".", "("):
            is_alias = True
        if not (is_alias or after == "." or token in (".", "as") or token in _IMPLIED):
            if token[0] in "'.0123456789" or (token[0] == '"' and previous != "." and _expects_value(shape)):
                if shape[-1] == "-" and shape[-2] in _BEFORE_VALUE:
                    shape.pop()
                shape.append("?")
            elif token in aliases and previous == "by":
                shape.append("@")
            else:
                shape.append(_SYNONYMS.get(token) or token.strip('"`[]'))
        previous = token
    return _VALUE_LIST.sub("?", " ".join(shape[1:]))


def _expects_value(shape: list[str]) -> bool:
    """Spider writes strings in double quotes, which elsewhere hold names."""
    return shape[-1] in _BEFORE_VALUE or shape[-2:] in (["in", "("], ["?", ","]) or shape[-3:] == _RANGE


_RANGE = ["between", "?", "and"]
