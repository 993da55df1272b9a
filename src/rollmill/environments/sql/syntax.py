"""SQL as a tree, for analysis. What runs and what is graded is always the text as written."""

import functools
import logging

import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError

DIALECT = "sqlite"
MAX_PARSED_CHARACTERS = 20_000
MAX_DEPTH = 150  # sqlglot recurses when it prints, compares or resolves a tree

# It warns of each statement that it keeps as text, and a model writes many of those.
logging.getLogger("sqlglot").setLevel(logging.ERROR)


@functools.lru_cache(2048)
def parse(sql: str) -> exp.Query | None:
    """None for text that is not one query, or is too long or too deep. Copy the tree before changing it."""
    if len(sql) > MAX_PARSED_CHARACTERS:
        return None
    try:
        parsed = sqlglot.parse(sql, DIALECT)
    except (SqlglotError, RecursionError):
        return None
    match [each for each in parsed if each and not isinstance(each, exp.Semicolon)]:
        case [exp.Query() as query] if _is_shallow(query):
            return query
    return None


def _is_shallow(query: exp.Expr) -> bool:
    level = [query]
    for _ in range(MAX_DEPTH):
        if not (level := [child for node in level for child in node.iter_expressions()]):
            return True
    return False


def marks(sql: str) -> list[tuple[str, int]]:
    """Each token's position, with its text unless that is quoted. Broken text counts as one token."""
    try:
        tokens = sqlglot.tokenize(sql, DIALECT)
    except SqlglotError:
        return [("", 0)]
    return [
        (token.text if sql[token.start : token.end + 1] == token.text else "", token.start)
        for token in tokens
    ]
