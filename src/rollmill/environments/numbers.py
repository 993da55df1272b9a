"""The number that a reply gives as its answer."""

import re
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal

_SEPARATOR = r"(?:[, \xa0\u2009\u202f]|\{,\}|\\,)"
_WHOLE = rf"(?<![A-Za-z\d])(?:\d{{1,3}}(?:{_SEPARATOR}\d{{3}}(?!\d))+|\d+)"  # not the 3 of "mp3"
_NUMBER = re.compile(rf"((?:(?<![\w.)-])-)?(?:{_WHOLE}(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d+)?)")
_DIGIT = re.compile(r"\d")
_CURRENCY = re.compile(r"(?<![A-Za-z])\\?[$€£]")
_SQUARED = re.compile(r"(?<=[A-Za-z}])\^\{?[23](?!\d)")  # the end of a unit, as in "12 cm^2"
_VAST = re.compile(r"[eE][-+]?\d{4}")
# Between two numbers, these make a fraction, a power, a time, a range or a hedge, so neither is the answer.
_TIE = re.compile(r"[,.:^-]|\^\{|\}\{| ?/ ?|[*,]* \(?or (?:maybe |perhaps |possibly )?\**")


def find_number(text: str, *, first: bool = False) -> Decimal | None:
    """The last number in a text, exactly. None if it has none, or if that one is part of "6 or 7" or "2/7".

    It reads signs, decimals and thousands separators, and equal numbers print the same.
    """
    # No number or tie spans two sentences, and searching all of a long reply would be most of a grade's cost.
    sentences = text.replace(". ", "\n").split("\n")
    searched = map(_parted, filter(_DIGIT.search, sentences if first else reversed(sentences)))
    if not (parts := next((each for each in searched if len(each) > 1), None)):
        return None
    written, gap = (parts[1], parts[2]) if first else (parts[-2], parts[-3])
    if (len(parts) > 3 and _TIE.fullmatch(gap)) or _VAST.search(written):
        return None
    exact = Context(prec=len(written), Emin=MIN_EMIN, Emax=MAX_EMAX)
    return Decimal(f"{Decimal(re.sub(_SEPARATOR, '', written)).normalize(exact):f}")


def _parted(text: str) -> list[str]:
    """The text before each number, that number, and so on."""
    text = _SQUARED.sub("", text).replace("\u2212", "-").replace("\u2013", "-")
    return _NUMBER.split(_CURRENCY.sub("", text))
