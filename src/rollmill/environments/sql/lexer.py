"""SQL text as tokens with positions, so that it can be cut or extended without being rewritten."""

import re
from collections.abc import Iterator

_TOKEN = re.compile(
    r"""
      (?P<comment> --[^\n]* | /\*.*?(?:\*/|\Z) )
    | (?P<quoted> '[^']*' | "[^"]*" | `[^`]+` | \[[^\[\]]*\] )
    | (?P<word> [\w$]+ )
    | (?P<symbol> \S )
    """,
    re.VERBOSE | re.DOTALL,
)


def tokens(text: str, start: int = 0) -> Iterator[re.Match[str]]:
    """Everything but space and comments. A match's `lastgroup` is `quoted`, `word` or `symbol`."""
    return (token for token in _TOKEN.finditer(text, start) if token.lastgroup != "comment")
