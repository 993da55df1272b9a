"""SQL text as tokens with positions, so that it can be cut or extended without being rewritten.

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
