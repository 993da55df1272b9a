"""Fitting schema text to a token budget without a tokenizer."""

import bisect
import functools
import re
from collections.abc import Callable, Sequence

from rollmill.environments.sql.schema.styles import Notes

# Tokenizers join a space to the word or mark after it, but not to a digit or another space.
_PIECE = re.compile(r"[A-Z]?[a-z]{1,4}|[A-Z]{1,2}|[^ ]| (?=[\d ])")


def estimate_tokens(text: str) -> int:
    """Errs high: one for every four letters of a word, two capitals, digit, mark or non-ASCII byte."""
    lines = text.split("\n")
    return sum(map(_line_tokens, lines)) + len(lines) - 1


def fit(
    notes: Sequence[Notes], relatedness: Sequence[int], render: Callable[[list[Notes]], str], max_tokens: int
) -> str:
    """Drops as little as it can: values, then descriptions, each from the least related column up.

    Tables, columns and keys always stay, so the result can still be over the budget.
    """
    order = sorted(range(len(notes)), key=lambda at: (relatedness[at], -at))
    with_values = [at for at in order if notes[at].values]
    described = [at for at in order if notes[at].description]

    @functools.cache
    def after(drops: int) -> str:
        kept = list(notes)
        for at in with_values[:drops]:
            kept[at] = Notes(kept[at].description, (), kept[at].has_null)
        for at in described[: max(0, drops - len(with_values))]:
            kept[at] = Notes("", (), kept[at].has_null)
        return render(kept)

    def fits(drops: int) -> bool:
        return estimate_tokens(after(drops)) <= max_tokens

    return after(
        0 if fits(0) else bisect.bisect_left(range(len(with_values) + len(described)), True, key=fits)
    )


@functools.lru_cache(maxsize=8192)
def _line_tokens(line: str) -> int:
    return len(_PIECE.findall(line)) + len(line.encode()) - len(line)
