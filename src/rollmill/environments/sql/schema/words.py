"""Words, for matching questions with values, columns and each other."""

import re
import unicodedata

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_\u3040-\u30ff\u3400-\u9fff]+")
_ASCII_WORD = re.compile(r"[a-z0-9]+")
_ACCENT = re.compile(r"[\u0300-\u036f]")
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_NAME_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z0-9])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_ENDING = re.compile(r"(?<=...)(?:ies|ing|ed|es|e|y|(?<!s)s)$")
_STEM_LETTERS = 6
_FILLER = frozenset(
    """
    a about all an and any are as at be by did do does each find for from give had has have how in is it
    its list many me much no not of on or refer refers return s show than that the their there they this
    to was we were what when where which who whose with
    """.split()  # noqa: SIM905
)


def words(text: str) -> list[str]:
    """In lower case, without accents."""
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    return _WORD.findall(_ACCENT.sub("", unicodedata.normalize("NFKD", text.casefold())))


def name_words(name: str) -> set[str]:
    return set(words(_CAMEL_HUMP.sub(" ", name)))


def search_terms(question: str) -> frozenset[str]:
    """Its telling words and their likely singulars. Capitals make filler telling: grade A, The Who."""
    capitalised = {word.lower() for word in re.findall(r"(?<![.?!] )(?<=[ '\"(])[A-Z][A-Za-z]*", question)}
    terms = set(words(question)) - (_FILLER - capitalised)
    plurals = [term for term in terms if len(term) > 3 and term.endswith("s")]
    return frozenset(terms.union(re.sub("ies$", "ys", term)[:-1] for term in plurals))


def stems(text: str) -> frozenset[str]:
    """Its telling words, cut so that `nationality` meets `national` and `lapTimes` meets `lap time`."""
    terms = search_terms(_NAME_BREAK.sub(" ", text).lower())
    return frozenset(_ENDING.sub("", term)[:_STEM_LETTERS] for term in terms)


def spelling(name: str) -> str:
    """The same for `OrderItems`, `order_item` and `order items`."""
    return "".join(words(name)).removesuffix("s")
