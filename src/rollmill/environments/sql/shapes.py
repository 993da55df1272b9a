"""A query's shape: its text without literals, aliases, comments, quoting, case or spacing.

A scan of tokens is enough to compare shapes, and unlike a parse it is cheap and works on invalid SQL.
"""

import itertools
import re
from collections.abc import Iterator

from rollmill.environments.sql.lexer import tokens

_BEFORE_VALUE = {"=", "<", ">", "like", "between"}
_BEFORE_TABLE = {"from", "join", ","}
_QUOTES = '"`[]'
_RANGE = ["between", "?", "and"]
_IMPLIED = {"inner", "outer", "asc", ";"}
_VALUE_LIST = re.compile(r"\?(?: , \?)+")


def sql_shape(sql: str) -> str:
    shape = ["", ""]
    for token in _without_aliases([token[0] for token in tokens(sql.lower()) if token[0] not in _IMPLIED]):
        if token[0] in "'.0123456789" or (token[0] == '"' and _expects_value(shape)):
            if shape[-1] == "-" and shape[-2] in _BEFORE_VALUE:
                shape.pop()
            shape.append("?")
        else:
            shape.append(token.strip(_QUOTES))
    return _VALUE_LIST.sub("?", " ".join(shape[2:]).replace("< >", "! =").replace("= =", "="))


def _without_aliases(words: list[str]) -> Iterator[str]:
    """Drops `AS name`, a table's alias without `AS`, and the `name.` before a column."""
    qualifiers = {token for token, after in itertools.pairwise(words) if after == "."}
    aliases = {after for token, after in itertools.pairwise(words) if token == "as"} - {"("}
    padded = ["", "", *words, ""]
    for earlier, previous, token, after in zip(padded, padded[1:], words, padded[3:], strict=False):
        follows_table = earlier in _BEFORE_TABLE and previous not in (*_BEFORE_TABLE, ".", "(")
        declares = (previous == "as" and token != "(") or (follows_table and token in qualifiers)
        if declares or after == "." or token in (".", "as"):
            continue
        if previous == ".":
            yield token.strip(_QUOTES) or token
        else:
            yield "@" if previous == "by" and token in aliases else token


def _expects_value(shape: list[str]) -> bool:
    """Spider writes strings in double quotes, which elsewhere hold names."""
    return shape[-1] in _BEFORE_VALUE or shape[-2:] in (["in", "("], ["?", ","]) or shape[-3:] == _RANGE
