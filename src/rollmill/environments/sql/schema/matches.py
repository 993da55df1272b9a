"""Which of the values that share a word with a question are worth listing after the schema."""

from collections.abc import Iterable, Set
from typing import NamedTuple

from rollmill.environments.sql.schema.values import Value
from rollmill.environments.sql.schema.words import search_terms, words

MAX_RIVALS = 2  # a value that the question names in part is left out after this many with the same words


class Match(NamedTuple):
    table: str
    column: str
    value: Value


def telling(matches: Iterable[Match], question: str, schema_terms: Set[str]) -> list[Match]:
    """Best first, and of equals the earlier. Every mention gets one value before any gets a second.

    A value that the question names only in part needs a word that is no table's or column's, and that no
    better match explains more fully.
    """
    terms = search_terms(question)
    said = terms.union(words(question))

    def letters_said(match: Match) -> tuple[float, int]:
        """As a share of the value's, and as a number."""
        own = words(str(match.value))
        letters = sum(len(word) for word in own if word in said)
        return letters / (sum(map(len, own)) or 1), letters

    mentions: list[frozenset[str]] = []
    places: dict[Match, tuple[bool, int]] = {}
    for match in sorted(matches, key=letters_said, reverse=True):
        mention = terms.intersection(words(str(match.value)))
        is_whole, rivals = letters_said(match)[0] == 1, mentions.count(mention)
        if is_whole or (
            rivals < MAX_RIVALS and mention - schema_terms and not any(mention < each for each in mentions)
        ):
            mentions.append(mention)
            places[match] = (not is_whole, rivals)
    return sorted(places, key=places.__getitem__)
