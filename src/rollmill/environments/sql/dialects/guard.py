"""What a query can reach by name, also through views and functions, found before it is sent.

A read-only transaction still lets a function take a lock, end a session or run a string. No parser is trusted
here: where an engine might read the quotes differently, the words in strings and comments count too.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from rollmill.environments.sql.lexer import tokens

LONGEST_NAME = 63  # PostgreSQL cuts off the rest

_UNCLEAR = re.compile(r"[\\$]|/\*")
_INERT = re.compile(r"""("[^"]*")|'[^']*'|--[^\n\r]*""")
_WORD = re.compile(r"\w+")
_CALL = re.compile(r'\b(\w++)[\s"\x80-\U0010ffff]*+(?:\(|/\*|--)')
_ESCAPED_NAME = re.compile(r'u&"')
# A function's body may hold any statement, and a rollback does not undo them all.
_STATEMENTS = frozenset({"execute", "call", "do", "copy", "load", "prepare", "lock", "set", "reset"})
_UNSTABLE_WORDS = frozenset(
    {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp", "tablesample"}
)
_UNSTABLE_CALLS = frozenset(
    """
    now today clock_timestamp statement_timestamp transaction_timestamp timeofday get_current_time
    get_current_timestamp current_localtime current_localtimestamp random random_normal gen_random_uuid uuid
    uuidv4 uuidv7
    """.split()  # noqa: SIM905
)
_UNSTABLE_TEXT = re.compile(r"'(?:now|today|tomorrow|yesterday)'|\busing\s+sample\b")


class Named(NamedTuple):
    """A function, a relation or a column."""

    name: str
    body: str | None = None  # None for one that is forbidden
    is_call: bool = False  # it can only be used with brackets after it
    is_routine: bool = False
    is_partition: bool = False  # whose body is its table's name
    is_coarse: bool = False  # a column of 4-byte floats, whose error stays in what is computed from it
    schema: str = ""  # where a query has to name that too


class Reach(NamedTuple):
    forbidden: str | None
    unstable: bool
    sealed: tuple[str, ...] = ()  # the bodies of functions and partitions, into which no overlay reaches
    coarse: bool = False


class Guard:
    def __init__(self, names: Iterable[Named]) -> None:
        self._by_word = defaultdict[str, list[tuple[set[str], Named]]](list)
        for each in names:
            own = _WORD.findall(each.name.lower()) or [""]
            self._by_word[own[-1]].append(({*own, *_WORD.findall(each.schema.lower())}, each))

    def reach(self, sql: str) -> Reach:
        reached, unstable = [Named("", sql)], False
        for source in reached:
            if source.body is None:
                return Reach(source.name, False)
            whole = source.body.lower()
            text = whole if _UNCLEAR.search(whole) else _INERT.sub(r" \1", whole)
            words = {"", *(word[:LONGEST_NAME] for word in _WORD.findall(text))}
            calls = {word[:LONGEST_NAME] for word in _CALL.findall(text)}
            if _ESCAPED_NAME.search(whole) or (source.is_routine and words & _STATEMENTS):
                return Reach(source.name or 'U&"..."', False)
            unstable = unstable or _is_unstable(whole, words, calls)
            reached += [
                each
                for word in sorted(words & self._by_word.keys())
                for needed, each in self._by_word[word]
                if needed <= words and each not in reached
                if word in calls or not (each.is_call and each.name.lower() == word)
            ]
        sealed = (each.body or "" for each in reached if each.is_routine or each.is_partition)
        return Reach(None, unstable, tuple(sealed), any(each.is_coarse for each in reached))


def _is_unstable(text: str, words: set[str], calls: set[str]) -> bool:
    if words & _UNSTABLE_WORDS or calls & _UNSTABLE_CALLS or _UNSTABLE_TEXT.search(text):
        return True
    return "age" in calls and any(
        _has_one_argument(text, at.end()) for at in re.finditer(r"\bage\s*\(", text)
    )


def _has_one_argument(text: str, start: int) -> bool:
    """`age(born)` counts up to today."""
    depth = 1
    for token in tokens(text, start):
        depth += (token[0] == "(") - (token[0] == ")")
        if not depth or (depth == 1 and token[0] == ","):
            break
    return not depth
