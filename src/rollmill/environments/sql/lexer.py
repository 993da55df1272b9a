"""SQL text as tokens with positions, so that it can be cut, extended or put on one line without a rewrite.

It takes any text. sqlglot's tokenizer does not, and replies hold prose and unclosed quotes.
"""

import re
from collections.abc import Iterator

_TOKEN = re.compile(
    r"""
      (?P<comment> --[^\n]* | /\*.*?(?:\*/|\Z) )
    | (?P<quoted> (?:'[^']*+')++ | (?:"[^"]*+")++ | `[^`]+` | \[[^\[\]]*\] )
    | (?P<decimal> \d*+\.\d++(?:[eE][+-]?\d++)?\b | \d++[eE][+-]\d++\b )
    | (?P<word> [\w$]+ )
    | (?P<symbol> \S )
    """,
    re.VERBOSE | re.DOTALL,
)


def tokens(text: str, start: int = 0, *, comments: bool = False) -> Iterator[re.Match[str]]:
    """A match's `lastgroup` is its kind. An unclosed quote is a `symbol`, and a whole number a `word`."""
    return (token for token in _TOKEN.finditer(text, start) if comments or token.lastgroup != "comment")


# Spider's grader also cuts a line at a tab.
_BREAKS = "\t\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"
_BREAK = re.compile(f"([{_BREAKS}])")
_SPACES = re.compile(" +")


def one_line(sql: str) -> str:
    """Comments go, and a line break in a literal becomes `char(10)`. In a name it can only become a space."""
    parts: list[str] = []
    end, gap, previous = 0, "", ""
    for match in tokens(sql, comments=True):
        gap, token, end = gap + sql[end : match.start()], match[0], match.end()
        if match.lastgroup == "comment":
            gap += " "
            continue
        if token[0] in "'\"" and previous not in ("as", ".") and _BREAK.search(token):
            token = _spelled_out(token)
        parts += [_SPACES.sub(" ", _BREAK.sub(" ", gap)), _BREAK.sub(" ", token)]
        gap, previous = "", token.lower()
    return "".join(parts).strip(" ")


def _spelled_out(literal: str) -> str:
    quote = literal[0]
    text = literal[1:-1].replace(quote * 2, quote).replace("'", "''")
    pieces = (piece for piece in _BREAK.split(text) if piece)
    return f"({' || '.join(f'char({ord(p)})' if p in _BREAKS else _quoted(p) for p in pieces)})"


def _quoted(text: str) -> str:
    return f"'{text}'"
